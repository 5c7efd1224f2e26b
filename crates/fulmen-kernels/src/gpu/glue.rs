//! The small steps between the large ops, for inference.
//!
//! Burn's versions write in place if a buffer has one owner, and that count races with the device's thread. So a
//! request could need a variant that no warm-up had compiled. These always write to a new buffer.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::{Buffer, cubes_over, units};
use super::rows::sigmoid;

#[cube(launch)]
fn add_kernel(left: &[f32], right: &[f32], output: &mut [f32], count: usize) {
    if ABSOLUTE_POS < count {
        output[ABSOLUTE_POS] = left[ABSOLUTE_POS] + right[ABSOLUTE_POS];
    }
}

pub fn add(left: &Tensor<2>, right: &Tensor<2>) -> Tensor<2> {
    let [left, right] = [left, right].map(Buffer::of);
    let output = left.blank(left.dims());
    add_kernel::launch(
        left.client(),
        cubes_over(left.count()),
        units(),
        left.argument(),
        right.argument(),
        output.argument(),
        output.count(),
    );
    output.tensor()
}

#[cube(launch)]
fn scale_kernel(
    input: &[f32],
    output: &mut [f32],
    count: usize,
    factor: f32,
    #[comptime] is_cap: bool,
) {
    if ABSOLUTE_POS < count {
        let mut value = input[ABSOLUTE_POS];
        if is_cap {
            value = f32::tanh(value / factor);
        }
        output[ABSOLUTE_POS] = value * factor;
    }
}

/// `input · factor`, or if that `is_cap`, `tanh(input / factor) · factor`.
pub fn scale(input: &Tensor<2>, factor: f32, is_cap: bool) -> Tensor<2> {
    let input = Buffer::of(input);
    let output = input.blank(input.dims());
    scale_kernel::launch(
        input.client(),
        cubes_over(input.count()),
        units(),
        input.argument(),
        output.argument(),
        output.count(),
        factor,
        is_cap,
    );
    output.tensor()
}

#[cube(launch)]
fn delta_gates_kernel(
    step: &[f32],
    strength: &[f32],
    bias: &[f32],
    rates: &[f32],
    log_decay: &mut [f32],
    beta: &mut [f32],
    count: usize,
    heads: usize,
) {
    if ABSOLUTE_POS < count {
        let biased = step[ABSOLUTE_POS] + bias[ABSOLUTE_POS % heads];
        let softplus = max(biased, 0.0f32) + f32::log1p(f32::exp(-f32::abs(biased)));
        log_decay[ABSOLUTE_POS] = softplus * rates[ABSOLUTE_POS % heads];
        beta[ABSOLUTE_POS] = sigmoid(strength[ABSOLUTE_POS]);
    }
}

pub fn delta_gates(by_token: [&Tensor<2>; 2], by_head: [&Tensor<1>; 2]) -> [Tensor<2>; 2] {
    let ([step, strength], [bias, rates]) = (by_token.map(Buffer::of), by_head.map(Buffer::of));
    let [log_decay, beta] = [(); 2].map(|()| step.blank(step.dims()));
    delta_gates_kernel::launch(
        step.client(),
        cubes_over(step.count()),
        units(),
        step.argument(),
        strength.argument(),
        bias.argument(),
        rates.argument(),
        log_decay.argument(),
        beta.argument(),
        beta.count(),
        step.dims()[1],
    );
    [log_decay.tensor(), beta.tensor()]
}
