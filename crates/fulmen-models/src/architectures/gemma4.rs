//! Gemma 4: sliding-window and full attention, with a norm before and after each residual branch.
//!
//! A *mixer* is the part of a layer that moves information between tokens, which here is always
//! attention. In shapes, `outputs` counts the tokens whose results are wanted. That is every token,
//! except in the model's last layer.

use burn::module::Module;
use fulmen_kernels::{Activation, Residual};
use serde_json::Value;

use crate::blocks::{Attention, AttentionStyle, Linear, Mlp, RmsNorm, WeightLoader};
use crate::config_error::{ConfigError, EXPERTS, GgufExportError, MAX_HEAD_SIZE, check_size};
use crate::family::{
    DecisionDefaults, EmbeddingScale, Family, FamilyConfig, FusedTensor, GgufExportConfig,
    VisionTowerKind,
};
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys};
use crate::keys::ConfigSection;
use crate::layer_config::{AttentionConfig, MixerConfig, attention_layers};
use crate::layer_context::LayerContext;
use crate::rope::{Rope, RopeRules, RopeScaling, RopeType};
use crate::tensor_spec::{Conversion, LayerPlan};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma4",
    // Gemma 4 12B has no vision tower, and projects pixels straight into its text model.
    text_only_model_types: &["gemma4_unified"],
    gguf_name: "gemma4",
    tensor_prefix: "model.language_model.",
    peft_base_class: None,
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
/// The head size in the layers of full attention, unless the config gives one.
const DEFAULT_GLOBAL_HEAD_DIM: usize = 512;
const SOFT_CAP_KEY: &str = "final_logit_softcapping";

// The features of the smaller Gemma 4 models, which Fulmen does not implement.
const SHARED_KV: &str = "layers that share a KV cache, as in Gemma 4 E2B and E4B";
const PER_LAYER_EMBEDDINGS: &str = "per-layer embeddings, as in Gemma 4 E2B and E4B";
const GGUF_SHARED_KV_KEY: &str = "attention.shared_kv_layers";
const GGUF_PER_LAYER_KEY: &str = "embedding_length_per_layer_input";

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

fn read_json(config: &ConfigSection, shared: &SharedKeys) -> Result<FamilyConfig, ConfigError> {
    refuse_unsupported_values(config)?;

    let sliding_rules = RopeRules {
        types: &[RopeType::Default, RopeType::Linear, RopeType::Yarn],
        head_dim: shared.head_dim(),
        max_position_embeddings: shared.max_position_embeddings,
        partial_rotary_factor: None,
        sections: None,
    };
    let mut sliding = shared.attention(read_rope(config, "sliding_attention", sliding_rules)?);
    sliding.sliding_window = Some(config.get("sliding_window")?);
    let full = full_attention(config, &sliding, sliding_rules)?;

    let mut layers = shared.alternating_layers(
        config,
        DEFAULT_FULL_ATTENTION_INTERVAL,
        full.clone(),
        "sliding_attention",
        MixerConfig::Attention(sliding),
    )?;
    // transformers gives the last layer full attention, whatever the config says.
    layers[shared.num_hidden_layers - 1] = MixerConfig::Attention(full);
    Ok(FamilyConfig {
        layers,
        final_logit_softcapping: config.optional(SOFT_CAP_KEY)?,
    })
}

fn refuse_unsupported_values(config: &ConfigSection) -> Result<(), ConfigError> {
    config.require_off("enable_moe_block", false, EXPERTS)?;
    config.require_off("hidden_size_per_layer_input", 0, PER_LAYER_EMBEDDINGS)?;
    config.require_off("num_kv_shared_layers", 0, SHARED_KV)?;
    // These apply only with one of those three features.
    config.skip(&[
        "expert_intermediate_size",
        "moe_intermediate_size",
        "num_experts",
        "top_k_experts",
        "use_double_wide_mlp",
        "vocab_size_per_layer_input",
    ]);
    config.require("hidden_activation", "gelu_pytorch_tanh")?;
    config.require("attention_bias", false)?;
    config.require("rope_scaling", Value::Null)?;
    // Null makes no difference to text. The reader of the vision tower refuses it.
    config.require("use_bidirectional_attention", "vision")
}

