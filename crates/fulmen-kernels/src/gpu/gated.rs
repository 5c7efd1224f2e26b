//! Activations and gated activations, such as SwiGLU's `silu(gate) · value`, with their gradients.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};
use crate::Activation;

/// `1 / sqrt(2π)`, the density of the standard normal distribution at 0.
const PEAK_NORMAL_DENSITY: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0;

/// `1 / (1 + e⁻ˣ)`. The function is flat beyond ±60, and the argument is clamped there so that the
/// exponential stays finite.
#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + f32::exp(-clamp(x, -60.0f32, 60.0f32)))
}

/// The activation at `x`, or its derivative there.
///
/// With `u = linear·x + cubic·x³`, both SiLU and the tanh GELU are `x·sigmoid(u)`. For SiLU and for
/// the plain sigmoid, `u` is `x`.
#[cube]
fn activate(x: f32, #[comptime] activation: Activation, #[comptime] is_derivative: bool) -> f32 {
    let linear = comptime!(if activation == Activation::GeluTanh {
        Activation::GELU_LINEAR
    } else {
        1.0
    });
    let cubic = comptime!(if activation == Activation::GeluTanh {
        Activation::GELU_CUBIC
    } else {
        0.0
    });
    let u = x * (x * x * cubic + linear);
    let sigma = sigmoid(u);
    // The derivative of sigmoid(u) by x is sigmoid(u)·sigmoid(−u)·du/dx.
    let sigma_derivative = sigma * sigmoid(-u) * (3.0 * x * x * cubic + linear);
    if comptime!(activation == Activation::Sigmoid) {
        if is_derivative {
            sigma_derivative
        } else {
            sigma
        }
    } else if is_derivative {
        sigma + x * sigma_derivative
    } else {
        x * sigma
    }
}

/// Each thread computes one of the `count` values. Only the first `factor_count` factors are read.
#[cube(launch)]
fn gated_kernel(
    gate: &[f32],
    first_factor: &[f32],
    second_factor: &[f32],
    output: &mut [f32],
    count: usize,
    #[comptime] activation: Activation,
    #[comptime] is_derivative: bool,
    #[comptime] factor_count: usize,
) {
    if ABSOLUTE_POS < count {
        let mut result = activate(gate[ABSOLUTE_POS], activation, is_derivative);
        if comptime!(factor_count > 0) {
            result *= first_factor[ABSOLUTE_POS];
        }
        if comptime!(factor_count > 1) {
            result *= second_factor[ABSOLUTE_POS];
        }
        output[ABSOLUTE_POS] = result;
    }
}

/// `activation(gate) · value`, or `activation(gate)` if there is no `value`. All tensors have the
/// same shape.
pub fn gated(activation: Activation, gate: Tensor<2>, value: Option<Tensor<2>>) -> Tensor<2> {
    let saved_gate = GpuBuffer::from_tensor(&gate);
    let Some(value) = value else {
        let output = activation_times(activation, &saved_gate, &[]);
        return with_backward([gate], output, move |grad_output| {
            [derivative_times(activation, &saved_gate, &[&grad_output])]
        });
    };
    let saved_value = GpuBuffer::from_tensor(&value);
    let output = activation_times(activation, &saved_gate, &[&saved_value]);
    with_backward([gate, value], output, move |grad_output| {
        let grad_gate = derivative_times(activation, &saved_gate, &[&grad_output, &saved_value]);
        let grad_value = activation_times(activation, &saved_gate, &[&grad_output]);
        [grad_gate, grad_value]
    })
}

/// `activation(gate)` times up to two `factors`, elementwise.
fn activation_times(activation: Activation, gate: &GpuBuffer, factors: &[&GpuBuffer]) -> GpuBuffer {
    launch_gated(activation, false, gate, factors)
}

/// The activation's derivative at `gate` times up to two `factors`, elementwise.
fn derivative_times(activation: Activation, gate: &GpuBuffer, factors: &[&GpuBuffer]) -> GpuBuffer {
    launch_gated(activation, true, gate, factors)
}

fn launch_gated(
    activation: Activation,
    is_derivative: bool,
    gate: &GpuBuffer,
    factors: &[&GpuBuffer],
) -> GpuBuffer {
    let output = gate.new_empty(gate.dims());
    // The kernel always takes two factors. `gate` stands in for any that it does not read.
    let first_factor = factors.first().copied().unwrap_or(gate);
    let second_factor = factors.get(1).copied().unwrap_or(gate);
    gated_kernel::launch(
        gate.client(),
        elementwise_grid(gate.num_elements()),
        block_dim(),
        gate.as_arg(),
        first_factor.as_arg(),
        second_factor.as_arg(),
        output.as_arg(),
        output.num_elements(),
        activation,
        is_derivative,
        factors.len(),
    );
    output
}

/// This is generic because `f32::erf` would name an unstable function of Rust's standard library.
#[cube]
fn error_function<F: Float>(x: F) -> F {
    F::erf(x)
}

/// Each thread computes one of the `count` values of the exact GELU, or of its input's gradient if
/// `is_backward`.
#[cube(launch)]
fn gelu_kernel(
    input: &[f32],
    grad_output: &[f32],
    output: &mut [f32],
    count: usize,
    #[comptime] is_backward: bool,
) {
    if ABSOLUTE_POS < count {
        let x = input[ABSOLUTE_POS];
        let probability = 0.5 * (1.0 + error_function::<f32>(x * FRAC_1_SQRT_2));
        if is_backward {
            let density = f32::exp(-x * x / 2.0) * PEAK_NORMAL_DENSITY;
            output[ABSOLUTE_POS] = grad_output[ABSOLUTE_POS] * (probability + x * density);
        } else {
            output[ABSOLUTE_POS] = x * probability;
        }
    }
}

/// The exact GELU, `x·Φ(x)`, where `Φ` is the standard normal distribution function.
///
/// On a GPU, Burn's own `gelu` would give the gradient of the tanh approximation.
pub fn gelu(input: Tensor<2>) -> Tensor<2> {
    let saved_input = GpuBuffer::from_tensor(&input);
    let output = launch_gelu(&saved_input, None);
    with_backward([input], output, move |grad_output| {
        [launch_gelu(&saved_input, Some(&grad_output))]
    })
}

/// Returns the gradient of `input` if there is a `grad_output`, and otherwise the GELU.
fn launch_gelu(input: &GpuBuffer, grad_output: Option<&GpuBuffer>) -> GpuBuffer {
    let output = input.new_empty(input.dims());
    gelu_kernel::launch(
        input.client(),
        elementwise_grid(input.num_elements()),
        block_dim(),
        input.as_arg(),
        // The forward pass does not read this argument, so any buffer will do.
        grad_output.unwrap_or(input).as_arg(),
        output.as_arg(),
        output.num_elements(),
        grad_output.is_some(),
    );
    output
}
