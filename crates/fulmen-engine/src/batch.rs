//! Prompts merged into a tree, so that one pass computes each shared prefix once.

use std::ops::Range;

use burn::tensor::Tensor;
use fulmen_decision::common_prefix_len;
use fulmen_kernels::TokenTree;
use fulmen_models::{Input, State, TextModel};

use crate::Images;

/// The tokens of one forward pass.
pub struct Batch<'a> {
    token_ids: Vec<u32>,
    positions: Vec<[usize; 3]>,
    images: &'a Images,
    /// The rows of each image.
    image_rows: Vec<Range<usize>>,
    tree: TokenTree,
    /// The rows at which sequences end, ascending and distinct.
    outputs: Vec<usize>,
    /// For each sequence, its index in `outputs`.
    output_of: Vec<usize>,
    two_way: bool,
}

impl<'a> Batch<'a> {
    fn empty(carried: usize, images: &'a Images) -> Self {
        Self {
            token_ids: Vec::new(),
            positions: Vec::new(),
            images,
            image_rows: Vec::new(),
            tree: TokenTree::new(carried),
            outputs: Vec::new(),
            output_of: Vec::new(),
            two_way: false,
        }
    }

    /// Adds the tokens of `sequence` from `start` on as a branch, and returns its index.
    fn push(&mut self, parent: Option<usize>, sequence: &[u32], start: usize) -> usize {
        for (run, image) in self.images.runs(&sequence[start..]) {
            self.image_rows
                .extend(image.map(|_| self.token_ids.len()..self.token_ids.len() + run.len()));
            self.token_ids.extend(run);
        }
        self.positions
            .extend(self.images.positions(sequence, start));
        self.tree.push(parent, sequence.len() - start)
    }

    /// Merges sequences that all start with the same `carried` tokens, and are all longer than that.
    pub fn new(sequences: &[&[u32]], carried: usize, images: &'a Images) -> Self {
        Self::with_trunk(sequences, carried, usize::MAX, images)
    }

    /// As [`new`](Self::new), but the first branch ends after `trunk_end` tokens at the latest.
    pub(crate) fn with_trunk(
        sequences: &[&[u32]],
        carried: usize,
        trunk_end: usize,
        images: &'a Images,
    ) -> Self {
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index]);
        let mut batch = Self {
            output_of: vec![0; sequences.len()],
            ..Self::empty(carried, images)
        };

        // Each entry holds sorted sequences that agree on their first `depth` tokens and go on after them.
        let mut pending = vec![(order.as_slice(), carried, None)];
        while let Some((members, depth, parent)) = pending.pop() {
            for group in members.chunk_by(|&a, &b| sequences[a][depth] == sequences[b][depth]) {
                let (first, last) = (
                    &sequences[group[0]][depth..],
                    &sequences[group[group.len() - 1]][depth..],
                );
                let shared = common_prefix_len([first, last]).min(if batch.token_ids.is_empty() {
                    trunk_end - depth
                } else {
                    usize::MAX
                });
                let branch = batch.push(parent, &sequences[group[0]][..depth + shared], depth);
                let (ended, longer) = group
                    .split_at(group.partition_point(|&at| sequences[at].len() == depth + shared));
                if !ended.is_empty() {
                    ended
                        .iter()
                        .for_each(|&at| batch.output_of[at] = batch.outputs.len());
                    batch.outputs.push(batch.tree.rows() - 1);
                }
                pending.push((longer, depth + shared, Some(branch)));
            }
        }
        batch
    }

    /// Sequences that are read two-way, and so share nothing.
    pub fn two_way(sequences: &[&[u32]], images: &'a Images) -> Self {
        let mut batch = Self {
            output_of: (0..sequences.len()).collect(),
            two_way: true,
            ..Self::empty(0, images)
        };
        for sequence in sequences {
            batch.push(None, sequence, 0);
            batch.outputs.push(batch.tree.rows() - 1);
        }
        batch
    }

    /// What the model takes.
    pub fn input(&self, model: &TextModel, carried: Option<State>) -> Input<'_> {
        let runs = self.images.runs(&self.token_ids);
        let parts = Vec::from_iter(runs.map(|(run, image)| {
            image.map_or_else(|| model.embed(run), |image| image.embeddings.clone())
        }));
        Input {
            embeddings: model.ops().join(parts, 0),
            positions: self.positions.clone(),
            images: &self.image_rows,
            tree: &self.tree,
            outputs: &self.outputs,
            carried,
            planned_tokens: 0,
            two_way: self.two_way,
        }
    }

    /// The logits of each sequence's own `labels` after its last token, joined in the order given.
    pub fn label_logits(
        &self,
        model: &TextModel,
        carried: Option<State>,
        labels: &[&[u32]],
    ) -> Tensor<1> {
        self.logits_from(model, model.forward(self.input(model, carried)), labels)
    }

    /// The same, from the final hidden states.
    pub fn logits_from(
        &self,
        model: &TextModel,
        hidden: Tensor<2>,
        labels: &[&[u32]],
    ) -> Tensor<1> {
        logits_of_rows(model, hidden, &self.output_of, labels)
    }

    /// For each sequence, its row of the final hidden states.
    pub fn output_rows(&self) -> &[usize] {
        &self.output_of
    }
}

/// The logits of each set of `labels` at its row of the final hidden states, joined in order.
pub fn logits_of_rows(
    model: &TextModel,
    hidden: Tensor<2>,
    rows: &[usize],
    labels: &[&[u32]],
) -> Tensor<1> {
    let mut distinct = labels.concat();
    distinct.sort_unstable();
    distinct.dedup();
    let logits = model.logits(hidden, &distinct);
    let cell =
        |row: usize, id: &u32| row * distinct.len() + distinct.partition_point(|other| other < id);
    let cells = labels
        .iter()
        .zip(rows)
        .flat_map(|(ids, &row)| ids.iter().map(move |id| cell(row, id)));
    model
        .ops()
        .select(logits.flatten(0, 1), &cells.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distinct_prefix_is_one_row_and_each_sequence_a_path() {
        let sequences: [&[u32]; 6] = [
            &[9, 1, 2, 3],
            &[9, 7],
            &[9, 1, 2],
            &[9, 1, 2, 4, 5],
            &[9, 1, 2, 3],
            &[9, 1, 6],
        ];
        let images = Images::default();
        let batch = Batch::new(&sequences, 1, &images);
        assert_eq!(batch.token_ids.len(), 7);
        for (sequence, &output) in sequences.iter().zip(&batch.output_of) {
            let branches = batch.tree.branches();
            let leaf = branches
                .iter()
                .find(|branch| branch.rows.end == batch.outputs[output] + 1);
            let lineage: Vec<_> =
                std::iter::successors(leaf, |branch| branch.parent.map(|at| &branches[at]))
                    .collect();
            let path = lineage
                .iter()
                .rev()
                .flat_map(|branch| &batch.token_ids[branch.rows.clone()]);
            assert!(path.eq(&sequence[1..]), "{sequence:?}");
        }
    }
}
