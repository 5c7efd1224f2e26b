//! The search for the scale, and offset, at which a group of values rounds with the least weighted error.
//!
//! Candidates are tried side by side, one in each SIMD lane. Each lane sums in the same order on any CPU.

use std::array::from_fn;

pub const LANES: usize = 16;
pub type Lanes = [f32; LANES];

/// A column that the data never excites still gets this share of the weight of its block's busiest one.
const LEAST_IMPORTANCE: f32 = 1e-6;
/// Adding this leaves a small number's nearest integer in the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;

/// The nearest integer, ties to even, modulo 256. Unlike `as`, it vectorizes.
#[inline(always)]
pub fn low_byte(value: f32) -> u8 {
    (value + ROUNDER).to_bits() as u8
}

/// The larger, or `b` if `a` is NaN. Unlike `f32::max`, it is one instruction.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
pub fn smaller(a: f32, b: f32) -> f32 {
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

/// The lane with the least error; the first wins a tie, and NaN never does.
#[inline(always)]
pub fn best_lane(errors: &[f32]) -> usize {
    let least = errors
        .iter()
        .fold(f32::INFINITY, |least, &error| smaller(error, least));
    errors.iter().position(|&error| error == least).unwrap_or(0)
}

/// What the squared error of each value of a block costs.
///
/// As in llama.cpp, large values count for more than their importance alone would say. Plain least squares
/// would shrink every row, and that error adds up over a dot product instead of cancelling.
#[inline(always)]
pub fn weights<const N: usize>(values: &[f32], importance: Option<&[f32]>) -> [f32; N] {
    let values = &values[..N];
    let inverse = 1.0 / larger(largest_magnitude(values), f32::MIN_POSITIVE);
    let mut weights: [f32; N] = from_fn(|at| (values[at] * inverse).powi(2));
    let floor = 2.0 * weights.iter().sum::<f32>() / N as f32;
    weights
        .iter_mut()
        .for_each(|weight| *weight = (floor + *weight).sqrt());
    if let Some(importance) = importance {
        let inverse = 1.0 / larger(largest_magnitude(importance), f32::MIN_POSITIVE);
        for (weight, importance) in weights.iter_mut().zip(importance) {
            *weight *= larger(importance * inverse, LEAST_IMPORTANCE);
        }
    }
    weights
}

/// The numbers that a code can stand for, before scaling.
pub trait Levels {
    /// The first level, which is at least as far from zero as the last unless it is zero.
    const LOWEST: f32;
    const HIGHEST: f32;

    /// NaN gives some level.
    fn nearest(value: f32) -> f32;
}

/// The integers from `LOW` to `HIGH`.
pub struct Integers<const LOW: i32, const HIGH: i32>;

impl<const LOW: i32, const HIGH: i32> Levels for Integers<LOW, HIGH> {
    const LOWEST: f32 = LOW as f32;
    const HIGHEST: f32 = HIGH as f32;

    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        smaller(larger(value, Self::LOWEST), Self::HIGHEST).round_ties_even()
    }
}

/// `value ≈ scale × level + offset`
#[derive(Clone, Copy, Default)]
pub struct Line {
    pub scale: f32,
    pub offset: f32,
}

impl Line {
    #[inline(always)]
    pub fn level<L: Levels>(self, value: f32) -> f32 {
        L::nearest((value - self.offset) * (1.0 / self.scale))
    }

    /// Each value's level, counted from the lowest.
    #[inline(always)]
    pub fn codes<L: Levels, const N: usize>(self, values: &[f32]) -> [u8; N] {
        let mut codes = [0; N];
        for (code, &value) in codes.iter_mut().zip(&values[..N]) {
            *code = low_byte(self.level::<L>(value) - L::LOWEST);
        }
        codes
    }
}

/// A candidate line in each lane.
#[derive(Clone, Copy)]
pub struct Lines {
    pub scales: Lanes,
    pub offsets: Lanes,
}

impl Lines {
    #[inline(always)]
    pub fn through_zero(scales: Lanes) -> Self {
        Self {
            scales,
            offsets: [0.0; LANES],
        }
    }

    #[inline(always)]
    pub fn lane(&self, lane: usize) -> Line {
        Line {
            scale: self.scales[lane],
            offset: self.offsets[lane],
        }
    }
}

/// Values that share a line.
#[derive(Clone, Copy)]
pub struct Group<'a> {
    pub values: &'a [f32],
    pub weights: &'a [f32],
}

/// Weighted sums of each lane's levels, their squares, and their products with the values.
struct Moments {
    levels: Lanes,
    squares: Lanes,
    products: Lanes,
}

impl<'a> Group<'a> {
    /// Group number `index` of a block's groups of `size`.
    #[inline(always)]
    pub fn of(values: &'a [f32], weights: &'a [f32], size: usize, index: usize) -> Self {
        Self {
            values: &values[index * size..][..size],
            weights: &weights[index * size..][..size],
        }
    }

