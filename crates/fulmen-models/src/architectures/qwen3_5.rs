//! Qwen3.5: Gated DeltaNet, with gated full attention in every few layers.

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_formats::gguf::Gguf;
use fulmen_formats::{Reorder, text};
use fulmen_kernels::Activation;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Family;
use super::keys::{GgufKeys, GgufKeysOut, SharedKeys, require_values};
use crate::ModelConfig;
use crate::blocks::{Attention, AttentionStyle, GatedDeltaNet, Linear, Loader, Mlp, RmsNorm};
use crate::config::{AttentionConfig, DeltaNetConfig, Mixer, Rope, require};
use crate::pass::LayerPass;
use crate::plan::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_5",
    gguf_name: "qwen35",
    prefix: "model.language_model.",
    norms: Conversion::PlusOne,
    read_json,
    read_gguf,
    write_gguf,
    plan_layer,
};

const USUAL_FULL_ATTENTION_INTERVAL: usize = 4;
/// The GGUF tensors of newer converters that hold the rows of two projections.
pub(crate) const FUSED: [(&str, [&str; 2]); 2] = [
    ("attn_qkv_gate", ["attn_qkv", "attn_gate"]),
    ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
];

#[derive(Debug, Module)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one per layer, and Burn has no boxed module"
)]
enum TokenMixer {
    SelfAttn(Attention),
    LinearAttn(GatedDeltaNet),
}

