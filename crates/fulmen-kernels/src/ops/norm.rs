//! RMS normalization and layer normalization.

use burn::tensor::Tensor;

use super::Ops;
#[cfg(feature = "gpu")]
use super::is_inference;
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
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::rms_norm(input, gain, epsilon),
            Backend::Reference => reference_rms_norm(input, gain, epsilon),
        }
    }

    /// `(x − mean(x)) / sqrt(variance(x) + epsilon) · gain + bias`, where `x` is each row.
    ///
    /// # Shapes
    /// - `input`: `[tokens, width]`; returns the same shape
    /// - `gain`, `bias`: `[width]`
    pub fn layer_norm(
        &self,
        input: Tensor<2>,
        gain: &Tensor<1>,
        bias: &Tensor<1>,
        epsilon: f32,
    ) -> Tensor<2> {
        match self.backend {
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if is_inference([&input]) && is_inference([gain, bias]) => {
                crate::gpu::layer_norm(&input, gain, bias, epsilon)
            }
            _ => {
                let mean = input.clone().mean_dim(1);
                self.add_bias(self.rms_norm(input - mean, gain, epsilon), bias)
            }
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
