//! From the value of `--model` to a path on this machine.

use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, IoContext, Manifest};
use fulmen_models::AdapterConfig;

use crate::EngineError;
use crate::hub::HubId;

/// Where a model's files are, and how to find them again.
#[derive(Clone, Debug)]
pub struct Source {
    /// A GGUF file, a checkpoint folder or an adapter folder.
    pub path: PathBuf,
    /// The hub id, or the file's or folder's own name.
    pub name: String,
    /// The hub id without its revision, or the absolute path.
    pub reference: String,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
}

impl Source {
    /// A path that exists wins over a hub id. A release folder stands for its first artifact.
    pub fn find(model: &str, revision: Option<&str>) -> Result<Self, EngineError> {
        let path = Path::new(model);
        if path.exists() {
            return Ok(Self::local(path)?);
        }
        let id = HubId::parse(model).ok_or_else(|| EngineError::NotFound(model.into()))?;
        id.fetch(revision)
    }

    fn local(path: &Path) -> Result<Self, FormatError> {
        let is_model = ["config.json", AdapterConfig::FILE].iter().any(|file| path.join(file).exists());
        if path.is_dir() && !is_model {
            if !path.join(Manifest::FILE).exists() {
                let reason = "the folder has no config.json, adapter_config.json or manifest.json; \
                    pass a model's folder or a .gguf file";
                return Err(FormatError::invalid(path, reason));
            }
            return Self::local(&path.join(&Manifest::open(path)?.artifacts[0].path));
        }
        let absolute =
            if path.is_dir() { path.canonicalize() } else { std::path::absolute(path) }.reading(path)?;
        let name = absolute.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self {
            path: path.into(),
            name: name.trim_end_matches(".gguf").into(),
            reference: absolute.display().to_string(),
            revision: None,
        })
    }

    /// Whether this is a PEFT adapter, which needs a base.
    pub fn is_adapter(&self) -> bool {
        self.path.join(AdapterConfig::FILE).exists()
    }
}
