//! The codebooks of the I-quants, and the search for the points and scales with the least weighted error.
//!
//! A point gives the magnitudes of a few values; their signs are stored apart. A group's scale is an odd
//! multiple, up to 31, of the block's unit.

use std::array::from_fn;

use super::fit::{best_lane, larger, largest_magnitude};

pub const VALUES: usize = 256;
/// The number of scale codes; code `c` is the multiple `2c + 1`.
const CODES: usize = 16;
/// How many codes around the estimate are tried for each group.
const CODES_TRIED: usize = 6;

/// `POINTS` points of `DIMS` magnitudes. `POINTS` is a power of two.
pub struct Codebook<const DIMS: usize, const POINTS: usize> {
    pub points: [[f32; DIMS]; POINTS],
    /// The same numbers by dimension, for the search.
    columns: [Column<POINTS>; DIMS],
    /// The levels that suit a group's largest magnitude and its root mean square, found by trial.
    usual: [f32; 2],
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Column<const POINTS: usize> {
    levels: [f32; POINTS],
    /// Columns exactly 4 KiB apart would evict each other from the cache.
    _padding: u8,
}

/// A block's choices. Only the first entries of each array are used.
pub struct Fit {
    pub unit: f32,
    pub scale_codes: [u8; 16],
    pub points: [u16; 64],
}

impl<const DIMS: usize, const POINTS: usize> Codebook<DIMS, POINTS> {
    const POINT_BITS: u32 = POINTS as u32 - 1;

    /// `digits` spells each point as indices into `levels`, and follows it with one white-space character.
    pub const fn new(digits: &[u8], levels: &[f32], usual: [f32; 2]) -> Self {
        assert!(digits.len() == POINTS * (DIMS + 1) && POINTS.is_power_of_two());
        let mut points = [[0.0; DIMS]; POINTS];
        let mut columns = [Column {
            levels: [0.0; POINTS],
            _padding: 0,
        }; DIMS];
        let mut at = 0;
        while at < POINTS * DIMS {
            let (point, dim) = (at / DIMS, at % DIMS);
            let level = levels[(digits[point * (DIMS + 1) + dim] - b'0') as usize];
            (points[point][dim], columns[dim].levels[point]) = (level, level);
            at += 1;
        }
        Self {
            points,
            columns,
            usual,
        }
    }

    /// Fits groups of `PARTS` points each. A magnitude is negative where its sign had to be stored wrongly.
    #[inline(always)]
    pub fn fit<const PARTS: usize>(
        &self,
        magnitudes: &[f32; VALUES],
        weights: &[f32; VALUES],
    ) -> Fit {
        let size = PARTS * DIMS;
        let mut estimates = [0.0; 16];
        for (estimate, group) in estimates.iter_mut().zip(magnitudes.chunks_exact(size)) {
            let root_mean_square =
                (group.iter().map(|value| value * value).sum::<f32>() / size as f32).sqrt();
            *estimate = larger(
                largest_magnitude(group) / self.usual[0],
                root_mean_square / self.usual[1],
            );
        }
        let unit = largest_magnitude(&estimates) / (2 * CODES - 1) as f32;

        let mut fit = Fit {
            unit,
            scale_codes: [0; 16],
            points: [0; 64],
        };
        let (mut squares, mut products) = (0.0, 0.0);
        for (group, estimate) in estimates.iter().take(VALUES / size).enumerate() {
            let middle = (estimate / unit - 1.0) / 2.0;
            let first =
                ((middle + 1.0 - CODES_TRIED as f32 / 2.0) as usize).min(CODES - CODES_TRIED);
            let scales: [f32; CODES_TRIED] =
                from_fn(|index| unit * (2 * (first + index) + 1) as f32);
            let (mut nearest, mut errors) = ([[0; CODES_TRIED]; PARTS], [0.0; CODES_TRIED]);
            for (part, nearest) in nearest.iter_mut().enumerate() {
                let start = group * size + part * DIMS;
                *nearest = self.nearest(
                    &magnitudes[start..][..DIMS],
                    &weights[start..][..DIMS],
                    scales,
                );
                for (error, found) in errors.iter_mut().zip(*nearest) {
                    *error += f32::from_bits(found & !Self::POINT_BITS);
                }
            }
            let best = best_lane(&errors);
            fit.scale_codes[group] = (first + best) as u8;
            for (part, nearest) in (group * PARTS..).zip(nearest) {
                fit.points[part] = (nearest[best] & Self::POINT_BITS) as u16;
                for (at, level) in (part * DIMS..).zip(self.points[usize::from(fit.points[part])]) {
                    let level = level * (2 * (first + best) + 1) as f32;
                    squares += weights[at] * level * level;
                    products += weights[at] * level * magnitudes[at];
                }
            }
        }
        // With the points chosen, the best unit has a closed form.
        fit.unit = larger(products / squares, 0.0);
        fit
    }

    /// For each scale, the least error of any point as the bits of an `f32`, with that point in the low bits.
    /// Positive floats order as their bits do, and an integer minimum vectorizes where a float's does not.
    #[inline(always)]
    fn nearest(
        &self,
        magnitudes: &[f32],
        weights: &[f32],
        scales: [f32; CODES_TRIED],
    ) -> [u32; CODES_TRIED] {
        let weights: [f32; DIMS] = from_fn(|dim| weights[dim]);
        let pulls: [f32; DIMS] = from_fn(|dim| -2.0 * weights[dim] * magnitudes[dim]);
        // Slightly too large, so that rounding never takes an error below zero.
        let constant = (0..DIMS)
            .map(|dim| pulls[dim] * magnitudes[dim])
            .sum::<f32>()
            * -0.500_005;
        let mut nearest = [u32::MAX; CODES_TRIED];
        for point in 0..POINTS as u32 {
            // A point's error is a parabola in the scale.
            let (mut quadratic, mut linear) = (0f32, 0f32);
            for dim in 0..DIMS {
                let level = self.columns[dim].levels[point as usize];
                quadratic = (weights[dim] * level).mul_add(level, quadratic);
                linear = pulls[dim].mul_add(level, linear);
            }
            for at in 0..CODES_TRIED {
                let error = scales[at]
                    .mul_add(quadratic, linear)
                    .mul_add(scales[at], constant);
                nearest[at] = nearest[at].min(error.to_bits() & !Self::POINT_BITS | point);
            }
        }
        nearest
    }
}
