//! Estimates how much of a fine-tune's update survives rounding, where the update is already part
//! of the weights: in a full fine-tune, or in a merged export.
//!
//! If the base was in the target format, and the update is small, each weight still lies close to a
//! level of that format, and rounding takes it back there. An update shows in the rounded weights
//! only as far as it carries weights over the midpoints between levels. The kept share is therefore
//! the density of the weights at those midpoints, relative to an even spread (Stein's lemma). The
//! estimate errs low, because it counts every weight alike, and the weights with the largest
//! updates keep the most.

use fulmen_formats::{Matrix, Scaling};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::encoded_rows::EncodedRows;
use crate::precision::MatrixStorage;

/// The density is measured on this share of the way from a midpoint to the nearest level.
const MIDPOINT_BAND: f32 = 0.1;
/// Scaling each weight by a random factor in this range takes it off the levels of any format.
const SCRAMBLING_FACTORS: std::ops::Range<f32> = 0.5..1.0;

/// Measurements on the sampled weights of a fine-tuned model.
#[derive(Clone, Copy, Debug, Default)]
pub struct FullUpdateSample {
    /// How much of the weights' mass lies at the midpoints between levels.
    at_midpoints: f64,
    /// What `at_midpoints` would be if the weights were spread evenly.
    if_even: f64,
}

impl FullUpdateSample {
    /// Adds the first rows of a trained matrix that is to be stored as `storage`.
    pub fn add(&mut self, trained: &Matrix, storage: MatrixStorage) {
        let source = trained.stored().encoding();
        let target = storage.encoding();
        let [rows, columns] = trained.dims();
        // Only a finer format can hold an update that is smaller than a step of the target.
        if source == target || source.byte_len(columns) < target.byte_len(columns) {
            return;
        }
        let values = trained.gather(0..rows.min(Scaling::BLOCK));
        let round = |values: &[f32]| EncodedRows::encode(storage, values.to_vec(), columns, None);
        if target.block_values() == 1 {
            self.count_near_midpoints(&values, round);
        } else {
            self.probe(&values, |values| round(values).decode());
        }
    }

    /// Counts the weights near a midpoint, in a format whose levels do not depend on the weights.
    fn count_near_midpoints(&mut self, values: &[f32], round: impl Fn(&[f32]) -> EncodedRows) {
        let nearest = round(values);
        // Moving each weight a little further from its level takes those in the band to another.
        let mut stretched = nearest.decode();
        for (level, &value) in stretched.iter_mut().zip(values) {
            if value != *level {
                self.if_even += f64::from(MIDPOINT_BAND);
            }
            *level += (value - *level) / (1.0 - MIDPOINT_BAND);
        }
        let moved = round(&stretched);
        let code_len = nearest.bytes.len() / values.len();
        let code_pairs = nearest
            .bytes
            .chunks(code_len)
            .zip(moved.bytes.chunks(code_len));
        self.at_midpoints += code_pairs.filter(|(before, after)| before != after).count() as f64;
    }

    /// A block format fits its levels to the weights, so its midpoints cannot be counted. This adds
    /// a random change of up to a quarter of a step, and measures how much of that survives.
    fn probe(&mut self, values: &[f32], round: impl Fn(&[f32]) -> Vec<f32>) {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
        let scrambled: Vec<f32> = values
            .iter()
            .map(|value| value * random.random_range(SCRAMBLING_FACTORS))
            .collect();
        // A rounding error is up to half a step. Each weight gets half of its neighbour's, which
        // says nothing of where the weight itself lies.
        let mut changes = round(&scrambled);
        for (change, value) in changes.iter_mut().zip(&scrambled) {
            let sign = if random.random() { 1.0 } else { -1.0 };
            *change = 0.5 * sign * (*change - value);
        }
        changes.rotate_left(1);

        let changed: Vec<f32> = values.iter().zip(&changes).map(|(a, b)| a + b).collect();
        let before = round(values);
        let after = round(&changed);
        let mut dot_product = 0.0;
        let mut squared_norm = 0.0;
        for (index, &change) in changes.iter().enumerate() {
            dot_product += f64::from((after[index] - before[index]) * change);
            squared_norm += f64::from(change * change);
        }
        if squared_norm > 0.0 {
            // The matrix counts as much as it would if its weights had been counted.
            let weight = values.len() as f64 * f64::from(MIDPOINT_BAND);
            self.at_midpoints += weight * dot_product / squared_norm;
            self.if_even += weight;
        }
    }

    /// The estimated kept share, or `None` if rounding changes no sampled weight.
    pub fn kept_share(self) -> Option<f64> {
        (self.if_even > 0.0).then(|| self.at_midpoints / self.if_even)
    }
}
