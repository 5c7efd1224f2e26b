use burn::tensor::Tensor;

use crate::timings::Op;
use crate::{Ops, cpu};

/// Each token's rotary angles. Within a head, dimension `i < pairs` turns with `i + partner_offset`.
#[derive(Clone, Debug)]
pub struct Rotation {
    /// `[tokens, pairs]`
    pub cos: Tensor<2>,
    /// `[tokens, pairs]`
    pub sin: Tensor<2>,
    /// At least `pairs`, and at most half a head.
    pub partner_offset: usize,
}

impl Ops {
    /// Turns each head by its token's angles.
    ///
    /// # Shapes
    /// - `input`: `[tokens, heads × head_dim]`; returns the same
    pub fn rotary(&self, input: Tensor<2>, head_dim: usize, rotation: &Rotation) -> Tensor<2> {
        let _timer = self.time(Op::Rotary);
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            return crate::gpu::rotary(input, head_dim, rotation);
        }
        let Rotation {
            cos,
            sin,
            partner_offset,
        } = rotation.clone();
        if let Some(isa) = self.tuned {
            let (cos, sin) = (cpu::HostTensor::new(cos), cpu::HostTensor::new(sin));
            return cpu::apply(
                cpu::Rotary {
                    isa,
                    cos,
                    sin,
                    head_dim,
                    partner_offset,
                },
                [input],
            );
        }
        let ([tokens, width], [_, pairs]) = (input.dims(), cos.dims());
        let heads = input.reshape([tokens, width / head_dim, head_dim]);
        let (cos, sin) = (cos.unsqueeze_dim::<3>(1), sin.unsqueeze_dim::<3>(1));
        let unturned = |start: usize, end: usize| {
            (start < end).then(|| heads.clone().narrow(2, start, end - start))
        };
        let (first, second) = (
            heads.clone().narrow(2, 0, pairs),
            heads.clone().narrow(2, partner_offset, pairs),
        );
        let parts = [
            Some(first.clone() * cos.clone() - second.clone() * sin.clone()),
            unturned(pairs, partner_offset),
            Some(second * cos + first * sin),
            unturned(partner_offset + pairs, head_dim),
        ];
        self.join(parts.into_iter().flatten().collect(), 2)
            .reshape([tokens, width])
    }
}
