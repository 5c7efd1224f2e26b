//! Accepts connections, and finishes the requests in flight when the server stops.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tower::ServiceExt;

use crate::app::AppState;
use crate::open_connections::Connection;
use crate::signals::StopSignals;

/// How long requests in flight get to finish after a stop signal. Without a limit, one stalled
/// client would keep the server from stopping.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(30);
/// The most that a connection buffers, which is also the most bytes in a request's headers.
const MAX_BUFFER_BYTES: usize = 32 << 10;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(5);
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Serves until a stop signal arrives or a device fails, and then finishes the requests in flight.
/// Another stop signal ends that wait.
pub async fn accept(
    app: &AppState,
    listener: TcpListener,
    router: Router,
    mut signals: StopSignals,
) {
    // Each connection holds a receiver, through which the connection is told to shut down. The
    // channel closes when the last connection has ended.
    let (drain, _) = watch::channel(());
    let mut expiry_checks = tokio::time::interval(EXPIRY_CHECK_INTERVAL);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    let connection = app.connections.add();
                    tokio::spawn(serve(stream, connection, router.clone(), drain.subscribe()));
                }
                // The likely cause is a lack of file descriptors, and the connections that have
                // been told to close will free some.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            },
            _ = expiry_checks.tick() => app.connections.close_expired(),
            () = signals.wait() => break,
            _ = app.device_fault.wait() => break,
        }
    }
    drop(listener);
    drain.send_replace(());
    tokio::select! {
        _ = tokio::time::timeout(SHUTDOWN_GRACE, drain.closed()) => {}
        () = signals.wait() => {}
    }
}

/// Answers the requests of one connection, each of which gets `connection` as an extension.
async fn serve(
    stream: TcpStream,
    connection: Arc<Connection>,
    router: Router,
    mut draining: watch::Receiver<()>,
) {
    _ = stream.set_nodelay(true);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        connection.restart_idle_time();
        request.extensions_mut().insert(connection.clone());
        router.clone().oneshot(request)
    });
    let http = http1::Builder::new()
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    tokio::pin!(http);
    tokio::select! {
        _ = http.as_mut() => return,
        () = connection.must_close() => return,
        _ = draining.changed() => http.as_mut().graceful_shutdown(),
    }
    _ = http.await;
}
