//! The short causal convolution that precedes the gated delta rule.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. Its
//! *trunk* is its first branch, from whose end a later pass can continue.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::Ops;
use crate::backend::Backend;
use crate::cpu;
use crate::timings::TimedOp;
use crate::tree::TokenTree;

impl Ops {
    /// A depthwise 1-D convolution over each token and the tokens before it in its sequence,
    /// followed by SiLU.
    ///
    /// `history` holds the inputs of the last tokens of an earlier pass. The second result is the
    /// `history` for a later pass that continues the tree's trunk. No gradient flows through
    /// either history.
    ///
    /// # Shapes
    /// - `input`: `[tokens, channels]`; the first result has the same shape
    /// - `weight`: `[kernel_size, channels]`, with the oldest token's row first
    /// - `history`: `[kernel_size - 1, channels]`, or `None` for zeros; the second result has the
    ///   same shape
    pub fn causal_conv_silu(
        &self,
        input: Tensor<2>,
        weight: &Tensor<2>,
        history: Option<Tensor<2>>,
        tree: &TokenTree,
    ) -> (Tensor<2>, Tensor<2>) {
        let _timer = self.start_timer(TimedOp::Convolution);
        let [kernel_size, channels] = weight.dims();
        let history_len = kernel_size - 1;
        let history = history.unwrap_or_else(|| {
            self.tensor(vec![0.0; history_len * channels], [history_len, channels])
        });
        let windows = convolution_windows(tree, kernel_size);

        // The next history is the window of the trunk's last token, without its oldest row.
        let window_end = tree.trunk().rows.end * kernel_size;
        let kept_rows = &windows[window_end - history_len..window_end];
        let next_history = self.next_conv_history(&input, &history, kept_rows);

        let output = match self.backend {
            Backend::Cpu(settings) => {
                let kernel = cpu::ConvSiluKernel {
                    isa: settings.isa,
                    history: cpu::HostTensor::new(history),
                    windows,
                };
                cpu::run_kernel(kernel, [input, weight.clone()])
            }
            #[cfg(feature = "gpu")]
            Backend::Gpu(_) => crate::gpu::conv_silu(input, weight, history, &windows),
            Backend::Reference => self.reference_conv_silu(input, weight, history, &windows),
        };
        (output, next_history)
    }

    /// Copies `rows`, which are numbered through `history` and then through `input`.
    fn next_conv_history(
        &self,
        input: &Tensor<2>,
        history: &Tensor<2>,
        rows: &[usize],
    ) -> Tensor<2> {
        #[cfg(feature = "gpu")]
        if let Backend::Gpu(_) = self.backend {
            return crate::gpu::next_conv_history(input, history, rows);
        }
        let [history_len, _] = history.dims();
        let mut parts = Vec::with_capacity(rows.len());
        for &row in rows {
            parts.push(match row.checked_sub(history_len) {
                Some(token) => input.clone().without_autodiff().narrow(0, token, 1),
                None => history.clone().narrow(0, row, 1),
            });
        }
        self.cat(parts, 0)
    }

    fn reference_conv_silu(
        &self,
        input: Tensor<2>,
        weight: &Tensor<2>,
        history: Tensor<2>,
        windows: &[usize],
    ) -> Tensor<2> {
        let [kernel_size, channels] = weight.dims();
        let tokens = windows.len() / kernel_size;
        let padded_input = self.cat(vec![history, input], 0);
        let unfolded = self
            .select(padded_input, windows)
            .reshape([tokens, kernel_size, channels]);
        let products = unfolded * weight.clone().unsqueeze();
        silu(products.sum_dim(1).reshape([tokens, channels]))
    }
}

/// For each token of the tree, the `kernel_size` rows that its output depends on, oldest first.
///
/// The result is a flat `[tokens, kernel_size]` table of row indices into the concatenation of the
/// history and the input.
pub(super) fn convolution_windows(tree: &TokenTree, kernel_size: usize) -> Vec<usize> {
    let history_len = kernel_size - 1;
    let mut windows: Vec<usize> = Vec::with_capacity(tree.rows() * kernel_size);
    for branch in tree.branches() {
        let mut rows: Vec<usize> = tree
            .sequence_rows_reversed(branch, history_len)
            .take(branch.rows.len() + history_len)
            .collect();
        rows.reverse();
        windows.extend(rows.windows(kernel_size).flatten());
    }
    windows
}
