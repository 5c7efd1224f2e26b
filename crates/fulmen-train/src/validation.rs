//! Scores on held-out rows, in each mode that is trained.

use fulmen_calibrate::{Evaluation, evaluate};
use fulmen_data::{Dataset, Read, Reads};
use fulmen_decision::AttentionMode;
use fulmen_engine::Package;
use fulmen_models::TextModel;

use crate::passes::{hidden_states, passes, read};
use crate::{Example, Settings, TrainError};

pub struct Validator {
    examples: Vec<Example>,
    /// For each example, its read without logits.
    blanks: Vec<Read>,
    pass_tokens: usize,
}

impl Validator {
    pub fn new(data: &Dataset, package: &Package, settings: &Settings) -> Result<Self, TrainError> {
        let (prompts, mut examples, mut blanks) = (data.prompts(&package.prompter)?, Vec::new(), Vec::new());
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
                blanks.extend((0..prompts.len()).map(|at| data.rows[row].read(at, mode, Vec::new())));
            }
        }
        Ok(Self { examples, blanks, pass_tokens: settings.pass_tokens })
    }

    pub fn cache_hidden_states(&mut self, model: &TextModel) {
        let states = Vec::from_iter(
            passes(&self.examples, self.pass_tokens).into_iter().flat_map(|pass| hidden_states(model, pass)),
        );
        self.examples.iter_mut().zip(states).for_each(|(example, hidden)| example.hidden = Some(hidden));
    }

    /// `None` if a logit is not finite.
    pub fn score(&self, model: &TextModel) -> Option<Evaluation> {
        let model = model.frozen();
        let logits = passes(&self.examples, self.pass_tokens).into_iter().flat_map(|pass| read(&model, pass));
        let reads = self.blanks.iter().zip(logits).map(|(blank, logits)| {
            logits.iter().all(|logit| logit.is_finite()).then(|| Read { logits, ..blank.clone() })
        });
        Some(evaluate(&Reads { header: Default::default(), reads: reads.collect::<Option<_>>()? }))
    }
}
