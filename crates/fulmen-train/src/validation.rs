//! Scores on held-out rows, in each mode that is trained.

use fulmen_calibrate::{Evaluation, evaluate};
use fulmen_data::{Dataset, Read, Reads, TrainedOn};
use fulmen_decision::AttentionMode;
use fulmen_engine::{ImageEncoder, Package};
use fulmen_models::TextModel;

use crate::passes::{Pass, cache_hidden_states, passes};
use crate::{Example, Settings, TrainError};

pub struct Validator {
    examples: Vec<Example>,
    /// For each example, its read without logits.
    blanks: Vec<Read>,
    pass_tokens: usize,
}

impl Validator {
    pub fn new(data: &Dataset, package: &Package, settings: &Settings) -> Result<Self, TrainError> {
        let (prompts, mut examples, mut blanks) =
            (data.prompts(&package.prompter)?, Vec::new(), Vec::new());
        let modes = [
            (settings.two_way < 1.0).then_some(AttentionMode::Causal),
            (settings.two_way > 0.0).then_some(AttentionMode::Bidirectional),
        ];
        for mode in modes.into_iter().flatten() {
            for (row, prompts) in prompts.iter().enumerate() {
                examples.extend(prompts.iter().map(|prompt| Example {
                    prompt: prompt.clone(),
                    target: Vec::new(),
                    weight: 0.0,
                    mode,
                    row,
                    hidden: None,
                }));
                blanks
                    .extend((0..prompts.len()).map(|at| data.rows[row].read(at, mode, Vec::new())));
            }
        }
        Ok(Self {
            examples,
            blanks,
            pass_tokens: settings.pass_tokens,
        })
    }

    /// How many of its questions are among those that are trained on.
    pub fn count_among(&self, trained_on: &TrainedOn) -> usize {
        let mut reads = Vec::from_iter(
            self.blanks
                .iter()
                .filter(|read| read.attention_mode == self.blanks[0].attention_mode)
                .cloned(),
        );
        trained_on.mark(&mut reads);
        reads.iter().filter(|read| read.flaw.is_some()).count()
    }

    pub fn cache_hidden_states(
        &mut self,
        model: &TextModel,
        encoder: &ImageEncoder,
    ) -> Result<(), TrainError> {
        Ok(cache_hidden_states(
            &mut self.examples,
            self.pass_tokens,
            model,
            encoder,
            |_| true,
        )?)
    }

    /// `None` if a logit is not finite.
    pub fn score(
        &self,
        model: &TextModel,
        encoder: &ImageEncoder,
    ) -> Result<Option<Evaluation>, TrainError> {
        let (model, mut logits) = (model.frozen(), Vec::new());
        for pass in passes(&self.examples, self.pass_tokens) {
            logits.extend(Pass::new(pass, encoder)?.read(&model)?);
        }
        let are_finite = logits.iter().flatten().all(|logit| logit.is_finite());
        let reads = self.blanks.iter().zip(logits).map(|(blank, logits)| Read {
            logits,
            ..blank.clone()
        });
        Ok(are_finite.then(|| evaluate(&Reads::new(Default::default(), reads.collect()))))
    }
}
