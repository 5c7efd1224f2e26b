//! The rotary position embedding (RoPE).

use burn::tensor::Tensor;

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
use crate::op_inputs::RotaryAngles;
use crate::timings::TimedOp;

impl Ops {
    /// Rotates each head by the angles of its token.
    ///
    /// # Shapes
    /// - `input`: `[tokens, heads × head_dim]`; returns the same shape
    pub fn rotary(&self, input: Tensor<2>, head_dim: usize, angles: &RotaryAngles) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Rotary);
        match self.backend {
            Backend::Reference => self.reference_rotary(input, head_dim, angles),
            Backend::Cpu(settings) => {
                let kernel = cpu::RotaryKernel {
                    isa: settings.isa,
                    cos: cpu::HostTensor::new(angles.cos.clone()),
                    sin: cpu::HostTensor::new(angles.sin.clone()),
                    head_dim,
                    partner_offset: angles.partner_offset,
                };
                cpu::run_kernel(kernel, [input])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::rotary(input, head_dim, angles),
        }
    }

    fn reference_rotary(
        &self,
        input: Tensor<2>,
        head_dim: usize,
        angles: &RotaryAngles,
    ) -> Tensor<2> {
        let [tokens, width] = input.dims();
        let [_, pairs] = angles.cos.dims();
        let partner_offset = angles.partner_offset;
        let heads = input.reshape([tokens, width / head_dim, head_dim]);
        let cos = angles.cos.clone().unsqueeze_dim::<3>(1);
        let sin = angles.sin.clone().unsqueeze_dim::<3>(1);

        // A head is laid out as [x1, unrotated, x2, unrotated]. Either unrotated part may be empty.
        let columns = |start: usize, end: usize| heads.clone().narrow(2, start, end - start);
        let x2_end = partner_offset + pairs;
        let x1 = columns(0, pairs);
        let x2 = columns(partner_offset, x2_end);

        let mut parts = vec![x1.clone() * cos.clone() - x2.clone() * sin.clone()];
        if pairs < partner_offset {
            parts.push(columns(pairs, partner_offset));
        }
        parts.push(x2 * cos + x1 * sin);
        if x2_end < head_dim {
            parts.push(columns(x2_end, head_dim));
        }
        self.cat(parts, 2).reshape([tokens, width])
    }
}
