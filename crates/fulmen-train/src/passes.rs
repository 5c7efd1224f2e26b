//! A step's questions through the model, in passes of bounded size.

use std::sync::Arc;

use burn::tensor::Tensor;
use fulmen_decision::{AttentionMode, Prompt, common_prefix_len};
use fulmen_engine::{Batch, logits_of_rows};
use fulmen_kernels::to_vec;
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
        let (ids, before) = (example.prompt.token_ids.as_slice(), previous.replace(example));
        let shared = before.filter(|before| [before.mode, example.mode] == [AttentionMode::Causal; 2]);
        if example.hidden.is_some() {
            1
        } else {
            ids.len() - shared.map_or(0, |before| common_prefix_len([ids, &before.prompt.token_ids]))
        }
    };
    examples.iter().map(own).sum()
}

/// Runs of one mode that fit `budget`. One-way questions about a record stay together even if they do not.
pub fn passes(examples: &[Example], budget: usize) -> Vec<&[Example]> {
    let (mut passes, mut start, mut end, mut used) = (Vec::new(), 0, 0, 0);
    for unit in examples.chunk_by(|a, b| a.row == b.row && [a.mode, b.mode] == [AttentionMode::Causal; 2]) {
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

fn batch(pass: &[Example]) -> Batch {
    let sequences = Vec::from_iter(pass.iter().map(|example| example.prompt.token_ids.as_slice()));
    match pass[0].mode {
        AttentionMode::Causal => Batch::new(&sequences, 0),
        AttentionMode::Bidirectional => Batch::two_way(&sequences),
    }
}

fn labels(pass: &[Example]) -> Vec<&[u32]> {
    pass.iter().map(|example| example.prompt.label_ids.as_slice()).collect()
}

fn label_logits(model: &TextModel, pass: &[Example]) -> Tensor<1> {
    let Some(cached) = pass.iter().map(|example| example.hidden.as_deref()).collect::<Option<Vec<_>>>()
    else {
        return batch(pass).label_logits(model, None, &labels(pass));
    };
    let hidden = model.ops().tensor(cached.concat(), [pass.len(), cached[0].len()]);
    logits_of_rows(model, hidden, &Vec::from_iter(0..pass.len()), &labels(pass))
}

fn by_option(logits: Tensor<1>, pass: &[Example]) -> Vec<Vec<f64>> {
    let mut logits = to_vec(logits).into_iter();
    let own = |Example { prompt, .. }: &Example| {
        prompt.option_logits(&Vec::from_iter(logits.by_ref().take(prompt.label_ids.len())))
    };
    pass.iter().map(own).collect()
}

/// One pass: each question's logit for each option.
pub fn read(model: &TextModel, pass: &[Example]) -> Vec<Vec<f64>> {
    by_option(label_logits(model, pass), pass)
}

/// One pass: each question's final hidden state.
pub fn hidden_states(model: &TextModel, pass: &[Example]) -> Vec<Arc<[f32]>> {
    let batch = batch(pass);
    let hidden = model.forward(batch.input(model, None));
    let (width, values) = (hidden.dims()[1], to_vec(hidden));
    batch.output_rows().iter().map(|row| values[row * width..][..width].into()).collect()
}

/// One pass there and back, which adds its gradients to `sums`. Returns its loss, and the logits as `read` does.
pub fn learn(
    model: &TextModel,
    pass: &[Example],
    recomputes: bool,
    sums: &mut Parameters,
) -> (f32, Vec<Vec<f64>>) {
    let mut result = (0.0, Vec::new());
    let mut loss_of = |logits: Tensor<1>| {
        let loss = loss(model.ops(), logits.clone(), pass);
        result = (to_vec(loss.clone())[0], by_option(logits, pass));
        loss
    };
    if recomputes && pass[0].hidden.is_none() {
        let batch = batch(pass);
        model.add_gradients_by_layer(
            batch.input(model, None),
            |hidden| loss_of(batch.logits_from(model, hidden, &labels(pass))),
            sums,
        );
    } else {
        model.add_gradients(loss_of(label_logits(model, pass)), sums);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_keeps_to_its_budget_and_mode_but_never_divides_a_one_way_record() {
        let example = |(row, question, two_way): (usize, u32, bool)| {
            let mut prompt = Prompt::of_labels(vec![1, 2]);
            prompt.token_ids = [vec![0; 10], vec![row as u32 + 1; 30], vec![question + 100; 5]].concat();
            let mode = if two_way { AttentionMode::Bidirectional } else { AttentionMode::Causal };
            Example { prompt, target: Vec::new(), weight: 1.0, mode, row, hidden: None }
        };
        let examples =
            [(0, 0, false), (0, 1, false), (1, 0, false), (2, 0, false), (3, 0, true), (3, 1, true)]
                .map(example);
        let sizes = |budget| {
            Vec::from_iter(passes(&examples, budget).iter().map(|pass| (pass.len(), tokens(None, pass))))
        };
        assert_eq!(sizes(1000), [(4, 120), (2, 90)]);
        assert_eq!(sizes(85), [(3, 85), (1, 45), (1, 45), (1, 45)]);
        assert_eq!(sizes(1)[..2], [(2, 50), (1, 45)]);
    }
}
