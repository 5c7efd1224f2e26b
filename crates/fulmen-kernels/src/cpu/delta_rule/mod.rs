//! The delta rule: forwards token by token, and backwards by chunks, as matrix products.
//!
//! Chunks would make the forward pass no faster on a CPU, and an answer's last digits would depend on where the cache
//! or another prompt cuts a sequence.

mod chunk;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::Tensor;
use fulmen_simd::{DeltaStep, STRIP, StripRow};
use ndarray::{Array2, ArrayView1, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::bridge::{Kernel, apply, into_tensor};
use super::math::row;
use super::output::zeros;
use super::{HostTensor, Isa};
use crate::{Branch, DeltaInputs, TokenTree};
use chunk::{CHUNK, Chunk};

pub fn delta_rule(
    isa: Isa,
    inputs: DeltaInputs,
    state: Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let shape @ [heads, key_dim, value_dim] = state.dims();
    let (initial, last) = (
        HostTensor::new(state.reshape([heads * key_dim, value_dim])),
        Arc::default(),
    );
    let DeltaInputs {
        query,
        key,
        value,
        log_decay,
        beta,
    } = inputs;
    let kernel = DeltaRule {
        isa,
        tree: tree.clone(),
        shape,
        initial,
        last: Arc::clone(&last),
    };
    let output = apply(kernel, [query, key, value, log_decay, beta]);
    (
        output,
        last.get().expect("the forward pass sets it").clone(),
    )
}

/// Its inputs are those of [`DeltaInputs`], in order.
#[derive(Debug)]
struct DeltaRule {
    isa: Isa,
    tree: TokenTree,
    /// Of the state: heads, and their key and value sizes.
    shape: [usize; 3],
    initial: HostTensor,
    /// The state after the trunk, through which no gradient flows.
    last: Arc<OnceLock<Tensor<3>>>,
}

fn chunks(branch: &Branch) -> impl DoubleEndedIterator<Item = Range<usize>> {
    branch
        .rows
        .clone()
        .step_by(CHUNK)
        .map(|start| start..branch.rows.end.min(start + CHUNK))
}

impl DeltaRule {
    /// One head's part of some tokens.
    fn chunk<'a>(
        &self,
        inputs: &'a [ArrayView2<f32>; 5],
        head: usize,
        tokens: &Range<usize>,
        state: &Array2<f32>,
    ) -> Chunk<'a> {
        let [heads, key_dim, value_dim] = self.shape;
        let key_head = head * inputs[1].ncols() / (heads * key_dim);
        let places = [
            (key_head, key_dim),
            (key_head, key_dim),
            (head, value_dim),
            (head, 1),
            (head, 1),
        ];
        let parts = std::array::from_fn(|at| {
            let (index, width) = places[at];
            inputs[at].slice(s![tokens.clone(), index * width..(index + 1) * width])
        });
        Chunk::new(self.isa, parts, state)
    }

    fn initial_state(&self, head: usize) -> ArrayView2<'_, f32> {
        self.initial
            .matrix()
            .slice_move(s![head * self.shape[1]..(head + 1) * self.shape[1], ..])
    }

    /// Takes some columns of one head through the tree, and returns their state after the trunk.
    fn scan_strip(
        &self,
        inputs: &[ArrayView2<f32>; 5],
        head: usize,
        column: usize,
        mut output: ArrayViewMut2<f32>,
    ) -> Vec<StripRow> {
        let ([query, key, value, log_decay, beta], [heads, key_dim, value_dim]) =
            (inputs, self.shape);
        let (key_column, width) = (
            head * key.ncols() / (heads * key_dim) * key_dim,
            output.ncols(),
        );
        let padded = |values: &[f32]| {
            let mut strip = StripRow::default();
            strip.0[..width].copy_from_slice(&values[column..][..width]);
            strip
        };
        let initial = self.initial_state(head);
        self.tree.scan(
            Vec::from_iter((0..key_dim).map(|at| padded(row(&initial, at)))),
            |branch, mut state| {
                for token in branch.rows.clone() {
                    let step = DeltaStep {
                        query: &row(query, token)[key_column..],
                        key: &row(key, token)[key_column..],
                        value: padded(&row(value, token)[head * value_dim..]),
                        decay: log_decay[[token, head]].exp(),
                        beta: beta[[token, head]],
                    };
                    output.row_mut(token).assign(&ArrayView1::from(
                        &self.isa.delta_step(&step, &mut state).0[..width],
                    ));
                }
                state
            },
        )
    }

    /// Adds one head's gradients to its columns of each input's.
    fn head_backward(
        &self,
        inputs: &[ArrayView2<f32>; 5],
        head: usize,
        upstream: ArrayView2<f32>,
        mut gradients: [ArrayViewMut2<f32>; 5],
    ) {
        let ([_, key_dim, value_dim], branches, mut states) =
            (self.shape, self.tree.branches(), Vec::new());
        self.tree
            .scan(self.initial_state(head).to_owned(), |branch, mut state| {
                for tokens in chunks(branch) {
                    states.push(state.clone());
                    self.chunk(inputs, head, &tokens, &state)
                        .advance(&mut state);
                }
                state
            });
        // For each branch, the gradient of its last state from the branches that continue it.
        let mut from_children: Vec<Option<Array2<f32>>> = vec![None; branches.len()];
        for (index, branch) in branches.iter().enumerate().rev() {
            let mut to_state = from_children[index]
                .take()
                .unwrap_or_else(|| Array2::zeros((key_dim, value_dim)));
            for tokens in chunks(branch).rev() {
                let state = states.pop().expect("each chunk left one");
                let to_reads = upstream
                    .slice(s![tokens.clone(), head * value_dim..(head + 1) * value_dim])
                    .to_owned();
                let parts = self.chunk(inputs, head, &tokens, &state).backward(
                    &state,
                    to_reads,
                    &mut to_state,
                );
                for (gradient, part) in gradients.iter_mut().zip(parts) {
                    gradient
                        .slice_mut(s![tokens.clone(), ..])
                        .scaled_add(1.0, &part);
                }
            }
            if let Some(slot) = branch.parent.map(|parent| &mut from_children[parent]) {
                *slot = Some(
                    slot.take()
                        .into_iter()
                        .fold(to_state, |sum, other| sum + other),
                );
            }
        }
    }
}

