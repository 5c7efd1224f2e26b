//! One layer's KV cache in `bf16`, which grows in place where room has been reserved.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cudarc::driver::result::memcpy_dtod_async;

use crate::gpu::cuda::buffer::CudaBuffer;
use crate::gpu::cuda::launch::Launch;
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

    /// A copy of the tokens at `rows`. Each run of adjacent rows takes two copies by the driver.
    pub fn select(&self, rows: &[usize]) -> Self {
        let queue = self.buffers.keys.queue();
        let copy = Self::empty(queue, rows.len(), self.buffers.width, 0);
        let mut copied_rows = 0;
        for run in rows.chunk_by(|&row, &next| row + 1 == next) {
            let source = self.narrow(run[0], run.len());
            let target = copy.narrow(copied_rows, run.len());
            copy_rows(&source.keys(), target.keys().buffer());
            copy_rows(&source.values(), target.values().buffer());
            copied_rows += run.len();
        }
        copy
    }
}

/// Has the driver copy contiguous rows to the start of `target`, which must have room for them.
fn copy_rows(rows: &CudaMatrix, target: &CudaBuffer) {
    let mut launch = Launch::new(target.queue());
    let from = launch.read(rows.buffer());
    let to = launch.write(target);
    let name = || "copy of a KV cache".to_owned();
    launch.submit(name, |_, stream| {
        // SAFETY: both buffers have that many bytes from these addresses on.
        Ok(unsafe { memcpy_dtod_async(to, from, rows.byte_len(), stream.raw()) }?)
    });
}
