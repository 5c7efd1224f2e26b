//! Everything that makes a decision model, found and checked, before any of it goes to a device.
//!
//! Besides weights and a tokenizer, a decision model has a *contract* (its prompt layout and answer
//! labels), a *calibration* (its softmax temperatures) and a *profile* (its serving settings).

mod open;
mod shipped;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fulmen_data::TrainedOn;
use fulmen_decision::{
    Calibration, ChatSettings, DecisionFile, Prompter, Rereader, ResolvedProfile, ScoreConfidence,
};
use fulmen_formats::manifest::SelfCheck;
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FormatError, Matrix, sha256_files};
use fulmen_models::{Adapter, Checkpoint, Precision, VisionWeights};

use crate::overrides::ModelOverrides;
use crate::source::ModelSource;

/// The provenance key for the hash of the base weights.
const WEIGHTS_HASH_KEY: &str = "weights_sha256";
/// The provenance key for the name of the base model.
const BASE_MODEL_KEY: &str = "base_model";

/// Matrices that replace a checkpoint's, by tensor name. The adapter is already merged into them.
pub type ConvertedMatrices = BTreeMap<String, Matrix>;

/// Weights that were converted to another precision in memory, as `--weights` asks.
pub(crate) struct ConvertedWeights {
    pub precision: Precision,
    pub matrices: ConvertedMatrices,
}

/// A model's weights, tokenizer, contract and calibration.
pub struct Package {
    /// Where the base weights are.
    pub base: ModelSource,
    /// The base weights, memory-mapped.
    pub checkpoint: Checkpoint,
    /// The LoRA adapter on top of the base weights, and its folder.
    pub adapter: Option<(Adapter, PathBuf)>,
    /// The vision tower, if the model reads images.
    pub vision: Option<VisionWeights>,
    /// The name, contract and calibration, after any overrides.
    pub decision: DecisionFile,
    /// Renders and tokenizes prompts as the contract prescribes.
    pub prompter: Prompter,
    /// The tokenizer's chat template and special tokens.
    pub chat: ChatSettings,
    /// The formula for the confidence of an answer to a score question.
    pub score_confidence: ScoreConfidence,
    /// The serving settings in force.
    pub profile: ResolvedProfile,
    /// When the weights' file last changed.
    pub modified: SystemTime,
    /// Warnings for the user about how the model was opened.
    pub notices: Vec<String>,
    /// The answers that were recorded when the model was released. Empty if the contract or the
    /// precision has been changed since, as the answers would then differ.
    pub self_checks: Vec<SelfCheck>,
    pub(crate) converted: Option<ConvertedWeights>,
    /// The longest prompt that fits on the devices that the model has been placed on.
    pub(crate) max_context: usize,
    /// The most tokens in one forward pass on those devices.
    pub(crate) pass_tokens: usize,
    /// Renders the second prompt for an unsure answer, if the profile asks for second reads.
    pub(crate) rereader: Option<Rereader>,
    /// Whether this is a checkpoint folder with no adapter, other contract or other precision. Only
    /// then do the probes in that folder apply.
    pub(crate) is_as_shipped: bool,
    /// What the user named: the adapter if there is one, and otherwise the same as `base`.
    pub(crate) source: ModelSource,
    /// The overrides that the model was opened with.
    pub(crate) overrides: ModelOverrides,
    /// The hash of the weights that the adapter was trained on, unless the user named another base.
    expected_weights_hash: Option<String>,
}

impl Package {
    /// The model's calibration, or temperature 1 if it has none.
    pub fn calibration(&self) -> Calibration {
        self.decision.calibration.clone().unwrap_or_default()
    }

    /// The questions that the adapter, or else the base model, lists as its training data.
    pub fn trained_on(&self) -> Result<Option<TrainedOn>, FormatError> {
        if let Some((_, folder)) = &self.adapter
            && let Some(trained_on) = TrainedOn::in_folder(folder)?
        {
            return Ok(Some(trained_on));
        }
        TrainedOn::in_folder(&self.base.path)
    }

    /// Fails if the model's own files are inside `out`, where writing could replace them.
    pub fn check_outside(&self, out: &Path) -> Result<(), FormatError> {
        let Ok(out_folder) = out.canonicalize() else {
            return Ok(());
        };
        let mut inputs = vec![&self.base.path];
        if let Some((_, folder)) = &self.adapter {
            inputs.push(folder);
        }
        for input in inputs {
            if let Ok(resolved) = input.canonicalize()
                && resolved.starts_with(&out_folder)
            {
                let reason = format!(
                    "it holds the model {}; choose another --out",
                    input.display()
                );
                return Err(FormatError::invalid(out, reason));
            }
        }
        Ok(())
    }

    /// The model's provenance: the names and hashes of its weights, contract and adapter.
    ///
    /// This reads all the weights to hash them. It fails if an adapter's base has changed.
    pub fn made_from(&self) -> Result<MadeFrom, FormatError> {
        let weights_hash = sha256_files(&self.checkpoint.files())?;
        if let Some(expected) = &self.expected_weights_hash
            && *expected != weights_hash
        {
            let reason = "these are not the weights that the adapter was trained on; to use them \
                          anyway, name them with --base";
            return Err(FormatError::invalid(&self.base.path, reason));
        }
        let mut made_from = MadeFrom::from([
            (WEIGHTS_HASH_KEY.into(), weights_hash),
            ("contract_sha256".into(), self.decision.contract.sha256()),
            (BASE_MODEL_KEY.into(), self.base.name.clone()),
        ]);
        if let Some(revision) = &self.base.revision {
            made_from.insert("base_revision".into(), revision.clone());
        }
        if let Some(converted) = &self.converted {
            made_from.insert("weights_format".into(), converted.precision.to_string());
        }
        if let Some((_, folder)) = &self.adapter {
            let adapter_hash = sha256_files(&[folder.join(Adapter::WEIGHTS)])?;
            made_from.insert("adapter_sha256".into(), adapter_hash);
        }
        Ok(made_from)
    }

    /// The size in bytes of the LoRA weights, and of the vision tower if the adapter changes it.
    /// This is the memory that an adapter needs in addition to its base model.
    pub fn adapter_bytes(&self) -> usize {
        let mut bytes = 0;
        if let Some((adapter, _)) = &self.adapter {
            for pair in adapter.pairs.values() {
                bytes += size_of::<f32>() * (pair.down.len() + pair.up.len());
            }
        }
        if let Some(tower) = &self.vision
            && tower.is_adapted
        {
            bytes += tower.byte_len();
        }
        bytes
    }

    /// Limits prompts and forward passes to the lengths that fit on the model's devices.
    pub(crate) fn set_token_limits(&mut self, max_context: usize, pass_tokens: usize) {
        self.prompter.limit_context(max_context);
        self.max_context = max_context;
        self.pass_tokens = pass_tokens;
    }
}
