//! The CPU kernels for RMS normalization.
//!
//! Each row is normalized in groups of the gain's length. A group is a whole row, or one head.

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2};

use super::bridge::{CpuKernel, HostTensor};
use super::math::{dot, row};
use super::output::build_by_rows;

/// An RMS norm with a frozen gain. Takes `[input]`.
#[derive(Debug)]
pub struct RmsNormKernel {
    pub isa: Isa,
    /// `[group_size]`
    pub gain: HostTensor,
    pub epsilon: f32,
}

impl RmsNormKernel {
    /// `1 / sqrt(mean(x²) + epsilon)`
    #[inline(always)]
    fn inverse_rms(&self, x: &[f32]) -> f32 {
        1.0 / (dot(x, x) / x.len() as f32 + self.epsilon).sqrt()
    }
}

impl CpuKernel<1> for RmsNormKernel {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        let gain = self.gain.values();
        build_by_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, output| {
                let groups = row(&input, token).chunks(gain.len());
                for (output, group) in output.chunks_mut(gain.len()).zip(groups) {
                    let inverse_rms = self.inverse_rms(group);
                    for ((output, x), gain) in output.iter_mut().zip(group).zip(gain) {
                        *output = x * inverse_rms * gain;
                    }
                }
            },
        )
    }

    /// With `g = grad_output · gain`, the gradient is `(g - x · mean(g · x) / rms²) / rms`.
    fn backward(
        &self,
        [input]: [ArrayView2<f32>; 1],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 1] {
        let gain = self.gain.values();
        let grad_input = build_by_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, grad_row| {
                grad_row.copy_from_slice(row(&grad_output, token));
                let groups = row(&input, token).chunks(gain.len());
                for (grads, group) in grad_row.chunks_mut(gain.len()).zip(groups) {
                    for (grad, gain) in grads.iter_mut().zip(gain) {
                        *grad *= gain;
                    }
                    // Scaling `x` does not change the output, so the component of the gradient
                    // along `x` is removed.
                    let inverse_rms = self.inverse_rms(group);
                    let projection =
                        dot(grads, group) * inverse_rms * inverse_rms / group.len() as f32;
                    for (grad, x) in grads.iter_mut().zip(group) {
                        *grad = (*grad - x * projection) * inverse_rms;
                    }
                }
            },
        );
        [grad_input]
    }
}

/// An RMS norm whose gain gets a gradient. Takes `[input, gain]`, where `gain` has the shape
/// `[1, group_size]` and the same values as `norm.gain`.
#[derive(Debug)]
pub struct TrainedRmsNormKernel {
    pub norm: RmsNormKernel,
}

impl CpuKernel<2> for TrainedRmsNormKernel {
    fn forward(&self, [input, _gain]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.norm.forward([input])
    }

    fn backward(
        &self,
        [input, gain]: [ArrayView2<f32>; 2],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let [grad_input] = self.norm.backward([input], grad_output);
        let group_size = gain.len();
        let grad_gain = build_by_rows(
            self.norm.isa,
            gain.dim(),
            #[inline(always)]
            |_, sums| {
                for token in 0..input.nrows() {
                    let groups = row(&input, token).chunks(group_size);
                    let grad_groups = row(&grad_output, token).chunks(group_size);
                    for (group, grads) in groups.zip(grad_groups) {
                        let inverse_rms = self.norm.inverse_rms(group);
                        for ((sum, x), grad) in sums.iter_mut().zip(group).zip(grads) {
                            *sum += x * inverse_rms * grad;
                        }
                    }
                }
            },
        );
        [grad_input, grad_gain]
    }
}
