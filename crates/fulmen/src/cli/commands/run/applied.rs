//! Temperatures that the user wrote into a run's adapter or release with `calibrate --apply`.
//!
//! They do not make a stage run again, and no stage reverts them.

use std::path::Path;

use anyhow::{Result, ensure};
use fulmen_decision::DecisionFile;
use fulmen_formats::identity::ModelIdentity;
use fulmen_formats::{FormatError, JsonText, Manifest};
use fulmen_loader::ModelFiles;
use serde_json::{Value, json};

const CALIBRATION_KEY: &[&str] = &["calibration"];

/// Whether the trained model in `folder` has temperatures. Training itself writes none.
pub fn is_in_adapter(folder: &Path) -> Result<bool, FormatError> {
    let decision = DecisionFile::open(&folder.join(DecisionFile::FILE))?;
    Ok(decision.calibration.is_some())
}

/// The text of the trained model's `decision.json`, without any temperatures.
pub fn decision_as_trained(folder: &Path) -> Result<String, FormatError> {
    let mut decision = JsonText::open(&folder.join(DecisionFile::FILE))?;
    if !decision.get(CALIBRATION_KEY).is_null() {
        decision.set(CALIBRATION_KEY, Value::Null);
    }
    Ok(decision.text)
}

/// The hash that the manifest had before temperatures were applied to its release, if any were.
pub fn hash_before_apply(manifest: &Manifest) -> Option<&String> {
    manifest.made_from.get(Manifest::BEFORE_APPLY_KEY)
}

/// The calibration that an export of the model would write into its manifest.
fn exported_calibration(model_files: &ModelFiles) -> Value {
    json!(model_files.calibration().without_locations())
}

/// Whether the release in `folder` must be exported again to get the model's temperatures.
/// Temperatures that were applied to the release itself come first.
pub fn release_lacks_temperatures(folder: &Path, model_files: &ModelFiles) -> bool {
    Manifest::open(folder).is_ok_and(|manifest| {
        hash_before_apply(&manifest).is_none()
            && manifest.calibration != exported_calibration(model_files)
    })
}

/// Fails if exporting the model would revert temperatures that were applied to its release in
/// `folder`. Those of a model that has been trained again since then no longer fit, and may go.
pub fn check_not_reverted(folder: &Path, model_files: &ModelFiles) -> Result<()> {
    let Ok(manifest) = Manifest::open(folder) else {
        return Ok(());
    };
    if hash_before_apply(&manifest).is_none() {
        return Ok(());
    }
    let exported = ModelIdentity::recorded_in(&manifest.made_from);
    let current = model_files.lineage_with_file_hash()?.model;
    let is_same_model = current.difference(&exported).is_none();
    let has_own_temperatures = manifest.calibration != exported_calibration(model_files)
        || manifest
            .artifacts
            .iter()
            .any(|artifact| artifact.calibration.is_some());
    ensure!(
        !is_same_model || !has_own_temperatures,
        "{}: exporting it again would revert the temperatures that were applied to it; move it \
         away, and apply them to the new release",
        folder.display()
    );
    Ok(())
}
