//! Q4_0 and Q4_1: 32 values of four bits.

use bytemuck::{Pod, Zeroable};

use super::bits::{PackedNibbles, UnalignedF16};
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::IntegerLevels;
use super::small_block::{FittedScale, FittedScaleAndOffset};

/// ggml's `block_q4_0`: `value = d × (quant - 8)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4_0 {
    d: UnalignedF16,
    qs: PackedNibbles,
}

const _: () = assert!(size_of::<Q4_0>() == 18);

impl QuantizedBlock for Q4_0 {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fitted = FittedScale::new::<IntegerLevels<-8, 7>>(values, importance);
        Self {
            d: fitted.d,
            qs: PackedNibbles::new(&fitted.quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        self.qs
            .dequantize(values, |quant| scale * (quant - 8) as f32);
    }
}

/// ggml's `block_q4_1`: `value = d × quant + m`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4_1 {
    d: UnalignedF16,
    m: UnalignedF16,
    qs: PackedNibbles,
}

const _: () = assert!(size_of::<Q4_1>() == 20);

impl QuantizedBlock for Q4_1 {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fitted = FittedScaleAndOffset::new::<IntegerLevels<0, 15>>(values, importance);
        Self {
            d: fitted.d,
            m: fitted.m,
            qs: PackedNibbles::new(&fitted.quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        let offset = self.m.get();
        self.qs
            .dequantize(values, |quant| scale * quant as f32 + offset);
    }
}
