//! The inputs on which each large op is compared with its reference implementation.
//!
//! The sizes lie on either side of the edges of the kernels' tiles, on the CPU and on a GPU. The
//! last argument of `random` is a seed.
//!
//! The CPU's GEMM (`cpu::matmul`) divides its work as follows. A *strip* is the part of the output
//! that one thread computes, and a *tile* is a few rows of a strip. A *slab* is the part of the
//! weight that is decoded at once, and a *panel* is a packed group of a slab's output features.
//!
//! A *token tree* packs sequences into one forward pass, with each shared prefix stored once. A
//! *branch* is a run of consecutive tokens in that tree.

use burn::tensor::Tensor;
use fulmen_formats::{Encoding, Matrix, Reorder, Scales, StoredTensor};

use super::comparison::{KernelComparison, copy_to, random, random_bf16};
use crate::op_inputs::{Activation, DeltaRuleInputs, RotaryAngles};
use crate::ops::{AdamWStep, LoraMatrices, Ops, to_vec};
use crate::tree::TokenTree;

/// An arbitrary factor on the scores. It is not 1, so that a kernel that ignored it would fail.
const ATTENTION_SCALE: f32 = 0.7;

/// A tree with two roots, a branch of one token, and a branch that spans several query blocks and
/// delta rule chunks.
pub fn sample_tree(cached_tokens: usize) -> TokenTree {
    let mut tree = TokenTree::new(cached_tokens);
    let trunk = tree.push(None, 33);
    let one_token = tree.push(Some(trunk), 1);
    tree.push(Some(one_token), 2);
    tree.push(None, 5);
    tree.push(Some(one_token), 64);
    tree.push(Some(trunk), 131);
    tree
}

/// A random `[out_features, in_features]` weight, stored in `encoding`.
pub fn random_weight(encoding: Encoding, shape: [usize; 2]) -> StoredTensor {
    StoredTensor::encode(encoding, shape.to_vec(), &to_vec(random(shape, 1)))
}

/// Every encoding, with and without LoRA, at the edges of the GEMM's tiles, panels and slabs.
pub fn frozen_linear(comparison: &mut KernelComparison) {
    // Only ranks that are multiples of 8 go to tensor cores.
    const LORA_RANKS: [usize; 2] = [3, 8];
    // Each is [tokens, in_features, out_features]. On the CPU, a tile has up to 6 tokens, a panel
    // 16 output features, a strip up to 96 output features, and a slab up to 320 input features.
    const SIZES: [[usize; 3]; 10] = [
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
        let table = Matrix::from(random_weight(encoding, [5, 512]));
        comparison.compare_outputs((encoding, "rows"), |ops| {
            const ROWS: [usize; 3] = [4, 0, 4];
            let on_the_host = || ops.tensor(table.gather(ROWS), [ROWS.len(), 512]);
            let on_the_device = ops.look_up_rows(&ops.load_weight(table.clone()), &ROWS);
            vec![on_the_device.unwrap_or_else(on_the_host)]
        });
        for [tokens, in_features, out_features] in SIZES {
            if !in_features.is_multiple_of(encoding.block_values()) {
                continue;
            }
            let case = (encoding, tokens, in_features, out_features);
            let matrix = Matrix::from(random_weight(encoding, [out_features, in_features]));
            let input = random([tokens, in_features], 2);
            comparison.compare(case, [input.clone()], |ops, [input]| {
                ops.linear(input, &ops.load_weight(matrix.clone()), None)
            });

            for rank in LORA_RANKS {
                let down = random([rank, in_features], 3);
                let up = random([out_features, rank], 4);
                let inputs = [input.clone(), down, up];
                comparison.compare((case, rank), inputs, |ops, [input, down, up]| {
                    let lora = LoraMatrices {
                        down,
                        up,
                        scale: 1.5,
                    };
                    ops.linear(input, &ops.load_weight(matrix.clone()), Some(lora))
                });
            }
        }
    }
}

