//! The codebooks (ggml's grids) of the I-quants, and the search for the grid points and scales with
//! the least weighted error.
//!
//! A grid point gives the magnitudes of 4 or 8 values, whose signs are stored separately. A group
//! of points shares a scale, which is an odd multiple, up to 31, of the super-block's base scale.

use std::array::from_fn;

use super::fit::{argmin, fast_max, largest_magnitude};

/// The number of values in a super-block.
pub const QK_K: usize = 256;
/// The number of scale codes; code `c` is the multiple `2c + 1`.
const SCALE_CODES: usize = 16;
/// How many codes around the estimate are tried for each group.
const SCALES_TRIED: usize = 6;

/// `POINTS` points of `DIMS` magnitudes. `POINTS` is a power of two.
pub struct Codebook<const DIMS: usize, const POINTS: usize> {
    pub points: [[f32; DIMS]; POINTS],
    /// The same numbers by dimension, for the search.
    columns: [GridColumn<POINTS>; DIMS],
    scale_estimate: ScaleEstimate,
}

/// The levels that give a first estimate of a group's scale. They were found by trial.
pub struct ScaleEstimate {
    /// The level to which the group's largest magnitude is mapped.
    pub max_level: f32,
    /// The level to which the group's root mean square is mapped.
    pub rms_level: f32,
}

/// One dimension of every grid point.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct GridColumn<const POINTS: usize> {
    levels: [f32; POINTS],
    /// Columns exactly 4 KiB apart would evict each other from the cache.
    _padding: u8,
}

/// The result of the search for one super-block. A format with fewer than 16 groups or 64 points
/// uses only the start of the arrays.
pub struct GridFit {
    pub base_scale: f32,
    /// For each group, the code of its scale.
    pub scale_codes: [u8; 16],
    /// The indices of the chosen grid points.
    pub grid_indices: [u16; 64],
}

impl<const DIMS: usize, const POINTS: usize> Codebook<DIMS, POINTS> {
    /// The bits that an index of a grid point takes.
    const INDEX_MASK: u32 = POINTS as u32 - 1;

    /// Parses a grid at compile time. `digits` has `DIMS` ASCII digits for each point, which are
    /// indices into `levels`, and then one white-space character.
    pub const fn new(digits: &[u8], levels: &[f32], scale_estimate: ScaleEstimate) -> Self {
        assert!(digits.len() == POINTS * (DIMS + 1) && POINTS.is_power_of_two());
        let mut points = [[0.0; DIMS]; POINTS];
        let mut columns = [GridColumn {
            levels: [0.0; POINTS],
            _padding: 0,
        }; DIMS];
        let mut i = 0;
        while i < POINTS * DIMS {
            let point = i / DIMS;
            let dim = i % DIMS;
            let level = levels[(digits[point * (DIMS + 1) + dim] - b'0') as usize];
            points[point][dim] = level;
            columns[dim].levels[point] = level;
            i += 1;
        }
        Self {
            points,
            columns,
            scale_estimate,
        }
    }

