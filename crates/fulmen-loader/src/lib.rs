//! Finds a model's files, downloads them if necessary, and opens them. It never opens a device.
//!
//! - [`ModelSource`] resolves a path or a hub id to files on this machine.
//! - [`ModelFiles`] is an opened model whose weights are only memory-mapped. It never changes.
//! - [`ServingConfig`] holds the model's serving settings, with the user's overrides applied.
//! - [`ConvertedWeights`] is a copy of some of the weights in another precision.
//!
//! Errors and notices name no command-line flags, because the library's users see them too.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod error;
mod file_names;
mod fulmen_keys;
pub mod gguf_keys;
mod gguf_parts;
mod hub;
mod local_base;
mod model_files;
mod notice;
mod overrides;
mod peers;
mod serving;
mod source;
mod vision;

pub use error::{ErrorFormatter, LoadError};
pub use file_names::TOKENIZER_FOLDER;
pub use fulmen_data::Progress;
pub use gguf_parts::first_part_in;
pub use hub::{FetchScope, HubError, is_in_hub_cache};
pub use model_files::{
    ConvertedMatrices, ConvertedWeights, GGUF_SOURCES_KEY, LLAMA_SERVER_RECORD_TOKENS, ModelFiles,
    fits_adapter_as_trained, folder_identity, provenances_in,
};
pub use notice::ModelNotice;
pub use overrides::ModelOverrides;
pub use serving::ServingConfig;
pub use source::{ModelSource, ReleaseEntry};
pub use vision::NoTowerReason;