/// An FP8 weight with a scale for each block, and a weight whose rows and columns are stored in
/// another order.
pub fn scaled_or_reordered_linear(comparison: &mut KernelComparison) {
    const SHAPE: [usize; 2] = [48, 96];
    const SCALE_BLOCK: [usize; 2] = [32, 40];

    // Two blocks cover the rows and three the columns. The last block of each is partial.
    let scales = Scales::new(to_vec(random([2, 3], 2)), SCALE_BLOCK, SHAPE)
        .expect("there is a scale for each block");
    let scaled = Matrix::scaled(random_weight(Encoding::F8_E4M3, SHAPE), scales);

    let row_order = Reorder::new(16, [2, 0, 1]);
    let column_order = Reorder::new(32, [2, 0, 1]);
    let reordered = Matrix::reordered(
        random_weight(Encoding::Q8_0, SHAPE),
        Some(row_order),
        Some(column_order),
    );

    for matrix in [scaled, reordered] {
        let case = matrix.stored().encoding();
        comparison.compare(case, [random([5, SHAPE[1]], 3)], |ops, [input]| {
            ops.linear(input, &ops.load_weight(matrix.clone()), None)
        });
    }
}

/// Trained weights, with narrow and wide outputs. The CPU's GEMM halves the width of its strips
/// unless the output has several for each thread, so the widths depend on the number of threads.
pub fn trained_linear(comparison: &mut KernelComparison) {
    for [tokens, in_features, out_features] in [
        [1, 1, 1],
        [7, 330, 17],
        [330, 5, 800],
        [13, 9, 4000],
        [65, 48, 16],
        [1, 8, 24],
    ] {
        let input = random([tokens, in_features], 1);
        let weight = random([out_features, in_features], 2);
        comparison.compare(out_features, [input, weight], |ops, [input, weight]| {
            ops.trained_linear(input, weight)
        });
    }
}

/// Norms over whole rows and over heads, with a frozen and with a trained gain.
pub fn rms_norm(comparison: &mut KernelComparison) {
    const EPSILON: f32 = 1e-2;

    // On a GPU, one thread sums a gain's gradient over 32 groups. 11 × 3 is one group more.
    for (tokens, group_size, groups) in [
        (7, 2, 1),
        (7, 15, 1),
        (11, 16, 3),
        (16, 17, 2),
        (7, 72, 3),
        (70, 300, 1),
        (1, 576, 1),
    ] {
        let input = random([tokens, group_size * groups], 2);
        let frozen_gain = random([group_size], 1);
        comparison.compare(group_size, [input.clone()], |ops, [input]| {
            ops.rms_norm(input, &copy_to(ops, &frozen_gain), EPSILON)
        });

        let inputs = [input, random([1, group_size], 1)];
        comparison.compare((group_size, "trained"), inputs, |ops, [input, gain]| {
            ops.rms_norm(input, &gain.reshape([group_size]), EPSILON)
        });
    }
}

/// Every activation, on small inputs and on inputs that saturate it.
pub fn gated_activation(comparison: &mut KernelComparison) {
    for activation in [Activation::Silu, Activation::GeluTanh, Activation::Sigmoid] {
        // A GPU's thread takes four values at once if the width allows that.
        for (magnitude, width) in [(3.0, 37), (3.0, 36), (200.0, 36)] {
            let gate = random([5, width], 1) * magnitude;
            comparison.compare((activation, "alone"), [gate.clone()], |ops, [gate]| {
                ops.activate(activation, gate)
            });

            let inputs = [gate, random([5, width], 2)];
            comparison.compare((activation, magnitude), inputs, |ops, [gate, value]| {
                ops.gated(activation, gate, value)
            });
        }
    }
}

/// RoPE over a whole head, over its first dimensions only, and over the first dimensions of each
/// half.
pub fn rotary(comparison: &mut KernelComparison) {
    const TOKENS: usize = 7;
    const HEADS: usize = 2;
    const HEAD_DIM: usize = 36;

    for (pairs, partner_offset) in [(18, 18), (5, 5), (5, 18)] {
        let radians = random([TOKENS, pairs], 1) * 3.0;
        let input = random([TOKENS, HEADS * HEAD_DIM], 2);
        comparison.compare((pairs, partner_offset), [input], |ops, [input]| {
            let radians = copy_to(ops, &radians);
            let angles = RotaryAngles {
                cos: radians.clone().cos(),
                sin: radians.sin(),
                partner_offset,
            };
            ops.rotary(input, HEAD_DIM, &angles)
        });
    }
}

