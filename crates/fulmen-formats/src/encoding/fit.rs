//! The search for the scale, and optionally the offset, at which a group of values is quantized
//! with the least weighted squared error.
//!
//! With values `x`, weights `w` and levels `l` (what the quants stand for), the error is
//! `Σ w (scale × l + offset - x)²`. Several candidates are tried at once, one in each SIMD lane.
//! Each lane sums in the same order on any CPU, so the result is reproducible.

use std::array::from_fn;

/// The number of candidates that are tried at once.
pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// The lowest importance of a column, relative to the highest in its block. It keeps a column
/// whose inputs were always zero from being ignored.
const MIN_IMPORTANCE: f32 = 1e-6;
/// 1.5 × 2²³. Adding it to a small number leaves the nearest integer in the sum's low bits.
const ROUNDING_MAGIC: f32 = 12_582_912.0;

/// The nearest integer, ties to even, modulo 256. Unlike `as`, it vectorizes.
#[inline(always)]
pub fn round_to_byte(value: f32) -> u8 {
    (value + ROUNDING_MAGIC).to_bits() as u8
}

/// The maximum, or `b` if either is NaN. Unlike `f32::max`, it is one instruction.
#[inline(always)]
pub fn fast_max(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// The minimum, or `b` if either is NaN. Unlike `f32::min`, it is one instruction.
#[inline(always)]
pub fn fast_min(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// The largest absolute value, or NaN if there is one.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(
        values
            .iter()
            .map(|value| value.abs().to_bits())
            .fold(0, u32::max),
    )
}

/// The value with the largest magnitude, with its sign.
#[inline(always)]
pub fn signed_extreme(values: &[f32]) -> f32 {
    values.iter().fold(0f32, |extreme, &value| {
        if value.abs() > extreme.abs() {
            value
        } else {
            extreme
        }
    })
}

/// The index of the least error. The first wins a tie, and a NaN never wins.
#[inline(always)]
pub fn argmin(errors: &[f32]) -> usize {
    let least = errors
        .iter()
        .fold(f32::INFINITY, |least, &error| fast_min(error, least));
    errors.iter().position(|&error| error == least).unwrap_or(0)
}

/// The weight of each value's squared error: `importance × sqrt(2 × mean(x²) + x²)`, normalized.
///
/// As in llama.cpp, large values count for more than their importance alone would say. Plain least
/// squares would shrink every row, and that error adds up over a dot product instead of cancelling.
#[inline(always)]
pub fn error_weights<const N: usize>(values: &[f32], importance: Option<&[f32]>) -> [f32; N] {
    let values = &values[..N];
    let inverse = 1.0 / fast_max(largest_magnitude(values), f32::MIN_POSITIVE);
    let mut weights: [f32; N] = from_fn(|i| (values[i] * inverse).powi(2));
    let sigma2 = 2.0 * weights.iter().sum::<f32>() / N as f32;
    for weight in &mut weights {
        *weight = (sigma2 + *weight).sqrt();
    }
    if let Some(importance) = importance {
        let inverse = 1.0 / fast_max(largest_magnitude(importance), f32::MIN_POSITIVE);
        for (weight, importance) in weights.iter_mut().zip(importance) {
            *weight *= fast_max(importance * inverse, MIN_IMPORTANCE);
        }
    }
    weights
}

/// The numbers that a quant can stand for, before scaling.
pub trait QuantLevels {
    /// The first level, which is at least as far from zero as the last unless it is zero.
    const LOWEST: f32;
    const HIGHEST: f32;
    /// The distance between neighbouring levels that the search for a scale assumes.
    const SPACING: f32 = 1.0;

    /// The level nearest to `value`. For NaN, it is an arbitrary level.
    fn nearest(value: f32) -> f32;

    /// The quant that stands for `level`, which is the number of levels below it.
    #[inline(always)]
    fn quant(level: f32) -> u8 {
        round_to_byte(level - Self::LOWEST)
    }
}

/// The integers from `LOW` to `HIGH`.
pub struct IntegerLevels<const LOW: i32, const HIGH: i32>;

impl<const LOW: i32, const HIGH: i32> QuantLevels for IntegerLevels<LOW, HIGH> {
    const LOWEST: f32 = LOW as f32;
    const HIGHEST: f32 = HIGH as f32;

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        fast_min(fast_max(value, Self::LOWEST), Self::HIGHEST).round_ties_even()
    }
}

