use burn::tensor::Tensor;

use crate::timings::Op;
use crate::{Ops, cpu};

impl Ops {
    /// `x / sqrt(mean(x²) + epsilon) · gain` over each run of `gain`'s length, such as each head.
    ///
    /// # Shapes
    /// - `input`: `[tokens, runs × run]`; `gain`: `[run]`; returns the shape of `input`
    pub fn rms_norm(&self, input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
        let _timer = self.time(Op::Norm);
        if let Some(isa) = self.tuned {
            let norm = cpu::RmsNorm {
                isa,
                gain: cpu::HostTensor::new(gain.clone()),
                epsilon,
            };
            return match gain.is_autodiff() {
                true => cpu::apply(cpu::TrainedNorm(norm), [input, gain.clone().unsqueeze()]),
                false => cpu::apply(norm, [input]),
            };
        }
        #[cfg(feature = "gpu")]
        if self.is_gpu && !gain.is_autodiff() {
            return crate::gpu::rms_norm(input, gain, epsilon);
        }
        let ([tokens, width], [run]) = (input.dims(), gain.dims());
        let runs = input.reshape([tokens * width / run, run]);
        let root_mean_square = (runs.clone().square().mean_dim(1) + epsilon).sqrt();
        (runs / root_mean_square * gain.clone().unsqueeze()).reshape([tokens, width])
    }
}
