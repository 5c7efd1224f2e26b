//! The K-quants Q4_K, Q5_K and Q6_K. A super-block of 256 values is split into groups, and each
//! group's scale is stored as a small integer times the super-block's `f16` scale.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::UnalignedF16;
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::{IntegerLevels, QuantLevels, ScaleOffset};
use super::stochastic::ScalarBlock;
use super::super_block::{
    FittedScales, FittedScalesAndMins, SHORT_GROUP_LEN, SHORT_GROUPS, SUB_BLOCKS, UnpackedQuants,
};

/// The scales and mins of the sub-blocks of Q4_K and Q5_K, where
/// `value = d × scale × quant - dmin × min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ScalesAndMins {
    d: UnalignedF16,
    dmin: UnalignedF16,
    /// Eight scales and eight mins of 6 bits each.
    ///
    /// Bytes 0 to 3 hold the scales of sub-blocks 0 to 3 in their low 6 bits, and bytes 4 to 7 the
    /// mins. Bytes 8 to 11 hold the low 4 bits of the scales and mins of sub-blocks 4 to 7, whose
    /// high 2 bits are at the top of bytes 0 to 3 and 4 to 7.
    scales: [u8; 12],
}

impl ScalesAndMins {
    /// Finds the scales and mins for a super-block, and the quants that go with them.
    #[inline(always)]
    fn fit<L: QuantLevels>(values: &[f32], importance: Option<&[f32]>) -> (Self, UnpackedQuants) {
        type SixBits = IntegerLevels<0, 63>;
        let fitted = FittedScalesAndMins::<SUB_BLOCKS>::new::<L, SixBits>(values, importance);
        let mut packed = Self {
            d: fitted.d,
            dmin: fitted.dmin,
            scales: [0; 12],
        };
        for sub_block in 0..SUB_BLOCKS {
            packed.set(sub_block, fitted.scales[sub_block], fitted.mins[sub_block]);
        }
        (packed, fitted.quants)
    }

    /// Packs the 6-bit scale and min of sub-block `j`. The sub-blocks must be set in order.
    #[inline(always)]
    fn set(&mut self, j: usize, scale: u8, min: u8) {
        let bytes = &mut self.scales;
        if j < 4 {
            bytes[j] = scale;
            bytes[j + 4] = min;
        } else {
            bytes[j + 4] = (scale & 0x0F) | (min << 4);
            bytes[j - 4] |= (scale >> 4) << 6;
            bytes[j] |= (min >> 4) << 6;
        }
    }

    /// Unpacks the 6-bit scale and min of sub-block `j`, as ggml's `get_scale_min_k4` does.
    #[inline(always)]
    fn scale_and_min(&self, j: usize) -> (u8, u8) {
        let bytes = &self.scales;
        if j < 4 {
            (bytes[j] & 0x3F, bytes[j + 4] & 0x3F)
        } else {
            let scale = (bytes[j + 4] & 0x0F) | ((bytes[j - 4] >> 6) << 4);
            let min = (bytes[j + 4] >> 4) | ((bytes[j] >> 6) << 4);
            (scale, min)
        }
    }

    /// The scale and offset of a sub-block, as floats.
    #[inline(always)]
    fn get(&self, sub_block: usize) -> ScaleOffset {
        let (scale, min) = self.scale_and_min(sub_block);
        ScaleOffset {
            scale: self.d.get() * f32::from(scale),
            offset: -(self.dmin.get() * f32::from(min)),
        }
    }
}

/// Packs the low four bits of two sub-blocks' quants into the low and high nibbles of 32 bytes.
#[inline(always)]
fn pack_nibbles(low: &[u8; SUB_BLOCK_LEN], high: &[u8; SUB_BLOCK_LEN]) -> [u8; SUB_BLOCK_LEN] {
    from_fn(|i| (low[i] & 0x0F) | (high[i] << 4))
}

/// Groups a super-block's quants by sub-block.
fn by_sub_block(quants: &[u8]) -> UnpackedQuants {
    from_fn(|sub_block| from_fn(|i| quants[sub_block * SUB_BLOCK_LEN + i]))
}

/// ggml's `block_q4_K`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4K {
    scales: ScalesAndMins,
    /// Each array holds an even sub-block in its low nibbles and the next one in its high nibbles.
    qs: [[u8; SUB_BLOCK_LEN]; 4],
}

const _: () = assert!(size_of::<Q4K>() == 144);

impl Q4K {
    #[inline(always)]
    fn pack(scales: ScalesAndMins, quants: &UnpackedQuants) -> Self {
        Self {
            scales,
            qs: from_fn(|pair| pack_nibbles(&quants[2 * pair], &quants[2 * pair + 1])),
        }
    }
}

impl ScalarBlock for Q4K {
    const HIGHEST_QUANT: u8 = 15;

    fn with_quants(self, quants: &[u8]) -> Self {
        Self::pack(self.scales, &by_sub_block(quants))
    }
}

