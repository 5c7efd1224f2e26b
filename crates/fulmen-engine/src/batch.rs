//! Merges prompts into a prefix tree, so that one forward pass computes each shared prefix once.
//!
//! A *row* here is a row of a tensor, and never a labelled row of a dataset. `labels` are the ids
//! of label tokens.

use std::ops::Range;

use burn::tensor::Tensor;
use fulmen_decision::common_prefix_len;
use fulmen_kernels::TokenTree;
use fulmen_models::{ForwardInput, ModelCache, TextModel};

use crate::images::EncodedImages;

/// The tokens of one forward pass. Each token is one *row* of the pass's activations.
pub struct TokenBatch<'a> {
    token_ids: Vec<u32>,
    /// Each row's rotary position on the time, height and width axes.
    positions: Vec<[usize; 3]>,
    images: &'a EncodedImages,
    /// The rows of each image.
    image_rows: Vec<Range<usize>>,
    tree: TokenTree,
    /// The rows at which sequences end, ascending and distinct. The model outputs only these rows.
    end_rows: Vec<usize>,
    /// For each sequence, its index in `end_rows`.
    output_indices: Vec<usize>,
    is_bidirectional: bool,
    saved_prefixes: Vec<SavedPrefix>,
}

/// The start of a sequence, after which a prefill of the batch returns the KV cache.
pub(crate) struct SavedPrefix {
    /// The index of a sequence that starts with it.
    pub sequence: usize,
    /// Its length, with the tokens that were cached before.
    pub tokens: usize,
    /// Its index among the caches that the prefill returns.
    pub cache_index: usize,
}

/// Sequences that agree on their first `depth` tokens, and whose further tokens are not yet in the
/// tree.
struct PendingSubtree<'a> {
    /// The sequences' indices, in sorted order of the sequences.
    members: &'a [usize],
    depth: usize,
    /// The branch that ends at `depth`, unless the KV cache ends there.
    parent: Option<usize>,
}

impl<'a> TokenBatch<'a> {
    fn empty(cached_tokens: usize, images: &'a EncodedImages) -> Self {
        Self {
            token_ids: Vec::new(),
            positions: Vec::new(),
            images,
            image_rows: Vec::new(),
            tree: TokenTree::new(cached_tokens),
            end_rows: Vec::new(),
            output_indices: Vec::new(),
            is_bidirectional: false,
            saved_prefixes: Vec::new(),
        }
    }

    /// Adds `sequence[start..]` as a branch of the tree, and returns the branch's index.
    fn push_branch(&mut self, parent: Option<usize>, sequence: &[u32], start: usize) -> usize {
        for segment in self.images.segments(&sequence[start..]) {
            if segment.image.is_some() {
                let first_row = self.token_ids.len();
                self.image_rows
                    .push(first_row..first_row + segment.ids.len());
            }
            self.token_ids.extend(segment.ids);
        }
        self.positions
            .extend(self.images.positions(sequence, start));
        self.tree.push(parent, sequence.len() - start)
    }

    /// Merges sequences for causal attention. The sequences must all start with the same
    /// `cached_tokens` tokens, which are in the KV cache and so are left out, and must all be
    /// longer than that.
    pub fn new(sequences: &[&[u32]], cached_tokens: usize, images: &'a EncodedImages) -> Self {
        let nothing_to_save = vec![0; sequences.len()];
        Self::saving(sequences, cached_tokens, &nothing_to_save, images)
    }

    /// Like [`new`](Self::new), but a prefill also returns the KV cache after the first
    /// `saved_lens[i]` tokens of each sequence, unless those are cached already.
    pub(crate) fn saving(
        sequences: &[&[u32]],
        cached_tokens: usize,
        saved_lens: &[usize],
        images: &'a EncodedImages,
    ) -> Self {
        let mut order: Vec<usize> = (0..sequences.len()).collect();
        order.sort_by_key(|&index| sequences[index]);
        let mut batch = Self::empty(cached_tokens, images);
        batch.output_indices = vec![0; sequences.len()];

        let mut pending = vec![PendingSubtree {
            members: &order,
            depth: cached_tokens,
            parent: None,
        }];
        while let Some(PendingSubtree {
            members,
            depth,
            parent,
        }) = pending.pop()
        {
            // Sequences with the same next token share a branch, for as long as they all agree.
            for group in members.chunk_by(|&a, &b| sequences[a][depth] == sequences[b][depth]) {
                let first = sequences[group[0]];
                let last = sequences[group[group.len() - 1]];
                let mut branch_end = depth + common_prefix_len([&first[depth..], &last[depth..]]);
                // A cache exists only at the end of a branch, so a prefix to save ends its branch.
                let to_save = group
                    .iter()
                    .copied()
                    .filter(|&index| (depth + 1..=branch_end).contains(&saved_lens[index]))
                    .min_by_key(|&index| saved_lens[index]);
                if let Some(sequence) = to_save {
                    branch_end = saved_lens[sequence];
                }
                let branch = batch.push_branch(parent, &first[..branch_end], depth);
                if let Some(sequence) = to_save {
                    batch.saved_prefixes.push(SavedPrefix {
                        sequence,
                        tokens: branch_end,
                        cache_index: batch.tree.save_last_branch(),
                    });
                }

                // Sequences that end with this branch are sorted before those that go on.
                let ended_count =
                    group.partition_point(|&index| sequences[index].len() == branch_end);
                let (ended, longer) = group.split_at(ended_count);
                if !ended.is_empty() {
                    for &index in ended {
                        batch.output_indices[index] = batch.end_rows.len();
                    }
                    batch.end_rows.push(batch.tree.rows() - 1);
                }
                pending.push(PendingSubtree {
                    members: longer,
                    depth: branch_end,
                    parent: Some(branch),
                });
            }
        }
        batch
    }

