//! The inputs on which each op is compared: either side of every tile's edge, on any device.

use burn::tensor::Tensor;
use fulmen_formats::{Encoding, Matrix, Reorder, Scales, StoredTensor};

use super::{Twins, placed, random};
use crate::{Activation, DeltaInputs, LowRank, Rotation, TokenTree, to_vec};

type Cases = fn(&mut Twins);

pub const ALL: [(&str, Cases); 11] = [
    ("linear", linear_at_the_edges_of_tiles_panels_and_slabs),
    (
        "linear, scaled or reordered",
        linear_through_a_view_with_scales_or_another_order,
    ),
    ("linear, trained", a_trained_weight_in_strips_of_each_width),
    ("norm", rms_norm_over_rows_and_heads),
    ("gated activation", gates_from_shut_to_wide_open),
    ("rotary", rotary_whole_partial_and_proportional),
    (
        "attention",
        attention_over_a_tree_with_groups_windows_and_chosen_queries,
    ),
    ("attention, both ways", attention_with_open_runs_and_two_way),
    (
        "convolution",
        convolution_over_a_tree_with_and_without_history,
    ),
    (
        "delta rule",
        the_delta_rule_equals_the_plain_one_even_when_keys_repeat,
    ),
    (
        "sums, gates and joins",
        the_small_steps_on_slices_and_extreme_values,
    ),
];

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

fn linear_at_the_edges_of_tiles_panels_and_slabs(twins: &mut Twins) {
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
        [33, 256, 80],
    ];
    for encoding in Encoding::ALL {
        for [tokens, inputs, outputs] in sizes
            .into_iter()
            .filter(|size| size[1] % encoding.block_values() == 0)
        {
            let values = to_vec(random([outputs, inputs], 1));
            let matrix = Matrix::from(StoredTensor::encode(
                encoding,
                vec![outputs, inputs],
                &values,
            ));
            let (case, input) = (
                (encoding, tokens, inputs, outputs),
                random([tokens, inputs], 2),
            );
            twins.compare(case, [input.clone()], |ops, [input]| {
                ops.linear(input, &ops.weight(matrix.clone()), None)
            });
            twins.compare(
                case,
                [input, random([3, inputs], 3), random([outputs, 3], 4)],
                |ops, [input, down, up]| {
                    ops.linear(
                        input,
                        &ops.weight(matrix.clone()),
                        Some(LowRank {
                            down,
                            up,
                            scale: 1.5,
                        }),
                    )
                },
            );
        }
    }
}

fn linear_through_a_view_with_scales_or_another_order(twins: &mut Twins) {
    let stored =
        |encoding| StoredTensor::encode(encoding, vec![48, 96], &to_vec(random([48, 96], 1)));
    let scales = Scales::new(to_vec(random([2, 3], 2)), [32, 40], [48, 96]).unwrap();
    let [rows, columns] = [16, 32].map(|run| Some(Reorder::new(run, [2, 0, 1])));
    for matrix in [
        Matrix::scaled(stored(Encoding::F8_E4M3), scales),
        Matrix::reordered(stored(Encoding::Q8_0), rows, columns),
    ] {
        twins.compare(
            matrix.stored().encoding(),
            [random([5, 96], 3)],
            |ops, [input]| ops.linear(input, &ops.weight(matrix.clone()), None),
        );
    }
}

fn a_trained_weight_in_strips_of_each_width(twins: &mut Twins) {
    for [tokens, inputs, outputs] in [
        [1, 1, 1],
        [7, 330, 17],
        [330, 5, 800],
        [13, 9, 4000],
        [65, 48, 16],
        [1, 8, 24],
    ] {
        twins.compare(
            outputs,
            [random([tokens, inputs], 1), random([outputs, inputs], 2)],
            |ops, [input, weight]| ops.trained_linear(input, weight),
        );
    }
}

fn rms_norm_over_rows_and_heads(twins: &mut Twins) {
    for (run, runs) in [
        (2, 1),
        (15, 1),
        (16, 3),
        (17, 2),
        (72, 3),
        (300, 1),
        (576, 1),
    ] {
        let gain = random([run], 1);
        twins.compare(run, [random([7, run * runs], 2)], |ops, [input]| {
            ops.rms_norm(input, &placed(ops, &gain), 1e-2)
        });
        twins.compare(
            (run, "trained"),
            [random([7, run * runs], 2), random([1, run], 1)],
            |ops, [input, gain]| ops.rms_norm(input, &gain.reshape([run]), 1e-2),
        );
    }
}

fn gates_from_shut_to_wide_open(twins: &mut Twins) {
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::Sigmoid] {
        for spread in [3.0, 200.0] {
            let inputs = [random([5, 37], 1) * spread, random([5, 37], 2)];
            twins.compare((activation, "alone"), [inputs[0].clone()], |ops, [gate]| {
                ops.activate(activation, gate)
            });
            twins.compare((activation, spread), inputs, |ops, [gate, value]| {
                ops.gated(activation, gate, value)
            });
        }
    }
}

fn rotary_whole_partial_and_proportional(twins: &mut Twins) {
    for (pairs, partner_offset) in [(18, 18), (5, 5), (5, 18)] {
        let angles = random([7, pairs], 1) * 3.0;
        let rotation = |angles: Tensor<2>| Rotation {
            cos: angles.clone().cos(),
            sin: angles.sin(),
            partner_offset,
        };
        twins.compare(
            (pairs, partner_offset),
            [random([7, 72], 2)],
            |ops, [input]| ops.rotary(input, 36, &rotation(placed(ops, &angles))),
        );
    }
}

