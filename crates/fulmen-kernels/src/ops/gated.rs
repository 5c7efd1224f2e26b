use burn::tensor::Tensor;
use burn::tensor::activation::{sigmoid, silu};

use crate::timings::Op;
use crate::{Ops, cpu};

/// The function applied to a gate.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Activation {
    /// `x · sigmoid(x)`
    Silu,
    /// GELU's tanh approximation.
    GeluTanh,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
}

impl Activation {
    /// The tanh GELU is `x · sigmoid(LINEAR · x + CUBIC · x³)`, as `(1 + tanh u) / 2 = sigmoid(2u)`.
    pub(crate) const GELU_LINEAR: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    pub(crate) const GELU_CUBIC: f32 = Self::GELU_LINEAR * 0.044715;
}

impl Ops {
    /// `activation(gate) · value`, for two tensors of one shape.
    pub fn gated(&self, activation: Activation, gate: Tensor<2>, value: Tensor<2>) -> Tensor<2> {
        let _timer = self.time(Op::Gated);
        if let Some(isa) = self.tuned {
            return cpu::apply(cpu::Gated { isa, activation }, [gate, value]);
        }
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            return crate::gpu::gated(activation, gate, Some(value));
        }
        self.activate(activation, gate) * value
    }

    /// `activation(gate)`.
    pub fn activate(&self, activation: Activation, gate: Tensor<2>) -> Tensor<2> {
        let _timer = self.time(Op::Gated);
        if let Some(isa) = self.tuned {
            return cpu::apply(cpu::Gated { isa, activation }, [gate]);
        }
        #[cfg(feature = "gpu")]
        if self.is_gpu {
            return crate::gpu::gated(activation, gate, None);
        }
        match activation {
            Activation::Silu => silu(gate),
            Activation::Sigmoid => sigmoid(gate),
            Activation::GeluTanh => {
                let slope =
                    gate.clone().square() * Activation::GELU_CUBIC + Activation::GELU_LINEAR;
                gate.clone() * sigmoid(gate * slope)
            }
        }
    }
}
