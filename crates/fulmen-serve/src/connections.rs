//! Accepting connections, and finishing their requests when the server is told to stop.

use std::io;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How long accepted requests get after a stop signal. Without a limit, one stalled caller would block the stop.
const GRACE: Duration = Duration::from_secs(30);
/// A connection that sends no whole header in this time is closed, idle ones too.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);

/// Serves until a stop signal comes or `failure` ends, and then finishes the requests that it has accepted.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    mut signals: Signals,
    failure: impl Future,
) {
    tokio::pin!(failure);
    let (drain, _) = watch::channel(());
    loop {
        let stream = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.stop() => break,
            _ = &mut failure => break,
        };
        let Ok((stream, _)) = stream else {
            // Most likely out of file descriptors, which closing connections will free.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (service, mut draining) = (TowerToHyperService::new(router.clone()), drain.subscribe());
        tokio::spawn(async move {
            let mut settings = http1::Builder::new();
            let connection = settings
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .serve_connection(TokioIo::new(stream), service);
            tokio::pin!(connection);
            tokio::select! {
                _ = connection.as_mut() => return,
                _ = draining.changed() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }
    drop(listener);
    drain.send_replace(());
    tokio::select! {
        _ = tokio::time::timeout(GRACE, drain.closed()) => {}
        () = signals.stop() => {}
    }
}

/// The handlers, which are in place from the moment this exists.
pub struct Signals {
    #[cfg(unix)]
    interrupt_and_terminate: [tokio::signal::unix::Signal; 2],
}

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};

        Ok(Self {
            interrupt_and_terminate: [
                signal(SignalKind::interrupt())?,
                signal(SignalKind::terminate())?,
            ],
        })
    }

    /// Waits for Ctrl-C or SIGTERM.
    async fn stop(&mut self) {
        let [interrupt, terminate] = &mut self.interrupt_and_terminate;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self {})
    }

    async fn stop(&mut self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}