    /// Batches sequences for two-way (bidirectional) attention, under which they share no prefix.
    pub fn two_way(sequences: &[&[u32]], images: &'a EncodedImages) -> Self {
        let mut batch = Self::empty(0, images);
        batch.output_indices = (0..sequences.len()).collect();
        batch.is_bidirectional = true;
        for sequence in sequences {
            batch.push_branch(None, sequence, 0);
            batch.end_rows.push(batch.tree.rows() - 1);
        }
        batch
    }

    /// How many tokens the pass computes.
    pub(crate) fn rows(&self) -> usize {
        self.token_ids.len()
    }

    pub(crate) fn saved_prefixes(&self) -> &[SavedPrefix] {
        &self.saved_prefixes
    }

    /// Embeds the tokens and images, and returns the input of the model's forward pass.
    pub fn input(&self, model: &TextModel, kv_cache: Option<ModelCache>) -> ForwardInput<'_> {
        let embeddings: Vec<_> = self
            .images
            .segments(&self.token_ids)
            .map(|segment| match segment.image {
                Some(image) => image.embeddings.clone(),
                None => model.embed(segment.ids),
            })
            .collect();
        ForwardInput {
            embeddings: model.ops().cat(embeddings, 0),
            positions: self.positions.clone(),
            images: &self.image_rows,
            tree: &self.tree,
            outputs: &self.end_rows,
            cache: kv_cache,
            // No room is reserved in the KV cache, unless the caller raises this number.
            planned_tokens: 0,
            two_way: self.is_bidirectional,
        }
    }

    /// Runs the model, and returns the logits of `labels[i]` at the end of sequence `i`,
    /// concatenated in the order in which the sequences were given.
    pub fn label_logits(
        &self,
        model: &TextModel,
        kv_cache: Option<ModelCache>,
        labels: &[&[u32]],
    ) -> Tensor<1> {
        let hidden = model.forward(self.input(model, kv_cache));
        self.logits_from(model, hidden, labels)
    }

    /// Like [`label_logits`](Self::label_logits), given the final hidden states that the model
    /// computed for this batch, `[outputs, hidden_size]`.
    pub fn logits_from(
        &self,
        model: &TextModel,
        hidden: Tensor<2>,
        labels: &[&[u32]],
    ) -> Tensor<1> {
        logits_of_rows(model, hidden, &self.output_indices, labels)
    }

    /// For each sequence, its row of the final hidden states. This indexes the model's output,
    /// which has only the `end_rows`, and not the rows of the whole pass.
    pub fn output_rows(&self) -> &[usize] {
        &self.output_indices
    }
}

/// The logits of the tokens `labels[i]` at row `rows[i]` of the final hidden states.
///
/// # Shapes
/// - `hidden`: `[outputs, hidden_size]`; returns `[total number of labels]`
pub fn logits_of_rows(
    model: &TextModel,
    hidden: Tensor<2>,
    rows: &[usize],
    labels: &[&[u32]],
) -> Tensor<1> {
    let mut distinct_labels = labels.concat();
    distinct_labels.sort_unstable();
    distinct_labels.dedup();
    // `[outputs, distinct labels]`
    let logits = model.logits(hidden, &distinct_labels);

    let mut flat_indices = Vec::new();
    for (label_ids, &row) in labels.iter().zip(rows) {
        for id in *label_ids {
            let column = distinct_labels.partition_point(|other| other < id);
            flat_indices.push(row * distinct_labels.len() + column);
        }
    }
    model.ops().select(logits.flatten(0, 1), &flat_indices)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEQUENCES: [&[u32]; 6] = [
        &[9, 1, 2, 3],
        &[9, 7],
        &[9, 1, 2],
        &[9, 1, 2, 4, 5],
        &[9, 1, 2, 3],
        &[9, 1, 6],
    ];

    #[test]
    fn each_distinct_prefix_is_one_row() {
        let images = EncodedImages::default();
        let batch = TokenBatch::new(&SEQUENCES, 1, &images);
        // The leading 9 is the one cached token. The rows are the prefixes that follow it: [1],
        // [1, 2], [1, 2, 3], [1, 2, 4], [1, 2, 4, 5], [1, 6] and [7].
        assert_eq!(batch.token_ids.len(), 7);
    }

    #[test]
    fn each_sequence_is_a_path_through_the_tree() {
        let images = EncodedImages::default();
        let batch = TokenBatch::new(&SEQUENCES, 1, &images);
        let branches = batch.tree.branches();
        for (sequence, &output) in SEQUENCES.iter().zip(&batch.output_indices) {
            let end_row = batch.end_rows[output];
            let mut next = branches
                .iter()
                .find(|branch| branch.rows.end == end_row + 1);
            let mut path: Vec<u32> = Vec::new();
            while let Some(branch) = next {
                path = [&batch.token_ids[branch.rows.clone()], &path[..]].concat();
                next = branch.parent.map(|parent| &branches[parent]);
            }
            // The first token counts as cached, and so is not in the tree.
            assert_eq!(path, sequence[1..]);
        }
    }
}
