//! A model's configuration, in one form whether it came from `config.json` or from GGUF keys.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet. A model's *plan* is the list of tensors that its config implies.

use fulmen_formats::gguf::{Gguf, Metadata};
use serde_json::Value;

use crate::architectures::Architecture;
use crate::config_error::{
    ConfigError, EXPERTS, GgufExportError, MAX_SIZE, check_positive, check_size,
};
use crate::family::GgufExportConfig;
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter, ROPE_DIVISORS};
use crate::json_keys::SharedKeys;
use crate::keys::ConfigSection;
use crate::layer_config::{AttentionConfig, MixerConfig, attention_layers};
use crate::tensor_spec::{EMBEDDING, GGUF_EMBEDDING, GGUF_HEAD, HEAD, LayerPlan, TensorSpec};

pub(crate) const GGUF_ARCHITECTURE_KEY: &str = "general.architecture";
/// The starts of the decision keys, which the loader reads with the contract.
const GGUF_DECISION_KEYS: [&str; 4] = [
    "decision.type",
    "decision.labels",
    "decision.temperature.",
    "decision.score_bias.",
];

/// The text model's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The family that the model belongs to.
    pub architecture: Architecture,
    /// The embedding's row count, which may exceed the tokenizer's vocabulary.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The context length that the model was made for.
    pub max_position_embeddings: usize,
    /// The names of the file's keys that Fulmen neither applies nor knows to be harmless. The model
    /// may run only if the user ignores them.
    pub unknown_keys: Vec<String>,
    pub(crate) intermediate_size: usize,
    pub(crate) rms_norm_eps: f32,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) final_logit_softcapping: Option<f32>,
    pub(crate) layers: Vec<MixerConfig>,
}

impl ModelConfig {
    /// Reads the content of a `config.json`.
    pub(crate) fn from_json(config: &Value) -> Result<Self, ConfigError> {
        let model_type = config["model_type"]
            .as_str()
            .ok_or(ConfigError::MissingModelType)?;
        let architecture = Architecture::of_model_type(model_type)?;
        let family = architecture.family();

        let root = ConfigSection::root(config);
        read_common_json_keys(&root)?;
        // The weights' reader checks this section.
        root.skip(&["quantization_config"]);
        // The config of a multimodal model nests the text model's keys.
        let is_nested = family.vision_tower.is_some() && config.get("text_config").is_some();
        let text_config = if is_nested {
            skip_multimodal_keys(&root);
            root.section("text_config")?
        } else {
            root.clone()
        };
        read_common_json_keys(&text_config)?;
        let shared = SharedKeys::read(&text_config, family.head_defaults)?;
        let specific = (family.read_json)(&text_config, &shared)?;
        let tie_word_embeddings = root
            .optional("tie_word_embeddings")?
            .or(shared.tie_word_embeddings)
            .unwrap_or(family.ties_embeddings_by_default);
        let model = Self {
            architecture,
            vocab_size: shared.vocab_size,
            hidden_size: shared.hidden_size,
            max_position_embeddings: shared.max_position_embeddings,
            unknown_keys: root.unknown_keys(),
            intermediate_size: shared.intermediate_size,
            rms_norm_eps: shared.rms_norm_eps,
            tie_word_embeddings,
            final_logit_softcapping: specific.final_logit_softcapping,
            layers: specific.layers,
        };
        model.validate()?;
        Ok(model)
    }

    /// Reads a GGUF file's keys.
    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self, ConfigError> {
        let name: String = gguf
            .metadata
            .get(GGUF_ARCHITECTURE_KEY)
            .map_err(ConfigError::GgufKey)?;
        let architecture = Architecture::of_gguf_name(GGUF_ARCHITECTURE_KEY, &name)?;
        let keys = GgufKeyReader::new(gguf, architecture.gguf_name());
        read_common_gguf_keys(&keys)?;

        let Some(embedding) = gguf.tensors.get(GGUF_EMBEDDING) else {
            return Err(ConfigError::MissingTensor {
                name: GGUF_EMBEDDING,
            });
        };
        let specific = (architecture.family().read_gguf)(&keys)?;
        let model = Self {
            architecture,
            vocab_size: embedding.shape()[0],
            hidden_size: keys.get("embedding_length")?,
            max_position_embeddings: keys.get("context_length")?,
            intermediate_size: keys.get("feed_forward_length")?,
            rms_norm_eps: keys.get::<f64>("attention.layer_norm_rms_epsilon")? as f32,
            tie_word_embeddings: !keys.has_tensor(GGUF_HEAD),
            final_logit_softcapping: specific.final_logit_softcapping,
            layers: specific.layers,
            // This comes last, when every other key has been asked for.
            unknown_keys: keys.unknown_keys(&GGUF_DECISION_KEYS),
        };
        model.validate()?;
        Ok(model)
    }

