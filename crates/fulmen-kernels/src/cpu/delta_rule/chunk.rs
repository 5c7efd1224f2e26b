//! The chunked form of the delta rule for one head, which the backward pass uses.
//!
//! Let `S` be the state before the chunk, `d(i)` the decay from the chunk's start up to and
//! including token `i`, and `w(i, j)` the decay after token `j` up to and including token `i`. Then
//! token `i` has the update `uᵢ` and the output `oᵢ`, and the state after the last token `n` is
//! `S'`:
//!
//! ```text
//! uᵢ = βᵢ·(vᵢ − d(i)·Sᵀkᵢ − Σ w(i, j)·(kᵢ·kⱼ)·uⱼ)    summed over j < i
//! oᵢ = d(i)·Sᵀqᵢ + Σ w(i, j)·(qᵢ·kⱼ)·uⱼ              summed over j ≤ i
//! S' = d(n)·S + Σ w(n, j)·kⱼ·uⱼᵀ                     summed over all j
//! ```

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2, Axis, s};

use crate::cpu::math::{dot, row};
use crate::cpu::matmul::Gemm;
use crate::cpu::matmul::RightOperand::{AsIs, Transposed};

/// The tokens in a chunk. The work within a chunk grows with the square of this number, while
/// longer chunks need fewer passes over the state.
pub const CHUNK_TOKENS: usize = 32;
/// A smaller decay counts as 0, so that no subnormal number slows the arithmetic after it.
const MIN_DECAY: f32 = 1e-20;

/// One item for each of the delta rule's five inputs, such as a view of the input or its gradient.
pub struct PerInput<T> {
    pub query: T,
    pub key: T,
    pub value: T,
    pub log_decay: T,
    pub beta: T,
}

impl<T> From<[T; 5]> for PerInput<T> {
    fn from([query, key, value, log_decay, beta]: [T; 5]) -> Self {
        Self {
            query,
            key,
            value,
            log_decay,
            beta,
        }
    }
}

impl<T> PerInput<T> {
    /// The items in the order in which the kernel takes its inputs.
    pub fn into_array(self) -> [T; 5] {
        [self.query, self.key, self.value, self.log_decay, self.beta]
    }
}

/// A chunk's inputs, and the intermediate results of its forward pass. Each matrix has a row for
/// each token.
pub struct DeltaChunk<'a> {
    isa: Isa,
    queries: Array2<f32>,
    keys: Array2<f32>,
    values: ArrayView2<'a, f32>,
    betas: Vec<f32>,
    /// `d(i)`
    decay_from_start: Vec<f32>,
    /// `w(i, j)`, which is 0 above the diagonal.
    pair_decay: Array2<f32>,
    /// `Sᵀkᵢ`: the value that the state before the chunk holds for each key.
    stored_values: Array2<f32>,
    /// `w(i, j)·(kᵢ·kⱼ)`
    key_overlaps: Array2<f32>,
    /// `uᵢ`
    updates: Array2<f32>,
}

impl<'a> DeltaChunk<'a> {
    /// Computes the chunk's updates, given the `state` before it.
    pub fn new(isa: Isa, inputs: PerInput<ArrayView2<'a, f32>>, state: &Array2<f32>) -> Self {
        let keys = inputs.key.to_owned();
        let values = inputs.value;
        let (length, value_dim) = values.dim();
        let betas: Vec<f32> = inputs.beta.iter().copied().collect();
        let (decay_from_start, pair_decay) = decay_tables(inputs.log_decay);
        let stored_values = isa.matmul(keys.view(), AsIs(&state.view()));
        let key_overlaps = isa.matmul(keys.view(), Transposed(&keys.view())) * &pair_decay;

        // Each update depends on the earlier ones, so they are solved by forward substitution. A
        // row of `updates` holds `Sᵀkᵢ` until its turn comes.
        let mut updates = stored_values.clone();
        isa.vectorize(
            #[inline(always)]
            || {
                for i in 0..length {
                    let (earlier_updates, rest) = flat(&mut updates).split_at_mut(i * value_dim);
                    let update = &mut rest[..value_dim];
                    for (element, value) in update.iter_mut().zip(row(&values, i)) {
                        *element = betas[i] * (value - decay_from_start[i] * *element);
                    }
                    for (j, earlier) in earlier_updates.chunks_exact(value_dim).enumerate() {
                        subtract_scaled(update, betas[i] * key_overlaps[[i, j]], earlier);
                    }
                }
            },
        );
        Self {
            isa,
            queries: inputs.query.to_owned(),
            keys,
            values,
            betas,
            decay_from_start,
            pair_decay,
            stored_values,
            key_overlaps,
            updates,
        }
    }

    /// Turns the state before the chunk, `S`, into the state after it, `S'`.
    pub fn advance_state(&self, state: &mut Array2<f32>) {
        self.apply_chunk_decay(state);
        let decayed_keys = self.scale_rows(self.keys.clone(), self.decay_to_end());
        self.isa
            .matmul_add(decayed_keys.t(), AsIs(&self.updates.view()), state);
    }

