//! Refuses to pair a model with an adapter or a calibration that was made for another model.

use std::path::Path;

use fulmen_decision::{Calibration, DecisionFile};
use fulmen_formats::identity::{
    CalibrationMismatch, Lineage, ModelIdentity, ModelPart, without_model,
};
use fulmen_models::AdapterConfig;

use super::{ModelFiles, identity};
use crate::error::LoadError;
use crate::notice::ModelNotice;

impl ModelFiles {
    /// Fails if `calibration` names a model that is neither this one nor one of its sources.
    pub fn check_calibration(&self, calibration: &Calibration) -> Result<(), LoadError> {
        let made_from = &calibration.made_from;
        if self.overrides.allows_other_model
            || !ModelIdentity::recorded_in(made_from).names_a_model()
        {
            return Ok(());
        }
        let lineage = self.lineage_to_compare_with(made_from)?;
        Ok(lineage.check_calibration(made_from)?)
    }

    /// Whether the thresholds of `calibration`, if it has any, hold for this model. They do if they
    /// were tested on it, or on a source whose weights it has without quantization.
    pub fn keeps_promises_of(&self, calibration: &Calibration) -> Result<bool, LoadError> {
        let made_from = &calibration.made_from;
        let tested_on = ModelIdentity::recorded_in(made_from);
        if !calibration.automates() || !tested_on.names_a_model() {
            return Ok(true);
        }
        let lineage = self.lineage_to_compare_with(made_from)?;
        let is_same_model = lineage.model.difference(&tested_on).is_none();
        let is_copy =
            self.quantized_type().is_none() && lineage.check_calibration(made_from).is_ok();
        Ok(is_same_model || is_copy)
    }

    /// Returns `calibration` without thresholds that do not hold for this model.
    pub fn without_untested_thresholds(
        &self,
        mut calibration: Calibration,
    ) -> Result<Calibration, LoadError> {
        if !self.keeps_promises_of(&calibration)? {
            tracing::warn!("{}", ModelNotice::UntestedThresholds);
            calibration.withdraw_thresholds();
        }
        Ok(calibration)
    }

    /// Fails if the model has changed since it was given its calibration. Only what answers with
    /// the calibration asks this, so that the model can still be read and calibrated again.
    pub fn check_own_calibration(&self) -> Result<(), LoadError> {
        let Some(own) = &self.decision.calibration else {
            return Ok(());
        };
        // The hashes of files cannot tell, because an export changes them.
        if !ModelIdentity::recorded_in(&own.made_from).has_digests() {
            return match self.change_since_calibration {
                Some(part) if !self.overrides.allows_other_model => {
                    Err(CalibrationMismatch { part }.into())
                }
                _ => Ok(()),
            };
        }
        match self.check_calibration(own) {
            // Such a folder has lost its sources, so no nearest model shows what has changed.
            Err(LoadError::Calibration(_)) if self.is_changed_export()? => {
                let part = ModelPart::Base;
                Err(CalibrationMismatch { part }.into())
            }
            checked => checked,
        }
    }

    /// Whether this is an exported folder whose weights, config or tokenizer have changed since.
    fn is_changed_export(&self) -> Result<bool, LoadError> {
        let exported_as = self.decision.made_from.get(Lineage::ARTIFACT_KEY);
        let base_identity = self.lineage()?.model.base_identity.as_ref();
        Ok(exported_as.is_some() && exported_as != base_identity)
    }

