//! The keys of `config.json` that all architectures share.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet.

use crate::config_error::{ConfigError, MAX_HEAD_SIZE, MAX_LAYERS, check_size};
use crate::keys::ConfigSection;
use crate::layer_config::{AttentionConfig, MixerConfig};
use crate::rope::Rope;

/// The values of `head_dim` and `num_key_value_heads` in a config that leaves them out.
#[derive(Clone, Copy)]
pub(crate) enum HeadDefaults {
    /// The heads divide the hidden size evenly, and each has its own keys and values.
    Derived,
    Fixed {
        head_dim: usize,
        kv_heads: usize,
    },
}

/// The keys that mean the same in every architecture, under transformers' names.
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
}

impl SharedKeys {
    /// Reads the text model's part of a `config.json`.
    pub fn read(config: &ConfigSection, head_defaults: HeadDefaults) -> Result<Self, ConfigError> {
        let mut keys = Self {
            vocab_size: config.get("vocab_size")?,
            hidden_size: config.get("hidden_size")?,
            intermediate_size: config.get("intermediate_size")?,
            num_hidden_layers: config.get("num_hidden_layers")?,
            num_attention_heads: config.get("num_attention_heads")?,
            num_key_value_heads: config.optional("num_key_value_heads")?,
            head_dim: config.optional("head_dim")?,
            rms_norm_eps: config.get("rms_norm_eps")?,
            max_position_embeddings: config.get("max_position_embeddings")?,
            tie_word_embeddings: config.optional("tie_word_embeddings")?,
        };
        if let HeadDefaults::Fixed { head_dim, kv_heads } = head_defaults {
            keys.head_dim.get_or_insert(head_dim);
            keys.num_key_value_heads.get_or_insert(kv_heads);
        }
        check_size("num_hidden_layers", keys.num_hidden_layers, MAX_LAYERS)?;
        check_size(
            "num_attention_heads",
            keys.num_attention_heads,
            MAX_HEAD_SIZE,
        )?;
        check_size("head_dim", keys.head_dim(), MAX_HEAD_SIZE)?;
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
        config: &ConfigSection,
        full_interval: usize,
        full: AttentionConfig,
        other_type: &'static str,
        other: MixerConfig,
    ) -> Result<Vec<MixerConfig>, ConfigError> {
        let layer_types: Option<Vec<String>> = config.optional("layer_types")?;
        if let Some(layer_types) = &layer_types
            && layer_types.len() != self.num_hidden_layers
        {
            return Err(ConfigError::LayerTypeCount {
                listed: layer_types.len(),
                layers: self.num_hidden_layers,
            });
        }
        let mut layers = Vec::new();
        for index in 0..self.num_hidden_layers {
            let layer_type = layer_types.as_ref().map(|types| types[index].as_str());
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Architecture;

    /// The expected values are the defaults of each config class in transformers 5.27.1.
    #[test]
    fn a_config_without_head_sizes_gets_those_of_transformers() {
        let config = json!({
            "vocab_size": 512,
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 8,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": 128,
        });
        for (architecture, head_dim, kv_heads) in [
            (Architecture::Qwen3_5, 256, 4),
            (Architecture::Gemma4, 256, 4),
            (Architecture::Llama, 8, 8),
        ] {
            let section = ConfigSection::root(&config);
            let keys = SharedKeys::read(&section, architecture.family().head_defaults).unwrap();
            let attention = keys.attention(Rope::new(Rope::DEFAULT_THETA, head_dim));
            assert_eq!(attention.head_dim, head_dim, "{architecture}");
            assert_eq!(attention.kv_heads, kv_heads, "{architecture}");
        }
    }
}