/// The mapping from levels to values: `value ≈ scale × level + offset`.
#[derive(Clone, Copy, Default)]
pub struct ScaleOffset {
    pub scale: f32,
    pub offset: f32,
}

impl ScaleOffset {
    /// The level that represents `value` best.
    #[inline(always)]
    pub fn level<L: QuantLevels>(self, value: f32) -> f32 {
        L::nearest((value - self.offset) * (1.0 / self.scale))
    }

    /// Fills `quants` with those of `values`.
    #[inline(always)]
    pub fn fill_quants<L: QuantLevels>(self, values: &[f32], quants: &mut [u8]) {
        for (quant, &value) in quants.iter_mut().zip(values) {
            *quant = L::quant(self.level::<L>(value));
        }
    }
}

/// One candidate scale and offset in each lane.
#[derive(Clone, Copy)]
pub struct LaneCandidates {
    pub scales: Lanes,
    pub offsets: Lanes,
}

impl LaneCandidates {
    #[inline(always)]
    pub fn without_offsets(scales: Lanes) -> Self {
        Self {
            scales,
            offsets: [0.0; LANES],
        }
    }

    #[inline(always)]
    pub fn lane(&self, lane: usize) -> ScaleOffset {
        ScaleOffset {
            scale: self.scales[lane],
            offset: self.offsets[lane],
        }
    }
}

/// Values that share a scale and an offset, with the weights of their errors.
#[derive(Clone, Copy)]
pub struct WeightedValues<'a> {
    pub values: &'a [f32],
    pub weights: &'a [f32],
}

/// For each lane, the sums over a group that least squares needs.
struct LevelSums {
    /// `Σ w l`
    sum_l: Lanes,
    /// `Σ w l²`
    sum_l2: Lanes,
    /// `Σ w l x`
    sum_lx: Lanes,
}

impl<'a> WeightedValues<'a> {
    /// The group with the given `index`, when a block is split into groups of `size` values.
    #[inline(always)]
    pub fn of(values: &'a [f32], weights: &'a [f32], size: usize, index: usize) -> Self {
        Self {
            values: &values[index * size..][..size],
            weights: &weights[index * size..][..size],
        }
    }

    /// The lane whose candidate quantizes the values with the least error.
    #[inline(always)]
    pub fn best_candidate<L: QuantLevels>(self, candidates: &LaneCandidates) -> usize {
        let inverses = candidates.scales.map(f32::recip);
        let mut errors = [0.0; LANES];
        for (&value, &weight) in self.values.iter().zip(self.weights) {
            for lane in 0..LANES {
                let shifted = value - candidates.offsets[lane];
                let error =
                    L::nearest(shifted * inverses[lane]).mul_add(candidates.scales[lane], -shifted);
                errors[lane] = (weight * error).mul_add(error, errors[lane]);
            }
        }
        argmin(&errors)
    }

    #[inline(always)]
    fn level_sums<L: QuantLevels>(self, candidates: &LaneCandidates) -> LevelSums {
        let inverses = candidates.scales.map(f32::recip);
        let mut sum_l = [0.0; LANES];
        let mut sum_l2 = [0.0; LANES];
        let mut sum_lx = [0.0; LANES];
        for (&value, &weight) in self.values.iter().zip(self.weights) {
            for lane in 0..LANES {
                let level = L::nearest((value - candidates.offsets[lane]) * inverses[lane]);
                let weighted = weight * level;
                sum_l[lane] += weighted;
                sum_l2[lane] = weighted.mul_add(level, sum_l2[lane]);
                sum_lx[lane] = weighted.mul_add(value, sum_lx[lane]);
            }
        }
        LevelSums {
            sum_l,
            sum_l2,
            sum_lx,
        }
    }

