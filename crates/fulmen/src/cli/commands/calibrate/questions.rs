//! The text output about recurring questions and thresholds, for `calibrate` and `run`.
//!
//! A question recurs if many rows ask it with the same id, type and options. Coverage is the share
//! of the answers that reach a threshold.

use fulmen_calibrate::{FitVerdict, QuestionEvidence, QuestionFit, ThresholdTest};
use fulmen_data::LevelNames;
use fulmen_decision::{AttentionMode, ThresholdScope};
use serde_json::json;

use crate::cli::output::{CommandReport, notice, table};

/// Prints the notices about `evidence`, and adds its tables and its JSON to `result`. `switch` is
/// how the user would ask for fits by question.
pub fn report_questions(
    evidence: &QuestionEvidence,
    levels: &LevelNames,
    switch: &str,
    result: &mut CommandReport,
) {
    for fit in &evidence.questions {
        notice_advice(fit, switch);
    }
    for test in &evidence.thresholds {
        if let Some(reason) = &test.reason {
            notice(format!("no threshold holds for {}: {reason}", test.scope));
        }
    }
    if !evidence.withdrawn_thresholds.is_empty() {
        notice(format!(
            "these thresholds were tested on other probabilities or weights, and automate nothing \
             in the new calibration until they are tested again: {}",
            evidence.withdrawn_thresholds.join(", ")
        ));
    }

    let decided = Vec::from_iter(evidence.questions.iter().filter(|fit| !fit.is_advice));
    if !decided.is_empty() {
        result.sections.push(question_fits_table(&decided, levels));
    }
    if !evidence.thresholds.is_empty() {
        result.sections.push(thresholds_table(&evidence.thresholds));
    }
    result.json["questions"] = json!(evidence.questions);
    result.json["thresholds"] = json!(evidence.thresholds);
}

fn notice_advice(fit: &QuestionFit, switch: &str) {
    if fit.harmed_by_type {
        let remedy = if fit.is_advice {
            format!("; {switch} fits it by itself")
        } else {
            String::new()
        };
        notice(format!(
            "the new {} temperature is worse than the old one for question {:?}{remedy}",
            fit.kind, fit.question
        ));
    }
    if fit.is_advice && fit.verdict == FitVerdict::Refit {
        notice(format!(
            "{switch} would help question {:?}: out of fold, accuracy {:.3} -> {:.3} and NLL \
             {:.3} -> {:.3}",
            fit.question, fit.before.accuracy, fit.after.accuracy, fit.before.nll, fit.after.nll
        ));
    }
}

fn question_fits_table(fits: &[&QuestionFit], levels: &LevelNames) -> String {
    let change = |before: f64, after: f64| format!("{before:.3} -> {after:.3}");
    let rows = fits.iter().map(|fit| {
        let by_size = |left: &(&String, &f64), right: &(&String, &f64)| {
            left.1.abs().total_cmp(&right.1.abs())
        };
        let option_names = levels.of_question(&fit.question, fit.kind, &fit.options);
        let largest_bias = match fit.biases.iter().max_by(by_size) {
            Some((option, bias)) => format!("{} {bias:+.2}", option_names.name(option)),
            None => "none".to_owned(),
        };
        [
            fit.question.clone(),
            fit.attention_mode.to_string(),
            fit.count.to_string(),
            change(fit.previous, fit.temperature),
            largest_bias,
            change(fit.before.accuracy, fit.after.accuracy),
            change(fit.before.nll, fit.after.nll),
            if fit.is_adopted() { "yes" } else { "no" }.to_owned(),
        ]
    });
    let header = [
        "question",
        "mode",
        "count",
        "temperature",
        "largest bias",
        "accuracy out of fold",
        "NLL",
        "taken",
    ];
    table(&header, rows)
}

/// The name of the questions that share a threshold, for a table's first column.
pub fn scope_name(scope: &ThresholdScope, mode: AttentionMode) -> String {
    match mode {
        AttentionMode::Causal => scope.to_string(),
        AttentionMode::Bidirectional => format!("{scope}, two-way"),
    }
}

fn thresholds_table(tests: &[ThresholdTest]) -> String {
    let or_none = |value: Option<f64>| value.map_or("none".into(), |value| format!("{value:.4}"));
    let rows = tests.iter().map(|test| {
        [
            scope_name(&test.scope, test.attention_mode),
            test.count.to_string(),
            or_none(test.threshold),
            format!("{:.1}%", 100.0 * test.coverage),
            or_none(test.accuracy),
            or_none(test.accuracy_low),
        ]
    });
    let header = [
        "",
        "tested on",
        "threshold",
        "coverage",
        "accuracy",
        "at least",
    ];
    format!(
        "Thresholds for an accuracy of {}, with 95% confidence:\n{}",
        tests[0].target,
        table(&header, rows)
    )
}
