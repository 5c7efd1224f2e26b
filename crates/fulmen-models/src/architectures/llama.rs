//! Llama: full attention in every layer.

use std::f64::consts::TAU;

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_formats::{Reorder, text};
use fulmen_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Family;
use super::keys::{GgufKeys, GgufKeysOut, SharedKeys, require_values};
use crate::ModelConfig;
use crate::blocks::{Attention, AttentionStyle, Linear, Loader, Mlp, RmsNorm};
use crate::config::{AttentionConfig, Mixer, Rope};
use crate::pass::LayerPass;
use crate::plan::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    gguf_name: "llama",
    prefix: "model.",
    norms: Conversion::None,
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

#[derive(Debug, Module)]
pub(crate) struct LlamaLayer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl LlamaLayer {
    pub fn load(loader: &Loader, config: &AttentionConfig) -> Self {
        Self {
            input_layernorm: loader.norm("input_layernorm"),
            self_attn: Attention::load(loader, config, AttentionStyle::default()),
            post_attention_layernorm: loader.norm("post_attention_layernorm"),
            mlp: Mlp::load(loader, Activation::Silu),
        }
    }

    pub fn forward(&self, hidden: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        let ops = pass.ops;
        let attended = self
            .self_attn
            .forward(self.input_layernorm.forward(hidden.clone(), ops), pass);
        let hidden = ops.add(attended, pass.outputs_of(hidden));
        ops.add(
            self.mlp.forward(
                self.post_attention_layernorm.forward(hidden.clone(), ops),
                ops,
            ),
            hidden,
        )
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        self.self_attn.linears().chain(self.mlp.linears()).collect()
    }
}

/// Older configs have `rope_theta` and `rope_scaling` where newer ones have `rope_parameters`.
#[derive(Deserialize)]
struct Keys {
    rope_theta: Option<f64>,
    rope_scaling: Option<RopeKeys>,
    rope_parameters: Option<RopeKeys>,
}

#[derive(Default, Deserialize)]
struct RopeKeys {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    old_type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
}

impl RopeKeys {
    /// Llama 3 slows the pairs that turn less than once in the original context, and blends those near.
    fn llama3_divisor(&self, frequency: f32) -> Option<f32> {
        let (low, high) = (self.low_freq_factor?, self.high_freq_factor?);
        let turns = self.original_max_position_embeddings? * f64::from(frequency) / TAU;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        Some((1.0 / ((1.0 - kept) / self.factor? + kept)) as f32)
    }
}

fn read_json(config: &Value, shared: &SharedKeys, model: &mut ModelConfig) -> Result<(), String> {
    require_values(
        config,
        &[
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
        ],
    )?;
    let keys: Keys = text::from_value(config)?;
    let scaling = keys
        .rope_scaling
        .or(keys.rope_parameters)
        .unwrap_or_default();
    let mut rope = Rope::new(
        scaling.rope_theta.or(keys.rope_theta).unwrap_or(10_000.0),
        shared.head_dim(),
    );
    match scaling
        .rope_type
        .as_ref()
        .or(scaling.old_type.as_ref())
        .map(String::as_str)
    {
        None | Some("default") => {}
        Some("llama3") => {
            let divisors = rope
                .frequencies()
                .into_iter()
                .map(|frequency| scaling.llama3_divisor(frequency));
            rope.divisors = divisors
                .collect::<Option<_>>()
                .ok_or("the llama3 rotary scaling lacks one of its keys")?;
        }
        Some(other) => {
            return Err(format!(
                "rope_type is {other:?}; Fulmen supports default and llama3"
            ));
        }
    }
    model.layers = vec![Mixer::Attention(shared.attention(rope)); shared.num_hidden_layers];
    Ok(())
}

fn read_gguf(keys: &GgufKeys, model: &mut ModelConfig) -> Result<(), String> {
    let attention = keys.attention(0, "")?;
    if attention.rope.dims != attention.head_dim {
        return Err("rope.dimension_count must equal the head size".into());
    }
    model.layers = vec![Mixer::Attention(attention); keys.layer_count()?];
    Ok(())
}

fn write_gguf(model: &ModelConfig, keys: &mut GgufKeysOut) -> Result<(), String> {
    keys.set("vocab_size", model.vocab_size);
    Ok(())
}

fn plan_layer(layer: &mut LayerPlan, mixer: &Mixer) {
    let Mixer::Attention(AttentionConfig {
        heads,
        kv_heads,
        head_dim,
        ..
    }) = *mixer
    else {
        unreachable!("Llama has only attention layers")
    };
    let hidden = layer.hidden;
    layer.weight("input_layernorm", "attn_norm", &[hidden]);
    layer.weight("post_attention_layernorm", "ffn_norm", &[hidden]);
    for (name, gguf_name, rows) in [
        ("q_proj", "attn_q", heads * head_dim),
        ("k_proj", "attn_k", kv_heads * head_dim),
    ] {
        // llama.cpp wants each rotary pair in neighbouring rows.
        let source =
            |row: usize| row - row % head_dim + row % head_dim / 2 + row % 2 * head_dim / 2;
        layer
            .weight(&format!("self_attn.{name}"), gguf_name, &[rows, hidden])
            .gguf_rows = Some(Reorder::new(1, (0..rows).map(source)));
    }
}
