//! What a prefill leaves behind, so that a later pass can continue the sequence.
//!
//! A *row* here is one token's keys or values.

use burn::tensor::Tensor;
use fulmen_kernels::{KvCacheTensor, Ops};
use rayon::prelude::*;

/// The KV cache of each attention layer, and the recurrent state of each Gated DeltaNet layer.
#[derive(Clone, Debug)]
pub struct ModelCache {
    pub(crate) layers: Vec<LayerCache>,
}

#[derive(Clone, Debug)]
pub(crate) enum LayerCache {
    Attention {
        keys: KvCacheTensor,
        values: KvCacheTensor,
    },
    DeltaNet {
        /// The last inputs of the causal convolution.
        conv_state: Tensor<2>,
        /// The delta rule's state matrix for each value head.
        recurrent_state: Tensor<3>,
    },
}

impl ModelCache {
    /// The size of the cached values, in bytes.
    pub fn byte_len(&self) -> usize {
        let elements: usize = self.layers.iter().map(LayerCache::element_count).sum();
        elements * size_of::<f32>()
    }

    /// A copy that owns only its own rows. The keys and values that a prefill returns are views,
    /// which keep the rows of all that pass's tokens alive.
    pub fn detached(&self, ops: &Ops) -> Self {
        let layers = self
            .layers
            .par_iter()
            .enumerate()
            .map(|(index, layer)| layer.detached(ops.for_layer(index)))
            .collect();
        Self { layers }
    }
}

impl LayerCache {
    fn element_count(&self) -> usize {
        match self {
            Self::Attention { keys, values } => {
                keys.tensor().shape().num_elements() + values.tensor().shape().num_elements()
            }
            Self::DeltaNet {
                conv_state,
                recurrent_state,
            } => conv_state.shape().num_elements() + recurrent_state.shape().num_elements(),
        }
    }

    fn detached(&self, ops: &Ops) -> Self {
        match self {
            Self::Attention { keys, values } => Self::Attention {
                keys: copy_rows(keys, ops),
                values: copy_rows(values, ops),
            },
            Self::DeltaNet { .. } => self.clone(),
        }
    }
}

fn copy_rows(rows: &KvCacheTensor, ops: &Ops) -> KvCacheTensor {
    let [row_count, _] = rows.tensor().dims();
    let all_rows: Vec<usize> = (0..row_count).collect();
    KvCacheTensor::from(ops.select(rows.tensor(), &all_rows))
}
