use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;

use crate::timings::Op;
use crate::{Branch, Ops, TokenTree, cpu};

/// Few enough that a block's scores stay in cache, and that little of them is masked.
const TUNED_BLOCK_QUERIES: usize = 32;
/// Where nothing is masked, more queries share the packing of each tile of keys.
const TUNED_TWO_WAY_QUERIES: usize = 192;
/// The plain version's scores are a strip of the matrix, of at most this many queries and cells for each head.
const PLAIN_BLOCK_QUERIES: usize = 512;
const PLAIN_BLOCK_SCORES: usize = 1 << 22;

/// Queries of one branch, with the keys that any of them sees.
#[derive(Debug)]
pub(crate) struct QueryBlock {
    /// Rows of the query tensor.
    pub queries: Range<usize>,
    /// For each query, the part of [`keys`](Self::keys) that it sees.
    pub visible: Vec<Range<usize>>,
    /// A branch's blocks share one list, or a mask would grow with the square of the length.
    pub branch_keys: Arc<[usize]>,
    /// This block's part of that list.
    pub span: Range<usize>,
}

impl QueryBlock {
    #[cfg(feature = "gpu")]
    pub fn shares_keys(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.branch_keys, &other.branch_keys)
    }

    /// Rows of the key tensor, in sequence order.
    pub fn keys(&self) -> &[usize] {
        &self.branch_keys[self.span.clone()]
    }
}

/// Which keys each query sees. Layers of one kind share it.
#[derive(Clone, Debug)]
pub struct Mask {
    blocks: Arc<[QueryBlock]>,
    #[cfg(feature = "gpu")]
    tiles: Option<Arc<crate::gpu::Tiles>>,
}

impl Ops {
    /// The one-way mask for the tokens at `query_rows`, which ascend. Each sees itself and what precedes
    /// it in its sequence, `window` tokens at most. Keys are the carried tokens, of which only the last
    /// `window` are kept, then the tree's rows. A row within one of the `open` runs, which ascend, also sees the
    /// rest of its run.
    pub fn causal_mask(
        &self,
        tree: &TokenTree,
        query_rows: &[usize],
        window: Option<usize>,
        open: &[Range<usize>],
    ) -> Mask {
        let window = window.unwrap_or(usize::MAX);
        self.mask(
            tree,
            query_rows,
            tree.carried().min(window),
            TUNED_BLOCK_QUERIES,
            |branch, row| {
                let end = branch.depth + row - branch.rows.start + 1;
                let run = open
                    .get(open.partition_point(|run| run.end <= row))
                    .filter(|run| run.contains(&row));
                end.saturating_sub(window)..end + run.map_or(0, |run| run.end - row - 1)
            },
        )
    }

    /// The mask under which each token sees its whole sequence. Sequences then share no tokens.
    pub fn two_way_mask(&self, tree: &TokenTree, query_rows: &[usize]) -> Mask {
        assert!(
            tree.branches().iter().all(|branch| branch.depth == 0),
            "each sequence is one branch"
        );
        self.mask(tree, query_rows, 0, TUNED_TWO_WAY_QUERIES, |branch, _| {
            0..branch.rows.len()
        })
    }

    /// `seen` gives the positions in its sequence that a row sees; both ends grow with the row.
    fn mask(
        &self,
        tree: &TokenTree,
        query_rows: &[usize],
        history: usize,
        tuned_queries: usize,
        seen: impl Fn(&Branch, usize) -> Range<usize>,
    ) -> Mask {
        let (mut blocks, mut next) = (Vec::new(), 0);
        for branch in tree.branches() {
            let rows = &query_rows[next..]
                [..query_rows[next..].partition_point(|&row| row < branch.rows.end)];
            let Some(first) = rows.first().map(|&row| seen(branch, row).start) else {
                continue;
            };
            let mut keys = Vec::from_iter(
                tree.backwards(branch, history)
                    .take(branch.depth + branch.rows.len() - first),
            );
            keys.reverse();
            let plain_queries = (PLAIN_BLOCK_SCORES / keys.len()).clamp(1, PLAIN_BLOCK_QUERIES);
            let branch_keys = Arc::<[usize]>::from(keys);
            for rows in rows.chunks(if self.tuned.is_some() {
                tuned_queries
            } else {
                plain_queries
            }) {
                let (start, end) = (
                    seen(branch, rows[0]).start,
                    seen(branch, rows[rows.len() - 1]).end,
                );
                blocks.push(QueryBlock {
                    queries: next..next + rows.len(),
                    visible: rows
                        .iter()
                        .map(|&row| seen(branch, row))
                        .map(|seen| seen.start - start..seen.end - start)
                        .collect(),
                    branch_keys: branch_keys.clone(),
                    span: start - first..end - first,
                });
                next += rows.len();
            }
        }
        let blocks = Arc::<[QueryBlock]>::from(blocks);
        Mask {
            #[cfg(feature = "gpu")]
            tiles: self
                .is_gpu
                .then(|| crate::gpu::Tiles::new(blocks.clone(), &self.device).into()),
            blocks,
        }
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
        let _timer = self.time(Op::Attention);
        if let Some(isa) = self.tuned {
            return cpu::apply(
                cpu::Attention {
                    isa,
                    blocks: mask.blocks.clone(),
                    head_dim,
                    scale,
                },
                [query, key, value],
            );
        }
        #[cfg(feature = "gpu")]
        if let Some(tiles) = &mask.tiles
            && head_dim <= crate::gpu::Tiles::MAX_HEAD_DIM
        {
            return crate::gpu::attention([query, key, value], head_dim, scale, tiles.clone());
        }
        let (heads, kv_heads) = (query.dims()[1] / head_dim, key.dims()[1] / head_dim);
        let group = heads / kv_heads;
        let attend = |block: &QueryBlock| {
            let (queries, keys) = (block.queries.len(), block.keys().len());
            let by_head = |rows: &Tensor<2>| {
                self.select(rows.clone(), block.keys())
                    .reshape([keys, kv_heads, head_dim])
                    .swap_dims(0, 1)
            };
            // A group's heads become extra rows: Burn's autodiff is wrong when a product broadcasts over heads.
            let query = query
                .clone()
                .narrow(0, block.queries.start, queries)
                .reshape([queries, heads, head_dim]);
            let query = query
                .swap_dims(0, 1)
                .reshape([kv_heads, group * queries, head_dim]);
            let scores = (query * scale)
                .matmul(by_head(&key).swap_dims(1, 2))
                .reshape([heads, queries, keys]);
            let mut bias = vec![f32::MIN; queries * keys];
            for (row, visible) in bias.chunks_mut(keys).zip(&block.visible) {
                row[visible.clone()].fill(0.0);
            }
            let weights = softmax(scores + self.tensor(bias, [1, queries, keys]), 2);
            let mixed = weights
                .reshape([kv_heads, group * queries, keys])
                .matmul(by_head(&value));
            mixed
                .reshape([heads, queries, head_dim])
                .swap_dims(0, 1)
                .reshape([queries, heads * head_dim])
        };
        self.join(mask.blocks.iter().map(attend).collect(), 0)
    }
}
