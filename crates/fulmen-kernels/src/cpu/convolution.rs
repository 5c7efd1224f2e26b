//! The CPU kernel for the depthwise causal convolution, fused with SiLU.

use fulmen_simd::Isa;
use ndarray::{Array2, ArrayView2};

use super::bridge::{CpuKernel, HostTensor};
use super::math::{FastMath, row};
use super::output::build_by_rows;

/// Takes `[input, weight]`, of shapes `[tokens, channels]` and `[kernel_size, channels]`. Each row
/// of the weight is one tap of the filter.
#[derive(Debug)]
pub struct ConvSiluKernel {
    pub isa: Isa,
    /// The inputs of the tokens before this pass: `[kernel_size - 1, channels]`
    pub history: HostTensor,
    /// A flat `[tokens, kernel_size]` table of the row that each tap multiplies. The indices are
    /// into the padded input, which is the history followed by the input. One token's rows are its
    /// *window*.
    pub windows: Vec<usize>,
}

/// `sums += left · right`, element by element.
#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum += left * right;
    }
}

impl ConvSiluKernel {
    /// One row of the padded input.
    #[inline(always)]
    fn padded_row<'a>(&'a self, input: &'a ArrayView2<f32>, index: usize) -> &'a [f32] {
        let history = self.history.values();
        let channels = input.ncols();
        match index.checked_sub(history.len() / channels) {
            Some(token) => row(input, token),
            None => &history[index * channels..][..channels],
        }
    }

    /// Computes the convolution. `epilogue` then changes each token's row in place, while the row
    /// is still in cache.
    #[inline(always)]
    fn convolve(
        &self,
        [input, weight]: [ArrayView2<f32>; 2],
        epilogue: impl Fn(FastMath, usize, &mut [f32]) + Sync,
    ) -> Array2<f32> {
        let kernel_size = weight.nrows();
        build_by_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, sums| {
                let window = &self.windows[token * kernel_size..][..kernel_size];
                for (tap, &index) in window.iter().enumerate() {
                    add_products(sums, row(&weight, tap), self.padded_row(&input, index));
                }
                FastMath::dispatch(
                    self.isa,
                    #[inline(always)]
                    |math| epilogue(math, token, sums),
                );
            },
        )
    }
}

impl CpuKernel<2> for ConvSiluKernel {
    fn forward(&self, inputs: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.convolve(
            inputs,
            #[inline(always)]
            |math, _token, sums| {
                for sum in sums {
                    *sum *= math.sigmoid(*sum);
                }
            },
        )
    }

    fn backward(
        &self,
        [input, weight]: [ArrayView2<f32>; 2],
        grad_output: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let kernel_size = weight.nrows();
        let history_len = kernel_size - 1;

        // The gradient of the convolution's result, before SiLU. That result is computed again,
        // and `silu'(x) = sigmoid(x) · (1 + x · (1 - sigmoid(x)))`.
        let grad_conv = self.convolve(
            [input, weight],
            #[inline(always)]
            |math, token, sums| {
                for (sum, grad) in sums.iter_mut().zip(row(&grad_output, token)) {
                    let sigmoid = math.sigmoid(*sum);
                    *sum = grad * sigmoid * (1.0 + *sum * (1.0 - sigmoid));
                }
            },
        );
        let grad_conv = grad_conv.view();

        // For each row of the padded input, the positions in `windows` that read the row.
        let mut readers: Vec<Vec<usize>> = vec![Vec::new(); history_len + input.nrows()];
        for (position, &index) in self.windows.iter().enumerate() {
            readers[index].push(position);
        }
        let grad_input = build_by_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, grad| {
                for position in &readers[history_len + token] {
                    let output_token = position / kernel_size;
                    let tap = position % kernel_size;
                    add_products(grad, row(&weight, tap), row(&grad_conv, output_token));
                }
            },
        );
        let grad_weight = build_by_rows(
            self.isa,
            weight.dim(),
            #[inline(always)]
            |tap, grad| {
                for (token, window) in self.windows.chunks(kernel_size).enumerate() {
                    let input_row = self.padded_row(&input, window[tap]);
                    add_products(grad, input_row, row(&grad_conv, token));
                }
            },
        );
        [grad_input, grad_weight]
    }
}
