//! Burn's AdamW over named parameters, so that its state can be stored by name.

use std::collections::BTreeSet;

use burn::optim::{AdamW, AdamWConfig, AdamWState, AdaptiveMomentumState, Optimizer as _};
use burn::tensor::Tensor;
use fulmen_engine::EngineError;
use fulmen_kernels::Ops;
use fulmen_models::{Parameters, TextModel};
use rayon::prelude::*;

use crate::Settings;

pub struct Optimizer {
    /// For vectors, and for matrices, which alone decay.
    rules: [AdamW; 2],
    matrices: BTreeSet<String>,
    clip: f32,
    ops: Ops,
    /// The running means of the gradients and of their squares. They are empty before the first step.
    pub moments: [Parameters; 2],
}

/// The length of all gradients together.
pub fn norm(gradients: &Parameters, ops: &Ops) -> Result<f32, EngineError> {
    let sum_of_squares =
        |gradient: &Tensor<1>| ops.hold(ops.for_tensor(gradient).sum(gradient.clone().square()));
    let squares = gradients.values().map(sum_of_squares).collect();
    Ok(ops.read_back(ops.sum(ops.join(squares, 0)))?[0].sqrt())
}

impl Optimizer {
    pub fn new(settings: &Settings, model: &TextModel) -> Self {
        // PyTorch's epsilon; Burn's default is a thousand times larger.
        let rule = |decay: f64| {
            AdamWConfig::new()
                .with_epsilon(1e-8)
                .with_weight_decay(decay as f32)
                .build()
        };
        Self {
            rules: [0.0, settings.weight_decay].map(rule),
            matrices: model.matrix_names().into_iter().collect(),
            clip: settings.clip as f32,
            ops: model.ops().clone(),
            moments: Default::default(),
        }
    }

    /// Takes a step after `done` others. Gradients are clipped together, where Burn would clip each on its own.
    pub fn step(
        &mut self,
        values: Parameters,
        mut gradients: Parameters,
        norm: f32,
        rate: f64,
        done: usize,
    ) -> Parameters {
        let (scale, [firsts, seconds]) = ((self.clip / norm).min(1.0), &mut self.moments);
        let jobs = Vec::from_iter(values.into_iter().map(|(name, value)| {
            let gradient = gradients
                .remove(&name)
                .expect("the loss depends on every parameter");
            // A resumed run's moments are not yet on the devices of a spread model.
            let take = |moments: &mut Parameters| {
                moments
                    .remove(&name)
                    .map(|moment| self.ops.move_to(moment, &value.device()))
            };
            let moments = take(firsts).zip(take(seconds));
            let state = moments.map(|(first, second)| {
                AdamWState::new(AdaptiveMomentumState::new(done, first, second))
            });
            (name, value, gradient, state)
        }));
        let stepped = jobs.into_par_iter().map(|(name, value, gradient, state)| {
            let (value, state) = self.rules[usize::from(self.matrices.contains(&name))].step(
                rate,
                value,
                gradient * scale,
                state,
            );
            (name, value, state.expect("AdamW has a state").momentum)
        });
        let mut values = Parameters::new();
        for (name, value, state) in stepped.collect::<Vec<_>>() {
            firsts.insert(name.clone(), state.moment_1);
            seconds.insert(name.clone(), state.moment_2);
            values.insert(name, value);
        }
        values
    }
}
