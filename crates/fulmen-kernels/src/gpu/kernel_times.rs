//! The time of each launch on the device's own clock, for profiling.
//!
//! If `FULMEN_KERNEL_TIMES` names a file, each launch appends a line to it: the kernel's name, a
//! tab, and its microseconds. The host then waits for every launch, so only the kernels' own times
//! are meaningful.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cubecl::logging::{LaunchObservation, LaunchObserver, TimingRequest};
use cubecl::profile::TimingMethod;

static LOG: OnceLock<File> = OnceLock::new();

struct TimeLogger;

impl LaunchObserver for TimeLogger {
    fn launched(&self, _kernel: &'static str) {}

    fn timing(&self) -> TimingRequest {
        TimingRequest::Resolved
    }

    fn timed(&self, kernel: &'static str, duration: Duration, _method: TimingMethod) {
        log_time(kernel, 1e6 * duration.as_secs_f64());
    }
}

/// Starts logging if `FULMEN_KERNEL_TIMES` is set.
pub fn start() -> io::Result<()> {
    let Some(path) = std::env::var_os("FULMEN_KERNEL_TIMES").filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let file = File::options().append(true).create(true).open(path)?;
    if LOG.set(file).is_ok() {
        // The observer is removed when its guard is dropped, and it should last as long as the
        // process.
        std::mem::forget(LaunchObservation::new(Arc::new(TimeLogger)));
    }
    Ok(())
}

/// Whether launches are being timed. CubeCL times only its own.
#[cfg(feature = "cuda")]
pub fn is_on() -> bool {
    LOG.get().is_some()
}

pub fn log_time(name: &str, microseconds: f64) {
    if let Some(mut file) = LOG.get() {
        // A failure to write the log is ignored, as it must not fail the work that is being timed.
        _ = file.write_all(format!("{name}\t{microseconds:.1}\n").as_bytes());
    }
}
