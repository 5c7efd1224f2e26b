//! The CPU kernel for the gated delta rule.
//!
//! The forward pass runs the recurrence token by token. The backward pass uses the chunked form,
//! which consists of matmuls.
//!
//! Chunks would make the forward pass no faster on a CPU. They would also make the last digits of
//! an answer depend on where the cache, or another prompt of the batch, splits a sequence.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. Its
//! *trunk* is its first branch, from whose end a later pass can continue.

mod chunk;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::Tensor;
use fulmen_simd::{DeltaStep, Isa, STRIP_WIDTH, StripRow};
use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::bridge::{CpuKernel, HostTensor, into_tensor, run_kernel};
use super::math::row;
use super::output::zeros;
use crate::op_inputs::DeltaRuleInputs;
use crate::tree::{TokenBranch, TokenTree};
use chunk::{CHUNK_TOKENS, DeltaChunk, PerInput};

/// Returns the outputs, and the state at the end of the tree's trunk. The shapes are those of
/// [`Ops::delta_rule`](crate::Ops::delta_rule).
pub fn delta_rule(
    isa: Isa,
    inputs: DeltaRuleInputs,
    state: Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let [value_heads, key_dim, value_dim] = state.dims();
    let key_heads = inputs.key.dims()[1] / key_dim;
    let trunk_state = Arc::new(OnceLock::new());
    let kernel = DeltaRuleKernel {
        isa,
        tree: tree.clone(),
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        initial_state: HostTensor::new(state.reshape([value_heads * key_dim, value_dim])),
        trunk_state: Arc::clone(&trunk_state),
    };
    let DeltaRuleInputs {
        query,
        key,
        value,
        log_decay,
        beta,
    } = inputs;
    let output = run_kernel(kernel, [query, key, value, log_decay, beta]);
    let trunk_state = trunk_state.get().expect("the forward pass sets the state");
    (output, trunk_state.clone())
}

/// Takes `[query, key, value, log_decay, beta]`. A "head" here is a value head.
#[derive(Debug)]
struct DeltaRuleKernel {
    isa: Isa,
    tree: TokenTree,
    key_heads: usize,
    value_heads: usize,
    key_dim: usize,
    value_dim: usize,
    /// `[value_heads × key_dim, value_dim]`
    initial_state: HostTensor,
    /// Where the forward pass leaves the state at the end of the trunk. A kernel has only one
    /// output, and no gradient flows through this second result.
    trunk_state: Arc<OnceLock<Tensor<3>>>,
}

/// The rows of each chunk of a branch.
fn chunk_rows(branch: &TokenBranch) -> impl DoubleEndedIterator<Item = Range<usize>> {
    branch
        .rows
        .clone()
        .step_by(CHUNK_TOKENS)
        .map(|start| start..branch.rows.end.min(start + CHUNK_TOKENS))
}

impl DeltaRuleKernel {
    /// The columns of the queries and keys that `head` uses.
    fn key_columns(&self, head: usize) -> Range<usize> {
        let key_head = head * self.key_heads / self.value_heads;
        key_head * self.key_dim..(key_head + 1) * self.key_dim
    }

    /// The columns of the values and outputs that belong to `head`.
    fn value_columns(&self, head: usize) -> Range<usize> {
        head * self.value_dim..(head + 1) * self.value_dim
    }

