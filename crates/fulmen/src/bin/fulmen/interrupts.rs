//! Ctrl-C and SIGTERM as a request to stop at the next good moment.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::{SigId, flag, low_level};

/// A handler cannot be taken away again, so these stand in for the default action.
static DEFAULTS: Mutex<Vec<SigId>> = Mutex::new(Vec::new());

/// Runs `work`, which can ask whether a signal has come. A second signal ends the process, as does any afterwards.
pub fn deferred<T>(work: impl FnOnce(&(dyn Fn() -> bool + Sync)) -> T) -> io::Result<T> {
    let has_come = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        DEFAULTS
            .lock()
            .expect("nothing panics under this lock")
            .push(flag::register_conditional_default(signal, has_come.clone())?);
        flag::register(signal, has_come.clone())?;
    }
    let result = work(&|| has_come.load(Ordering::SeqCst));
    has_come.store(true, Ordering::SeqCst);
    Ok(result)
}

/// Leaves the signals to the server's own handlers.
pub fn hand_over() {
    DEFAULTS
        .lock()
        .expect("nothing panics under this lock")
        .drain(..)
        .for_each(|id| _ = low_level::unregister(id));
}
