//! A step of AdamW for one parameter, in one launch.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::buffer::GpuBuffer;
use super::launch::{block_dim, elementwise_grid};
use crate::{AdamWMoments, AdamWStep};

/// The numbers that are the same for all of a parameter's values.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct StepFactors {
    gradient_scale: f32,
    beta_1: f32,
    beta_2: f32,
    /// `1 − β₁ᵗ`
    bias_correction_1: f32,
    /// `1 − β₂ᵗ`
    bias_correction_2: f32,
    epsilon: f32,
    learning_rate: f32,
    /// What weight decay leaves of the parameter.
    retained: f32,
}

/// Each thread updates one of the `count` values.
#[cube(launch)]
fn adam_w_kernel(
    parameter: &[f32],
    gradient: &[f32],
    exp_avg: &[f32],
    exp_avg_sq: &[f32],
    new_parameter: &mut [f32],
    new_exp_avg: &mut [f32],
    new_exp_avg_sq: &mut [f32],
    count: usize,
    factors: StepFactors,
) {
    let i = ABSOLUTE_POS;
    if i < count {
        let scaled = gradient[i] * factors.gradient_scale;
        let mean = exp_avg[i] * factors.beta_1 + scaled * (1.0 - factors.beta_1);
        let mean_square = exp_avg_sq[i] * factors.beta_2 + scaled * scaled * (1.0 - factors.beta_2);
        let divisor = f32::sqrt(mean_square / factors.bias_correction_2) + factors.epsilon;
        let direction = mean / factors.bias_correction_1 / divisor;
        new_parameter[i] = parameter[i] * factors.retained - direction * factors.learning_rate;
        new_exp_avg[i] = mean;
        new_exp_avg_sq[i] = mean_square;
    }
}

/// See `Ops::adam_w`.
pub fn adam_w(
    step: AdamWStep,
    parameter: &Tensor<1>,
    gradient: &Tensor<1>,
    moments: &AdamWMoments,
) -> (Tensor<1>, AdamWMoments) {
    let inputs = [parameter, gradient, &moments.exp_avg, &moments.exp_avg_sq];
    assert!(inputs.iter().all(|input| input.dims() == parameter.dims()));
    let [parameter, gradient, exp_avg, exp_avg_sq] = inputs.map(GpuBuffer::from_tensor);
    let count = parameter.num_elements();
    let [new_parameter, new_exp_avg, new_exp_avg_sq] =
        std::array::from_fn(|_| parameter.new_empty([count]));
    let time = step.completed_steps as i32 + 1;
    adam_w_kernel::launch(
        parameter.client(),
        elementwise_grid(count),
        block_dim(),
        parameter.as_arg(),
        gradient.as_arg(),
        exp_avg.as_arg(),
        exp_avg_sq.as_arg(),
        new_parameter.as_arg(),
        new_exp_avg.as_arg(),
        new_exp_avg_sq.as_arg(),
        count,
        StepFactorsLaunch::new(
            step.gradient_scale,
            AdamWStep::BETA_1,
            AdamWStep::BETA_2,
            1.0 - AdamWStep::BETA_1.powi(time),
            1.0 - AdamWStep::BETA_2.powi(time),
            AdamWStep::EPSILON,
            step.learning_rate as f32,
            (1.0 - step.learning_rate * f64::from(step.weight_decay)) as f32,
        ),
    );
    let moments = AdamWMoments {
        exp_avg: new_exp_avg.to_tensor(),
        exp_avg_sq: new_exp_avg_sq.to_tensor(),
    };
    (new_parameter.to_tensor(), moments)
}
