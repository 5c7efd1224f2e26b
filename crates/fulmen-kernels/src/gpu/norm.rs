//! RMS normalization with its backward pass, and layer normalization for inference.
//!
//! With `x` a vector of `width` values, `r = 1 / sqrt(mean(x²) + epsilon)`, and `dX` the gradient
//! of `X`:
//!
//! ```text
//! y     = x·r·gain
//! dx    = r·(gain·dy − x·r²·mean(x·gain·dy))
//! dgain = Σ over all vectors of x·r·dy
//! ```
//!
//! A thread loads a few adjacent values at once, which here are called a *piece*. A *surplus* block
//! is a thread block past the last task, which exists only because a large launch grid is a
//! rectangle.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{THREADS, block_dim, elementwise_grid, grid, vector_width};
use super::sum::{ROWS_PER_THREAD, block_sum, group_sum, lane_sum, sum_rows};

/// A thread takes at least this many pieces of a vector, so that a block takes several heads.
const MIN_THREAD_PIECES: usize = 4;

/// Each group of `group_size` threads computes `y` for one vector, which has `pieces` pieces.
#[cube(launch)]
fn norm_kernel<N: Size>(
    input: &[Vector<f32, N>],
    gain: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    vector_count: usize,
    epsilon: f32,
    #[comptime] pieces: usize,
    #[comptime] group_size: usize,
) {
    let mut scratch = Shared::<[f32]>::new_slice(THREADS);
    let member = UNIT_POS as usize % group_size;
    let width = (pieces * N::value()) as f32;
    // A surplus group reads the last vector, since every thread must reach each barrier.
    let vector = (CUBE_POS * THREADS + UNIT_POS as usize) / group_size;
    let start = min(vector, vector_count - 1) * pieces;
    let mut squares = Vector::<f32, N>::new(0.0f32);
    for i in range_stepped(member, pieces, group_size) {
        let x = input[start + i];
        squares += x * x;
    }
    let sum_of_squares = group_sum(lane_sum(squares), &mut scratch, group_size);
    let inverse_rms = 1.0 / f32::sqrt(sum_of_squares / width + epsilon);
    if vector < vector_count {
        for i in range_stepped(member, pieces, group_size) {
            output[start + i] = input[start + i] * Vector::new(inverse_rms) * gain[i];
        }
    }
}

/// Each group of `group_size` threads computes `dx` for one vector, which has `pieces` pieces, and
/// stores its `r` in `inverse_rms_by_vector`.
#[cube(launch)]
fn norm_grad_input_kernel<N: Size>(
    input: &[Vector<f32, N>],
    gain: &[Vector<f32, N>],
    grad_output: &[Vector<f32, N>],
    grad_input: &mut [Vector<f32, N>],
    inverse_rms_by_vector: &mut [f32],
    vector_count: usize,
    epsilon: f32,
    #[comptime] pieces: usize,
    #[comptime] group_size: usize,
) {
    let mut scratch = Shared::<[f32]>::new_slice(THREADS);
    let member = UNIT_POS as usize % group_size;
    let width = (pieces * N::value()) as f32;
    // A surplus group reads the last vector, since every thread must reach each barrier.
    let vector = (CUBE_POS * THREADS + UNIT_POS as usize) / group_size;
    let start = min(vector, vector_count - 1) * pieces;
    let mut squares = Vector::<f32, N>::new(0.0f32);
    let mut products = Vector::<f32, N>::new(0.0f32);
    for i in range_stepped(member, pieces, group_size) {
        let x = input[start + i];
        squares += x * x;
        products += x * gain[i] * grad_output[start + i];
    }
    let sum_of_squares = group_sum(lane_sum(squares), &mut scratch, group_size);
    let sum_of_products = group_sum(lane_sum(products), &mut scratch, group_size);
    let inverse_rms = 1.0 / f32::sqrt(sum_of_squares / width + epsilon);
    // r²·mean(x·gain·dy)
    let projection = sum_of_products / width * inverse_rms * inverse_rms;
    if vector < vector_count {
        for i in range_stepped(member, pieces, group_size) {
            let along_input = input[start + i] * Vector::new(projection);
            grad_input[start + i] =
                (gain[i] * grad_output[start + i] - along_input) * Vector::new(inverse_rms);
        }
        if member == 0 {
            inverse_rms_by_vector[vector] = inverse_rms;
        }
    }
}

/// Each thread computes one of the `count` values of `partial_sums`, which is `[groups, width]`:
/// one value of `dgain` over `ROWS_PER_THREAD` vectors.
#[cube(launch)]
fn norm_grad_gain_kernel(
    input: &[f32],
    grad_output: &[f32],
    inverse_rms_by_vector: &[f32],
    partial_sums: &mut [f32],
    count: usize,
    vector_count: usize,
    width: usize,
) {
    if ABSOLUTE_POS < count {
        let column = ABSOLUTE_POS % width;
        let first_vector = ABSOLUTE_POS / width * ROWS_PER_THREAD;
        let end_vector = min(first_vector + ROWS_PER_THREAD, vector_count);
        let mut sum = 0.0f32;
        for vector in first_vector..end_vector {
            let index = vector * width + column;
            sum += input[index] * inverse_rms_by_vector[vector] * grad_output[index];
        }
        partial_sums[ABSOLUTE_POS] = sum;
    }
}

