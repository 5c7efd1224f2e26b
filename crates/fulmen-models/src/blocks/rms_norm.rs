//! Root-mean-square normalization.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::Ops;

/// `x / sqrt(mean(x²) + epsilon) * gain`. If a row is longer than `gain`, each run of that length
/// is normalized by itself, which is how attention heads are normalized.
#[derive(Debug, Module)]
pub(crate) struct RmsNorm {
    gain: Param<Tensor<1>>,
    epsilon: f32,
}

impl RmsNorm {
    pub fn new(gain: Param<Tensor<1>>, epsilon: f32) -> Self {
        Self { gain, epsilon }
    }

    /// Takes and returns `[tokens, width]`.
    pub fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        ops.rms_norm(input, &self.gain.val(), self.epsilon)
    }
}
