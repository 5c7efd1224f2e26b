//! The gated delta rule. For each token and head: `S ← e^g·S`, `S ← S + k·(β·(v − Sᵀk))ᵀ`, `o = Sᵀq`.

use burn::tensor::Tensor;

use crate::timings::Op;
use crate::{Ops, TokenTree, cpu};

const CHUNK: usize = 64;

/// The inputs of the delta rule. Consecutive value heads share a key head.
#[derive(Clone, Debug)]
pub struct DeltaInputs {
    /// `[tokens, key_heads × key_dim]`
    pub query: Tensor<2>,
    /// `[tokens, key_heads × key_dim]`
    pub key: Tensor<2>,
    /// `[tokens, value_heads × value_dim]`
    pub value: Tensor<2>,
    /// `g`, at most 0: `[tokens, value_heads]`
    pub log_decay: Tensor<2>,
    /// `[tokens, value_heads]`
    pub beta: Tensor<2>,
}

impl Ops {
    /// Runs the rule along each sequence. Also returns the state after the trunk. No gradient flows through a state.
    ///
    /// # Shapes
    /// - `state`: `[value_heads, key_dim, value_dim]`, or `None` for zeros; the second result has the same
    /// - the first result has the shape of `inputs.value`
    pub fn delta_rule(
        &self,
        inputs: DeltaInputs,
        key_dim: usize,
        state: Option<Tensor<3>>,
        tree: &TokenTree,
    ) -> (Tensor<2>, Tensor<3>) {
        let _timer = self.time(Op::DeltaRule);
        let ([tokens, width], [_, heads]) = (inputs.value.dims(), inputs.beta.dims());
        let state =
            state.unwrap_or_else(|| Tensor::zeros([heads, key_dim, width / heads], &self.device));
        if let Some(isa) = self.tuned {
            return cpu::delta_rule(isa, inputs, state, tree);
        }
        let DeltaInputs {
            query,
            key,
            value,
            log_decay,
            beta,
        } = &inputs;
        #[cfg(feature = "gpu")]
        if self.is_gpu && key_dim <= crate::gpu::MAX_KEY_DIM {
            return crate::gpu::delta_rule(inputs, state, tree);
        }

        // Everything becomes [value_heads, tokens, _].
        let by_head = |rows: &Tensor<2>, count: usize| {
            rows.clone()
                .reshape([tokens, count, rows.dims()[1] / count])
                .swap_dims(0, 1)
        };
        let key_heads = key.dims()[1] / key_dim;
        let key_head_of: Vec<usize> = (0..heads).map(|head| head * key_heads / heads).collect();
        let [query, key] =
            [query, key].map(|rows| self.select(by_head(rows, key_heads), &key_head_of));
        let [value, log_decay, beta] = [value, log_decay, beta].map(|rows| by_head(rows, heads));

        let mut outputs = Vec::new();
        let state = tree.scan(state, |branch, state| {
            branch
                .rows
                .clone()
                .step_by(CHUNK)
                .fold(state, |state, start| {
                    let length = CHUNK.min(branch.rows.end - start);
                    let chunk = [&query, &key, &value, &log_decay, &beta]
                        .map(|all| all.clone().narrow(1, start, length));
                    let (output, state) = self.delta_chunk(chunk, state);
                    outputs.push(output);
                    state
                })
        });
        (
            self.join(outputs, 1)
                .swap_dims(0, 1)
                .reshape([tokens, width]),
            state.detach(),
        )
    }

    /// A chunk's tokens at once, as matrix products.
    fn delta_chunk(
        &self,
        [query, key, value, log_decay, beta]: [Tensor<3>; 5],
        state: Tensor<3>,
    ) -> (Tensor<3>, Tensor<3>) {
        let [_, length, _] = query.dims();
        let lower = self.pattern(length, |row, column| column <= row);
        let since_start = log_decay.cumsum(1);
        // Masked before the exponential too, which would overflow above the diagonal.
        let decay = ((since_start.clone() - since_start.clone().swap_dims(1, 2)) * lower.clone())
            .exp()
            * lower;
        let (keys_across, kept) = (key.clone().swap_dims(1, 2), since_start.clone().exp());

        let interference = (key.clone() * beta.clone()).matmul(keys_across.clone()) * decay.clone();
        let surprise = (value - (key.clone() * kept.clone()).matmul(state.clone())) * beta;
        let writes = self.invert_unit_lower(interference).matmul(surprise);

        let within = (query.clone().matmul(keys_across) * decay).matmul(writes.clone());
        let output = (query * kept).matmul(state.clone()) + within;
        let whole = since_start.clone().narrow(1, length - 1, 1);
        let surviving_keys = key * (whole.clone() - since_start).exp();
        (
            output,
            state * whole.exp() + surviving_keys.swap_dims(1, 2).matmul(writes),
        )
    }

    /// The inverse of the identity plus the part of `matrix` below the diagonal. Each round merges pairs
    /// of inverted diagonal blocks; unlike a power series, this stays accurate when keys repeat.
    fn invert_unit_lower(&self, matrix: Tensor<3>) -> Tensor<3> {
        let [heads, size, _] = matrix.dims();
        let identity = self
            .pattern(size, |row, column| row == column)
            .repeat_dim(0, heads);
        let block_sizes = std::iter::successors(Some(1), |block| Some(block * 2))
            .take_while(|&block| block < size);
        block_sizes.fold(identity, |inverse, block| {
            let corners = self.pattern(size, |row, column| {
                row / block % 2 == 1 && column / block + 1 == row / block
            });
            inverse.clone()
                - inverse
                    .clone()
                    .matmul(matrix.clone() * corners)
                    .matmul(inverse)
        })
    }

    /// `[1, size, size]`: 1 where `is_set(row, column)`, else 0.
    fn pattern(&self, size: usize, is_set: impl Fn(usize, usize) -> bool) -> Tensor<3> {
        self.tensor(
            (0..size * size)
                .map(|at| f32::from(is_set(at / size, at % size)))
                .collect(),
            [1, size, size],
        )
    }
}
