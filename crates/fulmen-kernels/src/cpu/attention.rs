//! Attention by blocks of queries. The forward pass takes the keys a tile at a time under a running softmax, so
//! its memory does not grow with their number. The backward pass computes one block's scores again.

use std::sync::Arc;

use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

use super::Isa;
use super::bridge::Kernel;
use super::math::{dot, exponentiate, largest, row, softmax};
use super::matmul::Right::{AsIs, Transposed};
use super::matmul::{Products, Rows};
use super::output::{MAX_STRIP_WIDTH, zeros};
use crate::ops::QueryBlock;

/// No deeper than a slab, so that a query's sums do not depend on how many keys the rest of its block sees.
const TILE_KEYS: usize = 3 * MAX_STRIP_WIDTH;

/// Its inputs are the queries, the keys and the values.
#[derive(Debug)]
pub struct Attention {
    pub isa: Isa,
    pub blocks: Arc<[QueryBlock]>,
    pub head_dim: usize,
    pub scale: f32,
}

/// One head of the keys or values that a block sees, read in place.
struct Seen<'a> {
    all: &'a [f32],
    width: usize,
    first_column: usize,
    head_dim: usize,
    rows: &'a [usize],
}

impl Rows for Seen<'_> {
    fn dims(&self) -> [usize; 2] {
        [self.rows.len(), self.head_dim]
    }

    #[inline(always)]
    fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        values.copy_from_slice(
            &self.all[self.rows[row] * self.width + self.first_column + column..][..values.len()],
        );
    }
}

/// The work for one block and one key head. The query heads that share that head are stacked as rows.
struct Task<'a> {
    kernel: &'a Attention,
    block: &'a QueryBlock,
    kv_head: usize,
    group: usize,
}

impl<'a> Task<'a> {
    fn seen(&self, all: ArrayView2<'a, f32>) -> Seen<'a> {
        let (head_dim, width) = (self.kernel.head_dim, all.ncols());
        let all = all.to_slice().expect("inputs are contiguous");
        Seen {
            all,
            width,
            first_column: self.kv_head * head_dim,
            head_dim,
            rows: self.block.keys(),
        }
    }

    /// This task's part of a `[queries, heads × head_dim]` matrix, as `[block × group, head_dim]`.
    fn stacked(&self, all: ArrayView2<f32>) -> Array2<f32> {
        let width = self.group * self.kernel.head_dim;
        let parts: Vec<_> = self
            .block
            .queries
            .clone()
            .map(|at| &row(&all, at)[self.kv_head * width..][..width])
            .collect();
        Array2::from_shape_vec(
            (parts.len() * self.group, self.kernel.head_dim),
            parts.concat(),
        )
        .expect("whole heads")
    }

    /// Undoes [`stacked`](Self::stacked).
    fn unstacked(&self, stacked: Array2<f32>) -> Array2<f32> {
        let shape = (self.block.queries.len(), self.group * self.kernel.head_dim);
        stacked.into_shape_with_order(shape).expect("whole heads")
    }

    fn attend(&self, queries: &Array2<f32>, keys: Seen, values: Seen) -> Array2<f32> {
        let Attention {
            isa,
            scale,
            head_dim,
            ..
        } = *self.kernel;
        // For each query, the largest score so far, and the sum of the weights relative to that.
        let (mut mixed, mut running) = (
            Array2::zeros(queries.dim()),
            vec![(f32::MIN, 0.0); queries.nrows()],
        );
        for (first, rows) in (0..).step_by(TILE_KEYS).zip(keys.rows.chunks(TILE_KEYS)) {
            let mut scores = isa.product(queries.view(), Transposed(&Seen { rows, ..keys }));
            let by_query = scores
                .as_slice_mut()
                .expect("a product is contiguous")
                .chunks_mut(rows.len());
            let so_far = mixed
                .as_slice_mut()
                .expect("a new array is contiguous")
                .chunks_mut(head_dim)
                .zip(&mut running);
            isa.vectorize(
                #[inline(always)]
                || {
                    for (index, (scores, (mixed, (peak, total)))) in
                        by_query.zip(so_far).enumerate()
                    {
                        let visible = &self.block.visible[index / self.group];
                        let [start, end] = [visible.start, visible.end]
                            .map(|key| key.saturating_sub(first).min(rows.len()));
                        let earlier_peak =
                            std::mem::replace(peak, largest(&scores[start..end]).max(*peak));
                        if *peak > earlier_peak && *total > 0.0 {
                            let fading = ((earlier_peak - *peak) * scale).exp();
                            mixed
                                .iter_mut()
                                .chain([&mut *total])
                                .for_each(|value| *value *= fading);
                        }
                        *total += exponentiate(isa, &mut scores[start..end], *peak, scale);
                        scores[..start].fill(0.0);
                        scores[end..].fill(0.0);
                    }
                },
            );
            isa.add_product(scores.view(), AsIs(&Seen { rows, ..values }), &mut mixed);
        }
        mixed
            .rows_mut()
            .into_iter()
            .zip(running)
            .for_each(|(mut row, (_, total))| row *= f32::recip(total));
        mixed
    }

    fn weights(&self, queries: &Array2<f32>, keys: &Seen) -> Array2<f32> {
        let Attention { isa, scale, .. } = *self.kernel;
        let mut scores = isa.product(queries.view(), Transposed(keys));
        let rows = scores
            .as_slice_mut()
            .expect("a product is contiguous")
            .chunks_mut(keys.rows.len());
        isa.vectorize(
            #[inline(always)]
            || {
                for (index, scores) in rows.enumerate() {
                    let visible = &self.block.visible[index / self.group];
                    scores[..visible.start].fill(0.0);
                    softmax(isa, &mut scores[visible.clone()], scale);
                    scores[visible.end..].fill(0.0);
                }
            },
        );
        scores
    }
}

impl Kernel<3> for Attention {
    fn forward(&self, [query, key, value]: [ArrayView2<f32>; 3]) -> Array2<f32> {
        let group = query.ncols() / key.ncols();
        let mut output = zeros(query.dim());
        let (mut rest, mut bands) = (output.view_mut(), Vec::new());
        for block in self.blocks.iter() {
            let band;
            (band, rest) = rest.split_at(Axis(0), block.queries.len());
            bands.push((block, band));
        }
        bands
            .into_par_iter()
            .with_max_len(1)
            .for_each(|(block, mut band)| {
                let parts = band
                    .axis_chunks_iter_mut(Axis(1), group * self.head_dim)
                    .into_par_iter();
                parts.enumerate().for_each(|(kv_head, mut part)| {
                    let task = Task {
                        kernel: self,
                        block,
                        kv_head,
                        group,
                    };
                    part.assign(&task.unstacked(task.attend(
                        &task.stacked(query),
                        task.seen(key.view()),
                        task.seen(value.view()),
                    )));
                });
            });
        output
    }

