//! One head and a few tokens.
//!
//! With `S` the state before the chunk, `d(i)` the decay from there through token `i`, and `w(i, j)` the decay after
//! token `j` through `i`, token `i` writes `uᵢ = βᵢ·(vᵢ − d(i)·Sᵀkᵢ − Σ w(i, j)·(kᵢ·kⱼ)·uⱼ)` for `j < i`, and reads
//! `d(i)·Sᵀqᵢ + Σ w(i, j)·(qᵢ·kⱼ)·uⱼ` for `j ≤ i`.

use ndarray::{Array2, ArrayView2, Axis};

use crate::cpu::Isa;
use crate::cpu::math::{dot, row};
use crate::cpu::matmul::Products;
use crate::cpu::matmul::Right::{AsIs, Transposed};

/// The work within a chunk grows with its square, and the passes over the state shrink with it.
pub const CHUNK: usize = 32;
/// A smaller decay counts as 0, so that no subnormal slows what follows.
const FADED: f32 = 1e-20;

/// Each matrix has a row for each token.
pub struct Chunk<'a> {
    isa: Isa,
    queries: Array2<f32>,
    keys: Array2<f32>,
    values: ArrayView2<'a, f32>,
    betas: Vec<f32>,
    /// `d`
    since_start: Vec<f32>,
    /// `w`, which is 0 above the diagonal.
    since: Array2<f32>,
    /// `Sᵀk`
    recalled: Array2<f32>,
    /// `w(i, j)·(kᵢ·kⱼ)`
    overlaps: Array2<f32>,
    /// `u`
    writes: Array2<f32>,
}

impl<'a> Chunk<'a> {
    pub fn new(
        isa: Isa,
        [queries, keys, values, log_decays, betas]: [ArrayView2<'a, f32>; 5],
        state: &Array2<f32>,
    ) -> Self {
        let (count, keys, betas) = (
            keys.nrows(),
            keys.to_owned(),
            Vec::from_iter(betas.iter().copied()),
        );
        let (mut since_start, mut since) = (Vec::new(), Array2::eye(count));
        for (at, decay) in log_decays
            .iter()
            .map(|log_decay| log_decay.exp())
            .enumerate()
        {
            let fade = |weight: f32| {
                if weight * decay < FADED {
                    0.0
                } else {
                    weight * decay
                }
            };
            since_start.push(fade(since_start.last().copied().unwrap_or(1.0)));
            (0..at).for_each(|earlier| since[[at, earlier]] = fade(since[[at - 1, earlier]]));
        }
        let recalled = isa.product(keys.view(), AsIs(&state.view()));
        let overlaps = isa.product(keys.view(), Transposed(&keys.view())) * &since;
        let mut writes = recalled.clone();
        isa.vectorize(
            #[inline(always)]
            || {
                for at in 0..count {
                    let (earlier, rest) = flat(&mut writes).split_at_mut(at * values.ncols());
                    let write = &mut rest[..values.ncols()];
                    for (write, value) in write.iter_mut().zip(row(&values, at)) {
                        *write = betas[at] * (value - since_start[at] * *write);
                    }
                    for (other, earlier) in earlier.chunks_exact(values.ncols()).enumerate() {
                        subtract(write, betas[at] * overlaps[[at, other]], earlier);
                    }
                }
            },
        );
        Self {
            isa,
            queries: queries.to_owned(),
            keys,
            values,
            betas,
            since_start,
            since,
            recalled,
            overlaps,
            writes,
        }
    }

    /// `w(i, j)·(qᵢ·kⱼ)`
    fn matches(&self) -> Array2<f32> {
        self.isa
            .product(self.queries.view(), Transposed(&self.keys.view()))
            * &self.since
    }

    /// `d(i)·Sᵀqᵢ`
    fn earlier_reads(&self, state: &Array2<f32>) -> Array2<f32> {
        self.scaled(
            self.isa.product(self.queries.view(), AsIs(&state.view())),
            &self.since_start,
        )
    }

    /// The decay after each token to the chunk's end.
    fn until_end(&self) -> &[f32] {
        self.since
            .row(self.since.nrows() - 1)
            .to_slice()
            .expect("rows are contiguous")
    }

    fn fade(&self, state: &mut Array2<f32>) {
        let whole = self.since_start[self.since_start.len() - 1];
        self.isa.vectorize(
            #[inline(always)]
            || flat(state).iter_mut().for_each(|value| *value *= whole),
        );
    }

    /// Each row times its factor.
    fn scaled(&self, mut matrix: Array2<f32>, factors: &[f32]) -> Array2<f32> {
        let width = matrix.ncols();
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (row, factor) in flat(&mut matrix).chunks_exact_mut(width).zip(factors) {
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            },
        );
        matrix
    }

