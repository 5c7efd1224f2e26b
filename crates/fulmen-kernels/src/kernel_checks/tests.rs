//! Runs the kernel checks on every backend that this machine has, and tests the int16 GEMM.

use burn::tensor::{Device, Tensor};
use fulmen_formats::{Encoding, Matrix};
use fulmen_simd::Isa;

use super::cases::random_weight;
use super::compare_kernels;
use super::comparison::random;
use crate::ops::{Ops, to_vec};

/// The largest magnitude of an input to the int16 GEMM.
const INPUT_MAGNITUDE: f32 = 1e4;

#[track_caller]
fn assert_kernels_match_the_reference(ops: &Ops) {
    for agreement in compare_kernels(ops) {
        let agreement = agreement.unwrap();
        assert!(
            agreement.difference <= agreement.limit,
            "{}: {agreement:#?}",
            ops.backend_name()
        );
    }
}

#[test]
fn cpu_kernels_match_the_reference_on_each_instruction_set() {
    for isa in Isa::supported() {
        assert_kernels_match_the_reference(&Ops::cpu(isa));
    }
}

/// This test fails without a WebGPU adapter. Mesa's software Vulkan will do.
#[cfg(feature = "wgpu")]
#[test]
fn gpu_kernels_match_the_reference() {
    assert_kernels_match_the_reference(&crate::DeviceName::Wgpu.open().unwrap());
}

/// A linear layer with a block-quantized weight, and an input for it.
struct QuantizedLayer {
    weight: Matrix,
    input: Tensor<2>,
}

impl QuantizedLayer {
    /// Layers in every block format, in sizes on either side of the int16 GEMM's limits: it decodes
    /// up to 640 input features at once, and a thread takes up to 96 output features at a time.
    fn all() -> Vec<Self> {
        // Each is [tokens, in_features, out_features].
        const SIZES: [[usize; 3]; 6] = [
            [1, 32, 1],
            [7, 640, 17],
            [5, 672, 97],
            [53, 256, 12],
            [6, 768, 1600],
            [2, 1280, 96],
        ];

        let mut layers = Vec::new();
        for encoding in Encoding::ALL {
            let block_values = encoding.block_values();
            for [tokens, in_features, out_features] in SIZES {
                if block_values == 1 || !in_features.is_multiple_of(block_values) {
                    continue;
                }
                layers.push(Self {
                    weight: Matrix::from(random_weight(encoding, [out_features, in_features])),
                    // Real activations have a few huge outliers. The ninth power imitates that, as
                    // it brings most values close to zero.
                    input: random([tokens, in_features], 2).powi_scalar(9) * INPUT_MAGNITUDE,
                });
            }
        }
        layers
    }

    fn forward(&self, ops: &Ops, input: Tensor<2>) -> Vec<f32> {
        to_vec(ops.linear(input, &ops.load_weight(self.weight.clone()), None))
    }

    fn describe(&self, ops: &Ops) -> String {
        let encoding = self.weight.stored().encoding();
        format!("{encoding} {:?} {}", self.weight.dims(), ops.backend_name())
    }
}

#[test]
fn the_int16_gemm_is_close_to_the_reference_for_every_block_format() {
    let reference = Ops::reference(Device::flex());
    for layer in QuantizedLayer::all() {
        let expected = layer.forward(&reference, layer.input.clone());
        // An output's standard deviation. For `x` uniform in ±1, the mean square of `x⁹` is 1/19,
        // and that of a weight is 1/3.
        let [_, in_features] = layer.input.dims();
        let typical_output = INPUT_MAGNITUDE * (in_features as f32 / 19.0 / 3.0).sqrt();
        for isa in Isa::supported() {
            let ops = Ops::cpu_int16(isa);
            let case = layer.describe(&ops);
            let actual = layer.forward(&ops, layer.input.clone());
            let in_f32 = layer.forward(&Ops::cpu(isa), layer.input.clone());
            assert!(actual != in_f32, "{case}: the int16 GEMM did not run");
            for (actual, expected) in actual.iter().zip(&expected) {
                assert!((actual - expected).abs() < 2e-3 * typical_output, "{case}");
            }
        }
    }
}

#[test]
fn the_int16_gemm_gives_a_token_the_same_result_alone_as_in_a_batch() {
    for layer in QuantizedLayer::all() {
        let [tokens, _] = layer.input.dims();
        let [out_features, _] = layer.weight.dims();
        let last_token = tokens - 1;
        for isa in Isa::supported() {
            let ops = Ops::cpu_int16(isa);
            let batch = layer.forward(&ops, layer.input.clone());
            let alone = layer.forward(&ops, layer.input.clone().narrow(0, last_token, 1));
            let in_batch = &batch[last_token * out_features..];
            assert_eq!(alone, in_batch, "{}", layer.describe(&ops));
        }
    }
}
