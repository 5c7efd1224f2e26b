//! The errors of a vision tower's configuration.
//!
//! An `mmproj` file is the separate GGUF file in which llama.cpp keeps a model's vision tower (its
//! image encoder).

use std::path::PathBuf;

use fulmen_formats::FormatError;

use crate::architectures::Architecture;
use crate::config_error::ConfigError;

/// Why a folder's files or an `mmproj` file's keys do not describe a tower that Fulmen can run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum VisionConfigError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    File(#[from] FormatError),
    /// The fault is in the `vision_config` section of `config.json`.
    #[error("vision_config: {cause}")]
    InModelConfig { cause: Box<VisionConfigError> },
    /// The fault is in the image processor's file.
    #[error("{}: {cause}", path.display())]
    InProcessorFile {
        path: PathBuf,
        cause: Box<VisionConfigError>,
    },
    /// Gemma 4 then masks an image's tokens as it does text.
    #[error(
        "text_config.use_bidirectional_attention is not \"vision\", and Fulmen does not read an \
         image one-way"
    )]
    CausalImages,
    #[error("it is not the mmproj file of a {architecture} model of width {hidden_size}")]
    WrongModel {
        architecture: Architecture,
        hidden_size: usize,
    },
    /// The key holds one value for each colour channel: red, green and blue.
    #[error("key {key} must have three values")]
    NotOnePerChannel { key: String },
    /// RoPE rotates pairs of dimensions, and each of the two image axes gets half of the pairs.
    #[error("each head's size must be a multiple of 4")]
    HeadSize,
    #[error("the epsilon, rope_theta and image_std must be above 0, and image_mean finite")]
    ConstantOutOfRange,
}
