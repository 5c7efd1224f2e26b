//! Reading and writing the GGUF keys that describe a model. They all start with the architecture's
//! name, as in `llama.block_count`.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;

use fulmen_formats::Matrix;
use fulmen_formats::gguf::{FromValue, Gguf, Metadata, Value};

use crate::config_error::{ConfigError, MAX_LAYERS, check_size};
use crate::keys::HARMLESS_GGUF_PREFIXES;
use crate::layer_config::AttentionConfig;
use crate::rope::Rope;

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

/// Reads the keys under one prefix of a GGUF file, and notes which keys were asked for.
pub(crate) struct GgufKeyReader<'a> {
    gguf: &'a Gguf,
    /// What precedes each key, without the dot.
    prefix: &'static str,
    /// The whole names of the known keys.
    known: RefCell<HashSet<String>>,
}

impl<'a> GgufKeyReader<'a> {
    pub fn new(gguf: &'a Gguf, prefix: &'static str) -> Self {
        Self {
            gguf,
            prefix,
            known: RefCell::default(),
        }
    }

    /// The whole name of `key`, which is known from now on.
    pub fn name(&self, key: &str) -> String {
        let name = format!("{}.{key}", self.prefix);
        self.known.borrow_mut().insert(name.clone());
        name
    }

    pub fn get<T: FromValue>(&self, key: &str) -> Result<T, ConfigError> {
        Ok(self.gguf.metadata.get(&self.name(key))?)
    }

    pub fn optional<T: FromValue>(&self, key: &str) -> Result<Option<T>, ConfigError> {
        Ok(self.gguf.metadata.optional(&self.name(key))?)
    }

    /// Refuses any value of `key` but the one that Fulmen implements. The key may be absent.
    pub fn require<T>(&self, key: &str, supported: T) -> Result<(), ConfigError>
    where
        T: FromValue + Display + PartialEq,
    {
        match self.optional::<T>(key)? {
            Some(found) if found != supported => Err(ConfigError::UnsupportedValue {
                key: self.name(key),
                found: found.to_string(),
                supported: vec![supported.to_string()],
            }),
            _ => Ok(()),
        }
    }

    /// Refuses a count above 0, which turns on a `feature`.
    pub fn require_zero(&self, key: &str, feature: &'static str) -> Result<(), ConfigError> {
        match self.optional::<usize>(key)? {
            None | Some(0) => Ok(()),
            Some(count) => Err(ConfigError::UnsupportedFeature {
                key: self.name(key),
                found: count.to_string(),
                feature,
            }),
        }
    }

    /// Refuses a key whose every value turns on a `feature`.
    pub fn require_absent(&self, key: &str, feature: &'static str) -> Result<(), ConfigError> {
        self.refuse_keys_under(&self.name(key), feature)
    }

    /// Refuses every key whose whole name begins with `start`.
    pub fn refuse_keys_under(&self, start: &str, feature: &'static str) -> Result<(), ConfigError> {
        let mut names = self.gguf.metadata.0.keys();
        match names.find(|name| name.starts_with(start)) {
            Some(name) => Err(ConfigError::UnsupportedFeature {
                key: name.clone(),
                found: "set".into(),
                feature,
            }),
            None => Ok(()),
        }
    }

    /// Makes keys known that cannot change a logit.
    pub fn skip(&self, keys: &[&str]) {
        for key in keys {
            self.name(key);
        }
    }

    /// The file's keys that nothing has asked for. `other_readers` has the starts of the keys that
    /// are not this reader's concern, without its prefix.
    pub fn unknown_keys(&self, other_readers: &[&str]) -> Vec<String> {
        let mut starts = HARMLESS_GGUF_PREFIXES.map(String::from).to_vec();
        starts.extend(other_readers.iter().map(|start| self.name(start)));
        let known = self.known.borrow();
        let mut names: Vec<String> = self.gguf.metadata.0.keys().cloned().collect();
        names.retain(|name| {
            !known.contains(name) && !starts.iter().any(|start| name.starts_with(start))
        });
        names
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
        self.require(&key_set.key("attention.value_length"), head_dim)?;

        let mut rope = Rope::new(theta, rope_dims);
        if key_set == AttentionKeySet::Full {
            rope.read_gguf_scaling(self)?;
        }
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
