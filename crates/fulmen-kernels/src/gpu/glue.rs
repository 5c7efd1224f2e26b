//! The small elementwise ops between the large ops, for inference. Each thread computes one value.
//!
//! Burn's versions of these ops write in place if a buffer has a single owner, and the count of
//! owners races with the device's thread. So a request could need a kernel variant that no warm-up
//! had compiled. The kernels here always write to a new buffer.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::GpuBuffer;
use super::gated::sigmoid;
use super::launch::{block_dim, elementwise_grid};

#[cube(launch)]
fn add_kernel(left: &[f32], right: &[f32], output: &mut [f32], count: usize) {
    if ABSOLUTE_POS < count {
        output[ABSOLUTE_POS] = left[ABSOLUTE_POS] + right[ABSOLUTE_POS];
    }
}

/// The sum of two tensors of the same shape.
pub fn add(left: &Tensor<2>, right: &Tensor<2>) -> Tensor<2> {
    let left = GpuBuffer::from_tensor(left);
    let right = GpuBuffer::from_tensor(right);
    let output = left.new_empty(left.dims());
    add_kernel::launch(
        left.client(),
        elementwise_grid(left.num_elements()),
        block_dim(),
        left.as_arg(),
        right.as_arg(),
        output.as_arg(),
        output.num_elements(),
    );
    output.to_tensor()
}

#[cube(launch)]
fn add_bias_kernel(input: &[f32], bias: &[f32], output: &mut [f32], count: usize, width: usize) {
    if ABSOLUTE_POS < count {
        output[ABSOLUTE_POS] = input[ABSOLUTE_POS] + bias[ABSOLUTE_POS % width];
    }
}

/// Adds `bias`, which is `[width]`, to each row of `input`.
pub fn add_bias(input: &Tensor<2>, bias: &Tensor<1>) -> Tensor<2> {
    let [rows, width] = input.dims();
    let input = GpuBuffer::from_tensor(input);
    let bias = GpuBuffer::from_tensor(bias);
    let output = input.new_empty([rows, width]);
    add_bias_kernel::launch(
        input.client(),
        elementwise_grid(input.num_elements()),
        block_dim(),
        input.as_arg(),
        bias.as_arg(),
        output.as_arg(),
        output.num_elements(),
        width,
    );
    output.to_tensor()
}

#[cube(launch)]
fn standardize_kernel(
    input: &[f32],
    means: &[f32],
    scales: &[f32],
    output: &mut [f32],
    count: usize,
    width: usize,
) {
    if ABSOLUTE_POS < count {
        let column = ABSOLUTE_POS % width;
        output[ABSOLUTE_POS] = (input[ABSOLUTE_POS] - means[column]) * scales[column];
    }
}

/// `(row − means) · scales` for each row of `input`. `means` and `scales` are `[width]`.
pub fn standardize(input: &Tensor<2>, means: &Tensor<1>, scales: &Tensor<1>) -> Tensor<2> {
    let [rows, width] = input.dims();
    let input = GpuBuffer::from_tensor(input);
    let means = GpuBuffer::from_tensor(means);
    let scales = GpuBuffer::from_tensor(scales);
    let output = input.new_empty([rows, width]);
    standardize_kernel::launch(
        input.client(),
        elementwise_grid(input.num_elements()),
        block_dim(),
        input.as_arg(),
        means.as_arg(),
        scales.as_arg(),
        output.as_arg(),
        output.num_elements(),
        width,
    );
    output.to_tensor()
}

#[cube(launch)]
fn scale_kernel(
    input: &[f32],
    output: &mut [f32],
    count: usize,
    factor: f32,
    #[comptime] is_soft_cap: bool,
) {
    if ABSOLUTE_POS < count {
        let mut value = input[ABSOLUTE_POS];
        if is_soft_cap {
            value = f32::tanh(value / factor);
        }
        output[ABSOLUTE_POS] = value * factor;
    }
}

/// `input · factor`
pub fn scale(input: &Tensor<2>, factor: f32) -> Tensor<2> {
    launch_scale(input, factor, false)
}

/// `tanh(input / cap) · cap`
pub fn soft_cap(input: &Tensor<2>, cap: f32) -> Tensor<2> {
    launch_scale(input, cap, true)
}

fn launch_scale(input: &Tensor<2>, factor: f32, is_soft_cap: bool) -> Tensor<2> {
    let input = GpuBuffer::from_tensor(input);
    let output = input.new_empty(input.dims());
    scale_kernel::launch(
        input.client(),
        elementwise_grid(input.num_elements()),
        block_dim(),
        input.as_arg(),
        output.as_arg(),
        output.num_elements(),
        factor,
        is_soft_cap,
    );
    output.to_tensor()
}

#[cube(launch)]
fn delta_gates_kernel(
    dt: &[f32],
    beta_logits: &[f32],
    dt_bias: &[f32],
    decay_rates: &[f32],
    log_decay: &mut [f32],
    beta: &mut [f32],
    count: usize,
    heads: usize,
) {
    if ABSOLUTE_POS < count {
        let biased = dt[ABSOLUTE_POS] + dt_bias[ABSOLUTE_POS % heads];
        // This form of ln(1 + exp(x)) cannot overflow.
        let softplus = max(biased, 0.0f32) + f32::log1p(f32::exp(-f32::abs(biased)));
        log_decay[ABSOLUTE_POS] = softplus * decay_rates[ABSOLUTE_POS % heads];
        beta[ABSOLUTE_POS] = sigmoid(beta_logits[ABSOLUTE_POS]);
    }
}

/// The two gates of the gated delta rule: `log_decay = softplus(dt + dt_bias) · decay_rates`, and
/// `beta = sigmoid(beta_logits)`. Returns them in that order.
///
/// # Shapes
/// - `dt`, `beta_logits` and both results: `[tokens, heads]`
/// - `dt_bias`, `decay_rates`: `[heads]`
pub fn delta_gates(
    dt: &Tensor<2>,
    beta_logits: &Tensor<2>,
    dt_bias: &Tensor<1>,
    decay_rates: &Tensor<1>,
) -> [Tensor<2>; 2] {
    let [tokens, heads] = dt.dims();
    let dt = GpuBuffer::from_tensor(dt);
    let beta_logits = GpuBuffer::from_tensor(beta_logits);
    let dt_bias = GpuBuffer::from_tensor(dt_bias);
    let decay_rates = GpuBuffer::from_tensor(decay_rates);
    let log_decay = dt.new_empty([tokens, heads]);
    let beta = dt.new_empty([tokens, heads]);
    delta_gates_kernel::launch(
        dt.client(),
        elementwise_grid(dt.num_elements()),
        block_dim(),
        dt.as_arg(),
        beta_logits.as_arg(),
        dt_bias.as_arg(),
        decay_rates.as_arg(),
        log_decay.as_arg(),
        beta.as_arg(),
        beta.num_elements(),
        heads,
    );
    [log_decay.to_tensor(), beta.to_tensor()]
}
