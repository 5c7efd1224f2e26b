//! The forward pass of attention for one block of queries and one KV head.
//!
//! It takes the keys a tile at a time with an online softmax, as FlashAttention does, so its memory
//! does not grow with the number of keys. Everything is transposed, with one query in each column:
//!
//! ```text
//! scores [keys, queries]     = K · Qᵀ
//! output [head_dim, queries] = Vᵀ · softmax(scores)
//! ```
//!
//! The keys and values then need no packing, and the softmax needs no sums across a vector. Tiles
//! start at fixed positions and a masked key adds exactly 0, so a query's result does not depend on
//! the other queries of its block.

use std::ops::Range;

use fulmen_simd::{Isa, LhsRows, WIDE_ROW_COLUMNS, WideGemm, WideRow, prefetch};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::{HeadTask, KvHeadView};
use crate::cpu::math::{FastMath, row};

/// The keys in one tile, whose scores then fill about half of the L1 cache.
const TILE_KEYS: usize = 96;

/// Up to [`WIDE_ROW_COLUMNS`] queries, with the state of their online softmax. Each head of a token
/// counts as a query.
struct QueryColumns {
    /// The keys that each query attends to. Neither end decreases from one query to the next.
    visible: Vec<Range<usize>>,
    /// `[head_dim]`
    queries: Vec<WideRow>,
    /// `[head_dim]`, not yet divided by `sum`.
    output: Vec<WideRow>,
    /// The largest score so far.
    max: WideRow,
    /// The sum of `exp(scale · (score - max))` over the scores so far.
    sum: WideRow,
}

/// Copies of the keys and values of one tile, whose rows lie far apart in their tensors.
struct KvTile {
    /// Which of the block's keys these are.
    range: Range<usize>,
    /// `[TILE_KEYS, head_dim]`
    keys: Vec<f32>,
    values: Vec<f32>,
}

impl KvTile {
    fn load(&mut self, range: Range<usize>, keys: &KvHeadView, values: &KvHeadView) {
        for (view, copy) in [(keys, &mut self.keys), (values, &mut self.values)] {
            for (index, copied_row) in range.clone().zip(copy.chunks_mut(view.head_dim)) {
                copied_row.copy_from_slice(view.row(index));
            }
        }
        self.range = range;
    }
}

impl QueryColumns {
    /// Takes in the keys of `tile` that any of these queries attends to.
    fn attend(&mut self, isa: Isa, scale: f32, tile: &KvTile, scores: &mut [WideRow]) {
        let columns = self.visible.len();
        let start = tile.range.start.max(self.visible[0].start);
        let end = tile.range.end.min(self.visible[columns - 1].end);
        if start >= end {
            return;
        }
        let head_dim = self.queries.len();
        let first_value = (start - tile.range.start) * head_dim;
        let scores = &mut scores[..end - start];
        isa.gemm_wide(WideGemm {
            lhs: LhsRows {
                values: &tile.keys[first_value..],
                depth: head_dim,
                strides: [head_dim, 1],
            },
            rhs: &self.queries,
            columns,
            output_scales: None,
            output: scores,
        });
        self.mask(start..end, scores);
        let correction = isa.vectorize(
            #[inline(always)]
            || {
                FastMath::dispatch(
                    isa,
                    #[inline(always)]
                    |math| self.update_softmax(math, scale, scores),
                )
            },
        );
        isa.gemm_wide(WideGemm {
            lhs: LhsRows {
                values: &tile.values[first_value..],
                depth: scores.len(),
                strides: [1, head_dim],
            },
            rhs: scores,
            columns,
            output_scales: Some(&correction),
            output: &mut self.output,
        });
    }

    /// Hides from each query the `scores` of those `keys` that it does not attend to.
    fn mask(&self, keys: Range<usize>, scores: &mut [WideRow]) {
        for (column, visible) in self.visible.iter().enumerate() {
            let before = keys.start..visible.start.min(keys.end);
            let after = visible.end.max(keys.start)..keys.end;
            for key in before.chain(after) {
                scores[key - keys.start].0[column] = f32::NEG_INFINITY;
            }
        }
    }