fn read_rope(
    config: &ConfigSection,
    layer_type: &str,
    rules: RopeRules,
) -> Result<Rope, ConfigError> {
    let keys = config.section("rope_parameters")?.section(layer_type)?;
    // transformers ignores this key within the section of a layer type.
    keys.require("truncate", true)?;
    if keys.value("rope_type") == "yarn" {
        // transformers has no default for it there.
        keys.get::<usize>("original_max_position_embeddings")?;
    }
    rules.read(&keys, None)
}

/// The layers of full attention. They have the `sliding` layers' number of key heads, unless a key
/// says otherwise.
fn full_attention(
    config: &ConfigSection,
    sliding: &AttentionConfig,
    sliding_rules: RopeRules,
) -> Result<AttentionConfig, ConfigError> {
    let k_eq_v = config.optional("attention_k_eq_v")?.unwrap_or(false);
    let global_head_dim: Option<usize> = config.optional("global_head_dim")?;
    let global_kv_heads: Option<usize> = config.optional("num_global_key_value_heads")?;
    let mut head_dim = global_head_dim.unwrap_or(DEFAULT_GLOBAL_HEAD_DIM);
    let mut kv_heads = global_kv_heads
        .filter(|_| k_eq_v)
        .unwrap_or(sliding.kv_heads);

    // transformers saves this in place of those two keys. If the layers of full attention differ
    // among themselves, their tensors will not fit.
    if !config.value("per_layer_config").is_null() {
        head_dim = sliding.head_dim;
        kv_heads = sliding.kv_heads;
        let layers = config.section("per_layer_config")?;
        for index in layers.keys() {
            let layer = layers.section(index)?;
            head_dim = layer.optional("head_dim")?.unwrap_or(head_dim);
            kv_heads = layer.optional("num_key_value_heads")?.unwrap_or(kv_heads);
        }
    }
    check_size("global_head_dim", head_dim, MAX_HEAD_SIZE)?;

    let rules = RopeRules {
        types: &[
            RopeType::Default,
            RopeType::Linear,
            RopeType::Yarn,
            RopeType::Proportional,
        ],
        head_dim,
        ..sliding_rules
    };
    let mut rope = read_rope(config, "full_attention", rules)?;
    // llama.cpp needs the divisors of these layers, even if they change nothing.
    rope.divisors.resize(head_dim / 2, 1.0);
    Ok(AttentionConfig {
        heads: sliding.heads,
        kv_heads,
        head_dim,
        sliding_window: None,
        k_eq_v,
        rope,
    })
}

fn read_gguf(keys: &GgufKeyReader) -> Result<FamilyConfig, ConfigError> {
    keys.require_zero(GGUF_PER_LAYER_KEY, PER_LAYER_EMBEDDINGS)?;
    keys.require_zero(GGUF_SHARED_KV_KEY, SHARED_KV)?;
    // llama.cpp applies this to the sliding layers too.
    keys.require(Rope::GGUF_MAGNITUDE_KEY, 1.0)?;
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
    // Converters leave the key out for a model without a cap, and 0 also means none.
    let soft_cap: Option<f64> = keys.optional(SOFT_CAP_KEY)?;
    Ok(FamilyConfig {
        layers,
        final_logit_softcapping: soft_cap.filter(|&cap| cap != 0.0).map(|cap| cap as f32),
    })
}

fn write_gguf(config: &GgufExportConfig, keys: &mut GgufKeyWriter) -> Result<(), GgufExportError> {
    let sliding = attention_layers(config.layers)
        .find(|layer| layer.sliding_window.is_some())
        .ok_or(GgufExportError::MissingLayerKind { kind: "sliding" })?;
    if sliding.rope.scaling != RopeScaling::None {
        return Err(GgufExportError::UnsupportedRope {
            kind: "a rotary scaling to Gemma 4's sliding layers",
        });
    }
    if !attention_layers(config.layers).all(|layer| layer.rope.has_usual_magnitude()) {
        return Err(GgufExportError::UnsupportedRope {
            kind: "an attention_factor to Gemma 4's full layers alone",
        });
    }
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

    // Without this key, llama.cpp would cap the logits at 30.
    keys.set(SOFT_CAP_KEY, config.final_logit_softcapping.unwrap_or(0.0));
    keys.set(GGUF_SHARED_KV_KEY, 0u32);
    keys.set(GGUF_PER_LAYER_KEY, 0u32);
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
