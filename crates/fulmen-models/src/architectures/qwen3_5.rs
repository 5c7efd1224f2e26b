//! Qwen3.5: Gated DeltaNet layers, with a layer of gated full attention after every few.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet. A model's *plan* is the list of tensors that its config implies.

use fulmen_formats::Reorder;
use serde_json::json;

use crate::blocks::{AttentionStyle, PreNormLayer, WeightLoader};
use crate::config_error::{ConfigError, GgufExportError};
use crate::family::{
    DecisionDefaults, EmbeddingScale, Family, FamilyConfig, FusedTensor, GgufExportConfig,
    VisionTowerKind,
};
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys};
use crate::keys::ConfigSection;
use crate::layer_config::{AttentionConfig, DeltaNetConfig, MixerConfig, attention_layers};
use crate::rope::{RopeRules, RopeType};
use crate::tensor_spec::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5",
    text_only_model_types: &[],
    gguf_name: "qwen35",
    tensor_prefix: "model.language_model.",
    peft_base_class: Some("Qwen3_5ForConditionalGeneration"),
    ties_embeddings_by_default: false,
    head_defaults: HeadDefaults::Fixed {
        head_dim: 256,
        kv_heads: 4,
    },
    embedding_scale: EmbeddingScale::One,
    final_norm_conversion: Conversion::PlusOne,
    // Newer versions of llama.cpp's converter write these fused tensors.
    fused_tensors: &[
        FusedTensor {
            name: "attn_qkv_gate",
            kinds: &["attn_qkv", "attn_gate"],
        },
        FusedTensor {
            name: "ssm_beta_alpha",
            kinds: &["ssm_beta", "ssm_alpha"],
        },
        FusedTensor::QKV,
    ],
    uses_llama_70b_quantization: false,
    vision_tower: Some(VisionTowerKind::Qwen3_5),
    reads_two_way: true,
    decision_defaults: DecisionDefaults {
        contract: "h2o-lightning-4b",
        adopts_chat_template: false,
        template_bos: None,
        uses_one_way_routing: false,
    },
    tiny_config: include_str!("../../../../tests/fixtures/qwen3_5/config.json"),
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

// The next three constants apply where a config leaves the key out.
const DEFAULT_FULL_ATTENTION_INTERVAL: usize = 4;
const DEFAULT_PARTIAL_ROTARY_FACTOR: f64 = 0.25;
/// How many rotary pairs follow a token's time, height and width in multimodal RoPE.
const DEFAULT_MROPE_SECTIONS: [usize; 3] = [11, 11, 10];

pub(crate) type Layer = PreNormLayer;

pub(super) fn load_layer(loader: &WeightLoader, mixer: &MixerConfig) -> Layer {
    let style = AttentionStyle {
        qk_norm: true,
        v_norm: false,
        scales_scores: true,
        output_gate: true,
    };
    PreNormLayer::load(loader, mixer, style)
}

fn read_json(config: &ConfigSection, shared: &SharedKeys) -> Result<FamilyConfig, ConfigError> {
    config.require_one_of("hidden_act", ["silu", "swish"])?;
    config.require("attention_bias", false)?;
    config.require("attn_output_gate", true)?;
    // This is the activation of Gated DeltaNet's output gate. vLLM applies another one.
    config.require_one_of("output_gate_type", ["silu", "swish"])?;
    config.require("mlp_only_layers", json!([]))?;
    // Fulmen keeps the recurrent state in `f32`, and never runs the multi-token-prediction head.
    config.skip(&[
        "mamba_ssm_dtype",
        "mtp_num_hidden_layers",
        "mtp_use_dedicated_embeddings",
    ]);

    let rope_rules = RopeRules {
        types: &[RopeType::Default, RopeType::Linear, RopeType::Yarn],
        head_dim: shared.head_dim(),
        max_position_embeddings: shared.max_position_embeddings,
        partial_rotary_factor: Some(DEFAULT_PARTIAL_ROTARY_FACTOR),
        sections: Some(DEFAULT_MROPE_SECTIONS),
    };
    let full = shared.attention(rope_rules.read_shared(config)?);
    let delta_net = MixerConfig::DeltaNet(DeltaNetConfig {
        key_heads: config.get("linear_num_key_heads")?,
        value_heads: config.get("linear_num_value_heads")?,
        key_dim: config.get("linear_key_head_dim")?,
        value_dim: config.get("linear_value_head_dim")?,
        conv_kernel: config.get("linear_conv_kernel_dim")?,
    });
    let interval = config
        .optional("full_attention_interval")?
        .unwrap_or(DEFAULT_FULL_ATTENTION_INTERVAL);
    Ok(FamilyConfig {
        layers: shared.alternating_layers(config, interval, full, "linear_attention", delta_net)?,
        final_logit_softcapping: None,
    })
}

