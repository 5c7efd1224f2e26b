//! The output of `fulmen eval` about recurring questions and stored thresholds.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use fulmen_calibrate::{OptionShare, PromiseCheck, QuestionScores};

use super::tables::{MAX_SLICES_SHOWN, hidden_slices_note, metrics_row, metrics_table};
use crate::cli::commands::calibrate::scope_name;
use crate::cli::output::table;

/// The options of one question that are shown. They are those whose two shares differ most.
const MAX_SHARES_SHOWN: usize = 5;

/// Formats the scores of the commonest questions, and then their predicted and true shares.
pub fn by_question_sections(questions: &[QuestionScores]) -> [String; 2] {
    let mut shown = Vec::from_iter(questions);
    shown.sort_by_key(|scores| Reverse(scores.metrics.count));
    shown.truncate(MAX_SLICES_SHOWN);

    let mut score_rows = Vec::new();
    let mut share_rows = Vec::new();
    for scores in shown {
        score_rows.push(metrics_row(&scores.question, &[&scores.metrics]));
        let gap = |share: &OptionShare| (share.predicted - share.labelled).abs();
        let mut shares = Vec::from_iter(&scores.shares);
        shares.sort_by(|left, right| gap(right).total_cmp(&gap(left)));
        for share in shares.into_iter().take(MAX_SHARES_SHOWN) {
            share_rows.push([
                scores.question.clone(),
                share.name.clone(),
                format!("{:.3}", share.predicted),
                format!("{:.3}", share.labelled),
            ]);
        }
    }
    [
        metrics_table("question", score_rows) + &hidden_slices_note(questions.len()),
        table(&["shares", "option", "predicted", "true"], share_rows),
    ]
}

/// Formats how each stored threshold fares on these rows.
pub fn promises_table(checks: &[PromiseCheck]) -> String {
    let rows = checks.iter().map(|check| {
        let verdict = if check.broken {
            "broken"
        } else {
            "not refuted"
        };
        [
            scope_name(&check.scope, check.attention_mode),
            check.count.to_string(),
            format!("{:.4}", check.threshold),
            format!("{:.1}%", 100.0 * check.coverage),
            check.target.to_string(),
            check
                .accuracy
                .map_or("none".into(), |accuracy| format!("{accuracy:.3}")),
            verdict.to_owned(),
        ]
    });
    let header = [
        "automated",
        "count",
        "threshold",
        "coverage",
        "promised",
        "accuracy",
        "promise",
    ];
    table(&header, rows)
}

/// Fails if the automated answers of any threshold are clearly less accurate than promised.
pub fn ensure_promises_hold(checks: &[PromiseCheck]) -> Result<()> {
    let broken: Vec<String> = checks
        .iter()
        .filter(|check| check.broken)
        .map(|check| scope_name(&check.scope, check.attention_mode))
        .collect();
    ensure!(
        broken.is_empty(),
        "the automated answers are clearly less accurate than promised, for {}; find new \
         thresholds with `fulmen calibrate --automate`",
        broken.join("; ")
    );
    Ok(())
}
