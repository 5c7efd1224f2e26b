//! Everything that makes a decision model, found and checked, before any of it goes to a device.
//!
//! Besides weights and a tokenizer, a decision model has a *contract* (its prompt layout and answer
//! labels), a *calibration* (its softmax temperatures) and a *profile* (its serving settings).
//!
//! *Provenance* (`made_from`) is the names and hashes of the inputs that a result was made from.
//! *Decision keys* are the GGUF metadata (prompt template, label tokens and temperatures) from
//! which llama-server answers `/v1/systemone`.

mod earlier_work;
mod identity;
mod kept_update;
mod license;
mod open;
mod own_tokens;
mod pairing;
mod reference;
mod shipped;
mod sources;
mod stored_calibration;
mod training;
mod weights;

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fulmen_decision::{Calibration, ChatSettings, DecisionFile, Prompter};
use fulmen_formats::MappedFiles;
use fulmen_formats::identity::ModelPart;
use fulmen_formats::manifest::SelfCheck;
use fulmen_models::{Adapter, Checkpoint, VisionWeights};

pub use earlier_work::provenances_in;
pub use identity::folder_identity;
pub use pairing::adapter_as_trained;
pub use shipped::LLAMA_SERVER_RECORD_TOKENS;
pub use sources::GGUF_SOURCES_KEY;
pub use weights::{ConvertedMatrices, ConvertedWeights};

use crate::error::LoadError;
use crate::notice::ModelNotice;
use crate::overrides::ModelOverrides;
use crate::serving::ServingConfig;
use crate::source::ModelSource;

/// A model's weights, tokenizer, contract and calibration, as they were when it was opened.
pub struct ModelFiles {
    /// Where the base weights are.
    pub base: ModelSource,
    /// The base weights, memory-mapped.
    pub checkpoint: Checkpoint,
    /// The LoRA adapter on top of the base weights, and its folder.
    pub adapter: Option<(Adapter, PathBuf)>,
    /// The vision tower, if the model reads images.
    pub vision: Option<VisionWeights>,
    /// The files behind `checkpoint` and `vision`. Check them before a result is sent or stored.
    pub mapped_files: MappedFiles,
    /// The name, contract and calibration, after any overrides.
    pub decision: DecisionFile,
    /// Renders and tokenizes prompts as the contract prescribes.
    pub prompter: Prompter,
    /// The chat template and the special tokens. An adapter's own template replaces its base's.
    pub chat: ChatSettings,
    /// The serving settings in force.
    pub serving: ServingConfig,
    /// When the weights' file last changed.
    pub modified: SystemTime,
    /// Warnings for the user about how the model was opened.
    pub notices: Vec<ModelNotice>,
    /// Requests with the answers that the model gave at export, which a server asks again when it
    /// starts. Empty if the user named another contract, as the answers would then differ.
    pub self_checks: Vec<SelfCheck>,
    /// Whether this is a checkpoint folder with no adapter and no other contract. Only then do the
    /// *probes* in that folder apply, which are H2O's lists of expected tokens and answers.
    pub is_as_shipped: bool,
    /// What the user named: the adapter if there is one, and otherwise the same as `base`.
    source: ModelSource,
    /// The overrides that the model was opened with.
    overrides: ModelOverrides,
    /// What the user has put on top of the model whose stored calibration this one has.
    change_since_calibration: Option<ModelPart>,
    /// The identity, which is computed when it is first needed.
    identity: identity::LazyLineage,
}

impl ModelFiles {
    /// The model's calibration, or temperature 1 if it has none.
    pub fn calibration(&self) -> Calibration {
        self.decision.calibration.clone().unwrap_or_default()
    }

    /// The files that the user named to replace the model's own.
    pub fn override_files(&self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        files.extend(self.overrides.calibration.clone());
        files.extend(self.overrides.mmproj.clone());
        files.extend(self.overrides.contract.as_ref().map(PathBuf::from));
        files
    }

    /// The names of the unknown keys that the model has, and that the user chose to ignore.
    pub fn ignored_keys(&self) -> Vec<String> {
        let mut names = self.checkpoint.config().unknown_keys.clone();
        if let Some(tower) = &self.vision {
            names.extend_from_slice(&tower.config.unknown_keys);
        }
        names
    }

    /// Whether the model answers box questions, which ask where something is in an image.
    pub fn finds_boxes(&self) -> bool {
        let Some(rules) = &self.decision.contract.boxes else {
            return false;
        };
        let profile = &self.serving.profile.values;
        let is_enabled = profile.boxes.map_or(rules.enabled, |switch| switch.0);
        self.vision.is_some() && is_enabled
    }

    /// The warnings for a command that runs the model: [`notices`](Self::notices), and one more if
    /// the profile asks for bidirectional attention and the architecture has none.
    pub fn reading_notices(&self) -> Vec<ModelNotice> {
        let mut notices = self.notices.clone();
        if let Some(notice) = self.serving.attention_notice() {
            notices.push(notice);
        }
        notices
    }

    /// The warnings for a command that reports probabilities:
    /// [`reading_notices`](Self::reading_notices), and one more if the model is not calibrated.
    pub fn answering_notices(&self) -> Vec<ModelNotice> {
        let mut notices = self.reading_notices();
        let is_calibrated = self.decision.calibration.is_some();
        if let Some(notice) = self.serving.calibration_notice(is_calibrated) {
            notices.push(notice);
        }
        notices
    }

    /// Fails if the model's own files are inside `out`, where writing could replace them.
    pub fn check_outside(&self, out: &Path) -> Result<(), LoadError> {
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
                return Err(LoadError::OutputHoldsModel {
                    out: out.into(),
                    model: input.clone(),
                });
            }
        }
        Ok(())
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

    /// The same model with a prompter that refuses prompts of over `limit` tokens, if there is a
    /// limit.
    pub fn with_context_limit(self, limit: Option<usize>) -> Self {
        let mut prompter = self.prompter;
        if let Some(tokens) = limit {
            prompter.limit_context(tokens);
        }
        Self { prompter, ..self }
    }

    /// Moves the calibration out, for an owner that may replace it later. The files that are
    /// returned have no calibration, so no copy is left that could go stale.
    pub fn split_off_calibration(self) -> (Self, Option<Calibration>) {
        let mut decision = self.decision;
        let calibration = decision.calibration.take();
        (Self { decision, ..self }, calibration)
    }
}
