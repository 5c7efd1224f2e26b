//! Prompts merged into a tree, so that one pass computes each shared prefix once.

use burn::tensor::Tensor;
use fulmen_decision::common_prefix_len;
use fulmen_kernels::TokenTree;
use fulmen_models::{Input, State, TextModel};

/// The tokens of one forward pass.
pub struct Batch {
    token_ids: Vec<u32>,
    tree: TokenTree,
    /// The rows at which sequences end, ascending and distinct.
    outputs: Vec<usize>,
    /// For each sequence, its index in `outputs`.
    output_of: Vec<usize>,
    two_way: bool,
}

impl Batch {
    /// Merges sequences that all start with the same `carried` tokens, and are all longer than that.
    pub fn new(sequences: &[&[u32]], carried: usize) -> Self {
        Self::with_trunk(sequences, carried, usize::MAX)
    }

    /// As [`new`](Self::new), but the first branch ends after `trunk_end` tokens at the latest.
    pub(crate) fn with_trunk(sequences: &[&[u32]], carried: usize, trunk_end: usize) -> Self {
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index]);
        let (token_ids, outputs, output_of) = (Vec::new(), Vec::new(), vec![0; sequences.len()]);
        let mut batch = Self { token_ids, tree: TokenTree::new(carried), outputs, output_of, two_way: false };

        // Each entry holds sorted sequences that agree on their first `depth` tokens and go on after them.
        let mut pending = vec![(order.as_slice(), carried, None)];
        while let Some((members, depth, parent)) = pending.pop() {
            for group in members.chunk_by(|&a, &b| sequences[a][depth] == sequences[b][depth]) {
                let (first, last) =
                    (&sequences[group[0]][depth..], &sequences[group[group.len() - 1]][depth..]);
                let shared = common_prefix_len([first, last]).min(if batch.token_ids.is_empty() {
                    trunk_end - depth
                } else {
                    usize::MAX
                });
                batch.token_ids.extend(&first[..shared]);
                let branch = batch.tree.push(parent, shared);
                let (ended, longer) =
                    group.split_at(group.partition_point(|&at| sequences[at].len() == depth + shared));
                if !ended.is_empty() {
                    ended.iter().for_each(|&at| batch.output_of[at] = batch.outputs.len());
                    batch.outputs.push(batch.tree.rows() - 1);
                }
                pending.push((longer, depth + shared, Some(branch)));
            }
        }
        batch
    }

    /// Sequences that are read two-way, and so share nothing.
    pub fn two_way(sequences: &[&[u32]]) -> Self {
        let mut tree = TokenTree::new(0);
        sequences.iter().for_each(|sequence| _ = tree.push(None, sequence.len()));
        let outputs = tree.branches().iter().map(|branch| branch.rows.end - 1).collect();
        Self {
            token_ids: sequences.concat(),
            tree,
            outputs,
            output_of: (0..sequences.len()).collect(),
            two_way: true,
        }
    }

    /// What the model takes.
    pub fn input<'a>(&'a self, model: &TextModel, carried: Option<&'a State>) -> Input<'a> {
        Input {
            embeddings: model.embed(&self.token_ids),
            positions: self.tree.depths().map(|position| [position; 3]).collect(),
            tree: &self.tree,
            outputs: &self.outputs,
            carried,
            two_way: self.two_way,
        }
    }

    /// The logits of each sequence's own `labels` after its last token, joined in the order given.
    pub fn label_logits(&self, model: &TextModel, carried: Option<&State>, labels: &[&[u32]]) -> Tensor<1> {
        self.logits_from(model, model.forward(self.input(model, carried)), labels)
    }

    /// The same, from the final hidden states.
    pub fn logits_from(&self, model: &TextModel, hidden: Tensor<2>, labels: &[&[u32]]) -> Tensor<1> {
        logits_of_rows(model, hidden, &self.output_of, labels)
    }

    /// For each sequence, its row of the final hidden states.
    pub fn output_rows(&self) -> &[usize] {
        &self.output_of
    }
}

/// The logits of each set of `labels` at its row of the final hidden states, joined in order.
pub fn logits_of_rows(model: &TextModel, hidden: Tensor<2>, rows: &[usize], labels: &[&[u32]]) -> Tensor<1> {
    let mut distinct = labels.concat();
    distinct.sort_unstable();
    distinct.dedup();
    let logits = model.logits(hidden, &distinct);
    let cell = |row: usize, id: &u32| row * distinct.len() + distinct.partition_point(|other| other < id);
    let cells = labels.iter().zip(rows).flat_map(|(ids, &row)| ids.iter().map(move |id| cell(row, id)));
    model.ops().select(logits.flatten(0, 1), &cells.collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distinct_prefix_is_one_row_and_each_sequence_a_path() {
        let sequences: [&[u32]; 6] =
            [&[9, 1, 2, 3], &[9, 7], &[9, 1, 2], &[9, 1, 2, 4, 5], &[9, 1, 2, 3], &[9, 1, 6]];
        let batch = Batch::new(&sequences, 1);
        assert_eq!(batch.token_ids.len(), 7);
        for (sequence, &output) in sequences.iter().zip(&batch.output_of) {
            let branches = batch.tree.branches();
            let leaf = branches.iter().find(|branch| branch.rows.end == batch.outputs[output] + 1);
            let lineage: Vec<_> =
                std::iter::successors(leaf, |branch| branch.parent.map(|at| &branches[at])).collect();
            let path = lineage.iter().rev().flat_map(|branch| &batch.token_ids[branch.rows.clone()]);
            assert!(path.eq(&sequence[1..]), "{sequence:?}");
        }
    }
}
