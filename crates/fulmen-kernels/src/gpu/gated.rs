//! Activations and gated activations, such as SwiGLU's `silu(gate) · value`, with their gradients.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid, vector_width};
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

/// [`activate`] for each value of a vector.
#[cube]
pub fn activate_each<N: Size>(
    x: Vector<f32, N>,
    #[comptime] activation: Activation,
    #[comptime] is_derivative: bool,
) -> Vector<f32, N> {
    let mut result = Vector::<f32, N>::empty();
    #[unroll]
    for lane in 0..N::value() {
        result.insert(lane, activate(x.extract(lane), activation, is_derivative));
    }
    result
}

/// Each thread computes one of the `count` vectors. `value` is read only if `has_value`.
#[cube(launch)]
fn gated_kernel<N: Size>(
    gate: &[Vector<f32, N>],
    value: &[Vector<f32, N>],
    output: &mut [Vector<f32, N>],
    count: usize,
    #[comptime] activation: Activation,
    #[comptime] has_value: bool,
) {
    if ABSOLUTE_POS < count {
        let mut result = activate_each(gate[ABSOLUTE_POS], activation, false);
        if has_value {
            result *= value[ABSOLUTE_POS];
        }
        output[ABSOLUTE_POS] = result;
    }
}

/// Each thread computes one of the `count` vectors of both gradients. Without `has_value`, it uses
/// neither `value` nor `grad_value`.
#[cube(launch)]
fn gated_backward_kernel<N: Size>(
    gate: &[Vector<f32, N>],
    value: &[Vector<f32, N>],
    grad_output: &[Vector<f32, N>],
    grad_gate: &mut [Vector<f32, N>],
    grad_value: &mut [Vector<f32, N>],
    count: usize,
    #[comptime] activation: Activation,
    #[comptime] has_value: bool,
) {
    if ABSOLUTE_POS < count {
        let x = gate[ABSOLUTE_POS];
        let gradient = grad_output[ABSOLUTE_POS];
        let mut result = activate_each(x, activation, true) * gradient;
        if has_value {
            result *= value[ABSOLUTE_POS];
            grad_value[ABSOLUTE_POS] = activate_each(x, activation, false) * gradient;
        }
        grad_gate[ABSOLUTE_POS] = result;
    }
}

/// `activation(gate) · value`, or `activation(gate)` if there is no `value`. All tensors have the
/// same shape.
pub fn gated(activation: Activation, gate: Tensor<2>, value: Option<Tensor<2>>) -> Tensor<2> {
    let operands = GatedOperands {
        activation,
        gate: GpuBuffer::from_tensor(&gate),
        value: value.as_ref().map(GpuBuffer::from_tensor),
    };
    let output = operands.forward();
    match value {
        Some(value) => with_backward([gate, value], output, move |grad_output| {
            operands.backward(&grad_output)
        }),
        None => with_backward([gate], output, move |grad_output| {
            let [grad_gate, _] = operands.backward(&grad_output);
            [grad_gate]
        }),
    }
}

/// The inputs of [`gated`], which are also all that is saved for the backward pass.
struct GatedOperands {
    activation: Activation,
    gate: GpuBuffer,
    value: Option<GpuBuffer>,
}

impl GatedOperands {
    /// The kernels always take a value. Without one they do not read it, so any buffer will do.
    fn value_arg(&self) -> BufferArg {
        self.value.as_ref().unwrap_or(&self.gate).as_arg()
    }

    fn forward(&self) -> GpuBuffer {
        let output = self.gate.new_empty(self.gate.dims());
        let lanes = vector_width(self.gate.dims()[1]);
        let count = output.num_elements() / lanes;
        gated_kernel::launch(
            output.client(),
            elementwise_grid(count),
            block_dim(),
            lanes,
            self.gate.as_arg(),
            self.value_arg(),
            output.as_arg(),
            count,
            self.activation,
            self.value.is_some(),
        );
        output
    }

    /// Returns the gradients of the gate and of the value. Without a value, the second is unfilled.
    fn backward(&self, grad_output: &GpuBuffer) -> [GpuBuffer; 2] {
        let grad_gate = self.gate.new_empty(self.gate.dims());
        let grad_value = self.gate.new_empty(self.gate.dims());
        let lanes = vector_width(self.gate.dims()[1]);
        let count = grad_gate.num_elements() / lanes;
        gated_backward_kernel::launch(
            grad_gate.client(),
            elementwise_grid(count),
            block_dim(),
            lanes,
            self.gate.as_arg(),
            self.value_arg(),
            grad_output.as_arg(),
            grad_gate.as_arg(),
            grad_value.as_arg(),
            count,
            self.activation,
            self.value.is_some(),
        );
        [grad_gate, grad_value]
    }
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
