//! The commands that the library offers as functions.

use serde_json::Value;

use crate::cli::commands::calibrate::CalibrateCommand;
use crate::cli::commands::eval::EvalCommand;
use crate::cli::commands::export::ExportCommand;
use crate::cli::commands::train::TrainCommand;
use crate::cli::in_process;
use crate::{Error, Settings};

/// Fine-tunes a model as `fulmen train` does, and returns what that prints under `--json`. The
/// command's recipe is the setting `recipe`. The same call resumes an interrupted one.
///
/// ```
/// # let root = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
/// # let folder = format!("{root}/tests/fixtures/llama");
/// # let rows = format!("{root}/calibration/sample/train.jsonl");
/// let settings = fulmen::Settings::new()
///     .with("model", folder)
///     .with("data", rows)
///     .with("dry_run", "true");
/// let estimate = fulmen::train(&settings)?;
/// assert!(estimate["steps"].as_u64().unwrap() > 0);
/// # Ok::<(), fulmen::Error>(())
/// ```
pub fn train(settings: &Settings) -> Result<Value, Error> {
    in_process::run(settings, TrainCommand::run)
}

/// Fits temperatures as `fulmen calibrate` does, and returns what that prints under `--json`.
pub fn calibrate(settings: &Settings) -> Result<Value, Error> {
    in_process::run(settings, CalibrateCommand::run)
}

/// Scores a model as `fulmen eval` does, and returns what that prints under `--json`. If a
/// threshold's promise is broken, the scores are in the [error](Error::result).
pub fn evaluate(settings: &Settings) -> Result<Value, Error> {
    in_process::run(settings, EvalCommand::run)
}

/// Writes a release as `fulmen export` does, and returns its manifest. If a gate fails, the
/// manifest is in the [error](Error::result).
pub fn export(settings: &Settings) -> Result<Value, Error> {
    in_process::run(settings, ExportCommand::run)
}
