//! The K-quants Q2_K and Q3_K, which have a scale for each 16 values of a super-block.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::UnalignedF16;
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::IntegerLevels;
use super::super_block::{
    FittedScales, FittedScalesAndMins, SHORT_GROUP_LEN, SHORT_GROUPS, SUB_BLOCKS, UnpackedQuants,
};

/// The low two bits of a super-block's quants. Byte `i` of an array holds them for quant `i` of
/// each of four sub-blocks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct TwoBitQuants([[u8; SUB_BLOCK_LEN]; 2]);

impl TwoBitQuants {
    #[inline(always)]
    fn new(quants: &UnpackedQuants) -> Self {
        let byte = |half: usize, i: usize| {
            (0..4).fold(0, |bits, j| {
                bits | ((quants[4 * half + j][i] & 3) << (2 * j))
            })
        };
        Self(from_fn(|half| from_fn(|i| byte(half, i))))
    }

    #[inline(always)]
    fn get(&self, sub_block: usize, i: usize) -> i32 {
        (i32::from(self.0[sub_block / 4][i]) >> (sub_block % 4 * 2)) & 3
    }
}

/// ggml's `block_q2_K`: `value = d × scale × quant - dmin × min`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q2K {
    /// Each group's scale is in the low nibble of its byte, and its min in the high nibble.
    scales: [u8; SHORT_GROUPS],
    qs: TwoBitQuants,
    d: UnalignedF16,
    dmin: UnalignedF16,
}

const _: () = assert!(size_of::<Q2K>() == 84);

impl QuantizedBlock for Q2K {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        type TwoBits = IntegerLevels<0, 3>;
        type FourBits = IntegerLevels<0, 15>;
        let fitted =
            FittedScalesAndMins::<SHORT_GROUPS>::new::<TwoBits, FourBits>(values, importance);
        Self {
            scales: from_fn(|group| fitted.scales[group] | (fitted.mins[group] << 4)),
            qs: TwoBitQuants::new(&fitted.quants),
            d: fitted.d,
            dmin: fitted.dmin,
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let d = self.d.get();
        let dmin = self.dmin.get();
        let (groups, _) = values.as_chunks_mut::<SHORT_GROUP_LEN>();
        for (half, group) in groups.iter_mut().enumerate() {
            let stored = self.scales[2 * sub_block + half];
            let scale = d * f32::from(stored & 0x0F);
            let min = dmin * f32::from(stored >> 4);
            for (i, value) in group.iter_mut().enumerate() {
                let quant = self.qs.get(sub_block, half * SHORT_GROUP_LEN + i);
                *value = scale * quant as f32 - min;
            }
        }
    }
}

/// ggml's `block_q3_K`: `value = d × (scale - 32) × (quant - 4)`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q3K {
    /// Bit `j` of byte `i` is the third bit of quant `i` of sub-block `j`.
    hmask: [u8; SUB_BLOCK_LEN],
    qs: TwoBitQuants,
    /// The low four bits of the scales. Byte `i` holds those of the groups `i` and `i + 8`.
    scales_l: [u8; 8],
    /// Their high two bits. Byte `i` holds those of the groups `i`, `i + 4`, `i + 8` and `i + 12`.
    scales_h: [u8; 4],
    d: UnalignedF16,
}

const _: () = assert!(size_of::<Q3K>() == 110);

impl Q3K {
    #[inline(always)]
    fn scale(&self, group: usize) -> i32 {
        let low_bits = (self.scales_l[group % 8] >> (group / 8 * 4)) & 0x0F;
        let high_bits = (self.scales_h[group % 4] >> (group / 4 * 2)) & 3;
        i32::from(low_bits | (high_bits << 4))
    }
}

impl QuantizedBlock for Q3K {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        type ThreeBits = IntegerLevels<-4, 3>;
        type SixBits = IntegerLevels<-32, 31>;
        let FittedScales { d, scales, quants } =
            FittedScales::<SHORT_GROUPS>::new::<ThreeBits, SixBits>(values, importance);
        let scales = scales.map(|scale| (scale + 32) as u8);
        Self {
            hmask: from_fn(|i| {
                (0..SUB_BLOCKS).fold(0, |bits, j| bits | ((quants[j][i] >> 2) << j))
            }),
            qs: TwoBitQuants::new(&quants),
            scales_l: from_fn(|i| (scales[i] & 0x0F) | (scales[i + 8] << 4)),
            scales_h: from_fn(|i| {
                (0..4).fold(0, |bits, j| bits | ((scales[i + 4 * j] >> 4) << (2 * j)))
            }),
            d,
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let d = self.d.get();
        let scales: [f32; 2] = from_fn(|half| d * (self.scale(2 * sub_block + half) - 32) as f32);
        for (i, value) in values.iter_mut().enumerate() {
            let third_bit = (i32::from(self.hmask[i]) >> sub_block) & 1;
            let quant = self.qs.get(sub_block, i) | (third_bit << 2);
            *value = scales[i / SHORT_GROUP_LEN] * (quant - 4) as f32;
        }
    }
}
