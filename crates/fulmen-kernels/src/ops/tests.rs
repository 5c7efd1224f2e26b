//! Every tuned kernel, on every instruction set that this CPU has, against its plain twin.

use std::fmt::Debug;

use burn::tensor::{Device, Tensor};
use fulmen_formats::{Encoding, Matrix, StoredTensor};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use crate::{Activation, DeltaInputs, Isa, LowRank, Ops, Rotation, TokenTree, to_vec};

fn random<const D: usize>(shape: [usize; D], seed: u64) -> Tensor<D> {
    let mut generator = Xoshiro256PlusPlus::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| generator.random_range(-1.0..1.0));
    Ops::plain(Device::flex()).tensor(values.collect(), shape)
}

#[track_caller]
fn assert_close(got: Tensor<2>, want: Tensor<2>, case: impl Debug) {
    assert_eq!(got.dims(), want.dims(), "{case:?}");
    let (got, want) = (to_vec(got), to_vec(want));
    let limit = 2e-5 * want.iter().fold(1f32, |largest, value| largest.max(value.abs()));
    let wrong =
        got.iter().zip(&want).find(|(got, want)| (*got - *want).is_nan() || (*got - *want).abs() > limit);
    assert_eq!(wrong, None, "{case:?}");
}

/// Compares the op's output, and the gradient of each input.
#[track_caller]
fn check<const N: usize>(
    case: impl Debug,
    inputs: [Tensor<2>; N],
    op: impl Fn(&Ops, [Tensor<2>; N]) -> Tensor<2>,
) {
    let results = |ops: Ops| {
        let leaves = inputs.clone().map(|input| input.autodiff().require_grad());
        let output = op(&ops, leaves.clone());
        let gradients = (output.clone() * random(output.dims(), 99)).sum().backward();
        let gradients = leaves.map(|leaf| leaf.grad(&gradients).expect("every input matters"));
        std::iter::once(op(&ops, inputs.clone())).chain(gradients).collect::<Vec<_>>()
    };
    let plain = results(Ops::plain(Device::flex()));
    for isa in Isa::supported() {
        for (index, (got, want)) in results(Ops::tuned(isa)).into_iter().zip(&plain).enumerate() {
            assert_close(got, want.clone(), (isa.name(), &case, "result", index));
        }
    }
}

/// Two roots, branches of one token, and one that crosses several blocks and chunks.
fn tree(carried: usize) -> TokenTree {
    let mut tree = TokenTree::new(carried);
    let trunk = tree.push(None, 33);
    let short = tree.push(Some(trunk), 1);
    tree.push(Some(short), 2);
    tree.push(None, 5);
    tree.push(Some(short), 64);
    tree.push(Some(trunk), 131);
    tree
}

#[test]
fn linear_at_the_edges_of_tiles_panels_and_slabs() {
    let sizes = [
        [1, 1, 1],
        [5, 7, 15],
        [6, 32, 16],
        [7, 33, 17],
        [2, 320, 96],
        [3, 321, 97],
        [52, 352, 12],
        [4, 96, 330],
        [3, 768, 100],
    ];
    for encoding in Encoding::ALL {
        for [tokens, inputs, outputs] in
            sizes.into_iter().filter(|size| size[1] % encoding.block_values() == 0)
        {
            let values = to_vec(random([outputs, inputs], 1));
            let matrix = Matrix::from(StoredTensor::encode(encoding, vec![outputs, inputs], &values));
            let (case, input) = ((encoding, tokens, inputs, outputs), random([tokens, inputs], 2));
            check(case, [input.clone()], |ops, [input]| ops.linear(input, &ops.weight(matrix.clone()), None));
            check(
                case,
                [input, random([3, inputs], 3), random([outputs, 3], 4)],
                |ops, [input, down, up]| {
                    ops.linear(input, &ops.weight(matrix.clone()), Some(LowRank { down, up, scale: 1.5 }))
                },
            );
        }
    }
}

