use ndarray::{Array2, ArrayView2};

use super::Isa;
use super::bridge::Kernel;
use super::math::{Math, row};
use super::output::map_rows;
use crate::Activation;

/// Its inputs are the gate and, if there is one, the value.
#[derive(Debug)]
pub struct Gated {
    pub isa: Isa,
    pub activation: Activation,
}

/// The activation and its derivative at `x`.
#[inline(always)]
fn activate(math: Math, activation: Activation, x: f32) -> [f32; 2] {
    let (argument, slope) = match activation {
        Activation::GeluTanh => {
            let (linear, cubic) = (Activation::GELU_LINEAR, Activation::GELU_CUBIC * x * x);
            (x * (linear + cubic), linear + 3.0 * cubic)
        }
        Activation::Silu | Activation::Sigmoid => (x, 1.0),
    };
    let open = math.sigmoid(argument);
    let opening = open * (1.0 - open) * slope;
    if activation == Activation::Sigmoid {
        [open, opening]
    } else {
        [x * open, open + x * opening]
    }
}

impl Gated {
    /// The activation of `gate`, or with `ORDER` 1 its derivative, times each of the `factors`.
    fn product<const ORDER: usize, const N: usize>(
        &self,
        gate: ArrayView2<f32>,
        factors: [ArrayView2<f32>; N],
    ) -> Array2<f32> {
        map_rows(
            self.isa,
            gate.dim(),
            #[inline(always)]
            |token, output| {
                let gate = row(&gate, token);
                // Each arm's loop is compiled for its own activation.
                Math::of(
                    self.isa,
                    #[inline(always)]
                    |math| match self.activation {
                        Activation::Silu => fill::<ORDER>(math, Activation::Silu, gate, output),
                        Activation::Sigmoid => {
                            fill::<ORDER>(math, Activation::Sigmoid, gate, output)
                        }
                        Activation::GeluTanh => {
                            fill::<ORDER>(math, Activation::GeluTanh, gate, output)
                        }
                    },
                );
                for factors in &factors {
                    output
                        .iter_mut()
                        .zip(row(factors, token))
                        .for_each(|(output, factor)| *output *= factor);
                }
            },
        )
    }
}

#[inline(always)]
fn fill<const ORDER: usize>(math: Math, activation: Activation, gate: &[f32], output: &mut [f32]) {
    for (output, &gate) in output.iter_mut().zip(gate) {
        *output = activate(math, activation, gate)[ORDER];
    }
}

impl Kernel<1> for Gated {
    fn forward(&self, [gate]: [ArrayView2<f32>; 1]) -> Array2<f32> {
        self.product::<0, 0>(gate, [])
    }

    fn backward(
        &self,
        [gate]: [ArrayView2<f32>; 1],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 1] {
        [self.product::<1, 1>(gate, [upstream])]
    }
}

impl Kernel<2> for Gated {
    fn forward(&self, [gate, value]: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.product::<0, 1>(gate, [value])
    }

    fn backward(
        &self,
        [gate, value]: [ArrayView2<f32>; 2],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        [
            self.product::<1, 2>(gate, [value.view(), upstream.view()]),
            self.product::<0, 1>(gate, [upstream]),
        ]
    }
}
