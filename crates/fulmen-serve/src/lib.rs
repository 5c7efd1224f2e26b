//! The HTTP server: `POST /v1/systemone` and `GET /health`.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod error;
mod queue;
mod routes;

use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use fulmen_engine::Decider;

/// Answers on `listener` until Ctrl-C or SIGTERM, then finishes the requests that it has accepted.
pub fn serve(listener: TcpListener, decider: Decider) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let router = routes::router(Arc::new(decider));
    tokio::runtime::Runtime::new()?.block_on(async {
        axum::serve(tokio::net::TcpListener::from_std(listener)?, router)
            .with_graceful_shutdown(stop_signal()?)
            .await
    })
}

#[cfg(unix)]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
