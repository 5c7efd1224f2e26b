//! `fulmen calibrate --undo`: gives a model back the calibration that its latest refit replaced.

use std::path::Path;

use anyhow::Result;
use fulmen_export::CalibrationDestination;
use fulmen_loader::ModelOverrides;
use serde_json::json;

use super::tables::describe_changes;
use crate::cli::output::{OutputFormat, notices};

pub fn run(
    target: &Path,
    overrides: &ModelOverrides,
    dry_run: bool,
    output: OutputFormat,
) -> Result<()> {
    let destination = CalibrationDestination::open(target, overrides, dry_run)?;
    let levels = destination.level_names();
    let undone = destination.undo()?;
    notices(&undone.restored.notices);
    let verb = if dry_run { "Would undo" } else { "Undid" };
    let mut text = format!("{verb} the refit of {}.", undone.refit.time);
    if !undone.restored.changes.is_empty() {
        let changes = describe_changes(&undone.restored, &levels, dry_run);
        text += &format!("\n\n{changes}");
    }
    let result = json!({"undone": undone.restored, "refit": undone.refit});
    output.show(&result, text)
}
