//! All of an attention layer between its input projections and its output projection.

use burn::tensor::Tensor;

use super::activations::{Activations, InputFormat, LinearInput, RowSelection};
use super::kv_cache::KvCache;
use super::resident::{Norm, ResidentAngles};
#[cfg(feature = "cuda")]
use crate::gpu::cuda::CudaQueue;
#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::{CudaHeads, CudaRotation, attend, fits_flash_attention};
use crate::op_inputs::Activation;
use crate::ops::{AttentionMask, Ops};

/// An attention layer's small weights and settings, with what it needs to know about the pass.
#[derive(Debug)]
pub struct SelfAttention<'a> {
    /// The size of each query, key and value head.
    pub head_dim: usize,
    /// The factor on the scores.
    pub scale: f32,
    /// The norm of each query head, which comes before RoPE.
    pub query_norm: Option<Norm>,
    /// The norm of each key head, which comes before RoPE.
    pub key_norm: Option<Norm>,
    /// The norm of each value head.
    pub value_norm: Option<Norm>,
    /// Whether each query head is followed by a gate, whose sigmoid multiplies that head's output.
    pub has_output_gate: bool,
    /// RoPE's angles for every token of the pass.
    pub angles: &'a ResidentAngles,
    /// The mask for the queries.
    pub mask: &'a AttentionMask,
    /// The tokens that have a query, or `None` for all of them.
    pub query_rows: Option<&'a RowSelection<'a>>,
    /// How many tokens the cache should have room for, so that later passes need not copy it.
    pub cache_capacity: usize,
}

impl Ops {
    /// Normalizes and rotates the heads, appends the keys and values to `past`, and attends.
    /// Returns the output for the layer that reads `format`, and the cache with all of the pass's
    /// tokens.
    ///
    /// # Shapes
    /// - `query`: `[queries, heads × head_dim]`, or twice as wide with an output gate; the output
    ///   is `[queries, heads × head_dim]`
    /// - `key`, `value`: `[tokens, kv_heads × head_dim]`
    #[cfg_attr(not(feature = "cuda"), allow(unused_variables))]
    pub fn self_attention(
        &self,
        [query, key, value]: [Activations; 3],
        layer: &SelfAttention,
        past: Option<KvCache>,
        format: InputFormat,
    ) -> (LinearInput, KvCache) {
        #[cfg(feature = "cuda")]
        if let Some(queue) = self.fused_queue_for(layer.angles.partner_offset) {
            let parts_per_head = if layer.has_output_gate { 2 } else { 1 };
            let group_size = query.dims()[1] / parts_per_head / key.dims()[1];
            if fits_flash_attention(layer.head_dim, group_size) {
                return fused_attention(queue, [query, key, value], layer, past, format);
            }
        }

        let head_dim = layer.head_dim;
        let value = Norm::apply_any(&layer.value_norm, value.into_tensor(), self);
        let key = Norm::apply_any(&layer.key_norm, key.into_tensor(), self);
        let key = self.rotary(key, head_dim, &layer.angles.of_rows(None, self));
        let [past_keys, past_values] = match past {
            Some(past) => past.into_tensors().map(Some),
            None => [None, None],
        };
        let keys = self.append_kv(past_keys, key, layer.cache_capacity);
        let values = self.append_kv(past_values, value, layer.cache_capacity);

        let (query, gate) = self.split_query_and_gate(query.into_tensor(), layer);
        let query = Norm::apply_any(&layer.query_norm, query, self);
        let query_rows = layer.query_rows.map(RowSelection::rows);
        let query = self.rotary(query, head_dim, &layer.angles.of_rows(query_rows, self));

        let inputs = [query, keys.tensor(), values.tensor()];
        let mut attended = self.attention(inputs, head_dim, layer.scale, layer.mask);
        if let Some(gate) = gate {
            attended = self.gated(Activation::Sigmoid, gate, attended);
        }
        (attended.into(), KvCache::from_tensors(keys, values))
    }

    /// Returns the queries and any gates, each `[queries, heads × head_dim]`.
    fn split_query_and_gate(
        &self,
        projected: Tensor<2>,
        layer: &SelfAttention,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        if !layer.has_output_gate {
            return (projected, None);
        }
        let [rows, width] = projected.dims();
        let head_dim = layer.head_dim;
        let by_head = projected.reshape([rows * width / (2 * head_dim), 2 * head_dim]);
        let half = |start: usize| {
            self.columns(&by_head, start..start + head_dim)
                .reshape([rows, width / 2])
        };
        (half(0), Some(half(head_dim)))
    }
}

#[cfg(feature = "cuda")]
fn fused_attention(
    queue: &'static CudaQueue,
    [query, key, value]: [Activations; 3],
    layer: &SelfAttention,
    past: Option<KvCache>,
    format: InputFormat,
) -> (LinearInput, KvCache) {
    let on_queue = |norm: &Option<Norm>| norm.as_ref().map(|norm| norm.on(queue, layer.head_dim));
    let [tokens, pairs] = layer.angles.cos.tensor().dims();
    assert_eq!(tokens, key.dims()[0]);
    let heads = CudaHeads {
        query: query.on(queue),
        key: key.on(queue),
        value: value.on(queue),
        query_norm: on_queue(&layer.query_norm),
        key_norm: on_queue(&layer.key_norm),
        value_norm: on_queue(&layer.value_norm),
        rotation: CudaRotation {
            cos: layer.angles.cos.on(queue),
            sin: layer.angles.sin.on(queue),
            pairs,
            partner_offset: layer.angles.partner_offset,
        },
        query_tokens: layer.query_rows.map(|rows| rows.on(queue)),
        head_dim: layer.head_dim,
        has_gate: layer.has_output_gate,
    };
    let prepared = heads.prepare(past.map(KvCache::into_queue), layer.cache_capacity);
    let output = attend(&prepared, layer.scale, layer.mask.gpu_tiles(), format);
    (output.into(), KvCache::from_queue(prepared.cache))
}
