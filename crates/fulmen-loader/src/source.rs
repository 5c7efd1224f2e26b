//! Resolves a model's path or hub id to files on this machine, downloading them if necessary.
//!
//! A *release* is a folder that `fulmen export` wrote. Its manifest lists *artifacts*: the same
//! model in several formats, each of which may have passed or failed a quality gate.

use std::path::{Path, PathBuf};

use fulmen_formats::gguf::PartName;
use fulmen_formats::manifest::Artifact;
use fulmen_formats::{FormatError, IoContext, Manifest};
use fulmen_models::{AdapterConfig, FolderConfig};

use crate::error::LoadError;
use crate::file_names::{is_gguf_model, is_model_folder};
use crate::gguf_parts::first_part_in;
use crate::hub::{self, FetchScope, HubError, HubId};
use crate::local_base;

/// Where a model's files are, and how to find them again.
#[derive(Clone, Debug)]
pub struct ModelSource {
    /// A GGUF file, a checkpoint folder or an adapter folder.
    pub path: PathBuf,
    /// The hub id, or the file's or folder's own name.
    pub name: String,
    /// What finds the model again: the hub id without its revision, or the absolute path. A path
    /// must not go into anything that is shared.
    pub reference: String,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
}

/// A release, and one model's entry in its manifest.
pub struct ReleaseEntry {
    /// The folder that contains the manifest.
    pub folder: PathBuf,
    /// The whole manifest.
    pub manifest: Manifest,
    /// The model's own entry.
    pub artifact: Artifact,
}

impl ModelSource {
    /// Finds `model`, which is a path or a hub id. A path that exists wins over a hub id, and a
    /// release folder stands for its first artifact that is on disk and failed no gate.
    ///
    /// `revision` is used for a hub id that names no revision itself. No weights are downloaded
    /// for a config that has other unknown keys than the `ignored_keys`.
    pub fn find(
        model: &str,
        revision: Option<&str>,
        scope: FetchScope,
        ignored_keys: &[String],
    ) -> Result<Self, LoadError> {
        let path = Path::new(model);
        // The folder above matters too, because a path may name one artifact of a release.
        for folder in path.ancestors().take(2) {
            fulmen_formats::finish_interrupted_commit(&Path::new(".").join(folder))?;
        }
        if path.exists() {
            return Self::local(path);
        }
        let id = HubId::parse(model)
            // A long path that starts in a folder here is mistyped, and is not sent to the hub.
            .filter(|id| id.path.is_none() || !Path::new(id.owner).is_dir())
            .ok_or_else(|| LoadError::NotFound(model.into()))?;
        let cached =
            hub::fetch(&id, revision, scope, ignored_keys).map_err(|reason| match reason {
                HubError::Refused(error) => LoadError::Model(error.into()),
                reason => LoadError::Hub {
                    id: id.without_revision(),
                    reason: Box::new(reason),
                },
            })?;
        Ok(Self {
            path: cached.path,
            name: id.repository(),
            reference: id.without_revision(),
            revision: Some(cached.commit),
        })
    }

    /// Finds the model in a file or folder on this machine.
    pub(crate) fn local(path: &Path) -> Result<Self, LoadError> {
        if let Some(first_part) = first_part_in(path)? {
            return Self::local(&first_part);
        }
        let has_config =
            path.join(FolderConfig::FILE).exists() || path.join(AdapterConfig::FILE).exists();
        if path.is_dir() && !has_config {
            return Self::local(&default_artifact(path)?);
        }
        let absolute = if path.is_dir() {
            path.canonicalize().reading(path)?
        } else {
            std::path::absolute(path).reading(path)?
        };
        let file_name = absolute.file_name().unwrap_or_default().to_string_lossy();
        let name = match PartName::parse(&file_name) {
            Some(part) => part.stem,
            None => file_name.trim_end_matches(".gguf"),
        };
        Ok(Self {
            path: path.into(),
            name: name.into(),
            reference: absolute.display().to_string(),
            revision: None,
        })
    }

    /// Finds the base model of this adapter: `user_base` if given, or else the one in its config.
    pub fn base(
        &self,
        config: &AdapterConfig,
        user_base: Option<&str>,
        scope: FetchScope,
        ignored_keys: &[String],
    ) -> Result<Self, LoadError> {
        let base = match user_base {
            Some(user_base) => Self::find(user_base, None, scope, ignored_keys)?,
            None => self.configured_base(config, scope, ignored_keys)?,
        };
        if base.is_adapter() {
            return Err(LoadError::BaseIsAdapter {
                adapter: self.path.clone(),
            });
        }
        Ok(base)
    }