/// Grouped-query attention over a tree, with cached tokens, sliding windows, and queries for only
/// every `query_step`th token.
pub fn causal_attention(comparison: &mut KernelComparison) {
    const HEADS: usize = 6;
    const KV_HEADS: usize = 2;

    for (cached_tokens, window, head_dim, query_step) in [
        (0, None, 16, 1),
        (9, Some(1), 7, 1),
        (40, Some(24), 17, 1),
        (300, None, 104, 13),
        (900, Some(400), 8, 5),
        (800, None, 8, 3),
        (120, None, 512, 29),
        (31, Some(65), 256, 5),
    ] {
        let tree = sample_tree(cached_tokens);
        let query_rows: Vec<usize> = (0..tree.rows()).step_by(query_step).collect();
        let cached_keys = tree.cached_tokens().min(window.unwrap_or(usize::MAX));
        let kv_shape = [cached_keys + tree.rows(), KV_HEADS * head_dim];
        let inputs = [
            random_bf16([query_rows.len(), HEADS * head_dim], 1),
            random_bf16(kv_shape, 2),
            random_bf16(kv_shape, 3),
        ];
        comparison.compare((cached_tokens, window), inputs, |ops, inputs| {
            let mask = ops.causal_mask(&tree, &query_rows, window, &[]);
            ops.attention(inputs, head_dim, ATTENTION_SCALE, &mask)
        });
    }
}

/// Attention that also looks ahead: within spans of a causal mask, and over the whole sequence.
pub fn two_way_attention(comparison: &mut KernelComparison) {
    const TOKENS: usize = 450;
    const HEADS: usize = 2;

    let mut tree = TokenTree::new(0);
    tree.push(None, TOKENS);
    let query_rows: Vec<usize> = (0..TOKENS).collect();
    // Tensor cores take heads of 72, as Gemma's vision tower has, but not heads of 9.
    for head_dim in [9, 72] {
        let inputs = [1, 2, 3].map(|seed| random_bf16([TOKENS, HEADS * head_dim], seed));
        // "open" is a causal mask with a sliding window of 24 tokens, and with two spans of rows in
        // which a token also sees the later tokens of its span, as the tokens of an image do.
        comparison.compare(("open", head_dim), inputs.clone(), |ops, inputs| {
            let mask = ops.causal_mask(&tree, &query_rows, Some(24), &[3..70, 72..400]);
            ops.attention(inputs, head_dim, ATTENTION_SCALE, &mask)
        });
        comparison.compare(("two-way", head_dim), inputs, |ops, inputs| {
            let mask = ops.two_way_mask(&tree, &query_rows);
            ops.attention(inputs, head_dim, ATTENTION_SCALE, &mask)
        });
    }
}

/// The convolution over a tree, with and without the history of an earlier pass, and with a frozen
/// and a trained weight.
pub fn convolution(comparison: &mut KernelComparison) {
    // This trunk is shorter than the history, so the next history keeps a part of the old one.
    let mut short_trunk = TokenTree::new(0);
    let trunk = short_trunk.push(None, 1);
    for length in [1, 2, 28] {
        short_trunk.push(Some(trunk), length);
    }
    // A GPU sums the weight's gradient over 32 rows at a time. 1,025 tokens take three rounds.
    let mut long_trunk = TokenTree::new(0);
    long_trunk.push(None, 1025);

    for (tree, kernel_size, channels, has_history) in [
        (sample_tree(0), 4, 21, false),
        // A GPU's thread takes four channels at once if it can.
        (sample_tree(0), 4, 20, true),
        (short_trunk, 4, 130, true),
        (long_trunk, 2, 3, true),
    ] {
        let history = has_history.then(|| random([kernel_size - 1, channels], 2));
        let convolve = |ops: &Ops, input: Tensor<2>, weight: &Tensor<2>| {
            let history = history.as_ref().map(|history| copy_to(ops, history));
            let (output, next_history) = ops.causal_conv_silu(input, weight, history, &tree);
            ops.cat(vec![output, next_history], 0)
        };
        let input = random([tree.rows(), channels], 3);
        let weight = random([kernel_size, channels], 1);
        let case = (tree.rows(), has_history);
        comparison.compare(case, [input.clone()], |ops, [input]| {
            convolve(ops, input, &copy_to(ops, &weight))
        });
        comparison.compare(
            (case, "trained"),
            [input, weight],
            |ops, [input, weight]| convolve(ops, input, &weight),
        );
    }
}

