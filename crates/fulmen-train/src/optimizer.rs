//! Burn's AdamW over named parameters, so that its state can be saved and loaded by name.

use std::collections::BTreeSet;

use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, Optimizer};
use burn::tensor::Tensor;
use fulmen_engine::EngineError;
use fulmen_kernels::Ops;
use fulmen_models::{Parameters, TextModel};
use rayon::prelude::*;

use crate::settings::TrainingSettings;

/// PyTorch's default epsilon. Burn's is a thousand times larger.
const EPSILON: f32 = 1e-8;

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
    with_decay: AdamW,
    without_decay: AdamW,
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

fn adam_w(weight_decay: f64) -> AdamW {
    AdamWConfig::new()
        .with_epsilon(EPSILON)
        .with_weight_decay(weight_decay as f32)
        .build()
}

impl AdamWOptimizer {
    pub fn new(settings: &TrainingSettings, model: &TextModel) -> Self {
        Self {
            with_decay: adam_w(settings.weight_decay),
            without_decay: adam_w(0.0),
            matrix_names: model.matrix_names().into_iter().collect(),
            max_grad_norm: settings.clip as f32,
            ops: model.ops().clone(),
            state: OptimizerState::default(),
        }
    }

    /// Takes one step, and returns the updated parameters.
    ///
    /// `grad_norm` is the [`global_norm`] of `gradients`. The gradients are clipped together, as by
    /// PyTorch's `clip_grad_norm_`; Burn's own clipping would treat each tensor separately.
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
            let state = exp_avg.zip(exp_avg_sq).map(|(exp_avg, exp_avg_sq)| {
                // State that was loaded from a checkpoint is not yet on its parameter's device
                // if the model's layers are on several devices.
                let exp_avg = self.ops.move_to(exp_avg, &parameter.device());
                let exp_avg_sq = self.ops.move_to(exp_avg_sq, &parameter.device());
                AdamWState::new(AdaptiveMomentumState::new(
                    completed_steps,
                    exp_avg,
                    exp_avg_sq,
                ))
            });
            inputs.push((name, parameter, gradient, state));
        }

        let outputs: Vec<_> = inputs
            .into_par_iter()
            .map(|(name, parameter, gradient, state)| {
                let adam_w = if self.matrix_names.contains(&name) {
                    &self.with_decay
                } else {
                    &self.without_decay
                };
                let (parameter, state) =
                    adam_w.step(learning_rate, parameter, gradient * clip_factor, state);
                (name, parameter, state.expect("AdamW has a state").momentum)
            })
            .collect();

        let mut updated = Parameters::new();
        for (name, parameter, moments) in outputs {
            self.state.exp_avg.insert(name.clone(), moments.moment_1);
            self.state.exp_avg_sq.insert(name.clone(), moments.moment_2);
            updated.insert(name, parameter);
        }
        updated
    }
}