    /// Takes the state through the chunk.
    pub fn advance(&self, state: &mut Array2<f32>) {
        self.fade(state);
        self.isa.add_product(
            self.scaled(self.keys.clone(), self.until_end()).t(),
            AsIs(&self.writes.view()),
            state,
        );
    }

    /// The gradients of the five inputs. `to_state` goes from that of the state after the chunk to that of `state`.
    pub fn backward(
        &self,
        state: &Array2<f32>,
        to_reads: Array2<f32>,
        to_state: &mut Array2<f32>,
    ) -> [Array2<f32>; 5] {
        let Self {
            isa,
            queries,
            keys,
            values,
            betas,
            since_start,
            since,
            recalled,
            overlaps,
            writes,
        } = self;
        let (count, width, matches) = (keys.nrows(), values.ncols(), self.matches());

        let mut to_writes = self.scaled(
            isa.product(keys.view(), AsIs(&to_state.view())),
            self.until_end(),
        );
        isa.add_product(matches.t(), AsIs(&to_reads.view()), &mut to_writes);
        isa.vectorize(
            #[inline(always)]
            || {
                for at in (0..count).rev() {
                    let (own, later) = flat(&mut to_writes)[at * width..].split_at_mut(width);
                    for (other, later) in (at + 1..).zip(later.chunks_exact(width)) {
                        subtract(own, betas[other] * overlaps[[other, at]], later);
                    }
                }
            },
        );
        let to_values = self.scaled(to_writes.clone(), betas);
        let to_recalled = -self.scaled(to_values.clone(), since_start);
        // Of the terms `β·w·(k·k)` and `w·(q·k)`. A token does not overlap itself.
        let mut to_overlaps = -isa.product(to_writes.view(), Transposed(&writes.view()));
        to_overlaps.diag_mut().fill(0.0);
        let to_matches = isa.product(to_reads.view(), Transposed(&writes.view()));
        let mut to_keys = self.scaled(
            isa.product(writes.view(), Transposed(&to_state.view())),
            self.until_end(),
        );

        // A token's decay is in each `d` from it on, in each `w` that spans it, and in the state's own.
        let through_overlaps = &to_overlaps * overlaps;
        let through_since = self.scaled(through_overlaps.clone(), betas) + &to_matches * &matches;
        let through_start =
            row_dots(&to_reads, &self.earlier_reads(state)) + row_dots(&to_recalled, recalled);
        let through_end = row_dots(&to_keys, keys);
        let through_state = since_start[count - 1] * row_dots(to_state, state).sum();
        let to_log_decays = Array2::from_shape_fn((count, 1), |(at, _)| {
            let spanning = through_since.slice(ndarray::s![at.., ..at]).sum();
            spanning
                + through_start.iter().skip(at).sum::<f32>()
                + through_end.iter().take(at).sum::<f32>()
                + through_state
        });
        let surprises = values - &self.scaled(recalled.clone(), since_start);
        let to_betas = row_dots(&to_writes, &surprises)
            + through_overlaps.sum_axis(Axis(1)).insert_axis(Axis(1));

        let (to_key_products, to_query_products) =
            (self.scaled(to_overlaps * since, betas), to_matches * since);
        let to_earlier_reads = self.scaled(to_reads, since_start);
        let mut to_queries = isa.product(to_earlier_reads.view(), Transposed(&state.view()));
        isa.add_product(
            to_query_products.view(),
            AsIs(&keys.view()),
            &mut to_queries,
        );
        isa.add_product(to_recalled.view(), Transposed(&state.view()), &mut to_keys);
        isa.add_product(to_query_products.t(), AsIs(&queries.view()), &mut to_keys);
        isa.add_product(
            (&to_key_products + &to_key_products.t()).view(),
            AsIs(&keys.view()),
            &mut to_keys,
        );
        self.fade(to_state);
        isa.add_product(keys.t(), AsIs(&to_recalled.view()), to_state);
        isa.add_product(queries.t(), AsIs(&to_earlier_reads.view()), to_state);
        [to_queries, to_keys, to_values, to_log_decays, to_betas]
    }
}

/// The dot product of each pair of rows, as a column.
fn row_dots(left: &Array2<f32>, right: &Array2<f32>) -> Array2<f32> {
    Array2::from_shape_fn((left.nrows(), 1), |(at, _)| {
        dot(row(&left.view(), at), row(&right.view(), at))
    })
}

#[inline(always)]
fn flat(matrix: &mut Array2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect("the matrix is contiguous")
}

#[inline(always)]
fn subtract(values: &mut [f32], share: f32, others: &[f32]) {
    values
        .iter_mut()
        .zip(others)
        .for_each(|(value, other)| *value -= share * other);
}
