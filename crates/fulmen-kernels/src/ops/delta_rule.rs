//! The gated delta rule, the linear attention of Gated DeltaNet.
//!
//! Each head has a state `S` of shape `[key_dim, value_dim]`. For each token:
//!
//! ```text
//! S ← exp(g)·S          decay the state
//! u = β·(v − Sᵀk)       the update: the error of the value that the state holds for this key
//! S ← S + k·uᵀ
//! o = Sᵀq               the output
//! ```
//!
//! The reference implementation here is the chunked form, which computes many tokens at once with
//! matmuls.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. Its
//! *trunk* is its first branch, from whose end a later pass can continue.

use burn::tensor::Tensor;

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::{delta_rule_with_backward, fits_delta_backward};
use crate::op_inputs::DeltaRuleInputs;
use crate::timings::TimedOp;
use crate::tree::TokenTree;

/// The tokens that the reference implementation computes at once.
const CHUNK_TOKENS: usize = 64;

/// The inputs with the heads first, and with queries and keys repeated for each value head.
struct InputsByHead {
    /// `[value_heads, tokens, key_dim]`
    query: Tensor<3>,
    /// `[value_heads, tokens, key_dim]`
    key: Tensor<3>,
    /// `[value_heads, tokens, value_dim]`
    value: Tensor<3>,
    /// `[value_heads, tokens, 1]`
    log_decay: Tensor<3>,
    /// `[value_heads, tokens, 1]`
    beta: Tensor<3>,
}

impl InputsByHead {
    /// The inputs of the `length` tokens from `start` on.
    fn narrow(&self, start: usize, length: usize) -> Self {
        let narrow = |tensor: &Tensor<3>| tensor.clone().narrow(1, start, length);
        Self {
            query: narrow(&self.query),
            key: narrow(&self.key),
            value: narrow(&self.value),
            log_decay: narrow(&self.log_decay),
            beta: narrow(&self.beta),
        }
    }
}

