//! The training loss: soft-target cross-entropy over each question's options.

use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;
use fulmen_kernels::Ops;

use crate::sample::TrainingSample;

/// The logit of a padding slot. Such a slot gets no probability. Unlike negative infinity, this
/// value stays finite when multiplied by a target of 0.
const PADDING_LOGIT: f32 = -1e30;

/// Computes `-Σ weight × target × log_softmax(option logits)` over all samples and options.
///
/// An option can have several label tokens. The option's logit is the logsumexp of those tokens'
/// logits.
///
/// # Shapes
/// - `label_logits`: `[total label tokens]`, ordered by sample and then by option
/// - returns `[1]`
pub fn cross_entropy(ops: &Ops, label_logits: Tensor<1>, samples: &[TrainingSample]) -> Tensor<1> {
    // Samples differ in their number of options, and options in their number of tokens, so the
    // logits are gathered into a padded `[samples, max_options, max_tokens]` layout.
    let token_counts: Vec<Vec<usize>> = samples.iter().map(tokens_per_option).collect();
    let max_options = token_counts
        .iter()
        .map(Vec::len)
        .max()
        .expect("a step has a question");
    let max_tokens = *token_counts
        .iter()
        .flatten()
        .max()
        .expect("an option has a token");

    // The padding logit is appended after the real ones, so its index is their count.
    let [padding_index] = label_logits.dims();
    let mut gather_indices = vec![padding_index; samples.len() * max_options * max_tokens];
    let mut weighted_targets = vec![0.0; samples.len() * max_options];
    let mut next_logit = 0;
    for (sample_index, (sample, counts)) in samples.iter().zip(&token_counts).enumerate() {
        for (option, (&count, &probability)) in counts.iter().zip(&sample.target).enumerate() {
            let slot = sample_index * max_options + option;
            for index in &mut gather_indices[slot * max_tokens..][..count] {
                *index = next_logit;
                next_logit += 1;
            }
            weighted_targets[slot] = (probability * sample.weight) as f32;
        }
    }
    let padding = ops.tensor(vec![PADDING_LOGIT], [1]).autodiff();
    let padded_logits = ops.cat(vec![label_logits, padding], 0);
    let token_logits = ops
        .select(padded_logits, &gather_indices)
        .reshape([samples.len() * max_options, max_tokens]);

    // The logsumexp over each option's tokens, shifted by their maximum for stability.
    let max_logit = token_logits.clone().detach().max_dim(1);
    let option_logits = (token_logits - max_logit.clone()).exp().sum_dim(1).log() + max_logit;

    let shape = [samples.len(), max_options];
    let log_probabilities = log_softmax(option_logits.reshape(shape), 1);
    -ops.sum(log_probabilities * ops.tensor(weighted_targets, shape))
}

/// The number of label tokens of each of the sample's options.
fn tokens_per_option(sample: &TrainingSample) -> Vec<usize> {
    sample
        .prompt
        .label_options
        .chunk_by(|a, b| a == b)
        .map(|tokens| tokens.len())
        .collect()
}