    /// The lane whose line rounds the values with the least error.
    #[inline(always)]
    pub fn choose<L: Levels>(self, lines: &Lines) -> usize {
        let inverses = lines.scales.map(f32::recip);
        let mut errors = [0.0; LANES];
        for (&value, &weight) in self.values.iter().zip(self.weights) {
            for lane in 0..LANES {
                let shifted = value - lines.offsets[lane];
                let error =
                    L::nearest(shifted * inverses[lane]).mul_add(lines.scales[lane], -shifted);
                errors[lane] = (weight * error).mul_add(error, errors[lane]);
            }
        }
        best_lane(&errors)
    }

    #[inline(always)]
    fn moments<L: Levels>(self, lines: &Lines) -> Moments {
        let inverses = lines.scales.map(f32::recip);
        let (mut levels, mut squares, mut products) = ([0.0; LANES], [0.0; LANES], [0.0; LANES]);
        for (&value, &weight) in self.values.iter().zip(self.weights) {
            for lane in 0..LANES {
                let level = L::nearest((value - lines.offsets[lane]) * inverses[lane]);
                let weighted = weight * level;
                levels[lane] += weighted;
                squares[lane] = weighted.mul_add(level, squares[lane]);
                products[lane] = weighted.mul_add(value, products[lane]);
            }
        }
        Moments {
            levels,
            squares,
            products,
        }
    }

    /// The best scale for a line through zero. It may be negative, which mirrors the levels.
    #[inline(always)]
    pub fn fit_scale<L: Levels>(self, spacing: f32) -> f32 {
        let extreme =
            self.values.iter().fold(
                0f32,
                |far, &value| if value.abs() > far.abs() { value } else { far },
            );
        let (mut scales, mut errors) = ([0.0; LANES], [0.0; LANES]);
        // The extreme value lands near one end of the levels, a little inside or outside.
        for (end, shift) in [(L::LOWEST, 0.0), (L::LOWEST, 0.5), (L::HIGHEST, 0.25)] {
            let reach =
                |lane: usize| end + end.signum() * spacing * (1.2 - (lane as f32 + shift) * 0.24);
            let Moments {
                squares, products, ..
            } = self.moments::<L>(&Lines::through_zero(from_fn(|lane| extreme / reach(lane))));
            for lane in 0..LANES {
                let scale = products[lane] / squares[lane];
                // The error, less a constant.
                let error = -scale * products[lane];
                scales[lane] = if error < errors[lane] {
                    scale
                } else {
                    scales[lane]
                };
                errors[lane] = smaller(error, errors[lane]);
            }
        }
        scales[best_lane(&errors)]
    }

    /// The best line with an offset of at most `highest_offset`, for levels that start at zero.
    #[inline(always)]
    pub fn fit_line<L: Levels>(self, highest_offset: f32) -> Line {
        let low = self
            .values
            .iter()
            .fold(highest_offset, |low, &value| smaller(value, low));
        let high = self
            .values
            .iter()
            .fold(low, |high, &value| larger(value, high));
        let (total, sum) = (self.values.iter().zip(self.weights))
            .fold((0.0, 0.0), |(total, sum), (value, weight)| {
                (total + weight, weight.mul_add(*value, sum))
            });
        let mut best = Lines {
            scales: [(high - low) / L::HIGHEST; LANES],
            offsets: [low; LANES],
        };
        let mut errors = [f32::INFINITY; LANES];
        // How many steps the lowest and highest values lie outside the levels: two interleaved grids.
        for shift in [0.0, 0.5] {
            let outside = |index: usize| (index as f32 + shift) * 0.34 - 0.52;
            let scales =
                from_fn(|lane| (high - low) / (L::HIGHEST + outside(lane / 4) + outside(lane % 4)));
            let mut lines = Lines {
                scales,
                offsets: from_fn(|lane| low + outside(lane / 4) * scales[lane]),
            };
            // Rounding and least squares take turns; neither raises the error.
            for _ in 0..2 {
                let Moments {
                    levels,
                    squares,
                    products,
                } = self.moments::<L>(&lines);
                for lane in 0..LANES {
                    let (levels, squares, products) = (levels[lane], squares[lane], products[lane]);
                    let spread = total * squares - levels * levels;
                    let offset =
                        smaller((squares * sum - levels * products) / spread, highest_offset);
                    let scale = (products - offset * levels) / squares;
                    // The error, less a constant.
                    let error = offset * (offset * total - 2.0 * sum) - scale * scale * squares;
                    // Levels that are nearly all one, by weight, do not fix a line.
                    let is_better =
                        (spread > 1e-4 * total * squares) & (scale > 0.0) & (error < errors[lane]);
                    (lines.scales[lane], lines.offsets[lane]) = (scale, offset);
                    best.scales[lane] = if is_better { scale } else { best.scales[lane] };
                    best.offsets[lane] = if is_better {
                        offset
                    } else {
                        best.offsets[lane]
                    };
                    errors[lane] = if is_better { error } else { errors[lane] };
                }
            }
        }
        best.lane(self.choose::<L>(&best))
    }
}
