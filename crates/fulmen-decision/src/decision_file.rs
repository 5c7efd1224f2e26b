//! `decision.json`: what makes a checkpoint or adapter folder a decision model.

use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::{MadeFrom, Stored};
use serde::{Deserialize, Serialize};

use crate::attention::AttentionMode;
use crate::calibration::Calibration;
use crate::contract::Contract;
use crate::profile::ProfileKeys;

/// Questions by their id, each as a request gives it.
pub type RecordedQuestions = serde_json::Map<String, serde_json::Value>;

/// How a table's columns become rows: the keys of a file of questions, other than `questions`.
pub type RecordedColumns = serde_json::Map<String, serde_json::Value>;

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
    /// The recurring questions that the model was trained on.
    #[serde(default, skip_serializing_if = "RecordedQuestions::is_empty")]
    pub questions: RecordedQuestions,
    /// How the table that the model was trained on was read.
    #[serde(default, skip_serializing_if = "RecordedColumns::is_empty")]
    pub columns: RecordedColumns,
}

impl Stored for DecisionFile {
    const FORMAT: &str = "fulmen-decision";
    const VERSION: u64 = 1;
}

impl DecisionFile {
    /// The file's name inside a model's folder.
    pub const FILE: &str = "decision.json";

    /// Describes a model that is read one-way and is not calibrated.
    pub fn new(name: String, contract: Contract) -> Self {
        Self {
            name,
            attention_mode: AttentionMode::Causal,
            calibration: None,
            made_from: MadeFrom::new(),
            contract,
            profile: ProfileKeys::new(),
            questions: RecordedQuestions::new(),
            columns: RecordedColumns::new(),
        }
    }

    /// Reads and validates the file at `path`.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let file = Self::load(path)?;
        file.validate(path)?;
        Ok(file)
    }

    /// Checks that every value is in range. An error names `path` as the values' file.
    pub fn validate(&self, path: &Path) -> Result<(), FormatError> {
        self.contract.validate(path)?;
        if let Some(calibration) = &self.calibration {
            calibration.validate(path)?;
        }
        Ok(())
    }
}