    /// Returns the gradients of the chunk's inputs.
    ///
    /// `state` is the state before the chunk. `grad_state` comes in as the gradient of the state
    /// after the chunk, and is turned into the gradient of `state`.
    pub fn backward(
        &self,
        state: &Array2<f32>,
        grad_output: Array2<f32>,
        grad_state: &mut Array2<f32>,
    ) -> PerInput<Array2<f32>> {
        let Self {
            isa,
            queries,
            keys,
            values,
            betas,
            decay_from_start,
            pair_decay,
            stored_values,
            key_overlaps,
            updates,
        } = self;
        // `w(i, j)·(qᵢ·kⱼ)`
        let scores = isa.matmul(queries.view(), Transposed(&keys.view())) * pair_decay;

        let grad_updates = self.update_gradients(&scores, &grad_output, grad_state);
        let grad_value = self.scale_rows(grad_updates.clone(), betas);
        let grad_stored_values = -self.scale_rows(grad_value.clone(), decay_from_start);
        // The gradient of `βᵢ·w(i, j)·(kᵢ·kⱼ)`. A token's update does not depend on itself.
        let mut grad_overlaps = -isa.matmul(grad_updates.view(), Transposed(&updates.view()));
        grad_overlaps.diag_mut().fill(0.0);
        let grad_scores = isa.matmul(grad_output.view(), Transposed(&updates.view()));
        // For now, this is only the part of the keys' gradient that comes through `S'`.
        let mut grad_key = self.scale_rows(
            isa.matmul(updates.view(), Transposed(&grad_state.view())),
            self.decay_to_end(),
        );

        // The gradients of the decays and of β.
        let overlap_terms = &grad_overlaps * key_overlaps;
        let grad_log_decay = LogDecayGradients {
            pair: self.scale_rows(overlap_terms.clone(), betas) + &grad_scores * &scores,
            from_start: row_dots(&grad_output, &self.outputs_from_state(state))
                + row_dots(&grad_stored_values, stored_values),
            to_end: row_dots(&grad_key, keys),
            whole_chunk: self.chunk_decay() * row_dots(grad_state, state).sum(),
        }
        .sum_by_token();
        let errors = values - &self.scale_rows(stored_values.clone(), decay_from_start);
        let grad_beta =
            row_dots(&grad_updates, &errors) + overlap_terms.sum_axis(Axis(1)).insert_axis(Axis(1));

        // The gradients of the products `kᵢ·kⱼ`, `qᵢ·kⱼ` and `Sᵀqᵢ`.
        let grad_kk = self.scale_rows(grad_overlaps * pair_decay, betas);
        let grad_qk = grad_scores * pair_decay;
        let grad_sq = self.scale_rows(grad_output, decay_from_start);

        let mut grad_query = isa.matmul(grad_sq.view(), Transposed(&state.view()));
        isa.matmul_add(grad_qk.view(), AsIs(&keys.view()), &mut grad_query);

        isa.matmul_add(
            grad_stored_values.view(),
            Transposed(&state.view()),
            &mut grad_key,
        );
        isa.matmul_add(grad_qk.t(), AsIs(&queries.view()), &mut grad_key);
        // A key is on both sides of `kᵢ·kⱼ`.
        let grad_kk_symmetric = &grad_kk + &grad_kk.t();
        isa.matmul_add(grad_kk_symmetric.view(), AsIs(&keys.view()), &mut grad_key);

        self.apply_chunk_decay(grad_state);
        isa.matmul_add(keys.t(), AsIs(&grad_stored_values.view()), grad_state);
        isa.matmul_add(queries.t(), AsIs(&grad_sq.view()), grad_state);

        PerInput {
            query: grad_query,
            key: grad_key,
            value: grad_value,
            log_decay: grad_log_decay,
            beta: grad_beta,
        }
    }

    /// The gradient of each update `uᵢ`, which feeds the state after the chunk, the outputs from
    /// token `i` on, and the later updates. `scores` is `w(i, j)·(qᵢ·kⱼ)`.
    fn update_gradients(
        &self,
        scores: &Array2<f32>,
        grad_output: &Array2<f32>,
        grad_state: &Array2<f32>,
    ) -> Array2<f32> {
        let isa = self.isa;
        let (length, value_dim) = self.values.dim();
        let through_state = isa.matmul(self.keys.view(), AsIs(&grad_state.view()));
        let mut grads = self.scale_rows(through_state, self.decay_to_end());
        isa.matmul_add(scores.t(), AsIs(&grad_output.view()), &mut grads);
        // Back substitution adds the part that comes through the later updates.
        isa.vectorize(
            #[inline(always)]
            || {
                for j in (0..length).rev() {
                    let rows_from_j = &mut flat(&mut grads)[j * value_dim..];
                    let (grad, later_grads) = rows_from_j.split_at_mut(value_dim);
                    for (i, later) in (j + 1..).zip(later_grads.chunks_exact(value_dim)) {
                        subtract_scaled(grad, self.betas[i] * self.key_overlaps[[i, j]], later);
                    }
                }
            },
        );
        grads
    }

