//! Linear layers: with a frozen weight and an optional LoRA branch, or with a trained weight.

#[cfg(feature = "gpu")]
use burn::tensor::DType;
use burn::tensor::Tensor;
use fulmen_formats::Matrix;

use super::Ops;
use crate::backend::{Backend, GemmKind};
use crate::cpu;
#[cfg(feature = "gpu")]
use crate::gpu::PackedWeight;
use crate::timings::TimedOp;

/// The frozen `[out_features, in_features]` weight of a linear layer, in the form that one backend
/// multiplies by. [`Ops::load_weight`] makes it.
#[derive(Clone, Debug)]
pub enum LinearWeight {
    /// In the checkpoint's own encoding. The CPU backend decodes a small part at a time.
    Packed(Matrix),
    /// In the checkpoint's own encoding, in a GPU's memory.
    #[cfg(feature = "gpu")]
    OnGpu(Box<PackedWeight>),
    /// Decoded to `f32`.
    Dense(Box<Tensor<2>>),
}

/// The LoRA branch of a linear layer, which adds `scale · input · Aᵀ · Bᵀ` to the layer's output.
/// The full-size matrix `B · A` is never formed.
#[derive(Clone, Debug)]
pub struct LoraMatrices {
    /// LoRA's `A`, the down-projection: `[rank, in_features]`
    pub down: Tensor<2>,
    /// LoRA's `B`, the up-projection: `[out_features, rank]`
    pub up: Tensor<2>,
    /// Usually `alpha / rank`.
    pub scale: f32,
}

impl Ops {
    /// Puts a matrix on this device, in the form that [`linear`](Self::linear) needs.
    pub fn load_weight(&self, matrix: Matrix) -> LinearWeight {
        match self.backend {
            Backend::Cpu(_) => LinearWeight::Packed(matrix),
            #[cfg(feature = "gpu")]
            Backend::Gpu(settings) if PackedWeight::is_addressable(&matrix) => {
                let packed = PackedWeight::new(&matrix, settings.matmul_dtype.into(), &self.device);
                LinearWeight::OnGpu(Box::new(packed))
            }
            _ => LinearWeight::Dense(Box::new(self.tensor(matrix.to_f32(), matrix.dims()))),
        }
    }

    /// `input · weightᵀ` for a frozen weight, plus the LoRA branch if there is one.
    ///
    /// # Shapes
    /// - `input`: `[tokens, in_features]`; returns `[tokens, out_features]`
    pub fn linear(
        &self,
        input: Tensor<2>,
        weight: &LinearWeight,
        lora: Option<LoraMatrices>,
    ) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Linear);
        // The backend was chosen when the weight was loaded.
        let output = match weight {
            LinearWeight::Packed(matrix) => return self.cpu_linear(input, matrix, lora),
            #[cfg(feature = "gpu")]
            LinearWeight::OnGpu(packed) => packed.forward(input.clone()),
            LinearWeight::Dense(dense) => self.linear_f32(input.clone(), Tensor::clone(dense)),
        };
        let Some(LoraMatrices { down, up, scale }) = lora else {
            return output;
        };
        let low_rank = self.scale(self.trained_linear(input, down), scale);
        self.add(output, self.trained_linear(low_rank, up))
    }

    /// The CPU backend's linear layer, in which one kernel also computes the LoRA branch.
    fn cpu_linear(
        &self,
        input: Tensor<2>,
        weight: &Matrix,
        lora: Option<LoraMatrices>,
    ) -> Tensor<2> {
        let Backend::Cpu(settings) = self.backend else {
            panic!("only the CPU backend keeps a weight packed in host memory");
        };
        let gemm = if settings.uses_int16_gemm(weight.stored().encoding()) {
            GemmKind::Int16
        } else {
            GemmKind::Float
        };
        if let Some(timings) = &self.timings {
            let [tokens, _] = input.dims();
            let [out_features, in_features] = weight.dims();
            timings.count_multiply_adds(tokens * out_features * in_features, gemm);
        }
        let base = cpu::FrozenLinearKernel {
            isa: settings.isa,
            weight: weight.clone(),
            gemm,
        };
        match lora {
            None => cpu::run_kernel(base, [input]),
            Some(LoraMatrices { down, up, scale }) => {
                cpu::run_kernel(cpu::LoraLinearKernel { base, scale }, [input, down, up])
            }
        }
    }

    /// `input · weightᵀ` for a weight that may need a gradient.
    ///
    /// # Shapes
    /// - `input`: `[tokens, in_features]`; returns `[tokens, out_features]`
    /// - `weight`: `[out_features, in_features]`
    pub fn trained_linear(&self, input: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Linear);
        match self.backend {
            Backend::Reference => input.matmul(weight.transpose()),
            Backend::Cpu(settings) => {
                let kernel = cpu::TrainedLinearKernel { isa: settings.isa };
                cpu::run_kernel(kernel, [input, weight])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(settings) => {
                crate::gpu::trained_linear(input, weight, settings.matmul_dtype.into())
            }
        }
    }

    /// `input · weightᵀ` in `f32`, even on a backend whose other matmuls have a lower precision.
    /// The shapes are those of [`trained_linear`](Self::trained_linear).
    pub fn linear_f32(&self, input: Tensor<2>, weight: Tensor<2>) -> Tensor<2> {
        match self.backend {
            Backend::Reference | Backend::Cpu(_) => input.matmul(weight.transpose()),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::trained_linear(input, weight, DType::F32),
        }
    }
}
