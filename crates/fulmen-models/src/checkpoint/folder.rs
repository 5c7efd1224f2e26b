//! Opens a folder as transformers saves it: `config.json` and one or more safetensors files.
//!
//! A *shard* is one of those safetensors files. A model's *plan* is the list of tensors that its
//! config implies.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fulmen_formats::{FormatError, Matrix, StoredTensor, safetensors, text};
use indexmap::IndexMap;
use serde::Deserialize;

use super::folder_config::FolderConfig;
use super::matching::match_plan;
use super::names::{MULTIMODAL_TEXT_PREFIX, TEXT_ONLY_PREFIX, is_unused_by_text_model};
use super::origin::CheckpointOrigin;
use super::shard::Shard;
use super::weights::Checkpoint;
use crate::error::{ModelError, WeightFilesError};
use crate::tensor_spec::HEAD;

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";

/// The content of [`INDEX_FILE`].
#[derive(Deserialize)]
struct Index {
    /// The file name of each tensor.
    weight_map: BTreeMap<String, String>,
}

impl Checkpoint {
    /// The name of the file that says which shard holds each tensor.
    pub const INDEX: &str = INDEX_FILE;

    /// Whether `folder` holds weights, and not just a config.
    pub fn has_weights(folder: &Path) -> bool {
        shard_names(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
    }

    /// Opens a folder.
    pub fn open_folder(path: &Path) -> Result<Self, ModelError> {
        let mut folder_config = FolderConfig::open(&path.join(FolderConfig::FILE))?;
        let (mut shards, mut stored) = open_shards(path)?;

        // Each FP8 weight absorbs its scales, which are then no longer tensors of their own.
        let fp8_weights = folder_config
            .fp8
            .take_scales(&mut stored)
            .map_err(|error| FormatError::invalid(path, error))?;
        for shard in &mut shards {
            shard.tensors.retain(|name, _| stored.contains_key(name));
            for (name, matrix) in &mut shard.tensors {
                if let Some(weight) = fp8_weights.get(name) {
                    *matrix = weight.clone();
                }
            }
        }

        // As in transformers, a stored head is used even if the config says that it is tied. vLLM
        // would skip that head, so an export must call it untied.
        if stored.contains_key(HEAD) && folder_config.model.tie_word_embeddings {
            folder_config.untie_head();
        }
        let config = folder_config.model.clone();
        let is_multimodal = stored
            .keys()
            .any(|name| name.starts_with(MULTIMODAL_TEXT_PREFIX));
        let prefix = if is_multimodal {
            MULTIMODAL_TEXT_PREFIX
        } else {
            TEXT_ONLY_PREFIX
        };
        let matched = match_plan(
            path,
            config.plan(),
            stored,
            |spec| (spec.full_name(prefix), spec.shape.clone()),
            is_unused_by_text_model,
        )?;

        let mut matrices = Vec::new();
        for (spec, tensor) in matched.tensors {
            let matrix = match fp8_weights.get(&spec.full_name(prefix)) {
                Some(weight) => weight.clone(),
                None => Matrix::from(tensor),
            };
            matrices.push((spec, matrix));
        }
        let origin = CheckpointOrigin::Folder {
            path: path.into(),
            config: Box::new(folder_config),
            shards,
        };
        let mut checkpoint = Self::new(config, matrices, origin);
        checkpoint.prefix = prefix;
        checkpoint.unused_tensor_count = matched.unused_count;
        Ok(checkpoint)
    }
}

/// Maps the folder's safetensors files. Returns them, and all of their tensors by name.
fn open_shards(folder: &Path) -> Result<(Vec<Shard>, IndexMap<String, StoredTensor>), FormatError> {
    check_one_set_of_weights(folder)?;
    let mut shards = Vec::new();
    let mut all_tensors = IndexMap::new();
    for file_name in shard_names(folder)? {
        let mut tensors = IndexMap::new();
        for (name, tensor) in safetensors::open(&folder.join(&file_name))? {
            if all_tensors.insert(name.clone(), tensor.clone()).is_some() {
                let cause = WeightFilesError::TensorInTwoShards { name };
                return Err(FormatError::invalid(folder, cause));
            }
            tensors.insert(name, Matrix::from(tensor));
        }
        shards.push(Shard { file_name, tensors });
    }
    Ok((shards, all_tensors))
}

/// Fails if the folder has both a single file and shards. transformers leaves the single file when
/// it saves shards over it, so either may be the newer.
fn check_one_set_of_weights(folder: &Path) -> Result<(), FormatError> {
    let index_path = folder.join(INDEX_FILE);
    if !folder.join(SINGLE_FILE).exists() || !index_path.exists() {
        return Ok(());
    }
    let index: Index = text::read_json(&index_path)?;
    let mut shards = index.weight_map.into_values();
    match shards.find(|name| name != SINGLE_FILE && folder.join(name).exists()) {
        Some(shard) => {
            let cause = WeightFilesError::TwoSetsOfWeights {
                single_file: SINGLE_FILE,
                shard,
            };
            Err(FormatError::invalid(folder, cause))
        }
        None => Ok(()),
    }
}

/// The names of the folder's safetensors files.
fn shard_names(folder: &Path) -> Result<BTreeSet<String>, FormatError> {
    if folder.join(SINGLE_FILE).exists() {
        return Ok(BTreeSet::from([SINGLE_FILE.to_owned()]));
    }
    let index_path = folder.join(INDEX_FILE);
    if !index_path.exists() {
        let cause = WeightFilesError::NoWeights {
            single_file: SINGLE_FILE,
            index_file: INDEX_FILE,
        };
        return Err(FormatError::invalid(folder, cause));
    }
    let index: Index = text::read_json(&index_path)?;
    let names: BTreeSet<String> = index.weight_map.into_values().collect();
    for name in &names {
        // A name with a directory in it could point outside the folder.
        if Path::new(name).file_name() != Some(name.as_ref()) {
            let cause = WeightFilesError::ShardOutsideFolder { name: name.clone() };
            return Err(FormatError::invalid(&index_path, cause));
        }
    }
    Ok(names)
}
