//! Ctrl-C and SIGTERM. They end the process without leaving half a file, unless someone has asked to be told instead.

use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

/// How many more signals are left to someone else.
static SPARED: AtomicUsize = AtomicUsize::new(0);
/// The latest signal, or 0.
static LATEST: AtomicI32 = AtomicI32::new(0);
static ENDING: Mutex<()> = Mutex::new(());

/// Starts to watch for the signals.
pub fn watch() -> io::Result<()> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    thread::spawn(move || {
        for signal in &mut signals {
            LATEST.store(signal, Ordering::SeqCst);
            if SPARED
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| {
                    left.checked_sub(1)
                })
                .is_err()
            {
                obey();
            }
        }
    });
    Ok(())
}

/// Ends the process if a signal has come, such as one that [`deferred`] work was too near its end to act on.
pub fn obey() {
    let signal @ 1.. = LATEST.load(Ordering::SeqCst) else {
        return;
    };
    let _ending = wait_for_ending();
    fulmen_formats::abandon_staging();
    fulmen_engine::log("interrupted");
    // A container's first process is immune to its own signals.
    if std::process::id() > 1 {
        _ = emulate_default_handler(signal);
    }
    std::process::exit(128 + signal);
}

/// It never returns once a signal is ending the process, so the errors of abandoned work go unreported.
pub fn wait_for_ending() -> MutexGuard<'static, ()> {
    ENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work`, which can ask whether a signal has come. A second signal ends the process, as does any afterwards.
pub fn deferred<T>(work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> T) -> T {
    SPARED.store(1, Ordering::SeqCst);
    let result = work(&|| LATEST.load(Ordering::SeqCst) > 0);
    SPARED.store(0, Ordering::SeqCst);
    result
}

/// Leaves the signals to the server's own handlers.
pub fn hand_over() {
    SPARED.store(usize::MAX, Ordering::SeqCst);
}
