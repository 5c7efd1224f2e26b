//! Reading and writing the GGUF keys that describe a model. They all start with the architecture's
//! name, as in `llama.block_count`.

use fulmen_formats::Matrix;
use fulmen_formats::gguf::{FromValue, Gguf, Metadata, Value};

use crate::config_error::{ConfigError, MAX_LAYERS, check_size};
use crate::layer_config::{AttentionConfig, Rope};

/// The GGUF tensor that holds [`Rope::divisors`] for the layers of full attention.
pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// Which of a model's two sets of attention keys is meant.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum AttentionKeySet {
    Full,
    SlidingWindow,
}

impl AttentionKeySet {
    fn key(self, name: &str) -> String {
        match self {
            Self::Full => name.to_owned(),
            // llama.cpp's suffix stands for sliding-window attention.
            Self::SlidingWindow => format!("{name}_swa"),
        }
    }
}

/// Reads the keys under one prefix of a GGUF file.
pub(crate) struct GgufKeyReader<'a> {
    pub gguf: &'a Gguf,
    /// What precedes each key, without the dot.
    pub prefix: &'static str,
}

impl GgufKeyReader<'_> {
    pub fn get<T: FromValue>(&self, key: &str) -> Result<T, ConfigError> {
        let key = format!("{}.{key}", self.prefix);
        self.gguf.metadata.get(&key).map_err(ConfigError::GgufKey)
    }

    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, ConfigError> {
        let key = format!("{}.{key}", self.prefix);
        self.gguf
            .metadata
            .optional(&key)
            .map_err(ConfigError::GgufKey)
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.gguf.tensors.contains_key(name)
    }

    /// The number of layers that the text model runs. `block_count` also counts the layers of a
    /// multi-token-prediction head.
    pub fn layer_count(&self) -> Result<usize, ConfigError> {
        let blocks: usize = self.get("block_count")?;
        let prediction_layers: usize = self.optional("nextn_predict_layers")?.unwrap_or(0);
        let count = blocks.saturating_sub(prediction_layers);
        check_size("block_count", count, MAX_LAYERS)?;
        Ok(count)
    }

    /// One layer's value of a key that holds either one value for all layers or an array.
    pub fn for_layer<T: FromValue>(
        &self,
        key: &'static str,
        layer: usize,
    ) -> Result<T, ConfigError> {
        let Ok(values) = self.get::<Vec<T>>(key) else {
            return self.get(key);
        };
        values
            .into_iter()
            .nth(layer)
            .ok_or(ConfigError::NoValueForLayer { key, layer })
    }

    /// One layer's heads and RoPE. The caller sets `sliding_window` and `k_eq_v` where they apply.
    pub fn attention(
        &self,
        layer: usize,
        key_set: AttentionKeySet,
    ) -> Result<AttentionConfig, ConfigError> {
        let heads: usize = self.for_layer("attention.head_count", layer)?;
        let hidden_size: usize = self.get("embedding_length")?;
        let head_dim: usize = self
            .optional(&key_set.key("attention.key_length"))?
            .unwrap_or(hidden_size / heads.max(1));
        let theta: f64 = self
            .optional(&key_set.key("rope.freq_base"))?
            .unwrap_or(Rope::DEFAULT_THETA);
        let rope_dims: usize = self
            .optional(&key_set.key("rope.dimension_count"))?
            .unwrap_or(head_dim);

        let mut rope = Rope::new(theta, rope_dims);
        if key_set == AttentionKeySet::Full
            && let Some(divisors) = self.gguf.tensors.get(ROPE_DIVISORS)
        {
            if divisors.shape().len() != 1 {
                return Err(ConfigError::NotAVector {
                    name: ROPE_DIVISORS,
                });
            }
            rope.divisors = Matrix::from(divisors.clone()).to_f32();
        }
        Ok(AttentionConfig {
            heads,
            kv_heads: self.for_layer("attention.head_count_kv", layer)?,
            head_dim,
            sliding_window: None,
            k_eq_v: false,
            rope,
        })
    }
}

/// Writes keys under one prefix.
pub(crate) struct GgufKeyWriter<'a> {
    pub metadata: &'a mut Metadata,
    /// What precedes each key, without the dot.
    pub prefix: &'static str,
}

impl GgufKeyWriter<'_> {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.prefix), value);
    }

    /// Writes the head size and the RoPE keys that [`GgufKeyReader::attention`] reads.
    pub fn set_head_dim_and_rope(&mut self, attention: &AttentionConfig, key_set: AttentionKeySet) {
        self.set(&key_set.key("attention.key_length"), attention.head_dim);
        self.set(&key_set.key("attention.value_length"), attention.head_dim);
        self.set(&key_set.key("rope.freq_base"), attention.rope.theta);
        self.set(&key_set.key("rope.dimension_count"), attention.rope.dims);
    }
}
