//! `decision.json`: what makes a checkpoint or adapter folder a decision model.

use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::{MadeFrom, Stored};
use serde::{Deserialize, Serialize};

use crate::{AttentionMode, Calibration, Contract, ProfileKeys};

/// A model's name, contract and calibration.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DecisionFile {
    /// The `model` of responses.
    pub name: String,
    /// The mode for requests that name none.
    pub attention_mode: AttentionMode,
    /// `None` if the model is not calibrated.
    pub calibration: Option<Calibration>,
    /// What the weights were made from.
    pub made_from: MadeFrom,
    /// How the model is asked.
    pub contract: Contract,
    /// The model's own serving settings.
    #[serde(default, skip_serializing_if = "ProfileKeys::is_empty")]
    pub profile: ProfileKeys,
}

impl Stored for DecisionFile {
    const FORMAT: &str = "fulmen-decision";
    const VERSION: u64 = 1;
}

impl DecisionFile {
    /// The file's name inside a model's folder.
    pub const FILE: &str = "decision.json";

    /// An uncalibrated one-way model.
    pub fn new(name: String, contract: Contract) -> Self {
        Self {
            name,
            attention_mode: AttentionMode::Causal,
            calibration: None,
            made_from: MadeFrom::new(),
            contract,
            profile: ProfileKeys::new(),
        }
    }

    /// Reads and validates the file at `path`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let file = Self::load(path)?;
        file.validate(path).map(|()| file)
    }

    /// Checks the ranges of values that were read from `path`.
    pub fn validate(&self, path: &Path) -> Result<(), FormatError> {
        self.contract.validate(path)?;
        self.calibration
            .iter()
            .try_for_each(|calibration| calibration.validate(path))
    }
}
