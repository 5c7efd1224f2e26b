//! `fulmen inspect`: shows a model's architecture, weights, contract (prompt format), trained
//! questions and calibration with its history, without running the model.

use std::collections::BTreeMap;

use anyhow::Result;
use fulmen_data::LevelNames;
use fulmen_decision::{RecordedQuestions, Temperatures};
use fulmen_formats::text;
use fulmen_loader::ModelFiles;
use fulmen_models::Checkpoint;
use serde_json::{Value, json};

use crate::cli::hints;
use crate::cli::model_args::{MODEL_HELP, OverrideArgs};
use crate::cli::output::{CommandReport, OutputFormat, notices, table};
use crate::cli::refit_history;

/// A question may have hundreds of options. `--json` shows them all.
const MAX_OPTIONS_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct InspectCommand {
    #[arg(help = MODEL_HELP)]
    model: String,
    #[command(flatten)]
    overrides: OverrideArgs,
}

impl InspectCommand {
    pub fn run(self, output: OutputFormat) -> Result<()> {
        let model_files = self.overrides.open(&self.model)?;
        let totals = WeightTotals::count(&model_files.checkpoint);
        let notice_texts: Vec<String> = model_files
            .answering_notices()
            .iter()
            .map(|notice| hints::describe(notice))
            .collect();
        notices(&notice_texts);

        let refits = refit_history::refits_of(&model_files);
        let mut result = CommandReport::new(describe_as_json(&model_files, &totals));
        result.json["notices"] = json!(notice_texts);
        result.json["history"] = json!(refits);
        let questions = &model_files.decision.questions;
        let levels = LevelNames::of_trained(questions);
        result.sections = vec![describe_as_table(&model_files, &totals, &levels)];
        if !questions.is_empty() {
            result.sections.push(describe_trained(questions));
        }
        for refit in &refits {
            result
                .sections
                .push(refit_history::describe(refit, &levels));
        }
        output.show_report(&result)
    }
}

/// Totals over the tensors of a checkpoint.
#[derive(Default)]
struct WeightTotals {
    parameters: usize,
    bytes: u64,
    /// The number of tensors in each storage format, such as `BF16` or `Q8_0`.
    tensors_by_encoding: BTreeMap<String, usize>,
}

impl WeightTotals {
    fn count(checkpoint: &Checkpoint) -> Self {
        let mut totals = Self::default();
        for (spec, matrix) in checkpoint.tensors() {
            totals.parameters += spec.shape.iter().product::<usize>();
            totals.bytes += matrix.byte_len() as u64;
            let encoding = matrix.stored().encoding().to_string();
            *totals.tensors_by_encoding.entry(encoding).or_default() += 1;
        }
        totals
    }
}

/// Returns the path of the vision tower, if the tower is in a file of its own. llama.cpp calls such
/// a file "mmproj".
fn mmproj_path(model_files: &ModelFiles) -> Option<String> {
    let file = model_files.vision.as_ref()?.file.as_ref()?;
    Some(file.to_string_lossy().into_owned())
}

fn describe_as_json(model_files: &ModelFiles, totals: &WeightTotals) -> Value {
    let config = model_files.checkpoint.config();
    let decision = &model_files.decision;
    let adapter = model_files.adapter.as_ref().map(|(adapter, _folder)| {
        json!({
            "rank": adapter.config.rank,
            "alpha": adapter.config.alpha,
            "modules": adapter.pairs.len(),
        })
    });
    json!({
        "name": decision.name,
        "path": model_files.base.path.to_string_lossy(),
        "architecture": config.architecture.to_string(),
        "layers": config.layer_count(),
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "parameters": totals.parameters,
        "weight_bytes": totals.bytes,
        "tensors": totals.tensors_by_encoding,
        // The tensors in the files that answering does not use.
        "tensors_set_aside": model_files.checkpoint.unused_tensor_count(),
        "adapter": adapter,
        "image_tokens": model_files.prompter.sizing().ok().map(|sizing| sizing.tokens()),
        "mmproj": mmproj_path(model_files),
        "context": model_files.prompter.context(),
        "attention_mode": decision.attention_mode,
        "calibration": decision.calibration,
        "contract": decision.contract,
        "questions": decision.questions,
        "columns": decision.columns,
        "made_from": decision.made_from,
    })
}

