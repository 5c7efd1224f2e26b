//! The HTTP server: `POST /v1/systemone` and `GET /health`.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod error;
mod queue;
mod routes;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use fulmen_engine::Decider;
use tokio::sync::oneshot;

/// How long accepted requests get after a stop signal. Without a limit, one stalled caller would block the stop.
const GRACE: Duration = Duration::from_secs(30);

/// Answers on `listener` until Ctrl-C or SIGTERM, then finishes the requests that it has accepted.
/// A second signal ends it at once. `self_checks` is how many of those the model has passed.
pub fn serve(listener: TcpListener, decider: Decider, self_checks: usize) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let router = routes::router(Arc::new(decider), self_checks);
    tokio::runtime::Runtime::new()?.block_on(async {
        let (drain, draining) = oneshot::channel();
        let server = axum::serve(tokio::net::TcpListener::from_std(listener)?, router)
            .with_graceful_shutdown(async { drop(draining.await) });
        let deadline = async {
            stop_signal().await?;
            let _ = drain.send(());
            tokio::time::timeout(GRACE, stop_signal()).await.unwrap_or(Ok(()))
        };
        tokio::select! {
            outcome = server => outcome,
            outcome = deadline => outcome,
        }
    })
}

#[cfg(unix)]
async fn stop_signal() -> io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        interrupted = tokio::signal::ctrl_c() => interrupted,
        _ = terminate.recv() => Ok(()),
    }
}

#[cfg(not(unix))]
async fn stop_signal() -> io::Result<()> {
    tokio::signal::ctrl_c().await
}
