//! A step's questions through the model, in passes of bounded size.

use std::sync::Arc;

use burn::tensor::Tensor;
use fulmen_decision::{AttentionMode, Prompt};
use fulmen_engine::{Batch, EngineError, ImageEncoder, Sequences, logits_of_rows};
use fulmen_models::{Parameters, TextModel};

use crate::loss::loss;

/// One question to learn from.
#[derive(Clone, Debug)]
pub struct Example {
    /// The prompt, exactly as it is served.
    pub prompt: Prompt,
    /// A probability for each option.
    pub target: Vec<f64>,
    /// The factor on its cross-entropy.
    pub weight: f64,
    /// How it is read.
    pub mode: AttentionMode,
    /// The same for questions about one record.
    pub row: usize,
    /// The final hidden state, if nothing before the head is trained.
    pub hidden: Option<Arc<[f32]>>,
}

/// The tokens that `examples` add to a pass whose last prompt is `previous`, at most.
pub fn tokens<'a>(mut previous: Option<&'a Example>, examples: &'a [Example]) -> usize {
    let own = |example: &'a Example| {
        let shared = previous
            .replace(example)
            .filter(|before| [before.mode, example.mode] == [AttentionMode::Causal; 2]);
        if example.hidden.is_some() {
            1
        } else {
            example.prompt.token_ids.len()
                - shared.map_or(0, |before| example.prompt.shared_with(&before.prompt))
        }
    };
    examples.iter().map(own).sum()
}

/// Runs of one mode that fit `budget`. One-way questions about a record stay together even if they do not.
pub fn passes(examples: &[Example], budget: usize) -> Vec<&[Example]> {
    let (mut passes, mut start, mut end, mut used) = (Vec::new(), 0, 0, 0);
    for unit in
        examples.chunk_by(|a, b| a.row == b.row && [a.mode, b.mode] == [AttentionMode::Causal; 2])
    {
        used += tokens(examples[start..end].last(), unit);
        if end > start && (used > budget || examples[start].mode != unit[0].mode) {
            passes.push(&examples[start..end]);
            (start, used) = (end, tokens(None, unit));
        }
        end += unit.len();
    }
    passes.push(&examples[start..]);
    passes
}

/// One pass's questions, with their images encoded.
pub struct Pass<'a> {
    examples: &'a [Example],
    sequences: Sequences<'a>,
}

impl<'a> Pass<'a> {
    /// The questions must be of one mode.
    pub fn new(examples: &'a [Example], encoder: &ImageEncoder) -> Result<Self, EngineError> {
        let unread = examples
            .iter()
            .filter(|example| example.hidden.is_none())
            .map(|example| &example.prompt);
        Ok(Self {
            examples,
            sequences: encoder.sequences(&Vec::from_iter(unread), &|| true)?,
        })
    }