fn attention_over_a_tree_with_groups_windows_and_chosen_queries(twins: &mut Twins) {
    for (carried, window, head_dim, step) in [
        (0, None, 16, 1),
        (9, Some(1), 7, 1),
        (40, Some(24), 17, 1),
        (300, None, 104, 13),
        (900, Some(400), 8, 5),
        (800, None, 8, 3),
        (120, None, 512, 29),
    ] {
        let tree = tree(carried);
        let rows: Vec<usize> = (0..tree.rows()).step_by(step).collect();
        let keys = [
            carried.min(window.unwrap_or(carried)) + tree.rows(),
            2 * head_dim,
        ];
        let inputs = [
            random([rows.len(), 6 * head_dim], 1),
            random(keys, 2),
            random(keys, 3),
        ];
        twins.compare((carried, window), inputs, |ops, inputs| {
            ops.attention(
                inputs,
                head_dim,
                0.7,
                &ops.causal_mask(&tree, &rows, window, &[]),
            )
        });
    }
}

fn attention_with_open_runs_and_two_way(twins: &mut Twins) {
    let (mut tree, rows) = (TokenTree::new(0), Vec::from_iter(0..450));
    tree.push(None, rows.len());
    let inputs = || [1, 2, 3].map(|seed| random([rows.len(), 18], seed));
    twins.compare("open", inputs(), |ops, inputs| {
        ops.attention(
            inputs,
            9,
            0.7,
            &ops.causal_mask(&tree, &rows, Some(24), &[3..70, 72..400]),
        )
    });
    twins.compare("two-way", inputs(), |ops, inputs| {
        ops.attention(inputs, 9, 0.7, &ops.two_way_mask(&tree, &rows))
    });
}

fn convolution_over_a_tree_with_and_without_history(twins: &mut Twins) {
    let tree = tree(0);
    for history in [None, Some(random([3, 21], 2))] {
        twins.compare(
            history.is_some(),
            [random([tree.rows(), 21], 3), random([4, 21], 1)],
            |ops, [input, taps]| {
                let (output, history) = ops.causal_conv_silu(
                    input,
                    &taps,
                    history.as_ref().map(|history| placed(ops, history)),
                    &tree,
                );
                ops.join(vec![output, history], 0)
            },
        );
    }
}

fn the_delta_rule_equals_the_plain_one_even_when_keys_repeat(twins: &mut Twins) {
    let (tree, key_dim) = (tree(0), 9);
    let tokens = tree.rows();
    for (value_dim, repeated, decay) in [
        (5, false, -0.05),
        (32, false, -0.05),
        (33, true, -0.05),
        (7, false, -8.0),
    ] {
        let key = if repeated {
            random([1, 18], 2).repeat_dim(0, tokens)
        } else {
            random([tokens, 18], 2)
        };
        let inputs = [
            random([tokens, 18], 1),
            key / 3.0,
            random([tokens, 6 * value_dim], 3),
            random([tokens, 6], 4).abs() * decay,
            random([tokens, 6], 5).abs(),
        ];
        twins.compare(
            value_dim,
            inputs,
            |ops, [query, key, value, log_decay, beta]| {
                let (inputs, state) = (
                    DeltaInputs {
                        query,
                        key,
                        value,
                        log_decay,
                        beta,
                    },
                    placed(ops, &random([6, key_dim, value_dim], 6)),
                );
                let (output, state) = ops.delta_rule(inputs, key_dim, Some(state), &tree);
                ops.join(
                    vec![
                        output,
                        state.swap_dims(0, 1).reshape([key_dim, 6 * value_dim]),
                    ],
                    0,
                )
            },
        );
    }
}

fn the_small_steps_on_slices_and_extreme_values(twins: &mut Twins) {
    for shape in [[1, 1], [64, 64], [17, 241], [3, 9000]] {
        twins.compare(("sum", shape), [random(shape, 1).abs()], |ops, [input]| {
            ops.sum(input).reshape([1, 1])
        });
    }
    for ([rows, width], spread) in [([1, 1], 1.0), ([5, 37], 3.0), ([9, 64], 200.0)] {
        let [first, second] = [1, 2].map(|seed| random([rows, width], seed) * spread);
        let both = || [first.clone(), second.clone()];
        twins.compare(("add", width), both(), |ops, [left, right]| {
            ops.add(left, right)
        });
        twins.compare(("scale", width), [first.clone()], |ops, [input]| {
            ops.scale(input, -1.5)
        });
        twins.compare(("cap", width), [first.clone()], |ops, [input]| {
            ops.soft_cap(input, 30.0)
        });
        twins.compare(("append", width), both(), |ops, [earlier, later]| {
            let earlier = earlier.narrow(0, rows / 2, rows - rows / 2);
            ops.append(Some(earlier.into()), later, 0).tensor()
        });
        twins.compare(
            ("append twice to the same rows", width),
            both(),
            |ops, [first, second]| {
                let trunk = ops.append(None, first.clone(), 4 * rows);
                let in_place = ops.append(Some(trunk.clone()), second, 0);
                let copied = ops.append(Some(trunk.clone()), first, 0);
                ops.join(vec![trunk.tensor(), in_place.tensor(), copied.tensor()], 0)
            },
        );
        for axis in 0..2 {
            twins.compare(("join", axis, width), both(), |ops, [left, right]| {
                let last = left.clone().narrow(axis, left.dims()[axis] - 1, 1);
                ops.join(vec![left, last, right], axis)
            });
        }
        let inputs = [first, second, random([1, width], 3), random([1, width], 4)];
        twins.compare(
            ("delta gates", width),
            inputs,
            |ops, [step, strength, bias, rates]| {
                let by_head = [bias, rates].map(|row| row.reshape([width]));
                let [log_decay, beta] = ops.delta_gates([step, strength], by_head);
                ops.join(vec![log_decay / spread, beta], 0)
            },
        );
    }
}
