//! Estimates a run's time and memory from the sizes of the model and the data, without running it.
//!
//! The method `label-rows` trains only those rows of the output head's matrix that belong to the
//! label tokens. To *recompute* activations is to run each layer again in the backward pass,
//! instead of keeping them.

use fulmen_engine::MemoryDemand;
use fulmen_kernels::{Isa, Ops, measure_peak_flops};
use serde::Serialize;

use crate::activations::{BYTES_PER_VALUE, LinearLayerTotals};
use crate::method::TrainableWeights;
use crate::micro_batch::{count_tokens, split_into_micro_batches};
use crate::plan::TrainingPlan;
use crate::sample::TrainingSample;

/// The memory of the program, the tokenizer and the rows.
const BASE_BYTES: usize = 250 << 20;
/// The share of the CPU's peak `f32` FLOP/s that training reaches, counting only the FLOPs of the
/// linear layers.
const CPU_UTILIZATION: f64 = 0.6;
/// Each trained parameter has a value, a gradient, `exp_avg`, `exp_avg_sq` and an updated value.
const COPIES_PER_PARAMETER: usize = 5;

/// The result of `--dry-run`.
#[derive(Clone, Debug, Serialize)]
pub struct TrainingEstimate {
    /// The number of training questions, without those of the replay rows (earlier data that is
    /// mixed in).
    pub questions: usize,
    /// The number of optimizer steps.
    pub steps: usize,
    /// The tokens that the model computes over the whole run.
    pub tokens: usize,
    /// The number of trainable parameters.
    pub trained_parameters: usize,
    /// The tokens of the largest micro-batch.
    pub largest_pass_tokens: usize,
    /// Whether any micro-batch recomputes its activations.
    pub recomputes: bool,
    /// The peak memory of the process.
    pub memory_bytes: usize,
    /// The time on this CPU, without validation. `None` on other devices.
    pub seconds: Option<f64>,
}

/// The memory and the arithmetic that a run needs.
pub struct TrainingCost {
    /// The estimate without its time, which depends on the device.
    estimate: TrainingEstimate,
    /// The FLOPs of the linear layers over the whole run.
    flops: f64,
    /// The memory of the trained parameters, with their gradients and the optimizer's state.
    parameter_bytes: usize,
    /// The peak memory of a micro-batch's activations.
    activation_bytes: usize,
}

impl TrainingCost {
    /// `spare_bytes` is the memory that each GPU has for keeping more activations.
    pub fn new(plan: &TrainingPlan, spare_bytes: usize) -> Self {
        let totals = LinearLayerTotals::new(&plan.model_files.checkpoint);
        let trained_parameters = count_trained_parameters(plan, &totals);
        // The method `label-rows` needs one forward pass over the data. Every epoch then uses the
        // cached final hidden states.
        let is_forward_only = matches!(plan.trainable, TrainableWeights::LabelRows { .. });
        let (epochs, batches) = if is_forward_only {
            (1, vec![plan.dataset.draw_in_order()])
        } else {
            (plan.settings.epoch_count(), plan.dataset.epoch_batches(0))
        };

        let epoch_samples = batches
            .iter()
            .map(|batch| plan.dataset.unshuffled_samples(batch));
        let in_epochs = micro_batch_sizes(plan, epoch_samples).map(|tokens| (tokens, epochs));
        let lessons = plan.lesson_batches.iter().cloned();
        let in_lessons = micro_batch_sizes(plan, lessons).map(|tokens| (tokens, 1));

        let mut total_tokens = 0;
        let mut flops = 0.0;
        let mut largest_micro_batch = 0;
        let mut activation_bytes = 0;
        let mut any_recomputes = false;
        for (tokens, repeats) in in_lessons.chain(in_epochs) {
            let recompute =
                !is_forward_only && totals.should_recompute(plan.settings, tokens, spare_bytes);
            let bytes = if is_forward_only {
                totals.inference_activation_bytes(tokens)
            } else {
                totals.training_activation_bytes(tokens, recompute)
            };
            let matmuls = matmuls_per_weight(&plan.trainable) + usize::from(recompute);
            total_tokens += repeats * tokens;
            // A matmul takes one multiplication and one addition for each weight and token.
            flops += 2.0 * (repeats * tokens * matmuls) as f64 * totals.weight_count as f64;
            largest_micro_batch = usize::max(largest_micro_batch, tokens);
            activation_bytes = usize::max(activation_bytes, bytes);
            any_recomputes |= recompute;
        }

        // With validation, the best parameters so far are one more copy.
        let copies = COPIES_PER_PARAMETER + usize::from(plan.validation.is_some());
        let parameter_bytes = BYTES_PER_VALUE * copies * trained_parameters;
        Self {
            estimate: TrainingEstimate {
                questions: plan.question_count,
                steps: plan.total_steps,
                tokens: total_tokens,
                trained_parameters,
                largest_pass_tokens: largest_micro_batch,
                recomputes: any_recomputes,
                memory_bytes: BASE_BYTES + totals.stored_bytes + parameter_bytes + activation_bytes,
                seconds: None,
            },
            flops,
            parameter_bytes,
            activation_bytes,
        }
    }

