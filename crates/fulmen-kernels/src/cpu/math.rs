//! Scalar routines written so that the compiler turns loops over them into vector code.

use ndarray::ArrayView2;

const LANES: usize = 16;

/// One row of a matrix whose rows are contiguous.
#[inline(always)]
pub fn row<'a>(matrix: &'a ArrayView2<f32>, index: usize) -> &'a [f32] {
    matrix.row(index).to_slice().expect("rows are contiguous")
}

/// `eˣ` to about two units in the last place. It is 0 below -70, so that no subnormal slows what follows.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // ln 2 in two parts; the first has few bits, so its product with that integer is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let bounded = x.clamp(-70.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let exponent = shifted - ROUNDER;
    let remainder = bounded - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let mut series = 1.0 / 5040.0;
    for coefficient in TAYLOR {
        series = series * remainder + coefficient;
    }
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -70.0 { 0.0 } else { series * power_of_two }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x.clamp(-60.0, 60.0)))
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
    lanes.iter().chain(rest).copied().fold(start, combine)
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
    lanes.iter().sum::<f32>()
        + left_rest.iter().zip(right_rest).map(|(left, right)| left * right).sum::<f32>()
}

/// Replaces `scores` by `softmax(scale · scores)`.
#[inline(always)]
pub fn softmax(scores: &mut [f32], scale: f32) {
    let largest = reduce(scores, f32::MIN, |a, b| if a > b { a } else { b });
    for score in scores.iter_mut() {
        *score = exp((*score - largest) * scale);
    }
    let inverse = 1.0 / reduce(scores, 0.0, |a, b| a + b);
    for score in scores {
        *score *= inverse;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_matches_the_standard_library_and_passes_nan_on() {
        for step in -70_000..88_000 {
            let x = step as f32 / 1000.0;
            assert!((f64::from(super::exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(super::exp(f32::NEG_INFINITY), 0.0);
        assert!(super::exp(f32::NAN).is_nan());
    }
}
