//! Data parallelism: each replica of the model takes a shard of a step's batch, and the replicas'
//! gradients are summed.
//!
//! A *shard* here is one replica's part of the batch, and not a file of weights. To *recompute*
//! activations is to run each layer again in the backward pass.

use std::sync::Arc;

use fulmen_engine::{EngineError, ImageEncoder, map_on_threads};
use fulmen_models::{Parameters, TextModel};

use crate::micro_batch::{MicroBatch, count_tokens, split_into_micro_batches};
use crate::sample::TrainingSample;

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
/// activations. The summed gradients are on the first replica's devices.
pub fn forward_backward(
    replicas: &[Replica],
    batch: &[TrainingSample],
    micro_batch_tokens: usize,
    should_recompute: impl Fn(usize) -> bool + Sync,
) -> Result<StepOutput, EngineError> {
    let shards = split_into_shards(batch, replicas.len());
    let results = map_on_threads(replicas.iter().zip(shards), |(replica, shard)| {
        accumulate_gradients(replica, shard, micro_batch_tokens, &should_recompute)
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
    for output in outputs {
        total.loss += output.loss;
        total.tokens += output.tokens;
        total.option_logits.extend(output.option_logits);
        gradients_by_replica.push(output.gradients.into_values().collect());
    }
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

/// Splits a batch into at most `max_shards` consecutive slices with about equal numbers of tokens.
/// Questions about one record stay together.
fn split_into_shards(batch: &[TrainingSample], max_shards: usize) -> Vec<&[TrainingSample]> {
    let records: Vec<&[TrainingSample]> = batch.chunk_by(|a, b| a.row == b.row).collect();
    let record_tokens: Vec<usize> = records.iter().map(|record| count_tokens(record)).collect();
    let total_tokens: usize = record_tokens.iter().sum();

    let mut shard_lengths = vec![0; max_shards];
    let mut tokens_before = 0;
    for (record, tokens) in records.iter().zip(record_tokens) {
        // A record goes to the shard in which its middle token falls. Both sides of the fraction
        // are doubled, to stay in integers.
        let shard = (2 * tokens_before + tokens) * max_shards / (2 * total_tokens);
        shard_lengths[shard] += record.len();
        tokens_before += tokens;
    }

    let mut shards = Vec::new();
    let mut rest = batch;
    for length in shard_lengths {
        if length > 0 {
            let (shard, after) = rest.split_at(length);
            shards.push(shard);
            rest = after;
        }
    }
    shards
}
