//! The config keys and GGUF keys that all families share.

use fulmen_formats::gguf::{FromValue, Gguf, Metadata, Value as GgufValue};
use fulmen_formats::{Matrix, text};
use serde::Deserialize;
use serde_json::Value;

use super::ROPE_DIVISORS;
use crate::config::{
    AttentionConfig, MAX_LAYERS, Mixer, Rope, require, require_head_sizes, require_sizes,
};
use crate::{Architecture, ModelConfig};

#[derive(Deserialize)]
pub(crate) struct SharedKeys {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    max_position_embeddings: usize,
    tie_word_embeddings: Option<bool>,
    pub layer_types: Option<Vec<String>>,
}

impl SharedKeys {
    pub fn read(config: &Value) -> Result<Self, String> {
        let keys: Self = text::from_value(config)?;
        require_sizes(MAX_LAYERS, &[("num_hidden_layers", keys.num_hidden_layers)])?;
        require_head_sizes(&[("num_attention_heads", keys.num_attention_heads)])?;
        require_head_sizes(&[("head_dim", keys.head_dim())])?;
        let listed = keys
            .layer_types
            .as_ref()
            .map_or(keys.num_hidden_layers, Vec::len);
        require(listed == keys.num_hidden_layers, || {
            format!(
                "layer_types has {listed} entries, but num_hidden_layers is {}",
                keys.num_hidden_layers
            )
        })?;
        Ok(keys)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    pub fn model_config(
        &self,
        architecture: Architecture,
        tied_at_top: Option<bool>,
    ) -> ModelConfig {
        ModelConfig {
            architecture,
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            max_position_embeddings: self.max_position_embeddings,
            intermediate_size: self.intermediate_size,
            rms_norm_eps: self.rms_norm_eps,
            tie_word_embeddings: tied_at_top
                .or(self.tie_word_embeddings)
                .unwrap_or(architecture == Architecture::Gemma4),
            final_logit_softcapping: None,
            layers: Vec::new(),
        }
    }

    pub fn attention(&self, rope: Rope) -> AttentionConfig {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        AttentionConfig {
            heads,
            kv_heads,
            head_dim: self.head_dim(),
            sliding_window: None,
            k_eq_v: false,
            rope,
        }
    }

    /// `full` for the layers of full attention, and `other` for those of type `other_type`. Without
    /// `layer_types`, every `interval`-th layer is full.
    pub fn layers(
        &self,
        interval: usize,
        full: AttentionConfig,
        other_type: &str,
        other: Mixer,
    ) -> Result<Vec<Mixer>, String> {
        let layer =
            |index: usize| match self.layer_types.as_ref().map(|types| types[index].as_str()) {
                Some("full_attention") => Ok(Mixer::Attention(full.clone())),
                None if (index + 1).is_multiple_of(interval) => Ok(Mixer::Attention(full.clone())),
                Some(unknown) if unknown != other_type => Err(format!(
                    "layer_types has {unknown:?}; expected full_attention or {other_type}"
                )),
                _ => Ok(other.clone()),
            };
        (0..self.num_hidden_layers).map(layer).collect()
    }
}

/// Refuses a config that sets any of these keys to another value than the one Fulmen computes with.
pub(crate) fn require_values(config: &Value, expected: &[(&str, Value)]) -> Result<(), String> {
    expected.iter().try_for_each(|(key, value)| {
        let found = &config[key];
        require(found.is_null() || found == value, || {
            format!("{key} is {found}; Fulmen supports only {value}")
        })
    })
}

/// A GGUF file's keys under its architecture's prefix.
pub(crate) struct GgufKeys<'a> {
    pub gguf: &'a Gguf,
    pub architecture: Architecture,
}

