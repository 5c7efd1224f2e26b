//! YaRN (Peng et al., 2023, arXiv:2309.00071), as transformers computes it.

use std::f64::consts::TAU;

use super::Rope;
use crate::config_error::{ConfigError, MAX_SIZE, check_positive, check_size};

/// The width that transformers and llama.cpp give a ramp whose two ends fall together.
const MIN_RAMP_WIDTH: f64 = 0.001;

/// Divides the low frequencies by `factor`, keeps the high ones, and blends those in between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Yarn {
    pub factor: f32,
    /// The context length that the model had before it was stretched.
    pub original_context: usize,
    /// A pair that makes more rotations than this within the original context keeps its frequency.
    pub beta_fast: f32,
    /// A pair that makes fewer rotations than this is divided by the whole `factor`.
    pub beta_slow: f32,
    /// Whether the ramp between those two starts and ends at whole pairs.
    pub truncate: bool,
}

impl Yarn {
    pub const DEFAULT_BETA_FAST: f32 = 32.0;
    pub const DEFAULT_BETA_SLOW: f32 = 1.0;

    /// YaRN with the paper's ramp.
    pub fn new(factor: f32, original_context: usize) -> Self {
        Self {
            factor,
            original_context,
            beta_fast: Self::DEFAULT_BETA_FAST,
            beta_slow: Self::DEFAULT_BETA_SLOW,
            truncate: true,
        }
    }

    /// The factor on sines and cosines, `0.1 * mscale * ln(factor) + 1`. The paper's `mscale` is 1.
    pub fn magnitude(&self, mscale: f32) -> f32 {
        if self.factor <= 1.0 {
            return 1.0;
        }
        0.1 * mscale * self.factor.ln() + 1.0
    }

    /// The frequency of one pair of `rope`, given its `frequency` without YaRN.
    pub(super) fn scale(&self, frequency: f32, pair: usize, rope: &Rope) -> f32 {
        let mut start = self.pair_that_rotates(self.beta_fast, rope);
        let mut end = self.pair_that_rotates(self.beta_slow, rope);
        if self.truncate {
            start = start.floor();
            end = end.ceil();
        }
        start = start.max(0.0);
        end = end.min((rope.dims - 1) as f64);
        if start == end {
            end += MIN_RAMP_WIDTH;
        }
        let ramp = ((pair as f64 - start) / (end - start)).clamp(0.0, 1.0) as f32;
        frequency / self.factor * ramp + frequency * (1.0 - ramp)
    }

    /// The fractional index of the pair that makes so many `rotations` in the original context.
    fn pair_that_rotates(&self, rotations: f32, rope: &Rope) -> f64 {
        let positions_per_radian = self.original_context as f64 / (f64::from(rotations) * TAU);
        rope.dims as f64 * positions_per_radian.ln() / (2.0 * f64::from(rope.theta).ln())
    }

    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        check_positive("the rotary factor", self.factor)?;
        check_positive("beta_fast", self.beta_fast)?;
        check_positive("beta_slow", self.beta_slow)?;
        check_size(
            "original_max_position_embeddings",
            self.original_context,
            MAX_SIZE,
        )
    }
}
