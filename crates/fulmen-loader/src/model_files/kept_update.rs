//! Refuses a conversion that would lose a fine-tune, and finds a format that keeps it.
//!
//! An *update* is what training added to the base model's weights. An *assignment* maps the names
//! of matrices to the types that they are converted to.

use std::fmt::Display;
use std::io;

use fulmen_models::{Assignment, FullUpdateSample, GgufMix, KeptUpdate, Precision};

use super::ModelFiles;
use crate::error::LoadError;

/// The key of `made_from` that only the output of a training run has.
const TRAIN_SETTINGS_KEY: &str = "train_settings";
/// The formats that are tried as a remedy, smallest first. `F32` is the last resort.
const FINER_MIXES: [GgufMix; 2] = [GgufMix::Q8_0, GgufMix::F16];

impl ModelFiles {
    /// Fails unless the adapter's update has survived a conversion to `format`, of which `kept` is
    /// the measurement.
    pub fn check_kept_update(
        &self,
        kept: KeptUpdate,
        format: impl Display,
    ) -> Result<(), LoadError> {
        match kept.refused_share() {
            Some(kept_share) => Err(self.update_lost(kept_share, format)?),
            None => Ok(()),
        }
    }

    /// Fails if this model's own weights hold an update that `assignment` would round away.
    pub fn check_full_update(
        &self,
        assignment: &Assignment,
        format: impl Display,
    ) -> Result<(), LoadError> {
        match self.refused_full_update(assignment)? {
            Some(kept_share) => Err(self.update_lost(kept_share, format)?),
            None => Ok(()),
        }
    }

    /// Whether the weights are those of a full fine-tune, or have an adapter merged into them.
    fn holds_an_update(&self) -> Result<bool, LoadError> {
        if self.adapter.is_some() {
            return Ok(false);
        }
        let made_from = &self.decision.made_from;
        if made_from.contains_key(TRAIN_SETTINGS_KEY) || self.training_id().is_some() {
            return Ok(true);
        }
        let lineage = self.lineage()?;
        Ok(lineage.has_merged_source())
    }

    /// The share of such an update that `assignment` keeps, if that is too little.
    fn refused_full_update(&self, assignment: &Assignment) -> Result<Option<f64>, LoadError> {
        if !self.holds_an_update()? {
            return Ok(None);
        }
        let mut sample = FullUpdateSample::default();
        for (name, storage) in assignment {
            let (spec, matrix) = self.checkpoint.tensor(name);
            // Training changes only a few rows of the embedding and the head.
            if spec.layer().is_some() {
                sample.add(matrix, *storage);
            }
        }
        let share = sample.kept_share();
        Ok(share.filter(|share| share < KeptUpdate::ACCEPTED_SHARES.start()))
    }

    /// The error for a `format` that loses the update. Finding its remedy converts the model again.
    fn update_lost(&self, kept_share: f64, format: impl Display) -> Result<LoadError, LoadError> {
        let format = format.to_string();
        let mut remedy = Precision::Gguf(GgufMix::F32);
        for precision in FINER_MIXES.map(Precision::Gguf) {
            if precision.to_string() != format && self.keeps_update(precision)? {
                remedy = precision;
                break;
            }
        }
        Ok(LoadError::UpdateLost {
            format,
            kept_share,
            remedy,
        })
    }

    fn keeps_update(&self, precision: Precision) -> Result<bool, LoadError> {
        let assignment = precision.assign(self.checkpoint.config())?;
        let Some((adapter, _)) = &self.adapter else {
            return Ok(self.refused_full_update(&assignment)?.is_none());
        };
        let mut kept = KeptUpdate::default();
        for (name, storage) in &assignment {
            if !adapter.changes(name) {
                continue;
            }
            // A format whose range some weight exceeds is no remedy either.
            let Ok(written) = self.recode(name, *storage, None).write(&mut io::sink()) else {
                return Ok(false);
            };
            kept += written.kept_update;
        }
        Ok(kept.refused_share().is_none())
    }
}
