//! A model's sizes, in one form whether they came from `config.json` or from GGUF keys.

use crate::Architecture;

const MAX_SIZE: usize = 1 << 24;
/// For heads and their widths, whose products must not overflow either.
const MAX_HEAD_SIZE: usize = 1 << 12;
/// For all of a layer's heads together.
const MAX_HEADS_WIDTH: usize = 1 << 16;
pub(crate) const MAX_LAYERS: usize = 1 << 10;

/// The text model's configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    /// The family.
    pub architecture: Architecture,
    /// The embedding's row count, which may exceed the tokenizer's.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// The most positions that the model was made for.
    pub max_position_embeddings: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) rms_norm_eps: f32,
    pub(crate) tie_word_embeddings: bool,
    pub(crate) final_logit_softcapping: Option<f32>,
    pub(crate) layers: Vec<Mixer>,
}

/// How a layer moves information between tokens.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Mixer {
    Attention(AttentionConfig),
    DeltaNet(DeltaNetConfig),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttentionConfig {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub sliding_window: Option<usize>,
    /// The values come from the key projection.
    pub k_eq_v: bool,
    pub rope: Rope,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub conv_kernel: usize,
}

impl DeltaNetConfig {
    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_dim
    }
}

/// Rotary positions over the first `dims` dimensions of a head, pairing `i` with `i + dims / 2`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f32,
    pub dims: usize,
    /// What slows each pair, as in GGUF's `rope_freqs`; empty for none.
    pub divisors: Vec<f32>,
    /// How many pairs follow time, height and width, interleaved.
    pub sections: Option<[usize; 3]>,
}

impl Rope {
    /// The divisor that llama.cpp gives a pair that does not turn.
    pub const STILL: f32 = 1e30;

    pub fn new(theta: f64, dims: usize) -> Self {
        Self {
            theta: theta as f32,
            dims,
            divisors: Vec::new(),
            sections: None,
        }
    }

    /// Radians per position for each pair up to the last that turns. In `f32`, as in training.
    pub fn frequencies(&self) -> Vec<f32> {
        let divisor = |pair: usize| self.divisors.get(pair).copied().unwrap_or(1.0);
        let turning = (0..self.dims / 2)
            .rposition(|pair| divisor(pair) < Self::STILL)
            .map_or(1, |last| last + 1);
        (0..turning)
            .map(|pair| 1.0 / self.theta.powf((2 * pair) as f32 / self.dims as f32) / divisor(pair))
            .collect()
    }

    /// Which of a token's three positions a pair follows.
    pub fn axis(&self, pair: usize) -> usize {
        self.sections
            .filter(|sections| pair / 3 < sections[pair % 3])
            .map_or(0, |_| pair % 3)
    }
}

pub(crate) fn require(holds: bool, reason: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(reason()) }
}

pub(crate) fn require_sizes(limit: usize, sizes: &[(&str, usize)]) -> Result<(), String> {
    sizes.iter().try_for_each(|(name, size)| {
        require((1..=limit).contains(size), || {
            format!("{name} is {size}; it must be from 1 to {limit}")
        })
    })
}

pub(crate) fn require_head_sizes(sizes: &[(&str, usize)]) -> Result<(), String> {
    require_sizes(MAX_HEAD_SIZE, sizes)
}

fn require_positive(name: &str, value: f32) -> Result<(), String> {
    require(value.is_finite() && value > 0.0, || {
        format!("{name} is {value}; it must be above 0")
    })
}

impl ModelConfig {
    /// How many layers there are.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    /// The first attention layer that `is_wanted`.
    pub(crate) fn attention(
        &self,
        is_wanted: impl Fn(&AttentionConfig) -> bool,
    ) -> Option<&AttentionConfig> {
        self.layers.iter().find_map(|mixer| match mixer {
            Mixer::Attention(attention) if is_wanted(attention) => Some(attention),
            _ => None,
        })
    }

    /// Rules out every value that the forward pass could not take.
    pub(crate) fn validated(self) -> Result<Self, String> {
        require_sizes(
            MAX_SIZE,
            &[
                ("vocab_size", self.vocab_size),
                ("hidden_size", self.hidden_size),
                ("intermediate_size", self.intermediate_size),
                ("max_position_embeddings", self.max_position_embeddings),
            ],
        )?;
        require_positive("rms_norm_eps", self.rms_norm_eps)?;
        require_positive(
            "final_logit_softcapping",
            self.final_logit_softcapping.unwrap_or(1.0),
        )?;
        require(
            self.attention(|layer| layer.sliding_window.is_none())
                .is_some(),
            || "no layer has full attention; check layer_types".into(),
        )?;
        for mixer in &self.layers {
            match mixer {
                Mixer::Attention(attention) => attention.validate()?,
                Mixer::DeltaNet(delta) => delta.validate()?,
            }
        }
        Ok(self)
    }
}

impl AttentionConfig {
    fn validate(&self) -> Result<(), String> {
        let Self {
            heads,
            kv_heads,
            head_dim,
            ref rope,
            ..
        } = *self;
        require_head_sizes(&[
            ("num_attention_heads", heads),
            ("num_key_value_heads", kv_heads),
            ("head_dim", head_dim),
        ])?;
        require_sizes(
            MAX_HEADS_WIDTH,
            &[("num_attention_heads × head_dim", heads * head_dim)],
        )?;
        require_sizes(
            MAX_SIZE,
            &[("sliding_window", self.sliding_window.unwrap_or(1))],
        )?;
        require(heads % kv_heads == 0, || {
            format!(
                "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
            )
        })?;
        require(
            rope.dims % 2 == 0 && (2..=head_dim).contains(&rope.dims),
            || {
                format!(
                    "{} rotary dimensions do not form pairs within head_dim ({head_dim})",
                    rope.dims
                )
            },
        )?;
        require(
            rope.divisors.is_empty() || rope.divisors.len() == rope.dims / 2,
            || {
                format!(
                    "rope_freqs must have {} values, one for each rotary pair",
                    rope.dims / 2
                )
            },
        )?;
        rope.divisors
            .iter()
            .try_for_each(|&divisor| require_positive("a rotary scaling factor", divisor))?;
        require_positive("rope_theta", rope.theta)
    }
}

impl DeltaNetConfig {
    fn validate(&self) -> Result<(), String> {
        require_head_sizes(&[
            ("linear_num_key_heads", self.key_heads),
            ("linear_num_value_heads", self.value_heads),
            ("linear_key_head_dim", self.key_dim),
            ("linear_value_head_dim", self.value_dim),
            (
                "linear_conv_kernel_dim, less one,",
                self.conv_kernel.saturating_sub(1),
            ),
        ])?;
        let widths = [
            ("the linear keys' width", self.key_width()),
            ("the linear values' width", self.value_width()),
        ];
        require_sizes(MAX_HEADS_WIDTH, &widths)?;
        require(self.value_heads.is_multiple_of(self.key_heads), || {
            "linear_num_value_heads must be a multiple of linear_num_key_heads".into()
        })
    }
}
