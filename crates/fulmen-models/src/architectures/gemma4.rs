//! Gemma 4: sliding-window and full attention, with a norm before and after each residual branch.
//!
//! A *mixer* is the part of a layer that moves information between tokens, which here is always
//! attention. In shapes, `outputs` counts the tokens whose results are wanted. That is every token,
//! except in the model's last layer.

use std::collections::BTreeMap;

use burn::module::Module;
use fulmen_kernels::{Activation, Residual};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::blocks::{Attention, AttentionStyle, Linear, Mlp, RmsNorm, WeightLoader};
use crate::config_error::{ConfigError, GgufExportError, MAX_HEAD_SIZE, check_size};
use crate::family::{
    DecisionDefaults, EmbeddingScale, Family, FamilyJsonConfig, FusedTensor, GgufExportConfig,
    VisionTowerKind,
};
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys, parse_keys, require_values};
use crate::layer_config::{AttentionConfig, MixerConfig, Rope, attention_layers};
use crate::layer_context::LayerContext;
use crate::tensor_spec::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4",
    gguf_name: "gemma4",
    tensor_prefix: "model.language_model.",
    ties_embeddings_by_default: true,
    head_defaults: HeadDefaults::Fixed {
        head_dim: 256,
        kv_heads: 4,
    },
    embedding_scale: EmbeddingScale::SqrtHiddenSize,
    final_norm_conversion: Conversion::None,
    fused_tensors: &[FusedTensor::QKV],
    uses_llama_70b_quantization: false,
    vision_tower: Some(VisionTowerKind::Gemma4),
    reads_two_way: true,
    decision_defaults: DecisionDefaults {
        contract: "h2o-lightning-31b",
        adopts_chat_template: false,
        template_bos: Some("<bos>"),
        uses_one_way_routing: true,
    },
    tiny_config: include_str!("../../../../tests/fixtures/gemma4/config.json"),
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

/// Every sixth layer has full attention, unless the config lists the layers' types.
const DEFAULT_FULL_ATTENTION_INTERVAL: usize = 6;
/// The GGUF keys for features of the smaller Gemma 4 models. Fulmen does not implement those
/// features, so the keys must be 0.
const UNSUPPORTED_FEATURE_KEYS: [&str; 2] = [
    "attention.shared_kv_layers",
    "embedding_length_per_layer_input",
];

#[derive(Debug, Module)]
pub(crate) struct GemmaLayer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
    /// The factor on the layer's output.
    layer_scalar: f32,
}

pub(crate) type Layer = GemmaLayer;

pub(super) fn load_layer(loader: &WeightLoader, mixer: &MixerConfig) -> Layer {
    let style = AttentionStyle {
        qk_norm: true,
        v_norm: true,
        scales_scores: false,
        output_gate: false,
    };
    GemmaLayer {
        input_layernorm: loader.norm("input_layernorm"),
        self_attn: Attention::load(loader, mixer.expect_attention(), style),
        post_attention_layernorm: loader.norm("post_attention_layernorm"),
        pre_feedforward_layernorm: loader.norm("pre_feedforward_layernorm"),
        mlp: Mlp::load(loader, Activation::GeluTanh),
        post_feedforward_layernorm: loader.norm("post_feedforward_layernorm"),
        layer_scalar: loader.values("layer_scalar")[0],
    }
}

impl GemmaLayer {
    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, hidden: Residual, context: &mut LayerContext) -> Residual {
        let ops = context.ops;
        let norm = self.input_layernorm.val();
        let (hidden, normed) = ops.add_and_norm(hidden, &norm, self.self_attn.input_format());
        let attended = self.self_attn.forward(normed, context);
        let hidden = Residual::new(context.select_outputs(hidden), attended)
            .with_branch_norm(self.post_attention_layernorm.val());

        let norm = self.pre_feedforward_layernorm.val();
        let (hidden, normed) = ops.add_and_norm(hidden, &norm, self.mlp.input_format());
        Residual::new(hidden, self.mlp.forward(normed, ops))
            .with_branch_norm(self.post_feedforward_layernorm.val())
            .with_scale(self.layer_scalar)
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        let mut linears = self.self_attn.linears();
        linears.extend(self.mlp.linears());
        linears
    }
}

