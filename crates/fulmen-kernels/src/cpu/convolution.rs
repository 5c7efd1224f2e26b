use ndarray::{Array2, ArrayView2};

use super::bridge::Kernel;
use super::math::{Math, row};
use super::output::map_rows;
use super::{HostTensor, Isa};

/// Its inputs are the tokens and the taps.
#[derive(Debug)]
pub struct ConvSilu {
    pub isa: Isa,
    pub history: HostTensor,
    /// For each token, the row under each tap, counting the history's rows first.
    pub windows: Vec<usize>,
}

#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum += left * right;
    }
}

impl ConvSilu {
    #[inline(always)]
    fn source<'a>(&'a self, input: &'a ArrayView2<f32>, index: usize) -> &'a [f32] {
        let (history, channels) = (self.history.values(), input.ncols());
        match index.checked_sub(history.len() / channels) {
            Some(token) => row(input, token),
            None => &history[index * channels..][..channels],
        }
    }

    /// Each token's sums over its window, after `finish` has changed them.
    #[inline(always)]
    fn map_sums(
        &self,
        [input, taps]: [ArrayView2<f32>; 2],
        finish: impl Fn(Math, usize, &mut [f32]) + Sync,
    ) -> Array2<f32> {
        map_rows(
            self.isa,
            input.dim(),
            #[inline(always)]
            |token, sums| {
                for (tap, &index) in self.windows[token * taps.nrows()..][..taps.nrows()]
                    .iter()
                    .enumerate()
                {
                    add_products(sums, row(&taps, tap), self.source(&input, index));
                }
                Math::of(
                    self.isa,
                    #[inline(always)]
                    |math| finish(math, token, sums),
                );
            },
        )
    }
}

impl Kernel<2> for ConvSilu {
    fn forward(&self, inputs: [ArrayView2<f32>; 2]) -> Array2<f32> {
        self.map_sums(
            inputs,
            #[inline(always)]
            |math, _, sums| {
                for sum in sums {
                    *sum *= math.sigmoid(*sum);
                }
            },
        )
    }

    fn backward(
        &self,
        [input, taps]: [ArrayView2<f32>; 2],
        upstream: ArrayView2<f32>,
    ) -> [Array2<f32>; 2] {
        let to_sums = self.map_sums(
            [input, taps],
            #[inline(always)]
            |math, token, sums| {
                for (sum, upstream) in sums.iter_mut().zip(row(&upstream, token)) {
                    let open = math.sigmoid(*sum);
                    *sum = upstream * open * (1.0 + *sum * (1.0 - open));
                }
            },
        );
        let (to_sums, kernel) = (to_sums.view(), taps.nrows());
        let mut uses = vec![Vec::new(); kernel - 1 + input.nrows()];
        self.windows
            .iter()
            .enumerate()
            .for_each(|(at, &index)| uses[index].push(at));
        [
            map_rows(
                self.isa,
                input.dim(),
                #[inline(always)]
                |token, gradient| {
                    for at in &uses[kernel - 1 + token] {
                        add_products(
                            gradient,
                            row(&taps, at % kernel),
                            row(&to_sums, at / kernel),
                        );
                    }
                },
            ),
            map_rows(
                self.isa,
                taps.dim(),
                #[inline(always)]
                |tap, gradient| {
                    for (token, window) in self.windows.chunks(kernel).enumerate() {
                        add_products(
                            gradient,
                            self.source(&input, window[tap]),
                            row(&to_sums, token),
                        );
                    }
                },
            ),
        ]
    }
}
