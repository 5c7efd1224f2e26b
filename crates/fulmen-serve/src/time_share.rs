//! When a running batch pauses for smaller requests, and for which.
//!
//! Requests start in the order of their arrival. Between two of its steps, a batch may pause while
//! much smaller requests run, and those may pause in turn. The rules here keep a small request's
//! wait near a second, and keep a large one moving under any load.

use std::time::Duration;

use fulmen_engine::RequestSize;

/// A request may pause a batch whose largest request has this many times its work. So requests of
/// similar size never pause each other, and pauses nest only a few deep.
const MIN_WORK_RATIO: usize = 4;
/// After a pause, the batch runs this many times as long before the next, up to [`LONGEST_TURN`].
const RUN_TIME_PER_PAUSE: u32 = 8;
/// Neither side keeps the other waiting for much longer than this.
pub const LONGEST_TURN: Duration = Duration::from_secs(1);

/// How long a batch runs undisturbed after a `pause`, of which short requests took `short_time`.
/// Those pause it even when it is behind, and on a slow device each takes many seconds. So it gets
/// their time back, or a stream of them would starve it.
pub fn run_time_after(pause: Duration, short_time: Duration) -> Duration {
    (RUN_TIME_PER_PAUSE * pause)
        .min(LONGEST_TURN)
        .max(short_time)
}

/// A batch that has started.
pub struct RunningBatch {
    /// The work of its largest request.
    pub work_tokens: usize,
    /// The memory that it and the batches that are paused for it leave to others.
    pub free_memory_tokens: usize,
    /// The time since it started.
    pub elapsed: Duration,
    /// How much of that time it has been paused.
    pub paused: Duration,
}

impl RunningBatch {
    /// Whether the batch pauses for a request of this size. A request within `short_tokens` takes
    /// little time. A larger one may take minutes, so it must leave the batch half of all the time.
    pub fn pauses_for(&self, request: RequestSize, short_tokens: usize) -> bool {
        let is_much_smaller = MIN_WORK_RATIO * request.work_tokens <= self.work_tokens;
        let has_had_its_share = 2 * self.paused <= self.elapsed;
        is_much_smaller
            && request.memory_tokens <= self.free_memory_tokens
            && (request.work_tokens <= short_tokens || has_had_its_share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHORT_TOKENS: usize = 1000;

    /// Whether a batch of 8,000 tokens, ten seconds after its start, pauses for a request.
    fn pauses(paused_seconds: u64, work_tokens: usize, memory_tokens: usize) -> bool {
        let batch = RunningBatch {
            work_tokens: 8000,
            free_memory_tokens: 1500,
            elapsed: Duration::from_secs(10),
            paused: Duration::from_secs(paused_seconds),
        };
        let request = RequestSize {
            work_tokens,
            memory_tokens,
            counts_on_cache: false,
        };
        batch.pauses_for(request, SHORT_TOKENS)
    }

    #[test]
    fn only_a_much_smaller_request_that_fits_pauses_a_batch() {
        assert!(pauses(0, 2000, 1500));
        assert!(!pauses(0, 2001, 1500));
        assert!(!pauses(0, 2000, 1501));
    }

    #[test]
    fn a_batch_gets_back_the_time_of_short_requests_but_not_that_of_large_ones() {
        let run_time = |pause, short_time| {
            let [pause, short_time] = [pause, short_time].map(Duration::from_millis);
            run_time_after(pause, short_time).as_millis()
        };
        assert_eq!(run_time(50, 50), 400);
        assert_eq!(run_time(20_000, 20_000), 20_000);
        assert_eq!(run_time(20_000, 0), 1000);
    }

    #[test]
    fn a_batch_that_is_behind_pauses_for_short_requests_alone() {
        assert!(pauses(6, 1000, 100));
        assert!(!pauses(6, 1001, 100));
        assert!(pauses(5, 1001, 100));
    }
}