#[derive(Deserialize)]
struct GemmaKeys {
    sliding_window: usize,
    #[serde(default)]
    attention_k_eq_v: bool,
    final_logit_softcapping: Option<f32>,
    /// The head size in the layers of full attention.
    global_head_dim: Option<usize>,
    /// The number of key heads in the layers of full attention, if `attention_k_eq_v` is set.
    num_global_key_value_heads: Option<usize>,
    /// What transformers saves in place of the two keys above.
    per_layer_config: Option<BTreeMap<String, LayerKeys>>,
    rope_parameters: RopeKeysByType,
}

#[derive(Deserialize)]
struct LayerKeys {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

#[derive(Deserialize)]
struct RopeKeysByType {
    full_attention: RopeKeys,
    sliding_attention: RopeKeys,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_theta: f64,
    partial_rotary_factor: Option<f64>,
}

fn read_json(config: &Value, shared: &SharedKeys) -> Result<FamilyJsonConfig, ConfigError> {
    refuse_unsupported_values(config)?;
    let keys: GemmaKeys = parse_keys(config)?;

    let sliding_theta = keys.rope_parameters.sliding_attention.rope_theta;
    let mut sliding = shared.attention(Rope::new(sliding_theta, shared.head_dim()));
    sliding.sliding_window = Some(keys.sliding_window);
    let full = full_attention(&keys, &sliding)?;

    let layers = shared.alternating_layers(
        DEFAULT_FULL_ATTENTION_INTERVAL,
        full,
        "sliding_attention",
        MixerConfig::Attention(sliding),
    )?;
    Ok(FamilyJsonConfig {
        layers,
        final_logit_softcapping: keys.final_logit_softcapping,
    })
}

fn refuse_unsupported_values(config: &Value) -> Result<(), ConfigError> {
    require_values(
        config,
        &[
            ("hidden_activation", json!("gelu_pytorch_tanh")),
            ("attention_bias", json!(false)),
            ("enable_moe_block", json!(false)),
            ("hidden_size_per_layer_input", json!(0)),
            ("num_kv_shared_layers", json!(0)),
            ("use_bidirectional_attention", json!("vision")),
        ],
    )?;
    let rope_parameters = &config["rope_parameters"];
    require_values(
        &rope_parameters["sliding_attention"],
        &[
            ("rope_type", json!("default")),
            ("partial_rotary_factor", json!(1.0)),
        ],
    )?;
    require_values(
        &rope_parameters["full_attention"],
        &[("rope_type", json!("proportional")), ("factor", json!(1.0))],
    )
}

/// The layers of full attention. Their heads are like the `sliding` layers' unless a key says
/// otherwise.
fn full_attention(
    keys: &GemmaKeys,
    sliding: &AttentionConfig,
) -> Result<AttentionConfig, ConfigError> {
    let layer_overrides = || keys.per_layer_config.iter().flat_map(BTreeMap::values);
    let head_dim = keys
        .global_head_dim
        .or(layer_overrides().find_map(|layer| layer.head_dim))
        .unwrap_or(sliding.head_dim);
    check_size("global_head_dim", head_dim, MAX_HEAD_SIZE)?;
    let kv_heads = keys
        .num_global_key_value_heads
        .filter(|_| keys.attention_k_eq_v)
        .or(layer_overrides().find_map(|layer| layer.num_key_value_heads))
        .unwrap_or(sliding.kv_heads);

    // "Proportional" RoPE computes the frequencies for the whole head, but rotates only the first
    // pairs.
    let rope_keys = &keys.rope_parameters.full_attention;
    let rotary_factor = rope_keys.partial_rotary_factor.unwrap_or(1.0);
    let rotated_pairs = (rotary_factor * head_dim as f64 / 2.0) as usize;
    let mut rope = Rope::new(rope_keys.rope_theta, head_dim);
    rope.divisors = (0..head_dim / 2)
        .map(|pair| {
            if pair < rotated_pairs {
                1.0
            } else {
                Rope::UNROTATED_DIVISOR
            }
        })
        .collect();

    Ok(AttentionConfig {
        heads: sliding.heads,
        kv_heads,
        head_dim,
        sliding_window: None,
        k_eq_v: keys.attention_k_eq_v,
        rope,
    })
}

fn read_gguf(keys: &GgufKeyReader) -> Result<Vec<MixerConfig>, ConfigError> {
    for key in UNSUPPORTED_FEATURE_KEYS.into_iter().chain(["expert_count"]) {
        if keys.optional::<usize>(key)?.unwrap_or(0) != 0 {
            return Err(ConfigError::UnsupportedFeature { key });
        }
    }
    let mut layers = Vec::new();
    for layer in 0..keys.layer_count()? {
        let is_sliding: bool = keys.for_layer("attention.sliding_window_pattern", layer)?;
        let attention = if is_sliding {
            AttentionConfig {
                sliding_window: Some(keys.get("attention.sliding_window")?),
                ..keys.attention(layer, AttentionKeySet::SlidingWindow)?
            }
        } else {
            let has_tensor = |kind: &str| keys.has_tensor(&format!("blk.{layer}.{kind}.weight"));
            AttentionConfig {
                k_eq_v: !has_tensor("attn_v") && !has_tensor(FusedTensor::QKV.name),
                ..keys.attention(layer, AttentionKeySet::Full)?
            }
        };
        layers.push(MixerConfig::Attention(attention));
    }
    Ok(layers)
}

fn write_gguf(config: &GgufExportConfig, keys: &mut GgufKeyWriter) -> Result<(), GgufExportError> {
    let sliding = attention_layers(config.layers)
        .find(|layer| layer.sliding_window.is_some())
        .ok_or(GgufExportError::MissingLayerKind { kind: "sliding" })?;
    keys.set_head_dim_and_rope(sliding, AttentionKeySet::SlidingWindow);
    keys.set(
        "attention.sliding_window",
        sliding.sliding_window.unwrap_or_default(),
    );

    let mut sliding_layers: Vec<bool> = Vec::new();
    let mut kv_heads: Vec<i32> = Vec::new();
    for layer in attention_layers(config.layers) {
        sliding_layers.push(layer.sliding_window.is_some());
        kv_heads.push(layer.kv_heads as i32);
    }
    keys.set("attention.sliding_window_pattern", sliding_layers);
    keys.set("attention.head_count_kv", kv_heads);

    if let Some(cap) = config.final_logit_softcapping {
        keys.set("final_logit_softcapping", cap);
    }
    for key in UNSUPPORTED_FEATURE_KEYS {
        keys.set(key, 0u32);
    }
    Ok(())
}

fn plan_layer(layer: &mut LayerPlan, mixer: &MixerConfig) {
    let attention = mixer.expect_attention();
    let hidden = layer.hidden_size;
    layer.weight("input_layernorm", "attn_norm", &[hidden]);
    layer.weight("post_attention_layernorm", "post_attention_norm", &[hidden]);
    layer.weight("pre_feedforward_layernorm", "ffn_norm", &[hidden]);
    layer.weight("post_feedforward_layernorm", "post_ffw_norm", &[hidden]);
    layer.tensor("layer_scalar", "layer_output_scale.weight", &[1]);
    layer.weight("self_attn.q_norm", "attn_q_norm", &[attention.head_dim]);
    layer.weight("self_attn.k_norm", "attn_k_norm", &[attention.head_dim]);
    layer.weight(
        "self_attn.q_proj",
        "attn_q",
        &[attention.query_width(), hidden],
    );
    layer.weight(
        "self_attn.k_proj",
        "attn_k",
        &[attention.kv_width(), hidden],
    );
}
