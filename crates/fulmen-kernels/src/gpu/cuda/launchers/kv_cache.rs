//! One layer's KV cache in `bf16`, which grows in place where room has been reserved.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::matrix::{CudaMatrix, Element};
use crate::gpu::cuda::queue::CudaQueue;

/// Rows are written once and never change, so any number of caches can share the buffers.
#[derive(Debug)]
struct KvBuffers {
    /// `[capacity, width]`
    keys: CudaBuffer,
    /// `[capacity, width]`
    values: CudaBuffer,
    width: usize,
    capacity: usize,
    filled_rows: AtomicUsize,
}

/// The keys and the values of some consecutive tokens. Clones share the memory.
#[derive(Clone, Debug)]
pub struct CudaKvCache {
    buffers: Arc<KvBuffers>,
    rows: Range<usize>,
}

impl CudaKvCache {
    /// A cache of `rows` uninitialized rows, with room for at least `capacity`.
    pub(super) fn empty(
        queue: &'static CudaQueue,
        rows: usize,
        width: usize,
        capacity: usize,
    ) -> Self {
        let capacity = capacity.max(rows);
        let bytes = capacity * width * Element::Bf16.bytes();
        let buffers = KvBuffers {
            keys: queue.allocate(bytes),
            values: queue.allocate(bytes),
            width,
            capacity,
            filled_rows: rows.into(),
        };
        Self {
            buffers: Arc::new(buffers),
            rows: 0..rows,
        }
    }

    /// This cache with `count` more rows, which are uninitialized. Returns `None` if there is no
    /// room, or if another continuation of the cache has already taken those rows.
    pub(super) fn try_extend(&self, count: usize) -> Option<Self> {
        let end = self.rows.end + count;
        let filled_rows = &self.buffers.filled_rows;
        let is_claimed = end <= self.buffers.capacity
            && filled_rows
                .compare_exchange(self.rows.end, end, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok();
        is_claimed.then(|| Self {
            buffers: Arc::clone(&self.buffers),
            rows: self.rows.start..end,
        })
    }

    pub fn tokens(&self) -> usize {
        self.rows.len()
    }

    /// A view of the `len` tokens from `start` on.
    pub fn narrow(&self, start: usize, len: usize) -> Self {
        assert!(start + len <= self.tokens());
        let first_row = self.rows.start + start;
        Self {
            buffers: Arc::clone(&self.buffers),
            rows: first_row..first_row + len,
        }
    }

    /// `[tokens, kv_heads × head_dim]`
    pub fn keys(&self) -> CudaMatrix {
        self.rows_of(&self.buffers.keys)
    }

    /// `[tokens, kv_heads × head_dim]`
    pub fn values(&self) -> CudaMatrix {
        self.rows_of(&self.buffers.values)
    }

    fn rows_of(&self, buffer: &CudaBuffer) -> CudaMatrix {
        let width = self.buffers.width;
        let rows = buffer.skip(self.rows.start * width * Element::Bf16.bytes());
        CudaMatrix::new(rows, [self.tokens(), width], Element::Bf16)
    }

    /// A copy that holds no memory but that of its own rows.
    pub fn detached(&self) -> Self {
        let buffers = KvBuffers {
            keys: self.keys().copied(Element::Bf16).buffer().clone(),
            values: self.values().copied(Element::Bf16).buffer().clone(),
            width: self.buffers.width,
            capacity: self.tokens(),
            filled_rows: self.tokens().into(),
        };
        Self {
            buffers: Arc::new(buffers),
            rows: 0..self.tokens(),
        }
    }
}