    /// Adds the keys that llama.cpp builds this model from. Fails if llama.cpp cannot run it.
    pub fn write_gguf_keys(&self, metadata: &mut Metadata) -> Result<(), GgufExportError> {
        let family = self.architecture.family();
        metadata.set(GGUF_ARCHITECTURE_KEY, family.gguf_name);

        let mut keys = GgufKeyWriter {
            metadata,
            prefix: family.gguf_name,
        };
        keys.set("block_count", self.layers.len());
        keys.set("context_length", self.max_position_embeddings);
        keys.set("embedding_length", self.hidden_size);
        keys.set("feed_forward_length", self.intermediate_size);
        keys.set("attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        let full = self
            .first_full_attention()
            .expect("a validated model has a layer of full attention");
        keys.set("attention.head_count", full.heads);
        keys.set("attention.head_count_kv", full.kv_heads);
        keys.set_head_dim_and_rope(full, AttentionKeySet::Full);
        full.rope.write_gguf_scaling(&mut keys)?;

        let config = GgufExportConfig {
            vocab_size: self.vocab_size,
            layers: &self.layers,
            final_logit_softcapping: self.final_logit_softcapping,
        };
        (family.write_gguf)(&config, &mut keys)
    }

    /// The name and values of the extra GGUF tensor that scales the rotary frequencies, if the
    /// model needs one.
    pub fn gguf_rope_divisors(&self) -> Option<(&'static str, &[f32])> {
        let scaled =
            attention_layers(&self.layers).find(|layer| !layer.rope.divisors.is_empty())?;
        Some((ROPE_DIVISORS, &scaled.rope.divisors))
    }

    /// Whether `other` describes the same network, perhaps as another tool has converted it.
    pub fn is_same_model(&self, other: &Self) -> bool {
        self.without_conversion_details() == other.without_conversion_details()
    }

    /// This config without what converters state or round in ways of their own.
    fn without_conversion_details(&self) -> Self {
        let mut config = Self {
            max_position_embeddings: 0,
            unknown_keys: Vec::new(),
            tie_word_embeddings: false,
            ..self.clone()
        };
        for layer in &mut config.layers {
            if let MixerConfig::Attention(attention) = layer {
                attention.rope.divisors.clear();
                attention.rope.magnitude = 1.0;
            }
        }
        config
    }

    /// The number of decoder layers.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// Lists the text model's tensors: the embedding, the layers in order, the final norm, and the
    /// head unless it is tied to the embedding.
    pub fn plan(&self) -> Vec<TensorSpec> {
        let family = self.architecture.family();
        let embedding_shape = [self.vocab_size, self.hidden_size];
        let mut specs = vec![TensorSpec::new(EMBEDDING, GGUF_EMBEDDING, &embedding_shape)];

        for (index, mixer) in self.layers.iter().enumerate() {
            let mut layer = LayerPlan::new(index, self.hidden_size, &mut specs);
            (family.plan_layer)(&mut layer, mixer);
            if let MixerConfig::Attention(attention) = mixer {
                layer.value_and_output_projections(attention);
            }
            layer.mlp(self.intermediate_size);
        }
        for fused in family.fused_tensors {
            for spec in &mut specs {
                if fused.kinds.contains(&spec.kind()) {
                    spec.fused_kind = Some(fused.name);
                }
            }
        }

        let mut final_norm =
            TensorSpec::new("norm.weight", "output_norm.weight", &[self.hidden_size]);
        final_norm.conversion = family.final_norm_conversion;
        specs.push(final_norm);
        if !self.tie_word_embeddings {
            specs.push(TensorSpec::new(HEAD, GGUF_HEAD, &embedding_shape));
        }
        specs
    }

    /// The first attention layer, whether it has a sliding window or not.
    pub(crate) fn first_attention(&self) -> Option<&AttentionConfig> {
        attention_layers(&self.layers).next()
    }

    fn first_full_attention(&self) -> Option<&AttentionConfig> {
        attention_layers(&self.layers).find(|layer| layer.sliding_window.is_none())
    }

    /// Refuses every value that the forward pass could not run with.
    fn validate(&self) -> Result<(), ConfigError> {
        check_size("vocab_size", self.vocab_size, MAX_SIZE)?;
        check_size("hidden_size", self.hidden_size, MAX_SIZE)?;
        check_size("intermediate_size", self.intermediate_size, MAX_SIZE)?;
        check_size(
            "max_position_embeddings",
            self.max_position_embeddings,
            MAX_SIZE,
        )?;
        check_positive("rms_norm_eps", self.rms_norm_eps)?;
        if let Some(cap) = self.final_logit_softcapping {
            check_positive("final_logit_softcapping", cap)?;
        }
        if self.first_full_attention().is_none() {
            return Err(ConfigError::NoFullAttention);
        }
        for mixer in &self.layers {
            mixer.validate()?;
        }
        Ok(())
    }
}

/// Checks the keys that transformers acts on in the config of any model.
fn read_common_json_keys(config: &ConfigSection) -> Result<(), ConfigError> {
    if !config.is_true_or_absent("is_causal")? {
        return Err(ConfigError::NotCausal {
            key: config.name("is_causal"),
        });
    }
    // This would name another weight file than the usual ones.
    config.require("transformers_weights", Value::Null)?;
    config.skip_common_keys();
    Ok(())
}

/// Skips the keys beside `text_config`, which the text model does not depend on.
fn skip_multimodal_keys(root: &ConfigSection) {
    // The vision tower's reader checks `vision_config`, and Fulmen takes no audio.
    root.skip(&["vision_config", "audio_config"]);
    // The tensors show whether there is a tower, and the contract sets an image's tokens.
    root.skip(&["language_model_only", "vision_soft_tokens_per_image"]);
    // Trainers repeat these for DeepSpeed, and transformers reads only those in `text_config`.
    root.skip(&["hidden_size", "vocab_size"]);
}

/// Checks the keys that llama.cpp acts on in a file of any architecture.
fn read_common_gguf_keys(keys: &GgufKeyReader) -> Result<(), ConfigError> {
    keys.require_zero("expert_count", EXPERTS)?;
    keys.require_zero("expert_used_count", EXPERTS)?;
    keys.refuse_keys_under(
        "prism.hadamard.",
        "weights that were rotated before quantizing",
    )?;
    if keys.optional("attention.causal")? == Some(false) {
        return Err(ConfigError::NotCausal {
            key: keys.name("attention.causal"),
        });
    }
    // The embedding has the vocabulary's size, and there are no experts.
    keys.skip(&["vocab_size", "expert_feed_forward_length"]);
    Ok(())
}
