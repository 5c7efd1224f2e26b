//! A step of the AdamW optimizer. The reference implementation is Burn's.

use burn::optim::{AdamWConfig, AdamWState, AdaptiveMomentumState, Optimizer};
use burn::tensor::Tensor;

use super::Ops;
#[cfg(feature = "gpu")]
use crate::backend::Backend;

/// The settings of one step for one parameter.
#[derive(Clone, Copy, Debug)]
pub struct AdamWStep {
    /// The learning rate of this step.
    pub learning_rate: f64,
    /// The parameter shrinks by this share of the learning rate.
    pub weight_decay: f32,
    /// The gradient is first multiplied by this, which is how it is clipped.
    pub gradient_scale: f32,
    /// The number of earlier steps.
    pub completed_steps: usize,
}

// These are PyTorch's defaults. Burn's own epsilon is a thousand times larger.
impl AdamWStep {
    pub(crate) const BETA_1: f32 = 0.9;
    pub(crate) const BETA_2: f32 = 0.999;
    pub(crate) const EPSILON: f32 = 1e-8;
}

/// AdamW's state for one parameter, under PyTorch's names.
#[derive(Clone, Debug)]
pub struct AdamWMoments {
    /// The exponential moving average of the gradient.
    pub exp_avg: Tensor<1>,
    /// The exponential moving average of the squared gradient.
    pub exp_avg_sq: Tensor<1>,
}

impl Ops {
    /// Returns the updated parameter and its moments. There are none before the first step.
    pub fn adam_w(
        &self,
        step: AdamWStep,
        parameter: Tensor<1>,
        gradient: Tensor<1>,
        moments: Option<AdamWMoments>,
    ) -> (Tensor<1>, AdamWMoments) {
        match self.backend {
            // Burn's optimizer takes over a dozen launches for each of LoRA's hundreds of matrices.
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => {
                let moments = moments.unwrap_or_else(|| {
                    let zeros = parameter.zeros_like();
                    AdamWMoments {
                        exp_avg: zeros.clone(),
                        exp_avg_sq: zeros,
                    }
                });
                crate::gpu::adam_w(step, &parameter, &gradient, &moments)
            }
            _ => reference_adam_w(step, parameter, gradient, moments),
        }
    }
}

fn reference_adam_w(
    step: AdamWStep,
    parameter: Tensor<1>,
    gradient: Tensor<1>,
    moments: Option<AdamWMoments>,
) -> (Tensor<1>, AdamWMoments) {
    let optimizer = AdamWConfig::new()
        .with_beta_1(AdamWStep::BETA_1)
        .with_beta_2(AdamWStep::BETA_2)
        .with_epsilon(AdamWStep::EPSILON)
        .with_weight_decay(step.weight_decay)
        .build();
    let state = moments.map(|moments| {
        AdamWState::new(AdaptiveMomentumState::new(
            step.completed_steps,
            moments.exp_avg,
            moments.exp_avg_sq,
        ))
    });
    let gradient = gradient * step.gradient_scale;
    let (parameter, state) = optimizer.step(step.learning_rate, parameter, gradient, state);
    let momentum = state.expect("AdamW has a state").momentum;
    let moments = AdamWMoments {
        exp_avg: momentum.moment_1,
        exp_avg_sq: momentum.moment_2,
    };
    (parameter, moments)
}
