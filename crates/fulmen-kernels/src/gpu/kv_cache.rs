//! A KV cache buffer that grows in place, so that each forward pass over a long prompt does not
//! copy all earlier keys and values.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::tensor::{DType, Tensor};

use super::buffer::GpuBuffer;
use super::cat::copy_into;

/// One layer's keys or values, with a row for each token and room for more rows.
///
/// Rows are written once and never change, so any number of caches can share the buffer.
#[derive(Debug)]
pub struct KvCacheBuffer {
    /// `[capacity, kv_heads × head_dim]`
    buffer: GpuBuffer,
    filled_rows: AtomicUsize,
}

impl KvCacheBuffer {
    /// Allocates at least `capacity` rows, and copies `parts` to their start, one after another.
    pub fn from_parts(parts: &[Tensor<2>], capacity: usize) -> Arc<Self> {
        let parts: Vec<GpuBuffer> = parts.iter().map(GpuBuffer::from_tensor).collect();
        let width = parts[0].dims()[1];
        let rows: usize = parts.iter().map(|part| part.dims()[0]).sum();
        let buffer = parts[0].new_empty_for_kv_cache([capacity.max(rows), width]);
        let mut start = 0;
        for part in &parts {
            copy_into(part, &buffer, start);
            start += part.num_elements();
        }
        Arc::new(Self {
            buffer,
            filled_rows: rows.into(),
        })
    }

    /// Writes `new_rows` after the first `rows` rows. Returns `false` if there is no room, or if
    /// another continuation of those rows has already written there.
    pub fn try_append(&self, rows: usize, new_rows: &Tensor<2>) -> bool {
        let [capacity, width] = self.buffer.dims();
        let end = rows + new_rows.dims()[0];
        let is_claimed = end <= capacity
            && self
                .filled_rows
                .compare_exchange(rows, end, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok();
        if is_claimed {
            copy_into(
                &GpuBuffer::from_tensor(new_rows),
                &self.buffer,
                rows * width,
            );
        }
        is_claimed
    }

    /// A view of the first `rows` rows.
    pub fn first_rows(&self, rows: usize) -> Tensor<2> {
        let [_, width] = self.buffer.dims();
        self.buffer.view([rows, width], DType::F32).to_tensor()
    }
}
