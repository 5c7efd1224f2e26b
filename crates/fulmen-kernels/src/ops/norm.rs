//! RMS normalization.

use burn::tensor::Tensor;

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
use crate::timings::TimedOp;

impl Ops {
    /// `x / sqrt(mean(x²) + epsilon) · gain`, where `x` is each group of `group_size` consecutive
    /// values. A group is a whole row, or one head.
    ///
    /// # Shapes
    /// - `input`: `[tokens, groups × group_size]`; returns the same shape
    /// - `gain`: `[group_size]`
    pub fn rms_norm(&self, input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Norm);
        match self.backend {
            Backend::Cpu(settings) => {
                let norm = cpu::RmsNormKernel {
                    isa: settings.isa,
                    gain: cpu::HostTensor::new(gain.clone()),
                    epsilon,
                };
                if gain.is_autodiff() {
                    let kernel = cpu::TrainedRmsNormKernel { norm };
                    cpu::run_kernel(kernel, [input, gain.clone().unsqueeze()])
                } else {
                    cpu::run_kernel(norm, [input])
                }
            }
            // The GPU's kernel computes no gradient for the gain.
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if !gain.is_autodiff() => crate::gpu::rms_norm(input, gain, epsilon),
            _ => reference_rms_norm(input, gain, epsilon),
        }
    }
}

fn reference_rms_norm(input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
    let [tokens, width] = input.dims();
    let [group_size] = gain.dims();
    let groups = input.reshape([tokens * width / group_size, group_size]);
    let root_mean_square = (groups.clone().square().mean_dim(1) + epsilon).sqrt();
    (groups / root_mean_square * gain.clone().unsqueeze()).reshape([tokens, width])
}
