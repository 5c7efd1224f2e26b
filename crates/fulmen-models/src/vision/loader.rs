//! Builds a tower's parameters and linear layers from its weights.
//!
//! An `mmproj` file is the separate GGUF file in which llama.cpp keeps a model's vision tower (its
//! image encoder). Every tower's tensors have that format's names, wherever they came from.

use burn::module::Param;
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::Ops;

use super::config::VisionConfig;
use super::weights::VisionWeights;
use crate::blocks::Linear;

/// Loads the tensors under one prefix of an `mmproj` file's names onto a device.
pub(super) struct TowerLoader<'a> {
    weights: &'a VisionWeights,
    ops: &'a Ops,
    prefix: String,
}

impl<'a> TowerLoader<'a> {
    pub fn new(weights: &'a VisionWeights, ops: &'a Ops) -> Self {
        Self {
            weights,
            ops,
            prefix: String::new(),
        }
    }

    pub fn config(&self) -> &VisionConfig {
        &self.weights.config
    }

    /// Calls `load` for each of the tower's layers, with a loader for that layer's prefix.
    pub fn layers<T>(&self, load: impl Fn(&TowerLoader) -> T) -> Vec<T> {
        let mut layers = Vec::new();
        for index in 0..self.config().layer_count {
            let loader = TowerLoader {
                prefix: format!("v.blk.{index}."),
                ..*self
            };
            layers.push(load(&loader));
        }
        layers
    }

    pub fn matrix(&self, name: &str) -> Matrix {
        self.weights
            .matrix(&format!("{}{name}", self.prefix))
            .clone()
    }

    pub fn vector(&self, name: &str) -> Param<Tensor<1>> {
        self.vector_from(self.matrix(name).to_f32())
    }

    pub fn vector_from(&self, values: Vec<f32>) -> Param<Tensor<1>> {
        let shape = [values.len()];
        Param::from_tensor(self.ops.tensor(values, shape))
    }

    pub fn linear(&self, name: &str) -> Linear {
        self.linear_from(name, self.matrix(&format!("{name}.weight")))
    }

    pub fn linear_from(&self, name: &str, weight: Matrix) -> Linear {
        Linear::new(format!("{}{name}", self.prefix), weight, self.ops)
    }
}
