//! Fulmen's own GGUF metadata keys, which hold what llama-server's *decision keys* cannot express.
//! With them a GGUF file answers as its source does. llama-server ignores them.
//!
//! Each key holds a JSON object with a `format` and a `version`. The contract and the calibration
//! have separate keys, so that new temperatures leave the contract's bytes as they are.

use std::path::Path;

use fulmen_decision::{
    AttentionMode, AutomationThreshold, Calibration, Contract, ProfileKeys, QuestionValues,
    RecordedQuestions, Temperatures,
};
use fulmen_formats::gguf::Metadata;
use fulmen_formats::stored::Stored;
use serde::{Deserialize, Serialize};

use crate::gguf_keys::GgufKeyError;

/// A JSON object that is stored under one metadata key.
pub(crate) trait FulmenKey: Stored {
    const KEY: &str;

    /// Returns `None` if the file does not have the key.
    fn read(metadata: &Metadata) -> Result<Option<Self>, GgufKeyError> {
        let Some(text) = metadata.optional::<String>(Self::KEY)? else {
            return Ok(None);
        };
        let value = serde_json::from_str(&text).map_err(|cause| GgufKeyError::NotJson {
            key: Self::KEY,
            cause,
        })?;
        // The key's name stands in for a path, so that an error's message starts with that name.
        match Self::from_stored(Path::new(Self::KEY), value) {
            Ok(content) => Ok(Some(content)),
            Err(error) => Err(GgufKeyError::InvalidFulmenKey(Box::new(error))),
        }
    }

    fn write(&self, metadata: &mut Metadata) {
        metadata.set(Self::KEY, self.to_stored().to_string());
    }
}

/// How the model is asked and served. This has nothing that a new calibration changes.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ContractKey {
    pub contract: Contract,
    /// The mode for requests that name none.
    pub attention_mode: AttentionMode,
    /// The model's own serving settings.
    pub profile: ProfileKeys,
    /// Whether the source had llama-server's formula for a score's confidence, and its way of
    /// shortening long records. A source has those if it is a file with only the decision keys.
    pub llama_server_defaults: bool,
}

impl Stored for ContractKey {
    const FORMAT: &str = "fulmen-gguf-contract";
    /// Version 1 was the key `fulmen.contract_tables`, which held only a part of the contract.
    const VERSION: u64 = 2;
}

impl FulmenKey for ContractKey {
    const KEY: &str = "fulmen.contract";
}

/// The recurring questions that the model was trained on.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct QuestionsKey {
    pub questions: RecordedQuestions,
    /// How the table that the model was trained on was read.
    #[serde(
        default,
        skip_serializing_if = "fulmen_decision::RecordedColumns::is_empty"
    )]
    pub columns: fulmen_decision::RecordedColumns,
}

impl Stored for QuestionsKey {
    const FORMAT: &str = "fulmen-gguf-questions";
    const VERSION: u64 = 1;
}

impl FulmenKey for QuestionsKey {
    const KEY: &str = "fulmen.questions";
}

/// The part of a calibration that llama-server has no keys for. The one-way temperatures are not
/// repeated here, so that both programs follow another tool's edit of them.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CalibrationKey {
    /// The yes/no floor of one-way reads.
    pub noul_floor: f64,
    /// The temperatures and the floor of two-way reads.
    pub bidirectional: Option<Temperatures>,
    /// The one-way values of recurring questions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub questions: Vec<QuestionValues>,
    /// The one-way thresholds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub thresholds: Vec<AutomationThreshold>,
}

impl Stored for CalibrationKey {
    const FORMAT: &str = "fulmen-gguf-calibration";
    /// Version 2 adds `questions` and `thresholds`, here and among the two-way values.
    const VERSION: u64 = 2;

    fn version(&self) -> u64 {
        let fits_version_1 = self.questions.is_empty()
            && self.thresholds.is_empty()
            && self.bidirectional.iter().all(Temperatures::fits_version_1);
        if fits_version_1 { 1 } else { Self::VERSION }
    }
}

impl FulmenKey for CalibrationKey {
    const KEY: &str = "fulmen.calibration";
}

impl CalibrationKey {
    /// Returns `None` if llama-server's keys can hold all of `calibration`.
    pub fn of(calibration: &Calibration) -> Option<Self> {
        let causal = &calibration.causal;
        let is_needed = causal.noul_floor > 0.0
            || calibration.bidirectional.is_some()
            || !causal.fits_version_1();
        is_needed.then(|| Self {
            noul_floor: causal.noul_floor,
            bidirectional: calibration.bidirectional.clone(),
            questions: causal.questions.clone(),
            thresholds: causal.thresholds.clone(),
        })
    }
}
