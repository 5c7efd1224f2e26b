//! The text output of `fulmen eval`.
//!
//! A family is the kind of task that a row names. The Brier score is the squared error of the
//! probabilities.

use std::collections::BTreeMap;
use std::fmt::Display;

use fulmen_calibrate::{
    BoardEstimate, ComparedModels, ComparedSide, Evaluation, Metrics, OptionOrderEffect,
    PairedComparison,
};

use super::questions::{by_question_sections, promises_table};
use crate::cli::output::table;

const MAX_MISTAKES_SHOWN: usize = 5;
/// A slice is a subset of the questions, such as one family. `--json` and `--report` show them all.
pub(super) const MAX_SLICES_SHOWN: usize = 20;

/// Returns every table and paragraph about an evaluation.
pub fn evaluation_sections(evaluation: &Evaluation) -> Vec<String> {
    // `by_type` is empty if all the questions are box questions.
    let mut sections = if evaluation.by_type.is_empty() {
        Vec::new()
    } else {
        classification_sections(evaluation)
    };
    if let Some(box_scores) = &evaluation.boxes {
        sections.push(box_scores.text());
    }
    sections
}

/// Returns the sections about the choice, yes/no and score questions.
fn classification_sections(evaluation: &Evaluation) -> Vec<String> {
    let mut sections = vec![metrics_by_type_table(&[evaluation])];
    if !evaluation.by_question.is_empty() {
        sections.extend(by_question_sections(&evaluation.by_question));
    }
    if !evaluation.thresholds.is_empty() {
        sections.push(promises_table(&evaluation.thresholds));
    }
    if !evaluation.against_soft_labels.is_empty() {
        sections.push(slices_table(
            "against soft labels",
            &evaluation.against_soft_labels,
        ));
    }
    // A table with a single slice would only repeat the overall row.
    if evaluation.by_family.len() > 1 {
        sections.push(slices_table("family", &evaluation.by_family));
    }
    if evaluation.by_option_count.len() > 1 {
        sections.push(slices_table("options", &evaluation.by_option_count));
    }
    if evaluation.by_attention_mode.len() > 1 {
        sections.push(slices_table("mode", &evaluation.by_attention_mode));
    }
    sections.push(reliability_table(evaluation));
    if let Some(mistakes) = mistakes_table(evaluation) {
        sections.push(mistakes);
    }
    if let Some(order) = &evaluation.order {
        sections.push(describe_order_bias(order));
    }
    if let Some(estimate) = &evaluation.board {
        sections.push(describe_benchmark_estimate(estimate));
    }
    sections
}

/// Formats the metrics for each question type, and overall. With several evaluations of the same
/// rows, each cell shows all their values, as in `0.712 -> 0.845`.
pub fn metrics_by_type_table(evaluations: &[&Evaluation]) -> String {
    let mut rows = Vec::new();
    for question_type in evaluations[0].by_type.keys() {
        let metrics: Vec<&Metrics> = evaluations
            .iter()
            .filter_map(|evaluation| evaluation.by_type.get(question_type))
            .collect();
        rows.push(metrics_row(question_type, &metrics));
    }
    let overall: Vec<&Metrics> = evaluations
        .iter()
        .map(|evaluation| &evaluation.overall)
        .collect();
    rows.push(metrics_row("overall", &overall));
    metrics_table("type", rows)
}

fn slices_table(heading: &str, slices: &BTreeMap<impl Display, Metrics>) -> String {
    let rows = slices
        .iter()
        .take(MAX_SLICES_SHOWN)
        .map(|(name, metrics)| metrics_row(name, &[metrics]))
        .collect();
    metrics_table(heading, rows) + &hidden_slices_note(slices.len())
}

/// The last line of a table that shows only some of `count` slices, or else nothing.
pub(super) fn hidden_slices_note(count: usize) -> String {
    match count.saturating_sub(MAX_SLICES_SHOWN) {
        0 => String::new(),
        hidden_count => format!("\nand {hidden_count} more, in --json and --report"),
    }
}

/// The column `commonest` is the accuracy of always giving each question's commonest answer.
pub(super) fn metrics_table(heading: &str, rows: Vec<Vec<String>>) -> String {
    table(
        &[
            heading,
            "count",
            "accuracy",
            "commonest",
            "NLL",
            "Brier",
            "ECE",
        ],
        rows,
    )
}

