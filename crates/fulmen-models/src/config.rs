//! A model's configuration, in one form whether it came from `config.json` or from GGUF keys.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet. A model's *plan* is the list of tensors that its config implies.

use fulmen_formats::gguf::{Gguf, Metadata};
use serde_json::Value;

use crate::architectures::Architecture;
use crate::config_error::{ConfigError, GgufExportError, MAX_SIZE, check_positive, check_size};
use crate::family::GgufExportConfig;
use crate::gguf_keys::{AttentionKeySet, GgufKeyReader, GgufKeyWriter, ROPE_DIVISORS};
use crate::json_keys::SharedKeys;
use crate::layer_config::{AttentionConfig, MixerConfig, attention_layers};
use crate::tensor_spec::{EMBEDDING, GGUF_EMBEDDING, GGUF_HEAD, HEAD, LayerPlan, TensorSpec};

pub(crate) const GGUF_ARCHITECTURE_KEY: &str = "general.architecture";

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
            .ok_or(ConfigError::MissingModelType)?
            .trim_end_matches("_text");
        let architecture =
            Architecture::find("model_type", model_type, |family| family.model_type)?;
        let family = architecture.family();

        // The config of a multimodal model nests the text model's keys.
        let text_config = config.get("text_config").unwrap_or(config);
        let shared = SharedKeys::read(text_config, family.head_defaults)?;
        let specific = (family.read_json)(text_config, &shared)?;
        let tie_word_embeddings = config["tie_word_embeddings"]
            .as_bool()
            .or(shared.tie_word_embeddings)
            .unwrap_or(family.ties_embeddings_by_default);
        let model = Self {
            architecture,
            vocab_size: shared.vocab_size,
            hidden_size: shared.hidden_size,
            max_position_embeddings: shared.max_position_embeddings,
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
        let architecture =
            Architecture::find(GGUF_ARCHITECTURE_KEY, &name, |family| family.gguf_name)?;
        let keys = GgufKeyReader {
            gguf,
            prefix: architecture.gguf_name(),
        };

        let Some(embedding) = gguf.tensors.get(GGUF_EMBEDDING) else {
            return Err(ConfigError::MissingTensor {
                name: GGUF_EMBEDDING,
            });
        };
        let rope_scaling: Option<String> = keys.optional("rope.scaling.type")?;
        if rope_scaling.is_some_and(|scaling| scaling != "none") {
            return Err(ConfigError::UnsupportedRopeScaling);
        }
        let model = Self {
            architecture,
            vocab_size: embedding.shape()[0],
            hidden_size: keys.get("embedding_length")?,
            max_position_embeddings: keys.get("context_length")?,
            intermediate_size: keys.get("feed_forward_length")?,
            rms_norm_eps: keys.get::<f64>("attention.layer_norm_rms_epsilon")? as f32,
            tie_word_embeddings: !keys.has_tensor(GGUF_HEAD),
            final_logit_softcapping: keys
                .optional::<f64>("final_logit_softcapping")?
                .map(|cap| cap as f32),
            layers: (architecture.family().read_gguf)(&keys)?,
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