    /// The estimate for a device. On the CPU backend, a short benchmark gives the time.
    pub fn estimate_on(self, ops: &Ops) -> TrainingEstimate {
        let mut estimate = self.estimate;
        if ops.uses_cpu_kernels() {
            let peak_f32_flops = measure_peak_flops(Isa::best()).float;
            estimate.seconds = Some(self.flops / (CPU_UTILIZATION * peak_f32_flops));
        }
        estimate
    }

    /// The device memory that the run needs besides the frozen weights.
    pub fn device_workload(&self) -> MemoryDemand {
        MemoryDemand::Training {
            all_layers_bytes: self.parameter_bytes as u64,
            per_device_bytes: self.activation_bytes as u64,
            largest_pass_tokens: self.estimate.largest_pass_tokens,
        }
    }
}

fn count_trained_parameters(plan: &TrainingPlan, totals: &LinearLayerTotals) -> usize {
    match &plan.trainable {
        TrainableWeights::Lora { config } => {
            let mut count = config.rank * totals.feature_count;
            // Each branch of an adapter that is continued keeps its own rank.
            if let Some((adapter, _)) = &plan.model_files.adapter {
                for (module, pair) in &adapter.pairs {
                    if module.starts_with("layers.") {
                        let features = pair.down.ncols() + pair.up.nrows();
                        count = count + pair.rank() * features - config.rank * features;
                    }
                }
            }
            count
        }
        TrainableWeights::Full { token_ids, .. } => {
            totals.weight_count + token_ids.len() * totals.hidden_size
        }
        TrainableWeights::LabelRows { label_ids, .. } => label_ids.len() * totals.hidden_size,
    }
}

/// How many matmuls each linear layer takes: one in the forward pass, one for the gradient of its
/// input, and one for the gradient of its weight, as far as the method needs them.
fn matmuls_per_weight(trainable: &TrainableWeights) -> usize {
    match trainable {
        TrainableWeights::LabelRows { .. } => 1,
        TrainableWeights::Lora { .. } => 2,
        TrainableWeights::Full { .. } => 3,
    }
}

/// The number of tokens in each micro-batch of `batches`.
fn micro_batch_sizes(
    plan: &TrainingPlan,
    batches: impl Iterator<Item = Vec<TrainingSample>>,
) -> impl Iterator<Item = usize> {
    batches.flat_map(|samples| {
        let micro_batches = split_into_micro_batches(&samples, plan.settings.pass_tokens);
        let sizes: Vec<usize> = micro_batches.into_iter().map(count_tokens).collect();
        sizes
    })
}
