//! ggml's Q8_0: 32 values as signed bytes times one scale.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::Block;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8_0 {
    scale: [u8; 2],
    steps: [i8; 32],
}

const _: () = assert!(size_of::<Q8_0>() == 34);

impl Block for Q8_0 {
    const VALUES: usize = 32;

    fn encode(values: &[f32]) -> Self {
        let scale = values.iter().fold(0f32, |largest, value| largest.max(value.abs())) / 127.0;
        // Multiplying by the inverse of the unrounded scale gives ggml's bytes exactly.
        let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
        Self {
            scale: f16::from_f32(scale).to_le_bytes(),
            steps: std::array::from_fn(|index| (values[index] * inverse).round() as i8),
        }
    }

    #[inline(always)]
    fn decode(blocks: &[Self], values: &mut [f32]) {
        for (values, block) in values.as_chunks_mut::<32>().0.iter_mut().zip(blocks) {
            // The `const` conversion inlines; the other one detects CPU features on each call.
            let scale = f16::from_le_bytes(block.scale).to_f32_const();
            for (value, &step) in values.iter_mut().zip(&block.steps) {
                *value = scale * f32::from(step);
            }
        }
    }
}