    fn backward(
        &self,
        [query, key, value]: [ArrayView2<f32>; 3],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 3] {
        let (isa, group) = (self.isa, query.ncols() / key.ncols());
        let mut gradients = [query.dim(), key.dim(), value.dim()].map(Array2::zeros);
        let [query_gradient, key_gradient, value_gradient] = &mut gradients;
        // Blocks share keys, so each thread takes whole key heads.
        let heads = (
            query_gradient.axis_chunks_iter_mut(Axis(1), group * self.head_dim),
            key_gradient.axis_chunks_iter_mut(Axis(1), self.head_dim),
            value_gradient.axis_chunks_iter_mut(Axis(1), self.head_dim),
        );
        heads.into_par_iter().enumerate().for_each(
            |(kv_head, (mut to_query, mut to_key, mut to_value))| {
                for block in self.blocks.iter() {
                    let task = Task {
                        kernel: self,
                        block,
                        kv_head,
                        group,
                    };
                    let (queries, upstream, keys) = (
                        task.stacked(query),
                        task.stacked(upstream),
                        task.seen(key.view()),
                    );
                    let weights = task.weights(&queries, &keys);
                    let mut to_scores =
                        isa.product(upstream.view(), Transposed(&task.seen(value.view())));
                    self.through_softmax(&weights, &mut to_scores);

                    let to_queries = task.unstacked(isa.product(to_scores.view(), AsIs(&keys)));
                    to_query
                        .slice_mut(s![block.queries.clone(), ..])
                        .assign(&to_queries);
                    let to_keys = isa.product(to_scores.t(), AsIs(&queries.view()));
                    let to_values = isa.product(weights.t(), AsIs(&upstream.view()));
                    for (seen, &at) in block.keys().iter().enumerate() {
                        to_key.row_mut(at).scaled_add(1.0, &to_keys.row(seen));
                        to_value.row_mut(at).scaled_add(1.0, &to_values.row(seen));
                    }
                }
            },
        );
        gradients
    }
}

impl Attention {
    /// Turns the gradient of the attention weights into that of the unscaled scores.
    fn through_softmax(&self, weights: &Array2<f32>, gradient: &mut Array2<f32>) {
        let rows = gradient
            .as_slice_mut()
            .expect("a product is contiguous")
            .chunks_mut(weights.ncols());
        let weights = weights.view();
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (index, gradient) in rows.enumerate() {
                    let weights = row(&weights, index);
                    let mean = dot(weights, gradient);
                    for (gradient, weight) in gradient.iter_mut().zip(weights) {
                        *gradient = weight * (*gradient - mean) * self.scale;
                    }
                }
            },
        );
    }
}
