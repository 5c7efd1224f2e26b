//! Metrics on the held-out validation rows, in each attention mode that is trained.

use fulmen_calibrate::{Evaluation, evaluate};
use fulmen_data::{Dataset, OptionPool, Read, Reads, TrainedOn};
use fulmen_decision::AttentionMode;
use fulmen_loader::ModelFiles;
use fulmen_ranks::Ranks;

use crate::error::TrainError;
use crate::micro_batch::{MicroBatch, cache_hidden_states, split_into_micro_batches};
use crate::replicas::Replica;
use crate::sample::TrainingSample;
use crate::settings::TrainingSettings;

/// The validation rows, rendered once and evaluated at intervals.
pub struct ValidationSet {
    samples: Vec<TrainingSample>,
    /// For each sample, its read (its label and metadata for evaluation) with the logits empty.
    read_templates: Vec<Read>,
    micro_batch_tokens: usize,
}

impl ValidationSet {
    pub fn new(
        data: &Dataset,
        model_files: &ModelFiles,
        settings: &TrainingSettings,
    ) -> Result<Self, TrainError> {
        let prompts_by_row = data.prompts(&model_files.prompter)?;
        let mut modes = Vec::new();
        if settings.two_way < 1.0 {
            modes.push(AttentionMode::Causal);
        }
        if settings.two_way > 0.0 {
            modes.push(AttentionMode::Bidirectional);
        }

        let mut samples = Vec::new();
        let mut read_templates = Vec::new();
        let mut option_pool = OptionPool::default();
        for mode in modes {
            for (row, prompts) in prompts_by_row.iter().enumerate() {
                for (question, prompt) in prompts.iter().enumerate() {
                    // No loss is computed here, so a sample needs neither target nor weight.
                    samples.push(TrainingSample {
                        prompt: prompt.clone(),
                        target: Vec::new(),
                        weight: 0.0,
                        mode,
                        row,
                        hidden: None,
                    });
                    let mut template = data.rows[row].read(question, mode, Vec::new());
                    option_pool.share(&mut template.options);
                    read_templates.push(template);
                }
            }
        }
        Ok(Self {
            samples,
            read_templates,
            micro_batch_tokens: settings.pass_tokens,
        })
    }

    /// Counts the validation questions that also occur in the training data.
    pub fn count_leaked_questions(&self, trained_on: &TrainedOn) -> usize {
        // Each question appears once for each attention mode, so only one mode is counted.
        let mut reads: Vec<Read> = self
            .read_templates
            .iter()
            .filter(|read| read.attention_mode == self.read_templates[0].attention_mode)
            .cloned()
            .collect();
        trained_on.mark(&mut reads);
        // `mark` has set the `flaw` of each read whose question was trained on.
        reads.iter().filter(|read| read.flaw.is_some()).count()
    }

    /// Caches each sample's final hidden state, for a run that trains only the output head.
    pub fn cache_hidden_states(
        &mut self,
        replica: &Replica,
        ranks: &Ranks,
    ) -> Result<(), TrainError> {
        let max_tokens = self.micro_batch_tokens;
        cache_hidden_states(&mut self.samples, max_tokens, replica, ranks, |_| true)?;
        Ok(())
    }

    /// Evaluates the model without gradients, with the micro-batches divided among the `ranks`.
    /// Returns `None` if any logit is not finite.
    pub fn evaluate(
        &self,
        replica: &Replica,
        ranks: &Ranks,
    ) -> Result<Option<Evaluation>, TrainError> {
        let model = replica.model.frozen();
        let micro_batches = split_into_micro_batches(&self.samples, self.micro_batch_tokens);
        let by_micro_batch = ranks.map(&micro_batches, |own| {
            let run = |samples: &&[TrainingSample]| {
                MicroBatch::new(samples, &replica.encoder)?.forward(&model)
            };
            own.into_iter().map(run).collect()
        })?;
        let option_logits: Vec<Vec<f64>> = by_micro_batch.into_iter().flatten().collect();
        if !option_logits
            .iter()
            .flatten()
            .all(|logit| logit.is_finite())
        {
            return Ok(None);
        }
        let reads = self
            .read_templates
            .iter()
            .zip(option_logits)
            .map(|(template, logits)| Read {
                logits,
                ..template.clone()
            })
            .collect();
        Ok(Some(evaluate(&Reads::new(Default::default(), reads))))
    }
}
