//! Q5_0 and Q5_1: 32 values of five bits. They replace the K-quants in a matrix whose row length
//! is not a multiple of 256.

use bytemuck::{Pod, Zeroable};

use super::bits::{PackedNibbles, UnalignedF16};
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::IntegerLevels;
use super::small_block::{FittedScale, FittedScaleAndOffset};
use super::stochastic::ScalarBlock;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FiveBitQuants {
    /// Bit `i` of this little-endian word is the fifth bit of quant `i`.
    qh: [u8; 4],
    /// The low four bits.
    qs: PackedNibbles,
}

impl FiveBitQuants {
    #[inline(always)]
    fn new(quants: [u8; SUB_BLOCK_LEN]) -> Self {
        let qh = (0..SUB_BLOCK_LEN).fold(0, |bits, i| bits | (u32::from(quants[i] >> 4) << i));
        Self {
            qh: qh.to_le_bytes(),
            qs: PackedNibbles::new(&quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, values: &mut [f32; SUB_BLOCK_LEN], value_of: impl Fn(i32) -> f32) {
        let high_bits = u32::from_le_bytes(self.qh);
        let low_bits = self.qs.get();
        for (i, value) in values.iter_mut().enumerate() {
            let fifth_bit = (high_bits >> i) & 1;
            *value = value_of(i32::from(low_bits[i]) | (fifth_bit << 4) as i32);
        }
    }
}

/// ggml's `block_q5_0`: `value = d × (quant - 16)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_0 {
    d: UnalignedF16,
    quants: FiveBitQuants,
}

const _: () = assert!(size_of::<Q5_0>() == 22);

impl QuantizedBlock for Q5_0 {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fitted = FittedScale::new::<IntegerLevels<-16, 15>>(values, importance);
        Self {
            d: fitted.d,
            quants: FiveBitQuants::new(fitted.quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        self.quants
            .dequantize(values, |quant| scale * (quant - 16) as f32);
    }
}

/// ggml's `block_q5_1`: `value = d × quant + m`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_1 {
    d: UnalignedF16,
    m: UnalignedF16,
    quants: FiveBitQuants,
}

const _: () = assert!(size_of::<Q5_1>() == 24);

impl QuantizedBlock for Q5_1 {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fitted = FittedScaleAndOffset::new::<IntegerLevels<0, 31>>(values, importance);
        Self {
            d: fitted.d,
            m: fitted.m,
            quants: FiveBitQuants::new(fitted.quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        let offset = self.m.get();
        self.quants
            .dequantize(values, |quant| scale * quant as f32 + offset);
    }
}

impl ScalarBlock for Q5_0 {
    const HIGHEST_QUANT: u8 = 31;

    fn with_quants(self, quants: &[u8]) -> Self {
        let quants = FiveBitQuants::new(std::array::from_fn(|i| quants[i]));
        Self { quants, ..self }
    }
}

impl ScalarBlock for Q5_1 {
    const HIGHEST_QUANT: u8 = 31;

    fn with_quants(self, quants: &[u8]) -> Self {
        let quants = FiveBitQuants::new(std::array::from_fn(|i| quants[i]));
        Self { quants, ..self }
    }
}