fn read_gguf(keys: &GgufKeyReader) -> Result<FamilyConfig, ConfigError> {
    // llama.cpp stores Gated DeltaNet's sizes under the keys of its state-space models.
    let value_heads: usize = keys.get("ssm.time_step_rank")?;
    let delta_net = DeltaNetConfig {
        key_heads: keys.get("ssm.group_count")?,
        value_heads,
        key_dim: keys.get("ssm.state_size")?,
        value_dim: keys.get::<usize>("ssm.inner_size")? / value_heads.max(1),
        conv_kernel: keys.get("ssm.conv_kernel")?,
    };
    let sections: Vec<usize> = keys.get("rope.dimension_sections")?;
    let interval: usize = keys
        .optional("full_attention_interval")?
        .unwrap_or(DEFAULT_FULL_ATTENTION_INTERVAL);
    let recurrent_layers: Vec<bool> = keys
        .optional("attention.recurrent_layers")?
        .unwrap_or_default();

    let mut layers = Vec::new();
    for layer in 0..keys.layer_count()? {
        let is_recurrent = match recurrent_layers.get(layer) {
            Some(&listed) => listed,
            None => !(layer + 1).is_multiple_of(interval),
        };
        if is_recurrent {
            layers.push(MixerConfig::DeltaNet(delta_net));
        } else {
            let mut attention = keys.attention(layer, AttentionKeySet::Full)?;
            attention.rope.sections = sections.first_chunk().copied();
            layers.push(MixerConfig::Attention(attention));
        }
    }
    Ok(FamilyConfig {
        layers,
        final_logit_softcapping: None,
    })
}

fn write_gguf(config: &GgufExportConfig, keys: &mut GgufKeyWriter) -> Result<(), GgufExportError> {
    let Some(delta_net) = config.layers.iter().find_map(MixerConfig::as_delta_net) else {
        return Err(GgufExportError::MissingLayerKind {
            kind: "Gated DeltaNet",
        });
    };
    if delta_net.key_dim != delta_net.value_dim {
        return Err(GgufExportError::UnequalDeltaNetHeads);
    }

    let [time, height, width] = attention_layers(config.layers)
        .next()
        .and_then(|attention| attention.rope.sections)
        .unwrap_or_default();
    // llama.cpp has a fourth section, which this model does not use.
    let sections: Vec<i32> = vec![time as i32, height as i32, width as i32, 0];
    keys.set("rope.dimension_sections", sections);

    keys.set("ssm.conv_kernel", delta_net.conv_kernel);
    keys.set("ssm.state_size", delta_net.key_dim);
    keys.set("ssm.group_count", delta_net.key_heads);
    keys.set("ssm.time_step_rank", delta_net.value_heads);
    keys.set("ssm.inner_size", delta_net.value_width());

    let recurrent_layers: Vec<bool> = config
        .layers
        .iter()
        .map(|mixer| mixer.as_delta_net().is_some())
        .collect();
    let layers_before_attention = recurrent_layers
        .iter()
        .take_while(|&&is_recurrent| is_recurrent)
        .count();
    keys.set("full_attention_interval", layers_before_attention + 1);
    keys.set("attention.recurrent_layers", recurrent_layers);
    Ok(())
}

fn plan_layer(layer: &mut LayerPlan, mixer: &MixerConfig) {
    let hidden = layer.hidden_size;
    match mixer {
        MixerConfig::Attention(attention) => plan_queries_and_keys(layer, attention),
        MixerConfig::DeltaNet(delta_net) => plan_delta_net(layer, delta_net),
    }
    plan_norm(layer, "input_layernorm", "attn_norm", hidden);
    plan_norm(
        layer,
        "post_attention_layernorm",
        "post_attention_norm",
        hidden,
    );
    if let MixerConfig::Attention(attention) = mixer {
        plan_norm(layer, "self_attn.q_norm", "attn_q_norm", attention.head_dim);
        plan_norm(layer, "self_attn.k_norm", "attn_k_norm", attention.head_dim);
    }
}

