//! A checkpoint as transformers saves it: `config.json` and one or more safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fulmen_formats::{FormatError, StoredTensor, safetensors, text};
use indexmap::IndexMap;
use serde::Deserialize;

use super::{Checkpoint, Origin, match_plan};
use crate::plan::HEAD;
use crate::{ModelConfig, ModelError, TensorSpec};

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// A model with a vision tower uses the first, and a text-only one the second.
const TEXT_PREFIXES: [&str; 2] = ["model.language_model.", "model."];
const SET_ASIDE_PREFIXES: [&str; 5] =
    ["model.visual.", "model.vision_tower.", "model.embed_vision.", "mtp.", "model.mtp."];

/// One safetensors file of a checkpoint.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Shard {
    pub file_name: String,
    pub tensors: IndexMap<String, StoredTensor>,
}

/// Vision and multi-token-prediction tensors, and the rotary tables that old Llama files carry.
pub(super) fn is_set_aside(name: &str) -> bool {
    SET_ASIDE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || name.ends_with(".rotary_emb.inv_freq")
}

/// A name without the text model's prefix, if it has that prefix.
pub(crate) fn text_name(name: &str) -> Option<&str> {
    TEXT_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).filter(|_| !is_set_aside(name))
}

impl Checkpoint {
    /// Opens a folder.
    pub fn open_folder(path: &Path) -> Result<Self, ModelError> {
        let config_path = path.join("config.json");
        let config = ModelConfig::from_json(&text::read_json(&config_path)?);
        let mut config = config.map_err(|reason| FormatError::invalid(&config_path, reason))?;

        let (mut shards, mut stored) = (Vec::new(), IndexMap::new());
        for file_name in shard_names(path)? {
            let tensors = safetensors::open(&path.join(&file_name))?;
            for (name, tensor) in &tensors {
                if stored.insert(name.clone(), tensor.clone()).is_some() {
                    return Err(
                        FormatError::invalid(path, format!("tensor {name} is in two of the files")).into()
                    );
                }
            }
            shards.push(Shard { file_name, tensors });
        }
        // A stored head is used even where the config calls it tied.
        config.tie_word_embeddings &= !stored.contains_key(HEAD);
        let [with_vision, text_only] = TEXT_PREFIXES;
        let prefix =
            if stored.keys().any(|name| name.starts_with(with_vision)) { with_vision } else { text_only };
        let locate = |spec: &TensorSpec| {
            (format!("{}{}", if spec.name == HEAD { "" } else { prefix }, spec.name), spec.shape.clone())
        };
        let (found, set_aside) = match_plan(path, config.plan(), stored, locate, is_set_aside)?;
        let views = found.into_iter().map(|(spec, tensor)| (spec, tensor.into()));
        Ok(Self {
            prefix,
            set_aside,
            ..Self::new(config, views, Origin::Folder { path: path.into(), shards })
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
        let reason =
            format!("there is no {WEIGHTS} or {INDEX}; Fulmen reads safetensors and GGUF weights only");
        return Err(FormatError::invalid(folder, reason));
    }
    let names: BTreeSet<String> = text::read_json::<Index>(&index_path)?.weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => {
            Err(FormatError::invalid(&index_path, format!("{name:?} is not a file beside the index")))
        }
        None => Ok(names),
    }
}
