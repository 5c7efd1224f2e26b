//! IQ4_XS: a super-block of 256 values on IQ4_NL's levels, with a 6-bit scale for each 32.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::{PackedNibbles, UnalignedF16};
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::IntegerLevels;
use super::iq4_nl::NonLinearLevels;
use super::super_block::{FittedScales, SUB_BLOCKS};

/// ggml's `block_iq4_xs`: `value = d × (scale - 32) × LEVELS[quant]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq4Xs {
    d: UnalignedF16,
    /// The high two bits of the scales, four to a byte.
    scales_h: [u8; 2],
    /// Their low four bits, two to a byte.
    scales_l: [u8; 4],
    qs: [PackedNibbles; SUB_BLOCKS],
}

const _: () = assert!(size_of::<Iq4Xs>() == 136);

impl QuantizedBlock for Iq4Xs {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        type SixBits = IntegerLevels<-32, 31>;
        let FittedScales { d, scales, quants } =
            FittedScales::<SUB_BLOCKS>::new::<NonLinearLevels, SixBits>(values, importance);
        let scales = scales.map(|scale| (scale + 32) as u8);
        Self {
            d,
            scales_h: from_fn(|i| {
                (0..4).fold(0, |bits, j| bits | ((scales[4 * i + j] >> 4) << (2 * j)))
            }),
            scales_l: from_fn(|i| (scales[2 * i] & 0x0F) | (scales[2 * i + 1] << 4)),
            qs: quants.each_ref().map(PackedNibbles::new),
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let low_bits = (self.scales_l[sub_block / 2] >> (sub_block % 2 * 4)) & 0x0F;
        let high_bits = (self.scales_h[sub_block / 4] >> (sub_block % 4 * 2)) & 3;
        let scale = self.d.get() * (i32::from(low_bits | (high_bits << 4)) - 32) as f32;
        self.qs[sub_block].dequantize(values, |quant| scale * NonLinearLevels::level(quant));
    }
}
