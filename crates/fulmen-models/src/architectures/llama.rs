//! Llama: full attention in every layer.
//!
//! A *mixer* is the part of a layer that moves information between tokens, which here is always
//! attention. A model's *plan* is the list of tensors that its config implies.

use fulmen_formats::Reorder;
use serde_json::Value;

use crate::blocks::{AttentionStyle, PreNormLayer, WeightLoader};
use crate::config_error::{ConfigError, GgufExportError};
use crate::family::{
    DecisionDefaults, EmbeddingScale, Family, FamilyConfig, FusedTensor, GgufExportConfig,
};
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys};
use crate::keys::ConfigSection;
use crate::layer_config::MixerConfig;
use crate::rope::{RopeRules, RopeType};
use crate::tensor_spec::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    text_only_model_types: &[],
    gguf_name: "llama",
    tensor_prefix: "model.",
    peft_base_class: None,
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

fn read_json(config: &ConfigSection, shared: &SharedKeys) -> Result<FamilyConfig, ConfigError> {
    config.require_one_of("hidden_act", ["silu", "swish"])?;
    config.require("attention_bias", false)?;
    config.require("mlp_bias", false)?;
    config.require("sliding_window", Value::Null)?;
    config.require("rope_interleaved", false)?;
    // Both say how the model was pretrained.
    config.skip(&["pretraining_tp", "is_llama_config"]);

    let rope_rules = RopeRules {
        types: &[
            RopeType::Default,
            RopeType::Linear,
            RopeType::Yarn,
            RopeType::Llama3,
        ],
        head_dim: shared.head_dim(),
        max_position_embeddings: shared.max_position_embeddings,
        partial_rotary_factor: None,
        sections: None,
    };
    let layer = MixerConfig::Attention(shared.attention(rope_rules.read_shared(config)?));
    Ok(FamilyConfig {
        layers: vec![layer; shared.num_hidden_layers],
        final_logit_softcapping: None,
    })
}

fn read_gguf(keys: &GgufKeyReader) -> Result<FamilyConfig, ConfigError> {
    let attention = keys.attention(0, AttentionKeySet::Full)?;
    if attention.rope.dims != attention.head_dim {
        return Err(ConfigError::PartialRope);
    }
    Ok(FamilyConfig {
        layers: vec![MixerConfig::Attention(attention); keys.layer_count()?],
        final_logit_softcapping: None,
    })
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
