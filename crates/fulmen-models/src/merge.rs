//! Rounds the sum of a base's weights and an adapter's update so that the update survives, and
//! measures how much of it does.
//!
//! An update is often far smaller than a step of the target format. If the base's weights lie
//! anywhere between the format's levels, rounding to nearest keeps the update on average, and adds
//! the least noise. If they lie on those levels, it takes each weight back to where it was.
//! Stochastic rounding keeps the update in both cases, but with up to twice the squared error. Both
//! are therefore computed, and their measurements decide.

use std::ops::{AddAssign, RangeInclusive};

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

use crate::encoded_rows::EncodedRows;

/// A rounding that keeps a share in this range counts as unbiased.
const UNBIASED_SHARES: RangeInclusive<f64> = 0.95..=1.05;
/// How many values one parallel task handles. It is fixed, so that neither the random numbers nor
/// the order of a sum depend on the number of threads.
const VALUES_PER_TASK: usize = 1 << 14;

/// How much of an update `Δ` is left in rounded weights.
///
/// Let `E` be the rounded merged weights, minus what the base alone is stored as in that format.
/// The kept share is then the projection `⟨E, Δ⟩ / ⟨Δ, Δ⟩`.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeptUpdate {
    /// `⟨E, Δ⟩`
    dot_product: f64,
    /// `⟨Δ, Δ⟩`
    squared_norm: f64,
}

impl KeptUpdate {
    /// The shares that a whole model may keep. A share well above 1 is noise: the update then rests
    /// on a few weights that happened to move by a whole step.
    pub const ACCEPTED_SHARES: RangeInclusive<f64> = 0.9..=1.1;

    /// The kept share, or `None` if no update was rounded.
    pub fn share(self) -> Option<f64> {
        (self.squared_norm > 0.0).then(|| self.dot_product / self.squared_norm)
    }

    /// The kept share, if it is not among the [accepted ones](Self::ACCEPTED_SHARES).
    pub fn refused_share(self) -> Option<f64> {
        self.share()
            .filter(|share| !Self::ACCEPTED_SHARES.contains(share))
    }
}

impl AddAssign for KeptUpdate {
    fn add_assign(&mut self, other: Self) {
        self.dot_product += other.dot_product;
        self.squared_norm += other.squared_norm;
    }
}

/// Some rows of a matrix, before and after an adapter is merged into them.
pub(crate) struct MergedRows<'a> {
    /// The base's rows in the target format, as a conversion without the adapter gives them.
    pub encoded_base: EncodedRows,
    /// The base's values plus the update.
    pub merged: &'a [f32],
    pub update: &'a [f32],
    /// The seed for stochastic rounding.
    pub seed: u64,
}

/// How good one rounding of the merged rows is.
#[derive(Clone, Copy, Default)]
struct RoundingQuality {
    kept: KeptUpdate,
    /// The squared distance from the merged values, over the values that have an update.
    squared_error: f64,
}

impl RoundingQuality {
    fn is_unbiased(self) -> bool {
        self.kept
            .share()
            .is_some_and(|share| UNBIASED_SHARES.contains(&share))
    }
}

impl MergedRows<'_> {
    /// Returns the better of two roundings, and how much of the update it keeps. `nearest` is the
    /// merged values as the format's own encoder rounds them.
    pub fn round(&self, nearest: EncodedRows) -> (EncodedRows, KeptUpdate) {
        let base_values = self.encoded_base.decode();
        let nearest_quality = self.measure(&nearest, &base_values);
        let draws = self.draws();
        let Some(stochastic) = self.encoded_base.add_stochastically(self.update, &draws) else {
            return (nearest, nearest_quality.kept);
        };
        let stochastic_quality = self.measure(&stochastic, &base_values);

        let has_less_error = stochastic_quality.squared_error < nearest_quality.squared_error;
        if !nearest_quality.is_unbiased() || (stochastic_quality.is_unbiased() && has_less_error) {
            (stochastic, stochastic_quality.kept)
        } else {
            (nearest, nearest_quality.kept)
        }
    }

    /// A uniform random number in `0..1` for each value.
    fn draws(&self) -> Vec<f32> {
        let mut draws = vec![0.0; self.update.len()];
        let tasks = draws.par_chunks_mut(VALUES_PER_TASK).enumerate();
        tasks.for_each(|(task, draws)| {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.seed.wrapping_add(task as u64));
            draws.fill_with(|| rng.random());
        });
        draws
    }

    fn measure(&self, rounded: &EncodedRows, base_values: &[f32]) -> RoundingQuality {
        let values = rounded.decode();
        let measure_task = |(task, values): (usize, &[f32])| {
            let mut quality = RoundingQuality::default();
            for (index, &value) in (task * VALUES_PER_TASK..).zip(values) {
                let update = f64::from(self.update[index]);
                if update != 0.0 {
                    quality.kept.dot_product += f64::from(value - base_values[index]) * update;
                    quality.kept.squared_norm += update * update;
                    quality.squared_error += f64::from(value - self.merged[index]).powi(2);
                }
            }
            quality
        };
        let tasks = values.par_chunks(VALUES_PER_TASK).enumerate();
        let parts: Vec<RoundingQuality> = tasks.map(measure_task).collect();

        let mut total = RoundingQuality::default();
        for part in parts {
            total.kept += part.kept;
            total.squared_error += part.squared_error;
        }
        total
    }
}
