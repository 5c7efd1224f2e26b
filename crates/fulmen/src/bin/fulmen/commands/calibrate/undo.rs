//! `fulmen calibrate --undo`: gives a model back the calibration that its latest refit replaced.

use std::path::Path;

use anyhow::Result;
use fulmen_export::CalibrationDestination;
use fulmen_loader::ModelOverrides;
use serde_json::json;

use super::tables::describe_changes;
use crate::output::{OutputFormat, notices};

pub fn run(
    target: &Path,
    overrides: &ModelOverrides,
    dry_run: bool,
    output: OutputFormat,
) -> Result<()> {
    let undone = CalibrationDestination::open(target, overrides, dry_run)?.undo()?;
    notices(&undone.restored.notices);
    let verb = if dry_run { "Would undo" } else { "Undid" };
    let mut text = format!("{verb} the refit of {}.", undone.refit.time);
    if !undone.restored.changes.is_empty() {
        text += &format!("\n\n{}", describe_changes(&undone.restored, dry_run));
    }
    let result = json!({"undone": undone.restored, "refit": undone.refit});
    output.show(&result, text)
}