    /// Checks the adapter's base and the user's calibration, as the last step of opening a model.
    pub(super) fn check_pairings(mut self) -> Result<Self, LoadError> {
        if let Err(error) = self.check_base() {
            self.allow_or_refuse(error)?;
        }
        // An adapter's own calibration can meet other weights too, as its base may be quantized.
        if (self.overrides.calibration.is_some() || self.adapter.is_some())
            && let Some(given) = self.decision.calibration.clone()
        {
            self.decision.calibration = Some(self.without_untested_thresholds(given)?);
        }
        let is_checked = self.overrides.calibration.is_some() || self.overrides.allows_other_model;
        if is_checked
            && let Some(calibration) = &self.decision.calibration
            && ModelIdentity::recorded_in(&calibration.made_from).names_a_model()
        {
            let made_from = &calibration.made_from;
            let lineage = self.lineage_to_compare_with(made_from)?;
            if let Err(mismatch) = lineage.check_calibration(made_from) {
                // The calibration then names no model, so that an export of this pair opens.
                let mut adopted = Calibration {
                    made_from: without_model(made_from),
                    ..calibration.clone()
                };
                adopted.withdraw_thresholds();
                self.allow_or_refuse(mismatch.into())?;
                self.decision.calibration = Some(adopted);
            }
        } else if self.overrides.allows_other_model
            && let Some(part) = self.change_since_calibration
        {
            self.allow_or_refuse(CalibrationMismatch { part }.into())?;
        }
        Ok(self)
    }

    /// Turns a wrong pairing into a notice if the user has allowed it. Any other error stays one.
    fn allow_or_refuse(&mut self, error: LoadError) -> Result<(), LoadError> {
        let notice = match error {
            _ if !self.overrides.allows_other_model => return Err(error),
            LoadError::BaseChanged { base } => ModelNotice::AdapterOnAnotherBase { base },
            LoadError::Calibration(mismatch) => ModelNotice::CalibrationOfAnotherModel {
                part: mismatch.part,
            },
            _ => return Err(error),
        };
        self.notices.push(notice);
        Ok(())
    }

    /// Fails if the adapter was trained on a model that is not its base in any format.
    fn check_base(&self) -> Result<(), LoadError> {
        // The provenance counts only if it is from the adapter's own file, and not its base's.
        let Some((_, folder)) = &self.adapter else {
            return Ok(());
        };
        let made_from = &self.decision.made_from;
        let trained_on = Lineage::recorded_in(made_from);
        if !folder.join(DecisionFile::FILE).exists() || !trained_on.model.names_a_model() {
            return Ok(());
        }
        // A base that is an old release knows its source only by the hash of that source's files.
        if trained_on.shares_base_with(self.lineage()?)
            || trained_on.shares_base_with(&self.lineage_with_file_hash()?)
        {
            return Ok(());
        }
        Err(LoadError::BaseChanged {
            base: self.base.path.clone(),
        })
    }

    /// Reads the calibration that the model would get if it were opened now. Fails if that
    /// calibration is another model's, as it is once another model has replaced this one's files.
    pub fn reread_calibration(&self) -> Result<Option<Calibration>, LoadError> {
        if let Some(path) = &self.overrides.calibration {
            let calibration = Calibration::open(path)?;
            self.check_calibration(&calibration)?;
            return self.without_untested_thresholds(calibration).map(Some);
        }
        let on_disk = self.reopen()?;
        if !self.overrides.allows_other_model
            && let Some(part) = self.lineage()?.model.difference(&on_disk.lineage()?.model)
        {
            return Err(LoadError::ModelReplaced {
                model: self.source.path.clone(),
                part,
            });
        }
        on_disk.check_own_calibration()?;
        Ok(on_disk.decision.calibration)
    }
}

/// The lineage of the adapter in `folder` on the base that it was trained on, if it records that.
/// This needs only the adapter's files, so the base model need not be on this machine.
pub fn adapter_as_trained(folder: &Path) -> Option<Lineage> {
    let config = AdapterConfig::open(folder).ok()?;
    let decision = DecisionFile::open(&folder.join(DecisionFile::FILE)).ok()?;
    let base = Lineage::recorded_in(&decision.made_from);
    if !base.model.names_a_model() {
        return None;
    }
    identity::with_adapter(base, folder, &config, &decision.contract).ok()
}
