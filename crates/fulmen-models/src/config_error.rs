//! The errors of a model's configuration, and the checks that all readers of one share.

use fulmen_formats::MetadataKeyError;

/// The limit on most sizes. It keeps the product of two sizes from overflowing.
pub(crate) const MAX_SIZE: usize = 1 << 24;
/// The limit on the number of heads, and on the size of one head.
pub(crate) const MAX_HEAD_SIZE: usize = 1 << 12;
/// The limit on the width of all of a layer's heads together.
pub(crate) const MAX_HEADS_WIDTH: usize = 1 << 16;
/// The limit on the number of layers. It keeps a damaged config from causing a huge allocation.
pub(crate) const MAX_LAYERS: usize = 1 << 10;
/// The feature that the keys for experts turn on, in [`ConfigError::UnsupportedFeature`].
pub(crate) const EXPERTS: &str = "mixtures of experts, such as Gemma 4 26B-A4B";

/// Why a `config.json` or a GGUF file's keys do not describe a model that Fulmen can run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum ConfigError {
    #[error("{key} is missing")]
    MissingKey { key: String },
    #[error("{key}: {cause}")]
    WrongType {
        key: String,
        cause: serde_json::Error,
    },
    #[error("{key} must be an object")]
    NotAnObject { key: String },
    /// A GGUF key is missing or has the wrong type.
    #[error(transparent)]
    GgufKey(#[from] MetadataKeyError),
    #[error("model_type is missing; this is not a model's config")]
    MissingModelType,
    #[error("{key} is {found:?}; Fulmen runs {}", known.join(", "))]
    UnknownArchitecture {
        key: &'static str,
        found: String,
        known: Vec<&'static str>,
    },
    #[error("{key} is {found}; Fulmen supports only {}", supported.join(" or "))]
    UnsupportedValue {
        key: String,
        found: String,
        supported: Vec<String>,
    },
    #[error("{key} is {found}, and Fulmen does not run {feature}")]
    UnsupportedFeature {
        key: String,
        found: String,
        feature: &'static str,
    },
    /// Fulmen reads two-way where it is asked to, and not because of a config.
    #[error("{key} is false; remove that key, and choose two-way reading as the attention mode")]
    NotCausal { key: String },
    #[error("{name} is {size}; it must be from 1 to {limit}")]
    SizeOutOfRange {
        name: &'static str,
        size: usize,
        limit: usize,
    },
    #[error("{name} is {value}; it must be above 0")]
    NotPositive { name: &'static str, value: f32 },
    #[error("tensor {name} is missing")]
    MissingTensor { name: &'static str },
    #[error("tensor {name} must have one dimension")]
    NotAVector { name: &'static str },
    #[error("key {key} has no value for layer {layer}")]
    NoValueForLayer { key: &'static str, layer: usize },
    #[error("layer_types has {listed} entries, but num_hidden_layers is {layers}")]
    LayerTypeCount { listed: usize, layers: usize },
    #[error("layer_types has {found:?}; expected full_attention or {other_type}")]
    UnknownLayerType {
        found: String,
        other_type: &'static str,
    },
    #[error("no layer has full attention; check layer_types")]
    NoFullAttention,
    #[error("num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})")]
    UnevenAttentionHeads { heads: usize, kv_heads: usize },
    #[error("linear_num_value_heads must be a multiple of linear_num_key_heads")]
    UnevenDeltaNetHeads,
    #[error("{dims} rotary dimensions do not form pairs within head_dim ({head_dim})")]
    UnpairedRopeDims { dims: usize, head_dim: usize },
    #[error("rope_freqs must have {expected} values, one for each rotary pair")]
    RopeDivisorCount { expected: usize },
    /// A Llama GGUF file rotates only a part of each head, which Fulmen does not support for Llama.
    #[error("rope.dimension_count must equal the head size")]
    PartialRope,
    #[error(
        "rope_scaling and rope_parameters disagree, and engines differ in which of them counts; \
         move the keys of rope_scaling into rope_parameters"
    )]
    TwoRopeSections,
    #[error("the rotary frequencies are not finite; check rope_theta and the rotary factor")]
    RopeNotFinite,
}

/// Why llama.cpp cannot run a model that Fulmen can.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum GgufExportError {
    #[error("llama.cpp needs a {kind} layer")]
    MissingLayerKind { kind: &'static str },
    /// Gated DeltaNet's key heads and value heads differ in size. "Linear" is short for linear
    /// attention, as in the keys of `config.json`.
    #[error("llama.cpp needs linear key and value heads of one size")]
    UnequalDeltaNetHeads,
    #[error("llama.cpp cannot apply {kind}")]
    UnsupportedRope { kind: &'static str },
}

/// Checks that `size` is from 1 to `limit`.
pub(crate) fn check_size(name: &'static str, size: usize, limit: usize) -> Result<(), ConfigError> {
    if !(1..=limit).contains(&size) {
        return Err(ConfigError::SizeOutOfRange { name, size, limit });
    }
    Ok(())
}

/// Checks that `value` is finite and above zero.
pub(crate) fn check_positive(name: &'static str, value: f32) -> Result<(), ConfigError> {
    if !value.is_finite() || value <= 0.0 {
        return Err(ConfigError::NotPositive { name, value });
    }
    Ok(())
}
