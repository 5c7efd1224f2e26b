//! Chooses the model that an id names in a commit, and fetches its files: the small ones first, so
//! that a model which cannot be run is refused before its weights are downloaded.
//!
//! A *prefix* is a folder's path with a slash at its end, or is empty for the repository's top.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use fulmen_decision::ServeConfig;
use fulmen_formats::manifest::Artifact;
use fulmen_formats::{Manifest, text};
use fulmen_models::{Adapter, AdapterConfig, Checkpoint, FolderConfig, UnknownKeys};
use serde::Deserialize;

use super::FetchScope;
use super::error::HubError;
use super::gguf_names::{self, DEFAULT_TAG};
use super::id::HubId;
use super::snapshot::Snapshot;
use crate::file_names::{TOKENIZER_FOLDER, is_legal_text, is_mmproj};
use crate::peers::peer_file_names;

/// The name endings of the small files that a model is run or exported with.
const SUPPORTING_ENDINGS: [&str; 4] = [".json", ".jinja", "merges.txt", MODEL_CARD];
const MODEL_CARD: &str = "README.md";
const SINGLE_WEIGHTS_FILE: &str = "model.safetensors";

/// Fetches the model that `id` names, and returns its GGUF file or its folder.
pub fn fetch_model(
    snapshot: &Snapshot,
    id: &HubId,
    scope: FetchScope,
    ignored_keys: &[String],
) -> Result<PathBuf, HubError> {
    let selection = Selection {
        snapshot,
        scope,
        ignored_keys,
    };
    let model = selection.choose(id)?;
    if selection.is_gguf(&model) {
        selection.fetch_gguf(&model)
    } else {
        selection.fetch_folder(&model)
    }
}

/// Splits a path into the prefix of its folder, and its last name.
pub fn split_name(path: &str) -> (&str, &str) {
    path.split_at(path.rfind('/').map_or(0, |slash| slash + 1))
}

fn prefix_of(folder: &str) -> String {
    match folder {
        "" => String::new(),
        folder => format!("{folder}/"),
    }
}

fn is_weights(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}

struct Selection<'a> {
    snapshot: &'a Snapshot<'a>,
    scope: FetchScope,
    /// The unknown keys that a config may have.
    ignored_keys: &'a [String],
}

