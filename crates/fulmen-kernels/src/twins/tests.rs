use burn::tensor::{Device, Tensor};
use fulmen_formats::{Encoding, Matrix, StoredTensor};

use super::{Agreement, compare_kernels, random};
use crate::{Isa, Ops, to_vec};

#[track_caller]
fn check(ops: &Ops, count: usize) -> Vec<Agreement> {
    let all = Vec::from_iter(compare_kernels(ops).take(count).map(Result::unwrap));
    assert!(
        all.iter().all(|op| op.difference <= op.limit),
        "{}: {all:#?}",
        ops.kernels()
    );
    all
}

#[test]
fn every_op_equals_its_twin_on_each_instruction_set() {
    for isa in Isa::supported() {
        check(&Ops::tuned(isa), usize::MAX);
    }
}

/// It fails without a WebGPU adapter. Mesa's software Vulkan will do.
#[cfg(feature = "wgpu")]
#[test]
fn every_op_equals_its_twin_on_a_gpu() {
    check(&crate::DeviceName::Wgpu.open().unwrap(), usize::MAX);
}

#[test]
fn rounded_linear_is_close_for_every_block_format_and_the_same_in_any_company() {
    let plain = Ops::plain(Device::flex());
    for encoding in Encoding::ALL
        .into_iter()
        .filter(|encoding| encoding.block_values() > 1)
    {
        let sizes = [
            [1, 32, 1],
            [7, 640, 17],
            [5, 672, 97],
            [53, 256, 12],
            [6, 768, 1600],
            [2, 1280, 96],
        ];
        for [tokens, inputs, outputs] in sizes
            .into_iter()
            .filter(|size| size[1] % encoding.block_values() == 0)
        {
            let matrix = Matrix::from(StoredTensor::encode(
                encoding,
                vec![outputs, inputs],
                &to_vec(random([outputs, inputs], 1)),
            ));
            // Real activations have a few huge values.
            let input = random([tokens, inputs], 2).powi_scalar(9) * 1e4;
            let product = |ops: &Ops, input: &Tensor<2>| {
                to_vec(ops.linear(input.clone(), &ops.weight(matrix.clone()), None))
            };
            let want = product(&plain, &input);
            for ops in Isa::supported().into_iter().map(Ops::rounding) {
                let got = product(&ops, &input);
                let typical = 1e4 * (inputs as f32 / 19.0 / 3.0).sqrt();
                assert!(
                    got != want
                        && got
                            .iter()
                            .zip(&want)
                            .all(|(got, want)| (got - want).abs() < 2e-3 * typical),
                    "{encoding} {inputs} {}",
                    ops.kernels()
                );
                assert_eq!(
                    product(&ops, &input.clone().narrow(0, tokens - 1, 1)),
                    got[(tokens - 1) * outputs..]
                );
            }
        }
    }
}
