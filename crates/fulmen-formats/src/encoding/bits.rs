//! The small fields that blocks are made of: `f16` scales and packed 4-bit quants.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::block::SUB_BLOCK_LEN;

/// A little-endian `f16` with alignment 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct UnalignedF16([u8; 2]);

impl UnalignedF16 {
    /// The nearest finite value.
    #[inline(always)]
    pub fn new(value: f32) -> Self {
        let largest = f16::MAX.to_f32_const();
        Self(f16::from_f32_const(value.clamp(-largest, largest)).to_le_bytes())
    }

    /// The nearest value that is no smaller in magnitude. A tiny scale must not be rounded down so
    /// far that the largest quant no longer reaches its block's values.
    #[inline(always)]
    pub fn round_away_from_zero(value: f32) -> Self {
        let nearest = Self::new(value);
        let is_too_small = nearest.get().abs() < value.abs().min(f16::MAX.to_f32_const());
        // Adding 1 to a float's bits gives the next float away from zero.
        Self((u16::from_le_bytes(nearest.0) + u16::from(is_too_small)).to_le_bytes())
    }

    #[inline(always)]
    pub fn get(self) -> f32 {
        // The `const` conversion inlines; the other one detects CPU features on each call.
        f16::from_le_bytes(self.0).to_f32_const()
    }
}

/// The low four bits of 32 quants. The first 16 are in the low nibbles of the bytes, and the other
/// 16 are in the high nibbles.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct PackedNibbles([u8; SUB_BLOCK_LEN / 2]);

impl PackedNibbles {
    #[inline(always)]
    pub fn new(quants: &[u8; SUB_BLOCK_LEN]) -> Self {
        Self(std::array::from_fn(|i| {
            (quants[i] & 0x0F) | (quants[i + SUB_BLOCK_LEN / 2] << 4)
        }))
    }

    #[inline(always)]
    pub fn get(&self) -> [u8; SUB_BLOCK_LEN] {
        let mut quants = [0; SUB_BLOCK_LEN];
        for (i, byte) in self.0.iter().enumerate() {
            quants[i] = byte & 0x0F;
            quants[i + SUB_BLOCK_LEN / 2] = byte >> 4;
        }
        quants
    }

    /// Fills `values` with what `value_of` makes of each quant.
    #[inline(always)]
    pub fn dequantize(&self, values: &mut [f32; SUB_BLOCK_LEN], value_of: impl Fn(i32) -> f32) {
        let (low_half, high_half) = values.split_at_mut(SUB_BLOCK_LEN / 2);
        for ((low, high), &byte) in low_half.iter_mut().zip(high_half).zip(&self.0) {
            *low = value_of(i32::from(byte) & 0x0F);
            *high = value_of(i32::from(byte) >> 4);
        }
    }
}
