//! The CPU kernel for attention, which works on one block of queries at a time.
//!
//! The backward pass, which is in this file, computes all the scores of one block again.

mod forward;

use std::sync::Arc;

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2, Axis, s};
use rayon::prelude::*;

use super::bridge::CpuKernel;
use super::math::{dot, row, softmax};
use super::matmul::RightOperand::{AsIs, Transposed};
use super::matmul::{Gemm, RowReader};
use super::output::zeros;
use crate::op_inputs::QueryBlock;

/// Takes `[query, key, value]`, in the shapes of [`Ops::attention`](crate::Ops::attention).
#[derive(Debug)]
pub struct AttentionKernel {
    pub isa: Isa,
    /// The attention mask.
    pub blocks: Arc<[QueryBlock]>,
    pub head_dim: usize,
    /// The factor of the scores, before the softmax.
    pub scale: f32,
}

/// One head of some rows of the keys or values, as a `[rows, head_dim]` matrix that is read in
/// place.
struct KvHeadView<'a> {
    /// The whole `[keys, kv_heads × head_dim]` tensor.
    tensor: &'a [f32],
    row_stride: usize,
    first_column: usize,
    head_dim: usize,
    /// The rows of `tensor` that the view consists of.
    rows: &'a [usize],
}

impl KvHeadView<'_> {
    #[inline(always)]
    fn row(&self, index: usize) -> &[f32] {
        &self.tensor[self.rows[index] * self.row_stride + self.first_column..][..self.head_dim]
    }
}

impl RowReader for KvHeadView<'_> {
    fn dims(&self) -> [usize; 2] {
        [self.rows.len(), self.head_dim]
    }

    #[inline(always)]
    fn read(&self, row_index: usize, column: usize, values: &mut [f32]) {
        values.copy_from_slice(&self.row(row_index)[column..][..values.len()]);
    }
}

/// The work for one block of queries and one KV head.
///
/// The query heads that share the KV head are stacked, so the task has
/// `block's queries × group_size` queries of `head_dim` values.
struct HeadTask<'a> {
    kernel: &'a AttentionKernel,
    block: &'a QueryBlock,
    kv_head: usize,
    /// The number of query heads that share a KV head.
    group_size: usize,
}

