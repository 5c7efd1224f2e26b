//! Micro-batches: the parts of a step's batch that go through the model at once.
//!
//! The setting `pass_tokens` bounds the tokens in a micro-batch. Samples with causal attention are
//! packed as a prefix tree, so a record that several questions ask about is computed only once.

use burn::tensor::Tensor;
use fulmen_decision::{AttentionMode, Prompt};
use fulmen_engine::{
    Caller, EncodedPrompts, EngineError, ImageEncoder, TokenBatch, logits_of_rows,
};
use fulmen_models::{Parameters, TextModel};
use fulmen_ranks::Ranks;

use crate::loss::cross_entropy;
use crate::replicas::Replica;
use crate::sample::TrainingSample;

/// An upper bound on the tokens that the model computes for `samples` as one micro-batch.
pub fn count_tokens<'a>(samples: impl IntoIterator<Item = &'a TrainingSample>) -> usize {
    count_added_tokens(None, samples)
}

/// An upper bound on the tokens that `samples` add to a micro-batch that ends with `previous`.
fn count_added_tokens<'a>(
    mut previous: Option<&'a TrainingSample>,
    samples: impl IntoIterator<Item = &'a TrainingSample>,
) -> usize {
    let mut total = 0;
    for sample in samples {
        if sample.hidden.is_some() {
            // A cached hidden state goes only through the output head, and counts as one token.
            total += 1;
        } else {
            let shared_prefix = match previous {
                Some(previous) if sample.can_share_prefix_with(previous) => {
                    sample.prompt.shared_with(&previous.prompt)
                }
                _ => 0,
            };
            total += sample.prompt.token_ids.len() - shared_prefix;
        }
        previous = Some(sample);
    }
    total
}

/// Splits `samples` into consecutive slices that each have one attention mode and at most
/// `max_tokens` tokens. Causal samples about one record stay together even if they exceed
/// `max_tokens`.
pub fn split_into_micro_batches(
    samples: &[TrainingSample],
    max_tokens: usize,
) -> Vec<&[TrainingSample]> {
    let mut micro_batches = Vec::new();
    // The micro-batch that is being filled is `samples[start..end]`.
    let mut start = 0;
    let mut end = 0;
    let mut tokens = 0;
    for group in samples.chunk_by(|a, b| a.row == b.row && a.can_share_prefix_with(b)) {
        let current = &samples[start..end];
        tokens += count_added_tokens(current.last(), group);
        if !current.is_empty() && (tokens > max_tokens || current[0].mode != group[0].mode) {
            micro_batches.push(current);
            start = end;
            tokens = count_tokens(group);
        }
        end += group.len();
    }
    micro_batches.push(&samples[start..]);
    micro_batches
}

/// Samples that go through the model together, with their images encoded.
pub struct MicroBatch<'a> {
    samples: &'a [TrainingSample],
    /// The model's input for the samples that have no cached hidden state.
    sequences: EncodedPrompts<'a>,
}

/// The result of [`MicroBatch::forward_backward`].
pub struct MicroBatchOutput {
    /// The weighted sum of the samples' cross-entropies.
    pub loss: f32,
    /// For each sample, the logit of each option.
    pub option_logits: Vec<Vec<f64>>,
}

impl<'a> MicroBatch<'a> {
    /// Encodes the images of `samples`, which must all have the same attention mode.
    pub fn new(samples: &'a [TrainingSample], encoder: &ImageEncoder) -> Result<Self, EngineError> {
        let uncached_prompts: Vec<&'a Prompt> = samples
            .iter()
            .filter(|sample| sample.hidden.is_none())
            .map(|sample| &sample.prompt)
            .collect();
        let sequences = encoder.encode_prompts(&uncached_prompts, Caller::PATIENT)?;
        Ok(Self { samples, sequences })
    }

    /// Runs the forward pass. Returns, for each sample, the logit of each option.
    pub(crate) fn forward(&self, model: &TextModel) -> Result<Vec<Vec<f64>>, EngineError> {
        let label_logits = model.ops().read_back(self.label_logits(model))?;
        Ok(self.to_option_logits(&label_logits))
    }

    /// Runs the forward and the backward pass, and adds the gradients to `gradients`.
    ///
    /// With `recompute_activations` (PyTorch's gradient checkpointing), only each layer's input
    /// is kept, and the layer is run again during the backward pass.
    pub fn forward_backward(
        &self,
        model: &TextModel,
        recompute_activations: bool,
        gradients: &mut Parameters,
    ) -> Result<MicroBatchOutput, EngineError> {
        let mut logits_and_loss = Vec::new();
        let mut compute_loss = |logits: Tensor<1>| {
            let loss = cross_entropy(model.ops(), logits.clone(), self.samples);
            logits_and_loss = vec![logits.without_autodiff(), loss.clone().without_autodiff()];
            loss
        };
        let runs_layers = self.samples[0].hidden.is_none();
        // A model whose layers are on several devices is always differentiated layer by layer.
        if runs_layers && (recompute_activations || model.ops().has_device_map()) {
            let batch = self.packed_batch();
            model.add_gradients_by_layer(
                batch.input(model, None),
                |hidden| compute_loss(batch.logits_from(model, hidden, &self.label_ids())),
                gradients,
            );
        } else {
            model.add_gradients(compute_loss(self.label_logits(model)), gradients);
        }

        // The values are copied to the host only now, so that a GPU does not wait between the
        // forward and the backward pass.
        let mut values = model.ops().read_back(model.ops().cat(logits_and_loss, 0))?;
        let loss = values.pop().expect("the loss is last");
        Ok(MicroBatchOutput {
            loss,
            option_logits: self.to_option_logits(&values),
        })
    }

