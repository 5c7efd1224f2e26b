//! Accepts connections, and finishes the requests in flight when the server stops.

use std::io;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// How long requests in flight get to finish after a stop signal. Without a limit, one stalled
/// client would keep the server from stopping.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(30);
/// A connection is closed if it sends no complete request header in this time. That includes idle
/// keep-alive connections.
const HEADER_TIMEOUT: Duration = Duration::from_secs(120);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

/// Serves until a stop signal arrives or the `failure` future completes, and then finishes the
/// requests in flight. Another stop signal ends that wait.
pub async fn accept(
    listener: TcpListener,
    router: Router,
    mut signals: StopSignals,
    failure: impl Future,
) {
    tokio::pin!(failure);
    // Each connection holds a receiver, through which the connection is told to shut down. The
    // channel closes when the last connection has ended.
    let (drain, _) = watch::channel(());
    loop {
        let stream = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.wait() => break,
            _ = &mut failure => break,
        };
        let Ok((stream, _)) = stream else {
            // The likely cause is a lack of file descriptors, and closing connections will free
            // some.
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let service = TowerToHyperService::new(router.clone());
        let mut draining = drain.subscribe();
        tokio::spawn(async move {
            let mut builder = http1::Builder::new();
            let connection = builder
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
        _ = tokio::time::timeout(SHUTDOWN_GRACE, drain.closed()) => {}
        () = signals.wait() => {}
    }
}

/// The handlers of Ctrl-C and SIGTERM. On Unix they are installed when this value is created.
pub struct StopSignals {
    #[cfg(unix)]
    interrupt: tokio::signal::unix::Signal,
    #[cfg(unix)]
    terminate: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl StopSignals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};

        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
        })
    }

    /// Waits for Ctrl-C or SIGTERM.
    async fn wait(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }
}

#[cfg(not(unix))]
impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self {})
    }

    async fn wait(&mut self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}
