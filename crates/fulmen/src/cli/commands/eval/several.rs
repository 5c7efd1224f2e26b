//! `fulmen eval` of several models: one table and one report, with each model paired against the
//! first. That is the one of `--model`, `--reads` or `--endpoint`.

use std::path::PathBuf;
use std::slice;

use anyhow::{Context, Result};
use fulmen_calibrate::{
    ComparedModels, ComparedSide, ListedModel, MetricDifference, NamedReads, distinct_names,
    evaluate, report,
};
use fulmen_data::Reads;
use indexmap::IndexMap;
use serde_json::json;

use super::questions::ensure_promises_hold;
use super::{TEMPERED_FINDING, compare};
use crate::cli::hints::data;
use crate::cli::output::{CommandReport, notices, table};
use crate::cli::output_file::OutputFile;
use crate::cli::reads_args::ReadsArgs;

const TABLE_LEGEND: &str = "\
    Under each score are its difference from A's, and the 95% interval of that. A difference\n\
    without a verdict is within noise. The intervals are not adjusted for the number of\n\
    comparisons.";

/// The flags that name the models after the first.
#[derive(clap::Args)]
pub struct FurtherArgs {
    /// Further models to run on --data, one at a time. All are listed in one table, and each is
    /// paired with the first
    #[arg(
        long,
        value_name = "MODEL",
        num_args = 1..,
        requires = "data",
        conflicts_with = "against"
    )]
    also_models: Vec<String>,
    /// Like --also-models, for stored reads. Each file is one model, with its own temperatures
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with = "against")]
    also_reads: Vec<PathBuf>,
}

/// The models after the first. All have been opened, but none has run yet.
pub struct FurtherModels {
    to_run: Vec<ReadsArgs>,
    stored: Vec<SourcedReads>,
}

struct SourcedReads {
    /// The model or the file, as the user named it.
    source: String,
    reads: Reads,
}

impl FurtherArgs {
    /// The files that these flags name, which the command's output must not replace.
    pub fn input_files(&self) -> Vec<PathBuf> {
        self.also_reads.clone()
    }

    /// Opens everything that the flags name, so that a mistake shows before any model runs. Returns
    /// `None` if they name nothing.
    pub fn open(&self, first: &mut ReadsArgs) -> Result<Option<FurtherModels>> {
        if self.also_models.is_empty() && self.also_reads.is_empty() {
            return Ok(None);
        }
        let mut stored = Vec::new();
        for path in &self.also_reads {
            stored.push(SourcedReads {
                source: path.display().to_string(),
                reads: first.open_for_comparison(slice::from_ref(path))?,
            });
        }
        let to_run = first.share_data_with(&self.also_models)?;
        Ok(Some(FurtherModels { to_run, stored }))
    }
}

impl FurtherModels {
    /// Runs the models, pairs each with the `first`, and writes any report. The JSON of the result
    /// is the list of all models.
    pub fn compare_with(
        self,
        first: NamedReads,
        report_file: Option<&OutputFile>,
    ) -> Result<CommandReport> {
        let further = self.read()?;
        let mut sides = vec![first];
        sides.extend(further.iter().map(|model| NamedReads {
            reads: &model.reads,
            source: &model.source,
            calibration_file: None,
        }));
        let models = pair_with_first(&sides)?;

        let warnings = list_warnings(&models);
        notices(&warnings);
        if let Some(file) = report_file {
            let page = report::several_models_page(&models, &warnings);
            file.write(|out| out.write_all(page.as_bytes()))?;
        }
        Ok(CommandReport {
            json: json!(models),
            sections: vec![
                format!(
                    "The scores above are those of A, with which each other model is paired:\n{}",
                    scores_table(&models)
                ),
                list_notes(&models),
            ],
        })
    }

    /// Each model is unloaded before the next one is loaded.
    fn read(self) -> Result<Vec<SourcedReads>> {
        let mut all = Vec::new();
        for reads_args in &self.to_run {
            let reads = reads_args.open()?;
            all.push(SourcedReads {
                source: reads_args.source_name(&reads.header),
                reads,
            });
        }
        all.extend(self.stored);
        Ok(all)
    }
}

fn pair_with_first<'a>(sides: &[NamedReads<'a>]) -> Result<Vec<ListedModel<'a>>> {
    let names = distinct_names(sides);
    let first = sides[0];
    let mut models = Vec::new();
    for (index, &side) in sides.iter().enumerate() {
        let mut findings = data::findings(side.reads);
        findings.retain(|finding| finding.kind != TEMPERED_FINDING);
        let mut model = ListedModel {
            label: ListedModel::label_at(index),
            name: names[index].clone(),
            reads: side.reads,
            scores: evaluate(side.reads),
            findings,
            compared: None,
            against: None,
        };
        if index > 0 {
            model.compared = Some(ComparedModels {
                own: names[index].clone(),
                other: names[0].clone(),
                ..ComparedModels::new(side, first)
            });
            model.against = compare(side.reads, Some(first.reads))
                .with_context(|| format!("{} against {}", side.source, first.source))?;
        }
        models.push(model);
    }
    Ok(models)
}

/// Each distinct warning, after the labels of the models that it is about.
fn list_warnings(models: &[ListedModel]) -> Vec<String> {
    let mut labels_by_message = IndexMap::<String, Vec<&str>>::new();
    for model in models {
        let mut messages =
            Vec::from_iter(model.findings.iter().map(|finding| finding.message.clone()));
        if let Err(broken) = ensure_promises_hold(&model.scores.thresholds) {
            messages.push(broken.to_string());
        }
        for message in messages {
            let labels = labels_by_message.entry(message).or_default();
            labels.push(&model.label);
        }
    }
    labels_by_message
        .iter()
        .map(|(message, labels)| format!("{}: {message}", labels.join(", ")))
        .collect()
}

fn scores_table(models: &[ListedModel]) -> String {
    let rows = models.iter().map(|model| {
        let overall = &model.scores.overall;
        let cell = |key: &str, score: f64| match &model.against {
            Some(against) => format!("{score:.3}\n{}", describe_difference(&against.overall[key])),
            // A model with only box questions has none of these scores.
            None if overall.count == 0 => String::new(),
            None => format!("{score:.3}"),
        };
        [
            model.label.clone(),
            model.name.clone(),
            overall.count.to_string(),
            cell("accuracy", overall.accuracy),
            cell("nll", overall.nll),
            cell("brier", overall.brier),
            cell("ece", overall.ece),
        ]
    });
    table(
        &["", "model", "count", "accuracy", "NLL", "Brier", "ECE"],
        rows,
    )
}

/// Two lines: the difference with its verdict, and its interval.
fn describe_difference(metric: &MetricDifference) -> String {
    let verdict = match metric.better {
        None => "",
        Some(ComparedSide::Own) => ", better",
        Some(ComparedSide::Other) => ", worse",
    };
    let [low, high] = metric.interval;
    format!(
        "{:+.3}{verdict}\n{low:+.3} to {high:+.3}",
        metric.difference
    )
}

/// The lines under the table.
fn list_notes(models: &[ListedModel]) -> String {
    let mut lines = vec![TABLE_LEGEND.to_owned()];
    for model in models {
        let label = &model.label;
        if let Some(compared) = &model.compared {
            lines.push(format!("{label} and A: {}", compared.differences()));
        }
        lines.extend(model.pairing_note());
        if let Some(box_scores) = &model.scores.boxes {
            lines.push(format!("In {label}, {}", box_scores.text()));
        }
    }
    lines.join("\n")
}
