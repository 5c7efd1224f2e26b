//! Scalar routines, written so that the compiler turns loops over them into SIMD code.

use std::f32::consts::LOG2_E;

use fulmen_simd::Isa;
use ndarray::ArrayView2;

/// The number of independent accumulators in a reduction.
const LANES: usize = 16;

/// One row of a matrix whose rows are contiguous.
#[inline(always)]
pub fn row<'a>(matrix: &'a ArrayView2<f32>, index: usize) -> &'a [f32] {
    matrix.row(index).to_slice().expect("rows are contiguous")
}

/// `exp` and `sigmoid` without library calls, which would keep a loop from being vectorized.
#[derive(Clone, Copy)]
pub struct FastMath {
    /// Whether the instruction set has a fused multiply-add.
    has_fma: bool,
}

impl FastMath {
    /// Runs `work` with the routines for `isa`. Call it under [`Isa::vectorize`].
    ///
    /// Each branch passes a constant, so `work` is compiled twice, and its loops never test
    /// `has_fma`.
    #[inline(always)]
    pub fn dispatch<R>(isa: Isa, mut work: impl FnMut(Self) -> R) -> R {
        if isa.has_fma() {
            work(Self { has_fma: true })
        } else {
            work(Self { has_fma: false })
        }
    }

    /// `a · b + c`
    #[inline(always)]
    fn multiply_add(self, a: f32, b: f32, c: f32) -> f32 {
        if self.has_fma {
            a.mul_add(b, c)
        } else {
            a * b + c
        }
    }

    /// `eˣ`, to about two units in the last place.
    ///
    /// It writes `x` as `n · ln 2 + r` with an integer `n` and a small `r`, and returns `2ⁿ · eʳ`.
    #[inline(always)]
    pub fn exp(self, x: f32) -> f32 {
        // Below this the result is 0, so that no subnormal number slows the arithmetic after it.
        const MIN_X: f32 = -70.0;
        // Above this the result would overflow.
        const MAX_X: f32 = 88.0;
        const MANTISSA_BITS: u32 = 23;
        const EXPONENT_BIAS: u32 = 127;
        // Adding this to a number leaves the nearest integer in the low bits of the mantissa.
        const ROUNDING_OFFSET: f32 = 1.5 * (1 << MANTISSA_BITS) as f32;
        // ln 2 in two parts. The first has few bits, so its product with `n` is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

        let clamped = x.clamp(MIN_X, MAX_X);
        let n_with_offset = self.multiply_add(clamped, LOG2_E, ROUNDING_OFFSET);
        let n = n_with_offset - ROUNDING_OFFSET;
        let r = self.multiply_add(n, -LN_2_HIGH, clamped);
        let r = self.multiply_add(n, -LN_2_LOW, r);

        // The Taylor series of `eʳ`, up to `r⁷ / 7!`. Its terms are taken in pairs, which do not
        // wait for each other, and the pairs are combined by Horner's rule in `r²`.
        let terms_6_7 = self.multiply_add(r, 1.0 / 5040.0, 1.0 / 720.0);
        let terms_4_5 = self.multiply_add(r, 1.0 / 120.0, 1.0 / 24.0);
        let terms_2_3 = self.multiply_add(r, 1.0 / 6.0, 1.0 / 2.0);
        let terms_0_1 = self.multiply_add(r, 1.0, 1.0);
        let r_squared = r * r;
        let series = self.multiply_add(terms_6_7, r_squared, terms_4_5);
        let series = self.multiply_add(series, r_squared, terms_2_3);
        let series = self.multiply_add(series, r_squared, terms_0_1);

        let biased_exponent = n_with_offset.to_bits().wrapping_add(EXPONENT_BIAS);
        let power_of_two = f32::from_bits(biased_exponent << MANTISSA_BITS);
        if x < MIN_X {
            0.0
        } else {
            series * power_of_two
        }
    }

    /// `1 / (1 + e⁻ˣ)`
    #[inline(always)]
    pub fn sigmoid(self, x: f32) -> f32 {
        // The function is flat beyond this, and the result stays clear of subnormal numbers.
        const LIMIT: f32 = 60.0;

        1.0 / (1.0 + self.exp(-x.clamp(-LIMIT, LIMIT)))
    }
}

/// Folds `values` into [`LANES`] independent accumulators, and then combines those. The compiler
/// may not reorder float operations by itself, so it would not vectorize an ordinary fold.
#[inline(always)]
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, remainder) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        for lane in 0..LANES {
            lanes[lane] = combine(lanes[lane], chunk[lane]);
        }
    }
    let of_chunks = combine_lanes(lanes, &combine);
    remainder.iter().copied().fold(of_chunks, &combine)
}

/// Combines the accumulators pairwise, halving their number at each step.
#[inline(always)]
fn combine_lanes(mut lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    // Without this barrier, the compiler narrows the vectors of the caller's loop to suit the last
    // steps here.
    lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = combine(lanes[lane], lanes[lane + width]);
        }
    }
    lanes[0]
}

/// The dot product of two slices of the same length.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left_chunks, left_remainder) = left.as_chunks::<LANES>();
    let (right_chunks, right_remainder) = right.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            lanes[lane] += left[lane] * right[lane];
        }
    }
    let of_chunks = combine_lanes(lanes, |a, b| a + b);
    let of_remainder: f32 = left_remainder
        .iter()
        .zip(right_remainder)
        .map(|(left, right)| left * right)
        .sum();
    of_chunks + of_remainder
}

/// The largest of `values`, or `f32::MIN` if there are none.
#[inline(always)]
fn max_value(values: &[f32]) -> f32 {
    reduce(
        values,
        f32::MIN,
        #[inline(always)]
        |a, b| if a > b { a } else { b },
    )
}

/// Replaces `scores` by `exp(scale · (scores - max))`, and returns the sum of the results.
#[inline(always)]
fn exp_and_sum(isa: Isa, scores: &mut [f32], max: f32, scale: f32) -> f32 {
    FastMath::dispatch(
        isa,
        #[inline(always)]
        |math| {
            for score in scores.iter_mut() {
                *score = math.exp((*score - max) * scale);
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
    let max = max_value(scores);
    let inverse_sum = 1.0 / exp_and_sum(isa, scores, max, scale);
    for score in scores {
        *score *= inverse_sum;
    }
}

#[cfg(test)]
mod tests {
    use super::FastMath;

    const WITH_AND_WITHOUT_FMA: [FastMath; 2] =
        [FastMath { has_fma: false }, FastMath { has_fma: true }];

    #[test]
    fn exp_matches_the_standard_library() {
        for math in WITH_AND_WITHOUT_FMA {
            // The whole range that `exp` does not clamp, -70 to 88, in steps of 0.001.
            for step in -70_000..88_000 {
                let x = step as f32 / 1000.0;
                let ratio = f64::from(math.exp(x)) / f64::from(x).exp();
                assert!((ratio - 1.0).abs() < 3e-7, "{x}");
            }
        }
    }

    #[test]
    fn exp_of_negative_infinity_is_zero() {
        for math in WITH_AND_WITHOUT_FMA {
            assert_eq!(math.exp(f32::NEG_INFINITY), 0.0);
        }
    }

    #[test]
    fn exp_of_nan_is_nan() {
        for math in WITH_AND_WITHOUT_FMA {
            assert!(math.exp(f32::NAN).is_nan());
        }
    }
}
