//! Q8_0: 32 values as signed bytes times one scale.

use bytemuck::{Pod, Zeroable};

use super::bits::UnalignedF16;
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::{largest_magnitude, round_to_byte};
use super::stochastic::ScalarBlock;

/// ggml's `block_q8_0`: `value = d × quant`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8_0 {
    d: UnalignedF16,
    qs: [i8; SUB_BLOCK_LEN],
}

const _: () = assert!(size_of::<Q8_0>() == 34);

impl QuantizedBlock for Q8_0 {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], _: Option<&[f32]>) -> Self {
        let scale = largest_magnitude(&values[..SUB_BLOCK_LEN]) / 127.0;
        // Multiplying by the inverse of the unrounded scale gives ggml's bytes exactly.
        let inverse = if scale < f32::MIN_POSITIVE {
            0.0
        } else {
            1.0 / scale
        };
        let mut qs = [0; SUB_BLOCK_LEN];
        for (quant, value) in qs.iter_mut().zip(&values[..SUB_BLOCK_LEN]) {
            *quant = round_to_byte((value * inverse).round()) as i8;
        }
        Self {
            d: UnalignedF16::new(scale),
            qs,
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        for (value, &quant) in values.iter_mut().zip(&self.qs) {
            *value = scale * f32::from(quant);
        }
    }
}

impl ScalarBlock for Q8_0 {
    /// The levels run from -127 to 127, because llama.cpp's dot products cannot negate -128.
    const HIGHEST_QUANT: u8 = 254;

    fn with_quants(self, quants: &[u8]) -> Self {
        let qs = std::array::from_fn(|i| quants[i].wrapping_sub(127) as i8);
        Self { qs, ..self }
    }
}
