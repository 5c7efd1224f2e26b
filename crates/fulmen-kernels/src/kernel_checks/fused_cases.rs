//! The inputs on which each fused op's kernels are compared with its plain sequence of ops.
//!
//! The sizes include those of the published models, and lie on either side of the edges of the
//! kernels' tiles. The last argument of `random` is a seed.

use burn::tensor::Tensor;
use fulmen_formats::{Encoding, Matrix, Scales, Scaling, StoredTensor};
use ndarray::Array2;

use super::cases::{random_weight, sample_tree};
use super::comparison::{KernelComparison, copy_to, random, random_bf16};
use crate::op_inputs::{Activation, RotaryAngles};
use crate::ops::{
    Activations, DeltaNetProjections, DeltaNetState, DeltaNetWeights, InputFormat, KvCache,
    LinearInput, Norm, Ops, Projection, ProjectionWeight, Residual, RowSelection, SelfAttention,
    TreeTables, to_vec,
};
use crate::tree::TokenTree;

/// Large enough that a kernel that left it out would fail.
const EPSILON: f32 = 0.05;

fn activations(ops: &Ops, shape: [usize; 2], seed: u64) -> Activations {
    copy_to(ops, &random(shape, seed)).into()
}

/// A norm whose gains are between a half and one and a half.
fn norm(ops: &Ops, size: usize, seed: u64) -> Norm {
    Norm {
        gain: copy_to(ops, &(random([size], seed) * 0.5 + 1.0)).into(),
        epsilon: EPSILON,
    }
}

/// A random FP8 weight whose rows have scales of different sizes.
fn fp8_weight([rows, columns]: [usize; 2]) -> Matrix {
    let sizes = random([rows, 1], 7).abs() + 0.1;
    let mut values = to_vec(random([rows, columns], 8) * sizes);
    let (codes, scales) = Scaling::Channel.quantize(&mut values, columns);
    let scales = Scales::new(scales, [1, columns], [rows, columns]).expect("each row has a scale");
    Matrix::scaled(
        StoredTensor::new(Encoding::F8_E4M3, vec![rows, columns], codes.into()),
        scales,
    )
}

/// Has `op` make the input of a layer with an FP8 weight. Returns that input's values, and the
/// layer's output, which on a GPU that multiplies in FP8 shows the input's codes and scales.
fn values_and_product(
    ops: &Ops,
    width: usize,
    op: impl FnOnce(InputFormat) -> LinearInput,
) -> Vec<Tensor<2>> {
    let weights = ops.load_weights(&[fp8_weight([16, width])]);
    let weight = ProjectionWeight::Frozen(&weights[0], None);
    let input = op(weight.input_format() | InputFormat::VALUES);
    let values = input.to_tensor();
    let output = ops
        .linears(input, &[Projection { weight, rows: None }])
        .remove(0);
    // Codes that round the other way add up over a row, so the product's limit must be wider.
    vec![
        values,
        ops.scale(
            output.into_tensor(),
            (3.0 / width as f32).sqrt().min(1.0) / 8.0,
        ),
    ]
}

/// The residual stream without a branch, with one, and with Gemma's norm and scale.
pub fn add_and_norm(comparison: &mut KernelComparison) {
    const TOKENS: usize = 5;

    for width in [16, 528, 5376] {
        for parts in ["stream", "branch", "norm and scale"] {
            let residual = |ops: &Ops| {
                let stream = activations(ops, [TOKENS, width], 1);
                let branch = activations(ops, [TOKENS, width], 2);
                match parts {
                    "stream" => Residual::from(stream.into_tensor()),
                    "branch" => Residual::new(stream, branch),
                    _ => Residual::new(stream, branch)
                        .with_branch_norm(norm(ops, width, 3))
                        .with_scale(0.3),
                }
            };
            comparison.compare_outputs((width, parts), |ops| {
                let mut outputs = vec![ops.sum_residual(residual(ops))];
                let products = values_and_product(ops, width, |format| {
                    let (sum, normed) =
                        ops.add_and_norm(residual(ops), &norm(ops, width, 4), format);
                    outputs.push(sum.into_tensor());
                    normed
                });
                [outputs, products].concat()
            });
        }
    }
}

