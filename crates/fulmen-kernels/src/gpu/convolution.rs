//! The causal depthwise convolution, fused with its SiLU, and its backward pass.
//!
//! With `z` the convolution's result before SiLU, and `dX` the gradient of `X`:
//!
//! ```text
//! z[t]         = Σ over taps of weight[tap]·padded[windows[t, tap]]
//! dz           = dy·silu'(z)
//! dpadded[r]   = Σ over the (t, tap) with windows[t, tap] = r of weight[tap]·dz[t]
//! dweight[tap] = Σ over t of padded[windows[t, tap]]·dz[t]
//! ```
//!
//! `padded` is the history followed by the input. In every kernel, neighbouring threads take
//! neighbouring channels. Each sum is gathered by one thread, in a fixed order and without atomics,
//! so the gradients are the same on each run.

use burn::tensor::{DType, Tensor};
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::gated::activate_each;
use super::launch::{block_dim, elementwise_grid, vector_width};
use super::sum::{ROWS_PER_THREAD, sum_rows};
use crate::Activation;

/// One value or vector of the padded input, whose first `history_len` rows are those of `history`.
#[cube]
fn padded_value<T: CubePrimitive>(
    input: &[T],
    history: &[T],
    row: usize,
    channel: usize,
    channels: usize,
    history_len: usize,
) -> T {
    if row < history_len {
        history[row * channels + channel]
    } else {
        input[(row - history_len) * channels + channel]
    }
}

/// Each thread computes one of the `count` vectors of `silu(z)`, or of `dz` if `is_backward`.
/// `channels` counts vectors too.
#[cube(launch)]
fn conv_kernel<N: Size>(
    input: &[Vector<f32, N>],
    history: &[Vector<f32, N>],
    taps: &[Vector<f32, N>],
    windows: &[u32],
    grad_output: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    count: usize,
    channels: usize,
    history_len: usize,
    #[comptime] kernel_size: usize,
    #[comptime] is_backward: bool,
) {
    if ABSOLUTE_POS < count {
        let token = ABSOLUTE_POS / channels;
        let channel = ABSOLUTE_POS % channels;
        let mut sum = Vector::<f32, N>::new(0.0f32);
        #[unroll]
        for tap in 0..kernel_size {
            let row = windows[token * kernel_size + tap] as usize;
            sum += taps[tap * channels + channel]
                * padded_value(input, history, row, channel, channels, history_len);
        }
        let mut result = activate_each(sum, Activation::Silu, is_backward);
        if is_backward {
            result *= grad_output[ABSOLUTE_POS];
        }
        output[ABSOLUTE_POS] = result;
    }
}

/// Each thread computes one of the `count` vectors of the input's gradient. `channels` counts
/// vectors too. [`Readers`] describes `reader_starts` and `readers`.
#[cube(launch)]
fn conv_grad_input_kernel<N: Size>(
    grad_conv: &[Vector<f32, N>],
    taps: &[Vector<f32, N>],
    reader_starts: &[u32],
    readers: &[u32],
    grad_input: &mut [Vector<f32, N>],
    count: usize,
    channels: usize,
    #[comptime] kernel_size: usize,
) {
    if ABSOLUTE_POS < count {
        let token = ABSOLUTE_POS / channels;
        let channel = ABSOLUTE_POS % channels;
        let start = reader_starts[token] as usize;
        let end = reader_starts[token + 1] as usize;
        let mut sum = Vector::<f32, N>::new(0.0f32);
        for reader in start..end {
            let position = readers[reader] as usize;
            let output_token = position / kernel_size;
            let tap = position % kernel_size;
            sum += taps[tap * channels + channel] * grad_conv[output_token * channels + channel];
        }
        grad_input[ABSOLUTE_POS] = sum;
    }
}

/// Each thread computes one of the `count` values of `partial_sums`, which is
/// `[groups, kernel_size, channels]`: one weight's gradient over `ROWS_PER_THREAD` tokens.
#[cube(launch)]
fn conv_grad_weight_kernel(
    input: &[f32],
    history: &[f32],
    windows: &[u32],
    grad_conv: &[f32],
    partial_sums: &mut [f32],
    count: usize,
    tokens: usize,
    channels: usize,
    history_len: usize,
    #[comptime] kernel_size: usize,
) {
    if ABSOLUTE_POS < count {
        let channel = ABSOLUTE_POS % channels;
        let tap = ABSOLUTE_POS / channels % kernel_size;
        let first_token = ABSOLUTE_POS / channels / kernel_size * ROWS_PER_THREAD;
        let end_token = min(first_token + ROWS_PER_THREAD, tokens);
        let mut sum = 0.0f32;
        for token in first_token..end_token {
            let row = windows[token * kernel_size + tap] as usize;
            sum += grad_conv[token * channels + channel]
                * padded_value(input, history, row, channel, channels, history_len);
        }
        partial_sums[ABSOLUTE_POS] = sum;
    }
}

/// Each thread copies one of the `count` values of the given `rows` of the padded input.
#[cube(launch)]
fn conv_history_kernel(
    input: &[f32],
    history: &[f32],
    rows: &[u32],
    output: &mut [f32],
    count: usize,
    channels: usize,
    history_len: usize,
) {
    if ABSOLUTE_POS < count {
        let row = rows[ABSOLUTE_POS / channels] as usize;
        let channel = ABSOLUTE_POS % channels;
        output[ABSOLUTE_POS] = padded_value(input, history, row, channel, channels, history_len);
    }
}

