//! Quantizes a vector to 16-bit integers, which a CPU multiplies in half the time of floats.
//!
//! The vector is scaled to a Euclidean norm just below 2¹⁵. No element can then be larger than that
//! norm, and by the Cauchy-Schwarz inequality no dot product of two such vectors can overflow an
//! `i32`. So a whole vector needs only one scale, and the GEMM's inner loop needs none. The error
//! is about 2e-4 of a typical value, where blocks of 8-bit integers have 5e-3.

use crate::operands::Int16Pair;

/// The most values that may share one scale. Longer vectors would lose precision.
pub const MAX_INT16_DEPTH: usize = 640;
/// The norm of a quantized vector. It is enough below 2¹⁵ to leave room for the rounding errors.
const QUANTIZED_NORM: f32 = 32_700.0;
/// Smaller norms are raised to this value, because the squares of such small values lose their
/// precision.
const MIN_NORM: f32 = 1e-15;
/// The sum of squares is split into this many independent sums, so that it is vectorized.
const PARTIAL_SUMS: usize = 32;

/// Quantizes an even number of `values` into `pairs`, and returns the scale that restores them. The
/// scale is not finite if any value is not.
///
/// Each value of the first half is paired with the matching value of the second half, which needs
/// no shuffle instructions.
#[inline(always)]
pub fn quantize_i16(values: &[f32], pairs: &mut [Int16Pair]) -> f32 {
    // Adding this to a float leaves the nearest integer in the low bits of the mantissa.
    const ROUNDING_BIAS: f32 = 1.5 * (1 << 23) as f32;

    let (chunks, rest) = values.as_chunks::<PARTIAL_SUMS>();
    let mut squares = [0.0; PARTIAL_SUMS];
    for chunk in chunks {
        for lane in 0..PARTIAL_SUMS {
            squares[lane] += chunk[lane] * chunk[lane];
        }
    }
    // Without this barrier, the compiler narrows the vectors of the loop above to suit the last
    // steps of the reduction below.
    squares = std::hint::black_box(squares);
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            squares[lane] += squares[lane + width];
        }
    }
    let norm = rest
        .iter()
        .fold(squares[0], |sum, value| sum + value * value)
        .sqrt();
    // Unlike `f32::max`, this comparison keeps a NaN.
    let scale = if norm < MIN_NORM { MIN_NORM } else { norm } / QUANTIZED_NORM;

    let inverse_scale = scale.recip();
    let (first_half, second_half) = values.split_at(values.len() / 2);
    for ((pair, first), second) in pairs.iter_mut().zip(first_half).zip(second_half) {
        let low = (first * inverse_scale + ROUNDING_BIAS).to_bits();
        let high = (second * inverse_scale + ROUNDING_BIAS).to_bits();
        // SAFETY: both types are four bytes, in which every bit pattern is valid.
        *pair = unsafe { std::mem::transmute::<u32, Int16Pair>(low & 0xFFFF | high << 16) };
    }
    scale
}