fn describe_as_table(
    model_files: &ModelFiles,
    totals: &WeightTotals,
    levels: &LevelNames,
) -> String {
    let mut rows = Vec::new();
    let mut add_row = |name: &str, value: String| rows.push([name.to_owned(), value]);

    add_row("name", model_files.decision.name.clone());
    add_row("weights", model_files.base.path.display().to_string());
    let config = model_files.checkpoint.config();
    let architecture = format!(
        "{}, {} layers of width {}",
        config.architecture,
        config.layer_count(),
        config.hidden_size
    );
    add_row("architecture", architecture);
    let size = text::size(totals.bytes);
    add_row("parameters", format!("{} in {size}", totals.parameters));

    let encodings: Vec<String> = totals
        .tensors_by_encoding
        .iter()
        .map(|(encoding, count)| format!("{count} {encoding}"))
        .collect();
    let unused = model_files.checkpoint.unused_tensor_count();
    add_row(
        "tensors",
        format!("{}; {unused} set aside", encodings.join(", ")),
    );
    if let Some((adapter, _folder)) = &model_files.adapter {
        let mut description = format!(
            "rank {}, alpha {}, on {} modules",
            adapter.config.rank,
            adapter.config.alpha,
            adapter.pairs.len()
        );
        let patterned = adapter.patterned_count();
        if patterned > 0 {
            description += &format!(", {patterned} of them with another rank or alpha");
        }
        add_row("adapter", description);
    }

    let contract = &model_files.decision.contract;
    let max_options = contract.labels.len();
    add_row(
        "contract",
        format!("{}, up to {max_options} options", contract.name),
    );
    add_row(
        "context",
        format!("{} tokens", model_files.prompter.context()),
    );
    add_row("images", describe_image_support(model_files));
    if let Some(path) = mmproj_path(model_files) {
        add_row("mmproj", path);
    }

    let calibration = model_files.calibration();
    let one_way = Some(("one-way", &calibration.causal));
    let two_way = calibration
        .bidirectional
        .as_ref()
        .map(|values| ("two-way", values));
    for (mode, temperatures) in one_way.into_iter().chain(two_way) {
        add_row(mode, describe_temperatures(temperatures));
        for line in describe_questions(temperatures, levels) {
            add_row("", line);
        }
    }
    table(&[], rows)
}

/// Lists the questions that the model was trained on, each with its instructions and options.
fn describe_trained(questions: &RecordedQuestions) -> String {
    let text = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let mut rows = Vec::new();
    for (id, question) in questions {
        let mut options: Vec<String> = match &question["criteria"] {
            Value::Array(levels) => levels.iter().map(text).collect(),
            Value::Object(options) => options.keys().cloned().collect(),
            _ => Vec::new(),
        };
        let hidden_count = options.len().saturating_sub(MAX_OPTIONS_SHOWN);
        if hidden_count > 0 {
            options.truncate(MAX_OPTIONS_SHOWN);
            options.push(format!("and {hidden_count} more"));
        }
        let mut lines = vec![text(&question["instructions"]), options.join(", ")];
        lines.retain(|line| !line.is_empty());
        rows.push([id.clone(), text(&question["type"]), lines.join("\n")]);
    }
    format!("Trained on these questions:\n{}", table(&[], rows))
}

fn describe_image_support(model_files: &ModelFiles) -> String {
    match model_files.prompter.sizing() {
        Ok(sizing) => {
            let boxes = if model_files.finds_boxes() {
                "on"
            } else {
                "off"
            };
            format!("up to {} tokens each; boxes are {boxes}", sizing.tokens())
        }
        Err(reason) => format!("none, as {reason}"),
    }
}

/// A line for each question that has values of its own, and for each promise.
fn describe_questions(temperatures: &Temperatures, levels: &LevelNames) -> Vec<String> {
    let mut lines = Vec::new();
    for own in &temperatures.questions {
        let key = &own.question;
        let mut line = format!("question {:?}: temperature {:.3}", key.id, own.temperature);
        let option_names = levels.of_question(&key.id, key.kind, &key.options);
        for (option, bias) in option_names.rename(&own.biases) {
            line += &format!(", {option:?} {bias:+.2}");
        }
        lines.push(line);
    }
    for promise in &temperatures.thresholds {
        let scope = &promise.scope;
        let accuracy = promise.accuracy;
        lines.push(match promise.in_force(temperatures) {
            Some(threshold) => {
                format!("{scope}: automated from {threshold:.4}, for an accuracy of {accuracy}")
            }
            None => format!("{scope}: not automated"),
        });
    }
    lines
}

fn describe_temperatures(temperatures: &Temperatures) -> String {
    let mut description = format!(
        "temperatures choice {:.3}, noul {:.3}, score {:.3}",
        temperatures.choice, temperatures.noul, temperatures.score
    );
    if let Some(image) = temperatures.image {
        description += &format!(", image {image:.3}");
    }
    // A band is a range of option counts that has a temperature of its own.
    if !temperatures.bands.is_empty() {
        description += ", with bands by option count";
    }
    format!("{description}; yes/no floor {}", temperatures.noul_floor)
}
