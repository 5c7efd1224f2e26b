//! The keys of `config.json` that all architectures share, and helpers for reading the others.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet.

use fulmen_formats::text;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::config_error::{ConfigError, MAX_HEAD_SIZE, MAX_LAYERS, check_size};
use crate::layer_config::{AttentionConfig, MixerConfig, Rope};

/// The keys that mean the same in every architecture, under transformers' names.
#[derive(Deserialize)]
pub(crate) struct SharedKeys {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    pub max_position_embeddings: usize,
    pub tie_word_embeddings: Option<bool>,
    layer_types: Option<Vec<String>>,
}

impl SharedKeys {
    /// Reads the text model's part of a `config.json`.
    pub fn read(config: &Value) -> Result<Self, ConfigError> {
        let keys: Self = parse_keys(config)?;
        check_size("num_hidden_layers", keys.num_hidden_layers, MAX_LAYERS)?;
        check_size(
            "num_attention_heads",
            keys.num_attention_heads,
            MAX_HEAD_SIZE,
        )?;
        check_size("head_dim", keys.head_dim(), MAX_HEAD_SIZE)?;
        if let Some(layer_types) = &keys.layer_types
            && layer_types.len() != keys.num_hidden_layers
        {
            return Err(ConfigError::LayerTypeCount {
                listed: layer_types.len(),
                layers: keys.num_hidden_layers,
            });
        }
        Ok(keys)
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// Full attention with the heads that these keys give.
    pub fn attention(&self, rope: Rope) -> AttentionConfig {
        AttentionConfig {
            heads: self.num_attention_heads,
            kv_heads: self.num_key_value_heads.unwrap_or(self.num_attention_heads),
            head_dim: self.head_dim(),
            sliding_window: None,
            k_eq_v: false,
            rope,
        }
    }

    /// The layers of a model that alternates between full attention and one other mixer.
    ///
    /// `layer_types` says which layer has which, and calls the other mixer `other_type`. Without
    /// that key, every `full_interval`-th layer has full attention.
    pub fn alternating_layers(
        &self,
        full_interval: usize,
        full: AttentionConfig,
        other_type: &'static str,
        other: MixerConfig,
    ) -> Result<Vec<MixerConfig>, ConfigError> {
        let mut layers = Vec::new();
        for index in 0..self.num_hidden_layers {
            let layer_type = self.layer_types.as_ref().map(|types| types[index].as_str());
            let is_full = match layer_type {
                None => (index + 1).is_multiple_of(full_interval),
                Some("full_attention") => true,
                Some(found) if found == other_type => false,
                Some(found) => {
                    return Err(ConfigError::UnknownLayerType {
                        found: found.into(),
                        other_type,
                    });
                }
            };
            if is_full {
                layers.push(MixerConfig::Attention(full.clone()));
            } else {
                layers.push(other.clone());
            }
        }
        Ok(layers)
    }
}

/// Deserializes a struct of keys from a JSON object.
pub(crate) fn parse_keys<T: DeserializeOwned>(config: &Value) -> Result<T, ConfigError> {
    text::from_value(config).map_err(ConfigError::JsonKey)
}

/// Refuses a config that sets one of these keys to a value other than the one that Fulmen
/// implements. A key may be absent or null.
pub(crate) fn require_values(
    config: &Value,
    supported_values: &[(&'static str, Value)],
) -> Result<(), ConfigError> {
    for &(key, ref supported) in supported_values {
        let found = &config[key];
        if !found.is_null() && found != supported {
            return Err(ConfigError::UnsupportedValue {
                key,
                found: Box::new(found.clone()),
                supported: Box::new(supported.clone()),
            });
        }
    }
    Ok(())
}
