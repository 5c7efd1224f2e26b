//! Estimates how much of a full fine-tune's update survives rounding, without its base.
//!
//! A full fine-tune is saved in `f32`. If its base was in BF16, and the update is small, each
//! weight still lies close to a level of BF16, and rounding takes it back there. An update shows in
//! the rounded weights only as far as it carries weights over the midpoints between levels. The
//! kept share is therefore the density of the weights at those midpoints, relative to an even
//! spread (Stein's lemma). The estimate errs low, because it counts every weight alike, and the
//! weights with the largest updates keep the most.

use fulmen_formats::{Encoding, Matrix, Scaling};

use crate::encoded_rows::EncodedRows;
use crate::precision::MatrixStorage;

/// The density is measured on this share of the way from a midpoint to the nearest level.
const MIDPOINT_BAND: f32 = 0.1;

/// Counts of the sampled weights of a full fine-tune.
#[derive(Clone, Copy, Debug, Default)]
pub struct FullUpdateSample {
    /// The weights that rounding changes.
    rounded: usize,
    /// Those of them that lie near a midpoint between two levels.
    near_midpoint: usize,
}

impl FullUpdateSample {
    /// Adds the first rows of a trained matrix that is to be stored as `storage`.
    pub fn add(&mut self, trained: &Matrix, storage: MatrixStorage) {
        // The base was a checkpoint folder, so it cannot lie on the levels of a block format.
        if storage.encoding().block_values() > 1 || trained.stored().encoding() != Encoding::F32 {
            return;
        }
        let [rows, columns] = trained.dims();
        let round = |values: Vec<f32>| EncodedRows::encode(storage, values, columns, None);
        let values = trained.gather(0..rows.min(Scaling::BLOCK));
        let nearest = round(values.clone());

        // Moving each weight a little further from its level takes those in the band to another.
        let mut stretched = nearest.decode();
        for (level, value) in stretched.iter_mut().zip(values) {
            self.rounded += usize::from(value != *level);
            *level += (value - *level) / (1.0 - MIDPOINT_BAND);
        }
        let moved = round(stretched);
        let code_len = nearest.bytes.len() / (nearest.dims[0] * columns);
        let code_pairs = nearest
            .bytes
            .chunks(code_len)
            .zip(moved.bytes.chunks(code_len));
        self.near_midpoint += code_pairs.filter(|(before, after)| before != after).count();
    }

    /// The estimated kept share, or `None` if rounding changes no sampled weight.
    pub fn kept_share(self) -> Option<f64> {
        let expected = self.rounded as f64 * f64::from(MIDPOINT_BAND);
        (self.rounded > 0).then(|| self.near_midpoint as f64 / expected)
    }
}
