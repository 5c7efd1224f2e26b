//! Data parallelism: each replica of the model takes a shard of a step's batch, and the replicas'
//! gradients are summed.
//!
//! These are the replicas of one process. To *recompute* activations is to run each layer again in
//! the backward pass.

use std::sync::Arc;

use fulmen_engine::{EngineError, ImageEncoder, map_on_threads};
use fulmen_models::{Parameters, TextModel};

use crate::micro_batch::{MicroBatch, count_tokens, split_into_micro_batches};
use crate::sample::TrainingSample;
use crate::shards::{in_batch_order, split_into_shards};

/// One copy of the model, on devices of its own.
pub struct Replica {
    pub model: TextModel,
    pub encoder: Arc<ImageEncoder>,
}

/// The result of the forward and backward passes over a batch, or over a shard of it.
#[derive(Default)]
pub struct StepOutput {
    pub gradients: Parameters,
    pub loss: f32,
    /// For each sample, the logit of each option.
    pub option_logits: Vec<Vec<f64>>,
    /// The number of tokens that the model computed.
    pub tokens: usize,
}

/// Runs the forward and backward passes of one step, on all replicas in parallel.
///
/// `should_recompute` says whether a micro-batch of a given number of tokens recomputes its
/// activations. The summed gradients are on the first replica's devices. An empty batch gives none.
pub fn forward_backward(
    replicas: &[Replica],
    batch: &[TrainingSample],
    micro_batch_tokens: usize,
    should_recompute: impl Fn(usize) -> bool + Sync,
) -> Result<StepOutput, EngineError> {
    if batch.is_empty() {
        return Ok(StepOutput::default());
    }
    let mut shards = split_into_shards(batch, replicas.len());
    shards.retain(|shard| !shard.samples.is_empty());
    let results = map_on_threads(replicas.iter().zip(&shards), |(replica, shard)| {
        accumulate_gradients(
            replica,
            &shard.samples,
            micro_batch_tokens,
            &should_recompute,
        )
    });
    let mut outputs = results
        .into_iter()
        .collect::<Result<Vec<StepOutput>, EngineError>>()?;
    if outputs.len() == 1 {
        return Ok(outputs.remove(0));
    }

    let parameter_names: Vec<String> = outputs[0].gradients.keys().cloned().collect();
    let mut total = StepOutput::default();
    let mut gradients_by_replica = Vec::new();
    let mut logits_by_replica = Vec::new();
    for output in outputs {
        total.loss += output.loss;
        total.tokens += output.tokens;
        logits_by_replica.push(output.option_logits);
        gradients_by_replica.push(output.gradients.into_values().collect());
    }
    total.option_logits = in_batch_order(&shards, logits_by_replica);
    let summed_gradients = replicas[0]
        .model
        .ops()
        .sum_across_devices(gradients_by_replica)?;
    total.gradients = parameter_names.into_iter().zip(summed_gradients).collect();
    Ok(total)
}

/// Runs one replica's shard, a micro-batch at a time.
fn accumulate_gradients(
    replica: &Replica,
    shard: &[TrainingSample],
    micro_batch_tokens: usize,
    should_recompute: impl Fn(usize) -> bool,
) -> Result<StepOutput, EngineError> {
    let mut total = StepOutput::default();
    for samples in split_into_micro_batches(shard, micro_batch_tokens) {
        let tokens = count_tokens(samples);
        let output = MicroBatch::new(samples, &replica.encoder)?.forward_backward(
            &replica.model,
            should_recompute(tokens),
            &mut total.gradients,
        )?;
        total.loss += output.loss;
        total.tokens += tokens;
        total.option_logits.extend(output.option_logits);
    }
    Ok(total)
}
