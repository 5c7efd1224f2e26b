//! FP8 E4M3, PyTorch's `float8_e4m3fn`: a sign, four exponent bits, three mantissa bits, and no infinities.

use bytemuck::{Pod, Zeroable};

use super::Block;
use super::fit::low_byte;

pub const LARGEST: f32 = 448.0;
const NAN: u32 = 0x7F;
/// The subnormal codes count in this unit, up to 8.
const SMALLEST: f32 = 1.0 / 512.0;
/// How many more mantissa bits an `f32` has.
const SHIFT: u32 = 20;
/// The difference of the two exponent biases, in codes.
const REBIAS: u32 = (127 - 7) << 3;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct E4M3(u8);

impl Block for E4M3 {
    const VALUES: usize = 1;

    /// Rounds to the nearest, ties to even, and saturates.
    #[inline(always)]
    fn encode(values: &[f32], _: Option<&[f32]>) -> Self {
        let magnitude = values[0].abs().min(LARGEST);
        let code = if values[0].is_nan() {
            NAN
        } else if magnitude < 8.0 * SMALLEST {
            low_byte(magnitude / SMALLEST).into()
        } else {
            let bits = magnitude.to_bits();
            let just_under_half = (1 << (SHIFT - 1)) - 1;
            ((bits + just_under_half + (bits >> SHIFT & 1)) >> SHIFT) - REBIAS
        };
        Self((values[0].to_bits() >> 31 << 7 | code) as u8)
    }

    #[inline(always)]
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]) {
        let blocks = &blocks[start..][..values.len()];
        for (value, &Self(byte)) in values.iter_mut().zip(blocks) {
            let code = u32::from(byte) & 0x7F;
            let magnitude = if code < 8 {
                code as f32 * SMALLEST
            } else if code == NAN {
                f32::NAN
            } else {
                f32::from_bits((code + REBIAS) << SHIFT)
            };
            *value = f32::from_bits(u32::from(byte) >> 7 << 31 | magnitude.to_bits());
        }
    }
}