impl<'a> HeadTask<'a> {
    /// This task's head of the keys or values that its block attends to.
    fn kv_view(&self, tensor: ArrayView2<'a, f32>) -> KvHeadView<'a> {
        let head_dim = self.kernel.head_dim;
        KvHeadView {
            row_stride: tensor.ncols(),
            tensor: tensor.to_slice().expect("inputs are contiguous"),
            first_column: self.kv_head * head_dim,
            head_dim,
            rows: self.block.keys(),
        }
    }

    /// Copies this task's part of a `[queries, heads × head_dim]` matrix, with the heads stacked.
    fn stack_heads(&self, tensor: ArrayView2<f32>) -> Array2<f32> {
        let head_dim = self.kernel.head_dim;
        let group_width = self.group_size * head_dim;
        let first_column = self.kv_head * group_width;
        let queries = self.block.queries.clone();
        let parts: Vec<&[f32]> = queries
            .map(|query| &row(&tensor, query)[first_column..][..group_width])
            .collect();
        let shape = (parts.len() * self.group_size, head_dim);
        Array2::from_shape_vec(shape, parts.concat()).expect("the rows hold whole heads")
    }

    /// Reshapes stacked heads to `[block's queries, group_size × head_dim]`.
    fn unstack_heads(&self, stacked: Array2<f32>) -> Array2<f32> {
        let group_width = self.group_size * self.kernel.head_dim;
        stacked
            .into_shape_with_order((self.block.queries.len(), group_width))
            .expect("the rows hold whole heads")
    }

    /// The attention weights of the stacked `queries` over all of the block's keys at once.
    fn attention_weights(&self, queries: &Array2<f32>, keys: &KvHeadView) -> Array2<f32> {
        let AttentionKernel { isa, scale, .. } = *self.kernel;
        let mut scores = isa.matmul(queries.view(), Transposed(keys));
        let score_rows = scores
            .as_slice_mut()
            .expect("a matmul's result is contiguous")
            .chunks_mut(keys.rows.len());
        isa.vectorize(
            #[inline(always)]
            || {
                for (index, scores) in score_rows.enumerate() {
                    let visible = &self.block.visible[index / self.group_size];
                    scores[..visible.start].fill(0.0);
                    softmax(isa, &mut scores[visible.clone()], scale);
                    scores[visible.end..].fill(0.0);
                }
            },
        );
        scores
    }

    /// This task's share of the gradients, given the stacked queries and output gradients.
    fn backward(
        &self,
        queries: &Array2<f32>,
        keys: &KvHeadView,
        values: &KvHeadView,
        grad_output: &Array2<f32>,
    ) -> HeadGradients {
        let isa = self.kernel.isa;
        let weights = self.attention_weights(queries, keys);
        let grad_weights = isa.matmul(grad_output.view(), Transposed(values));
        let grad_scores = self.softmax_backward(&weights, grad_weights);
        HeadGradients {
            query: self.unstack_heads(isa.matmul(grad_scores.view(), AsIs(keys))),
            key: isa.matmul(grad_scores.t(), AsIs(&queries.view())),
            value: isa.matmul(weights.t(), AsIs(&grad_output.view())),
        }
    }

    /// Turns `dP`, the gradient of the attention weights `P`, into `dS`, the gradient of the
    /// unscaled scores, in place: `dS = P · (dP - rowsum(P · dP)) · scale`.
    fn softmax_backward(&self, weights: &Array2<f32>, mut gradient: Array2<f32>) -> Array2<f32> {
        let AttentionKernel { isa, scale, .. } = *self.kernel;
        let gradient_rows = gradient
            .as_slice_mut()
            .expect("a matmul's result is contiguous")
            .chunks_mut(weights.ncols());
        let weights = weights.view();
        isa.vectorize(
            #[inline(always)]
            || {
                for (index, gradient_row) in gradient_rows.enumerate() {
                    let weight_row = row(&weights, index);
                    let row_sum = dot(weight_row, gradient_row);
                    for (grad, weight) in gradient_row.iter_mut().zip(weight_row) {
                        *grad = weight * (*grad - row_sum) * scale;
                    }
                }
            },
        );
        gradient
    }
}

/// The gradients that one [`HeadTask`] contributes.
struct HeadGradients {
    /// `[block's queries, group_size × head_dim]`
    query: Array2<f32>,
    /// `[block's keys, head_dim]`
    key: Array2<f32>,
    /// `[block's keys, head_dim]`
    value: Array2<f32>,
}

impl CpuKernel<3> for AttentionKernel {
    fn forward(&self, [query, key, value]: [ArrayView2<f32>; 3]) -> Array2<f32> {
        let group_size = query.ncols() / key.ncols();
        let mut output = zeros(query.dim());

        // Each block writes its own rows of the output, and each KV head its own columns of those.
        let mut block_outputs = Vec::new();
        let mut remaining_rows = output.view_mut();
        for block in self.blocks.iter() {
            let (block_output, rest) = remaining_rows.split_at(Axis(0), block.queries.len());
            block_outputs.push((block, block_output));
            remaining_rows = rest;
        }
        let by_block = block_outputs.into_par_iter().with_max_len(1);
        by_block.for_each(|(block, mut block_output)| {
            let by_kv_head = block_output
                .axis_chunks_iter_mut(Axis(1), group_size * self.head_dim)
                .into_par_iter()
                .enumerate();
            by_kv_head.for_each(|(kv_head, head_output)| {
                let task = HeadTask {
                    kernel: self,
                    block,
                    kv_head,
                    group_size,
                };
                let keys = task.kv_view(key.view());
                let values = task.kv_view(value.view());
                task.forward(query, &keys, &values, head_output);
            });
        });
        output
    }

    fn backward(
        &self,
        [query, key, value]: [ArrayView2<f32>; 3],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 3] {
        let group_size = query.ncols() / key.ncols();
        let mut grad_query = Array2::<f32>::zeros(query.dim());
        let mut grad_key = Array2::<f32>::zeros(key.dim());
        let mut grad_value = Array2::<f32>::zeros(value.dim());

        // Different blocks add to the gradients of the same keys, so each thread takes whole KV
        // heads, and runs the blocks in turn.
        let by_kv_head = (
            grad_query.axis_chunks_iter_mut(Axis(1), group_size * self.head_dim),
            grad_key.axis_chunks_iter_mut(Axis(1), self.head_dim),
            grad_value.axis_chunks_iter_mut(Axis(1), self.head_dim),
        );
        let by_kv_head = by_kv_head.into_par_iter().enumerate();
        by_kv_head.for_each(|(kv_head, (mut grad_q, mut grad_k, mut grad_v))| {
            for block in self.blocks.iter() {
                let task = HeadTask {
                    kernel: self,
                    block,
                    kv_head,
                    group_size,
                };
                let grads = task.backward(
                    &task.stack_heads(query),
                    &task.kv_view(key.view()),
                    &task.kv_view(value.view()),
                    &task.stack_heads(grad_output),
                );
                grad_q
                    .slice_mut(s![block.queries.clone(), ..])
                    .assign(&grads.query);
                for (index, &key_row) in block.keys().iter().enumerate() {
                    let key_part = grads.key.row(index);
                    let value_part = grads.value.row(index);
                    grad_k.row_mut(key_row).scaled_add(1.0, &key_part);
                    grad_v.row_mut(key_row).scaled_add(1.0, &value_part);
                }
            }
        });
        [grad_query, grad_key, grad_value]
    }
}
