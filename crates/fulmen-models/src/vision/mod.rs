//! The vision towers, which turn an image into tokens for the text model. They are never trained.
//!
//! A tower comes from a checkpoint folder or from an `mmproj` file, which is llama.cpp's GGUF file
//! for a vision tower and its projector.
//!
//! The towers compute only through [`Ops`](fulmen_kernels::Ops), never with a tensor's own
//! arithmetic or `narrow`. On a GPU, those could compile a kernel for an image of a new size.

mod config;
mod error;
mod folder_keys;
mod gemma4;
mod loader;
mod mmproj_keys;
mod patches;
mod plan;
mod processor_keys;
mod qwen3_5;
mod tower;
mod weights;

pub use config::VisionConfig;
pub use error::VisionConfigError;
pub use tower::{SoftTokens, VisionTower};
pub use weights::VisionWeights;