/// Convolves each channel over a token and its predecessors, and applies SiLU. `history` gets no
/// gradient.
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
    let saved_input = GpuBuffer::from_tensor(&input);
    let operands = ConvOperands {
        windows: upload_beside(&saved_input, windows),
        input: saved_input,
        history: GpuBuffer::from_tensor(&history),
        taps: GpuBuffer::from_tensor(taps),
    };
    let output = operands.convolve(None);
    let windows = windows.to_vec();
    if taps.is_autodiff() {
        with_backward([input, taps.clone()], output, move |grad_output| {
            let grad_conv = operands.convolve(Some(&grad_output));
            let grad_input = operands.grad_input(&grad_conv, &windows);
            [grad_input, operands.grad_weight(&grad_conv)]
        })
    } else {
        with_backward([input], output, move |grad_output| {
            let grad_conv = operands.convolve(Some(&grad_output));
            [operands.grad_input(&grad_conv, &windows)]
        })
    }
}

/// Copies `rows`, which are numbered through `history` and then through `input`, to a new history.
/// No gradient flows through it.
pub fn next_conv_history(input: &Tensor<2>, history: &Tensor<2>, rows: &[usize]) -> Tensor<2> {
    let [history_len, channels] = history.dims();
    let input = GpuBuffer::from_tensor(input);
    let history = GpuBuffer::from_tensor(history);
    let output = input.new_empty([rows.len(), channels]);
    let rows = upload_beside(&input, rows);
    conv_history_kernel::launch(
        input.client(),
        elementwise_grid(output.num_elements()),
        block_dim(),
        input.as_arg(),
        history.as_arg(),
        rows.as_arg(),
        output.as_arg(),
        output.num_elements(),
        channels,
        history_len,
    );
    output.to_tensor()
}

/// Uploads `indices` to the device of `matrix`.
fn upload_beside(matrix: &GpuBuffer, indices: &[usize]) -> GpuBuffer {
    GpuBuffer::from_indices(indices.iter().copied(), &matrix.to_tensor::<2>().device())
}

/// The arguments of [`conv_silu`] on the device. The backward pass computes `z` again from them.
struct ConvOperands {
    input: GpuBuffer,
    history: GpuBuffer,
    taps: GpuBuffer,
    windows: GpuBuffer,
}

impl ConvOperands {
    /// Returns `dz` if there is a `grad_output`, and otherwise `silu(z)`.
    fn convolve(&self, grad_output: Option<&GpuBuffer>) -> GpuBuffer {
        let [kernel_size, channels] = self.taps.dims();
        let output = self.input.new_empty(self.input.dims());
        let lanes = vector_width(channels);
        let count = output.num_elements() / lanes;
        conv_kernel::launch(
            self.input.client(),
            elementwise_grid(count),
            block_dim(),
            lanes,
            self.input.as_arg(),
            self.history.as_arg(),
            self.taps.as_arg(),
            self.windows.as_arg(),
            // The forward pass does not read this argument, so any buffer will do.
            grad_output.unwrap_or(&self.input).as_arg(),
            output.as_arg(),
            count,
            channels / lanes,
            kernel_size - 1,
            kernel_size,
            grad_output.is_some(),
        );
        output
    }

    /// The gradient of the input, from `dz`.
    fn grad_input(&self, grad_conv: &GpuBuffer, windows: &[usize]) -> GpuBuffer {
        let [kernel_size, channels] = self.taps.dims();
        let readers = Readers::new(windows, kernel_size);
        let starts = upload_beside(&self.input, &readers.starts);
        let positions = upload_beside(&self.input, &readers.positions);
        let grad_input = self.input.new_empty(self.input.dims());
        let lanes = vector_width(channels);
        let count = grad_input.num_elements() / lanes;
        conv_grad_input_kernel::launch(
            self.input.client(),
            elementwise_grid(count),
            block_dim(),
            lanes,
            grad_conv.as_arg(),
            self.taps.as_arg(),
            starts.as_arg(),
            positions.as_arg(),
            grad_input.as_arg(),
            count,
            channels / lanes,
            kernel_size,
        );
        grad_input
    }

    /// The gradient of the taps, from `dz`.
    fn grad_weight(&self, grad_conv: &GpuBuffer) -> GpuBuffer {
        let [kernel_size, channels] = self.taps.dims();
        let [tokens, _] = self.input.dims();
        let groups = tokens.div_ceil(ROWS_PER_THREAD);
        let partial_sums = self.input.new_empty([groups, kernel_size * channels]);
        conv_grad_weight_kernel::launch(
            self.input.client(),
            elementwise_grid(partial_sums.num_elements()),
            block_dim(),
            self.input.as_arg(),
            self.history.as_arg(),
            self.windows.as_arg(),
            grad_conv.as_arg(),
            partial_sums.as_arg(),
            partial_sums.num_elements(),
            tokens,
            channels,
            kernel_size - 1,
            kernel_size,
        );
        sum_rows(partial_sums).view([kernel_size, channels], DType::F32)
    }
}

/// The inverse of `windows`: for each token, the positions in that table that read its input. A
/// token shortly before a fork of the tree is read in every branch that follows.
struct Readers {
    /// Token `t` has `positions[starts[t]..starts[t + 1]]`.
    starts: Vec<usize>,
    positions: Vec<usize>,
}

impl Readers {
    fn new(windows: &[usize], kernel_size: usize) -> Self {
        let history_len = kernel_size - 1;
        let tokens = windows.len() / kernel_size;
        // The readers of the history come first, and belong to no token.
        let mut positions: Vec<usize> = (0..windows.len()).collect();
        positions.sort_by_key(|&position| windows[position]);
        let starts = (history_len..=history_len + tokens)
            .map(|row| positions.partition_point(|&position| windows[position] < row))
            .collect();
        Self { starts, positions }
    }
}
