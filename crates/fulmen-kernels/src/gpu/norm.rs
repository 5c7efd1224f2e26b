//! RMS normalization, with one launch for the forward pass and one for the backward pass.
//!
//! A *surplus* block is a thread block past the last task, which exists only because a large launch
//! grid is a rectangle.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{THREADS, block_dim, grid};
use super::sum::block_sum;

/// Each thread block (a CubeCL cube) takes one vector `x` of `width` values. With
/// `r = 1 / sqrt(mean(x²) + epsilon)`, it writes to `output`:
///
/// ```text
/// forward:   y  = x·r·gain
/// backward:  dx = r·(gain·dy − x·r²·mean(x·gain·dy))
/// ```
#[cube(launch)]
fn norm_kernel(
    input: &[f32],
    gain: &[f32],
    grad_output: &[f32],
    output: &mut [f32],
    vector_count: usize,
    width: usize,
    epsilon: f32,
    #[comptime] is_backward: bool,
) {
    let mut scratch = Shared::<[f32]>::new_slice(THREADS);
    let thread = UNIT_POS as usize;
    // A surplus block repeats the last vector, since every thread must reach each barrier.
    let start = min(CUBE_POS, vector_count - 1) * width;
    let mut sum_of_squares = 0.0f32;
    // This starts as the thread's part of sum(x·gain·dy), and becomes r²·mean(x·gain·dy).
    let mut projection = 0.0f32;
    for i in range_stepped(thread, width, THREADS) {
        sum_of_squares += input[start + i] * input[start + i];
        if is_backward {
            projection += input[start + i] * gain[i] * grad_output[start + i];
        }
    }
    let inverse_rms =
        1.0 / f32::sqrt(block_sum(sum_of_squares, &mut scratch) / width as f32 + epsilon);
    if is_backward {
        projection = block_sum(projection, &mut scratch) / width as f32 * inverse_rms * inverse_rms;
    }
    for i in range_stepped(thread, width, THREADS) {
        if is_backward {
            output[start + i] =
                inverse_rms * (gain[i] * grad_output[start + i] - input[start + i] * projection);
        } else {
            output[start + i] = input[start + i] * inverse_rms * gain[i];
        }
    }
}

/// Normalizes each vector of `width` consecutive values, such as a token or one of its heads, and
/// multiplies it by `gain`. The gain gets no gradient.
///
/// # Shapes
/// - `input`: `[tokens, a multiple of width]`; returns the same shape
/// - `gain`: `[width]`
pub fn rms_norm(input: Tensor<2>, gain: &Tensor<1>, epsilon: f32) -> Tensor<2> {
    let saved_input = GpuBuffer::from_tensor(&input);
    let gain = GpuBuffer::from_tensor(gain);
    let output = launch_norm(&saved_input, &gain, epsilon, None);
    with_backward([input], output, move |grad_output| {
        [launch_norm(
            &saved_input,
            &gain,
            epsilon,
            Some(&grad_output),
        )]
    })
}

/// Returns the gradient of `input` if there is a `grad_output`, and otherwise the norm's output.
fn launch_norm(
    input: &GpuBuffer,
    gain: &GpuBuffer,
    epsilon: f32,
    grad_output: Option<&GpuBuffer>,
) -> GpuBuffer {
    let output = input.new_empty(input.dims());
    let width = gain.num_elements();
    let vector_count = input.num_elements() / width;
    let is_backward = grad_output.is_some();
    norm_kernel::launch(
        input.client(),
        grid(vector_count),
        block_dim(),
        input.as_arg(),
        gain.as_arg(),
        // The forward pass does not read this argument, so any buffer will do.
        grad_output.unwrap_or(input).as_arg(),
        output.as_arg(),
        vector_count,
        width,
        epsilon,
        is_backward,
    );
    output
}
