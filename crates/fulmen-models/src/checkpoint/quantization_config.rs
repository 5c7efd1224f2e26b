//! The `quantization_config` section of `config.json`, which must describe FP8 weights.
//!
//! The stored tensors show which matrices are quantized, and how many scales each has. How
//! activations and the KV cache are rounded is a choice of the engine, and not part of the model.

use serde_json::{Value, json};

use crate::config_error::ConfigError;
use crate::keys::ConfigSection;

const USE_ANOTHER_CHECKPOINT: &str = "use the unquantized checkpoint, an FP8 one or a GGUF file";
/// The formats of compressed-tensors that store one value for each weight.
const PLAIN_FORMATS: [&str; 4] = [
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "dense",
];

/// A `quantization_config` for something other than FP8 weights. The fields hold JSON text.
#[derive(Debug, thiserror::Error)]
pub(super) enum UnsupportedQuantization {
    #[error(transparent)]
    Key(#[from] ConfigError),
    #[error(
        "quantization_config has the quant_method {method}; {}",
        USE_ANOTHER_CHECKPOINT
    )]
    Method { method: String },
    /// The weights were transformed, for example rotated, before they were quantized. Fulmen does
    /// not implement such transforms.
    #[error(
        "quantization_config has a transform_config; {}",
        USE_ANOTHER_CHECKPOINT
    )]
    Transforms,
    #[error(
        "quantization_config has {bits}-bit {kind} weights; {}",
        USE_ANOTHER_CHECKPOINT
    )]
    Weights { bits: String, kind: String },
}

/// Checks the section, and returns the `[rows, columns]` of each block size that it names.
pub(super) fn read_block_sizes(
    config: &ConfigSection,
) -> Result<Vec<[usize; 2]>, UnsupportedQuantization> {
    if config.is_empty() {
        return Ok(Vec::new());
    }
    let method = config.value("quant_method");
    let named_sizes = match method.as_str() {
        Some("fp8") => vec![read_fine_grained(config)?],
        Some("compressed-tensors") => read_compressed_tensors(config)?,
        _ => {
            let method = method.to_string();
            return Err(UnsupportedQuantization::Method { method });
        }
    };
    // A scheme with one scale for each tensor or row has null in place of a size.
    Ok(named_sizes
        .into_iter()
        .filter_map(|size| serde_json::from_value(size.clone()).ok())
        .collect())
}

/// Returns the block size of transformers' fine-grained `fp8` method.
fn read_fine_grained<'a>(config: &ConfigSection<'a>) -> Result<&'a Value, ConfigError> {
    config.require("fmt", "e4m3")?;
    config.skip(&[
        "act_per_tensor",
        "activation_scheme",
        "dequantize",
        "expert_dtype",
        "ignored_layers",
        "modules_to_convert",
        "modules_to_not_convert",
        "scale_fmt",
        "weight_per_tensor",
    ]);
    Ok(config.value("weight_block_size"))
}

/// Returns the `block_structure` of each group of weights, all of which must be FP8.
fn read_compressed_tensors<'a>(
    config: &ConfigSection<'a>,
) -> Result<Vec<&'a Value>, UnsupportedQuantization> {
    if !config.section("transform_config")?.is_empty() {
        return Err(UnsupportedQuantization::Transforms);
    }
    let mut block_sizes = Vec::new();
    let groups = config.section("config_groups")?;
    for name in groups.keys() {
        let group = groups.section(name)?;
        let weights = group.section("weights")?;
        if !weights.is_empty() {
            block_sizes.push(read_weight_scheme(&weights)?);
        }
        group.require_one_of("format", PLAIN_FORMATS)?;
        group.skip(&["targets", "input_activations", "output_activations"]);
    }

    config.require_one_of("format", PLAIN_FORMATS)?;
    config.require("moe_sparsity_config", json!({}))?;
    // Sparse weights in the dense format are stored with their zeros.
    let sparsity = config.section("sparsity_config")?;
    sparsity.require("format", "dense")?;
    sparsity.skip(&sparsity.keys().collect::<Vec<_>>());
    config.skip(&[
        "dequantize",
        "global_compression_ratio",
        "ignore",
        "kv_cache_scheme",
        "quantization_status",
        "run_compressed",
        "use_optimized_inference",
        "version",
    ]);
    Ok(block_sizes)
}

/// Returns the `block_structure` of one group's weights.
fn read_weight_scheme<'a>(
    scheme: &ConfigSection<'a>,
) -> Result<&'a Value, UnsupportedQuantization> {
    let bits = scheme.value("num_bits");
    let kind = scheme.value("type");
    if kind != "float" || bits != 8 {
        return Err(UnsupportedQuantization::Weights {
            bits: bits.to_string(),
            kind: kind.to_string(),
        });
    }
    scheme.require("symmetric", true)?;
    scheme.require("sub_block_structure", Value::Null)?;
    // These say how the scales were found, and what their shapes and types are.
    scheme.skip(&[
        "actorder",
        "dynamic",
        "group_size",
        "observer",
        "observer_kwargs",
        "scale_dtype",
        "strategy",
        "zp_dtype",
    ]);
    Ok(scheme.value("block_structure"))
}