impl GgufKeys<'_> {
    pub fn get<T: FromValue>(&self, key: &str) -> Result<T, String> {
        self.gguf
            .metadata
            .get(&format!("{}.{key}", self.architecture.gguf_name()))
    }

    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, String> {
        self.gguf
            .metadata
            .optional(&format!("{}.{key}", self.architecture.gguf_name()))
    }

    /// The layers that the text model runs. A multi-token-prediction head is stored as further blocks.
    pub fn layer_count(&self) -> Result<usize, String> {
        let count = self
            .get::<usize>("block_count")?
            .saturating_sub(self.optional("nextn_predict_layers")?.unwrap_or(0));
        require_sizes(MAX_LAYERS, &[("block_count", count)])?;
        Ok(count)
    }

    /// One layer's value of a key that holds either one value or an array of them.
    pub fn for_layer<T: FromValue>(&self, key: &str, layer: usize) -> Result<T, String> {
        match self.get::<Vec<T>>(key) {
            Ok(values) => values
                .into_iter()
                .nth(layer)
                .ok_or_else(|| format!("key {key} has no value for layer {layer}")),
            Err(_) => self.get(key),
        }
    }

    pub fn model_config(&self) -> Result<ModelConfig, String> {
        let embedding = self
            .gguf
            .tensors
            .get("token_embd.weight")
            .ok_or("tensor token_embd.weight is missing")?;
        let scaling: Option<String> = self.optional("rope.scaling.type")?;
        require(scaling.is_none_or(|scaling| scaling == "none"), || {
            "rope.scaling.type is not supported".into()
        })?;
        Ok(ModelConfig {
            architecture: self.architecture,
            vocab_size: embedding.shape()[0],
            hidden_size: self.get("embedding_length")?,
            max_position_embeddings: self.get("context_length")?,
            intermediate_size: self.get("feed_forward_length")?,
            rms_norm_eps: self.get::<f64>("attention.layer_norm_rms_epsilon")? as f32,
            tie_word_embeddings: !self.gguf.tensors.contains_key("output.weight"),
            final_logit_softcapping: self
                .optional::<f64>("final_logit_softcapping")?
                .map(|cap| cap as f32),
            layers: Vec::new(),
        })
    }

    /// One layer's attention. `suffix` is `_swa` for the keys of sliding layers.
    pub fn attention(&self, layer: usize, suffix: &str) -> Result<AttentionConfig, String> {
        let heads: usize = self.for_layer("attention.head_count", layer)?;
        let usual_head_dim = self.get::<usize>("embedding_length")? / heads.max(1);
        let head_dim = self
            .optional(&format!("attention.key_length{suffix}"))?
            .unwrap_or(usual_head_dim);
        let mut rope = Rope::new(
            self.optional(&format!("rope.freq_base{suffix}"))?
                .unwrap_or(10_000.0),
            self.optional(&format!("rope.dimension_count{suffix}"))?
                .unwrap_or(head_dim),
        );
        if let Some(divisors) = self
            .gguf
            .tensors
            .get(ROPE_DIVISORS)
            .filter(|_| suffix.is_empty())
        {
            require(divisors.shape().len() == 1, || {
                format!("tensor {ROPE_DIVISORS} must have one dimension")
            })?;
            rope.divisors = Matrix::from(divisors.clone()).to_f32();
        }
        let kv_heads = self.for_layer("attention.head_count_kv", layer)?;
        Ok(AttentionConfig {
            heads,
            kv_heads,
            head_dim,
            sliding_window: None,
            k_eq_v: false,
            rope,
        })
    }
}

/// Writes keys under an architecture's prefix.
pub(crate) struct GgufKeysOut<'a> {
    pub metadata: &'a mut Metadata,
    pub architecture: Architecture,
}

impl GgufKeysOut<'_> {
    pub fn set(&mut self, key: &str, value: impl Into<GgufValue>) {
        self.metadata
            .set(format!("{}.{key}", self.architecture.gguf_name()), value);
    }

    pub fn set_shared(&mut self, model: &ModelConfig) {
        self.metadata
            .set("general.architecture", self.architecture.gguf_name());
        self.set("block_count", model.layers.len());
        self.set("context_length", model.max_position_embeddings);
        self.set("embedding_length", model.hidden_size);
        self.set("feed_forward_length", model.intermediate_size);
        self.set("attention.layer_norm_rms_epsilon", model.rms_norm_eps);
        let full = model
            .attention(|layer| layer.sliding_window.is_none())
            .expect("a valid model has one");
        self.set("attention.head_count", full.heads);
        self.set("attention.head_count_kv", full.kv_heads);
        self.set_head(full, "");
    }

    /// The keys that [`GgufKeys::attention`] reads with this suffix.
    pub fn set_head(&mut self, attention: &AttentionConfig, suffix: &str) {
        self.set(&format!("attention.key_length{suffix}"), attention.head_dim);
        self.set(
            &format!("attention.value_length{suffix}"),
            attention.head_dim,
        );
        self.set(&format!("rope.freq_base{suffix}"), attention.rope.theta);
        self.set(
            &format!("rope.dimension_count{suffix}"),
            attention.rope.dims,
        );
    }
}
