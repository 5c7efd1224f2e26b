//! AdamW over named parameters, so that its state can be saved and loaded by name.

use std::collections::BTreeSet;

use burn::tensor::Tensor;
use fulmen_engine::EngineError;
use fulmen_kernels::{AdamWMoments, AdamWStep, Ops};
use fulmen_models::{Parameters, TextModel};
use rayon::prelude::*;

use crate::settings::TrainingSettings;

/// AdamW's state for each parameter, under PyTorch's names. It is empty before the first step.
#[derive(Default)]
pub struct OptimizerState {
    /// The exponential moving average of the gradient.
    pub exp_avg: Parameters,
    /// The exponential moving average of the squared gradient.
    pub exp_avg_sq: Parameters,
}

/// AdamW with weight decay on matrices only, and with clipping by the global gradient norm.
pub struct AdamWOptimizer {
    weight_decay: f32,
    /// The names of the parameters that get weight decay.
    matrix_names: BTreeSet<String>,
    max_grad_norm: f32,
    ops: Ops,
    pub state: OptimizerState,
}

/// The L2 norm of all the tensors' values taken together.
pub fn global_norm(tensors: &Parameters, ops: &Ops) -> Result<f32, EngineError> {
    let sum_of_squares =
        |tensor: &Tensor<1>| ops.to_device(ops.for_tensor(tensor).sum(tensor.clone().square()));
    let sums = tensors.values().map(sum_of_squares).collect();
    let total = ops.read_back(ops.sum(ops.cat(sums, 0)))?;
    Ok(total[0].sqrt())
}

impl AdamWOptimizer {
    pub fn new(settings: &TrainingSettings, model: &TextModel) -> Self {
        Self {
            weight_decay: settings.weight_decay as f32,
            matrix_names: model.matrix_names().into_iter().collect(),
            max_grad_norm: settings.clip as f32,
            ops: model.ops().clone(),
            state: OptimizerState::default(),
        }
    }

    /// Takes one step, and returns the updated parameters.
    ///
    /// `grad_norm` is the [`global_norm`] of `gradients`. The gradients are clipped together, as by
    /// PyTorch's `clip_grad_norm_`.
    pub fn step(
        &mut self,
        parameters: Parameters,
        mut gradients: Parameters,
        grad_norm: f32,
        learning_rate: f64,
        completed_steps: usize,
    ) -> Parameters {
        let clip_factor = (self.max_grad_norm / grad_norm).min(1.0);

        let mut inputs = Vec::with_capacity(parameters.len());
        for (name, parameter) in parameters {
            let gradient = gradients
                .remove(&name)
                .expect("the loss depends on every parameter");
            let exp_avg = self.state.exp_avg.remove(&name);
            let exp_avg_sq = self.state.exp_avg_sq.remove(&name);
            // State that was loaded from a checkpoint is not yet on its parameter's device if the
            // model's layers are on several devices.
            let moments = exp_avg
                .zip(exp_avg_sq)
                .map(|(exp_avg, exp_avg_sq)| AdamWMoments {
                    exp_avg: self.ops.move_to(exp_avg, &parameter.device()),
                    exp_avg_sq: self.ops.move_to(exp_avg_sq, &parameter.device()),
                });
            inputs.push((name, parameter, gradient, moments));
        }

        let outputs: Vec<_> = inputs
            .into_par_iter()
            .map(|(name, parameter, gradient, moments)| {
                let is_matrix = self.matrix_names.contains(&name);
                let step = AdamWStep {
                    learning_rate,
                    weight_decay: if is_matrix { self.weight_decay } else { 0.0 },
                    gradient_scale: clip_factor,
                    completed_steps,
                };
                let ops = self.ops.for_tensor(&parameter);
                let (parameter, moments) = ops.adam_w(step, parameter, gradient, moments);
                (name, parameter, moments)
            })
            .collect();

        let mut updated = Parameters::new();
        for (name, parameter, moments) in outputs {
            self.state.exp_avg.insert(name.clone(), moments.exp_avg);
            self.state
                .exp_avg_sq
                .insert(name.clone(), moments.exp_avg_sq);
            updated.insert(name, parameter);
        }
        updated
    }
}