    /// One head's initial state, `[key_dim, value_dim]`.
    fn initial_head_state(&self, head: usize) -> ArrayView2<'_, f32> {
        let rows = head * self.key_dim..(head + 1) * self.key_dim;
        self.initial_state.matrix().slice_move(s![rows, ..])
    }

    /// Runs the recurrence over the whole tree for one strip of a head: the `output.ncols()` value
    /// columns from `first_column` on. Returns the strip's state at the end of the trunk.
    ///
    /// The columns of a state are independent of each other, and a strip of at most [`STRIP_WIDTH`]
    /// columns stays in the L1 cache.
    fn forward_strip(
        &self,
        inputs: &PerInput<ArrayView2<f32>>,
        head: usize,
        first_column: usize,
        mut output: ArrayViewMut2<f32>,
    ) -> Vec<StripRow> {
        let key_start = self.key_columns(head).start;
        let value_start = self.value_columns(head).start;
        let width = output.ncols();
        // Copies the strip's columns out of one head's row, and pads them with zeros.
        let strip_of = |head_row: &[f32]| {
            let mut strip = StripRow::default();
            strip.0[..width].copy_from_slice(&head_row[first_column..][..width]);
            strip
        };
        let head_state = self.initial_head_state(head);
        let initial_state: Vec<StripRow> = (0..self.key_dim)
            .map(|index| strip_of(row(&head_state, index)))
            .collect();
        self.tree.scan(initial_state, |branch, mut state| {
            for token in branch.rows.clone() {
                let step = DeltaStep {
                    query: &row(&inputs.query, token)[key_start..],
                    key: &row(&inputs.key, token)[key_start..],
                    value: strip_of(&row(&inputs.value, token)[value_start..]),
                    decay: inputs.log_decay[[token, head]].exp(),
                    beta: inputs.beta[[token, head]],
                };
                let result = self.isa.delta_step(&step, &mut state);
                output
                    .row_mut(token)
                    .assign(&ArrayView1::from(&result.0[..width]));
            }
            state
        })
    }

    /// Runs the forward pass of one head's chunk at `rows`, given the `state` before the chunk.
    fn chunk<'a>(
        &self,
        inputs: &'a PerInput<ArrayView2<f32>>,
        head: usize,
        rows: &Range<usize>,
        state: &Array2<f32>,
    ) -> DeltaChunk<'a> {
        let key_columns = self.key_columns(head);
        let value_columns = self.value_columns(head);
        let chunk_inputs = PerInput {
            query: inputs.query.slice(s![rows.clone(), key_columns.clone()]),
            key: inputs.key.slice(s![rows.clone(), key_columns]),
            value: inputs.value.slice(s![rows.clone(), value_columns]),
            log_decay: inputs.log_decay.slice(s![rows.clone(), head..=head]),
            beta: inputs.beta.slice(s![rows.clone(), head..=head]),
        };
        DeltaChunk::new(self.isa, chunk_inputs, state)
    }

    /// Computes one head's state before each chunk again, in the order of the rows.
    fn states_before_chunks(
        &self,
        inputs: &PerInput<ArrayView2<f32>>,
        head: usize,
    ) -> Vec<Array2<f32>> {
        let mut states = Vec::new();
        let initial_state = self.initial_head_state(head).to_owned();
        self.tree.scan(initial_state, |branch, mut state| {
            for rows in chunk_rows(branch) {
                states.push(state.clone());
                let chunk = self.chunk(inputs, head, &rows, &state);
                chunk.advance_state(&mut state);
            }
            state
        });
        states
    }

    /// Adds one head's gradients to `gradients`, which are that head's columns of each input's
    /// gradient.
    fn backward_head(
        &self,
        inputs: &PerInput<ArrayView2<f32>>,
        head: usize,
        grad_output: ArrayView2<f32>,
        gradients: PerInput<ArrayViewMut2<f32>>,
    ) {
        let mut gradients = gradients.into_array();
        let mut states = self.states_before_chunks(inputs, head);
        let branches = self.tree.branches();
        // For each branch, the gradient of its final state, summed over its children so far.
        let mut grad_final_states: Vec<Option<Array2<f32>>> = vec![None; branches.len()];
        for (index, branch) in branches.iter().enumerate().rev() {
            let mut grad_state = grad_final_states[index]
                .take()
                .unwrap_or_else(|| Array2::zeros((self.key_dim, self.value_dim)));
            for rows in chunk_rows(branch).rev() {
                let state = states.pop().expect("each chunk has a state");
                let grad_chunk_output = grad_output
                    .slice(s![rows.clone(), self.value_columns(head)])
                    .to_owned();
                let chunk = self.chunk(inputs, head, &rows, &state);
                let chunk_gradients = chunk.backward(&state, grad_chunk_output, &mut grad_state);
                for (gradient, part) in gradients.iter_mut().zip(chunk_gradients.into_array()) {
                    gradient
                        .slice_mut(s![rows.clone(), ..])
                        .scaled_add(1.0, &part);
                }
            }
            if let Some(parent) = branch.parent {
                if let Some(from_siblings) = grad_final_states[parent].take() {
                    grad_state += &from_siblings;
                }
                grad_final_states[parent] = Some(grad_state);
            }
        }
    }
}