impl QuantizedBlock for Q4K {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (scales, quants) = ScalesAndMins::fit::<IntegerLevels<0, 15>>(values, importance);
        Self::pack(scales, &quants)
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let ScaleOffset { scale, offset } = self.scales.get(sub_block);
        let nibble_shift = sub_block % 2 * 4;
        for (value, &byte) in values.iter_mut().zip(&self.qs[sub_block / 2]) {
            let quant = (i32::from(byte) >> nibble_shift) & 0x0F;
            *value = scale * quant as f32 + offset;
        }
    }
}

/// ggml's `block_q5_K`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5K {
    scales: ScalesAndMins,
    /// Bit `j` of byte `i` is the fifth bit of quant `i` of sub-block `j`.
    qh: [u8; SUB_BLOCK_LEN],
    /// The low four bits, laid out as in [`Q4K`].
    qs: [[u8; SUB_BLOCK_LEN]; 4],
}

const _: () = assert!(size_of::<Q5K>() == 176);

impl Q5K {
    #[inline(always)]
    fn pack(scales: ScalesAndMins, quants: &UnpackedQuants) -> Self {
        Self {
            scales,
            qh: from_fn(|i| (0..SUB_BLOCKS).fold(0, |bits, j| bits | ((quants[j][i] >> 4) << j))),
            qs: from_fn(|pair| pack_nibbles(&quants[2 * pair], &quants[2 * pair + 1])),
        }
    }
}

impl ScalarBlock for Q5K {
    const HIGHEST_QUANT: u8 = 31;

    fn with_quants(self, quants: &[u8]) -> Self {
        Self::pack(self.scales, &by_sub_block(quants))
    }
}

impl QuantizedBlock for Q5K {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (scales, quants) = ScalesAndMins::fit::<IntegerLevels<0, 31>>(values, importance);
        Self::pack(scales, &quants)
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let ScaleOffset { scale, offset } = self.scales.get(sub_block);
        let nibble_shift = sub_block % 2 * 4;
        for ((value, &qs), &qh) in values.iter_mut().zip(&self.qs[sub_block / 2]).zip(&self.qh) {
            let low_bits = (i32::from(qs) >> nibble_shift) & 0x0F;
            let fifth_bit = (i32::from(qh) >> sub_block) & 1;
            *value = scale * (low_bits | (fifth_bit << 4)) as f32 + offset;
        }
    }
}

/// ggml's `block_q6_K`: `value = d × scale × (quant - 32)`.
///
/// The quants are laid out in two halves of four sub-blocks each.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q6K {
    /// The low four bits. In each half, sub-blocks 0 and 2 share an array, and so do 1 and 3.
    ql: [[u8; SUB_BLOCK_LEN]; 4],
    /// The high two bits. Each half has one array, whose bytes hold two bits of each sub-block.
    qh: [[u8; SUB_BLOCK_LEN]; 2],
    scales: [i8; SHORT_GROUPS],
    d: UnalignedF16,
}

const _: () = assert!(size_of::<Q6K>() == 210);

impl Q6K {
    #[inline(always)]
    fn pack(d: UnalignedF16, scales: [i8; SHORT_GROUPS], quants: &UnpackedQuants) -> Self {
        let high_bits = |half: usize, i: usize| {
            (0..4).fold(0, |bits, j| {
                bits | ((quants[4 * half + j][i] >> 4) << (2 * j))
            })
        };
        Self {
            ql: [0, 1, 4, 5].map(|j| pack_nibbles(&quants[j], &quants[j + 2])),
            qh: from_fn(|half| from_fn(|i| high_bits(half, i))),
            scales,
            d,
        }
    }
}

impl ScalarBlock for Q6K {
    const HIGHEST_QUANT: u8 = 63;

    fn with_quants(self, quants: &[u8]) -> Self {
        Self::pack(self.d, self.scales, &by_sub_block(quants))
    }
}

impl QuantizedBlock for Q6K {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        type SixBits = IntegerLevels<-32, 31>;
        type EightBits = IntegerLevels<-128, 127>;
        let fitted = FittedScales::<SHORT_GROUPS>::new::<SixBits, EightBits>(values, importance);
        Self::pack(fitted.d, fitted.scales, &fitted.quants)
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let half = sub_block / 4;
        let index_in_half = sub_block % 4;
        let ql = &self.ql[2 * half + index_in_half % 2];
        let qh = &self.qh[half];
        let d = self.d.get();
        // A sub-block has two groups.
        let stored_scales = &self.scales[2 * sub_block..];
        let scales = [
            d * f32::from(stored_scales[0]),
            d * f32::from(stored_scales[1]),
        ];
        for (i, value) in values.iter_mut().enumerate() {
            let low_bits = (i32::from(ql[i]) >> (index_in_half / 2 * 4)) & 0x0F;
            let high_bits = (i32::from(qh[i]) >> (2 * index_in_half)) & 3;
            let quant = low_bits | (high_bits << 4);
            *value = scales[i / SHORT_GROUP_LEN] * (quant - 32) as f32;
        }
    }
}
