//! Scalar routines written so that the compiler turns loops over them into vector code.

use fulmen_simd::Isa;
use ndarray::ArrayView2;

const LANES: usize = 16;

/// One row of a matrix whose rows are contiguous.
#[inline(always)]
pub fn row<'a>(matrix: &'a ArrayView2<f32>, index: usize) -> &'a [f32] {
    matrix.row(index).to_slice().expect("rows are contiguous")
}

/// Whether a multiplication and an addition are one step.
#[derive(Clone, Copy)]
pub struct Math {
    is_fused: bool,
}

impl Math {
    /// Runs `work`, compiled apart for each choice. Call it under [`Isa::vectorize`].
    #[inline(always)]
    pub fn of<R>(isa: Isa, mut work: impl FnMut(Self) -> R) -> R {
        if isa.fuses() {
            work(Self { is_fused: true })
        } else {
            work(Self { is_fused: false })
        }
    }

    #[inline(always)]
    fn multiply_add(self, a: f32, b: f32, c: f32) -> f32 {
        if self.is_fused {
            a.mul_add(b, c)
        } else {
            a * b + c
        }
    }

    /// `eˣ` to about two units in the last place. It is 0 below -70, so that no subnormal slows what follows.
    #[inline(always)]
    fn exp(self, x: f32) -> f32 {
        // Adding this leaves the nearest integer in the low bits of the mantissa.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        // ln 2 in two parts; the first has few bits, so its product with that integer is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let bounded = x.clamp(-70.0, 88.0);
        let shifted = self.multiply_add(bounded, std::f32::consts::LOG2_E, ROUNDER);
        let exponent = shifted - ROUNDER;
        let rest = self.multiply_add(
            exponent,
            -LN_2_LOW,
            self.multiply_add(exponent, -LN_2_HIGH, bounded),
        );
        // Taylor's series in pairs of terms, which do not wait for each other.
        let mut series = 0.0;
        for (index, [even, odd]) in [[720.0, 5040.0], [24.0, 120.0], [2.0, 6.0], [1.0, 1.0]]
            .into_iter()
            .enumerate()
        {
            let pair = self.multiply_add(rest, f32::recip(odd), f32::recip(even));
            series = if index == 0 {
                pair
            } else {
                self.multiply_add(series, rest * rest, pair)
            };
        }
        let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
        if x < -70.0 {
            0.0
        } else {
            series * power_of_two
        }
    }

    #[inline(always)]
    pub fn sigmoid(self, x: f32) -> f32 {
        1.0 / (1.0 + self.exp(-x.clamp(-60.0, 60.0)))
    }
}

/// Folds in independent lanes, because floats may not be reordered otherwise.
#[inline(always)]
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], chunk[lane]);
        }
    }
    rest.iter()
        .copied()
        .fold(fold_lanes(lanes, &combine), &combine)
}

#[inline(always)]
fn fold_lanes(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    // Or the compiler narrows the vectors of the loop before to suit the last steps here.
    lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left_chunks, left_rest), (right_chunks, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            lanes[lane] += left[lane] * right[lane];
        }
    }
    fold_lanes(lanes, |a, b| a + b)
        + left_rest
            .iter()
            .zip(right_rest)
            .map(|(left, right)| left * right)
            .sum::<f32>()
}

#[inline(always)]
pub fn largest(scores: &[f32]) -> f32 {
    reduce(
        scores,
        f32::MIN,
        #[inline(always)]
        |a, b| if a > b { a } else { b },
    )
}

/// Replaces `scores` by `exp(scale · (scores − peak))`, and returns their sum.
#[inline(always)]
pub fn exponentiate(isa: Isa, scores: &mut [f32], peak: f32, scale: f32) -> f32 {
    Math::of(
        isa,
        #[inline(always)]
        |math| {
            for score in scores.iter_mut() {
                *score = math.exp((*score - peak) * scale);
            }
        },
    );
    reduce(
        scores,
        0.0,
        #[inline(always)]
        |a, b| a + b,
    )
}

/// Replaces `scores` by `softmax(scale · scores)`.
#[inline(always)]
pub fn softmax(isa: Isa, scores: &mut [f32], scale: f32) {
    let inverse = 1.0 / exponentiate(isa, scores, largest(scores), scale);
    for score in scores {
        *score *= inverse;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_matches_the_standard_library_and_passes_nan_on() {
        for math in [false, true].map(|is_fused| super::Math { is_fused }) {
            for step in -70_000..88_000 {
                let x = step as f32 / 1000.0;
                assert!(
                    (f64::from(math.exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7,
                    "{x}"
                );
            }
            assert_eq!(math.exp(f32::NEG_INFINITY), 0.0);
            assert!(math.exp(f32::NAN).is_nan());
        }
    }
}
