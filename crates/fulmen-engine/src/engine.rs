//! Runs prompts through a model and returns their label logits.

use fulmen_data::{Read, Row};
use fulmen_decision::{AttentionMode, Prompt, common_prefix_len};
use fulmen_kernels::{Ops, to_vec};
use fulmen_models::{State, TextModel};

use crate::{Batch, EngineError, Progress};

/// How many tokens a pass takes besides its first prompt. It bounds memory, and is enough to keep the
/// matrix products efficient.
const BATCH_TOKENS: usize = 1024;
/// Rows read between two updates of the progress bar.
const ROWS_PER_STEP: usize = 8;

/// A model, with the state of the text that starts every prompt.
pub struct Engine {
    model: TextModel,
    opening: Vec<u32>,
    opening_state: Option<State>,
}

impl Engine {
    /// Runs `opening` once. Prompts that start with it continue from its state.
    pub fn new(model: TextModel, opening: Vec<u32>) -> Self {
        let remember = || model.remember(Batch::new(&[&opening], 0).input(&model, None));
        Self { opening_state: (!opening.is_empty()).then(remember), opening, model }
    }

    /// The logit of each label token of each prompt.
    pub fn read(&self, prompts: &[&Prompt]) -> Result<Vec<Vec<f32>>, EngineError> {
        let mut order: Vec<usize> = (0..prompts.len()).collect();
        order.sort_by_key(|&index| &prompts[index].token_ids);
        let sorted: Vec<&[u32]> = order.iter().map(|&index| prompts[index].token_ids.as_slice()).collect();
        let mut logits = vec![Vec::new(); prompts.len()];
        let mut done = 0;
        while done < sorted.len() {
            let batch = done..done + batch_len(&sorted[done..]);
            let labels: Vec<&[u32]> =
                order[batch.clone()].iter().map(|&at| prompts[at].label_ids.as_slice()).collect();
            let mut values = self.run(&sorted[batch.clone()], &labels)?.into_iter();
            for (&index, labels) in order[batch.clone()].iter().zip(labels) {
                logits[index] = values.by_ref().take(labels.len()).collect();
            }
            done = batch.end;
        }
        Ok(logits)
    }

    /// Reads each question of `rows`, given each row's prompts. `progress` counts questions.
    pub fn read_rows(
        &self,
        rows: &[Row],
        prompts: &[Vec<Prompt>],
        progress: &Progress,
    ) -> Result<Vec<Read>, EngineError> {
        let mut reads = Vec::new();
        for (rows, prompts) in rows.chunks(ROWS_PER_STEP).zip(prompts.chunks(ROWS_PER_STEP)) {
            let prompts: Vec<&Prompt> = prompts.iter().flatten().collect();
            let questions = rows
                .iter()
                .flat_map(|row| row.request.questions.iter().zip(&row.golds).map(move |q| (row, q)));
            for (((row, (question, gold)), prompt), logits) in
                questions.zip(&prompts).zip(self.read(&prompts)?)
            {
                reads.push(Read {
                    id: row.id.clone(),
                    group: row.group.clone(),
                    family: row.family.clone(),
                    question: question.id.clone(),
                    kind: question.kind,
                    attention_mode: AttentionMode::Causal,
                    options: question.options.iter().map(|option| option.key.clone()).collect(),
                    logits: prompt.option_logits(&logits),
                    gold: gold.option,
                    target: gold.target.clone(),
                });
            }
            progress.advance(prompts.len());
        }
        Ok(reads)
    }

    /// The model's ops.
    pub fn ops(&self) -> &Ops {
        self.model.ops()
    }

    /// One pass: the logits of each sequence's own labels, joined in order.
    pub fn run(&self, sequences: &[&[u32]], labels: &[&[u32]]) -> Result<Vec<f32>, EngineError> {
        let continues =
            |tokens: &&[u32]| tokens.len() > self.opening.len() && tokens.starts_with(&self.opening);
        let carried = self.opening_state.as_ref().filter(|_| sequences.iter().all(continues));
        let batch = Batch::new(sequences, carried.map_or(0, |_| self.opening.len()));
        // On a thread of the pool, the kernels hand out work without putting this thread to sleep.
        let logits = rayon::scope(|_| to_vec(batch.label_logits(&self.model, carried, labels)));
        if logits.iter().all(|logit| logit.is_finite()) { Ok(logits) } else { Err(EngineError::NotFinite) }
    }
}

/// How many of the sorted sequences go into the next pass. After a long first one, as much again is
/// allowed, so that recomputing a shared record never more than doubles the work.
fn batch_len(sorted: &[&[u32]]) -> usize {
    let mut room = BATCH_TOKENS.max(sorted[0].len());
    let fits = |[previous, next]: &&[&[u32]; 2]| {
        room.checked_sub(next.len() - common_prefix_len([*previous, *next])).map(|left| room = left).is_some()
    };
    1 + sorted.array_windows().take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_tokens_count_against_a_batch() {
        let prompt = |record: u32, question: u32| [vec![record; 900], vec![question; 400]].concat();
        let prompts = [prompt(1, 5), prompt(1, 6), prompt(1, 7), prompt(1, 8), prompt(1, 9), prompt(2, 5)];
        let sorted = prompts.each_ref().map(Vec::as_slice);
        assert_eq!([batch_len(&sorted), batch_len(&sorted[3..]), batch_len(&sorted[5..])], [4, 2, 1]);
    }
}
