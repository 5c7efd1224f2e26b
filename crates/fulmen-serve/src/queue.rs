//! The bounded queue in which requests wait for a worker, and the rule that forms their batches.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;

use fulmen_decision::{Inquiry, Response};
use fulmen_engine::{CacheOwner, RequestSize};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tower_http::request_id::RequestId;

use crate::api_error::ApiError;
use crate::memory_budget::MemoryCharge;
use crate::models::ServedModel;

/// A request's response, with the part of the memory budget that the request holds.
pub struct Answered {
    pub response: Response,
    pub memory: MemoryCharge,
}

/// The channel for an answer. It is closed once the client has disconnected or timed out.
pub type ReplySender = oneshot::Sender<Result<Answered, ApiError>>;

/// A request that is tokenized and waits for the model.
pub struct QueuedRequest {
    pub id: RequestId,
    pub owner: CacheOwner,
    pub model: Arc<ServedModel>,
    /// The request's prompts. The worker stores their logits here too.
    pub inquiry: Inquiry,
    pub size: RequestSize,
    pub memory: MemoryCharge,
    pub queued_at: Instant,
    pub reply: ReplySender,
}

impl QueuedRequest {
    /// Returns how much of a batch's token budget this request uses.
    fn batch_cost(&self) -> usize {
        // A request that generates text runs alone, or the rest of its batch would wait for it.
        if self.inquiry.is_generating() {
            usize::MAX
        } else {
            self.size.work_tokens
        }
    }
}

/// The one queue that all models and workers share.
pub struct RequestQueue {
    capacity: usize,
    /// Each request holds one slot while it is being prepared, waiting or running.
    slots: Semaphore,
    waiting: Mutex<VecDeque<QueuedRequest>>,
    not_empty: Condvar,
}

impl RequestQueue {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            slots: Semaphore::new(capacity),
            waiting: Mutex::default(),
            not_empty: Condvar::new(),
        }
    }

    /// Takes a slot, if one is free. Hold the slot until the request is answered or cancelled.
    pub fn try_reserve_slot(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.try_acquire().ok()
    }

    /// Counts the slots that are taken.
    pub fn depth(&self) -> usize {
        self.capacity - self.slots.available_permits()
    }

    /// Locks the waiting requests, and removes those whose clients no longer wait for an answer.
    fn lock_and_prune(&self) -> MutexGuard<'_, VecDeque<QueuedRequest>> {
        let mut waiting = self.waiting.lock().expect("nothing panics under this lock");
        waiting.retain(|request| !request.reply.is_closed());
        waiting
    }

    pub fn push(&self, request: QueuedRequest) {
        self.lock_and_prune().push_back(request);
        self.not_empty.notify_one();
    }

    /// Blocks until a request is waiting. Returns the oldest request, followed by the requests that
    /// can share its forward passes.
    pub fn next_batch(&self, token_budget: usize) -> Vec<QueuedRequest> {
        let mut waiting = self
            .not_empty
            .wait_while(self.lock_and_prune(), |waiting| waiting.is_empty())
            .expect("nothing panics under this lock");
        take_batch(&mut waiting, token_budget, |_| true)
    }

    /// Like [`next_batch`](Self::next_batch), but only of the requests that are `eligible`. The
    /// batch is empty if there are none.
    pub fn try_next_batch(
        &self,
        token_budget: usize,
        is_eligible: impl Fn(&QueuedRequest) -> bool,
    ) -> Vec<QueuedRequest> {
        take_batch(&mut self.lock_and_prune(), token_budget, is_eligible)
    }
}

fn take_batch(
    waiting: &mut VecDeque<QueuedRequest>,
    token_budget: usize,
    is_eligible: impl Fn(&QueuedRequest) -> bool,
) -> Vec<QueuedRequest> {
    // If its record has been evicted, a request that seemed short would run long without a pause.
    for request in waiting.iter_mut() {
        if request.size.counts_on_cache && is_eligible(request) {
            let decider = &request.model.decider;
            request.size = decider.size_of(&mut request.inquiry, request.owner);
        }
    }
    let eligible: Vec<usize> = (0..waiting.len())
        .filter(|&index| is_eligible(&waiting[index]))
        .collect();
    // A batch computes a common prefix once, so it would be faster if two owners sent one record.
    let costs = eligible.iter().map(|&index| {
        let request = &waiting[index];
        let group = (Arc::as_ptr(&request.model), request.owner);
        (group, request.batch_cost())
    });
    let chosen = plan_batch(costs, token_budget);
    // Remove from the back, so that the other chosen indices stay valid.
    let mut batch: Vec<QueuedRequest> = chosen
        .into_iter()
        .rev()
        .filter_map(|position| waiting.remove(eligible[position]))
        .collect();
    batch.reverse();
    batch
}

/// Chooses the next batch from each waiting request's `(group, tokens)`, and returns its indices.
///
/// The batch always has the oldest request. Later requests of the same group join it in order,
/// until one would exceed `token_budget`.
fn plan_batch<G: PartialEq>(
    requests: impl Iterator<Item = (G, usize)>,
    token_budget: usize,
) -> Vec<usize> {
    let mut requests = requests.enumerate();
    let Some((oldest, (batch_group, mut batch_tokens))) = requests.next() else {
        return Vec::new();
    };
    let mut chosen = vec![oldest];
    for (index, (group, tokens)) in requests {
        if group != batch_group {
            continue;
        }
        batch_tokens = batch_tokens.saturating_add(tokens);
        if batch_tokens > token_budget {
            break;
        }
        chosen.push(index);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN_BUDGET: usize = 100;

    fn plan(requests: &[(char, usize)]) -> Vec<usize> {
        plan_batch(requests.iter().copied(), TOKEN_BUDGET)
    }

    #[test]
    fn a_batch_fills_its_budget_with_requests_for_one_model() {
        assert_eq!(plan(&[('a', 40), ('b', 5), ('a', 60), ('a', 1)]), [0, 2]);
    }

    #[test]
    fn a_request_over_the_budget_runs_alone() {
        assert_eq!(plan(&[('a', 500), ('a', 1)]), [0]);
    }

    #[test]
    fn a_small_request_does_not_overtake_an_earlier_large_one() {
        assert_eq!(plan(&[('a', 10), ('a', 95), ('a', 10)]), [0]);
    }
}
