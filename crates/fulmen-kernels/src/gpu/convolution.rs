//! The causal convolution with its SiLU. Training uses the plain one, whose few ops cost little.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::{Buffer, cubes_over, units};
use super::rows::sigmoid;

#[cube(launch)]
fn conv_kernel(
    input: &[f32],
    history: &[f32],
    taps: &[f32],
    windows: &[u32],
    output: &mut [f32],
    count: usize,
    channels: usize,
    #[comptime] kernel: usize,
) {
    if ABSOLUTE_POS < count {
        let (token, channel) = (ABSOLUTE_POS / channels, ABSOLUTE_POS % channels);
        let mut sum = 0.0f32;
        for tap in 0..kernel {
            let (row, weight) = (
                windows[token * kernel + tap] as usize,
                taps[tap * channels + channel],
            );
            if row + 1 < kernel {
                sum += weight * history[row * channels + channel];
            } else {
                sum += weight * input[(row + 1 - kernel) * channels + channel];
            }
        }
        output[ABSOLUTE_POS] = sum * sigmoid(sum);
    }
}

/// `windows` has each token's rows under its taps, counting the history first.
pub fn conv_silu(
    input: Tensor<2>,
    taps: &Tensor<2>,
    history: Tensor<2>,
    windows: &[usize],
) -> Tensor<2> {
    let (shape, kernel, windows) = (
        input.dims(),
        taps.dims()[0],
        Buffer::of_indices(windows.iter().copied(), &input.device()),
    );
    let [input, history, taps] = [&input, &history, taps].map(Buffer::of);
    let output = input.blank(shape);
    conv_kernel::launch(
        input.client(),
        cubes_over(input.count()),
        units(),
        input.argument(),
        history.argument(),
        taps.argument(),
        windows.argument(),
        output.argument(),
        input.count(),
        shape[1],
        kernel,
    );
    output.tensor()
}