    /// Finds the grid points and scales for a super-block.
    ///
    /// A magnitude is negative where the format forced the wrong sign to be stored.
    #[inline(always)]
    pub fn fit<const POINTS_PER_GROUP: usize>(
        &self,
        magnitudes: &[f32; QK_K],
        weights: &[f32; QK_K],
    ) -> GridFit {
        let group_len = POINTS_PER_GROUP * DIMS;
        let mut estimates = [0.0; 16];
        for (estimate, group) in estimates.iter_mut().zip(magnitudes.chunks_exact(group_len)) {
            let root_mean_square =
                (group.iter().map(|value| value * value).sum::<f32>() / group_len as f32).sqrt();
            *estimate = fast_max(
                largest_magnitude(group) / self.scale_estimate.max_level,
                root_mean_square / self.scale_estimate.rms_level,
            );
        }
        let base_scale = largest_magnitude(&estimates) / (2 * SCALE_CODES - 1) as f32;

        let mut fit = GridFit {
            base_scale,
            scale_codes: [0; 16],
            grid_indices: [0; 64],
        };
        // `Σ w l²` and `Σ w l x`, where `l` is a grid level times its group's odd multiple.
        let mut sum_l2 = 0.0;
        let mut sum_lx = 0.0;
        for (group, estimate) in estimates.iter().take(QK_K / group_len).enumerate() {
            // Try the scale codes around the estimate, and keep the one with the least error.
            let estimated_code = (estimate / base_scale - 1.0) / 2.0;
            let first_code = ((estimated_code + 1.0 - SCALES_TRIED as f32 / 2.0) as usize)
                .min(SCALE_CODES - SCALES_TRIED);
            let scales: [f32; SCALES_TRIED] =
                from_fn(|index| base_scale * (2 * (first_code + index) + 1) as f32);
            let mut nearest = [[0; SCALES_TRIED]; POINTS_PER_GROUP];
            let mut errors = [0.0; SCALES_TRIED];
            for (point, nearest) in nearest.iter_mut().enumerate() {
                let start = group * group_len + point * DIMS;
                *nearest = self.nearest(
                    &magnitudes[start..][..DIMS],
                    &weights[start..][..DIMS],
                    scales,
                );
                for (error, found) in errors.iter_mut().zip(*nearest) {
                    *error += f32::from_bits(found & !Self::INDEX_MASK);
                }
            }
            let best = argmin(&errors);
            fit.scale_codes[group] = (first_code + best) as u8;
            for (point, nearest) in (group * POINTS_PER_GROUP..).zip(nearest) {
                fit.grid_indices[point] = (nearest[best] & Self::INDEX_MASK) as u16;
                for (i, level) in
                    (point * DIMS..).zip(self.points[usize::from(fit.grid_indices[point])])
                {
                    let level = level * (2 * (first_code + best) + 1) as f32;
                    sum_l2 += weights[i] * level * level;
                    sum_lx += weights[i] * level * magnitudes[i];
                }
            }
        }
        // With the points chosen, least squares gives the best base scale.
        fit.base_scale = fast_max(sum_lx / sum_l2, 0.0);
        fit
    }

    /// Finds the nearest grid point at each of `scales`.
    ///
    /// Each result is the bits of the `f32` error, with the low bits replaced by the point's index.
    /// Positive floats are ordered as their bits are, so one integer minimum finds both the error
    /// and the index, and it vectorizes where a float minimum does not.
    #[inline(always)]
    fn nearest(
        &self,
        magnitudes: &[f32],
        weights: &[f32],
        scales: [f32; SCALES_TRIED],
    ) -> [u32; SCALES_TRIED] {
        // A point's error is a parabola in the scale: `scale² Σ w l² - 2 scale Σ w l x + Σ w x²`.
        let weights: [f32; DIMS] = from_fn(|dim| weights[dim]);
        let linear_factors: [f32; DIMS] = from_fn(|dim| -2.0 * weights[dim] * magnitudes[dim]);
        // This is `Σ w x²`, made slightly too large so that rounding never gives a negative error.
        let constant = (0..DIMS)
            .map(|dim| linear_factors[dim] * magnitudes[dim])
            .sum::<f32>()
            * -0.500_005;
        let mut nearest = [u32::MAX; SCALES_TRIED];
        for point in 0..POINTS as u32 {
            let mut quadratic = 0f32;
            let mut linear = 0f32;
            for dim in 0..DIMS {
                let level = self.columns[dim].levels[point as usize];
                quadratic = (weights[dim] * level).mul_add(level, quadratic);
                linear = linear_factors[dim].mul_add(level, linear);
            }
            for i in 0..SCALES_TRIED {
                let error = scales[i]
                    .mul_add(quadratic, linear)
                    .mul_add(scales[i], constant);
                nearest[i] = nearest[i].min((error.to_bits() & !Self::INDEX_MASK) | point);
            }
        }
        nearest
    }
}