#[test]
fn rounded_linear_is_close_for_every_block_format_and_the_same_in_any_company() {
    let plain = Ops::plain(Device::flex());
    for encoding in Encoding::ALL.into_iter().filter(|encoding| encoding.block_values() > 1) {
        let sizes = [[1, 32, 1], [7, 640, 17], [5, 672, 97], [53, 256, 12], [6, 768, 1600], [2, 1280, 96]];
        for [tokens, inputs, outputs] in
            sizes.into_iter().filter(|size| size[1] % encoding.block_values() == 0)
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
                        && got.iter().zip(&want).all(|(got, want)| (got - want).abs() < 2e-3 * typical),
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

#[test]
fn a_trained_weight_in_strips_of_each_width() {
    for [tokens, inputs, outputs] in [[1, 1, 1], [7, 330, 17], [330, 5, 800], [13, 9, 4000]] {
        check(
            outputs,
            [random([tokens, inputs], 1), random([outputs, inputs], 2)],
            |ops, [input, weight]| ops.trained_linear(input, weight),
        );
    }
}

#[test]
fn rms_norm_over_rows_and_heads() {
    for (run, runs) in [(2, 1), (15, 1), (16, 3), (17, 2), (300, 1)] {
        let gain = random([run], 1);
        check(run, [random([7, run * runs], 2)], |ops, [input]| ops.rms_norm(input, &gain, 1e-2));
        check((run, "trained"), [random([7, run * runs], 2), random([1, run], 1)], |ops, [input, gain]| {
            ops.rms_norm(input, &gain.reshape([run]), 1e-2)
        });
    }
}

#[test]
fn gates_from_shut_to_wide_open() {
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::Sigmoid] {
        for spread in [3.0, 200.0] {
            let inputs = [random([5, 37], 1) * spread, random([5, 37], 2)];
            check((activation, "alone"), [inputs[0].clone()], |ops, [gate]| ops.activate(activation, gate));
            check((activation, spread), inputs, |ops, [gate, value]| ops.gated(activation, gate, value));
        }
    }
}

#[test]
fn rotary_whole_partial_and_proportional() {
    for (pairs, partner_offset) in [(18, 18), (5, 5), (5, 18)] {
        let angles = random([7, pairs], 1) * 3.0;
        let rotation = Rotation { cos: angles.clone().cos(), sin: angles.sin(), partner_offset };
        check((pairs, partner_offset), [random([7, 72], 2)], |ops, [input]| ops.rotary(input, 36, &rotation));
    }
}

#[test]
fn attention_over_a_tree_with_groups_windows_and_chosen_queries() {
    for (carried, window, head_dim, step) in [
        (0, None, 16, 1),
        (9, Some(1), 7, 1),
        (40, Some(24), 17, 1),
        (300, None, 104, 13),
        (900, Some(400), 8, 5),
        (800, None, 8, 3),
    ] {
        let tree = tree(carried);
        let rows: Vec<usize> = (0..tree.rows()).step_by(step).collect();
        let keys = [carried.min(window.unwrap_or(carried)) + tree.rows(), 2 * head_dim];
        let inputs = [random([rows.len(), 6 * head_dim], 1), random(keys, 2), random(keys, 3)];
        check((carried, window), inputs, |ops, inputs| {
            ops.attention(inputs, head_dim, 0.7, &ops.causal_mask(&tree, &rows, window, &[]))
        });
    }
}

#[test]
fn attention_with_open_runs_and_two_way() {
    let (mut tree, rows) = (TokenTree::new(0), Vec::from_iter(0..450));
    tree.push(None, rows.len());
    let inputs = || [1, 2, 3].map(|seed| random([rows.len(), 18], seed));
    check("open", inputs(), |ops, inputs| {
        ops.attention(inputs, 9, 0.7, &ops.causal_mask(&tree, &rows, Some(24), &[3..70, 72..400]))
    });
    check("two-way", inputs(), |ops, inputs| ops.attention(inputs, 9, 0.7, &ops.two_way_mask(&tree, &rows)));
}

#[test]
fn convolution_over_a_tree_with_and_without_history() {
    let tree = tree(0);
    for history in [None, Some(random([3, 21], 2))] {
        check(history.is_some(), [random([tree.rows(), 21], 3), random([4, 21], 1)], |ops, [input, taps]| {
            let (output, history) = ops.causal_conv_silu(input, &taps, history.clone(), &tree);
            Tensor::cat(vec![output, history], 0)
        });
    }
}

#[test]
fn the_delta_rule_equals_the_plain_one_even_when_keys_repeat() {
    let (tree, key_dim) = (tree(0), 9);
    let tokens = tree.rows();
    for (value_dim, repeated, decay) in
        [(5, false, -0.05), (32, false, -0.05), (33, true, -0.05), (7, false, -8.0)]
    {
        let key = if repeated { random([1, 18], 2).repeat_dim(0, tokens) } else { random([tokens, 18], 2) };
        let inputs = [
            random([tokens, 18], 1),
            key / 3.0,
            random([tokens, 6 * value_dim], 3),
            random([tokens, 6], 4).abs() * decay,
            random([tokens, 6], 5).abs(),
        ];
        check(value_dim, inputs, |ops, [query, key, value, log_decay, beta]| {
            let (inputs, state) =
                (DeltaInputs { query, key, value, log_decay, beta }, random([6, key_dim, value_dim], 6));
            let (output, state) = ops.delta_rule(inputs, key_dim, Some(state), &tree);
            Tensor::cat(vec![output, state.swap_dims(0, 1).reshape([key_dim, 6 * value_dim])], 0)
        });
    }
}