    /// Replaces `scores` by their unnormalized weights. Returns the factor that takes each query's
    /// earlier output to its new maximum.
    #[inline(always)]
    fn update_softmax(&mut self, math: FastMath, scale: f32, scores: &mut [WideRow]) -> WideRow {
        let mut max = self.max.0;
        for key_scores in scores.iter() {
            for (max, &score) in max.iter_mut().zip(&key_scores.0) {
                *max = if score > *max { score } else { *max };
            }
        }
        let mut tile_sum = [0.0; WIDE_ROW_COLUMNS];
        for key_scores in scores {
            for column in 0..WIDE_ROW_COLUMNS {
                let weight = math.exp((key_scores.0[column] - max[column]) * scale);
                key_scores.0[column] = weight;
                tile_sum[column] += weight;
            }
        }
        let mut correction = WideRow::splat(0.0);
        for column in 0..WIDE_ROW_COLUMNS {
            correction.0[column] = math.exp((self.max.0[column] - max[column]) * scale);
            self.sum.0[column] = self.sum.0[column] * correction.0[column] + tile_sum[column];
        }
        self.max.0 = max;
        correction
    }
}

impl HeadTask<'_> {
    /// Writes this task's part of the output, `[block's queries, group_size × head_dim]`.
    pub(super) fn forward(
        &self,
        query: ArrayView2<f32>,
        keys: &KvHeadView,
        values: &KvHeadView,
        mut output: ArrayViewMut2<f32>,
    ) {
        let head_dim = self.kernel.head_dim;
        let mut groups = self.query_columns(query);
        let mut tile = KvTile {
            range: 0..0,
            keys: vec![0.0; TILE_KEYS * head_dim],
            values: vec![0.0; TILE_KEYS * head_dim],
        };
        let mut scores = [WideRow::splat(0.0); TILE_KEYS];
        let key_count = keys.rows.len();
        for start in (0..key_count).step_by(TILE_KEYS) {
            tile.load(start..key_count.min(start + TILE_KEYS), keys, values);
            // The next tile is fetched meanwhile, in as many parts as there are groups.
            let mut next_keys = tile.range.end..key_count.min(tile.range.end + TILE_KEYS);
            let keys_per_group = next_keys.len().div_ceil(groups.len());
            for group in &mut groups {
                for key in next_keys.by_ref().take(keys_per_group) {
                    prefetch(keys.row(key));
                    prefetch(values.row(key));
                }
                group.attend(self.kernel.isa, self.kernel.scale, &tile, &mut scores);
            }
        }

        let token_rows = output.rows_mut().into_iter();
        let heads = token_rows.flat_map(|token_row| {
            let token_row = token_row.into_slice().expect("rows are contiguous");
            token_row.chunks_mut(head_dim)
        });
        for (index, head) in heads.enumerate() {
            let group = &groups[index / WIDE_ROW_COLUMNS];
            let column = index % WIDE_ROW_COLUMNS;
            let inverse_sum = group.sum.0[column].recip();
            for (value, output_row) in head.iter_mut().zip(&group.output) {
                *value = output_row.0[column] * inverse_sum;
            }
        }
    }

    /// Transposes this task's queries, token by token and then head by head.
    fn query_columns(&self, query: ArrayView2<f32>) -> Vec<QueryColumns> {
        let head_dim = self.kernel.head_dim;
        let group_width = self.group_size * head_dim;
        let query_count = self.block.queries.len() * self.group_size;
        let mut groups = Vec::new();
        groups.resize_with(query_count.div_ceil(WIDE_ROW_COLUMNS), || QueryColumns {
            visible: Vec::with_capacity(WIDE_ROW_COLUMNS),
            queries: vec![WideRow::splat(0.0); head_dim],
            output: vec![WideRow::splat(0.0); head_dim],
            max: WideRow::splat(f32::MIN),
            sum: WideRow::splat(0.0),
        });
        let mut index = 0;
        for (token, visible) in self.block.queries.clone().zip(&self.block.visible) {
            let heads = &row(&query, token)[self.kv_head * group_width..][..group_width];
            for head in heads.chunks(head_dim) {
                let group = &mut groups[index / WIDE_ROW_COLUMNS];
                group.visible.push(visible.clone());
                for (query_row, &value) in group.queries.iter_mut().zip(head) {
                    query_row.0[index % WIDE_ROW_COLUMNS] = value;
                }
                index += 1;
            }
        }
        groups
    }
}