impl CpuKernel<5> for DeltaRuleKernel {
    fn forward(&self, inputs: [ArrayView2<f32>; 5]) -> Array2<f32> {
        let inputs: PerInput<ArrayView2<f32>> = inputs.into();
        let mut output = zeros(inputs.value.dim());
        let mut trunk_state = zeros((self.value_heads * self.key_dim, self.value_dim));

        let by_head = (
            output.axis_chunks_iter_mut(Axis(1), self.value_dim),
            trunk_state.axis_chunks_iter_mut(Axis(0), self.key_dim),
        );
        let by_head = by_head.into_par_iter().enumerate();
        by_head.for_each(|(head, (mut head_output, mut head_state))| {
            let output_strips = head_output.axis_chunks_iter_mut(Axis(1), STRIP_WIDTH);
            let state_strips = head_state.axis_chunks_iter_mut(Axis(1), STRIP_WIDTH);
            let strips = output_strips.zip(state_strips);
            for (index, (output_strip, mut state_strip)) in strips.enumerate() {
                let final_rows =
                    self.forward_strip(&inputs, head, index * STRIP_WIDTH, output_strip);
                let state_rows = state_strip.rows_mut().into_iter();
                for (mut state_row, final_row) in state_rows.zip(final_rows) {
                    for (element, value) in state_row.iter_mut().zip(final_row.0) {
                        *element = value;
                    }
                }
            }
        });

        let trunk_state = trunk_state
            .into_shape_with_order([self.value_heads, self.key_dim, self.value_dim])
            .expect("the rows hold whole heads");
        self.trunk_state.get_or_init(|| into_tensor(trunk_state));
        output
    }

    fn backward(
        &self,
        inputs: [ArrayView2<f32>; 5],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 5] {
        let mut gradients = inputs.map(|input| zeros(input.dim()));
        let inputs: PerInput<ArrayView2<f32>> = inputs.into();
        let [grad_q, grad_k, grad_v, grad_log_decay, grad_beta] = &mut gradients;

        // The value heads that share a key head add to the gradients of the same queries and keys.
        // So each thread takes a whole key head, and runs its group of value heads in turn.
        let group_size = self.value_heads / self.key_heads;
        let by_key_head = (
            grad_q.axis_chunks_iter_mut(Axis(1), self.key_dim),
            grad_k.axis_chunks_iter_mut(Axis(1), self.key_dim),
            grad_v.axis_chunks_iter_mut(Axis(1), group_size * self.value_dim),
            grad_log_decay.axis_chunks_iter_mut(Axis(1), group_size),
            grad_beta.axis_chunks_iter_mut(Axis(1), group_size),
        );
        let by_key_head = by_key_head.into_par_iter().enumerate();
        by_key_head.for_each(|(key_head, group_gradients)| {
            let (mut grad_q, mut grad_k, mut grad_v, mut grad_log_decay, mut grad_beta) =
                group_gradients;
            for member in 0..group_size {
                let head_gradients = PerInput {
                    query: grad_q.view_mut(),
                    key: grad_k.view_mut(),
                    value: grad_v.slice_mut(s![.., self.value_columns(member)]),
                    log_decay: grad_log_decay.slice_mut(s![.., member..=member]),
                    beta: grad_beta.slice_mut(s![.., member..=member]),
                };
                let head = key_head * group_size + member;
                self.backward_head(&inputs, head, grad_output, head_gradients);
            }
        });
        gradients
    }
}