/// Adds a norm whose gain the checkpoint stores as an offset from one.
fn plan_norm(layer: &mut LayerPlan, name: &str, gguf_name: &str, size: usize) {
    let spec = layer.weight(name, gguf_name, &[size]);
    spec.conversion = Conversion::PlusOne;
}

fn plan_queries_and_keys(layer: &mut LayerPlan, attention: &AttentionConfig) {
    let hidden = layer.hidden_size;
    // `q_proj` also computes the output gate.
    let query_and_gate = 2 * attention.query_width();
    layer.weight("self_attn.q_proj", "attn_q", &[query_and_gate, hidden]);
    layer.weight(
        "self_attn.k_proj",
        "attn_k",
        &[attention.kv_width(), hidden],
    );
}

fn plan_delta_net(layer: &mut LayerPlan, config: &DeltaNetConfig) {
    let hidden = layer.hidden_size;
    let value_heads = config.value_heads;
    let value_width = config.value_width();
    let qkv_width = 2 * config.key_width() + value_width;

    // Every tensor with a part for each value head has those parts in another order in GGUF.
    let qkv_order = Reorder::new(1, gguf_qkv_rows(config));
    let value_order = Reorder::new(config.value_dim, gguf_value_heads(config));
    let head_order = Reorder::new(1, gguf_value_heads(config));

    let qkv = layer.weight("linear_attn.in_proj_qkv", "attn_qkv", &[qkv_width, hidden]);
    qkv.gguf_rows = Some(qkv_order.clone());

    let conv_shape = [qkv_width, 1, config.conv_kernel];
    let conv = layer.weight("linear_attn.conv1d", "ssm_conv1d", &conv_shape);
    conv.gguf_rows = Some(qkv_order);

    let gate = layer.weight("linear_attn.in_proj_z", "attn_gate", &[value_width, hidden]);
    gate.gguf_rows = Some(value_order.clone());

    let alpha = layer.weight("linear_attn.in_proj_a", "ssm_alpha", &[value_heads, hidden]);
    alpha.gguf_rows = Some(head_order.clone());

    let beta = layer.weight("linear_attn.in_proj_b", "ssm_beta", &[value_heads, hidden]);
    beta.gguf_rows = Some(head_order.clone());

    let dt_bias = layer.tensor("linear_attn.dt_bias", "ssm_dt.bias", &[value_heads]);
    dt_bias.gguf_rows = Some(head_order.clone());

    let a_log = layer.tensor("linear_attn.A_log", "ssm_a", &[value_heads]);
    a_log.gguf_rows = Some(head_order);
    a_log.conversion = Conversion::NegativeExp;

    layer.weight("linear_attn.norm", "ssm_norm", &[config.value_dim]);

    let output = layer.weight("linear_attn.out_proj", "ssm_out", &[hidden, value_width]);
    output.gguf_columns = Some(value_order);
}

/// For each value head of a GGUF file, that head's index in the checkpoint.
///
/// The checkpoint keeps the value heads of one key head together. GGUF lists the first value head
/// of every key head, then the second of every key head, and so on.
fn gguf_value_heads(config: &DeltaNetConfig) -> Vec<usize> {
    let values_per_key = config.value_heads / config.key_heads;
    let mut heads = Vec::new();
    for index_in_group in 0..values_per_key {
        for key_head in 0..config.key_heads {
            heads.push(key_head * values_per_key + index_in_group);
        }
    }
    heads
}

/// For each row of GGUF's joint query, key and value projection, that row's index in the
/// checkpoint. Only the rows of the values move.
fn gguf_qkv_rows(config: &DeltaNetConfig) -> Vec<usize> {
    let values_start = 2 * config.key_width();
    let mut rows: Vec<usize> = (0..values_start).collect();
    for head in gguf_value_heads(config) {
        let head_start = values_start + head * config.value_dim;
        rows.extend(head_start..head_start + config.value_dim);
    }
    rows
}
