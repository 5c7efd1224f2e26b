use ndarray::{Array2, ArrayView2};

use super::bridge::Kernel;
use super::math::{dot, row};
use super::{HostTensor, Isa};

#[derive(Debug)]
pub struct RmsNorm {
    pub isa: Isa,
    pub gain: HostTensor,
    pub epsilon: f32,
}

impl RmsNorm {
    #[inline(always)]
    fn inverse_root(&self, run: &[f32]) -> f32 {
        1.0 / (dot(run, run) / run.len() as f32 + self.epsilon).sqrt()
    }
}

impl Kernel<1> for RmsNorm {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        let gain = self.gain.values();
        self.isa.map_rows(
            input.dim(),
            #[inline(always)]
            |token, output| {
                for (output, run) in output.chunks_mut(gain.len()).zip(row(&input, token).chunks(gain.len()))
                {
                    let scale = self.inverse_root(run);
                    for ((output, value), gain) in output.iter_mut().zip(run).zip(gain) {
                        *output = value * scale * gain;
                    }
                }
            },
        )
    }

    fn backward(&self, [input]: [ArrayView2<f32>; 1], upstream: ArrayView2<f32>) -> [Array2<f32>; 1] {
        let gain = self.gain.values();
        [self.isa.map_rows(
            input.dim(),
            #[inline(always)]
            |token, gradient| {
                gradient.copy_from_slice(row(&upstream, token));
                for (gradient, run) in
                    gradient.chunks_mut(gain.len()).zip(row(&input, token).chunks(gain.len()))
                {
                    for (gradient, gain) in gradient.iter_mut().zip(gain) {
                        *gradient *= gain;
                    }
                    // The output ignores the run's length, so that direction leaves the gradient.
                    let scale = self.inverse_root(run);
                    let along = dot(gradient, run) * scale * scale / run.len() as f32;
                    for (gradient, value) in gradient.iter_mut().zip(run) {
                        *gradient = (*gradient - value * along) * scale;
                    }
                }
            },
        )]
    }
}
