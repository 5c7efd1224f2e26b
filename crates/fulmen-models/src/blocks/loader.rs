//! Builds parameters, norms and linear layers from a checkpoint's tensors.

use std::cell::RefCell;
use std::collections::HashMap;

use burn::module::{Param, ParamId};
use burn::tensor::Tensor;
use fulmen_kernels::Ops;

use super::linear::Linear;
use super::rms_norm::RmsNorm;
use crate::tensor_store::TensorStore;

/// The tensor name of each trainable parameter.
pub(crate) type ParameterNames = HashMap<ParamId, String>;

/// Loads the tensors under one prefix onto a device. The tensors' names and shapes have been
/// checked.
pub(crate) struct WeightLoader<'a> {
    pub tensors: &'a TensorStore,
    pub ops: &'a Ops,
    /// What precedes every name, such as `layers.3.`.
    pub prefix: String,
    pub rms_norm_eps: f32,
    /// Set for full fine-tuning. Every loaded parameter is then trainable, and its name is added to
    /// this map.
    pub trainable_names: Option<&'a RefCell<ParameterNames>>,
}

impl WeightLoader<'_> {
    /// Whether the model is being loaded for full fine-tuning.
    pub fn is_trainable(&self) -> bool {
        self.trainable_names.is_some()
    }

    /// A tensor's values as the forward pass uses them.
    pub fn values(&self, name: &str) -> Vec<f32> {
        self.tensors.values(&self.full_name(name))
    }

    /// A tensor in its stored shape, with the values that the forward pass uses.
    pub fn parameter<const D: usize>(&self, name: &str) -> Param<Tensor<D>> {
        self.parameter_with_values(name, self.values(name))
    }

    /// A tensor in its stored shape, with its stored values and no conversion.
    pub fn unconverted_parameter<const D: usize>(&self, name: &str) -> Param<Tensor<D>> {
        let values = self.tensors.matrix(&self.full_name(name)).to_f32();
        self.parameter_with_values(name, values)
    }

    pub fn norm(&self, name: &str) -> RmsNorm {
        let gain = self.parameter(&format!("{name}.weight"));
        RmsNorm::new(gain, self.rms_norm_eps)
    }

    /// A norm over runs of `size` values whose gain is a constant, and is not in the checkpoint.
    pub fn constant_norm(&self, size: usize, gain: f32, epsilon: f32) -> RmsNorm {
        let gain = self.ops.tensor(vec![gain; size], [size]);
        RmsNorm::new(Param::from_tensor(gain), epsilon)
    }

    pub fn linear(&self, name: &str) -> Linear {
        let [linear] = self.joined_linears([name]);
        linear
    }

    /// Linear layers that take the same input, which a device may join into one matmul.
    pub fn joined_linears<const N: usize>(&self, names: [&str; N]) -> [Linear; N] {
        let weight_name = |name: &str| format!("{name}.weight");
        if self.is_trainable() {
            return names.map(|name| {
                Linear::trainable(self.full_name(name), self.parameter(&weight_name(name)))
            });
        }
        let matrices = names.map(|name| {
            self.tensors
                .matrix(&self.full_name(&weight_name(name)))
                .clone()
        });
        let weights = self.ops.load_weights(&matrices);
        std::array::from_fn(|index| {
            let name = self.full_name(names[index]);
            Linear::frozen(name, matrices[index].dims(), weights[index].clone())
        })
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    fn parameter_with_values<const D: usize>(
        &self,
        name: &str,
        values: Vec<f32>,
    ) -> Param<Tensor<D>> {
        let name = self.full_name(name);
        let spec = self.tensors.spec(&name);
        let shape: [usize; D] = std::array::from_fn(|axis| spec.shape[axis]);
        let tensor = self.ops.tensor(values, shape);
        let Some(names) = self.trainable_names else {
            return Param::from_tensor(tensor);
        };
        let parameter = Param::from_tensor(tensor.autodiff());
        names.borrow_mut().insert(parameter.id, name);
        parameter
    }
}
