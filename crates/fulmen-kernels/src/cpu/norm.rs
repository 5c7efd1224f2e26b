use ndarray::{Array2, ArrayView2};

use super::bridge::Kernel;
use super::math::{dot, row};
use super::output::map_rows;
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
        map_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, output| {
                for (output, run) in output
                    .chunks_mut(gain.len())
                    .zip(row(&input, token).chunks(gain.len()))
                {
                    let scale = self.inverse_root(run);
                    for ((output, value), gain) in output.iter_mut().zip(run).zip(gain) {
                        *output = value * scale * gain;
                    }
                }
            },
        )
    }

    fn backward(
        &self,
        [input]: [ArrayView2<f32>; 1],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 1] {
        let gain = self.gain.values();
        [map_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, gradient| {
                gradient.copy_from_slice(row(&upstream, token));
                for (gradient, run) in gradient
                    .chunks_mut(gain.len())
                    .zip(row(&input, token).chunks(gain.len()))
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

/// A norm whose gain, as one row, is also its second input.
#[derive(Debug)]
pub struct TrainedNorm(pub RmsNorm);

impl Kernel<2> for TrainedNorm {
    fn forward(&self, [input, _]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.0.forward([input])
    }

    fn backward(
        &self,
        [input, gain]: [ArrayView2<f32>; 2],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let [to_input] = self.0.backward([input], upstream);
        let to_gain = map_rows(
            self.0.isa,
            gain.dim(),
            #[inline(always)]
            |_, gradient| {
                for token in 0..input.nrows() {
                    for (run, upstream) in row(&input, token)
                        .chunks(gain.len())
                        .zip(row(&upstream, token).chunks(gain.len()))
                    {
                        let scale = self.0.inverse_root(run);
                        for ((gradient, value), upstream) in
                            gradient.iter_mut().zip(run).zip(upstream)
                        {
                            *gradient += value * scale * upstream;
                        }
                    }
                }
            },
        );
        [to_input, to_gain]
    }
}