/// Returns one row of [`metrics_table`]. `series` has the metrics of each evaluation in turn.
pub(super) fn metrics_row(name: impl Display, series: &[&Metrics]) -> Vec<String> {
    let cell = |metric: fn(&Metrics) -> f64| {
        let values: Vec<String> = series
            .iter()
            .map(|metrics| format!("{:.3}", metric(metrics)))
            .collect();
        values.join(" -> ")
    };
    vec![
        name.to_string(),
        series[0].count.to_string(),
        cell(|metrics| metrics.accuracy),
        series[0]
            .commonest_accuracy
            .map_or(String::new(), |accuracy| format!("{accuracy:.3}")),
        cell(|metrics| metrics.nll),
        cell(|metrics| metrics.brier),
        cell(|metrics| metrics.ece),
    ]
}

/// Formats the reliability diagram: the mean confidence and the accuracy in each confidence bin.
fn reliability_table(evaluation: &Evaluation) -> String {
    let rows = evaluation.reliability["overall"].iter().map(|bin| {
        let [low, high] = bin.range;
        [
            format!("{low:.1} to {high:.1}"),
            bin.count.to_string(),
            format!("{:.3}", bin.confidence),
            format!("{:.3}", bin.accuracy),
        ]
    });
    table(&["top probability", "count", "mean", "accuracy"], rows)
}

/// Formats the most common confusions. Returns `None` if every answer is correct.
fn mistakes_table(evaluation: &Evaluation) -> Option<String> {
    let mistakes = evaluation.commonest_mistakes(MAX_MISTAKES_SHOWN);
    if mistakes.is_empty() {
        return None;
    }
    let rows = mistakes.iter().map(|mistake| {
        [
            match mistake.question {
                Some(id) => format!("{} {id:?}", mistake.kind),
                None => mistake.kind.to_string(),
            },
            mistake.gold.to_string(),
            mistake.answer.to_string(),
            mistake.count.to_string(),
        ]
    });
    Some(table(
        &["mistakes", "right option", "answer", "count"],
        rows,
    ))
}

/// Describes how much the order of a choice's options affects the answers.
fn describe_order_bias(order: &OptionOrderEffect) -> String {
    let effect_of_reversal = match (order.changed_answers, order.mean_change) {
        (Some(changed_answers), Some(mean_change)) => format!(
            "Reversing the options changes {:.1}% of the answers, and probabilities by \
             {mean_change:.3} on average.",
            100.0 * changed_answers
        ),
        _ => "--both-orders also reads them reversed.".to_owned(),
    };
    format!(
        "The first option is the answer to {:.1}% of the choices, and right in {:.1}%.\n\
         {effect_of_reversal}",
        100.0 * order.first_answered,
        100.0 * order.first_right
    )
}

/// Describes the two scores that JevBench's leaderboard would show. Tested coverage is the share
/// of the answers, taken surest first, of which at most 5% are wrong, with 95% confidence.
fn describe_benchmark_estimate(estimate: &BoardEstimate) -> String {
    let percent = 100.0 * estimate.coverage.tested;
    let coverage = if percent > 0.0 {
        format!("with 95% confidence, the surest {percent:.1}% of the answers are 95% right")
    } else {
        "none, as these rows do not show that even the surest answers are 95% right".to_owned()
    };
    format!(
        "Estimates for JevBench v1.6: Intelligence {:.1}, Calibration {:.1}.\n\
         Tested coverage: {coverage}.",
        estimate.intelligence, estimate.calibration,
    )
}

/// Says which reads are called A, and which B.
pub fn describe_models(models: &ComparedModels) -> String {
    let rows = [
        ["A".to_owned(), models.own.clone()],
        ["B".to_owned(), models.other.clone()],
    ];
    format!(
        "The scores above are those of A, which is compared with B:\n{}\n{}",
        table(&[], rows),
        models.differences()
    )
}

/// Describes the paired comparison with the reads of `--against`.
pub fn describe_comparison(comparison: &PairedComparison) -> String {
    let mut summary = format!(
        "On {} shared questions, {:.1}% of the answers are the same.",
        comparison.count,
        100.0 * comparison.same_answers
    );
    let [own_unpaired, other_unpaired] = comparison.unpaired;
    if own_unpaired + other_unpaired > 0 {
        summary +=
            &format!(" {own_unpaired} of A's reads and {other_unpaired} of B's have no partner.");
    }
    if let Some(note) = comparison.rewording_note() {
        summary += &format!("\n{note}");
    }
    let rows = comparison.overall.iter().map(|(name, metric)| {
        let difference = metric.difference;
        let [low, high] = metric.interval;
        let significance = match metric.better {
            None => "within noise",
            Some(ComparedSide::Own) => "A is better",
            Some(ComparedSide::Other) => "B is better",
        };
        [
            name.to_string(),
            format!("{:.3}", metric.own),
            format!("{:.3}", metric.other),
            format!("{difference:+.3} ({low:+.3} to {high:+.3}), {significance}"),
        ]
    });
    let header = ["", "A", "B", "A - B (95% interval)"];
    format!("{summary}\n{}", table(&header, rows))
}
