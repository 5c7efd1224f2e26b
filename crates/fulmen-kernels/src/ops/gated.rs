//! Activation functions, alone or as the gate of a gated linear unit.

use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, sigmoid, silu};

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
use crate::op_inputs::Activation;
use crate::timings::TimedOp;

impl Ops {
    /// `activation(gate) · value` element by element, for two tensors of the same shape.
    pub fn gated(&self, activation: Activation, gate: Tensor<2>, value: Tensor<2>) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Gated);
        match self.backend {
            Backend::Reference => reference_activation(activation, gate) * value,
            Backend::Cpu(settings) => {
                let kernel = cpu::ActivationKernel {
                    isa: settings.isa,
                    activation,
                };
                cpu::run_kernel(kernel, [gate, value])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::gated(activation, gate, Some(value)),
        }
    }

    /// `activation(input)` element by element.
    pub fn activate(&self, activation: Activation, input: Tensor<2>) -> Tensor<2> {
        let _timer = self.start_timer(TimedOp::Gated);
        match self.backend {
            Backend::Reference => reference_activation(activation, input),
            Backend::Cpu(settings) => {
                let kernel = cpu::ActivationKernel {
                    isa: settings.isa,
                    activation,
                };
                cpu::run_kernel(kernel, [input])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::gated(activation, input, None),
        }
    }

    /// The exact GELU, `x · (1 + erf(x / √2)) / 2`, element by element.
    pub fn gelu(&self, input: Tensor<2>) -> Tensor<2> {
        match self.backend {
            Backend::Reference | Backend::Cpu(_) => gelu(input),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::gelu(input),
        }
    }
}

fn reference_activation(activation: Activation, x: Tensor<2>) -> Tensor<2> {
    match activation {
        Activation::Silu => silu(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::GeluTanh => {
            let factor = x.clone().square() * Activation::GELU_CUBIC + Activation::GELU_LINEAR;
            x.clone() * sigmoid(x * factor)
        }
    }
}
