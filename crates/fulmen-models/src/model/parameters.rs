//! The visitors that read and replace a module's trainable parameters, and collect their gradients.
//!
//! A parameter is trainable if it has an entry in the visitor's `names`.

use std::collections::BTreeMap;

use burn::module::{ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Gradients, Tensor};
use fulmen_kernels::Ops;

use crate::blocks::ParameterNames;

/// A flattened tensor for each trainable parameter, by name.
pub type Parameters = BTreeMap<String, Tensor<1>>;

fn detach_and_flatten<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    tensor.without_autodiff().flatten(0, D - 1)
}

/// Collects the current values.
pub(super) struct ValueCollector<'a> {
    pub names: &'a ParameterNames,
    pub values: Parameters,
}

impl ModuleVisitor for ValueCollector<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        if let Some(name) = self.names.get(&parameter.id) {
            self.values
                .insert(name.clone(), detach_and_flatten(parameter.val()));
        }
    }
}

/// Collects the names of the parameters that have two dimensions.
pub(super) struct MatrixNameCollector<'a> {
    pub names: &'a ParameterNames,
    pub matrix_names: Vec<String>,
}

impl ModuleVisitor for MatrixNameCollector<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        if D == 2
            && let Some(name) = self.names.get(&parameter.id)
        {
            self.matrix_names.push(name.clone());
        }
    }
}

/// Takes each parameter's gradient out of `gradients`, and adds it to `sums`.
pub(super) struct GradientAccumulator<'a> {
    pub names: &'a ParameterNames,
    pub gradients: Gradients,
    pub sums: &'a mut Parameters,
}

impl ModuleVisitor for GradientAccumulator<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        let Some(name) = self.names.get(&parameter.id) else {
            return;
        };
        let Some(gradient) = parameter.val().grad_remove(&mut self.gradients) else {
            return;
        };
        let gradient = detach_and_flatten(gradient);
        let sum = match self.sums.remove(name) {
            Some(sum) => sum + gradient,
            None => gradient,
        };
        self.sums.insert(name.clone(), sum);
    }
}

/// Gives each parameter its entry of `values`, moved to the parameter's device.
pub(super) struct ValueReplacer<'a> {
    pub names: &'a ParameterNames,
    pub values: &'a Parameters,
    pub ops: &'a Ops,
}

impl ModuleMapper for ValueReplacer<'_> {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(name) = self.names.get(&parameter.id) else {
            return parameter;
        };
        let ops = self.ops;
        let value = &self.values[name];
        parameter.map(|old| {
            let moved = ops.move_to(value.clone(), &old.device());
            moved.reshape(old.dims()).autodiff().require_grad()
        })
    }
}
