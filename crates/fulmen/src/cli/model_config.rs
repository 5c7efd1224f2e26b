//! Finds a model's `config.json` without downloading its weights, for `plan` and
//! `export --dry-run`.

use std::path::PathBuf;

use anyhow::Result;
use fulmen_loader::{FetchScope, ModelSource};
use fulmen_models::{AdapterConfig, Checkpoint, FolderConfig, UnknownKeys};

use crate::cli::model_args::OverrideArgs;

/// A model whose config is on this machine, but whose weights are not.
pub struct ConfigOnlyModel {
    pub config_path: PathBuf,
    pub name: String,
    /// Whether the user named an adapter, whose base model this is.
    pub has_adapter: bool,
}

impl ConfigOnlyModel {
    /// Reads the config, and refuses the unknown keys that would keep the whole model from opening.
    pub fn open_config(&self, overrides: &OverrideArgs) -> Result<FolderConfig> {
        let config = FolderConfig::open(&self.config_path)?;
        let unknown = &config.model.unknown_keys;
        UnknownKeys::check(&self.config_path, unknown, &overrides.ignored.keys)?;
        Ok(config)
    }

    /// Finds the config of `model`, or of its base model if `model` is an adapter. Returns `None`
    /// if the weights are on this machine, so that the whole model can be opened instead.
    pub fn find(model: &str, overrides: &OverrideArgs) -> Result<Option<Self>> {
        let ignored_keys = &overrides.ignored.keys;
        let mut source = ModelSource::find(model, None, FetchScope::NoWeights, ignored_keys)?;
        let has_adapter = source.is_adapter();
        if has_adapter {
            let adapter_config = AdapterConfig::open(&source.path)?;
            source = source.base(
                &adapter_config,
                overrides.base.as_deref(),
                FetchScope::NoWeights,
                ignored_keys,
            )?;
        }
        if source.path.is_dir() {
            if Checkpoint::has_weights(&source.path) {
                return Ok(None);
            }
            return Ok(Some(Self {
                config_path: source.path.join(FolderConfig::FILE),
                name: source.name,
                has_adapter,
            }));
        }
        // A single file is either GGUF weights, or a config such as `NAME.config.json`.
        let Some(stem) = source.name.strip_suffix(".json") else {
            return Ok(None);
        };
        let name = stem.trim_end_matches("config").trim_end_matches('.');
        Ok(Some(Self {
            config_path: source.path,
            name: name.to_owned(),
            has_adapter,
        }))
    }
}
