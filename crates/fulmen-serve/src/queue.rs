//! The one bounded queue in which requests wait for the model, and the batches that leave it.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Instant;

use fulmen_decision::{Inquiry, Response, Usage};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use crate::access::RequestId;
use crate::app::Model;
use crate::error::ServeError;

pub struct Job {
    pub id: RequestId,
    pub model: Arc<Model>,
    pub inquiry: Inquiry,
    pub queued: Instant,
    /// Closed once the caller has left or timed out.
    pub reply: oneshot::Sender<Result<Response, ServeError>>,
}

impl Job {
    pub fn tokens(&self) -> usize {
        Usage::processed(
            self.inquiry.attention_mode,
            self.inquiry
                .pending()
                .map(|prompt| prompt.token_ids.as_slice()),
        )
    }
}

pub struct Queue {
    capacity: usize,
    places: Semaphore,
    waiting: Mutex<VecDeque<Job>>,
    arrival: Condvar,
}

impl Queue {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            places: Semaphore::new(capacity),
            waiting: Mutex::default(),
            arrival: Condvar::new(),
        }
    }

    /// A place, if there is one. It is held until the request is answered or given up.
    pub fn reserve(&self) -> Option<SemaphorePermit<'_>> {
        self.places.try_acquire().ok()
    }

    /// How many places are taken.
    pub fn depth(&self) -> usize {
        self.capacity - self.places.available_permits()
    }

    /// The jobs that somebody still waits for.
    fn wanted(&self) -> MutexGuard<'_, VecDeque<Job>> {
        let mut waiting = self.waiting.lock().expect("nothing panics under this lock");
        waiting.retain(|job| !job.reply.is_closed());
        waiting
    }

    pub fn push(&self, job: Job) {
        self.wanted().push_back(job);
        self.arrival.notify_one();
    }

    /// Waits for a job, and takes it with those that can share its passes.
    pub fn next_batch(&self, budget: usize) -> Vec<Job> {
        let mut waiting = self
            .arrival
            .wait_while(self.wanted(), |waiting| waiting.is_empty())
            .expect("nothing panics under this lock");
        // One that generates goes alone, or its neighbours' answers would wait for it.
        let cost = |job: &Job| {
            if job.inquiry.is_generating() {
                usize::MAX
            } else {
                job.tokens()
            }
        };
        let chosen = plan_batch(
            waiting
                .iter()
                .map(|job| (Arc::as_ptr(&job.model), cost(job))),
            budget,
        );
        let mut batch =
            Vec::from_iter(chosen.into_iter().rev().filter_map(|at| waiting.remove(at)));
        batch.reverse();
        batch
    }
}

/// Given each job's model and tokens, the oldest job and the next ones for its model, until one does not fit.
fn plan_batch<M: PartialEq>(jobs: impl Iterator<Item = (M, usize)>, budget: usize) -> Vec<usize> {
    let mut jobs = jobs.enumerate();
    let Some((first, (model, mut total))) = jobs.next() else {
        return Vec::new();
    };
    let fitting = jobs
        .filter(|(_, (other, _))| *other == model)
        .take_while(|(_, (_, tokens))| {
            total = total.saturating_add(*tokens);
            total <= budget
        });
    [first]
        .into_iter()
        .chain(fitting.map(|(at, _)| at))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_keeps_to_one_model_its_budget_and_the_order_of_arrival() {
        let plan = |jobs: &[(char, usize)]| plan_batch(jobs.iter().copied(), 100);
        assert_eq!(plan(&[('a', 40), ('b', 5), ('a', 60), ('a', 1)]), [0, 2]);
        assert_eq!(plan(&[('a', 500), ('a', 1)]), [0]);
        assert_eq!(plan(&[('a', 10), ('a', 95), ('a', 10)]), [0]);
    }
}
