//! Keys or values that grow in place, so that a long prompt's passes do not each copy all that came before.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use burn::tensor::{DType, Tensor};

use super::buffer::Buffer;
use super::join::place;

/// A buffer with room for more rows. Rows are written once and never change, so any number of states can share it.
#[derive(Debug)]
pub struct Reservation {
    buffer: Buffer,
    filled_rows: AtomicUsize,
}

impl Reservation {
    /// Room for at least `capacity` rows that holds `parts`, one after another.
    pub fn holding(parts: &[Tensor<2>], capacity: usize) -> Arc<Self> {
        let parts = Vec::from_iter(parts.iter().map(Buffer::of));
        let width = parts[0].dims()[1];
        let rows: usize = parts.iter().map(|part| part.dims()[0]).sum();
        let buffer = parts[0].blank_for_keys([capacity.max(rows), width]);
        let mut start = 0;
        for part in &parts {
            place(part, &buffer, start);
            start += part.count();
        }
        Arc::new(Self {
            buffer,
            filled_rows: rows.into(),
        })
    }

    /// Writes `later` after the first `rows` rows, and says whether it could. It cannot if there is no room, or if
    /// another continuation of those rows has taken the place.
    pub fn try_append(&self, rows: usize, later: &Tensor<2>) -> bool {
        let [capacity, width] = self.buffer.dims();
        let end = rows + later.dims()[0];
        let is_claimed = end <= capacity
            && self
                .filled_rows
                .compare_exchange(rows, end, Ordering::Relaxed, Ordering::Relaxed)
                .is_ok();
        if is_claimed {
            place(&Buffer::of(later), &self.buffer, rows * width);
        }
        is_claimed
    }

    /// A view of the first `rows` rows.
    pub fn first_rows(&self, rows: usize) -> Tensor<2> {
        self.buffer
            .viewed([rows, self.buffer.dims()[1]], DType::F32)
            .tensor()
    }
}
