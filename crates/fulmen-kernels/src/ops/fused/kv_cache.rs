//! The keys and values that one attention layer keeps between forward passes.

#[cfg(feature = "cuda")]
use crate::gpu::cuda::launchers::CudaKvCache;
use crate::ops::Ops;
use crate::ops::kv_cache::KvCacheTensor;

/// A layer's ops and sizes decide how it keeps its cache, and neither changes between passes.
#[cfg(feature = "cuda")]
const SAME_LAYER: &str = "a layer continues only its own cache";

/// One layer's keys and values, with a row for each token. Clones share the memory, and any of them
/// can be continued.
#[derive(Clone, Debug)]
pub struct KvCache(Storage);

#[derive(Clone, Debug)]
enum Storage {
    /// The keys and the values, in `f32`.
    Tensors(Box<[KvCacheTensor; 2]>),
    #[cfg(feature = "cuda")]
    Queue(CudaKvCache),
}

impl KvCache {
    pub(super) fn from_tensors(keys: KvCacheTensor, values: KvCacheTensor) -> Self {
        Self(Storage::Tensors(Box::new([keys, values])))
    }

    /// The keys and the values.
    pub(super) fn into_tensors(self) -> [KvCacheTensor; 2] {
        match self.0 {
            Storage::Tensors(tensors) => *tensors,
            #[cfg(feature = "cuda")]
            Storage::Queue(_) => unreachable!("{SAME_LAYER}"),
        }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn from_queue(cache: CudaKvCache) -> Self {
        Self(Storage::Queue(cache))
    }

    #[cfg(feature = "cuda")]
    pub(super) fn into_queue(self) -> CudaKvCache {
        match self.0 {
            Storage::Tensors(_) => unreachable!("{SAME_LAYER}"),
            Storage::Queue(cache) => cache,
        }
    }

    /// How many tokens the cache holds.
    pub fn tokens(&self) -> usize {
        match &self.0 {
            Storage::Tensors(tensors) => tensors[0].tensor().dims()[0],
            #[cfg(feature = "cuda")]
            Storage::Queue(cache) => cache.tokens(),
        }
    }

    /// The size of the keys and the values.
    pub fn byte_len(&self) -> usize {
        match &self.0 {
            Storage::Tensors(tensors) => {
                2 * tensors[0].tensor().shape().num_elements() * size_of::<f32>()
            }
            #[cfg(feature = "cuda")]
            Storage::Queue(cache) => 2 * cache.keys().byte_len(),
        }
    }

    /// A view of the `len` tokens from `start` on.
    pub fn narrow(&self, start: usize, len: usize) -> Self {
        Self(match &self.0 {
            Storage::Tensors(tensors) => Storage::Tensors(Box::new(
                tensors.each_ref().map(|rows| rows.narrow(start, len)),
            )),
            #[cfg(feature = "cuda")]
            Storage::Queue(cache) => Storage::Queue(cache.narrow(start, len)),
        })
    }

    /// A copy of the tokens at `rows`, which ascend.
    pub fn select(&self, rows: &[usize], ops: &Ops) -> Self {
        Self(match &self.0 {
            Storage::Tensors(tensors) => {
                let copy = |tensor: &KvCacheTensor| ops.select(tensor.tensor(), rows).into();
                Storage::Tensors(Box::new(tensors.each_ref().map(copy)))
            }
            #[cfg(feature = "cuda")]
            Storage::Queue(cache) => Storage::Queue(cache.select(rows)),
        })
    }

    /// A copy that holds no memory but that of its own tokens, as a view may.
    pub fn detached(&self, ops: &Ops) -> Self {
        let all_rows: Vec<usize> = (0..self.tokens()).collect();
        self.select(&all_rows, ops)
    }
}
