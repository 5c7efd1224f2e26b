//! What a prefill leaves behind, so that a later pass can continue the sequence.
//!
//! A *row* here is one token's keys or values.

use fulmen_kernels::{DeltaNetState, KvCache, Ops};
use rayon::prelude::*;

/// The KV cache of each attention layer, and the recurrent state of each Gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct ModelCache {
    pub(crate) layers: Vec<LayerCache>,
}

#[derive(Clone, Debug)]
pub(crate) enum LayerCache {
    Attention(KvCache),
    DeltaNet(Box<DeltaNetState>),
}

impl ModelCache {
    /// The size of the cached values, in bytes.
    pub fn byte_len(&self) -> usize {
        self.byte_len_after_growth(1.0)
    }

    /// The most bytes that the cache takes once its sequence is `growth` times as long.
    pub fn byte_len_after_growth(&self, growth: f64) -> usize {
        let layer_bytes = |layer: &LayerCache| match layer {
            LayerCache::Attention(cache) => (growth * cache.byte_len() as f64) as usize,
            LayerCache::DeltaNet(state) => state.byte_len(),
        };
        self.layers.iter().map(layer_bytes).sum()
    }

    /// A copy that owns only its own rows. The keys and values that a prefill returns are views,
    /// which keep the rows of all that pass's tokens alive.
    pub fn detached(&self, ops: &Ops) -> Self {
        let detach = |(index, layer): (usize, &LayerCache)| match layer {
            LayerCache::Attention(cache) => {
                LayerCache::Attention(cache.detached(ops.for_layer(index)))
            }
            LayerCache::DeltaNet(_) => layer.clone(),
        };
        Self {
            layers: self.layers.par_iter().enumerate().map(detach).collect(),
        }
    }
}
