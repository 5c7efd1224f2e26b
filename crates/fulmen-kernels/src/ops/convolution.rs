use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use crate::{Ops, TokenTree, cpu};

impl Ops {
    /// A depthwise convolution over each token and those before it in its sequence, then SiLU. The taps
    /// are frozen. Also returns the inputs that a pass continuing the last branch needs as `history`.
    ///
    /// # Shapes
    /// - `input`: `[tokens, channels]`; the first result has the same
    /// - `taps`: `[kernel, channels]`, the oldest token's first
    /// - `history`: `[kernel - 1, channels]`, or `None` for zeros; the second result has the same
    pub fn causal_conv_silu(
        &self,
        input: Tensor<2>,
        taps: &Tensor<2>,
        history: Option<Tensor<2>>,
        tree: &TokenTree,
    ) -> (Tensor<2>, Tensor<2>) {
        let [kernel, channels] = taps.dims();
        let lags = kernel - 1;
        let history = history.unwrap_or_else(|| self.tensor(vec![0.0; lags * channels], [lags, channels]));
        let tuned = self.tuned_without_gradient(&[&input]);
        let inputs = Tensor::cat(vec![history, input], 0);

        // For each token, the `kernel` rows of `inputs` under its taps.
        let mut windows = Vec::with_capacity(tree.rows() * kernel);
        for branch in tree.branches() {
            let mut rows: Vec<usize> = tree.backwards(branch, lags).take(branch.rows.len() + lags).collect();
            rows.reverse();
            windows.extend(rows.windows(kernel).flatten());
        }
        let output = match tuned {
            Some(isa) => cpu::causal_conv_silu(isa, inputs.clone(), taps.clone(), &windows),
            None => {
                let under_taps =
                    self.select(inputs.clone(), &windows).reshape([tree.rows(), kernel, channels]);
                silu((under_taps * taps.clone().unsqueeze()).sum_dim(1).reshape([tree.rows(), channels]))
            }
        };
        (output, self.select(inputs, &windows[windows.len() - lags..]))
    }
}