#[derive(Debug, Module)]
pub(crate) struct QwenLayer {
    input_layernorm: RmsNorm,
    mixer: TokenMixer,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl QwenLayer {
    pub fn load(loader: &Loader, mixer: &Mixer) -> Self {
        let style = AttentionStyle {
            normed_queries_and_keys: true,
            gated: true,
            ..Default::default()
        };
        Self {
            input_layernorm: loader.norm("input_layernorm"),
            mixer: match mixer {
                Mixer::Attention(config) => {
                    TokenMixer::SelfAttn(Attention::load(loader, config, style))
                }
                Mixer::DeltaNet(config) => {
                    TokenMixer::LinearAttn(GatedDeltaNet::load(loader, *config))
                }
            },
            post_attention_layernorm: loader.norm("post_attention_layernorm"),
            mlp: Mlp::load(loader, Activation::Silu),
        }
    }

    pub fn forward(&self, hidden: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        let ops = pass.ops;
        let normed = self.input_layernorm.forward(hidden.clone(), ops);
        let mixed = match &self.mixer {
            TokenMixer::SelfAttn(attention) => attention.forward(normed, pass),
            TokenMixer::LinearAttn(delta_net) => delta_net.forward(normed, pass),
        };
        let hidden = ops.add(mixed, pass.outputs_of(hidden));
        ops.add(
            self.mlp.forward(
                self.post_attention_layernorm.forward(hidden.clone(), ops),
                ops,
            ),
            hidden,
        )
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        match &mut self.mixer {
            TokenMixer::SelfAttn(attention) => {
                attention.linears().chain(self.mlp.linears()).collect()
            }
            TokenMixer::LinearAttn(delta_net) => {
                delta_net.linears().chain(self.mlp.linears()).collect()
            }
        }
    }
}

#[derive(Deserialize)]
struct Keys {
    full_attention_interval: Option<usize>,
    linear_conv_kernel_dim: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    partial_rotary_factor: Option<f64>,
    rope_parameters: RopeKeys,
}

#[derive(Deserialize)]
struct RopeKeys {
    rope_theta: f64,
    partial_rotary_factor: Option<f64>,
    mrope_section: Option<[usize; 3]>,
}

fn read_json(config: &Value, shared: &SharedKeys, model: &mut ModelConfig) -> Result<(), String> {
    require_values(
        config,
        &[
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("attn_output_gate", json!(true)),
        ],
    )?;
    require_values(
        &config["rope_parameters"],
        &[
            ("rope_type", json!("default")),
            ("mrope_interleaved", json!(true)),
        ],
    )?;
    let keys: Keys = text::from_value(config)?;
    let share = keys
        .rope_parameters
        .partial_rotary_factor
        .or(keys.partial_rotary_factor)
        .unwrap_or(0.25);
    let rope = Rope {
        sections: Some(keys.rope_parameters.mrope_section.unwrap_or([11, 11, 10])),
        ..Rope::new(
            keys.rope_parameters.rope_theta,
            (shared.head_dim() as f64 * share) as usize,
        )
    };
    let delta = Mixer::DeltaNet(DeltaNetConfig {
        key_heads: keys.linear_num_key_heads,
        value_heads: keys.linear_num_value_heads,
        key_dim: keys.linear_key_head_dim,
        value_dim: keys.linear_value_head_dim,
        conv_kernel: keys.linear_conv_kernel_dim,
    });
    let interval = keys
        .full_attention_interval
        .unwrap_or(USUAL_FULL_ATTENTION_INTERVAL);
    model.layers = shared.layers(interval, shared.attention(rope), "linear_attention", delta)?;
    Ok(())
}

fn read_gguf(keys: &GgufKeys, model: &mut ModelConfig) -> Result<(), String> {
    let value_heads: usize = keys.get("ssm.time_step_rank")?;
    let delta = DeltaNetConfig {
        key_heads: keys.get("ssm.group_count")?,
        value_heads,
        key_dim: keys.get("ssm.state_size")?,
        value_dim: keys.get::<usize>("ssm.inner_size")? / value_heads.max(1),
        conv_kernel: keys.get("ssm.conv_kernel")?,
    };
    let sections = keys
        .get::<Vec<usize>>("rope.dimension_sections")?
        .first_chunk()
        .copied();
    let interval = keys
        .optional("full_attention_interval")?
        .unwrap_or(USUAL_FULL_ATTENTION_INTERVAL);
    let listed: Vec<bool> = keys
        .optional("attention.recurrent_layers")?
        .unwrap_or_default();
    for layer in 0..keys.layer_count()? {
        model.layers.push(
            if listed
                .get(layer)
                .copied()
                .unwrap_or(!(layer + 1).is_multiple_of(interval))
            {
                Mixer::DeltaNet(delta)
            } else {
                let attention = keys.attention(layer, "")?;
                Mixer::Attention(AttentionConfig {
                    rope: Rope {
                        sections,
                        ..attention.rope
                    },
                    ..attention
                })
            },
        );
    }
    Ok(())
}

fn write_gguf(model: &ModelConfig, keys: &mut GgufKeysOut) -> Result<(), String> {
    let delta_of = |mixer: &Mixer| {
        if let Mixer::DeltaNet(delta) = mixer {
            Some(*delta)
        } else {
            None
        }
    };
    let delta = model
        .layers
        .iter()
        .find_map(delta_of)
        .ok_or("llama.cpp needs a Gated DeltaNet layer")?;
    require(delta.key_dim == delta.value_dim, || {
        "llama.cpp needs linear key and value heads of one size".into()
    })?;
    let sections = model
        .attention(|_| true)
        .and_then(|layer| layer.rope.sections)
        .unwrap_or_default();
    keys.set(
        "rope.dimension_sections",
        sections
            .into_iter()
            .chain([0])
            .map(|pairs| pairs as i32)
            .collect::<Vec<_>>(),
    );
    keys.set("ssm.conv_kernel", delta.conv_kernel);
    keys.set("ssm.state_size", delta.key_dim);
    keys.set("ssm.group_count", delta.key_heads);
    keys.set("ssm.time_step_rank", delta.value_heads);
    keys.set("ssm.inner_size", delta.value_width());
    let recurrent: Vec<bool> = model
        .layers
        .iter()
        .map(|mixer| delta_of(mixer).is_some())
        .collect();
    keys.set(
        "full_attention_interval",
        1 + recurrent.iter().take_while(|&&recurrent| recurrent).count(),
    );
    keys.set("attention.recurrent_layers", recurrent);
    Ok(())
}

/// Newer converters join two pairs of projections. This parts them again, without copying.
pub(crate) fn unfuse(gguf: &mut Gguf, model: &ModelConfig) {
    for (layer, mixer) in model.layers.iter().enumerate() {
        let Mixer::DeltaNet(delta) = mixer else {
            continue;
        };
        let name = |part: &str| format!("blk.{layer}.{part}.weight");
        let values = delta.value_width();
        let rows = [
            [2 * delta.key_width() + values, values],
            [delta.value_heads; 2],
        ];
        for ((fused, [first, second]), [first_rows, second_rows]) in FUSED.into_iter().zip(rows) {
            // One of another shape stays, and is reported as unknown.
            let shape = [first_rows + second_rows, model.hidden_size];
            if gguf
                .tensors
                .get(&name(fused))
                .is_some_and(|tensor| tensor.shape() == shape)
            {
                let tensor = gguf
                    .tensors
                    .shift_remove(&name(fused))
                    .expect("it was just found");
                gguf.tensors
                    .insert(name(first), tensor.narrow(0, first_rows));
                gguf.tensors
                    .insert(name(second), tensor.narrow(first_rows, second_rows));
            }
        }
    }
}

fn plan_layer(layer: &mut LayerPlan, mixer: &Mixer) {
    let hidden = layer.hidden;
    let mut norms = vec![
        ("input_layernorm", "attn_norm", hidden),
        ("post_attention_layernorm", "post_attention_norm", hidden),
    ];
    match *mixer {
        Mixer::Attention(AttentionConfig {
            heads,
            kv_heads,
            head_dim,
            ..
        }) => {
            layer.weight(
                "self_attn.q_proj",
                "attn_q",
                &[2 * heads * head_dim, hidden],
            );
            layer.weight("self_attn.k_proj", "attn_k", &[kv_heads * head_dim, hidden]);
            norms.extend([
                ("self_attn.q_norm", "attn_q_norm", head_dim),
                ("self_attn.k_norm", "attn_k_norm", head_dim),
            ]);
        }
        Mixer::DeltaNet(delta) => plan_delta_net(layer, delta),
    }
    for (name, gguf_name, size) in norms {
        layer.weight(name, gguf_name, &[size]).conversion = Conversion::PlusOne;
    }
}

fn plan_delta_net(layer: &mut LayerPlan, delta: DeltaNetConfig) {
    let DeltaNetConfig {
        key_heads,
        value_heads,
        value_dim,
        conv_kernel,
        ..
    } = delta;
    let (hidden, keys, values) = (layer.hidden, 2 * delta.key_width(), delta.value_width());
    // The checkpoint keeps a key head's value heads together. GGUF deals them out in rounds.
    let heads = || {
        (0..value_heads).map(|head| head % key_heads * (value_heads / key_heads) + head / key_heads)
    };
    let by_head = |run: usize| Some(Reorder::new(run, heads()));
    let value_rows =
        heads().flat_map(|head| keys + head * value_dim..keys + (head + 1) * value_dim);
    let after_keys = Some(Reorder::new(1, (0..keys).chain(value_rows)));

    layer
        .weight(
            "linear_attn.in_proj_qkv",
            "attn_qkv",
            &[keys + values, hidden],
        )
        .gguf_rows = after_keys.clone();
    layer
        .weight(
            "linear_attn.conv1d",
            "ssm_conv1d",
            &[keys + values, 1, conv_kernel],
        )
        .gguf_rows = after_keys;
    layer
        .weight("linear_attn.in_proj_z", "attn_gate", &[values, hidden])
        .gguf_rows = by_head(value_dim);
    layer
        .weight("linear_attn.in_proj_a", "ssm_alpha", &[value_heads, hidden])
        .gguf_rows = by_head(1);
    layer
        .weight("linear_attn.in_proj_b", "ssm_beta", &[value_heads, hidden])
        .gguf_rows = by_head(1);
    layer
        .tensor("linear_attn.dt_bias", "ssm_dt.bias", &[value_heads])
        .gguf_rows = by_head(1);
    let rates = layer.tensor("linear_attn.A_log", "ssm_a", &[value_heads]);
    (rates.gguf_rows, rates.conversion) = (by_head(1), Conversion::NegativeExp);
    layer.weight("linear_attn.norm", "ssm_norm", &[value_dim]);
    layer
        .weight("linear_attn.out_proj", "ssm_out", &[hidden, values])
        .gguf_columns = by_head(value_dim);
}