    /// Runs the forward pass up to the output head. Returns each sample's final hidden state.
    fn hidden_states(&self, model: &TextModel) -> Result<Vec<Vec<f32>>, EngineError> {
        let batch = self.packed_batch();
        let hidden = model.forward(batch.input(model, None));
        let hidden_size = hidden.dims()[1];
        let values = model.ops().read_back(hidden)?;
        Ok(batch
            .output_rows()
            .iter()
            .map(|row| values[row * hidden_size..][..hidden_size].into())
            .collect())
    }

    fn packed_batch(&self) -> TokenBatch<'_> {
        let images = &self.sequences.images;
        match self.samples[0].mode {
            AttentionMode::Causal => TokenBatch::new(&self.sequences.ids(), 0, images),
            AttentionMode::Bidirectional => TokenBatch::two_way(&self.sequences.ids(), images),
        }
    }

    /// The ids of each sample's label tokens.
    fn label_ids(&self) -> Vec<&[u32]> {
        self.samples
            .iter()
            .map(|sample| sample.prompt.label_ids.as_slice())
            .collect()
    }

    /// The logits of all samples' label tokens, concatenated: `[total label tokens]`.
    fn label_logits(&self, model: &TextModel) -> Tensor<1> {
        let cached_states: Option<Vec<&[f32]>> = self
            .samples
            .iter()
            .map(|sample| sample.hidden.as_deref())
            .collect();
        let Some(cached_states) = cached_states else {
            return self
                .packed_batch()
                .label_logits(model, None, &self.label_ids());
        };
        let shape = [cached_states.len(), cached_states[0].len()];
        let hidden = model.ops().tensor(cached_states.concat(), shape);
        let rows: Vec<usize> = (0..cached_states.len()).collect();
        logits_of_rows(model, hidden, &rows, &self.label_ids())
    }

    /// Splits concatenated label logits by sample, and combines the tokens of each option.
    fn to_option_logits(&self, label_logits: &[f32]) -> Vec<Vec<f64>> {
        let mut option_logits = Vec::with_capacity(self.samples.len());
        let mut start = 0;
        for sample in self.samples {
            let end = start + sample.prompt.label_ids.len();
            option_logits.push(sample.prompt.option_logits(&label_logits[start..end]));
            start = end;
        }
        option_logits
    }
}

/// Runs each sample through the model once, and stores its final hidden state in the sample.
///
/// In each round, every rank runs one micro-batch. `should_continue` is then called with the number
/// of samples in the round.
pub fn cache_hidden_states(
    samples: &mut [TrainingSample],
    max_tokens: usize,
    replica: &Replica,
    ranks: &Ranks,
    should_continue: impl Fn(usize) -> bool,
) -> Result<(), EngineError> {
    let mut hidden_states: Vec<Vec<f32>> = Vec::new();
    for round in split_into_micro_batches(samples, max_tokens).chunks(ranks.count()) {
        let by_micro_batch = ranks.map(round, |own| {
            let run = |samples: &&[TrainingSample]| {
                MicroBatch::new(samples, &replica.encoder)?.hidden_states(&replica.model)
            };
            own.into_iter().map(run).collect()
        })?;
        hidden_states.extend(by_micro_batch.into_iter().flatten());
        let sample_count = round.iter().map(|samples| samples.len()).sum();
        if ranks.any(!should_continue(sample_count))? {
            break;
        }
    }
    for (sample, hidden) in samples.iter_mut().zip(hidden_states) {
        sample.hidden = Some(hidden.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A prompt of 10 system tokens, 30 tokens of the row's record, and 5 of the question.
    fn sample(row: usize, question: u32, mode: AttentionMode) -> TrainingSample {
        let mut prompt = Prompt::of_labels(vec![1, 2]);
        prompt.token_ids = [
            vec![0; 10],
            vec![row as u32 + 1; 30],
            vec![question + 100; 5],
        ]
        .concat();
        TrainingSample {
            prompt,
            target: Vec::new(),
            weight: 1.0,
            mode,
            row,
            hidden: None,
        }
    }

    /// The number of samples and of tokens in each micro-batch of a fixed batch.
    fn micro_batch_sizes(max_tokens: usize) -> Vec<(usize, usize)> {
        let samples = [
            sample(0, 0, AttentionMode::Causal),
            sample(0, 1, AttentionMode::Causal),
            sample(1, 0, AttentionMode::Causal),
            sample(2, 0, AttentionMode::Causal),
            sample(3, 0, AttentionMode::Bidirectional),
            sample(3, 1, AttentionMode::Bidirectional),
        ];
        split_into_micro_batches(&samples, max_tokens)
            .into_iter()
            .map(|micro_batch| (micro_batch.len(), count_tokens(micro_batch)))
            .collect()
    }

    #[test]
    fn a_micro_batch_has_one_attention_mode() {
        // After the first causal prompt's 45 tokens, a question about the same record adds 5, and
        // each new record adds 35. The two bidirectional prompts share nothing.
        assert_eq!(micro_batch_sizes(1000), [(4, 120), (2, 90)]);
    }

    #[test]
    fn a_micro_batch_stays_within_the_token_limit() {
        // The first three samples fill the limit exactly: 45 + 5 + 35 tokens.
        assert_eq!(micro_batch_sizes(85), [(3, 85), (1, 45), (1, 45), (1, 45)]);
    }

    #[test]
    fn causal_questions_about_one_record_are_never_split() {
        assert_eq!(micro_batch_sizes(1)[..2], [(2, 50), (1, 45)]);
    }
}
