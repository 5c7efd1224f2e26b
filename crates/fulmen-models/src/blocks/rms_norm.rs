//! Root-mean-square normalization.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::{Norm, Ops, ResidentTensor};

/// A parameter with one dimension, which fused ops read.
#[derive(Debug, Module)]
pub(crate) struct VectorWeight {
    #[module(skip)]
    frozen: Option<ResidentTensor<1>>,
    /// Replaces `frozen` during full fine-tuning.
    trainable: Option<Param<Tensor<1>>>,
}

impl From<Param<Tensor<1>>> for VectorWeight {
    fn from(parameter: Param<Tensor<1>>) -> Self {
        let is_trainable = parameter.val().is_autodiff();
        Self {
            frozen: (!is_trainable).then(|| parameter.val().into()),
            trainable: is_trainable.then_some(parameter),
        }
    }
}

impl VectorWeight {
    pub fn val(&self) -> ResidentTensor<1> {
        match &self.trainable {
            Some(parameter) => parameter.val().into(),
            None => self.frozen.clone().expect("it is frozen or trainable"),
        }
    }
}

/// `x / sqrt(mean(x²) + epsilon) * gain`. If a row is longer than `gain`, each run of that length
/// is normalized by itself, which is how attention heads are normalized.
#[derive(Debug, Module)]
pub(crate) struct RmsNorm {
    gain: VectorWeight,
    epsilon: f32,
}

impl RmsNorm {
    pub fn new(gain: Param<Tensor<1>>, epsilon: f32) -> Self {
        Self {
            gain: gain.into(),
            epsilon,
        }
    }

    /// The norm as a fused op takes it.
    pub fn val(&self) -> Norm {
        Norm {
            gain: self.gain.val(),
            epsilon: self.epsilon,
        }
    }

    /// Takes and returns `[tokens, width]`.
    pub fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        self.val().apply(input, ops)
    }
}
