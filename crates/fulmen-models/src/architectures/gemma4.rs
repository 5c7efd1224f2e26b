//! Gemma 4: sliding and full attention, each branch normalized on both sides.

use std::collections::BTreeMap;

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_formats::text;
use fulmen_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Family;
use super::keys::{GgufKeys, GgufKeysOut, SharedKeys, require_values};
use crate::ModelConfig;
use crate::blocks::{Attention, AttentionStyle, Linear, Loader, Mlp, RmsNorm};
use crate::config::{AttentionConfig, Mixer, Rope, require, require_head_sizes};
use crate::pass::LayerPass;
use crate::plan::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4",
    gguf_name: "gemma4",
    prefix: "model.language_model.",
    norms: Conversion::None,
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

/// GGUF keys for the features of smaller Gemma 4 models, which must be 0.
const ABSENT_FEATURES: [&str; 2] = [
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
    layer_scalar: f32,
}

impl GemmaLayer {
    pub fn load(loader: &Loader, config: &AttentionConfig) -> Self {
        let style = AttentionStyle {
            normed_queries_and_keys: true,
            normed_values: true,
            unscaled: true,
            gated: false,
        };
        Self {
            input_layernorm: loader.norm("input_layernorm"),
            self_attn: Attention::load(loader, config, style),
            post_attention_layernorm: loader.norm("post_attention_layernorm"),
            pre_feedforward_layernorm: loader.norm("pre_feedforward_layernorm"),
            mlp: Mlp::load(loader, Activation::GeluTanh),
            post_feedforward_layernorm: loader.norm("post_feedforward_layernorm"),
            layer_scalar: loader.values("layer_scalar")[0],
        }
    }

    pub fn forward(&self, hidden: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        let ops = pass.ops;
        let attended = self
            .self_attn
            .forward(self.input_layernorm.forward(hidden.clone(), ops), pass);
        let hidden = ops.add(
            self.post_attention_layernorm.forward(attended, ops),
            pass.outputs_of(hidden),
        );
        let fed = self.mlp.forward(
            self.pre_feedforward_layernorm.forward(hidden.clone(), ops),
            ops,
        );
        ops.scale(
            ops.add(self.post_feedforward_layernorm.forward(fed, ops), hidden),
            self.layer_scalar,
        )
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        self.self_attn.linears().chain(self.mlp.linears()).collect()
    }
}

