//! The modules that layers are built from. Fields are named as in the checkpoints.

mod attention;
mod delta_net;
mod linear;
mod table;

use std::cell::RefCell;

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, Ops};

pub(crate) use attention::{Attention, AttentionStyle};
pub(crate) use delta_net::GatedDeltaNet;
pub use linear::{InputSums, Linear};
pub(crate) use table::Table;

use crate::Checkpoint;
use crate::model::Names;

/// Fetches the tensors under one prefix of a checkpoint, whose names and shapes have been checked.
pub(crate) struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub ops: &'a Ops,
    pub prefix: String,
    /// Where the parameters are listed, if all weights are to be trained.
    pub trained: Option<&'a RefCell<Names>>,
}

impl Loader<'_> {
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.checkpoint.values(&format!("{}{name}", self.prefix))
    }

    /// A tensor in its stored shape, with the values that the forward pass uses.
    pub fn parameter<const D: usize>(&self, name: &str) -> Param<Tensor<D>> {
        self.parameter_of(name, self.values(name))
    }

    pub fn parameter_of<const D: usize>(&self, name: &str, values: Vec<f32>) -> Param<Tensor<D>> {
        let name = format!("{}{name}", self.prefix);
        let tensor = self.ops.tensor(
            values,
            std::array::from_fn(|axis| self.checkpoint.tensor(&name).0.shape[axis]),
        );
        let Some(names) = self.trained else {
            return Param::from_tensor(tensor);
        };
        let parameter = Param::from_tensor(tensor.autodiff());
        names.borrow_mut().insert(parameter.id, name);
        parameter
    }

    pub fn norm(&self, name: &str) -> RmsNorm {
        RmsNorm::new(
            self.parameter(&format!("{name}.weight")),
            self.checkpoint.config().rms_norm_eps,
        )
    }

    /// A norm over runs of `size` whose gain is one number, and is not stored.
    pub fn fixed_norm(&self, size: usize, gain: f32, epsilon: f32) -> RmsNorm {
        RmsNorm::new(
            Param::from_tensor(self.ops.tensor(vec![gain; size], [size])),
            epsilon,
        )
    }

    pub fn linear(&self, name: &str) -> Linear {
        let trained = self
            .trained
            .map(|_| self.parameter(&format!("{name}.weight")));
        let name = format!("{}{name}", self.prefix);
        let matrix = self.checkpoint.matrix(&format!("{name}.weight")).clone();
        Linear::new(name, matrix, trained, self.ops)
    }
}

#[derive(Debug, Module)]
pub(crate) struct RmsNorm {
    gain: Param<Tensor<1>>,
    epsilon: f32,
}

impl RmsNorm {
    pub fn new(gain: Param<Tensor<1>>, epsilon: f32) -> Self {
        Self { gain, epsilon }
    }

    pub fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        ops.rms_norm(input, &self.gain.val(), self.epsilon)
    }
}

#[derive(Debug, Module)]
pub(crate) struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(skip)]
    activation: Activation,
}

impl Mlp {
    pub fn load(loader: &Loader, activation: Activation) -> Self {
        Self::new(
            ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"].map(|name| loader.linear(name)),
            activation,
        )
    }

    pub fn new([gate_proj, up_proj, down_proj]: [Linear; 3], activation: Activation) -> Self {
        Self {
            gate_proj,
            up_proj,
            down_proj,
            activation,
        }
    }

    pub fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        let (gate, up) = (
            self.gate_proj.forward(input.clone(), ops),
            self.up_proj.forward(input, ops),
        );
        self.down_proj
            .forward(ops.gated(self.activation, gate, up), ops)
    }

    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        [&mut self.gate_proj, &mut self.up_proj, &mut self.down_proj].into_iter()
    }
}