impl Kernel<5> for DeltaRule {
    fn forward(&self, inputs: [ArrayView2<f32>; 5]) -> Array2<f32> {
        let [heads, key_dim, value_dim] = self.shape;
        let (mut output, mut last) = (zeros(inputs[2].dim()), zeros((heads * key_dim, value_dim)));
        let by_head = (
            output.axis_chunks_iter_mut(Axis(1), value_dim),
            last.axis_chunks_iter_mut(Axis(0), key_dim),
        );
        by_head
            .into_par_iter()
            .enumerate()
            .for_each(|(head, (mut output, mut last))| {
                let strips = output
                    .axis_chunks_iter_mut(Axis(1), STRIP)
                    .zip(last.axis_chunks_iter_mut(Axis(1), STRIP));
                for (column, (output, mut last)) in (0..).step_by(STRIP).zip(strips) {
                    for (mut row, strip) in last
                        .rows_mut()
                        .into_iter()
                        .zip(self.scan_strip(&inputs, head, column, output))
                    {
                        row.iter_mut()
                            .zip(strip.0)
                            .for_each(|(cell, value)| *cell = value);
                    }
                }
            });
        self.last.get_or_init(|| {
            into_tensor(last.into_shape_with_order(self.shape).expect("whole heads"))
        });
        output
    }

    fn backward(
        &self,
        inputs: [ArrayView2<f32>; 5],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 5] {
        let [heads, key_dim, value_dim] = self.shape;
        let (group, mut gradients) = (
            heads * key_dim / inputs[1].ncols(),
            inputs.map(|input| zeros(input.dim())),
        );
        let [query, key, value, log_decay, beta] = &mut gradients;
        // The heads of a group add to the same queries and keys, so each thread takes whole groups.
        let groups = (
            query.axis_chunks_iter_mut(Axis(1), key_dim),
            key.axis_chunks_iter_mut(Axis(1), key_dim),
            value.axis_chunks_iter_mut(Axis(1), group * value_dim),
            log_decay.axis_chunks_iter_mut(Axis(1), group),
            beta.axis_chunks_iter_mut(Axis(1), group),
        );
        groups.into_par_iter().enumerate().for_each(
            |(index, (mut query, mut key, mut value, mut log_decay, mut beta))| {
                for at in 0..group {
                    let own = [
                        query.view_mut(),
                        key.view_mut(),
                        value.slice_mut(s![.., at * value_dim..(at + 1) * value_dim]),
                        log_decay.slice_mut(s![.., at..=at]),
                        beta.slice_mut(s![.., at..=at]),
                    ];
                    self.head_backward(&inputs, index * group + at, upstream, own);
                }
            },
        );
        gradients
    }
}
