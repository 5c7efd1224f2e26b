//! Rounding the input of a linear layer to FP8, which with FP8 weights is known as W8A8.
//!
//! A GPU that multiplies in FP8 needs both operands in that format. Any other device can round the
//! input in the same way and multiply as usual, which shows what that rounding costs.

use burn::tensor::Tensor;
use fulmen_formats::{Encoding, Matrix, Scaling, largest_magnitude};
use rayon::prelude::*;

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
use crate::timings::TimedOp;

/// How the inputs of linear layers with FP8 weights are rounded. Other layers are not affected.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum ActivationFormat {
    /// To FP8 where the device then multiplies in FP8, and otherwise as for any other weight.
    #[default]
    Auto,
    /// As for any other weight: to `bf16` on tensor cores, and elsewhere not at all.
    Bf16,
    /// To FP8, on any device.
    Fp8,
}

/// Whether an FP8 matrix has one scale along each row, or several. Other matrices give `None`.
pub fn fp8_scaling(matrix: &Matrix) -> Option<Scaling> {
    if matrix.stored().encoding() != Encoding::F8_E4M3 {
        return None;
    }
    let [_, in_features] = matrix.dims();
    match matrix.scales() {
        Some((_, [_, tile_columns])) if tile_columns < in_features => Some(Scaling::Block),
        _ => Some(Scaling::Channel),
    }
}

impl Ops {
    /// A copy that rounds the inputs of the FP8 weights that it loads to `activations`.
    pub fn with_activations(&self, activations: ActivationFormat) -> Self {
        self.with_settings(&|ops| ops.activations = activations)
    }

    /// The setting of [`with_activations`](Self::with_activations).
    pub fn activations(&self) -> ActivationFormat {
        self.activations
    }

    /// Whether tensor cores multiply by FP8 weights with such scales as they are stored.
    pub fn multiplies_in_fp8(&self, scaling: Scaling) -> bool {
        self.backend.has_fp8_tensor_cores()
            && self.runs_fused_kernels()
            && scaling == Scaling::Channel
            && self.activations != ActivationFormat::Bf16
    }

    /// Whether the inputs of FP8 weights with such scales are rounded to FP8.
    pub fn rounds_to_fp8(&self, scaling: Scaling) -> bool {
        self.activations == ActivationFormat::Fp8 || self.multiplies_in_fp8(scaling)
    }

    /// How many of a token's input features share a scale, if this weight's input is rounded to
    /// FP8. As in vLLM, they are the features whose weights share a scale.
    pub fn fp8_group_size(&self, matrix: &Matrix) -> Option<usize> {
        let scaling = fp8_scaling(matrix)?;
        let [_, in_features] = matrix.dims();
        let group_size = match matrix.scales() {
            Some((_, [_, tile_columns])) => tile_columns.min(in_features),
            None => in_features,
        };
        self.rounds_to_fp8(scaling).then_some(group_size)
    }

    /// Rounds each value to an FP8 code times a scale. Each `group_size` consecutive values of a
    /// token share a scale, which gives the largest of them the largest code. No gradient flows
    /// through the rounding.
    ///
    /// # Shapes
    /// - `input`: `[tokens, width]`; returns the same shape
    pub fn round_to_fp8(&self, input: Tensor<2>, group_size: usize) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Linear);
        let shape = input.dims();
        let mut values = match self.backend {
            Backend::Reference => self.read_within_pass(input),
            Backend::Cpu(_) => cpu::HostTensor::new(input).values().to_vec(),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => return crate::gpu::round_to_fp8(&input, group_size),
        };
        let [_, width] = shape;
        values.par_chunks_mut(width).for_each(|token| {
            for group in token.chunks_mut(group_size) {
                round_group(group);
            }
        });
        self.tensor(values, shape)
    }
}

fn round_group(group: &mut [f32]) {
    let fp8 = Encoding::F8_E4M3;
    // A group of zeros still needs a scale that can be divided by.
    let scale = (largest_magnitude(group) / fp8.limit()).max(f32::MIN_POSITIVE);
    for value in group.iter_mut() {
        *value /= scale;
    }
    let codes = fp8.encode(group);
    fp8.decode(&codes, 0, group);
    for value in group {
        *value *= scale;
    }
}