/// Joined weights of each kind, with and without LoRA and a selection of rows, and the gated
/// activation that reads two of their results.
pub fn linears(comparison: &mut KernelComparison) {
    const IN_FEATURES: usize = 64;
    const LORA_RANK: usize = 3;

    let stored = |encoding, rows| Matrix::from(random_weight(encoding, [rows, IN_FEATURES]));
    let fp8 = |rows| fp8_weight([rows, IN_FEATURES]);
    let bf16 = |rows| stored(Encoding::BF16, rows);
    let array = |shape: [usize; 2], seed| {
        Array2::from_shape_vec(shape, to_vec(random(shape, seed))).expect("the shape is its own")
    };
    for (kinds, matrices) in [
        ("bf16", [bf16(40), bf16(6), bf16(16)]),
        ("FP8 and bf16", [fp8(40), fp8(24), bf16(6)]),
        (
            "packed",
            [
                stored(Encoding::Q8_0, 40),
                stored(Encoding::F16, 6),
                bf16(8),
            ],
        ),
    ] {
        for (tokens, has_lora, unpacks) in [(1, false, false), (16, true, false), (17, false, true)]
        {
            comparison.compare_outputs((kinds, tokens), |ops| {
                let ops = if unpacks {
                    &ops.unpacking_at_load()
                } else {
                    ops
                };
                let weights = ops.load_weights(&matrices);
                let wanted_rows = [0, tokens / 2, tokens - 1];
                let selection = RowSelection::new(&wanted_rows);
                let mut layers = Vec::new();
                for (index, weight) in weights.iter().enumerate() {
                    let [out_features, _] = matrices[index].dims();
                    let down = array([LORA_RANK, IN_FEATURES], 2);
                    let up = array([out_features, LORA_RANK], 3);
                    let lora = has_lora.then(|| ops.load_lora(&down, &up, 0.7));
                    layers.push(Projection {
                        weight: ProjectionWeight::Frozen(weight, lora),
                        rows: (index == 1).then_some(&selection),
                    });
                }
                let input = copy_to(ops, &random_bf16([tokens, IN_FEATURES], 1));
                let outputs = ops.linears(input.into(), &layers);
                outputs.into_iter().map(Activations::into_tensor).collect()
            });
        }
    }

    for (activation, width) in [(Activation::Silu, 48), (Activation::GeluTanh, 21504)] {
        comparison.compare_outputs((activation, width), |ops| {
            let gate = copy_to(ops, &(random([3, width], 1) * 4.0));
            let value = activations(ops, [3, width], 2);
            values_and_product(ops, width, |format| {
                ops.gated_input(activation, gate.into(), value, format)
            })
        });
    }
}

/// The sizes and features of an attention layer.
#[derive(Clone, Copy, Debug)]
struct AttentionCase {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    pairs: usize,
    partner_offset: usize,
    has_norms: bool,
    has_output_gate: bool,
    window: Option<usize>,
    /// Only every so many tokens of the second pass have a query.
    query_step: usize,
}

impl AttentionCase {
    /// One pass over `tree`. Returns its results, and the cache with all of its tokens.
    fn run(
        &self,
        ops: &Ops,
        tree: &TokenTree,
        query_step: usize,
        past: Option<KvCache>,
    ) -> (Vec<Tensor<2>>, KvCache) {
        let tokens = tree.rows();
        let width = self.heads * self.head_dim;
        let query_width = if self.has_output_gate {
            2 * width
        } else {
            width
        };
        let seed = tree.cached_tokens() as u64;
        let query_rows: Vec<usize> = (0..tokens).step_by(query_step).collect();
        let selection = RowSelection::new(&query_rows);
        let query = activations(ops, [query_rows.len(), query_width], seed + 1);
        let key = activations(ops, [tokens, self.kv_heads * self.head_dim], seed + 2);
        let value = activations(ops, [tokens, self.kv_heads * self.head_dim], seed + 3);
        let radians = random([tokens, self.pairs], seed + 4) * 3.0;
        let angles = RotaryAngles {
            cos: copy_to(ops, &radians.clone().cos()),
            sin: copy_to(ops, &radians.sin()),
            partner_offset: self.partner_offset,
        };
        let head_norm = |seed| self.has_norms.then(|| norm(ops, self.head_dim, seed));
        let layer = SelfAttention {
            head_dim: self.head_dim,
            // The scores then differ enough for each key to matter, and little enough for `bf16`.
            scale: if self.has_norms { 1.5 } else { 4.5 } / (self.head_dim as f32).sqrt(),
            query_norm: head_norm(5),
            key_norm: head_norm(6),
            value_norm: head_norm(7),
            has_output_gate: self.has_output_gate,
            angles: &angles.into(),
            mask: &ops.causal_mask(tree, &query_rows, self.window, &[]),
            query_rows: (query_step > 1).then_some(&selection),
            // Only without a window does the second pass find room for its keys.
            cache_capacity: if self.window.is_some() { 0 } else { 400 },
        };
        let mut cache = None;
        let outputs = values_and_product(ops, width, |format| {
            let (output, new_cache) = ops.self_attention([query, key, value], &layer, past, format);
            cache = Some(new_cache);
            output
        });
        (outputs, cache.expect("the op has run"))
    }
}

