//! The text output of `fulmen calibrate`.
//!
//! "Out of fold" scores are cross-validated. The Brier score is the squared error of the
//! probabilities. A policy is one way to turn the fit into a calibration. Intelligence and
//! Calibration are the two scores on JevBench's leaderboard. Tested coverage is the share of the
//! answers, taken surest first, of which at most 5% are wrong, with 95% confidence.

use fulmen_calibrate::{
    BandFit, ChosenValue, Metrics, PolicyRow, TemperatureFit, ValueKind, ValueSetting,
};
use fulmen_data::LevelNames;
use fulmen_decision::{AttentionMode, QuestionType};
use fulmen_export::ApplyReport;

use crate::cli::output::{notice, table};
use crate::cli::refit_history::before_and_after;

/// A question may have hundreds of biases. `--json` and `--report` show them all.
const MAX_DETAILS_SHOWN: usize = 6;

/// Prints a notice for each temperature that could not be fitted, with the reason.
pub fn notice_unfitted(fits: &[TemperatureFit]) {
    for fit in fits {
        // `kept` is the reason why the fit failed.
        if let Some(reason) = &fit.kept {
            notice(format!(
                "the {} temperature cannot be fitted: {reason}",
                fit.kind
            ));
        }
    }
}

/// Formats one row for each fit, followed by a row for each of its bands. A band is a range of
/// option counts that has a temperature of its own.
pub fn fits_table(fits: &[TemperatureFit]) -> String {
    let mut rows = Vec::new();
    for fit in fits {
        rows.push(fit_row(fit));
        rows.extend(fit.bands.iter().map(band_row));
    }
    let header = [
        "type",
        "mode",
        "count",
        "shipped",
        "fitted",
        "95% interval",
        "NLL out of fold",
        "Brier",
        "ECE",
    ];
    table(&header, rows)
}

fn fit_row(fit: &TemperatureFit) -> Vec<String> {
    // Shows a cross-validated metric at the model's own temperature, and then at the fitted one.
    let before_and_after = |metric: fn(&Metrics) -> f64| match &fit.out_of_fold {
        Some(scores) => format!(
            "{:.3} -> {:.3}",
            metric(&scores.shipped),
            metric(&scores.refit)
        ),
        None => String::new(),
    };
    let (fitted, interval) = if fit.kept.is_some() {
        ("none".to_owned(), String::new())
    } else {
        (
            format!("{:.3}", fit.temperature),
            format_interval(fit.interval),
        )
    };
    vec![
        fit.kind.to_string(),
        fit.attention_mode.to_string(),
        fit.count.to_string(),
        format!("{:.3}", fit.previous),
        fitted,
        interval,
        before_and_after(|metrics| metrics.nll),
        before_and_after(|metrics| metrics.brier),
        before_and_after(|metrics| metrics.ece),
    ]
}

fn band_row(band: &BandFit) -> Vec<String> {
    let [min_options, max_options] = band.options;
    vec![
        format!("  {min_options} to {max_options} options"),
        String::new(),
        band.count.to_string(),
        String::new(),
        format!("{:.3}", band.temperature),
        format_interval(band.interval),
    ]
}

fn format_interval([low, high]: [f64; 2]) -> String {
    format!("{low:.2} to {high:.2}")
}

/// Formats each value of the new calibration beside the shipped one, with the verdict on it.
pub fn values_table(values: &[ChosenValue]) -> String {
    let rows = values.iter().map(|value| {
        [
            value.name.clone(),
            setting_cell(&value.shipped, value.kind),
            setting_cell(&value.chosen, value.kind),
            value.verdict.to_string(),
            value.reason.clone(),
        ]
    });
    table(&["value", "shipped", "chosen", "verdict", "why"], rows)
}

/// The setting's main number, with each further one on a line below it.
fn setting_cell(setting: &ValueSetting, kind: ValueKind) -> String {
    let mut lines = setting.details();
    let hidden_count = lines.len().saturating_sub(MAX_DETAILS_SHOWN);
    if hidden_count > 0 {
        lines.truncate(MAX_DETAILS_SHOWN);
        lines.push(format!("and {hidden_count} more"));
    }
    lines.insert(0, setting.text(kind));
    lines.join("\n")
}

/// Formats each policy's temperatures for `mode`, and the benchmark scores that it would get.
pub fn policies_table(policies: &[PolicyRow], mode: AttentionMode) -> String {
    let rows = policies.iter().map(|row| policy_row(row, mode));
    let header = [
        "policy",
        "choice",
        "noul",
        "score",
        "floor",
        "Intelligence",
        "Calibration",
        "tested coverage",
    ];
    format!(
        "Estimates for JevBench v1.6, on these rows:\n{}",
        table(&header, rows)
    )
}

fn policy_row(row: &PolicyRow, mode: AttentionMode) -> Vec<String> {
    let temperatures = row.temperatures.for_mode(mode);
    let mut cells = vec![row.policy.to_string()];
    for question_type in QuestionType::ALL {
        cells.push(format!("{:.3}", temperatures.of_type(question_type)));
    }
    let floor = if temperatures.noul_floor > 0.0 {
        temperatures.noul_floor.to_string()
    } else {
        "none".to_owned()
    };
    cells.extend([
        floor,
        format!("{:.1}", row.estimate.intelligence),
        format!("{:.1}", row.estimate.calibration),
        format!("{:.1}%", 100.0 * row.estimate.coverage.tested),
    ]);
    cells
}

/// Lists the values that `--apply` has changed in a model's files, or would change in a dry run.
pub fn describe_changes(applied: &ApplyReport, levels: &LevelNames, dry_run: bool) -> String {
    if applied.changes.is_empty() {
        return "No value that the model holds would differ, so nothing was changed.".into();
    }
    let rows = applied.changes.iter().map(|change| {
        [
            change.file.clone(),
            change.name(levels),
            before_and_after(change),
        ]
    });
    let heading = if dry_run {
        "Without --dry-run, this would change"
    } else {
        "Changed"
    };
    format!("{heading}:\n{}", table(&[], rows))
}
