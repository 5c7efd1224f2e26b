//! Attention masks over a token tree.
//!
//! A mask is never a dense matrix. It is a list of [`QueryBlock`]s, in which each query attends to
//! one contiguous range of the keys of its own sequence.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. A
//! *branch* is a run of consecutive tokens in that tree. A *row* is a token's index in the pass's
//! tensors, and a *position* is its index in its own sequence.

use std::ops::Range;
use std::sync::Arc;

use super::Ops;
use crate::backend::Backend;
use crate::op_inputs::QueryBlock;
use crate::tree::{TokenBranch, TokenTree};

/// The queries in a block of a causal mask on the CPU backend. With any number of heads they fill
/// the kernel's rows, and they are few enough that few of their scores are masked.
const CPU_CAUSAL_BLOCK_QUERIES: usize = fulmen_simd::WIDE_ROW_COLUMNS;
/// The queries in a block of a two-way mask on the CPU backend. Nothing is masked there, so more
/// queries can share the cost of copying each tile of keys.
const CPU_TWO_WAY_BLOCK_QUERIES: usize = 192;
/// The reference implementation holds all of a block's scores at once. These two limits bound a
/// block's queries, and its scores for each head.
const REFERENCE_BLOCK_QUERIES: usize = 512;
const REFERENCE_BLOCK_SCORES: usize = 1 << 22;

/// Which keys each query attends to. The layers of one kind on one device share a mask.
#[derive(Clone, Debug)]
pub struct AttentionMask {
    pub(super) blocks: Arc<[QueryBlock]>,
    /// The same mask in a GPU's memory, if the GPU backend made it.
    #[cfg(feature = "gpu")]
    gpu_tiles: Option<Arc<crate::gpu::TiledMask>>,
}

#[cfg(feature = "gpu")]
impl AttentionMask {
    pub(super) fn gpu_tiles(&self) -> &Arc<crate::gpu::TiledMask> {
        self.gpu_tiles.as_ref().expect("the GPU made the mask")
    }
}

impl Ops {
    /// The causal mask for the tokens at `query_rows`, which must ascend.
    ///
    /// Each token attends to itself and to the tokens before it in its sequence, and with a sliding
    /// `window` to at most that many. The key tensor must hold the cached tokens, or with a window
    /// only the last `window` of them, followed by the tree's rows.
    ///
    /// `two_way_spans` are ascending ranges of rows, such as the tokens of an image. A token within
    /// such a span also attends to the later tokens of the span.
    pub fn causal_mask(
        &self,
        tree: &TokenTree,
        query_rows: &[usize],
        window: Option<usize>,
        two_way_spans: &[Range<usize>],
    ) -> AttentionMask {
        let window = window.unwrap_or(usize::MAX);
        let visible_positions = |branch: &TokenBranch, row: usize| {
            let causal_end = branch.depth + row - branch.rows.start + 1;
            let next_span = two_way_spans.partition_point(|span| span.end <= row);
            let later_tokens = match two_way_spans.get(next_span) {
                Some(span) if span.contains(&row) => span.end - row - 1,
                _ => 0,
            };
            causal_end.saturating_sub(window)..causal_end + later_tokens
        };
        let cached_keys = tree.cached_tokens().min(window);
        self.build_mask(
            tree,
            query_rows,
            cached_keys,
            CPU_CAUSAL_BLOCK_QUERIES,
            visible_positions,
        )
    }

    /// The bidirectional mask, under which each token attends to its whole sequence.
    ///
    /// Such sequences cannot share a prefix, so every branch must be a root, with no cached tokens.
    pub fn two_way_mask(&self, tree: &TokenTree, query_rows: &[usize]) -> AttentionMask {
        assert!(
            tree.branches().iter().all(|branch| branch.depth == 0),
            "each sequence is one branch"
        );
        let whole_sequence = |branch: &TokenBranch, _row: usize| 0..branch.rows.len();
        let cached_keys = 0;
        self.build_mask(
            tree,
            query_rows,
            cached_keys,
            CPU_TWO_WAY_BLOCK_QUERIES,
            whole_sequence,
        )
    }

    /// Divides the queries of each branch into blocks.
    ///
    /// `cached_keys` is the number of key rows before those of the tree. With a sliding window,
    /// that can be fewer than the tree's cached tokens. `visible_positions` gives the positions in
    /// its sequence that a row attends to; neither end of that range may decrease from one row of a
    /// branch to the next.
    fn build_mask(
        &self,
        tree: &TokenTree,
        query_rows: &[usize],
        cached_keys: usize,
        cpu_block_queries: usize,
        visible_positions: impl Fn(&TokenBranch, usize) -> Range<usize>,
    ) -> AttentionMask {
        let mut blocks = Vec::new();
        let mut next_query = 0;
        for branch in tree.branches() {
            let remaining_rows = &query_rows[next_query..];
            let query_count = remaining_rows.partition_point(|&row| row < branch.rows.end);
            let branch_rows = &remaining_rows[..query_count];
            let Some(&first_row) = branch_rows.first() else {
                continue;
            };

            // List the key rows from the earliest position that any query of the branch sees.
            let first_position = visible_positions(branch, first_row).start;
            let sequence_length = branch.depth + branch.rows.len();
            let mut keys: Vec<usize> = tree
                .sequence_rows_reversed(branch, cached_keys)
                .take(sequence_length - first_position)
                .collect();
            keys.reverse();
            let branch_keys = Arc::<[usize]>::from(keys);

            let block_queries = match self.backend {
                Backend::Cpu(_) => cpu_block_queries,
                _ => (REFERENCE_BLOCK_SCORES / branch_keys.len()).clamp(1, REFERENCE_BLOCK_QUERIES),
            };
            for rows in branch_rows.chunks(block_queries) {
                let block_start = visible_positions(branch, rows[0]).start;
                let block_end = visible_positions(branch, rows[rows.len() - 1]).end;
                let visible = rows
                    .iter()
                    .map(|&row| visible_positions(branch, row))
                    .map(|positions| positions.start - block_start..positions.end - block_start)
                    .collect();
                blocks.push(QueryBlock {
                    queries: next_query..next_query + rows.len(),
                    visible,
                    branch_keys: Arc::clone(&branch_keys),
                    span: block_start - first_position..block_end - first_position,
                });
                next_query += rows.len();
            }
        }

        let blocks = Arc::<[QueryBlock]>::from(blocks);
        AttentionMask {
            #[cfg(feature = "gpu")]
            gpu_tiles: self.is_gpu().then(|| {
                Arc::new(crate::gpu::TiledMask::new(
                    Arc::clone(&blocks),
                    &self.device,
                ))
            }),
            blocks,
        }
    }
}
