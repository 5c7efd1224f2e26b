//! FP8 E4M3, PyTorch's `float8_e4m3fn`: a sign, four exponent bits and three mantissa bits. It has
//! no infinities.

use bytemuck::{Pod, Zeroable};

use super::block::Block;
use super::fit::round_to_byte;

pub const LARGEST: f32 = 448.0;
const NAN_CODE: u32 = 0x7F;
/// The codes below 8 are subnormal: code `c` stands for `c` times this.
const SUBNORMAL_STEP: f32 = 1.0 / 512.0;
/// How many more mantissa bits an `f32` has.
const MANTISSA_SHIFT: u32 = 20;
/// The exponent bias of `f32` minus that of E4M3, shifted to the exponent's place in a code.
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
            NAN_CODE
        } else if magnitude < 8.0 * SUBNORMAL_STEP {
            round_to_byte(magnitude / SUBNORMAL_STEP).into()
        } else {
            let bits = magnitude.to_bits();
            // Adding just under half of the last kept bit, and 1 more if that bit is odd, makes the
            // truncation round to the nearest, ties to even.
            let just_under_half = (1 << (MANTISSA_SHIFT - 1)) - 1;
            let is_odd = (bits >> MANTISSA_SHIFT) & 1;
            ((bits + just_under_half + is_odd) >> MANTISSA_SHIFT) - REBIAS
        };
        let sign = values[0].to_bits() >> 31;
        Self(((sign << 7) | code) as u8)
    }

    #[inline(always)]
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]) {
        let blocks = &blocks[start..][..values.len()];
        for (value, &Self(byte)) in values.iter_mut().zip(blocks) {
            let code = u32::from(byte) & 0x7F;
            let magnitude = if code < 8 {
                code as f32 * SUBNORMAL_STEP
            } else if code == NAN_CODE {
                f32::NAN
            } else {
                f32::from_bits((code + REBIAS) << MANTISSA_SHIFT)
            };
            let sign = u32::from(byte) >> 7;
            *value = f32::from_bits((sign << 31) | magnitude.to_bits());
        }
    }
}
