//! Where a checkpoint came from, with the parts of its files that the text model does not use.

use std::path::PathBuf;

use fulmen_formats::gguf::Metadata;

use super::folder_config::FolderConfig;
use super::shard::Shard;

/// Where a checkpoint's tensors came from.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields' names say what they hold")]
pub enum CheckpointOrigin {
    /// A folder as transformers saves it.
    Folder {
        path: PathBuf,
        config: Box<FolderConfig>,
        shards: Vec<Shard>,
    },
    /// A GGUF file. If the model is split, `path` is the first of its `files`.
    Gguf {
        path: PathBuf,
        files: Vec<PathBuf>,
        metadata: Metadata,
    },
    /// Made in memory, as `doctor`'s tiny models are. Its tensors need none of the conversions
    /// that a file's do.
    Generated,
}
