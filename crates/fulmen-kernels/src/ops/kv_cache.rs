//! The tensors of the KV cache: the keys and values that attention keeps between forward passes.
//! The fused kernels keep theirs in `bf16` instead, outside any tensor.
//!
//! Appending normally concatenates, which copies the whole cache. For inference, the GPU backend
//! instead reserves a buffer with spare rows, and appends in place.

#[cfg(feature = "gpu")]
use std::sync::Arc;

use burn::tensor::Tensor;

use super::Ops;
#[cfg(feature = "gpu")]
use super::is_inference;
#[cfg(feature = "gpu")]
use crate::backend::Backend;
#[cfg(feature = "gpu")]
use crate::gpu::KvCacheBuffer;

/// The cached keys, or the cached values, of one layer, with a row for each token.
#[derive(Clone, Debug)]
pub struct KvCacheTensor {
    /// `[tokens, kv_heads × head_dim]`
    rows: Tensor<2>,
    /// On a GPU, the larger buffer of which `rows` is a view of the first rows.
    #[cfg(feature = "gpu")]
    reservation: Option<Arc<KvCacheBuffer>>,
}

impl From<Tensor<2>> for KvCacheTensor {
    fn from(rows: Tensor<2>) -> Self {
        Self {
            rows,
            #[cfg(feature = "gpu")]
            reservation: None,
        }
    }
}

impl KvCacheTensor {
    /// Returns the cached rows, `[tokens, kv_heads × head_dim]`.
    pub fn tensor(&self) -> Tensor<2> {
        self.rows.clone()
    }

    /// The `len` tokens from `start` on. Only a prefix can still be appended to in place.
    pub fn narrow(&self, start: usize, len: usize) -> Self {
        #[cfg(feature = "gpu")]
        if let Some(reservation) = &self.reservation
            && start == 0
        {
            return Self::view_of(Arc::clone(reservation), len);
        }
        self.tensor().narrow(0, start, len).into()
    }

    /// The first `len` rows of a reserved buffer.
    #[cfg(feature = "gpu")]
    fn view_of(reservation: Arc<KvCacheBuffer>, len: usize) -> Self {
        Self {
            rows: reservation.first_rows(len),
            reservation: Some(reservation),
        }
    }
}

impl Ops {
    /// Returns the rows of `cached`, if there are any, followed by `new_rows`.
    ///
    /// Inference on a GPU reserves room for `capacity` rows, and later calls fill that room without
    /// copying the cached rows. On every backend `cached` keeps its values, so several sequences
    /// can continue from clones of one cache.
    #[cfg_attr(not(feature = "gpu"), allow(unused_variables))]
    pub(crate) fn append_kv(
        &self,
        cached: Option<KvCacheTensor>,
        new_rows: Tensor<2>,
        capacity: usize,
    ) -> KvCacheTensor {
        let parts = match &cached {
            Some(cached) => vec![cached.tensor(), new_rows.clone()],
            None => vec![new_rows.clone()],
        };
        match self.backend {
            // If nothing is cached yet and no spare room is asked for, the last arm uses `new_rows`
            // as they are, without a reserved buffer.
            #[cfg(feature = "gpu")]
            Backend::Gpu(_)
                if is_inference(&parts) && (cached.is_some() || capacity > new_rows.dims()[0]) =>
            {
                let cached_len = cached.as_ref().map_or(0, |cached| cached.rows.dims()[0]);
                let reservation = match cached.and_then(|cached| cached.reservation) {
                    Some(reservation) if reservation.try_append(cached_len, &new_rows) => {
                        reservation
                    }
                    // There is no buffer yet, or it is full, or another sequence has already
                    // appended to the same rows. Copy everything into a new buffer.
                    _ => KvCacheBuffer::from_parts(&parts, capacity),
                };
                KvCacheTensor::view_of(reservation, cached_len + new_rows.dims()[0])
            }
            _ => self.cat(parts, 0).into(),
        }
    }
}
