//! The bounded queue in which requests wait for a worker, and the rule that forms their batches.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;

use fulmen_decision::{Inquiry, Response, Usage};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::api_error::ApiError;
use crate::models::ServedModel;
use crate::request_id::RequestId;

/// A request that is tokenized and waits for the model.
pub struct QueuedRequest {
    pub id: RequestId,
    pub model: Arc<ServedModel>,
    /// The request's prompts. The worker stores their logits here too.
    pub inquiry: Inquiry,
    pub queued_at: Instant,
    /// The channel for the answer. It is closed once the client has disconnected or timed out.
    pub reply: oneshot::Sender<Result<Response, ApiError>>,
}

impl QueuedRequest {
    /// Counts the tokens that the model must process for the prompts that have no logits yet.
    pub fn pending_tokens(&self) -> usize {
        let prompts = self
            .inquiry
            .pending()
            .map(|prompt| prompt.token_ids.as_slice());
        Usage::processed(self.inquiry.attention_mode, prompts)
    }

    /// Returns how much of a batch's token budget this request uses.
    fn batch_cost(&self) -> usize {
        // A request that generates text runs alone, or the rest of its batch would wait for it.
        if self.inquiry.is_generating() {
            usize::MAX
        } else {
            self.pending_tokens()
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
        let costs = waiting
            .iter()
            .map(|request| (Arc::as_ptr(&request.model), request.batch_cost()));
        let chosen = plan_batch(costs, token_budget);
        // Remove from the back, so that the other chosen indices stay valid.
        let mut batch: Vec<QueuedRequest> = chosen
            .into_iter()
            .rev()
            .filter_map(|index| waiting.remove(index))
            .collect();
        batch.reverse();
        batch
    }
}

/// Chooses the next batch from each waiting request's `(model, tokens)`, and returns its indices.
///
/// The batch always has the oldest request. Later requests for the same model join it in order,
/// until one would exceed `token_budget`.
fn plan_batch<M: PartialEq>(
    requests: impl Iterator<Item = (M, usize)>,
    token_budget: usize,
) -> Vec<usize> {
    let mut requests = requests.enumerate();
    let Some((oldest, (batch_model, mut batch_tokens))) = requests.next() else {
        return Vec::new();
    };
    let mut chosen = vec![oldest];
    for (index, (model, tokens)) in requests {
        if model != batch_model {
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