    /// `d(i)·Sᵀqᵢ`: the part of each output that comes from the state before the chunk.
    fn outputs_from_state(&self, state: &Array2<f32>) -> Array2<f32> {
        let undecayed = self.isa.matmul(self.queries.view(), AsIs(&state.view()));
        self.scale_rows(undecayed, &self.decay_from_start)
    }

    /// `w(n, j)`: the decay after each token `j` up to the chunk's end.
    fn decay_to_end(&self) -> &[f32] {
        self.pair_decay
            .row(self.pair_decay.nrows() - 1)
            .to_slice()
            .expect("rows are contiguous")
    }

    /// `d(n)`: the decay over the whole chunk.
    fn chunk_decay(&self) -> f32 {
        self.decay_from_start[self.decay_from_start.len() - 1]
    }

    /// Multiplies a state, or a state's gradient, by the decay over the whole chunk.
    fn apply_chunk_decay(&self, state: &mut Array2<f32>) {
        let decay = self.chunk_decay();
        self.isa.vectorize(
            #[inline(always)]
            || {
                for value in flat(state) {
                    *value *= decay;
                }
            },
        );
    }

    /// Multiplies each row of `matrix` by its own factor.
    fn scale_rows(&self, mut matrix: Array2<f32>, factors: &[f32]) -> Array2<f32> {
        let width = matrix.ncols();
        self.isa.vectorize(
            #[inline(always)]
            || {
                for (values, factor) in flat(&mut matrix).chunks_exact_mut(width).zip(factors) {
                    for value in values {
                        *value *= factor;
                    }
                }
            },
        );
        matrix
    }
}

/// The gradients of the logarithms of the decays that appear in the chunk's formulas.
struct LogDecayGradients {
    /// For `w(i, j)` in the updates and the outputs: `[length, length]`
    pair: Array2<f32>,
    /// For `d(i)` in the updates and the outputs: `[length, 1]`
    from_start: Array2<f32>,
    /// For `w(n, j)` in the next state: `[length, 1]`
    to_end: Array2<f32>,
    /// For `d(n)` in the next state.
    whole_chunk: f32,
}

impl LogDecayGradients {
    /// The gradient of each token's own `log_decay`, as `[length, 1]`.
    ///
    /// The `log_decay` of token `t` is a term of every `log w(i, j)` with `j < t ≤ i`, and of every
    /// `log d(i)` with `t ≤ i`.
    fn sum_by_token(self) -> Array2<f32> {
        Array2::from_shape_fn((self.pair.nrows(), 1), |(token, _)| {
            let of_pairs = self.pair.slice(s![token.., ..token]).sum();
            let of_from_start: f32 = self.from_start.iter().skip(token).sum();
            let of_to_end: f32 = self.to_end.iter().take(token).sum();
            of_pairs + of_from_start + of_to_end + self.whole_chunk
        })
    }
}

/// Returns `d(i)` and `w(i, j)`, given each token's `log_decay` as `[length, 1]`.
fn decay_tables(log_decays: ArrayView2<f32>) -> (Vec<f32>, Array2<f32>) {
    let mut decay_from_start: Vec<f32> = Vec::new();
    let mut pair_decay = Array2::<f32>::eye(log_decays.nrows());
    for (i, log_decay) in log_decays.iter().enumerate() {
        let decay = log_decay.exp();
        let extend_through_token = |earlier_decay: f32| {
            let product = earlier_decay * decay;
            if product < MIN_DECAY { 0.0 } else { product }
        };
        let decay_before_token = decay_from_start.last().copied().unwrap_or(1.0);
        decay_from_start.push(extend_through_token(decay_before_token));
        for j in 0..i {
            pair_decay[[i, j]] = extend_through_token(pair_decay[[i - 1, j]]);
        }
    }
    (decay_from_start, pair_decay)
}

/// The dot product of each row of `left` with the same row of `right`, as `[rows, 1]`.
fn row_dots(left: &Array2<f32>, right: &Array2<f32>) -> Array2<f32> {
    Array2::from_shape_fn((left.nrows(), 1), |(index, _)| {
        dot(row(&left.view(), index), row(&right.view(), index))
    })
}

/// All elements of a contiguous matrix, in row-major order.
#[inline(always)]
fn flat(matrix: &mut Array2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect("the matrix is contiguous")
}

/// `values -= factor · others`
#[inline(always)]
fn subtract_scaled(values: &mut [f32], factor: f32, others: &[f32]) {
    for (value, other) in values.iter_mut().zip(others) {
        *value -= factor * other;
    }
}
