//! The causal depthwise convolution, fused with its SiLU, for inference.
//!
//! Training uses the reference implementation, whose few ops cost little.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::GpuBuffer;
use super::gated::sigmoid;
use super::launch::{block_dim, elementwise_grid};

/// Each thread computes one of the `count` output values.
#[cube(launch)]
fn conv_kernel(
    input: &[f32],
    history: &[f32],
    taps: &[f32],
    windows: &[u32],
    output: &mut [f32],
    count: usize,
    channels: usize,
    #[comptime] kernel_size: usize,
) {
    if ABSOLUTE_POS < count {
        let token = ABSOLUTE_POS / channels;
        let channel = ABSOLUTE_POS % channels;
        let mut sum = 0.0f32;
        for tap in 0..kernel_size {
            let row = windows[token * kernel_size + tap] as usize;
            let weight = taps[tap * channels + channel];
            // The first `kernel_size - 1` row numbers refer to `history`, and the rest to `input`.
            if row + 1 < kernel_size {
                sum += weight * history[row * channels + channel];
            } else {
                sum += weight * input[(row + 1 - kernel_size) * channels + channel];
            }
        }
        output[ABSOLUTE_POS] = sum * sigmoid(sum);
    }
}

/// Convolves each channel over a token and its predecessors, and applies SiLU.
///
/// # Shapes
/// - `input`: `[tokens, channels]`; returns the same shape
/// - `taps`: `[kernel_size, channels]`, the convolution's weights
/// - `history`: `[kernel_size - 1, channels]`, the last inputs of the previous forward pass
/// - `windows`: `[tokens, kernel_size]`, the row that each tap multiplies. Rows are numbered
///   through `history` and then through `input`.
pub fn conv_silu(
    input: Tensor<2>,
    taps: &Tensor<2>,
    history: Tensor<2>,
    windows: &[usize],
) -> Tensor<2> {
    let [tokens, channels] = input.dims();
    let [kernel_size, _] = taps.dims();
    let windows = GpuBuffer::from_indices(windows.iter().copied(), &input.device());
    let input = GpuBuffer::from_tensor(&input);
    let history = GpuBuffer::from_tensor(&history);
    let taps = GpuBuffer::from_tensor(taps);
    let output = input.new_empty([tokens, channels]);
    conv_kernel::launch(
        input.client(),
        elementwise_grid(input.num_elements()),
        block_dim(),
        input.as_arg(),
        history.as_arg(),
        taps.as_arg(),
        windows.as_arg(),
        output.as_arg(),
        input.num_elements(),
        channels,
        kernel_size,
    );
    output.to_tensor()
}