#[derive(Deserialize)]
struct Keys {
    sliding_window: usize,
    #[serde(default)]
    attention_k_eq_v: bool,
    final_logit_softcapping: Option<f32>,
    global_head_dim: Option<usize>,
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

fn read_json(config: &Value, shared: &SharedKeys, model: &mut ModelConfig) -> Result<(), String> {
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
    let ropes = &config["rope_parameters"];
    require_values(
        &ropes["sliding_attention"],
        &[
            ("rope_type", json!("default")),
            ("partial_rotary_factor", json!(1.0)),
        ],
    )?;
    require_values(
        &ropes["full_attention"],
        &[("rope_type", json!("proportional")), ("factor", json!(1.0))],
    )?;
    let keys: Keys = text::from_value(config)?;
    let RopeKeysByType {
        full_attention,
        sliding_attention,
    } = &keys.rope_parameters;

    let mut sliding = shared.attention(Rope::new(sliding_attention.rope_theta, shared.head_dim()));
    sliding.sliding_window = Some(keys.sliding_window);

    let overrides = || keys.per_layer_config.iter().flat_map(BTreeMap::values);
    let head_dim = keys
        .global_head_dim
        .or(overrides().find_map(|layer| layer.head_dim))
        .unwrap_or(sliding.head_dim);
    require_head_sizes(&[("global_head_dim", head_dim)])?;
    let kv_heads = keys
        .num_global_key_value_heads
        .filter(|_| keys.attention_k_eq_v);
    let kv_heads = kv_heads
        .or(overrides().find_map(|layer| layer.num_key_value_heads))
        .unwrap_or(sliding.kv_heads);
    let turning =
        (full_attention.partial_rotary_factor.unwrap_or(1.0) * head_dim as f64 / 2.0) as usize;
    let divisors = (0..head_dim / 2)
        .map(|pair| if pair < turning { 1.0 } else { Rope::STILL })
        .collect();
    let rope = Rope {
        divisors,
        ..Rope::new(full_attention.rope_theta, head_dim)
    };
    let full = AttentionConfig {
        kv_heads,
        head_dim,
        k_eq_v: keys.attention_k_eq_v,
        ..shared.attention(rope)
    };

    model.final_logit_softcapping = keys.final_logit_softcapping;
    model.layers = shared.layers(6, full, "sliding_attention", Mixer::Attention(sliding))?;
    Ok(())
}

fn read_gguf(keys: &GgufKeys, model: &mut ModelConfig) -> Result<(), String> {
    for key in ABSENT_FEATURES.into_iter().chain(["expert_count"]) {
        require(keys.optional::<usize>(key)?.unwrap_or(0) == 0, || {
            format!("{key} is set; Fulmen supports only 0")
        })?;
    }
    for layer in 0..keys.layer_count()? {
        let attention = if keys.for_layer("attention.sliding_window_pattern", layer)? {
            AttentionConfig {
                sliding_window: Some(keys.get("attention.sliding_window")?),
                ..keys.attention(layer, "_swa")?
            }
        } else {
            let k_eq_v = !keys
                .gguf
                .tensors
                .contains_key(&format!("blk.{layer}.attn_v.weight"));
            AttentionConfig {
                k_eq_v,
                ..keys.attention(layer, "")?
            }
        };
        model.layers.push(Mixer::Attention(attention));
    }
    Ok(())
}

fn write_gguf(model: &ModelConfig, keys: &mut GgufKeysOut) -> Result<(), String> {
    let sliding = model
        .attention(|layer| layer.sliding_window.is_some())
        .ok_or("llama.cpp needs a sliding layer")?;
    keys.set_head(sliding, "_swa");
    keys.set(
        "attention.sliding_window",
        sliding.sliding_window.unwrap_or_default(),
    );
    let layers = model.layers.iter().map(attention_of);
    let (pattern, kv_heads): (Vec<_>, Vec<_>) = layers
        .map(|layer| (layer.sliding_window.is_some(), layer.kv_heads as i32))
        .unzip();
    keys.set("attention.sliding_window_pattern", pattern);
    keys.set("attention.head_count_kv", kv_heads);
    if let Some(cap) = model.final_logit_softcapping {
        keys.set("final_logit_softcapping", cap);
    }
    ABSENT_FEATURES
        .into_iter()
        .for_each(|key| keys.set(key, 0u32));
    Ok(())
}

fn attention_of(mixer: &Mixer) -> &AttentionConfig {
    let Mixer::Attention(attention) = mixer else {
        unreachable!("Gemma 4 has only attention layers")
    };
    attention
}

fn plan_layer(layer: &mut LayerPlan, mixer: &Mixer) {
    let (
        hidden,
        AttentionConfig {
            heads,
            kv_heads,
            head_dim,
            ..
        },
    ) = (layer.hidden, attention_of(mixer).clone());
    layer.weight("input_layernorm", "attn_norm", &[hidden]);
    layer.weight("post_attention_layernorm", "post_attention_norm", &[hidden]);
    layer.weight("pre_feedforward_layernorm", "ffn_norm", &[hidden]);
    layer.weight("post_feedforward_layernorm", "post_ffw_norm", &[hidden]);
    layer.tensor("layer_scalar", "layer_output_scale.weight", &[1]);
    layer.weight("self_attn.q_norm", "attn_q_norm", &[head_dim]);
    layer.weight("self_attn.k_norm", "attn_k_norm", &[head_dim]);
    layer.weight("self_attn.q_proj", "attn_q", &[heads * head_dim, hidden]);
    layer.weight("self_attn.k_proj", "attn_k", &[kv_heads * head_dim, hidden]);
}
