//! The one budget for the memory of all requests: their bodies as those arrive, their prompts while
//! they wait and run, and their responses until those have been sent.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::api_error::ApiError;

/// Only requests up to this size may use the last eighth of the budget, so that large uploads
/// cannot keep them out.
const SMALL_REQUEST_BYTES: usize = 256 << 10;

/// How much memory requests may take, and how much they do.
pub struct MemoryBudget {
    limit: usize,
    used: AtomicUsize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        let used = AtomicUsize::new(0);
        Arc::new(Self { limit, used })
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// A charge of nothing, for a new request.
    pub fn new_charge(self: &Arc<Self>) -> MemoryCharge {
        MemoryCharge {
            budget: self.clone(),
            bytes: 0,
        }
    }

    /// Fails if a new request of this size would not fit now.
    pub fn check_room(self: &Arc<Self>, bytes: usize) -> Result<(), ApiError> {
        self.new_charge().try_set(bytes)
    }
}

/// One request's part of the budget, which is given back when this is dropped.
pub struct MemoryCharge {
    budget: Arc<MemoryBudget>,
    bytes: usize,
}

impl MemoryCharge {
    /// Changes the charge, unless it would grow past the budget.
    pub fn try_set(&mut self, bytes: usize) -> Result<(), ApiError> {
        let limit = self.budget.limit;
        // A request that is larger than the budget must not be told for ever to try again. It
        // counts as most of the budget, and so gets in when the server is nearly idle.
        let counted = bytes.min(limit / 4 * 3);
        let ceiling = match bytes {
            ..=SMALL_REQUEST_BYTES => limit,
            _ => limit / 8 * 7,
        };
        let update = |used: usize| {
            let new_used = used - self.bytes + counted;
            (counted <= self.bytes || new_used <= ceiling).then_some(new_used)
        };
        self.budget
            .used
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, update)
            .map_err(|_| ApiError::NoMemory)?;
        self.bytes = counted;
        Ok(())
    }

    /// Changes the charge whatever the budget, for memory that can no longer be refused.
    pub fn set(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Ordering::Relaxed);
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_requests_leave_room_for_small_ones() {
        let budget = MemoryBudget::new(8 * MIB);
        let mut charges = [(); 2].map(|()| budget.new_charge());
        charges[0].try_set(4 * MIB).unwrap();
        charges[1].try_set(3 * MIB).unwrap();
        assert!(charges[1].try_set(3 * MIB + 1).is_err());
        assert!(budget.check_room(SMALL_REQUEST_BYTES + 1).is_err());
        budget.check_room(SMALL_REQUEST_BYTES).unwrap();
        assert_eq!(budget.used_bytes(), 7 * MIB);
        drop(charges);
        assert_eq!(budget.used_bytes(), 0);
    }

    #[test]
    fn a_request_over_the_budget_gets_in_alone() {
        let budget = MemoryBudget::new(8 * MIB);
        let mut first = budget.new_charge();
        first.try_set(100 * MIB).unwrap();
        assert!(budget.check_room(100 * MIB).is_err());
    }
}
