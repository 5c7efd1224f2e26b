use std::collections::BTreeMap;
use std::fmt::Display;

use fulmen_calibrate::{Against, BoxScores, Evaluation, Metrics, Order};

use crate::output::table;

const MISTAKES_SHOWN: usize = 5;
/// `--json` and `--report` have them all.
const SLICES_SHOWN: usize = 20;

fn row(name: impl Display, metrics: &[&Metrics]) -> [String; 6] {
    let cell = |value: fn(&Metrics) -> f64| {
        Vec::from_iter(metrics.iter().map(|m| format!("{:.3}", value(m)))).join(" -> ")
    };
    [
        name.to_string(),
        metrics[0].count.to_string(),
        cell(|m| m.accuracy),
        cell(|m| m.nll),
        cell(|m| m.brier),
        cell(|m| m.ece),
    ]
}

fn scores(heading: &str, rows: impl Iterator<Item = [String; 6]>) -> String {
    table(&[heading, "count", "accuracy", "NLL", "Brier", "ECE"], rows)
}

/// With several evaluations of the same rows, each cell leads from the first to the last.
pub fn by_type(evaluations: &[&Evaluation]) -> String {
    let of_type = |kind| {
        row(
            kind,
            &Vec::from_iter(
                evaluations
                    .iter()
                    .filter_map(|evaluation| evaluation.by_type.get(kind)),
            ),
        )
    };
    let overall = row(
        "overall",
        &Vec::from_iter(evaluations.iter().map(|evaluation| &evaluation.overall)),
    );
    scores(
        "type",
        evaluations[0].by_type.keys().map(of_type).chain([overall]),
    )
}

fn slices(
    heading: &str,
    slices: &BTreeMap<impl Display, Metrics>,
    fewest: usize,
) -> Option<String> {
    let rest = slices
        .len()
        .checked_sub(SLICES_SHOWN)
        .filter(|&rest| rest > 0)
        .map(|rest| format!("\nand {rest} more, in --json and --report"));
    let rows = slices
        .iter()
        .take(SLICES_SHOWN)
        .map(|(name, metrics)| row(name, &[metrics]));
    (slices.len() >= fewest).then(|| scores(heading, rows) + &rest.unwrap_or_default())
}

pub fn all(evaluation: &Evaluation) -> Vec<String> {
    let boxes = evaluation.boxes.as_ref().map(BoxScores::text);
    if evaluation.by_type.is_empty() {
        return Vec::from_iter(boxes);
    }
    let bins = evaluation.reliability["overall"].iter().map(|bin| {
        [
            format!("{:.1} to {:.1}", bin.range[0], bin.range[1]),
            bin.count.to_string(),
            format!("{:.3}", bin.confidence),
            format!("{:.3}", bin.accuracy),
        ]
    });
    let mistakes = evaluation.commonest_mistakes(MISTAKES_SHOWN);
    let rows = mistakes.iter().map(|(kind, gold, answer, count)| {
        [
            kind.to_string(),
            gold.to_string(),
            answer.to_string(),
            count.to_string(),
        ]
    });
    let sections = [
        Some(by_type(&[evaluation])),
        slices("against soft labels", &evaluation.against_soft_labels, 1),
        slices("family", &evaluation.by_family, 2),
        slices("options", &evaluation.by_option_count, 2),
        slices("mode", &evaluation.by_attention_mode, 2),
        Some(table(&["top probability", "count", "mean", "accuracy"], bins)),
        (!mistakes.is_empty()).then(|| table(&["mistakes", "right option", "answer", "count"], rows)),
        evaluation.order.as_ref().map(order),
        evaluation.board.as_ref().map(|board| {
            let coverage = 100.0 * board.coverage_at_5_percent_error;
            format!("Estimates for JevBench v1.6: Intelligence {:.1}, Calibration {:.1}. Coverage at 5% error: {coverage:.1}%.", board.intelligence, board.calibration)
        }),
    ];
    sections.into_iter().chain([boxes]).flatten().collect()
}

fn order(order: &Order) -> String {
    let reversed = order.changed_answers.zip(order.mean_change).map_or("--both-orders also reads them reversed.".into(), |(changed, mean)| {
        format!("Reversing the options changes {:.1}% of the answers, and probabilities by {mean:.3} on average.", 100.0 * changed)
    });
    format!(
        "The first option is the answer to {:.1}% of the choices, and right in {:.1}%.\n{reversed}",
        100.0 * order.first_answered,
        100.0 * order.first_right
    )
}

pub fn against(
    Against {
        count,
        unpaired: [own, other],
        same_answers,
        overall,
        ..
    }: &Against,
) -> String {
    let rows = overall.iter().map(|(name, metric)| {
        let ([low, high], verdict) = (
            metric.interval,
            if metric.within_noise {
                "within noise"
            } else {
                "beyond noise"
            },
        );
        [
            name.to_string(),
            format!("{:.3}", metric.own),
            format!("{:.3}", metric.other),
            format!(
                "{:+.3} ({low:+.3} to {high:+.3}), {verdict}",
                metric.difference
            ),
        ]
    });
    let unpaired = if own + other > 0 {
        format!(" {own} of these reads and {other} of the others have no partner.")
    } else {
        String::new()
    };
    let differences = table(
        &["", "these", "--against", "difference (95% interval)"],
        rows,
    );
    format!(
        "On {count} shared questions, {:.1}% of the answers are the same.{unpaired}\n{differences}",
        100.0 * same_answers
    )
}
