//! The delta rule token by token. A head's value columns are independent, so each task takes a strip
//! of them whose state stays in the first-level cache.

use burn::tensor::Tensor;
use ndarray::{Array2, Array3, ArrayView1, Axis};
use rayon::prelude::*;

use super::bridge::into_tensor;
use super::math::row;
use super::{HostTensor, Isa};
use crate::{DeltaInputs, TokenTree};

const STRIP: usize = 32;

type Strip = [f32; STRIP];

pub fn delta_rule(
    isa: Isa,
    inputs: DeltaInputs,
    state: Tensor<3>,
    tree: &TokenTree,
) -> (Tensor<2>, Tensor<3>) {
    let [heads, key_dim, value_dim] = state.dims();
    let DeltaInputs { query, key, value, log_decay, beta } = inputs;
    let tensors = [query, key, value, log_decay, beta].map(HostTensor::new);
    let [query, key, value, log_decay, beta] = tensors.each_ref().map(HostTensor::matrix);
    let heads_per_key = heads * key_dim / key.ncols();

    let mut output = Array2::zeros(value.dim());
    let mut state =
        Array3::from_shape_vec((heads, key_dim, value_dim), HostTensor::new(state).values().to_vec())
            .expect("the shape is the tensor's own");
    let by_head = (output.axis_chunks_iter_mut(Axis(1), value_dim), state.outer_iter_mut());
    by_head.into_par_iter().enumerate().for_each(|(head, (mut output, mut state))| {
        let key_columns = head / heads_per_key * key_dim..(head / heads_per_key + 1) * key_dim;
        let strips =
            output.axis_chunks_iter_mut(Axis(1), STRIP).zip(state.axis_chunks_iter_mut(Axis(1), STRIP));
        for (index, (mut output, mut state)) in strips.enumerate() {
            let (first_column, width) = (head * value_dim + index * STRIP, output.ncols());
            let initial: Vec<Strip> = state.rows().into_iter().map(|row| padded(row.iter())).collect();
            let last = tree.scan(initial, |branch, mut state| {
                for token in branch.rows.clone() {
                    let step = Step {
                        query: &row(&query, token)[key_columns.clone()],
                        key: &row(&key, token)[key_columns.clone()],
                        value: padded(row(&value, token)[first_column..][..width].iter()),
                        decay: log_decay[[token, head]].exp(),
                        beta: beta[[token, head]],
                    };
                    let read = isa.vectorize(
                        #[inline(always)]
                        || step.apply(&mut state),
                    );
                    output.row_mut(token).assign(&ArrayView1::from(&read[..width]));
                }
                state
            });
            for (mut row, strip) in state.rows_mut().into_iter().zip(last) {
                row.assign(&ArrayView1::from(&strip[..width]));
            }
        }
    });
    (into_tensor(output), into_tensor(state))
}

fn padded<'a>(values: impl Iterator<Item = &'a f32>) -> Strip {
    let mut strip = [0.0; STRIP];
    strip.iter_mut().zip(values).for_each(|(slot, value)| *slot = *value);
    strip
}

struct Step<'a> {
    query: &'a [f32],
    key: &'a [f32],
    value: Strip,
    decay: f32,
    beta: f32,
}

impl Step<'_> {
    #[inline(always)]
    fn apply(&self, state: &mut [Strip]) -> Strip {
        let mut write = [0.0; STRIP];
        for (row, key) in state.iter().zip(self.key) {
            for (recalled, cell) in write.iter_mut().zip(row) {
                *recalled += cell * key;
            }
        }
        for (write, value) in write.iter_mut().zip(self.value) {
            *write = (value - *write * self.decay) * self.beta;
        }
        let mut read = [0.0; STRIP];
        for ((row, key), query) in state.iter_mut().zip(self.key).zip(self.query) {
            for ((cell, write), read) in row.iter_mut().zip(&write).zip(&mut read) {
                *cell = *cell * self.decay + key * write;
                *read += *cell * query;
            }
        }
        read
    }
}
