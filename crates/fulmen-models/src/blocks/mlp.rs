//! The gated MLP.

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, Ops};

use super::linear::Linear;
use super::loader::WeightLoader;

/// `down_proj(activation(gate_proj(x)) * up_proj(x))`
#[derive(Debug, Module)]
pub(crate) struct Mlp {
    pub gate_proj: Linear,
    pub up_proj: Linear,
    pub down_proj: Linear,
    #[module(skip)]
    pub activation: Activation,
}

impl Mlp {
    pub fn load(loader: &WeightLoader, activation: Activation) -> Self {
        Self {
            gate_proj: loader.linear("mlp.gate_proj"),
            up_proj: loader.linear("mlp.up_proj"),
            down_proj: loader.linear("mlp.down_proj"),
            activation,
        }
    }

    /// Takes and returns `[tokens, hidden]`.
    pub fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        let gate = self.gate_proj.forward(input.clone(), ops);
        let up = self.up_proj.forward(input, ops);
        let gated = ops.gated(self.activation, gate, up);
        self.down_proj.forward(gated, ops)
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        vec![&mut self.gate_proj, &mut self.up_proj, &mut self.down_proj]
    }
}
