//! Handles Ctrl-C and SIGTERM.
//!
//! By default a signal deletes any half-written output and ends the process. Training defers the
//! first signal so that it can save a checkpoint, and the server handles all signals itself.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use fulmen_data::host::{is_stop_requested, with_deferred_stop};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// The value of [`LAST_SIGNAL`] until a signal arrives. Real signal numbers are positive.
const NO_SIGNAL: i32 = 0;
/// By convention, a process that a signal ends exits with this number plus the signal's.
const SIGNAL_EXIT_CODE_BASE: i32 = 128;
/// The id of the first process of a system or a container.
const INIT_PROCESS_ID: u32 = 1;

/// How many more signals are only recorded, instead of ending the process.
static SIGNALS_TO_DEFER: AtomicUsize = AtomicUsize::new(0);
/// The number of the most recent signal.
static LAST_SIGNAL: AtomicI32 = AtomicI32::new(NO_SIGNAL);
/// Held by the thread that is ending the process because of a signal.
static EXIT_LOCK: Mutex<()> = Mutex::new(());

/// Starts the thread that handles the signals.
pub fn install_handler() -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::spawn(move || {
        for signal in &mut signals {
            LAST_SIGNAL.store(signal, Ordering::SeqCst);
            let is_deferred = SIGNALS_TO_DEFER
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |count| {
                    count.checked_sub(1)
                })
                .is_ok();
            if !is_deferred {
                exit_if_interrupted();
            }
        }
    });
    Ok(())
}

/// Ends the process if a signal has arrived. Call this after [`with_deferred_signal`] if more work
/// follows, because the signal may have come too late for that function's `work` to notice.
pub fn exit_if_interrupted() {
    let signal = LAST_SIGNAL.load(Ordering::SeqCst);
    if signal == NO_SIGNAL {
        return;
    }
    let _exit_guard = lock_exit();
    fulmen_formats::abandon_staging();
    tracing::info!("interrupted");
    // The first process of a container cannot be ended by a signal that it raises itself.
    if std::process::id() > INIT_PROCESS_ID {
        _ = emulate_default_handler(signal);
    }
    std::process::exit(SIGNAL_EXIT_CODE_BASE + signal);
}

/// Blocks for ever if a signal is ending the process, and otherwise returns at once. Deleting
/// half-written output makes the code that writes that output fail, and those errors should not be
/// printed.
pub fn block_if_exiting() {
    drop(lock_exit());
}

fn lock_exit() -> MutexGuard<'static, ()> {
    EXIT_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work`, and passes it a function that returns whether a signal has arrived.
///
/// The first signal during `work` is only recorded, so that `work` can stop cleanly. A second
/// signal ends the process, and so does any signal after `work` has returned. Inside Python, the
/// package's request to stop counts as the signal.
pub fn with_deferred_signal<T>(work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> T) -> T {
    SIGNALS_TO_DEFER.store(1, Ordering::SeqCst);
    let is_stopped = || LAST_SIGNAL.load(Ordering::SeqCst) != NO_SIGNAL || is_stop_requested();
    let result = with_deferred_stop(|| work(&is_stopped));
    SIGNALS_TO_DEFER.store(0, Ordering::SeqCst);
    result
}

/// Stops ending the process on signals. The server installs handlers of its own.
pub fn leave_signals_to_server() {
    SIGNALS_TO_DEFER.store(usize::MAX, Ordering::SeqCst);
}
