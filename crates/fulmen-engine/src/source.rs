//! From the value of `--model` to a path on this machine.

use std::path::{Path, PathBuf};

use fulmen_formats::manifest::Artifact;
use fulmen_formats::{FormatError, IoContext, Manifest};
use fulmen_models::{AdapterConfig, FolderConfig};

use crate::EngineError;
use crate::hub::HubId;

/// What to download of a hub model.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum Fetch {
    Everything,
    /// Without a GGUF file's vision tower.
    TextModel,
    NoWeights,
}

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

/// A model's place in a release.
#[allow(missing_docs)]
pub struct Release {
    pub folder: PathBuf,
    pub manifest: Manifest,
    pub artifact: Artifact,
}

impl Source {
    /// A path that exists wins over a hub id. A release folder stands for its first artifact that failed no gate.
    pub fn find(model: &str, revision: Option<&str>, fetch: Fetch) -> Result<Self, EngineError> {
        let path = Path::new(model);
        if path.exists() {
            return Ok(Self::local(path)?);
        }
        let id = HubId::parse(model).ok_or_else(|| EngineError::NotFound(model.into()))?;
        id.fetch(revision, fetch)
    }

    pub(crate) fn local(path: &Path) -> Result<Self, FormatError> {
        let is_model = [FolderConfig::FILE, AdapterConfig::FILE]
            .iter()
            .any(|file| path.join(file).exists());
        if path.is_dir() && !is_model {
            if !path.join(Manifest::FILE).exists() {
                let reason = "the folder has no config.json, adapter_config.json or manifest.json; \
                    pass a model's folder or a .gguf file";
                return Err(FormatError::invalid(path, reason));
            }
            let artifacts = Manifest::open(path)?.artifacts;
            let passed = artifacts
                .iter()
                .filter(|artifact| artifact.failures().is_empty());
            // Users download only some artifacts of a release.
            let passed = passed
                .min_by_key(|artifact| !path.join(&artifact.path).exists())
                .ok_or_else(|| {
                    let first = path.join(&artifacts[0].path);
                    FormatError::invalid(
                        path,
                        format!(
                            "every artifact failed its gate; to use one anyway, name it: {}",
                            first.display()
                        ),
                    )
                })?;
            return Self::local(&path.join(&passed.path));
        }
        let absolute = if path.is_dir() {
            path.canonicalize()
        } else {
            std::path::absolute(path)
        }
        .reading(path)?;
        let name = absolute.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self {
            path: path.into(),
            name: name.trim_end_matches(".gguf").into(),
            reference: absolute.display().to_string(),
            revision: None,
        })
    }

    /// The base of this adapter: the one that is `named`, or else the one that it records.
    pub fn base(
        &self,
        config: &AdapterConfig,
        named: Option<&str>,
        fetch: Fetch,
    ) -> Result<Self, EngineError> {
        let invalid = |reason| Err(FormatError::invalid(&self.path, reason).into());
        let base = match (
            named,
            config.base.as_deref().filter(|base| !base.is_empty()),
        ) {
            (Some(named), _) => Self::find(named, None, fetch)?,
            (None, Some(recorded)) => {
                let beside = self.path.join(recorded).to_string_lossy().into_owned();
                let location = if Path::new(&beside).exists() {
                    &beside
                } else {
                    recorded
                };
                Self::find(location, config.revision.as_deref(), fetch)
                    .map_err(|error| EngineError::Base(error.into()))?
            }
            (None, None) => return invalid("the adapter names no base model; pass --base"),
        };
        if base.is_adapter() {
            return invalid(
                "the adapter's base is an adapter too; export that to safetensors and pass it with --base",
            );
        }
        Ok(base)
    }

    /// The release that lists this model, if one does.
    pub fn release(&self) -> Result<Option<Release>, FormatError> {
        Self::release_of(&self.path)
    }

    /// The release that lists the model at `path`, if one does.
    pub fn release_of(path: &Path) -> Result<Option<Release>, FormatError> {
        let path = std::path::absolute(path).reading(path)?;
        let Some(release) = path.parent().filter(|folder| Manifest::is_in(folder)) else {
            return Ok(None);
        };
        let manifest = Manifest::open(release)?;
        let own = manifest
            .artifacts
            .iter()
            .find(|artifact| release.join(&artifact.path) == path)
            .cloned();
        Ok(own.map(|artifact| Release {
            folder: release.into(),
            manifest,
            artifact,
        }))
    }

    /// Whether this is a PEFT adapter, which needs a base.
    pub fn is_adapter(&self) -> bool {
        self.path.join(AdapterConfig::FILE).exists()
    }
}
