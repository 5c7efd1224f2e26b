//! The CPU kernels for linear layers. Each computes `input · weightᵀ`.

use fulmen_formats::Matrix;
use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::bridge::CpuKernel;
use super::int16_gemm::{self, Int16Input};
use super::matmul::Gemm;
use super::matmul::RightOperand::{AsIs, Transposed};
use crate::backend::GemmKind;

/// A linear layer with a frozen weight. Takes `[input]`.
#[derive(Debug)]
pub struct FrozenLinearKernel {
    pub isa: Isa,
    /// `[out_features, in_features]`, in the checkpoint's encoding.
    pub weight: Matrix,
    /// The GEMM of the forward pass. The backward pass is always in `f32`.
    pub gemm: GemmKind,
}

impl CpuKernel<1> for FrozenLinearKernel {
    fn forward(&self, [input]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        match self.gemm {
            GemmKind::Float => self.isa.par_matmul(input, Transposed(&self.weight)),
            GemmKind::Int16 => {
                int16_gemm::linear(self.isa, &Int16Input::new(self.isa, input), &self.weight)
            }
        }
    }

    fn backward(&self, _: [ArrayView2<f32>; 1], grad_output: ArrayView2<f32>) -> [Array2<f32>; 1] {
        [self.isa.par_matmul(grad_output, AsIs(&self.weight))]
    }
}

/// Several frozen layers on one input, for inference.
///
/// The input is quantized once for all layers that multiply in integers. The threads also share the
/// strips of all layers, so none of them waits at the end of one layer for the others to finish it.
pub fn joined_linear(layers: &[FrozenLinearKernel], input: ArrayView2<f32>) -> Vec<Array2<f32>> {
    let int16_layer = layers
        .iter()
        .find(|layer| matches!(layer.gemm, GemmKind::Int16));
    let int16_input = int16_layer.map(|layer| Int16Input::new(layer.isa, input));
    let multiply = |layer: &FrozenLinearKernel| match (layer.gemm, &int16_input) {
        (GemmKind::Int16, Some(quantized)) => {
            int16_gemm::linear(layer.isa, quantized, &layer.weight)
        }
        _ => layer.forward([input]),
    };
    layers.par_iter().with_max_len(1).map(multiply).collect()
}

/// A frozen linear layer with a LoRA branch, which accumulates into the same output. Takes
/// `[input, lora_a, lora_b]`.
#[derive(Debug)]
pub struct LoraLinearKernel {
    pub base: FrozenLinearKernel,
    pub scale: f32,
}

impl LoraLinearKernel {
    /// `scale · input · lora_aᵀ`, of shape `[tokens, rank]`.
    fn low_rank(&self, input: ArrayView2<f32>, lora_a: ArrayView2<f32>) -> Array2<f32> {
        self.base.isa.par_matmul(input, Transposed(&lora_a)) * self.scale
    }
}

impl CpuKernel<3> for LoraLinearKernel {
    fn forward(&self, [input, lora_a, lora_b]: [ArrayView2<f32>; 3]) -> Array2<f32> {
        let isa = self.base.isa;
        let mut output = self.base.forward([input]);
        let low_rank = self.low_rank(input, lora_a);
        isa.par_matmul_add(low_rank.view(), Transposed(&lora_b), &mut output);
        output
    }

    fn backward(
        &self,
        [input, lora_a, lora_b]: [ArrayView2<f32>; 3],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 3] {
        let isa = self.base.isa;
        // The gradient of `input · lora_aᵀ`.
        let grad_low_rank = isa.par_matmul(grad_output, AsIs(&lora_b)) * self.scale;

        let [mut grad_input] = self.base.backward([input], grad_output);
        isa.par_matmul_add(grad_low_rank.view(), AsIs(&lora_a), &mut grad_input);
        let grad_a = isa.par_matmul(grad_low_rank.t(), AsIs(&input));
        let low_rank = self.low_rank(input, lora_a);
        let grad_b = isa.par_matmul(grad_output.t(), AsIs(&low_rank.view()));
        [grad_input, grad_a, grad_b]
    }
}

/// A linear layer whose weight gets a gradient. Takes `[input, weight]`.
#[derive(Debug)]
pub struct TrainedLinearKernel {
    pub isa: Isa,
}

impl CpuKernel<2> for TrainedLinearKernel {
    fn forward(&self, [input, weight]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.isa.par_matmul(input, Transposed(&weight))
    }

    fn backward(
        &self,
        [input, weight]: [ArrayView2<f32>; 2],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let grad_input = self.isa.par_matmul(grad_output, AsIs(&weight));
        let grad_weight = self.isa.par_matmul(grad_output.t(), AsIs(&input));
        [grad_input, grad_weight]
    }
}
