//! The report of `fulmen calibrate`: the values that were chosen, and then the evidence for them.

use fulmen_data::Reads;
use minijinja::{Value, context};
use serde::Serialize;

use super::plots::{
    PlottedAnswers, TemperatureMark, coverage_chart, nll_chart, reliability_chart, risk_chart,
};
use super::{render, scope_name};
use crate::choice::CalibrationChoice;
use crate::fit::TemperatureFit;
use crate::metrics::{LabelKind, MetricSums, ScaledRead};
use crate::questions::QuestionFit;
use crate::values::{ChosenValue, ValueKind, ValueSetting, ValueVerdict};

/// What became of the chosen values.
#[derive(Debug, Default, Serialize)]
pub struct WrittenFiles {
    /// Sentences that say where the values were written, or that they were not.
    pub summary: String,
    /// Each value that changed in a model's files. A file may have no place for a chosen value, or
    /// keep one of its own, so these can differ from the chosen ones.
    pub changes: Vec<FileChange>,
    /// Whether `changes` were only worked out, and not made.
    pub is_dry_run: bool,
}

/// One value that changed in one file.
#[derive(Debug, Serialize)]
pub struct FileChange {
    /// The file's name.
    pub file: String,
    /// The value's name.
    pub name: String,
    /// `None` if the file had no such value.
    pub before: Option<f64>,
    /// `None` if the value was removed.
    pub after: Option<f64>,
}

/// Renders the report of `fulmen calibrate`.
pub fn calibration_page(
    reads: &Reads,
    warnings: &[String],
    choice: &CalibrationChoice,
    written: &WrittenFiles,
) -> String {
    let evidence = &choice.evidence;
    let values = Vec::from_iter(choice.values.iter().map(value_row));
    let fits = Vec::from_iter(choice.fits.iter().map(|fit| fit_entry(reads, choice, fit)));
    let questions = Vec::from_iter(
        evidence
            .questions
            .iter()
            .map(|fit| question_row(reads, fit)),
    );
    let thresholds: Vec<Value> = evidence
        .thresholds
        .iter()
        .map(|test| {
            let name = scope_name(&test.scope, test.attention_mode);
            context! { name, test, chart => coverage_chart(test) }
        })
        .collect();
    let page = context! {
        written,
        values,
        fits,
        questions,
        thresholds,
        policy => choice.policy,
        policies => &choice.policies,
    };
    render("calibration.html", &reads.header, warnings, page)
}

fn value_row(value: &ChosenValue) -> Value {
    let cell = |setting: &ValueSetting| {
        context! { text => setting.text(value.kind), details => setting.details() }
    };
    context! {
        name => &value.name,
        kind => value.kind,
        verdict => value.verdict,
        reason => &value.reason,
        shipped => cell(&value.shipped),
        chosen => cell(&value.chosen),
    }
}

fn question_row(reads: &Reads, fit: &QuestionFit) -> Value {
    let levels = &reads.header.levels;
    let option_names = levels.of_question(&fit.question, fit.kind, &fit.options);
    let biases: Vec<String> = option_names
        .rename(&fit.biases)
        .iter()
        .map(|(option, bias)| format!("{option} {bias:+.2}"))
        .collect();
    context! { fit, biases, is_adopted => fit.is_adopted() }
}

/// A fit with its charts, which a failed fit lacks. If a policy has tuned the temperature, the
/// charts show the tuned one too, and `tuned` has its scores.
fn fit_entry(reads: &Reads, choice: &CalibrationChoice, fit: &TemperatureFit) -> Value {
    if !fit.succeeded() {
        return context! { fit };
    }
    let is_of_fit = |value: &&ChosenValue| {
        value.kind == ValueKind::Temperature
            && value.subject == fit.kind
            && value.attention_mode == fit.attention_mode
    };
    let value = choice.values.iter().find(is_of_fit);
    let value = value.expect("every fit has a value");
    let lines = plotted_answers(reads, choice, fit, value.verdict);

    let mut marks = vec![
        TemperatureMark::span("95% interval", fit.interval),
        TemperatureMark::line("before", "shipped", fit.previous),
        TemperatureMark::line("after", "fitted", fit.temperature),
    ];
    let mut tuned = None;
    if let [_shipped, _fitted, tuned_line] = &lines[..]
        && let Some(temperature) = value.chosen.value
    {
        marks.push(TemperatureMark::line("third", "tuned", temperature));
        let answers = tuned_line.answers.iter().copied();
        let scores = MetricSums::new(answers, LabelKind::Soft).metrics();
        tuned = Some(context! { temperature, scores });
    }
    let charts = [
        reliability_chart(&lines, LabelKind::Soft),
        nll_chart(&fit.curve, &marks),
        risk_chart(&lines),
    ];
    context! { fit, value => value_row(value), tuned, charts }
}

/// The fit's answers at the shipped temperature, at the fitted one, and at any tuned one.
fn plotted_answers<'a>(
    reads: &'a Reads,
    choice: &CalibrationChoice,
    fit: &TemperatureFit,
    verdict: ValueVerdict,
) -> Vec<PlottedAnswers<'a>> {
    // A type's temperature is compared with the type's own, whatever some questions have.
    let shipped = reads.calibration().without_questions();
    let chosen = choice.calibration.clone().without_questions();
    let mut shipped_line = PlottedAnswers::new("before", "shipped");
    let mut fitted_line = PlottedAnswers::new("after", "fitted, out of fold");
    let mut tuned_line = PlottedAnswers::new("third", "tuned");
    for held_out in &fit.held_out {
        let read = &reads.reads[held_out.index];
        shipped_line.answers.push(ScaledRead::new(read, &shipped));
        fitted_line.answers.push(ScaledRead {
            read,
            temperature: held_out.temperature,
        });
        if verdict == ValueVerdict::Tune {
            tuned_line.answers.push(ScaledRead::new(read, &chosen));
        }
    }
    let mut lines = vec![shipped_line, fitted_line, tuned_line];
    lines.retain(|line| !line.answers.is_empty());
    lines
}
