use burn::tensor::Tensor;

use super::bridge::into_tensor;
use super::math::{row, sigmoid};
use super::{HostTensor, Isa};

/// `windows` lists, for each token, the row of `inputs` under each tap.
pub fn causal_conv_silu(isa: Isa, inputs: Tensor<2>, taps: Tensor<2>, windows: &[usize]) -> Tensor<2> {
    let (inputs, taps) = (HostTensor::new(inputs), HostTensor::new(taps));
    let (inputs, taps) = (inputs.matrix(), taps.matrix());
    let (kernel, channels) = taps.dim();
    into_tensor(isa.map_rows(
        (windows.len() / kernel, channels),
        #[inline(always)]
        |token, output| {
            for (tap, &source) in windows[token * kernel..][..kernel].iter().enumerate() {
                for ((sum, weight), value) in output.iter_mut().zip(row(&taps, tap)).zip(row(&inputs, source))
                {
                    *sum += weight * value;
                }
            }
            for sum in output {
                *sum *= sigmoid(*sum);
            }
        },
    ))
}
