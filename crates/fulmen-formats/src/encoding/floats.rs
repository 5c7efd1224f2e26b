//! Plain floats, as blocks of one little-endian value.

use bytemuck::{Pod, Zeroable};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::block::Block;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F32([u8; 4]);

impl Block for F32 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn encode(values: &[f32], _: Option<&[f32]>) -> Self {
        Self(values[0].to_le_bytes())
    }

    #[inline(always)]
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]) {
        let blocks = &blocks[start..][..values.len()];
        for (value, block) in values.iter_mut().zip(blocks) {
            *value = f32::from_le_bytes(block.0);
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct F16([u8; 2]);

impl Block for F16 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn encode(values: &[f32], _: Option<&[f32]>) -> Self {
        Self(f16::from_f32(values[0]).to_le_bytes())
    }

    #[inline(always)]
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]) {
        let blocks = &blocks[start..][..values.len()];
        match bytemuck::try_cast_slice::<Self, f16>(blocks) {
            // `half` converts aligned slices with the CPU's own instruction.
            Ok(halves) if cfg!(target_endian = "little") => halves.convert_to_f32_slice(values),
            _ => {
                for (value, block) in values.iter_mut().zip(blocks) {
                    *value = f16::from_le_bytes(block.0).to_f32();
                }
            }
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bf16([u8; 2]);

impl Block for Bf16 {
    const VALUES: usize = 1;

    #[inline(always)]
    fn encode(values: &[f32], _: Option<&[f32]>) -> Self {
        Self(bf16::from_f32(values[0]).to_le_bytes())
    }

    #[inline(always)]
    fn decode(blocks: &[Self], start: usize, values: &mut [f32]) {
        let blocks = &blocks[start..][..values.len()];
        // A bare shift vectorizes; `bf16::to_f32` branches on NaN.
        for (value, block) in values.iter_mut().zip(blocks) {
            *value = f32::from_bits(u32::from(u16::from_le_bytes(block.0)) << 16);
        }
    }
}
