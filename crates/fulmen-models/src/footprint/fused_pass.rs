//! The activations that are alive at once in a pass of the fused kernels, for each of its tokens.
//!
//! A *branch* is a layer's attention, Gated DeltaNet or MLP, whose output is added to the residual.
//! A *product* is the result of a matmul. The *arena* is the allocator of the fused kernels.

use super::{BF16_BYTES, F32_BYTES};
use crate::config::ModelConfig;
use crate::layer_config::{AttentionConfig, DeltaNetConfig, attention_layers};

const FP8_BYTES: u64 = 1;
/// CubeCL's pool may hold this many copies of a pass's embeddings, from putting them together.
const EMBEDDING_COPIES: u64 = 3;
/// Adding a branch's output reads one residual and writes another.
const RESIDUAL_COPIES: u64 = 2;

/// What buffers of `bytes` in all take in the arena, whose free gaps do not fit every new buffer.
pub(super) fn with_fragmentation(bytes: u64) -> u64 {
    bytes + bytes / 3
}

/// The peak bytes of one token's activations. `has_lora` says whether LoRA branches run beside the
/// linear layers.
pub(super) fn bytes_per_token(config: &ModelConfig, has_lora: bool) -> u64 {
    let hidden = config.hidden_size as u64;
    // A LoRA branch has a product of its own, as large as its layer's.
    let product_bytes = if has_lora { 2 * BF16_BYTES } else { BF16_BYTES };

    let residuals = RESIDUAL_COPIES * F32_BYTES * hidden;
    let normed_input = (BF16_BYTES + FP8_BYTES) * hidden;
    // This is the last product of a branch, such as that of the MLP's `down_proj`.
    let branch_output = product_bytes * hidden;
    let in_arena =
        residuals + normed_input + branch_output + largest_branch_bytes(config, product_bytes);

    let embeddings = EMBEDDING_COPIES * F32_BYTES * hidden;
    embeddings + rope_table_bytes(config) + with_fragmentation(in_arena)
}

/// The most that any branch holds between its input and its output. `product_bytes` is the size of
/// one value of a product.
fn largest_branch_bytes(config: &ModelConfig, product_bytes: u64) -> u64 {
    let mut largest = mlp_bytes(config.intermediate_size as u64, product_bytes);
    for mixer in &config.layers {
        if let Some(delta_net) = mixer.as_delta_net() {
            largest = largest.max(delta_net_bytes(delta_net, product_bytes));
        }
    }
    // Only the shape of `q_proj` tells whether it also computes a gate.
    for spec in config.plan() {
        if let Some(layer) = spec.layer()
            && spec.kind() == "attn_q"
            && let Some(attention) = config.layers[layer].as_attention()
        {
            let query_and_gate = spec.shape[0] as u64;
            largest = largest.max(attention_bytes(attention, query_and_gate, product_bytes));
        }
    }
    largest
}

fn mlp_bytes(intermediate: u64, product_bytes: u64) -> u64 {
    let joined_product = product_bytes * 2 * intermediate;
    let gated_input = BF16_BYTES * intermediate;
    joined_product + gated_input
}

/// `query_and_gate` is the width of the queries, together with any gate for the output.
fn attention_bytes(attention: &AttentionConfig, query_and_gate: u64, product_bytes: u64) -> u64 {
    let kv_width = attention.kv_width() as u64;
    let kv_projections = if attention.k_eq_v { 1 } else { 2 };
    let joined_product = product_bytes * (query_and_gate + kv_projections * kv_width);
    let heads = BF16_BYTES * (query_and_gate + 2 * kv_width);
    let output = (BF16_BYTES + FP8_BYTES) * attention.query_width() as u64;
    joined_product + heads + output
}

fn delta_net_bytes(delta_net: &DeltaNetConfig, product_bytes: u64) -> u64 {
    let value_width = delta_net.value_width() as u64;
    let qkv_width = 2 * delta_net.key_width() as u64 + value_width;
    // The output has a gate `z`, and each value head has the two gates `a` and `b`.
    let gates_width = value_width + 2 * delta_net.value_heads as u64;
    let joined_product = product_bytes * (qkv_width + gates_width);
    let convolved = F32_BYTES * qkv_width;
    let recurrence_output = F32_BYTES * value_width;
    let gated_input = BF16_BYTES * value_width;
    joined_product + convolved + recurrence_output + gated_input
}

/// Each kind of attention layer has a table with a cosine and a sine for each pair of dimensions.
fn rope_table_bytes(config: &ModelConfig) -> u64 {
    let mut kinds: Vec<&AttentionConfig> = Vec::new();
    for attention in attention_layers(&config.layers) {
        if !kinds.contains(&attention) {
            kinds.push(attention);
        }
    }
    kinds
        .iter()
        .map(|attention| F32_BYTES * attention.rope.dims as u64)
        .sum()
}
