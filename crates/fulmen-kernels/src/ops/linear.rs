//! Linear layers: with a frozen weight and an optional LoRA branch, or with a trained weight.

#[cfg(feature = "gpu")]
use burn::tensor::DType;
use burn::tensor::Tensor;
use fulmen_formats::Matrix;

use super::Ops;
use super::weights::{LinearWeight, WeightStorage};
use crate::backend::{Backend, GemmKind};
use crate::cpu;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::{fits_lora_linear, lora_linear};
use crate::timings::TimedOp;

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
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.queue
            && let WeightStorage::OnGpu(packed) = &weight.storage
            && let Some(lora) = &lora
            && weight.fp8_group_size.is_none()
            && fits_lora_linear(packed, lora)
        {
            return lora_linear(queue, input, packed, lora.clone());
        }
        // A LoRA branch has weights of its own, so it takes the input as it is.
        let rounded = weight.round_input(self, input.clone());
        // The backend was chosen when the weight was loaded.
        let output = match &weight.storage {
            WeightStorage::Host(matrix) if weight.fp8_group_size.is_none() => {
                return self.cpu_linear(input, matrix, lora);
            }
            WeightStorage::Host(matrix) => self.cpu_linear(rounded, matrix, None),
            #[cfg(feature = "gpu")]
            WeightStorage::OnGpu(packed) => packed.forward(rounded),
            WeightStorage::Dense(dense) => self.linear_f32(rounded, Tensor::clone(dense)),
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
        let _timer = self.start_timer(TimedOp::Linear);
        let [tokens, _] = input.dims();
        let base = self.cpu_linear_kernel(weight, tokens);
        match lora {
            None => cpu::run_kernel(base, [input]),
            Some(LoraMatrices { down, up, scale }) => {
                cpu::run_kernel(cpu::LoraLinearKernel { base, scale }, [input, down, up])
            }
        }
    }

    /// The CPU's kernel for a weight. Its work on `tokens` tokens is added to any timings.
    pub(super) fn cpu_linear_kernel(
        &self,
        weight: &Matrix,
        tokens: usize,
    ) -> cpu::FrozenLinearKernel {
        let Backend::Cpu(settings) = self.backend else {
            panic!("only the CPU backend multiplies by a weight in host memory");
        };
        let gemm = if settings.uses_int16_gemm(weight.stored().encoding()) {
            GemmKind::Int16
        } else {
            GemmKind::Float
        };
        if let Some(timings) = &self.timings {
            let [out_features, in_features] = weight.dims();
            timings.count_multiply_adds(tokens * out_features * in_features, gemm);
        }
        cpu::FrozenLinearKernel {
            isa: settings.isa,
            weight: weight.clone(),
            gemm,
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
