use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use crate::timings::Op;
use crate::{Ops, TokenTree, cpu};

impl Ops {
    /// A depthwise convolution over each token and those before it in its sequence, then SiLU. Also
    /// returns the inputs that a pass continuing the trunk needs as `history`. No gradient flows through a history.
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
        let _timer = self.time(Op::Convolution);
        let [kernel, channels] = taps.dims();
        let lags = kernel - 1;
        let history =
            history.unwrap_or_else(|| self.tensor(vec![0.0; lags * channels], [lags, channels]));

        // For each token, the `kernel` rows under its taps, counting the history first.
        let mut windows: Vec<usize> = Vec::with_capacity(tree.rows() * kernel);
        for branch in tree.branches() {
            let mut rows: Vec<usize> = tree
                .backwards(branch, lags)
                .take(branch.rows.len() + lags)
                .collect();
            rows.reverse();
            windows.extend(rows.windows(kernel).flatten());
        }
        let last_rows = Vec::from_iter(
            windows[tree.trunk().rows.end * kernel - lags..][..lags]
                .iter()
                .map(|&index| match index.checked_sub(lags) {
                    Some(token) => input.clone().without_autodiff().narrow(0, token, 1),
                    None => history.clone().narrow(0, index, 1),
                }),
        );
        let output = match self.tuned {
            Some(isa) => cpu::apply(
                cpu::ConvSilu {
                    isa,
                    history: cpu::HostTensor::new(history),
                    windows,
                },
                [input, taps.clone()],
            ),
            #[cfg(feature = "gpu")]
            None if self.infers_on_gpu([&input, taps]) => {
                crate::gpu::conv_silu(input, taps, history, &windows)
            }
            None => {
                let under_taps = self
                    .select(self.join(vec![history, input], 0), &windows)
                    .reshape([tree.rows(), kernel, channels]);
                silu(
                    (under_taps * taps.clone().unsqueeze())
                        .sum_dim(1)
                        .reshape([tree.rows(), channels]),
                )
            }
        };
        (output, self.join(last_rows, 0))
    }
}
