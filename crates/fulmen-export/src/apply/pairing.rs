//! Refuses to write a calibration into a model that it was not fitted on.

use std::collections::BTreeSet;
use std::path::Path;

use fulmen_decision::{Calibration, DecisionFile};
use fulmen_formats::FormatError;
use fulmen_formats::identity::{ModelIdentity, remember_former_hash, without_model};
use fulmen_loader::{LoadError, ModelFiles, ModelOverrides, adapter_as_trained};
use fulmen_models::AdapterConfig;

use super::CalibrationDestination;
use super::refusal::ApplyRefusal;
use super::store::CalibrationStore;
use crate::error::ExportError;

impl CalibrationDestination {
    /// Returns `calibration` as it is to be applied. Fails if it was fitted neither on a model of
    /// this destination nor on their source. `overrides` says how the user opens such a model.
    ///
    /// A model refuses to answer with a calibration that names another. So the calibration names no
    /// model any more if the user allows another's, or if it is of one artifact among several. Each
    /// folder then records its own identity with it.
    pub fn admit(
        &self,
        calibration: &Calibration,
        overrides: &ModelOverrides,
    ) -> Result<Calibration, ExportError> {
        if !ModelIdentity::recorded_in(&calibration.made_from).names_a_model() {
            return Ok(calibration.clone());
        }
        let models: BTreeSet<&Path> = self.stores.iter().map(CalibrationStore::model).collect();
        let mut refusals = Vec::new();
        for model in &models {
            if let Err(refusal) = check_model(model, calibration, overrides) {
                refusals.push(FormatError::invalid(model, refusal));
            }
        }
        if refusals.is_empty() {
            return Ok(calibration.clone());
        }
        if refusals.len() == models.len() && !overrides.allows_other_model {
            return Err(refusals.swap_remove(0).into());
        }
        Ok(Calibration {
            made_from: without_model(&calibration.made_from),
            ..calibration.clone()
        })
    }
}

fn check_model(
    model: &Path,
    calibration: &Calibration,
    user_overrides: &ModelOverrides,
) -> Result<(), ApplyRefusal> {
    let made_from = &calibration.made_from;
    if adapter_as_trained(model).is_some_and(|own| own.check_calibration(made_from).is_ok()) {
        return Ok(());
    }
    let checked = open_as_user(model, user_overrides, Some(calibration))
        .and_then(|model_files| model_files.check_calibration(calibration));
    checked.map_err(|error| match error {
        LoadError::Calibration(mismatch) => ApplyRefusal::OtherModel(mismatch),
        _ => ApplyRefusal::UnknownModel {
            load_error: Box::new(error),
        },
    })
}

/// Returns `calibration` as the folder `model` stores it. One that has no identity gets the
/// folder's, so that it is not used with other weights later. A folder without its weights, or an
/// adapter that does not record its base, has no identity to give.
pub(super) fn tied_to_folder(
    calibration: &Calibration,
    model: &Path,
    user_overrides: &ModelOverrides,
) -> Calibration {
    let mut tied = calibration.clone();
    if ModelIdentity::recorded_in(&calibration.made_from).has_digests() {
        return tied;
    }
    let has_file = |name: &str| model.join(name).exists();
    // Opening an adapter may download its base, which only a new `decision.json` calls for.
    let lineage = if has_file(AdapterConfig::FILE) && has_file(DecisionFile::FILE) {
        adapter_as_trained(model)
    } else {
        open_as_user(model, user_overrides, Some(calibration))
            .and_then(|model_files| model_files.lineage().cloned())
            .ok()
    };
    if let Some(lineage) = lineage.filter(|lineage| lineage.model.has_digests()) {
        tied.made_from = without_model(&calibration.made_from);
        lineage.record_in(&mut tied.made_from);
    }
    tied
}

/// Opens the model at a destination, with those of the user's overrides that it needs to open.
/// A model without a contract gets the tokens that `calibration` was fitted on.
pub(super) fn open_as_user(
    model: &Path,
    user_overrides: &ModelOverrides,
    calibration: Option<&Calibration>,
) -> Result<ModelFiles, LoadError> {
    let is_adapter = model.join(AdapterConfig::FILE).exists();
    let overrides = ModelOverrides {
        base: user_overrides.base.clone().filter(|_| is_adapter),
        contract: user_overrides.contract.clone(),
        ignored_keys: user_overrides.ignored_keys.clone(),
        earlier_work: Vec::from_iter(calibration.map(|fitted| fitted.made_from.clone())),
        text_only: true,
        ..Default::default()
    };
    ModelFiles::open(&model.to_string_lossy(), &overrides)
}

/// Whether `store` has a calibration that names another model than `updated` does. The store is
/// then written even if its temperatures stay, as it would otherwise keep naming that model.
pub(super) fn names_another_model(store: &CalibrationStore, updated: &Calibration) -> bool {
    let Some(own) = &store.calibration else {
        return false;
    };
    let named = ModelIdentity::recorded_in(&own.made_from);
    named.has_digests()
        && named.digests() != ModelIdentity::recorded_in(&updated.made_from).digests()
}

/// Keeps the hash of a GGUF file that is about to get new temperatures, so that an older log or
/// adapter, which has only that hash, still knows its model. A file that Fulmen cannot run has
/// neither. Returns a warning if the hash cannot be kept.
pub(super) fn keep_file_hash(gguf: &Path) -> Option<String> {
    let model_files = ModelFiles::open_path(gguf).ok()?;
    let lineage = model_files.lineage_with_file_hash().ok()?;
    let error = remember_former_hash(&lineage.model).err()?;
    Some(format!(
        "logs and adapters of Fulmen 0.1.0 will not know {} again: {error}",
        gguf.display()
    ))
}
