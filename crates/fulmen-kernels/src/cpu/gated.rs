use ndarray::{Array2, ArrayView2};

use super::Isa;
use super::bridge::Kernel;
use super::math::{row, sigmoid};
use crate::Activation;

/// Its inputs are the gate and the value.
#[derive(Debug)]
pub struct Gated {
    pub isa: Isa,
    pub activation: Activation,
}

/// The activation and its derivative at `x`.
#[inline(always)]
fn activate(activation: Activation, x: f32) -> (f32, f32) {
    let (linear, cubic) = match activation {
        Activation::GeluTanh => (Activation::GELU_LINEAR, Activation::GELU_CUBIC),
        Activation::Silu | Activation::Sigmoid => (1.0, 0.0),
    };
    let open = sigmoid(x * (linear + cubic * x * x));
    let opening = open * (1.0 - open) * (linear + 3.0 * cubic * x * x);
    if activation == Activation::Sigmoid { (open, opening) } else { (x * open, open + x * opening) }
}

impl Kernel<2> for Gated {
    fn forward(&self, [gate, value]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        let activation = self.activation;
        self.isa.map_rows(
            gate.dim(),
            #[inline(always)]
            |token, output| {
                for ((output, &gate), value) in
                    output.iter_mut().zip(row(&gate, token)).zip(row(&value, token))
                {
                    *output = activate(activation, gate).0 * value;
                }
            },
        )
    }

    fn backward(&self, [gate, value]: [ArrayView2<f32>; 2], upstream: ArrayView2<f32>) -> [Array2<f32>; 2] {
        let activation = self.activation;
        let gate_gradient = self.isa.map_rows(
            gate.dim(),
            #[inline(always)]
            |token, gradient| {
                let factors = row(&value, token).iter().zip(row(&upstream, token));
                for ((gradient, &gate), (value, upstream)) in
                    gradient.iter_mut().zip(row(&gate, token)).zip(factors)
                {
                    *gradient = activate(activation, gate).1 * value * upstream;
                }
            },
        );
        [gate_gradient, self.forward([gate.view(), upstream.view()])]
    }
}