/// Normalizes each vector of `width` consecutive values, such as a token or one of its heads, and
/// multiplies it by `gain`.
///
/// # Shapes
/// - `input`: `[tokens, a multiple of width]`; returns the same shape
/// - `gain`: `[width]`
pub fn rms_norm(input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
    let operands = NormOperands {
        input: GpuBuffer::from_tensor(&input),
        gain: GpuBuffer::from_tensor(gain),
        epsilon,
    };
    let output = operands.forward();
    if gain.is_autodiff() {
        let inputs = [input, gain.clone().unsqueeze()];
        with_backward(inputs, output, move |grad_output| {
            let (grad_input, inverse_rms) = operands.grad_input(&grad_output);
            [grad_input, operands.grad_gain(&grad_output, &inverse_rms)]
        })
    } else {
        with_backward([input], output, move |grad_output| {
            let (grad_input, _) = operands.grad_input(&grad_output);
            [grad_input]
        })
    }
}

/// The inputs of an RMS norm, which are also all that is saved for the backward pass.
struct NormOperands {
    input: GpuBuffer,
    gain: GpuBuffer,
    epsilon: f32,
}

impl NormOperands {
    fn width(&self) -> usize {
        self.gain.num_elements()
    }

    fn vector_count(&self) -> usize {
        self.input.num_elements() / self.width()
    }

    /// The values in a piece.
    fn lanes(&self) -> usize {
        vector_width(self.width())
    }

    fn pieces(&self) -> usize {
        self.width() / self.lanes()
    }

    /// The threads that share a vector.
    fn group_size(&self) -> usize {
        let threads = self.pieces().div_ceil(MIN_THREAD_PIECES);
        threads.next_power_of_two().min(THREADS)
    }

    fn forward(&self) -> GpuBuffer {
        let output = self.input.new_empty(self.input.dims());
        norm_kernel::launch(
            self.input.client(),
            elementwise_grid(self.vector_count() * self.group_size()),
            block_dim(),
            self.lanes(),
            self.input.as_arg(),
            self.gain.as_arg(),
            output.as_arg(),
            self.vector_count(),
            self.epsilon,
            self.pieces(),
            self.group_size(),
        );
        output
    }

    /// Returns the gradient of the input, and each vector's `r`.
    fn grad_input(&self, grad_output: &GpuBuffer) -> (GpuBuffer, GpuBuffer) {
        let grad_input = self.input.new_empty(self.input.dims());
        let inverse_rms = self.input.new_empty([self.vector_count()]);
        norm_grad_input_kernel::launch(
            self.input.client(),
            elementwise_grid(self.vector_count() * self.group_size()),
            block_dim(),
            self.lanes(),
            self.input.as_arg(),
            self.gain.as_arg(),
            grad_output.as_arg(),
            grad_input.as_arg(),
            inverse_rms.as_arg(),
            self.vector_count(),
            self.epsilon,
            self.pieces(),
            self.group_size(),
        );
        (grad_input, inverse_rms)
    }

    /// Returns the gradient of the gain, `[1, width]`.
    fn grad_gain(&self, grad_output: &GpuBuffer, inverse_rms: &GpuBuffer) -> GpuBuffer {
        let groups = self.vector_count().div_ceil(ROWS_PER_THREAD);
        let partial_sums = self.input.new_empty([groups, self.width()]);
        norm_grad_gain_kernel::launch(
            self.input.client(),
            elementwise_grid(partial_sums.num_elements()),
            block_dim(),
            self.input.as_arg(),
            grad_output.as_arg(),
            inverse_rms.as_arg(),
            partial_sums.as_arg(),
            partial_sums.num_elements(),
            self.vector_count(),
            self.width(),
        );
        sum_rows(partial_sums)
    }
}

/// Each thread block normalizes one row.
#[cube(launch)]
fn layer_norm_kernel(
    input: &[f32],
    gain: &[f32],
    bias: &[f32],
    output: &mut [f32],
    rows: usize,
    width: usize,
    epsilon: f32,
) {
    let mut scratch = Shared::<[f32]>::new_slice(THREADS);
    let thread = UNIT_POS as usize;
    // A surplus block repeats the last row, since every thread must reach each barrier.
    let start = min(CUBE_POS, rows - 1) * width;
    let mut sum = 0.0f32;
    for i in range_stepped(thread, width, THREADS) {
        sum += input[start + i];
    }
    let mean = block_sum(sum, &mut scratch) / width as f32;
    // The variance takes a loop of its own, since mean(x²) − mean(x)² loses precision.
    let mut sum_of_squares = 0.0f32;
    for i in range_stepped(thread, width, THREADS) {
        let centred = input[start + i] - mean;
        sum_of_squares += centred * centred;
    }
    let inverse_deviation =
        1.0 / f32::sqrt(block_sum(sum_of_squares, &mut scratch) / width as f32 + epsilon);
    for i in range_stepped(thread, width, THREADS) {
        output[start + i] = (input[start + i] - mean) * inverse_deviation * gain[i] + bias[i];
    }
}

/// `(x − mean(x)) / sqrt(variance(x) + epsilon) · gain + bias` for each row `x`, for inference.
///
/// # Shapes
/// - `input`: `[tokens, width]`; returns the same shape
/// - `gain`, `bias`: `[width]`
pub fn layer_norm(
    input: &Tensor<2>,
    gain: &Tensor<1>,
    bias: &Tensor<1>,
    epsilon: f32,
) -> Tensor<2> {
    let [rows, width] = input.dims();
    let input = GpuBuffer::from_tensor(input);
    let gain = GpuBuffer::from_tensor(gain);
    let bias = GpuBuffer::from_tensor(bias);
    let output = input.new_empty([rows, width]);
    layer_norm_kernel::launch(
        input.client(),
        grid(rows),
        block_dim(),
        input.as_arg(),
        gain.as_arg(),
        bias.as_arg(),
        output.as_arg(),
        rows,
        width,
        epsilon,
    );
    output.to_tensor()
}
