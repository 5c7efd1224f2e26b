//! Llama: full attention in every layer.
//!
//! A *mixer* is the part of a layer that moves information between tokens, which here is always
//! attention. A model's *plan* is the list of tensors that its config implies.

use std::f64::consts::TAU;

use fulmen_formats::Reorder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::blocks::{AttentionStyle, PreNormLayer, WeightLoader};
use crate::config_error::{ConfigError, GgufExportError};
use crate::family::{
    DecisionDefaults, EmbeddingScale, Family, FamilyJsonConfig, FusedTensor, GgufExportConfig,
};
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys, parse_keys, require_values};
use crate::layer_config::{MixerConfig, Rope};
use crate::tensor_spec::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    gguf_name: "llama",
    tensor_prefix: "model.",
    ties_embeddings_by_default: false,
    head_defaults: HeadDefaults::Derived,
    embedding_scale: EmbeddingScale::One,
    final_norm_conversion: Conversion::None,
    fused_tensors: &[FusedTensor::QKV],
    uses_llama_70b_quantization: true,
    vision_tower: None,
    reads_two_way: false,
    decision_defaults: DecisionDefaults {
        // A Llama model without a contract is asked as the 4B is, but in its own chat format.
        contract: "h2o-lightning-4b",
        adopts_chat_template: true,
        template_bos: None,
        uses_one_way_routing: false,
    },
    tiny_config: include_str!("../../../../tests/fixtures/llama/config.json"),
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

pub(crate) type Layer = PreNormLayer;

pub(super) fn load_layer(loader: &WeightLoader, mixer: &MixerConfig) -> Layer {
    let style = AttentionStyle {
        qk_norm: false,
        v_norm: false,
        scales_scores: true,
        output_gate: false,
    };
    PreNormLayer::load(loader, mixer, style)
}

/// Older configs have `rope_theta` and `rope_scaling` where newer ones have `rope_parameters`.
#[derive(Deserialize)]
struct LlamaKeys {
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeKeys>,
    rope_parameters: Option<RopeKeys>,
}

#[derive(Default, Deserialize)]
struct RopeKeys {
    rope_type: Option<String>,
    /// The older name of `rope_type`.
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl RopeKeys {
    /// What Llama 3 divides a pair's frequency by, or `None` if one of the keys is missing.
    ///
    /// A pair that makes fewer than `low_freq_factor` rotations within the original context is
    /// divided by `factor`. A pair that makes more than `high_freq_factor` is left alone, and the
    /// pairs in between are interpolated.
    fn llama3_divisor(&self, frequency: f32) -> Option<f32> {
        let low = self.low_freq_factor?;
        let high = self.high_freq_factor?;
        let rotations = self.original_max_position_embeddings? * f64::from(frequency) / TAU;
        let smooth = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
        Some((1.0 / ((1.0 - smooth) / self.factor? + smooth)) as f32)
    }
}

fn read_json(config: &Value, shared: &SharedKeys) -> Result<FamilyJsonConfig, ConfigError> {
    require_values(
        config,
        &[
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
        ],
    )?;
    let rope = read_rope(parse_keys(config)?, shared.head_dim())?;
    let layer = MixerConfig::Attention(shared.attention(rope));
    Ok(FamilyJsonConfig {
        layers: vec![layer; shared.num_hidden_layers],
        final_logit_softcapping: None,
    })
}

fn read_rope(keys: LlamaKeys, head_dim: usize) -> Result<Rope, ConfigError> {
    let rope_keys = keys
        .rope_scaling
        .or(keys.rope_parameters)
        .unwrap_or_default();
    let theta = rope_keys
        .rope_theta
        .or(keys.rope_theta)
        .unwrap_or(Rope::DEFAULT_THETA);
    let mut rope = Rope::new(theta, head_dim);

    let rope_type = rope_keys
        .rope_type
        .as_deref()
        .or(rope_keys.old_type.as_deref());
    match rope_type {
        None | Some("default") => {}
        Some("llama3") => {
            for frequency in rope.frequencies() {
                let Some(divisor) = rope_keys.llama3_divisor(frequency) else {
                    return Err(ConfigError::IncompleteRopeScaling {
                        rope_type: "llama3",
                    });
                };
                rope.divisors.push(divisor);
            }
        }
        Some(other) => {
            return Err(ConfigError::UnknownRopeType {
                found: other.into(),
                supported: &["default", "llama3"],
            });
        }
    }
    Ok(rope)
}

fn read_gguf(keys: &GgufKeyReader) -> Result<Vec<MixerConfig>, ConfigError> {
    let attention = keys.attention(0, AttentionKeySet::Full)?;
    if attention.rope.dims != attention.head_dim {
        return Err(ConfigError::PartialRope);
    }
    let layer_count = keys.layer_count()?;
    Ok(vec![MixerConfig::Attention(attention); layer_count])
}

fn write_gguf(config: &GgufExportConfig, keys: &mut GgufKeyWriter) -> Result<(), GgufExportError> {
    keys.set("vocab_size", config.vocab_size);
    Ok(())
}

fn plan_layer(layer: &mut LayerPlan, mixer: &MixerConfig) {
    let attention = mixer.expect_attention();
    let hidden = layer.hidden_size;
    layer.weight("input_layernorm", "attn_norm", &[hidden]);
    layer.weight("post_attention_layernorm", "ffn_norm", &[hidden]);
    for (name, gguf_name, rows) in [
        ("self_attn.q_proj", "attn_q", attention.query_width()),
        ("self_attn.k_proj", "attn_k", attention.kv_width()),
    ] {
        let spec = layer.weight(name, gguf_name, &[rows, hidden]);
        spec.gguf_rows = Some(interleaved_rope_order(rows, attention.head_dim));
    }
}

/// A checkpoint pairs row `i` of a head with row `i + head_dim / 2` for RoPE. For Llama, llama.cpp
/// wants the two rows of each pair next to each other.
fn interleaved_rope_order(rows: usize, head_dim: usize) -> Reorder {
    let checkpoint_rows = (0..rows).map(|gguf_row| {
        let row_in_head = gguf_row % head_dim;
        let head_start = gguf_row - row_in_head;
        let pair = row_in_head / 2;
        let half = gguf_row % 2;
        head_start + pair + half * head_dim / 2
    });
    Reorder::new(1, checkpoint_rows)
}
