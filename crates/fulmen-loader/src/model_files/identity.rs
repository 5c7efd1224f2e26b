//! Computes a model's identity from its files, when it is first needed.
//!
//! The *identity* is the digests of the base model, the adapter and the contract. A *lineage* adds
//! the identities of the models that this one was exported from.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use fulmen_decision::{Contract, Tokenizer};
use fulmen_formats::FormatError;
use fulmen_formats::identity::{FileStamp, Lineage, ModelIdentity, digest};
use fulmen_formats::stored::MadeFrom;
use fulmen_models::{Adapter, AdapterConfig, Checkpoint, CheckpointOrigin, FolderConfig};
use serde_json::json;

use super::{ModelFiles, sources};
use crate::error::LoadError;

/// The configs of a checkpoint folder: the model's, and those that say how images are prepared.
const CONFIG_FILES: [&str; 3] = [
    FolderConfig::FILE,
    "preprocessor_config.json",
    "processor_config.json",
];
/// The keys of a contract that do not change a prompt or how its logits are read.
const IRRELEVANT_CONTRACT_KEYS: [&str; 4] = ["version", "name", "confirmed", "context"];

/// A model's lineage once it has been computed, and the state of its files when it was opened.
pub(super) struct LazyLineage {
    stamps: Vec<(PathBuf, FileStamp)>,
    lineage: OnceLock<Lineage>,
}

impl LazyLineage {
    /// Notes the state of the files of a model that has just been opened.
    pub fn new(checkpoint: &Checkpoint, adapter: Option<&Path>) -> Result<Self, FormatError> {
        let mut files = checkpoint.files();
        if let CheckpointOrigin::Folder { path, .. } = checkpoint.origin() {
            files.push(path.join(Tokenizer::FILE));
            files.extend(config_files(path));
        }
        if let Some(folder) = adapter {
            files.push(folder.join(Adapter::WEIGHTS));
        }
        let mut stamps = Vec::new();
        for file in files {
            let stamp = FileStamp::of(&file)?;
            stamps.push((file, stamp));
        }
        Ok(Self {
            stamps,
            lineage: OnceLock::new(),
        })
    }
}

impl ModelFiles {
    /// The model's identity and its sources. The first call hashes the tensors on all cores, unless
    /// their digests are in the machine's cache. `weights_sha256` is left out.
    pub fn lineage(&self) -> Result<&Lineage, LoadError> {
        if let Some(lineage) = self.identity.lineage.get() {
            return Ok(lineage);
        }
        self.check_unchanged()?;
        let base_identity = base_identity(&self.checkpoint)?;
        let base_sources = sources::of_base(&self.base, &self.checkpoint, &base_identity)?;
        let base = Lineage {
            model: ModelIdentity {
                base_identity: Some(base_identity),
                ..Default::default()
            },
            sources: base_sources,
        };
        let contract = &self.decision.contract;
        let lineage = match &self.adapter {
            Some((adapter, folder)) => with_adapter(base, folder, &adapter.config, contract)?,
            // The sources' own contracts stand for the artifact's, unless the user replaces it.
            None if self.overrides.contract.is_some() => Lineage {
                model: with_contract(base.model, contract),
                sources: base
                    .sources
                    .into_iter()
                    .map(|source| with_contract(source, contract))
                    .collect(),
            },
            None => Lineage {
                model: with_contract(base.model, contract),
                sources: base.sources,
            },
        };
        self.check_unchanged()?;
        Ok(self.identity.lineage.get_or_init(|| lineage))
    }

    /// [`lineage`](Self::lineage) with `weights_sha256`, which only one core can compute.
    pub fn lineage_with_file_hash(&self) -> Result<Lineage, LoadError> {
        let mut lineage = self.lineage()?.clone();
        lineage.model.weights_sha256 = Some(digest::of_whole_files(&self.checkpoint.files())?);
        self.check_unchanged()?;
        Ok(lineage)
    }

    /// Fails if a file has changed since the model was opened, as a digest of that file would then
    /// describe another model than the one in memory.
    fn check_unchanged(&self) -> Result<(), LoadError> {
        self.mapped_files.check()?;
        for (file, stamp) in &self.identity.stamps {
            if FileStamp::of(file)? != *stamp {
                return Err(LoadError::ChangedWhileOpening { file: file.clone() });
            }
        }
        Ok(())
    }

    /// The lineage with as much as is needed to compare it with the model that `made_from` names.
    pub(super) fn lineage_to_compare_with(
        &self,
        made_from: &MadeFrom,
    ) -> Result<Lineage, LoadError> {
        if ModelIdentity::recorded_in(made_from).has_digests() {
            Ok(self.lineage()?.clone())
        } else {
            self.lineage_with_file_hash()
        }
    }

    /// The model's provenance: its identity, its sources, and the base model's name.
    pub fn made_from(&self) -> Result<MadeFrom, LoadError> {
        let mut made_from = MadeFrom::from([("base_model".into(), self.base.name.clone())]);
        if let Some(revision) = &self.base.revision {
            made_from.insert("base_revision".into(), revision.clone());
        }
        self.lineage_with_file_hash()?.record_in(&mut made_from);
        Ok(made_from)
    }
}

/// The `base_identity` of the checkpoint in `folder`.
pub fn folder_identity(folder: &Path) -> Result<String, LoadError> {
    Ok(base_identity(&Checkpoint::open_folder(folder)?)?)
}

/// The digest of a checkpoint's tensors, config and tokenizer.
fn base_identity(checkpoint: &Checkpoint) -> Result<String, FormatError> {
    let files = checkpoint.files();
    let CheckpointOrigin::Folder { path, .. } = checkpoint.origin() else {
        return digest::of_gguf(&files);
    };
    let mut configs = Vec::new();
    for file in config_files(path) {
        // A processor's file that cannot be read only keeps the model from taking images.
        configs.push(digest::of_config(&file).ok());
    }
    Ok(digest::of_value(&json!({
        "tensors": digest::of_safetensors(&files)?,
        "configs": configs,
        "tokenizer": digest::of_tokenizer(&path.join(Tokenizer::FILE))?,
    })))
}

fn config_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    CONFIG_FILES
        .into_iter()
        .map(|name| folder.join(name))
        .filter(|file| file.exists())
}

/// The lineage of the adapter in `folder` on `base`. Its sources are the same adapter on each model
/// that `base` was converted from.
pub(super) fn with_adapter(
    base: Lineage,
    folder: &Path,
    config: &AdapterConfig,
    contract: &Contract,
) -> Result<Lineage, FormatError> {
    let file_hash = digest::of_whole_files(&[folder.join(Adapter::WEIGHTS)])?;
    let adapter_identity = digest::of_value(&config.identity_keys(&file_hash));
    let adapted = |base: &ModelIdentity| {
        let model = ModelIdentity {
            adapter_identity: Some(adapter_identity.clone()),
            adapter_sha256: Some(file_hash.clone()),
            ..base.clone()
        };
        with_contract(model, contract)
    };
    Ok(Lineage {
        model: adapted(&base.model),
        sources: base.unmerged_sources().map(adapted).collect(),
    })
}

fn with_contract(model: ModelIdentity, contract: &Contract) -> ModelIdentity {
    let mut keys = json!(contract);
    if let Some(keys) = keys.as_object_mut() {
        keys.retain(|key, _| !IRRELEVANT_CONTRACT_KEYS.contains(&key.as_str()));
    }
    ModelIdentity {
        contract_identity: Some(digest::of_value(&keys)),
        contract_sha256: Some(contract.sha256()),
        ..model
    }
}
