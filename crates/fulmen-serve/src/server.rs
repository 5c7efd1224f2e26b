//! Starts the server's threads, and waits until a signal or a failure stops the server.

use std::net::{SocketAddr, TcpListener};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use fulmen_engine::{Decider, map_on_threads};
use tokio::sync::mpsc::{self, UnboundedSender};

use crate::access_log::AccessLog;
use crate::app::AppState;
use crate::error::{ModelLoadError, ServerError};
use crate::models::StartupOutcome;
use crate::options::ServerOptions;
use crate::signals::StopSignals;
use crate::{connections, routes, worker};

/// With the default of 128, a burst of new connections makes other callers retry a second later.
const LISTEN_BACKLOG: i32 = 4096;
/// Besides a blocking thread for each request in the queue, these serve `/health` and reloads.
const SPARE_BLOCKING_THREADS: usize = 16;

/// Serves the models that `load` returns until Ctrl-C or SIGTERM. The first model is the default.
///
/// The server accepts connections at once, and answers 503 while `load` runs and the models warm
/// up. If a GPU has a permanent fault, this function returns the fault as its error, so that a
/// supervisor can restart the process.
pub fn serve(
    listener: TcpListener,
    options: ServerOptions,
    load: impl FnOnce() -> Result<Vec<Decider>, ModelLoadError> + Send + 'static,
) -> Result<(), ServerError> {
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    socket2::SockRef::from(&listener).listen(LISTEN_BACKLOG)?;
    let (access_log, log_flusher) = AccessLog::new(options.access_log);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .max_blocking_threads(options.queue_capacity + SPARE_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let app = Arc::new(AppState::new(options, access_log));
    let outcome = runtime.block_on(serve_until_stopped(&app, listener, address, load));
    drop(log_flusher);
    // Work that nobody waits for any more must not delay the exit.
    runtime.shutdown_background();
    outcome
}

/// Starts the models on a thread of their own, and handles connections until the server stops.
async fn serve_until_stopped(
    app: &Arc<AppState>,
    listener: TcpListener,
    address: SocketAddr,
    load: impl FnOnce() -> Result<Vec<Decider>, ModelLoadError> + Send + 'static,
) -> Result<(), ServerError> {
    let signals = StopSignals::new()?;
    let (error_sender, mut error_receiver) = mpsc::unbounded_channel();
    let model_app = app.clone();
    std::thread::spawn(move || load_and_run_models(&model_app, address, load, error_sender));

    let listener = tokio::net::TcpListener::from_std(listener)?;
    let router = routes::router(app.clone());
    let serving = connections::accept(app, listener, router, signals);
    tokio::select! {
        () = serving => match app.device_fault.get() {
            Some(fault) => Err(ServerError::Device(fault.clone())),
            None => Ok(()),
        },
        // The channel closes without a message if the model thread panics.
        error = error_receiver.recv() => Err(error.unwrap_or(ServerError::Crashed)),
    }
}

/// Loads and warms up the models, and then runs one worker for each replica (copy) of the weights.
/// An error that is sent to `error_sender` stops the server, and so does dropping `error_sender`.
fn load_and_run_models(
    app: &AppState,
    address: SocketAddr,
    load: impl FnOnce() -> Result<Vec<Decider>, ModelLoadError>,
    error_sender: UnboundedSender<ServerError>,
) {
    let startup = load()
        .map_err(ServerError::Load)
        .and_then(|deciders| app.start(deciders));
    match startup {
        Ok(StartupOutcome::Ready(models)) => {
            tracing::info!(
                "serving {} at http://{address} (open it for the playground; Ctrl-C stops it)",
                models.names().join(", ")
            );
            let replica_count = models.default_model().decider.engines.len();
            map_on_threads(0..replica_count, |replica| {
                // A worker loops for ever, so it only gets past this line by panicking.
                _ = catch_unwind(AssertUnwindSafe(|| worker::run(app, replica)));
                _ = error_sender.send(ServerError::Crashed);
            });
        }
        Ok(StartupOutcome::SelfCheckFailed(error)) => {
            let message = (app.options.describe_error)(&**error);
            tracing::error!(
                "{message}\n\
                 every request to http://{address} gets 503; --no-self-check serves anyway"
            );
            // Keep the channel open, so that the server stays up and reports the failed check.
            std::mem::forget(error_sender);
        }
        Err(error) => _ = error_sender.send(error),
    }
}
