//! Q8_0: 32 values as signed bytes times one scale.

use bytemuck::{Pod, Zeroable};

use super::bits::Half;
use super::fit::{largest_magnitude, low_byte};
use super::{Packed, RUN};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q8_0 {
    scale: Half,
    steps: [i8; RUN],
}

const _: () = assert!(size_of::<Q8_0>() == 34);

impl Packed for Q8_0 {
    const RUNS: usize = 1;

    #[inline(always)]
    fn pack(values: &[f32], _: Option<&[f32]>) -> Self {
        let scale = largest_magnitude(&values[..RUN]) / 127.0;
        // Multiplying by the inverse of the unrounded scale gives ggml's bytes exactly.
        let inverse = if scale < f32::MIN_POSITIVE {
            0.0
        } else {
            1.0 / scale
        };
        let mut steps = [0; RUN];
        for (step, value) in steps.iter_mut().zip(&values[..RUN]) {
            *step = low_byte((value * inverse).round()) as i8;
        }
        Self {
            scale: Half::new(scale),
            steps,
        }
    }

    #[inline(always)]
    fn unpack(&self, _: usize, values: &mut [f32; RUN]) {
        let scale = self.scale.get();
        for (value, &step) in values.iter_mut().zip(&self.steps) {
            *value = scale * f32::from(step);
        }
    }
}