    /// The best scale for a format without an offset. It may be negative, which mirrors the levels.
    #[inline(always)]
    pub fn fit_scale<L: QuantLevels>(self) -> f32 {
        // The candidates map the extreme value to points around one end of the levels. In units
        // of the spacing, the first lane's point is this far outside, and each next is a step in.
        const FIRST_OVERSHOOT: f32 = 1.2;
        const STEP: f32 = 0.24;

        let extreme = signed_extreme(self.values);
        let mut best_scales = [0.0; LANES];
        let mut best_errors = [0.0; LANES];
        // Three sweeps, whose points are shifted against each other by a fraction of a step.
        for (end_level, shift) in [(L::LOWEST, 0.0), (L::LOWEST, 0.5), (L::HIGHEST, 0.25)] {
            let target_level = |lane: usize| {
                let overshoot = FIRST_OVERSHOOT - (lane as f32 + shift) * STEP;
                end_level + end_level.signum() * L::SPACING * overshoot
            };
            let candidates =
                LaneCandidates::without_offsets(from_fn(|lane| extreme / target_level(lane)));
            let sums = self.level_sums::<L>(&candidates);
            for lane in 0..LANES {
                // The least-squares scale for the levels that the candidate chose.
                let scale = sums.sum_lx[lane] / sums.sum_l2[lane];
                // Its error, without the constant term `Σ w x²`.
                let error = -scale * sums.sum_lx[lane];
                best_scales[lane] = if error < best_errors[lane] {
                    scale
                } else {
                    best_scales[lane]
                };
                best_errors[lane] = fast_min(error, best_errors[lane]);
            }
        }
        best_scales[argmin(&best_errors)]
    }

    /// The best scale and offset, for levels that start at 0. The offset is at most `max_offset`.
    #[inline(always)]
    pub fn fit_scale_offset<L: QuantLevels>(self, max_offset: f32) -> ScaleOffset {
        // A candidate says how far the lowest and the highest value lie outside the levels, in
        // units of the scale. The 16 lanes are a 4 × 4 grid of those two overshoots.
        const FIRST_OVERSHOOT: f32 = -0.52;
        const STEP: f32 = 0.34;
        // How often rounding and least squares alternate. Neither of them raises the error.
        const ITERATIONS: usize = 2;
        // If nearly all the weight is on one level, the determinant is below this share of its
        // largest possible value, and the levels do not determine both a scale and an offset.
        const MIN_RELATIVE_DETERMINANT: f32 = 1e-4;

        let low = self
            .values
            .iter()
            .fold(max_offset, |low, &value| fast_min(value, low));
        let high = self
            .values
            .iter()
            .fold(low, |high, &value| fast_max(value, high));
        // `Σ w` and `Σ w x`
        let mut sum_w = 0f32;
        let mut sum_x = 0f32;
        for (&value, &weight) in self.values.iter().zip(self.weights) {
            sum_w += weight;
            sum_x = weight.mul_add(value, sum_x);
        }

        let mut best = LaneCandidates {
            scales: [(high - low) / L::HIGHEST; LANES],
            offsets: [low; LANES],
        };
        let mut best_errors = [f32::INFINITY; LANES];
        // Two grids, the second of which is shifted by half a step.
        for shift in [0.0, 0.5] {
            let overshoot = |index: usize| (index as f32 + shift) * STEP + FIRST_OVERSHOOT;
            let scales: Lanes = from_fn(|lane| {
                (high - low) / (L::HIGHEST + overshoot(lane / 4) + overshoot(lane % 4))
            });
            let mut candidates = LaneCandidates {
                scales,
                offsets: from_fn(|lane| low + overshoot(lane / 4) * scales[lane]),
            };
            for _ in 0..ITERATIONS {
                let sums = self.level_sums::<L>(&candidates);
                #[expect(clippy::needless_range_loop, reason = "`lane` indexes many arrays")]
                for lane in 0..LANES {
                    let sum_l = sums.sum_l[lane];
                    let sum_l2 = sums.sum_l2[lane];
                    let sum_lx = sums.sum_lx[lane];
                    // Solve the normal equations of weighted least squares.
                    let determinant = sum_w * sum_l2 - sum_l * sum_l;
                    let offset =
                        fast_min((sum_l2 * sum_x - sum_l * sum_lx) / determinant, max_offset);
                    let scale = (sum_lx - offset * sum_l) / sum_l2;
                    // The error, without the constant term `Σ w x²`.
                    let error = offset * (offset * sum_w - 2.0 * sum_x) - scale * scale * sum_l2;
                    candidates.scales[lane] = scale;
                    candidates.offsets[lane] = offset;

                    // `&` and unconditional assignments avoid branches, so the loop vectorizes.
                    let is_determined = determinant > MIN_RELATIVE_DETERMINANT * sum_w * sum_l2;
                    let is_better = is_determined & (scale > 0.0) & (error < best_errors[lane]);
                    best.scales[lane] = if is_better { scale } else { best.scales[lane] };
                    best.offsets[lane] = if is_better {
                        offset
                    } else {
                        best.offsets[lane]
                    };
                    best_errors[lane] = if is_better { error } else { best_errors[lane] };
                }
            }
        }
        best.lane(self.best_candidate::<L>(&best))
    }
}
