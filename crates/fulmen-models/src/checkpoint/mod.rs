//! A model's weights, memory-mapped and checked against its configuration.

mod editing;
mod folder;
mod folder_config;
mod fp8;
mod gguf;
mod gguf_start;
mod matching;
mod names;
mod origin;
mod quantization_config;
mod shard;
mod weights;

pub use folder_config::FolderConfig;
pub(crate) use names::{MULTIMODAL_TEXT_PREFIX, TEXT_ONLY_PREFIX, is_in_vision_tower};
pub use names::{prediction_head_name, text_name};
pub use origin::CheckpointOrigin;
pub use shard::Shard;
pub use weights::Checkpoint;
