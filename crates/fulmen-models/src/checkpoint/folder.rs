//! A checkpoint as transformers saves it: `config.json` and one or more safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fulmen_formats::{FormatError, Matrix, safetensors, text};
use indexmap::IndexMap;
use serde::Deserialize;

use super::{Checkpoint, FolderConfig, Origin, match_plan};
use crate::plan::HEAD;
use crate::{ModelError, TensorSpec};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A model with a vision tower uses the first, and a text-only one the second.
const TEXT_PREFIXES: [&str; 2] = ["model.language_model.", "model."];
const SET_ASIDE_PREFIXES: [&str; 5] = [
    "model.visual.",
    "model.vision_tower.",
    "model.embed_vision.",
    "mtp.",
    "model.mtp.",
];

/// One safetensors file of a checkpoint. FP8 scales are part of their weights, and are not listed.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Shard {
    pub file_name: String,
    pub tensors: IndexMap<String, Matrix>,
}

/// Vision and multi-token-prediction tensors, and the rotary tables that old Llama files carry.
pub(super) fn is_set_aside(name: &str) -> bool {
    SET_ASIDE_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || name.ends_with(".rotary_emb.inv_freq")
}

/// A name without the text model's prefix, if it has that prefix.
pub fn text_name(name: &str) -> Option<&str> {
    TEXT_PREFIXES
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .filter(|_| !is_set_aside(name))
}

impl Checkpoint {
    /// The name of the file that says which shard holds each tensor.
    pub const INDEX: &str = INDEX;

    /// Whether `folder` holds weights, and not just a config.
    pub fn has_weights(folder: &Path) -> bool {
        shard_names(folder).is_ok_and(|names| names.iter().all(|name| folder.join(name).exists()))
    }

    /// Opens a folder.
    pub fn open_folder(path: &Path) -> Result<Self, ModelError> {
        let folder_config = FolderConfig::open(&path.join(FolderConfig::FILE))?;
        let mut config = folder_config.model.clone();

        let (mut shards, mut stored) = (Vec::new(), IndexMap::new());
        for file_name in shard_names(path)? {
            let tensors = safetensors::open(&path.join(&file_name))?;
            for (name, tensor) in &tensors {
                if stored.insert(name.clone(), tensor.clone()).is_some() {
                    return Err(FormatError::invalid(
                        path,
                        format!("tensor {name} is in two of the files"),
                    )
                    .into());
                }
            }
            shards.push(Shard {
                file_name,
                tensors: tensors
                    .into_iter()
                    .map(|(name, tensor)| (name, tensor.into()))
                    .collect(),
            });
        }
        let scaled = folder_config
            .fp8
            .take_scales(&mut stored)
            .map_err(|reason| FormatError::invalid(path, reason))?;
        for Shard { tensors, .. } in &mut shards {
            tensors.retain(|name, matrix| {
                scaled
                    .get(name)
                    .inspect(|&weights| *matrix = weights.clone());
                stored.contains_key(name)
            });
        }
        // A stored head is used even where the config calls it tied.
        config.tie_word_embeddings &= !stored.contains_key(HEAD);
        let [with_vision, text_only] = TEXT_PREFIXES;
        let prefix = if stored.keys().any(|name| name.starts_with(with_vision)) {
            with_vision
        } else {
            text_only
        };
        let locate = |spec: &TensorSpec| (spec.full_name(prefix), spec.shape.clone());
        let (found, set_aside) = match_plan(path, config.plan(), stored, locate, is_set_aside)?;
        let views = found.into_iter().map(|(spec, tensor)| {
            let matrix = scaled
                .get(&spec.full_name(prefix))
                .cloned()
                .unwrap_or(tensor.into());
            (spec, matrix)
        });
        Ok(Self {
            prefix,
            set_aside,
            ..Self::new(
                config,
                views,
                Origin::Folder {
                    path: path.into(),
                    config: folder_config.into(),
                    shards,
                },
            )
        })
    }
}

fn shard_names(folder: &Path) -> Result<BTreeSet<String>, FormatError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let index_path = folder.join(INDEX);
    if folder.join(WEIGHTS).exists() {
        return Ok([WEIGHTS.to_owned()].into());
    }
    if !index_path.exists() {
        let reason = format!(
            "there is no {WEIGHTS} or {INDEX}; Fulmen reads safetensors and GGUF weights only"
        );
        return Err(FormatError::invalid(folder, reason));
    }
    let names: BTreeSet<String> = text::read_json::<Index>(&index_path)?
        .weight_map
        .into_values()
        .collect();
    match names
        .iter()
        .find(|name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        Some(name) => Err(FormatError::invalid(
            &index_path,
            format!("{name:?} is not a file beside the index"),
        )),
        None => Ok(names),
    }
}