/// The delta rule over a tree, with slow and fast decay, and with the same key for every token.
pub fn delta_rule(comparison: &mut KernelComparison) {
    let tree = sample_tree(0);
    let tokens = tree.rows();
    // The kernels in CUDA C++ take only heads whose sizes are powers of two, from 16 on.
    for (heads, dims, keys_repeat, lowest_log_decay) in [
        ([2, 6], [9, 5], false, -0.05),
        ([2, 6], [9, 32], false, -0.05),
        ([2, 6], [9, 33], true, -0.05),
        ([2, 6], [9, 7], false, -8.0),
        ([2, 6], [16, 16], false, -8.0),
        ([1, 1], [16, 64], true, -0.05),
        ([1, 2], [128, 128], false, -0.05),
    ] {
        let [key_heads, value_heads] = heads;
        let [key_dim, value_dim] = dims;
        let key_width = key_heads * key_dim;
        let value_width = value_heads * value_dim;
        let query = random([tokens, key_width], 1);
        let key = if keys_repeat {
            random([1, key_width], 2).repeat_dim(0, tokens)
        } else {
            random([tokens, key_width], 2)
        };
        // A key's length must not exceed 1, or the recurrence could diverge.
        let key = key / (key_dim as f32).sqrt();
        let value = random([tokens, value_width], 3);
        let log_decay = random([tokens, value_heads], 4).abs() * lowest_log_decay;
        let beta = random([tokens, value_heads], 5).abs();
        let inputs = [query, key, value, log_decay, beta];
        comparison.compare(dims, inputs, |ops, inputs| {
            let [query, key, value, log_decay, beta] = inputs;
            let inputs = DeltaRuleInputs {
                query,
                key,
                value,
                log_decay,
                beta,
            };
            let state = copy_to(ops, &random([value_heads, key_dim, value_dim], 6));
            let (output, state) = ops.delta_rule(inputs, key_dim, Some(state), &tree);
            // The final state is compared too, as extra rows below the output.
            let state_rows = state.swap_dims(0, 1).reshape([key_dim, value_width]);
            ops.cat(vec![output, state_rows], 0)
        });
    }
}

/// Three steps of AdamW, with gradients that are large, and as small as its epsilon.
pub fn adam_w(comparison: &mut KernelComparison) {
    const VALUES: usize = 300;

    for (weight_decay, magnitude) in [(0.0, 1.0), (0.3, 1e-8)] {
        comparison.compare_outputs(weight_decay, |ops| {
            let mut parameter = copy_to(ops, &random([VALUES], 1));
            let mut moments = None;
            let mut results = Vec::new();
            for completed_steps in 0..3 {
                let step = AdamWStep {
                    learning_rate: 0.5,
                    weight_decay,
                    gradient_scale: 0.7,
                    completed_steps,
                };
                let gradient = random([VALUES], 2 + completed_steps as u64) * magnitude;
                let (updated, state) =
                    ops.adam_w(step, parameter, copy_to(ops, &gradient), moments);
                results.extend([
                    updated.clone(),
                    state.exp_avg.clone(),
                    state.exp_avg_sq.clone(),
                ]);
                parameter = updated;
                moments = Some(state);
            }
            results.into_iter().map(Tensor::unsqueeze).collect()
        });
    }
}
