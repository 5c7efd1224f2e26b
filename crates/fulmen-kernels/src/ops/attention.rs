use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;

use crate::{Ops, TokenTree, cpu};

/// Few enough that a block's scores stay in cache, and that little of them is masked.
const TUNED_BLOCK_QUERIES: usize = 32;
/// Bounds the plain version's scores to a strip of the matrix.
const PLAIN_BLOCK_QUERIES: usize = 512;

/// Queries of one branch, with the keys that any of them sees.
#[derive(Debug)]
pub(crate) struct QueryBlock {
    /// Rows of the query tensor.
    pub queries: Range<usize>,
    /// Rows of the key tensor, in sequence order.
    pub keys: Vec<usize>,
    /// For each query, the part of `keys` that it sees.
    pub visible: Vec<Range<usize>>,
}

/// Which keys each query sees. Layers of one kind share it.
#[derive(Clone, Debug)]
pub struct Mask(Arc<[QueryBlock]>);

impl Ops {
    /// The one-way mask for the tokens at `query_rows`, which ascend. Each sees itself and what precedes
    /// it in its sequence, `window` tokens at most. Keys are the carried tokens, then the tree's rows.
    pub fn causal_mask(&self, tree: &TokenTree, query_rows: &[usize], window: Option<usize>) -> Mask {
        let block_queries = if self.tuned.is_some() { TUNED_BLOCK_QUERIES } else { PLAIN_BLOCK_QUERIES };
        let (mut blocks, mut next) = (Vec::new(), 0);
        for branch in tree.branches() {
            let count = query_rows[next..].partition_point(|&row| row < branch.rows.end);
            let seen = |row: &usize| {
                let end = branch.depth + row - branch.rows.start + 1;
                window.map_or(0, |window| end.saturating_sub(window))..end
            };
            for rows in query_rows[next..next + count].chunks(block_queries) {
                let span = seen(&rows[0]).start..seen(&rows[rows.len() - 1]).end;
                let later = branch.depth + branch.rows.len() - span.end;
                let mut keys: Vec<_> =
                    tree.backwards(branch, tree.carried()).skip(later).take(span.len()).collect();
                keys.reverse();
                let visible =
                    rows.iter().map(seen).map(|seen| seen.start - span.start..seen.end - span.start);
                blocks.push(QueryBlock {
                    queries: next..next + rows.len(),
                    keys,
                    visible: visible.collect(),
                });
                next += rows.len();
            }
        }
        Mask(blocks.into())
    }

    /// `softmax(scale · query · keyᵀ) · value`, where consecutive query heads share a key head.
    ///
    /// # Shapes
    /// - `query`: `[queries, heads × head_dim]`; returns the same
    /// - `key`, `value`: `[keys, kv_heads × head_dim]`
    pub fn attention(
        &self,
        [query, key, value]: [Tensor<2>; 3],
        head_dim: usize,
        scale: f32,
        mask: &Mask,
    ) -> Tensor<2> {
        if let Some(isa) = self.tuned {
            return cpu::apply(
                cpu::Attention { isa, blocks: mask.0.clone(), head_dim, scale },
                [query, key, value],
            );
        }
        let (heads, kv_heads) = (query.dims()[1] / head_dim, key.dims()[1] / head_dim);
        let group = heads / kv_heads;
        let attend = |block: &QueryBlock| {
            let (queries, keys) = (block.queries.len(), block.keys.len());
            let by_head = |rows: &Tensor<2>| {
                self.select(rows.clone(), &block.keys).reshape([keys, kv_heads, head_dim]).swap_dims(0, 1)
            };
            // A group's heads become extra rows: Burn's autodiff is wrong when a product broadcasts over heads.
            let query =
                query.clone().narrow(0, block.queries.start, queries).reshape([queries, heads, head_dim]);
            let query = query.swap_dims(0, 1).reshape([kv_heads, group * queries, head_dim]);
            let scores =
                (query * scale).matmul(by_head(&key).swap_dims(1, 2)).reshape([heads, queries, keys]);
            let mut bias = vec![f32::MIN; queries * keys];
            for (row, visible) in bias.chunks_mut(keys).zip(&block.visible) {
                row[visible.clone()].fill(0.0);
            }
            let weights = softmax(scores + self.tensor(bias, [1, queries, keys]), 2);
            let mixed = weights.reshape([kv_heads, group * queries, keys]).matmul(by_head(&value));
            mixed.reshape([heads, queries, head_dim]).swap_dims(0, 1).reshape([queries, heads * head_dim])
        };
        Tensor::cat(mask.0.iter().map(attend).collect(), 0)
    }
}
