//! The inputs on which the small ops are compared with their reference implementations. The last
//! argument of `random` is a seed.

use burn::tensor::Tensor;

use super::comparison::{KernelComparison, copy_to, random};

/// The element-wise ops, `sum`, `cat`, gathers, the KV cache and the vision towers' small ops, on
/// slices and on large values.
pub fn small_ops(comparison: &mut KernelComparison) {
    // One thread block of the GPU's `sum` adds 4,096 values, which is 64 × 64. 17 × 241 is one
    // value more.
    for shape in [[1, 1], [64, 64], [17, 241], [3, 9000]] {
        comparison.compare(("sum", shape), [random(shape, 1).abs()], |ops, [input]| {
            ops.sum(input).reshape([1, 1])
        });
    }
    for (shape, magnitude) in [([1, 1], 1.0), ([5, 37], 3.0), ([9, 64], 200.0)] {
        let operands = [1, 2].map(|seed| random(shape, seed) * magnitude);
        arithmetic(comparison, &operands);
        kv_cache(comparison, &operands);
        concatenation(comparison, &operands);
        delta_gates(comparison, &operands, magnitude);
    }
    // A thread block of a GPU has 128 threads, so a row of 129 values takes two rounds.
    for (shape, magnitude) in [([6, 37], 3.0), ([6, 129], 200.0)] {
        let input = random(shape, 1) * magnitude;
        gathers(comparison, &input);
        tower_ops(comparison, &input, magnitude);
    }
}

/// Takes a matrix of six rows.
fn gathers(comparison: &mut KernelComparison, input: &Tensor<2>) {
    let [rows, width] = input.dims();
    comparison.compare(("rows", width), [input.clone()], |ops, [input]| {
        ops.select(input, &[5, 0, 2, 2, 1, 5, 3])
    });
    comparison.compare(("values", width), [input.clone()], |ops, [input]| {
        let values = input.reshape([rows * width]);
        ops.select(values, &[rows * width - 1, 0, 40]).unsqueeze()
    });
    comparison.compare(("matrices", width), [input.clone()], |ops, [input]| {
        let matrices = input.reshape([3, 2, width]);
        ops.select(matrices, &[2, 0]).reshape([4, width])
    });
    // The second part gets no gradient, and the first gets two.
    comparison.compare(("split", width), [input.clone()], |ops, [input]| {
        let [first, _, last] = ops.split_columns(input, [1, 4, width - 5]);
        ops.cat(vec![first.clone(), last, first], 1)
    });
    for columns in [0..1, 5..width] {
        comparison.compare(("columns", &columns), [input.clone()], |ops, [input]| {
            ops.columns(&input, columns.clone())
        });
    }
}

/// Takes a matrix of six rows, whose values lie within `±magnitude`.
fn tower_ops(comparison: &mut KernelComparison, input: &Tensor<2>, magnitude: f64) {
    const EPSILON: f32 = 1e-2;

    let [_, width] = input.dims();
    let gain = random([width], 2);
    let bias = random([width], 3);
    comparison.compare(("bias", width), [input.clone()], |ops, [input]| {
        ops.add_bias(input, &copy_to(ops, &bias))
    });
    comparison.compare(("standardize", width), [input.clone()], |ops, [input]| {
        ops.standardize(input, &copy_to(ops, &bias), &copy_to(ops, &gain))
    });
    // The shift gives each row a mean that is far from zero.
    let shifted = input.clone() + magnitude;
    comparison.compare(("layer norm", width), [shifted], |ops, [input]| {
        ops.layer_norm(input, &copy_to(ops, &gain), &copy_to(ops, &bias), EPSILON)
    });
    comparison.compare(("pool", width), [input.clone()], |ops, [input]| {
        ops.mean_pool(input, 3)
    });
    comparison.compare(("GELU", width), [input.clone()], |ops, [input]| {
        ops.gelu(input)
    });
}

fn arithmetic(comparison: &mut KernelComparison, operands: &[Tensor<2>; 2]) {
    let [first, _] = operands;
    let [_, width] = first.dims();
    // The fifth power spreads a group over all of FP8's exponents.
    comparison.compare_outputs(("FP8", width), |ops| {
        let input = copy_to(ops, &first.clone().powi_scalar(5));
        vec![
            ops.round_to_fp8(input.clone(), width),
            ops.round_to_fp8(input, 16),
        ]
    });
    comparison.compare(("add", width), operands.clone(), |ops, [left, right]| {
        ops.add(left, right)
    });
    comparison.compare(("scale", width), [first.clone()], |ops, [input]| {
        ops.scale(input, -1.5)
    });
    comparison.compare(("cap", width), [first.clone()], |ops, [input]| {
        ops.soft_cap(input, 30.0)
    });
}

fn kv_cache(comparison: &mut KernelComparison, operands: &[Tensor<2>; 2]) {
    let [rows, width] = operands[0].dims();

    let case = ("append", width);
    comparison.compare(case, operands.clone(), |ops, [cached, new_rows]| {
        let second_half = cached.narrow(0, rows / 2, rows - rows / 2);
        let cache = ops.append_kv(Some(second_half.into()), new_rows, 0);
        cache.tensor()
    });

    // On a GPU, `prefix` reserves room for both continuations. The first takes the rows right after
    // the prefix, so the second must go to a copy instead of overwriting them.
    let case = ("append twice to the same rows", width);
    comparison.compare(case, operands.clone(), |ops, [first, second]| {
        let prefix = ops.append_kv(None, first.clone(), 4 * rows);
        let in_place = ops.append_kv(Some(prefix.clone()), second, 0);
        let copied = ops.append_kv(Some(prefix.clone()), first, 0);
        ops.cat(vec![prefix.tensor(), in_place.tensor(), copied.tensor()], 0)
    });
}

fn concatenation(comparison: &mut KernelComparison, operands: &[Tensor<2>; 2]) {
    let [_, width] = operands[0].dims();
    for axis in 0..2 {
        let case = ("join", axis, width);
        comparison.compare(case, operands.clone(), |ops, [left, right]| {
            let last_slice = left.clone().narrow(axis, left.dims()[axis] - 1, 1);
            ops.cat(vec![left, last_slice, right], axis)
        });
    }
}

fn delta_gates(comparison: &mut KernelComparison, operands: &[Tensor<2>; 2], magnitude: f64) {
    let [a, b] = operands.clone();
    let [_, heads] = a.dims();
    let inputs = [a, b, random([1, heads], 3), random([1, heads], 4)];
    comparison.compare(("delta gates", heads), inputs, |ops, inputs| {
        let [a, b, dt_bias, decay_rates] = inputs;
        let by_head = [dt_bias.reshape([heads]), decay_rates.reshape([heads])];
        let [log_decay, beta] = ops.delta_gates([a, b], by_head);
        // Both gates get about the same size, so that an error in either one shows.
        ops.cat(vec![log_decay / magnitude, beta], 0)
    });
}
