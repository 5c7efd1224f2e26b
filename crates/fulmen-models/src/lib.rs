//! Qwen3.5, Gemma 4 and Llama as Burn modules, with their tensor names in each format.
//!
//! Everything that differs between architectures is in `architectures/`, one file for each.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod adapter;
mod architectures;
mod blocks;
mod cache;
mod checkpoint;
mod config;
mod config_error;
mod encoded_rows;
mod error;
mod family;
mod footprint;
mod full_update;
mod gguf_keys;
mod gguf_mix;
mod json_keys;
mod keys;
mod layer_config;
mod layer_context;
mod lora;
mod merge;
mod model;
mod precision;
mod recode;
mod rope;
mod tensor_spec;
mod tensor_store;
mod tiny;
mod vision;

pub use adapter::{Adapter, AdapterConfig};
pub use architectures::Architecture;
pub use blocks::{InputSums, Linear};
pub use cache::ModelCache;
pub use checkpoint::{
    Checkpoint, CheckpointOrigin, FolderConfig, Shard, prediction_head_name, text_name,
};
pub use config::ModelConfig;
pub use config_error::{ConfigError, GgufExportError};
pub use error::ModelError;
pub use family::DecisionDefaults;
pub use footprint::{DeviceArithmetic, Footprint, MatrixSize, ModelPart, WeightSizes};
pub use full_update::FullUpdateSample;
pub use gguf_mix::GgufMix;
pub use keys::{PROCESSOR_SECTION, UnknownKeys, remove_keys};
pub use layer_context::ForwardInput;
pub use lora::LoraPair;
pub use merge::KeptUpdate;
pub use model::{Parameters, TextModel};
pub use precision::{Assignment, MatrixStorage, NothingToQuantize, Precision, UnknownPrecision};
pub use recode::{Recode, WeightValueError, WrittenMatrix};
pub use tensor_spec::TensorSpec;
pub use vision::{SoftTokens, VisionConfig, VisionConfigError, VisionTower, VisionWeights};
