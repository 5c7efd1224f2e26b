//! The CPU kernel for activation functions, alone or as the gate of a gated linear unit.

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2};

use super::bridge::CpuKernel;
use super::math::{FastMath, row};
use super::output::build_by_rows;
use crate::op_inputs::Activation;

/// The two values of the `IS_DERIVATIVE` parameters below.
const FUNCTION: bool = false;
const DERIVATIVE: bool = true;

/// Takes `[gate]` and computes `activation(gate)`, or takes `[gate, value]` and computes
/// `activation(gate) · value`.
#[derive(Debug)]
pub struct ActivationKernel {
    pub isa: Isa,
    pub activation: Activation,
}

/// The activation function at `x`, or its derivative there.
#[inline(always)]
fn evaluate<const IS_DERIVATIVE: bool>(math: FastMath, activation: Activation, x: f32) -> f32 {
    // Every activation is `sigmoid(u)` or `x · sigmoid(u)`, where `u` is a polynomial in `x`.
    let (u, du_dx) = match activation {
        Activation::GeluTanh => {
            let linear = Activation::GELU_LINEAR;
            let quadratic = Activation::GELU_CUBIC * x * x;
            (x * (linear + quadratic), linear + 3.0 * quadratic)
        }
        Activation::Silu | Activation::Sigmoid => (x, 1.0),
    };
    let sigmoid = math.sigmoid(u);
    let dsigmoid_dx = sigmoid * (1.0 - sigmoid) * du_dx;
    match (activation, IS_DERIVATIVE) {
        (Activation::Sigmoid, FUNCTION) => sigmoid,
        (Activation::Sigmoid, DERIVATIVE) => dsigmoid_dx,
        (Activation::Silu | Activation::GeluTanh, FUNCTION) => x * sigmoid,
        (Activation::Silu | Activation::GeluTanh, DERIVATIVE) => sigmoid + x * dsigmoid_dx,
    }
}

#[inline(always)]
fn evaluate_row<const IS_DERIVATIVE: bool>(
    math: FastMath,
    activation: Activation,
    gate: &[f32],
    output: &mut [f32],
) {
    for (output, &gate) in output.iter_mut().zip(gate) {
        *output = evaluate::<IS_DERIVATIVE>(math, activation, gate);
    }
}

impl ActivationKernel {
    /// The activation of `gate`, or its derivative, multiplied element by element by each of the
    /// `N` `factors`.
    fn evaluate_times<const IS_DERIVATIVE: bool, const N: usize>(
        &self,
        gate: ArrayView2<f32>,
        factors: [ArrayView2<f32>; N],
    ) -> Array2<f32> {
        use Activation::{GeluTanh, Sigmoid, Silu};

        build_by_rows(
            self.isa,
            gate.dim(),
            #[inline(always)]
            |token, output| {
                let gate = row(&gate, token);
                // Each arm passes a constant, so that each activation gets a loop of its own, with
                // no branch inside.
                FastMath::dispatch(
                    self.isa,
                    #[inline(always)]
                    |math| match self.activation {
                        Silu => evaluate_row::<IS_DERIVATIVE>(math, Silu, gate, output),
                        Sigmoid => evaluate_row::<IS_DERIVATIVE>(math, Sigmoid, gate, output),
                        GeluTanh => evaluate_row::<IS_DERIVATIVE>(math, GeluTanh, gate, output),
                    },
                );
                for matrix in &factors {
                    for (output, factor) in output.iter_mut().zip(row(matrix, token)) {
                        *output *= factor;
                    }
                }
            },
        )
    }
}

impl CpuKernel<1> for ActivationKernel {
    fn forward(&self, [gate]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        self.evaluate_times::<FUNCTION, 0>(gate, [])
    }

    fn backward(
        &self,
        [gate]: [ArrayView2<f32>; 1],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 1] {
        [self.evaluate_times::<DERIVATIVE, 1>(gate, [grad_output])]
    }
}

impl CpuKernel<2> for ActivationKernel {
    fn forward(&self, [gate, value]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.evaluate_times::<FUNCTION, 1>(gate, [value])
    }

    fn backward(
        &self,
        [gate, value]: [ArrayView2<f32>; 2],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let grad_gate =
            self.evaluate_times::<DERIVATIVE, 2>(gate, [value.view(), grad_output.view()]);
        let grad_value = self.evaluate_times::<FUNCTION, 1>(gate, [grad_output]);
        [grad_gate, grad_value]
    }
}
