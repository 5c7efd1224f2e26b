//! Rounding a run of values to 16 bits, whose products take half as long as floats'.
//!
//! The run is scaled to a length of just under 2¹⁵. No value can then be larger, and by Cauchy and Schwarz no
//! sum of products of two runs can overflow, whatever they hold. So a whole run needs one scale, and a tile's
//! loop needs none. The error is about 2e-4 of a typical value, where 8-bit blocks have 5e-3.

use crate::Pair;

/// Longer runs would lose precision.
pub const MAX_ROUNDED_DEPTH: usize = 640;
/// It leaves room for what rounding adds.
const LENGTH: f32 = 32_700.0;
/// The squares of smaller values lose their digits.
const SHORTEST: f32 = 1e-15;

/// Rounds an even number of values, and returns the scale that restores them. It is not finite if they are not.
/// Each value of the first half is paired with one of the second, which takes no shuffles.
#[inline(always)]
pub fn round(values: &[f32], pairs: &mut [Pair]) -> f32 {
    // Adding this leaves the nearest integer in the low bits of the mantissa.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

    let ((chunks, rest), mut lanes) = (values.as_chunks::<32>(), [0.0; 32]);
    for chunk in chunks {
        for lane in 0..32 {
            lanes[lane] += chunk[lane] * chunk[lane];
        }
    }
    // Or the compiler narrows the vectors above to suit the last steps below.
    lanes = std::hint::black_box(lanes);
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    let length = rest
        .iter()
        .fold(lanes[0], |sum, value| sum + value * value)
        .sqrt();
    let scale = if length < SHORTEST { SHORTEST } else { length } / LENGTH;
    let inverse = scale.recip();
    let (firsts, seconds) = values.split_at(values.len() / 2);
    for ((pair, first), second) in pairs.iter_mut().zip(firsts).zip(seconds) {
        let [low, high] = [first, second].map(|value| (value * inverse + ROUNDER).to_bits());
        // SAFETY: both are four bytes, of which any are valid.
        *pair = unsafe { std::mem::transmute::<u32, Pair>(low & 0xFFFF | high << 16) };
    }
    scale
}
