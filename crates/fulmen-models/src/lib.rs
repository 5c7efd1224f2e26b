//! Qwen3.5, Gemma 4 and Llama as Burn modules, with their tensor names in each format.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod adapter;
mod architectures;
mod blocks;
mod checkpoint;
mod config;
mod error;
mod footprint;
mod model;
mod pass;
mod plan;
mod precision;
mod recode;
mod tiny;
mod vision;

pub use adapter::{Adapter, AdapterConfig, LoraPair};
pub use architectures::Architecture;
pub use blocks::{InputSums, Linear};
pub use checkpoint::{Checkpoint, FolderConfig, Origin, Shard, prediction_head_name, text_name};
pub use config::ModelConfig;
pub use error::ModelError;
pub use footprint::Footprint;
pub use model::{Parameters, TextModel};
pub use pass::{Input, State};
pub use plan::TensorSpec;
pub use precision::{Assignment, Mix, Precision, Storage};
pub use recode::Recode;
pub use vision::{SoftTokens, VisionConfig, VisionTower, VisionWeights};
