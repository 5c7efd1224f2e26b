//! The history of a model's refits, as `inspect` shows it.

use fulmen_data::{DATA_HASH_KEY, FIRST_READ_KEY, LAST_READ_KEY, LevelNames};
use fulmen_export::{CalibrationHistory, ChangedValue, Refit};
use fulmen_loader::ModelFiles;

use crate::cli::output::{notice, table};

/// How many hex digits of a hash the table shows.
const HASH_DIGITS: usize = 12;

/// The refits of the model's adapter, or else of its weights. The model works without its history,
/// so one that cannot be read only gives a notice.
pub fn refits_of(model_files: &ModelFiles) -> Vec<Refit> {
    let path = match &model_files.adapter {
        Some((_, folder)) => folder,
        None => &model_files.base.path,
    };
    CalibrationHistory::refits_of(path).unwrap_or_else(|error| {
        notice(error);
        Vec::new()
    })
}

/// Formats a change as `0.7500 -> 0.8200`.
pub fn before_and_after(change: &ChangedValue) -> String {
    let format_value = |value: Option<f64>| match value {
        Some(value) => format!("{value:.4}"),
        None => "none".to_owned(),
    };
    let before = format_value(change.before);
    let after = format_value(change.after);
    format!("{before} -> {after}")
}

/// Formats a refit with its time, its evidence and the values that it changed.
pub fn describe(refit: &Refit, levels: &LevelNames) -> String {
    let mut rows = vec![["evidence".into(), describe_evidence(refit)]];
    for change in &refit.changes {
        // A GGUF file that is in no release is named `.` in its own history.
        let name = match change.file.as_str() {
            "." => change.name(levels),
            file => format!("{file}: {}", change.name(levels)),
        };
        rows.push([name, before_and_after(change)]);
    }
    format!("Refit of {}:\n{}", refit.time, table(&[], rows))
}

fn describe_evidence(refit: &Refit) -> String {
    let fits = refit.applied["fits"].as_array().into_iter().flatten();
    let mut lines = Vec::new();
    for fit in fits {
        // A flag or a policy may have overruled the fit's verdict, so that is not shown.
        let Some(kind) = fit["type"].as_str() else {
            continue;
        };
        let result = match fit["temperature"].as_f64() {
            Some(temperature) if fit["kept"].is_null() => format!("a fit of {temperature:.4}"),
            _ => "no fit".to_owned(),
        };
        lines.push(format!("{kind}: {result}, on {} questions", fit["count"]));
    }
    if lines.is_empty() {
        lines.push("none; the values were given in a file".into());
    }
    let made_from = |key: &str| refit.applied["made_from"][key].as_str();
    if let (Some(first), Some(last)) = (made_from(FIRST_READ_KEY), made_from(LAST_READ_KEY)) {
        lines.push(format!("served from {first} to {last}"));
    }
    if let Some(digits) = made_from(DATA_HASH_KEY).and_then(|hash| hash.get(..HASH_DIGITS)) {
        lines.push(format!("data with the SHA-256 {digits}..."));
    }
    lines.join("\n")
}
