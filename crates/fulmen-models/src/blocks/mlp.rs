//! The gated MLP.

use burn::module::Module;
use fulmen_kernels::{Activation, Activations, InputFormat, LinearInput, Ops};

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
        let [gate_proj, up_proj] = loader.joined_linears(["mlp.gate_proj", "mlp.up_proj"]);
        Self {
            gate_proj,
            up_proj,
            down_proj: loader.linear("mlp.down_proj"),
            activation,
        }
    }

    pub fn input_format(&self) -> InputFormat {
        self.gate_proj.input_format() | self.up_proj.input_format()
    }

    /// Takes and returns `[tokens, hidden]`.
    pub fn forward(&self, input: LinearInput, ops: &Ops) -> Activations {
        let layers = [(&self.gate_proj, None), (&self.up_proj, None)];
        let [gate, up] = Linear::project_all(layers, input, ops);
        let gated = ops.gated_input(self.activation, gate, up, self.down_proj.input_format());
        self.down_proj.project(gated, ops)
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        vec![&mut self.gate_proj, &mut self.up_proj, &mut self.down_proj]
    }
}
