//! The CPU kernel for the rotary position embedding (RoPE).

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2};

use super::bridge::{CpuKernel, HostTensor};
use super::math::row;
use super::output::build_by_rows;

/// Rotates each head of its one input. [`RotaryAngles`](crate::RotaryAngles) describes the fields.
#[derive(Debug)]
pub struct RotaryKernel {
    pub isa: Isa,
    pub cos: HostTensor,
    pub sin: HostTensor,
    pub head_dim: usize,
    pub partner_offset: usize,
}

impl RotaryKernel {
    /// Rotates by the angles if `sign` is 1, and by the opposite angles if `sign` is -1.
    fn rotate(&self, input: ArrayView2<f32>, sign: f32) -> Array2<f32> {
        let cos_table = self.cos.matrix();
        let sin_table = self.sin.matrix();
        build_by_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, output| {
                output.copy_from_slice(row(&input, token));
                let cos = row(&cos_table, token);
                let sin = row(&sin_table, token);
                for head in output.chunks_mut(self.head_dim) {
                    let (firsts, seconds) = head.split_at_mut(self.partner_offset);
                    let pairs = firsts.iter_mut().zip(seconds);
                    for ((first, second), (cos, sin)) in pairs.zip(cos.iter().zip(sin)) {
                        let sin = sin * sign;
                        let x1 = *first;
                        let x2 = *second;
                        *first = x1 * cos - x2 * sin;
                        *second = x2 * cos + x1 * sin;
                    }
                }
            },
        )
    }
}

impl CpuKernel<1> for RotaryKernel {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        self.rotate(input, 1.0)
    }

    /// The transpose of a rotation is the opposite rotation.
    fn backward(&self, _: [ArrayView2<f32>; 1], grad_output: ArrayView2<f32>) -> [Array2<f32>; 1] {
        [self.rotate(grad_output, -1.0)]
    }
}
