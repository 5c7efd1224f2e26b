//! Bounds the number of connections, by closing those that have been of no use for the longest.
//!
//! A connection is *idle* unless it has a request in the queue. So one that sends its body or reads
//! its response too slowly makes way as well, and a new caller always gets in.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// The idle connections that may stay open. Each takes some tens of KiB.
const MAX_IDLE_CONNECTIONS: usize = 4096;
/// The file descriptors that are left for the models' files, the logs and the GPUs' drivers.
const OTHER_DESCRIPTORS: usize = 128;
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing panics under this lock")
}

/// One open connection.
pub struct Connection {
    /// `None` while the connection is in use.
    idle_since: Mutex<Option<Instant>>,
    must_close: Notify,
}

impl Connection {
    /// Notes that a request has begun to arrive, or has been answered.
    pub fn restart_idle_time(&self) {
        *lock(&self.idle_since) = Some(Instant::now());
    }

    /// Keeps the connection from being closed until the result is dropped.
    pub fn keep_open(self: &Arc<Self>) -> ConnectionInUse {
        *lock(&self.idle_since) = None;
        ConnectionInUse(self.clone())
    }

    /// Completes when the connection has to close.
    pub async fn must_close(&self) {
        self.must_close.notified().await;
    }
}

/// See [`Connection::keep_open`].
pub struct ConnectionInUse(Arc<Connection>);

impl Drop for ConnectionInUse {
    fn drop(&mut self) {
        self.0.restart_idle_time();
    }
}

/// The connections of a server.
pub struct OpenConnections {
    limit: usize,
    connections: Mutex<Vec<Weak<Connection>>>,
}

impl OpenConnections {
    /// Raises the process's limit on file descriptors as far as the connections need and the system
    /// allows.
    pub fn new(queue_capacity: usize) -> Self {
        let wanted = queue_capacity + MAX_IDLE_CONNECTIONS + OTHER_DESCRIPTORS;
        let allowed = rlimit::increase_nofile_limit(wanted as u64);
        let descriptors = allowed.map_or(wanted, |allowed| allowed.min(wanted as u64) as usize);
        Self {
            limit: descriptors
                .saturating_sub(OTHER_DESCRIPTORS)
                .max(descriptors / 2),
            connections: Mutex::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn count(&self) -> usize {
        self.lock_and_prune().len()
    }

    fn lock_and_prune(&self) -> MutexGuard<'_, Vec<Weak<Connection>>> {
        let mut connections = lock(&self.connections);
        connections.retain(|connection| connection.strong_count() > 0);
        connections
    }

    /// Adds a connection, which counts for as long as the result lives.
    pub fn add(&self) -> Arc<Connection> {
        let mut connections = self.lock_and_prune();
        if connections.len() >= self.limit {
            let idle = connections.iter().enumerate().filter_map(|(index, weak)| {
                let connection = weak.upgrade()?;
                let since = *lock(&connection.idle_since);
                Some((since?, index, connection))
            });
            if let Some((_, index, longest_idle)) = idle.min_by_key(|&(since, ..)| since) {
                longest_idle.must_close.notify_one();
                connections.swap_remove(index);
            }
        }
        let connection = Arc::new(Connection {
            idle_since: Mutex::new(Some(Instant::now())),
            must_close: Notify::new(),
        });
        connections.push(Arc::downgrade(&connection));
        connection
    }

    /// Closes the connections that have been idle for [`IDLE_TIMEOUT`].
    pub fn close_expired(&self) {
        for connection in self.lock_and_prune().iter().filter_map(Weak::upgrade) {
            if lock(&connection.idle_since).is_some_and(|since| since.elapsed() > IDLE_TIMEOUT) {
                connection.must_close.notify_one();
            }
        }
    }
}
