//! The safetensors files of a checkpoint folder.

use fulmen_formats::Matrix;
use indexmap::IndexMap;

/// One safetensors file of a checkpoint.
#[derive(Clone, Debug)]
pub struct Shard {
    /// The file's name inside the folder.
    pub file_name: String,
    /// The tensors by their full names. FP8 scales are part of their weights, and are not listed.
    pub tensors: IndexMap<String, Matrix>,
}

impl Shard {
    /// Finds a tensor in any of `shards` by its full name.
    pub(crate) fn find_tensor<'a>(shards: &'a [Self], name: &str) -> Option<&'a Matrix> {
        shards.iter().find_map(|shard| shard.tensors.get(name))
    }
}
