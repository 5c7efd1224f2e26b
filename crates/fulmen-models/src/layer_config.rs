//! The configuration of one decoder layer, in the same form for every architecture and format.

use crate::config_error::{ConfigError, MAX_HEAD_SIZE, MAX_HEADS_WIDTH, MAX_SIZE, check_size};
use crate::rope::Rope;

/// A layer's token mixer: the part of the layer that moves information between tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum MixerConfig {
    Attention(AttentionConfig),
    DeltaNet(DeltaNetConfig),
}

impl MixerConfig {
    pub fn as_attention(&self) -> Option<&AttentionConfig> {
        match self {
            Self::Attention(attention) => Some(attention),
            Self::DeltaNet(_) => None,
        }
    }

    pub fn as_delta_net(&self) -> Option<&DeltaNetConfig> {
        match self {
            Self::Attention(_) => None,
            Self::DeltaNet(delta_net) => Some(delta_net),
        }
    }

    /// For an architecture whose config readers produce nothing but attention layers.
    pub fn expect_attention(&self) -> &AttentionConfig {
        self.as_attention()
            .expect("this architecture has only attention layers")
    }

    pub fn validate(&self) -> Result<(), ConfigError> {
        match self {
            Self::Attention(attention) => attention.validate(),
            Self::DeltaNet(delta_net) => delta_net.validate(),
        }
    }
}

/// The attention layers among `layers`, in order.
pub(crate) fn attention_layers(layers: &[MixerConfig]) -> impl Iterator<Item = &AttentionConfig> {
    layers.iter().filter_map(MixerConfig::as_attention)
}

/// Grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// `None` for full attention.
    pub sliding_window: Option<usize>,
    /// Whether the values come from the key projection, so that there is no `v_proj`.
    pub k_eq_v: bool,
    pub rope: Rope,
}

impl AttentionConfig {
    /// The width of all query heads together.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The width of all key heads together, which is also that of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn validate(&self) -> Result<(), ConfigError> {
        check_size("num_attention_heads", self.heads, MAX_HEAD_SIZE)?;
        check_size("num_key_value_heads", self.kv_heads, MAX_HEAD_SIZE)?;
        check_size("head_dim", self.head_dim, MAX_HEAD_SIZE)?;
        check_size(
            "num_attention_heads × head_dim",
            self.query_width(),
            MAX_HEADS_WIDTH,
        )?;
        if let Some(window) = self.sliding_window {
            check_size("sliding_window", window, MAX_SIZE)?;
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err(ConfigError::UnevenAttentionHeads {
                heads: self.heads,
                kv_heads: self.kv_heads,
            });
        }
        self.rope.validate(self.head_dim)
    }
}

/// Gated DeltaNet, a linear attention with a recurrent state of fixed size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetConfig {
    /// The number of key heads, which is also the number of query heads.
    pub key_heads: usize,
    pub value_heads: usize,
    /// The size of one key head or query head.
    pub key_dim: usize,
    /// The size of one value head.
    pub value_dim: usize,
    /// The kernel size of the causal convolution over queries, keys and values.
    pub conv_kernel: usize,
}

impl DeltaNetConfig {
    /// The width of all key heads together.
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    /// The width of all value heads together.
    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }

    fn validate(&self) -> Result<(), ConfigError> {
        check_size("linear_num_key_heads", self.key_heads, MAX_HEAD_SIZE)?;
        check_size("linear_num_value_heads", self.value_heads, MAX_HEAD_SIZE)?;
        check_size("linear_key_head_dim", self.key_dim, MAX_HEAD_SIZE)?;
        check_size("linear_value_head_dim", self.value_dim, MAX_HEAD_SIZE)?;
        // The convolution's state is its last `conv_kernel - 1` inputs, and must not be empty.
        let conv_state_rows = self.conv_kernel.saturating_sub(1);
        check_size(
            "linear_conv_kernel_dim, less one,",
            conv_state_rows,
            MAX_HEAD_SIZE,
        )?;
        check_size("the linear keys' width", self.key_width(), MAX_HEADS_WIDTH)?;
        check_size(
            "the linear values' width",
            self.value_width(),
            MAX_HEADS_WIDTH,
        )?;
        if !self.value_heads.is_multiple_of(self.key_heads) {
            return Err(ConfigError::UnevenDeltaNetHeads);
        }
        Ok(())
    }
}
