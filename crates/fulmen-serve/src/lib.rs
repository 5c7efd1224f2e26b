//! The HTTP server. `docs/api.md` describes its routes.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod access;
mod app;
mod body;
mod connections;
mod error;
mod metrics;
mod queue;
mod routes;
mod worker;

use std::io;
use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fulmen_engine::{Decider, log, side_by_side};
use tokio::sync::mpsc;

use app::{App, Readiness};

/// How a server runs.
#[derive(Clone, Debug)]
pub struct Options {
    /// Every route but `/health` and the playground's files then needs it as a bearer token.
    pub api_key: Option<String>,
    /// The most requests that are being prepared, waiting or running.
    pub queue: usize,
    /// Waiting requests join a batch while it has no more tokens than this.
    pub batch_tokens: usize,
    /// The memory for the states of recent records, which the models share evenly.
    pub cache_bytes: usize,
    /// How long a request may wait for its answer.
    pub timeout: Option<Duration>,
    /// Where to log reads.
    pub read_log: Option<PathBuf>,
    /// Whether the model's self-checks and probes are run.
    pub self_check: bool,
    /// Whether each request gets a line on standard error.
    pub access_log: bool,
}

/// Listens at once, answers 503 while `load` runs and the models warm up, and then serves until Ctrl-C or
/// SIGTERM. If a GPU has a permanent fault, it ends with that as its error, so that a supervisor can start it again.
/// The first model is the default one.
pub fn serve(
    listener: TcpListener,
    options: Options,
    load: impl FnOnce() -> Result<Vec<Decider>, String> + Send + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (address, app) = (listener.local_addr()?, Arc::new(App::new(options)));
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        let signals = connections::Signals::new()?;
        let (stop, mut stopped) = mpsc::unbounded_channel();
        let engine = app.clone();
        std::thread::spawn(move || match load().and_then(|deciders| engine.start(deciders)) {
            Ok(Readiness::Ready(models)) => {
                log(format_args!("serving {} at http://{address} (open it for the playground; Ctrl-C stops it)", models.names().join(", ")));
                side_by_side(0..models.0[0].decider.engines.len(), |replica| {
                    _ = catch_unwind(AssertUnwindSafe(|| worker::run(&engine, replica)));
                    _ = stop.send(error::CRASHED.into());
                });
            }
            Ok(Readiness::Broken(reason)) => {
                log(format_args!("error: {reason}\nevery request to http://{address} gets 503; --no-self-check serves anyway"));
                // The server stays up to say so.
                std::mem::forget(stop);
            }
            Err(reason) => _ = stop.send(reason),
        });
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let serving = connections::accept(listener, routes::router(app.clone()), signals, app.device_fault.wait());
        tokio::select! {
            () = serving => app.device_fault.get().map_or(Ok(()), |cause| Err(io::Error::other(cause.clone()))),
            reason = stopped.recv() => Err(io::Error::other(reason.unwrap_or(error::CRASHED.into()))),
        }
    });
    app.access_log.flush();
    // Work that nobody waits for any more must not delay the exit.
    runtime.shutdown_background();
    outcome
}
