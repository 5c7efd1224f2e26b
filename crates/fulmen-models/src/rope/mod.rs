//! Rotary position embedding (RoPE), and the ways in which models stretch it to longer contexts.
//!
//! Every kind comes down to a frequency for each pair of dimensions, and one factor on the sines
//! and cosines. The host computes the tables from those, so no kernel knows of the kinds.

mod gguf;
mod json;
mod yarn;

pub(crate) use json::{RopeRules, RopeType};
pub(crate) use yarn::Yarn;

use crate::config_error::{ConfigError, check_positive};

/// RoPE over the first `dims` dimensions of a head. Dimension `i` is paired with dimension
/// `i + dims / 2`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    pub theta: f32,
    pub dims: usize,
    /// What each pair's frequency is divided by, as in GGUF's `rope_freqs`. Empty if there are no
    /// such divisors.
    pub divisors: Vec<f32>,
    /// How the frequencies are lowered after that.
    pub scaling: RopeScaling,
    /// The factor on the sines and cosines, which transformers calls `attention_factor`.
    pub magnitude: f32,
    /// For interleaved multimodal RoPE, how many pairs use a token's time, height and width.
    pub sections: Option<[usize; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopeScaling {
    None,
    /// Every frequency is divided by `factor`.
    Linear {
        factor: f32,
    },
    Yarn(Yarn),
}

impl RopeScaling {
    fn linear(factor: f32) -> Self {
        if factor == 1.0 {
            return Self::None;
        }
        Self::Linear { factor }
    }
}

impl Rope {
    /// The divisor with which llama.cpp marks a pair that is not rotated.
    pub const UNROTATED_DIVISOR: f32 = 1e30;
    /// The `theta` of transformers and llama.cpp where a model names none.
    pub const DEFAULT_THETA: f64 = 10_000.0;

    /// RoPE without scaling or sections.
    pub fn new(theta: f64, dims: usize) -> Self {
        Self {
            theta: theta as f32,
            dims,
            divisors: Vec::new(),
            scaling: RopeScaling::None,
            magnitude: 1.0,
            sections: None,
        }
    }

    /// Each pair's radians per position, up to the last pair that RoPE changes. Before any scaling,
    /// that is `theta^(-2 * pair / dims) / divisor`. They are computed in `f32`, as they were when
    /// the model was trained.
    pub fn frequencies(&self) -> Vec<f32> {
        let divisor = |pair: usize| self.divisors.get(pair).copied().unwrap_or(1.0);
        // A pair that is not rotated is still multiplied by the magnitude.
        let changed_pairs = (0..self.dims / 2)
            .rposition(|pair| self.magnitude != 1.0 || divisor(pair) < Self::UNROTATED_DIVISOR)
            .map_or(1, |last| last + 1);
        let mut frequencies = Vec::new();
        for pair in 0..changed_pairs {
            let exponent = (2 * pair) as f32 / self.dims as f32;
            let frequency = 1.0 / self.theta.powf(exponent) / divisor(pair);
            frequencies.push(match self.scaling {
                RopeScaling::None => frequency,
                RopeScaling::Linear { factor } => frequency / factor,
                RopeScaling::Yarn(yarn) => yarn.scale(frequency, pair, self),
            });
        }
        frequencies
    }

    /// Which of a token's positions a pair uses: 0 for time, 1 for height or 2 for width. The pairs
    /// take the axes in turn, and use time once an axis has had its share.
    pub fn axis(&self, pair: usize) -> usize {
        let axis = pair % 3;
        match self.sections {
            Some(sections) if pair / 3 < sections[axis] => axis,
            _ => 0,
        }
    }

    pub fn validate(&self, head_dim: usize) -> Result<(), ConfigError> {
        let dims = self.dims;
        if !dims.is_multiple_of(2) || !(2..=head_dim).contains(&dims) {
            return Err(ConfigError::UnpairedRopeDims { dims, head_dim });
        }
        check_positive("rope_theta", self.theta)?;
        if !self.divisors.is_empty() && self.divisors.len() != dims / 2 {
            return Err(ConfigError::RopeDivisorCount { expected: dims / 2 });
        }
        for &divisor in &self.divisors {
            check_positive("a rotary scaling factor", divisor)?;
        }
        match self.scaling {
            RopeScaling::None => {}
            RopeScaling::Linear { factor } => check_positive("the rotary factor", factor)?,
            RopeScaling::Yarn(yarn) => yarn.validate()?,
        }
        check_positive("attention_factor", self.magnitude)?;
        if !self.frequencies().into_iter().all(f32::is_finite) {
            return Err(ConfigError::RopeNotFinite);
        }
        Ok(())
    }
}