    fn batch(&self) -> Batch<'_> {
        match self.examples[0].mode {
            AttentionMode::Causal => Batch::new(&self.sequences.ids(), 0, &self.sequences.images),
            AttentionMode::Bidirectional => {
                Batch::two_way(&self.sequences.ids(), &self.sequences.images)
            }
        }
    }

    fn labels(&self) -> Vec<&[u32]> {
        self.examples
            .iter()
            .map(|example| example.prompt.label_ids.as_slice())
            .collect()
    }

    fn label_logits(&self, model: &TextModel) -> Tensor<1> {
        let Some(cached) = self
            .examples
            .iter()
            .map(|example| example.hidden.as_deref())
            .collect::<Option<Vec<_>>>()
        else {
            return self.batch().label_logits(model, None, &self.labels());
        };
        let hidden = model
            .ops()
            .tensor(cached.concat(), [cached.len(), cached[0].len()]);
        logits_of_rows(
            model,
            hidden,
            &Vec::from_iter(0..cached.len()),
            &self.labels(),
        )
    }

    fn by_option(&self, logits: Vec<f32>) -> Vec<Vec<f64>> {
        let mut logits = logits.into_iter();
        let own = |Example { prompt, .. }: &Example| {
            prompt.option_logits(&Vec::from_iter(
                logits.by_ref().take(prompt.label_ids.len()),
            ))
        };
        self.examples.iter().map(own).collect()
    }

    /// Each question's logit for each option.
    pub fn read(&self, model: &TextModel) -> Result<Vec<Vec<f64>>, EngineError> {
        Ok(self.by_option(model.ops().read_back(self.label_logits(model))?))
    }

    /// Each question's final hidden state.
    pub fn hidden_states(&self, model: &TextModel) -> Result<Vec<Arc<[f32]>>, EngineError> {
        let batch = self.batch();
        let hidden = model.forward(batch.input(model, None));
        let (width, values) = (hidden.dims()[1], model.ops().read_back(hidden)?);
        Ok(batch
            .output_rows()
            .iter()
            .map(|row| values[row * width..][..width].into())
            .collect())
    }

    /// There and back, which adds its gradients to `sums`. Returns its loss, and the logits as `read` does.
    pub fn learn(
        &self,
        model: &TextModel,
        recomputes: bool,
        sums: &mut Parameters,
    ) -> Result<(f32, Vec<Vec<f64>>), EngineError> {
        let mut results = Vec::new();
        let mut loss_of = |logits: Tensor<1>| {
            let loss = loss(model.ops(), logits.clone(), self.examples);
            results = vec![logits.without_autodiff(), loss.clone().without_autodiff()];
            loss
        };
        if (recomputes || model.ops().is_spread()) && self.examples[0].hidden.is_none() {
            let batch = self.batch();
            model.add_gradients_by_layer(
                batch.input(model, None),
                |hidden| loss_of(batch.logits_from(model, hidden, &self.labels())),
                sums,
            );
        } else {
            model.add_gradients(loss_of(self.label_logits(model)), sums);
        }
        // Only now, so that a GPU does not wait between the two passes.
        let mut values = model.ops().read_back(model.ops().join(results, 0))?;
        Ok((
            values.pop().expect("the loss is last"),
            self.by_option(values),
        ))
    }
}

/// Reads each example once, and keeps its final hidden state. `goes_on` is told of each pass's size.
pub fn cache_hidden_states(
    examples: &mut [Example],
    budget: usize,
    model: &TextModel,
    encoder: &ImageEncoder,
    goes_on: impl Fn(usize) -> bool,
) -> Result<(), EngineError> {
    let mut states = Vec::new();
    for pass in passes(examples, budget) {
        states.extend(Pass::new(pass, encoder)?.hidden_states(model)?);
        if !goes_on(pass.len()) {
            break;
        }
    }
    examples
        .iter_mut()
        .zip(states)
        .for_each(|(example, hidden)| example.hidden = Some(hidden));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_keeps_to_its_budget_and_mode_but_never_divides_a_one_way_record() {
        let example = |(row, question, two_way): (usize, u32, bool)| {
            let mut prompt = Prompt::of_labels(vec![1, 2]);
            prompt.token_ids = [
                vec![0; 10],
                vec![row as u32 + 1; 30],
                vec![question + 100; 5],
            ]
            .concat();
            let mode = if two_way {
                AttentionMode::Bidirectional
            } else {
                AttentionMode::Causal
            };
            Example {
                prompt,
                target: Vec::new(),
                weight: 1.0,
                mode,
                row,
                hidden: None,
            }
        };
        let examples = [
            (0, 0, false),
            (0, 1, false),
            (1, 0, false),
            (2, 0, false),
            (3, 0, true),
            (3, 1, true),
        ]
        .map(example);
        let sizes = |budget| {
            Vec::from_iter(
                passes(&examples, budget)
                    .iter()
                    .map(|pass| (pass.len(), tokens(None, pass))),
            )
        };
        assert_eq!(sizes(1000), [(4, 120), (2, 90)]);
        assert_eq!(sizes(85), [(3, 85), (1, 45), (1, 45), (1, 45)]);
        assert_eq!(sizes(1)[..2], [(2, 50), (1, 45)]);
    }
}
