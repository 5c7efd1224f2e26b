//! Keeps thresholds out of the models that they were not tested on, such as the other quantized
//! artifacts of a release.

use fulmen_decision::Calibration;
use fulmen_loader::{ModelOverrides, adapter_as_trained};

use super::CalibrationDestination;
use super::pairing::open_as_user;
use super::store::CalibrationStore;

/// What a store gets of the thresholds in the calibration that is applied.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) enum ThresholdUse {
    /// The calibration brings no new thresholds.
    #[default]
    NoneOffered,
    /// They hold for the store's model, so it gets them with every value that they were tested on.
    Taken,
    /// They were tested on other weights.
    Refused,
}

impl CalibrationDestination {
    /// Decides which files get the thresholds of `calibration`, which must still name the model
    /// that they were tested on. `overrides` says how the user opens a model.
    pub fn offer_thresholds(&mut self, calibration: &Calibration, overrides: &ModelOverrides) {
        if calibration.promises().next().is_none() {
            return;
        }
        for store in &mut self.stores {
            store.threshold_use = if keeps_promises(store, calibration, overrides) {
                ThresholdUse::Taken
            } else {
                ThresholdUse::Refused
            };
        }
    }
}

fn keeps_promises(
    store: &CalibrationStore,
    calibration: &Calibration,
    overrides: &ModelOverrides,
) -> bool {
    // A GGUF file has no place to say that its thresholds need a conversion of its weights.
    let needs_conversion = calibration
        .made_from
        .contains_key(Calibration::WEIGHTS_FORMAT_KEY);
    if needs_conversion && store.is_gguf() {
        return false;
    }
    !calibration.names_a_model()
        || adapter_as_trained(store.model())
            .is_some_and(|own| own.check_calibration(&calibration.made_from).is_ok())
        || open_as_user(store.model(), overrides, Some(calibration))
            .and_then(|model_files| model_files.keeps_promises_of(calibration))
            .unwrap_or(false)
}