    /// Finds the base model that the adapter's config names. A name that leads to no
    /// [local base](local_base::find) is a hub id, or a path from the current folder.
    fn configured_base(
        &self,
        config: &AdapterConfig,
        scope: FetchScope,
        ignored_keys: &[String],
    ) -> Result<Self, LoadError> {
        let Some(configured) = config.base.as_deref().filter(|base| !base.is_empty()) else {
            return Err(LoadError::NoBase {
                adapter: self.path.clone(),
            });
        };
        let location = if let Some(id) = self.in_same_commit(configured) {
            id
        } else if let Some(path) = local_base::find(&self.path, configured)? {
            path.to_string_lossy().into_owned()
        } else {
            configured.to_owned()
        };
        Self::find(&location, config.revision.as_deref(), scope, ignored_keys)
            .map_err(|error| LoadError::Base(Box::new(error)))
    }

    /// For a model in a subfolder on the hub, the id of what a path such as `..` leads to. The
    /// cache may not have those files yet.
    fn in_same_commit(&self, relative: &str) -> Option<String> {
        let commit = self.revision.as_ref()?;
        let id = HubId::parse(&self.reference)?.above(relative)?;
        Some(format!("{id}@{commit}"))
    }

    /// The release that lists this model, if one does.
    pub fn release(&self) -> Result<Option<ReleaseEntry>, FormatError> {
        Self::release_of(&self.path)
    }

    /// The release that lists the model at `path`, if one does.
    pub fn release_of(path: &Path) -> Result<Option<ReleaseEntry>, FormatError> {
        let path = std::path::absolute(path).reading(path)?;
        let Some(folder) = path.parent().filter(|folder| Manifest::is_in(folder)) else {
            return Ok(None);
        };
        let manifest = Manifest::open(folder)?;
        let artifact = manifest
            .artifacts
            .iter()
            .find(|artifact| folder.join(&artifact.path) == path)
            .cloned();
        Ok(artifact.map(|artifact| ReleaseEntry {
            folder: folder.into(),
            manifest,
            artifact,
        }))
    }

    /// Fails if this is an artifact that lacks a file which its release lists. Without its
    /// `decision.json`, for example, it would open with another contract and no temperatures.
    pub(crate) fn check_complete(&self) -> Result<(), LoadError> {
        let Ok(Some(release)) = self.release() else {
            return Ok(());
        };
        for file in release.artifact.files.keys() {
            let file = release.folder.join(file);
            if !file.exists() {
                return Err(LoadError::ListedFileMissing { file });
            }
        }
        Ok(())
    }

    /// Whether this is a PEFT adapter, which needs a base model.
    pub fn is_adapter(&self) -> bool {
        self.path.join(AdapterConfig::FILE).exists()
    }
}

/// The error for a folder that is no model. The folder of a run is often taken for one, so the
/// error names any models that are directly inside.
fn not_a_model(folder: &Path) -> LoadError {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut models: Vec<String> = entries
        .filter(|entry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            !name.starts_with('.') && (is_gguf_model(&name) || is_model_folder(&entry.path()))
        })
        .map(|entry| entry.path().display().to_string())
        .collect();
    models.sort();
    let folder = folder.to_owned();
    if models.is_empty() {
        LoadError::NotAModelFolder { folder }
    } else {
        LoadError::FolderOfModels { folder, models }
    }
}

/// The path of the artifact that a release folder stands for.
fn default_artifact(release: &Path) -> Result<PathBuf, LoadError> {
    if !release.join(Manifest::FILE).exists() {
        return Err(not_a_model(release));
    }
    let artifacts = Manifest::open(release)?.artifacts;
    let passed: Vec<PathBuf> = artifacts
        .iter()
        .filter(|artifact| artifact.stands_for_release())
        .map(|artifact| release.join(&artifact.path))
        .collect();
    // Users often download only some artifacts of a release, so prefer one that is present.
    if let Some(path) = passed.iter().find(|path| path.exists()) {
        return Ok(path.clone());
    }
    if let Some(file) = passed.first() {
        return Err(LoadError::ListedFileMissing { file: file.clone() });
    }
    Err(LoadError::EveryArtifactFailed {
        release: release.into(),
        first_artifact: release.join(&artifacts[0].path),
    })
}
