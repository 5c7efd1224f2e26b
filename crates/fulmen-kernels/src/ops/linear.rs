use burn::tensor::{DType, Tensor};
use fulmen_formats::Matrix;

use crate::timings::Op;
use crate::{Ops, cpu};

/// A frozen `[outputs, inputs]` matrix.
#[derive(Clone, Debug)]
pub enum Weight {
    /// As the file holds it; the tuned kernel decodes a slab at a time.
    Packed(Matrix),
    /// The same on a GPU.
    #[cfg(feature = "gpu")]
    OnGpu(Box<crate::gpu::PackedWeight>),
    /// In `f32`.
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
        #[cfg(feature = "gpu")]
        if self.is_gpu && crate::gpu::PackedWeight::can_hold(&matrix) {
            return Weight::OnGpu(
                crate::gpu::PackedWeight::new(&matrix, self.matmul_type, &self.device).into(),
            );
        }
        Weight::Dense(self.tensor(matrix.to_f32(), matrix.dims()).into())
    }

    /// `input · weightᵀ`, for an `[outputs, inputs]` weight that may need a gradient.
    pub fn trained_linear(&self, input: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        let _timer = self.time(Op::Linear);
        match self.tuned {
            Some(isa) => cpu::apply(cpu::TrainedLinear(isa), [input, weight]),
            None => self.product(input, weight, self.matmul_type),
        }
    }

    /// `input · weightᵀ` in `f32`, whatever the linear layers are multiplied in.
    pub fn exact_product(&self, input: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        self.product(input, weight, DType::F32)
    }

    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    fn product(&self, input: Tensor<2>, weight: Tensor<2>, dtype: DType) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            return crate::gpu::trained_linear(input, weight, dtype);
        }
        input.matmul(weight.transpose())
    }

    /// `input · weightᵀ`, plus the side path.
    ///
    /// # Shapes
    /// - `input`: `[tokens, inputs]`; returns `[tokens, outputs]`
    pub fn linear(&self, input: Tensor<2>, weight: &Weight, side: Option<LowRank>) -> Tensor<2> {
        let _timer = self.time(Op::Linear);
        let output = match weight {
            Weight::Packed(matrix) => {
                let isa = self.tuned.expect("only the tuned ops pack weights");
                let is_rounded = self.rounds(matrix.stored().encoding());
                self.timings.iter().for_each(|timings| {
                    timings.count(
                        input.dims()[0] * matrix.dims()[0] * matrix.dims()[1],
                        is_rounded,
                    )
                });
                let base = cpu::Linear {
                    isa,
                    weight: matrix.clone(),
                    is_rounded,
                };
                return match side {
                    None => cpu::apply(base, [input]),
                    Some(LowRank { down, up, scale }) => {
                        cpu::apply(cpu::LoraLinear { base, scale }, [input, down, up])
                    }
                };
            }
            #[cfg(feature = "gpu")]
            Weight::OnGpu(packed) => packed.multiply(input.clone()),
            Weight::Dense(dense) => self.exact_product(input.clone(), Tensor::clone(dense)),
        };
        match side {
            None => output,
            Some(LowRank { down, up, scale }) => {
                let narrow = self.scale(self.product(input, down, self.matmul_type), scale);
                self.add(output, self.product(narrow, up, self.matmul_type))
            }
        }
    }
}
