//! Stops a command without ending the process.
//!
//! Every long loop reports to a [`Progress`](crate::Progress). After a request to stop, the next
//! report unwinds the stack as a panic would, but silently. Staged files are then deleted as they
//! are dropped. No report may be made under a lock, which the unwinding would poison.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

static IS_STOP_REQUESTED: AtomicBool = AtomicBool::new(false);
/// How many calls of [`with_deferred_stop`] are running.
static DEFERRALS: AtomicUsize = AtomicUsize::new(0);

/// The payload with which a stopped command unwinds. The host catches it.
pub struct Stopped;

/// Asks the running command to stop, or withdraws that request before the next command.
pub fn set_stop_requested(is_requested: bool) {
    IS_STOP_REQUESTED.store(is_requested, Ordering::SeqCst);
}

/// Whether the host has asked the running command to stop.
pub fn is_stop_requested() -> bool {
    IS_STOP_REQUESTED.load(Ordering::SeqCst)
}

/// Runs `work`, which checks [`is_stop_requested`] itself so that it can save its state first.
pub fn with_deferred_stop<T>(work: impl FnOnce() -> T) -> T {
    struct Deferral;
    impl Drop for Deferral {
        fn drop(&mut self) {
            DEFERRALS.fetch_sub(1, Ordering::SeqCst);
        }
    }

    DEFERRALS.fetch_add(1, Ordering::SeqCst);
    let _deferral = Deferral;
    work()
}

pub(crate) fn unwind_if_stopped() {
    // A writer can report progress as it is dropped, and a second unwinding would abort.
    if is_stop_requested() && DEFERRALS.load(Ordering::SeqCst) == 0 && !thread::panicking() {
        resume_unwind(Box::new(Stopped));
    }
}