impl Ops {
    /// Runs the gated delta rule along each sequence of the tree, starting from `state`.
    ///
    /// Returns the outputs, and the state at the end of the tree's trunk. No gradient flows through
    /// either state.
    ///
    /// # Shapes
    /// - `state`: `[value_heads, key_dim, value_dim]`, or `None` for zeros; the second result has
    ///   the same shape
    /// - the first result has the shape of `inputs.value`
    pub fn delta_rule(
        &self,
        inputs: DeltaRuleInputs,
        key_dim: usize,
        state: Option<Tensor<3>>,
        tree: &TokenTree,
    ) -> (Tensor<2>, Tensor<3>) {
        let _timer = self.start_timer(TimedOp::DeltaRule);
        let [_, value_heads] = inputs.beta.dims();
        let value_dim = inputs.value.dims()[1] / value_heads;
        let state =
            state.unwrap_or_else(|| Tensor::zeros([value_heads, key_dim, value_dim], &self.device));
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.queue
            && fits_delta_backward(key_dim, value_dim)
        {
            return delta_rule_with_backward(queue, inputs, &state, tree);
        }
        match self.backend {
            Backend::Cpu(settings) => cpu::delta_rule(settings.isa, inputs, state, tree),
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) if key_dim <= crate::gpu::MAX_KEY_DIM => {
                crate::gpu::delta_rule(inputs, state, tree)
            }
            _ => self.reference_delta_rule(&inputs, key_dim, state, tree),
        }
    }

    fn reference_delta_rule(
        &self,
        inputs: &DeltaRuleInputs,
        key_dim: usize,
        initial_state: Tensor<3>,
        tree: &TokenTree,
    ) -> (Tensor<2>, Tensor<3>) {
        let by_head = self.split_delta_heads(inputs, key_dim);
        let mut outputs = Vec::new();
        let trunk_state = tree.scan(initial_state, |branch, mut state| {
            for start in branch.rows.clone().step_by(CHUNK_TOKENS) {
                let length = CHUNK_TOKENS.min(branch.rows.end - start);
                let (output, next_state) = self.delta_chunk(by_head.narrow(start, length), state);
                outputs.push(output);
                state = next_state;
            }
            state
        });
        let output = self
            .cat(outputs, 1)
            .swap_dims(0, 1)
            .reshape(inputs.value.dims());
        (output, trunk_state.detach())
    }

    fn split_delta_heads(&self, inputs: &DeltaRuleInputs, key_dim: usize) -> InputsByHead {
        let [tokens, value_heads] = inputs.beta.dims();
        let key_heads = inputs.key.dims()[1] / key_dim;
        let heads_first = |tensor: &Tensor<2>, heads: usize| {
            tensor
                .clone()
                .reshape([tokens, heads, tensor.dims()[1] / heads])
                .swap_dims(0, 1)
        };
        let key_head_of_value_head: Vec<usize> = (0..value_heads)
            .map(|head| head * key_heads / value_heads)
            .collect();
        let repeat_key_heads = |tensor: &Tensor<2>| {
            self.select(heads_first(tensor, key_heads), &key_head_of_value_head)
        };
        InputsByHead {
            query: repeat_key_heads(&inputs.query),
            key: repeat_key_heads(&inputs.key),
            value: heads_first(&inputs.value, value_heads),
            log_decay: heads_first(&inputs.log_decay, value_heads),
            beta: heads_first(&inputs.beta, value_heads),
        }
    }

    /// Computes all tokens of a chunk at once. Returns their outputs,
    /// `[value_heads, length, value_dim]`, and the state after the chunk.
    fn delta_chunk(&self, chunk: InputsByHead, state: Tensor<3>) -> (Tensor<3>, Tensor<3>) {
        let InputsByHead {
            query,
            key,
            value,
            log_decay,
            beta,
        } = chunk;
        let [_, length, _] = query.dims();
        let causal = self.indicator_matrix(length, |row, column| column <= row);

        // `pair_decay[i, j]` is the decay after token j up to and including token i. The exponent
        // is masked as well as the result, because it would overflow above the diagonal.
        let log_decay_sum = log_decay.cumsum(1);
        let log_pair_decay = log_decay_sum.clone() - log_decay_sum.clone().swap_dims(1, 2);
        let pair_decay = (log_pair_decay * causal.clone()).exp() * causal;
        let key_t = key.clone().swap_dims(1, 2);
        let decay_from_start = log_decay_sum.clone().exp();

        // Each token's update depends on the updates before it in the chunk, through the overlap
        // of their keys. Together they solve `(I + key_overlaps) · updates = errors`, where only
        // the part of `key_overlaps` below the diagonal counts.
        let key_overlaps = (key.clone() * beta.clone()).matmul(key_t.clone()) * pair_decay.clone();
        let stored_values = (key.clone() * decay_from_start.clone()).matmul(state.clone());
        let errors = (value - stored_values) * beta;
        let updates = self.invert_unit_lower(key_overlaps).matmul(errors);

        let intra_chunk = (query.clone().matmul(key_t) * pair_decay).matmul(updates.clone());
        let output = (query * decay_from_start).matmul(state.clone()) + intra_chunk;

        let log_chunk_decay = log_decay_sum.clone().narrow(1, length - 1, 1);
        let decayed_keys = key * (log_chunk_decay.clone() - log_decay_sum).exp();
        let next_state =
            state * log_chunk_decay.exp() + decayed_keys.swap_dims(1, 2).matmul(updates);
        (output, next_state)
    }

    /// `(I + L)⁻¹`, where `L` is the part of `matrix` below the diagonal.
    ///
    /// The inverse is built from diagonal blocks that double in size: each round merges pairs of
    /// blocks that are already inverted. Unlike a power series, this stays accurate when keys
    /// repeat.
    ///
    /// # Shapes
    /// - `matrix`: `[heads, size, size]`; returns the same shape
    fn invert_unit_lower(&self, matrix: Tensor<3>) -> Tensor<3> {
        let [heads, size, _] = matrix.dims();
        let identity = self.indicator_matrix(size, |row, column| row == column);
        let mut inverse = identity.repeat_dim(0, heads);
        let mut block_size = 1;
        while block_size < size {
            // This selects the lower left quarter of each merged block.
            let lower_left = self.indicator_matrix(size, |row, column| {
                let block_row = row / block_size;
                let block_column = column / block_size;
                block_row % 2 == 1 && block_column + 1 == block_row
            });
            let correction = inverse
                .clone()
                .matmul(matrix.clone() * lower_left)
                .matmul(inverse.clone());
            inverse = inverse - correction;
            block_size *= 2;
        }
        inverse
    }

    /// A `[1, size, size]` tensor that is 1 where `is_one(row, column)`, and 0 elsewhere.
    fn indicator_matrix(&self, size: usize, is_one: impl Fn(usize, usize) -> bool) -> Tensor<3> {
        let values = (0..size * size)
            .map(|index| f32::from(is_one(index / size, index % size)))
            .collect();
        self.tensor(values, [1, size, size])
    }
}
