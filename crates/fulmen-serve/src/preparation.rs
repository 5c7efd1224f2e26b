//! Limits how many requests are parsed and tokenized at once, without letting slow ones hold up the
//! others.
//!
//! Every request starts in the *quick lane*. One that is large, or turns out to be slow, moves to
//! the *slow lane*, where it waits only for others of its kind.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// The requests in each lane. More would only take CPU time from the model and from `/health`, and
/// the index of a long record takes many times the memory of its text.
const LANE_WIDTH: usize = 4;
const MAX_QUICK_BYTES: usize = 256 << 10;
const MAX_QUICK_TIME: Duration = Duration::from_millis(250);

/// The two lanes of a server.
pub struct PreparationLanes {
    quick: Arc<Semaphore>,
    slow: Arc<Semaphore>,
}

impl PreparationLanes {
    pub fn new() -> Self {
        Self {
            quick: Arc::new(Semaphore::new(LANE_WIDTH)),
            slow: Arc::new(Semaphore::new(LANE_WIDTH)),
        }
    }

    /// Waits for a place in the quick lane. The work is wanted while `caller` has a receiver.
    pub async fn enter(&self, caller: watch::Sender<()>) -> PreparationTurn {
        let permit = self.quick.clone().acquire_owned().await;
        PreparationTurn {
            quick_permit: RefCell::new(permit.ok()),
            slow_permit: RefCell::new(None),
            slow_lane: self.slow.clone(),
            started: Instant::now(),
            caller,
        }
    }
}

/// One request's place in either lane. Its methods may block the thread.
pub struct PreparationTurn {
    quick_permit: RefCell<Option<OwnedSemaphorePermit>>,
    slow_permit: RefCell<Option<OwnedSemaphorePermit>>,
    slow_lane: Arc<Semaphore>,
    started: Instant,
    caller: watch::Sender<()>,
}

impl PreparationTurn {
    /// Like [`next_step`](Self::next_step), before a step that goes through this many bytes.
    pub fn next_step_of(&self, bytes: usize) -> bool {
        if bytes > MAX_QUICK_BYTES {
            self.move_to_slow_lane();
        }
        self.next_step()
    }

    /// Waits until the work may take another step, and returns whether it is still wanted.
    pub fn next_step(&self) -> bool {
        if self.started.elapsed() > MAX_QUICK_TIME {
            self.move_to_slow_lane();
        }
        !self.caller.is_closed()
    }

    fn move_to_slow_lane(&self) {
        if self.quick_permit.take().is_none() {
            return;
        }
        let permit = Handle::current().block_on(async {
            tokio::select! {
                permit = self.slow_lane.clone().acquire_owned() => permit.ok(),
                () = self.caller.closed() => None,
            }
        });
        self.slow_permit.replace(permit);
    }
}