/// A pass over a tree that continues the cache of an earlier pass.
pub fn self_attention(comparison: &mut KernelComparison) {
    const CACHED_TOKENS: usize = 65;

    let gemma_sliding = AttentionCase {
        heads: 4,
        kv_heads: 2,
        head_dim: 256,
        pairs: 128,
        partner_offset: 128,
        has_norms: true,
        has_output_gate: false,
        window: Some(47),
        query_step: 1,
    };
    let gemma_full = AttentionCase {
        heads: 8,
        kv_heads: 1,
        head_dim: 512,
        pairs: 64,
        partner_offset: 256,
        window: None,
        query_step: 7,
        ..gemma_sliding
    };
    let qwen = AttentionCase {
        kv_heads: 1,
        pairs: 32,
        partner_offset: 32,
        has_output_gate: true,
        window: None,
        query_step: 3,
        ..gemma_sliding
    };
    let odd_sizes = AttentionCase {
        heads: 6,
        head_dim: 24,
        pairs: 5,
        partner_offset: 8,
        has_norms: false,
        window: Some(3),
        ..gemma_sliding
    };
    few_queries(comparison, qwen);
    few_queries(comparison, gemma_full);
    for case in [gemma_sliding, gemma_full, qwen, odd_sizes] {
        comparison.compare_outputs(case, |ops| {
            let mut prefix = TokenTree::new(0);
            prefix.push(None, CACHED_TOKENS);
            let (first_outputs, cache) = case.run(ops, &prefix, 1, None);
            let kept = case.window.unwrap_or(CACHED_TOKENS);
            let mut past = cache.narrow(CACHED_TOKENS - kept, kept);
            if case.has_output_gate {
                past = past.detached(ops);
            }
            let tree = sample_tree(CACHED_TOKENS);
            let (second_outputs, _) = case.run(ops, &tree, case.query_step, Some(past));
            [first_outputs, second_outputs].concat()
        });
    }
}

/// A few queries over so many keys that a GPU cuts them into parts. One branch is far shorter than
/// the other, so it has parts without a key, and an early query of the long one sees only one part.
fn few_queries(comparison: &mut KernelComparison, case: AttentionCase) {
    let mut tree = TokenTree::new(0);
    tree.push(None, 1600);
    tree.push(None, 3);
    comparison.compare_outputs((case, "few queries"), |ops| {
        let (outputs, _) = case.run(ops, &tree, 320, None);
        outputs
    });
}

/// Two passes over a tree, of which the second continues the first one's trunk.
pub fn gated_delta_net(comparison: &mut KernelComparison) {
    const KERNEL_SIZE: usize = 4;

    // A trunk of one token leaves a history that is mostly the one before it.
    let mut short_trunk = TokenTree::new(0);
    let trunk = short_trunk.push(None, 1);
    short_trunk.push(Some(trunk), 15);
    short_trunk.save_last_branch();
    // So does a saved branch of one token, which also has two children.
    let fork = short_trunk.push(Some(trunk), 1);
    short_trunk.save_last_branch();
    short_trunk.push(Some(fork), 7);
    short_trunk.push(Some(fork), 8);
    for (key_heads, value_heads, key_dim, value_dim) in [(1, 2, 128, 128), (2, 6, 16, 32)] {
        let value_width = value_heads * value_dim;
        let channels = 2 * key_heads * key_dim + value_width;
        comparison.compare_outputs((key_dim, value_dim), |ops| {
            // A key's length must not exceed 1, or the recurrence could diverge.
            let short_heads = |seed| Norm {
                gain: copy_to(ops, &(random([key_dim], seed) / (key_dim as f32).sqrt())).into(),
                epsilon: EPSILON,
            };
            let weights = DeltaNetWeights {
                conv_weight: copy_to(ops, &(random([KERNEL_SIZE, channels], 1) * 2.0)).into(),
                dt_bias: copy_to(ops, &random([value_heads], 2)).into(),
                decay_rates: copy_to(ops, &(random([value_heads], 3).abs() * -0.2)).into(),
                query_norm: short_heads(4),
                key_norm: short_heads(5),
                output_norm: norm(ops, value_dim, 6),
            };
            let mut outputs = Vec::new();
            let mut states: Vec<DeltaNetState> = Vec::new();
            for (tree, step) in [(&sample_tree(0), 1), (&short_trunk, 5)] {
                let tokens = tree.rows();
                let rows: Vec<usize> = (0..tokens).step_by(step).collect();
                let selection = RowSelection::new(&rows);
                let projections = DeltaNetProjections {
                    qkv: activations(ops, [tokens, channels], 7 + step as u64),
                    z: activations(ops, [rows.len(), value_width], 1),
                    a: activations(ops, [tokens, value_heads], 2),
                    b: activations(ops, [tokens, value_heads], 3),
                };
                outputs.extend(values_and_product(ops, value_width, |format| {
                    let tables = TreeTables::new(tree);
                    let rows = (step > 1).then_some(&selection);
                    let (output, next) = ops.gated_delta_net(
                        projections,
                        &weights,
                        states.first().cloned(),
                        &tables,
                        rows,
                        format,
                    );
                    states = next;
                    output
                }));
                for state in states.clone() {
                    outputs.push(state.conv_state.into_tensor());
                    outputs.push(state.recurrent_state.into_tensor());
                }
            }
            outputs
        });
    }
}
