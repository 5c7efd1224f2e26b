use burn::tensor::{DType, Tensor};
use fulmen_formats::{Encoding, Matrix};

use crate::timings::Op;
use crate::{Ops, cpu};

/// A frozen `[outputs, inputs]` matrix.
#[derive(Clone, Debug)]
pub enum Weight {
    /// As the file holds it; the tuned kernel decodes a slab at a time.
    Packed(Matrix),
    /// On the device, in the narrowest float type that is exact.
    Dense(Box<Tensor<2>>),
}

/// LoRA's side path, `scale · up · down`. The full-size product is never formed.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// `[rank, inputs]`
    pub down: Tensor<2>,
    /// `[outputs, rank]`
    pub up: Tensor<2>,
    /// Usually alpha over the rank.
    pub scale: f32,
}

impl Ops {
    /// Prepares a matrix for [`linear`](Self::linear).
    pub fn weight(&self, matrix: Matrix) -> Weight {
        if self.tuned.is_some() {
            return Weight::Packed(matrix);
        }
        let dense = self.tensor(matrix.to_f32(), matrix.dims());
        Weight::Dense(Box::new(match matrix.stored().encoding() {
            Encoding::BF16 if self.device.supports_dtype(DType::BF16) => dense.cast(DType::BF16),
            Encoding::F16 if self.device.supports_dtype(DType::F16) => dense.cast(DType::F16),
            _ => dense,
        }))
    }

    /// `input · weightᵀ`, for an `[outputs, inputs]` weight that may need a gradient.
    pub fn trained_linear(&self, input: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        let _timer = self.time(Op::Linear);
        match self.tuned {
            Some(isa) => cpu::apply(cpu::TrainedLinear(isa), [input, weight]),
            None => input.matmul(weight.transpose()),
        }
    }

    /// `input · weightᵀ`, plus the side path.
    ///
    /// # Shapes
    /// - `input`: `[tokens, inputs]`; returns `[tokens, outputs]`
    pub fn linear(&self, input: Tensor<2>, weight: &Weight, side: Option<LowRank>) -> Tensor<2> {
        let _timer = self.time(Op::Linear);
        match weight {
            Weight::Packed(matrix) => {
                let isa = self.tuned.expect("only the tuned ops pack weights");
                let is_rounded = self.rounds(matrix.stored().encoding());
                self.timings.iter().for_each(|timings| {
                    timings.count(input.dims()[0] * matrix.dims()[0] * matrix.dims()[1], is_rounded)
                });
                let base = cpu::Linear { isa, weight: matrix.clone(), is_rounded };
                match side {
                    None => cpu::apply(base, [input]),
                    Some(LowRank { down, up, scale }) => {
                        cpu::apply(cpu::LoraLinear { base, scale }, [input, down, up])
                    }
                }
            }
            Weight::Dense(dense) => {
                let output = input.clone().matmul(Tensor::clone(dense).cast(DType::F32).transpose());
                match side {
                    None => output,
                    Some(LowRank { down, up, scale }) => {
                        output + (input.matmul(down.transpose()) * scale).matmul(up.transpose())
                    }
                }
            }
        }
    }
}