impl Selection<'_> {
    /// The path in the repository of the model's folder or GGUF file.
    fn choose(&self, id: &HubId) -> Result<String, HubError> {
        let path = id.path.unwrap_or_default();
        if self.is_gguf(path) {
            return match id.tag {
                Some(tag) => Err(HubError::TagWithFile { tag: tag.into() }),
                None => Ok(path.into()),
            };
        }
        let prefix = prefix_of(path);
        if id.tag.is_none() && self.is_model_folder(&prefix) {
            return Ok(path.into());
        }
        if self.is_release(&prefix)? {
            let manifest = Manifest::open(&self.snapshot.path(&prefix));
            let manifest = manifest.map_err(HubError::Refused)?;
            if let Some(artifact) = self.choose_artifact(&prefix, &manifest, id.tag)? {
                return Ok(format!("{prefix}{}", artifact.path));
            }
        }

        let inside = |file: &&str| file.starts_with(&prefix);
        let models = gguf_names::models(self.snapshot.names().filter(inside));
        match (&models[..], id.tag) {
            ([], _) => Err(self.no_model(id)),
            // Without the listing, the only file in the cache may be one of many.
            ([model], None) if self.snapshot.is_listed => Ok(model.to_string()),
            (_, tag) => Ok(gguf_names::with_tag(&models, tag.unwrap_or(DEFAULT_TAG))?.into()),
        }
    }

    fn is_gguf(&self, path: &str) -> bool {
        path.ends_with(".gguf") && self.snapshot.has(path)
    }

    fn has(&self, prefix: &str, name: &str) -> bool {
        self.snapshot.has(&format!("{prefix}{name}"))
    }

    /// The files directly in a folder whose names are `wanted`.
    fn files_in(&self, prefix: &str, wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let mut files = Vec::new();
        for file in self.snapshot.names() {
            let (folder, name) = split_name(file);
            if folder == prefix && !name.starts_with('.') && wanted(name) {
                files.push(file.to_owned());
            }
        }
        files
    }

    /// Whether a folder holds a checkpoint or an adapter. GGUF repositories often have a config
    /// too, so that alone counts only if no weights are wanted.
    fn is_model_folder(&self, prefix: &str) -> bool {
        let has_any = |names: &[&str]| names.iter().any(|name| self.has(prefix, name));
        if self.scope == FetchScope::NoWeights {
            return has_any(&[FolderConfig::FILE, AdapterConfig::FILE]);
        }
        if self.has(prefix, AdapterConfig::FILE) {
            return self.has(prefix, Adapter::WEIGHTS);
        }
        self.has(prefix, FolderConfig::FILE) && has_any(&[SINGLE_WEIGHTS_FILE, Checkpoint::INDEX])
    }

    /// The error for a folder without a model. It names the folders that have one.
    fn no_model(&self, id: &HubId) -> HubError {
        let prefixes: BTreeSet<&str> = self
            .snapshot
            .names()
            .map(|file| split_name(file).0)
            .collect();
        let mut others = Vec::new();
        for prefix in prefixes {
            if self.is_model_folder(prefix) {
                let other = format!("{}/{prefix}", id.repository());
                others.push(other.trim_end_matches('/').to_owned());
            }
        }
        match (id.tag, id.path) {
            (Some(tag), _) => HubError::TagWithoutGguf { tag: tag.into() },
            (None, None) if self.scope == FetchScope::NoWeights && others.is_empty() => {
                HubError::NoConfig
            }
            (None, path) => HubError::NoWeights {
                path: path.map(String::from),
                others,
            },
        }
    }

    /// Fetches a folder's manifest, and returns whether there is one in Fulmen's format.
    fn is_release(&self, prefix: &str) -> Result<bool, HubError> {
        if !self.has(prefix, Manifest::FILE) {
            return Ok(false);
        }
        self.snapshot
            .fetch(&format!("{prefix}{}", Manifest::FILE))?;
        Ok(Manifest::is_in(&self.snapshot.path(prefix)))
    }

    /// The artifact of the format `tag`, if there is one. Without a tag, this is one that was
    /// uploaded, failed no gate, and is no stock copy.
    fn choose_artifact<'m>(
        &self,
        prefix: &str,
        manifest: &'m Manifest,
        tag: Option<&str>,
    ) -> Result<Option<&'m Artifact>, HubError> {
        let has_format = |artifact: &Artifact, tag| artifact.target.eq_ignore_ascii_case(tag);
        let artifacts = &manifest.artifacts;
        if let Some(tag) = tag {
            return Ok(artifacts.iter().find(|artifact| has_format(artifact, tag)));
        }
        let is_uploaded = |artifact: &Artifact| {
            let mut files = artifact.files.keys();
            files.any(|file| self.has(prefix, file))
        };
        let passed = artifacts
            .iter()
            .filter(|artifact| artifact.stands_for_release());
        let best = passed
            .min_by_key(|artifact| (!is_uploaded(artifact), !has_format(artifact, DEFAULT_TAG)));
        match best {
            Some(artifact) if is_uploaded(artifact) => Ok(Some(artifact)),
            Some(artifact) => Err(HubError::Missing {
                file: format!("{prefix}{}", artifact.path),
            }),
            None => Err(HubError::EveryArtifactFailed {
                format: artifacts[0].target.clone(),
            }),
        }
    }

    /// If `model` is an artifact, the files that its release lists for it, and the release's card
    /// and licence. The manifest is fetched, because it has the model's self-checks.
    fn released_files(&self, model: &str) -> Result<Vec<String>, HubError> {
        let (prefix, name) = split_name(model);
        if model.is_empty() || !self.is_release(prefix)? {
            return Ok(Vec::new());
        }
        // Opening the model reports a manifest that cannot be read.
        let manifest = Manifest::open(&self.snapshot.path(prefix));
        let artifacts = manifest.map_or(Vec::new(), |manifest| manifest.artifacts);
        let Some(artifact) = artifacts.iter().find(|artifact| artifact.path == name) else {
            return Ok(Vec::new());
        };
        let mut files = self.files_in(prefix, |name| name == MODEL_CARD || is_legal_text(name));
        files.extend(artifact.files.keys().map(|file| format!("{prefix}{file}")));
        Ok(files)
    }

    /// Fetches a checkpoint or an adapter.
    fn fetch_folder(&self, folder: &str) -> Result<PathBuf, HubError> {
        let prefix = prefix_of(folder);
        let path = self.snapshot.path(folder);
        let mut files = self.released_files(folder)?;
        if files.is_empty() {
            self.snapshot.check_whole(&prefix)?;
        }
        let is_adapter = self.has(&prefix, AdapterConfig::FILE);
        let wants_weights = self.scope != FetchScope::NoWeights;
        if wants_weights {
            self.check_config(&prefix, is_adapter)?;
        }

        let is_supporting = |name: &str| {
            SUPPORTING_ENDINGS.iter().any(|end| name.ends_with(end)) || is_legal_text(name)
        };
        files.extend(self.files_in(&prefix, is_supporting));
        files.extend(self.files_in(&format!("{prefix}{TOKENIZER_FOLDER}/"), is_supporting));
        files.extend(self.peer_file(&prefix));
        if is_adapter {
            // This file, in the folder above, shows that the adapter was trained on H2O's tokens.
            files.extend(self.files_in(split_name(folder).0, |name| name == ServeConfig::FILE));
        }
        let (mut weights, small_files): (Vec<String>, _) =
            files.into_iter().partition(|file| is_weights(file));
        self.snapshot.fetch_all(&small_files)?;
        if wants_weights {
            weights.extend(self.weight_files(&prefix, is_adapter)?);
            self.snapshot.fetch_all(&weights)?;
        }
        Ok(path)
    }

    /// Fetches a folder's config, and fails if opening the model would refuse it.
    fn check_config(&self, prefix: &str, is_adapter: bool) -> Result<(), HubError> {
        let folder = self.snapshot.path(prefix);
        let checked = if is_adapter {
            self.snapshot
                .fetch(&format!("{prefix}{}", AdapterConfig::FILE))?;
            let file = folder.join(AdapterConfig::FILE);
            AdapterConfig::open(&folder).and_then(|config| {
                UnknownKeys::check(&file, &config.unknown_keys, self.ignored_keys)
            })
        } else {
            self.snapshot
                .fetch(&format!("{prefix}{}", FolderConfig::FILE))?;
            let file = folder.join(FolderConfig::FILE);
            FolderConfig::open(&file).and_then(|config| {
                UnknownKeys::check(&file, &config.model.unknown_keys, self.ignored_keys)
            })
        };
        checked.map_err(HubError::Refused)
    }

    /// The safetensors files of a folder whose small files have been fetched.
    fn weight_files(&self, prefix: &str, is_adapter: bool) -> Result<Vec<String>, HubError> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }

        if is_adapter {
            return Ok(vec![format!("{prefix}{}", Adapter::WEIGHTS)]);
        }
        let mut names = BTreeSet::new();
        if self.has(prefix, Checkpoint::INDEX) {
            let path = self.snapshot.path(prefix).join(Checkpoint::INDEX);
            let index: Index = text::read_json(&path).map_err(HubError::Refused)?;
            names.extend(index.weight_map.into_values());
        }
        if self.has(prefix, SINGLE_WEIGHTS_FILE) {
            // The index is then often left over from shards that were deleted.
            names.retain(|name| self.has(prefix, name));
            names.insert(SINGLE_WEIGHTS_FILE.into());
        }
        Ok(names.iter().map(|name| format!("{prefix}{name}")).collect())
    }

    /// Fetches all parts of a GGUF model and its vision tower, and returns the first part.
    fn fetch_gguf(&self, model: &str) -> Result<PathBuf, HubError> {
        if self.scope == FetchScope::NoWeights {
            return Err(HubError::NoConfig);
        }
        let parts = gguf_names::parts(model);
        let path = self.snapshot.path(&parts[0]);
        let mut files = self.released_files(model)?;
        files.extend(parts);
        files.extend(self.peer_file(split_name(model).0));
        if self.scope == FetchScope::Everything {
            files.extend(self.vision_tower(model));
        }
        self.snapshot.fetch_all(&files)?;
        Ok(path)
    }

    /// One file that shows a folder to hold another tool's decision model, if there is any. Without
    /// it, the cached model would pass for an ordinary one.
    fn peer_file(&self, prefix: &str) -> Option<String> {
        let name = peer_file_names().find(|name| self.has(prefix, name))?;
        Some(format!("{prefix}{name}"))
    }

    /// An `mmproj` file beside the model or else at the repository's top, in F16 if there is one.
    fn vision_tower(&self, model: &str) -> Option<String> {
        let mut towers = self.files_in(split_name(model).0, is_mmproj);
        if towers.is_empty() {
            towers = self.files_in("", is_mmproj);
        }
        let is_f16 = |file: &String| file.to_lowercase().ends_with("-f16.gguf");
        towers.into_iter().min_by_key(|file| !is_f16(file))
    }
}
