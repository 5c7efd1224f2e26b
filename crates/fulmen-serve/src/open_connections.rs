//! Bounds the number of connections, by closing those that have been of no use for the longest.
//!
//! A connection is *idle* unless it has a request in the queue. So one that sends its body or reads
//! its response too slowly makes way as well, and a new caller always gets in.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// The idle connections that may stay open. Each takes some tens of KiB.
const MAX_IDLE_CONNECTIONS: usize = 4096;
/// The file descriptors that are left for the models' files, the logs and the GPUs' drivers.
const OTHER_DESCRIPTORS: usize = 128;
/// In a burst, connections are accepted before those that have made way are closed.
const CLOSING_DESCRIPTORS: usize = 4096;
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The open connections by their ids. Nothing here scans them, because `/health` waits behind every
/// connection of a burst that is still to be accepted.
#[derive(Default)]
struct Register {
    next_id: u64,
    /// When each connection became idle, or `None` while it is in use.
    idle_since: HashMap<u64, Option<Instant>>,
    /// The signals that close the idle connections, with the longest idle first.
    idle: BTreeMap<(Instant, u64), Arc<Notify>>,
}

impl Register {
    /// A connection that has been told to close stays forgotten.
    fn set_idle_since(&mut self, connection: &Connection, since: Option<Instant>) {
        let id = connection.id;
        let Some(entry) = self.idle_since.get_mut(&id) else {
            return;
        };
        if let Some(earlier) = std::mem::replace(entry, since) {
            self.idle.remove(&(earlier, id));
        }
        if let Some(since) = since {
            self.idle.insert((since, id), connection.must_close.clone());
        }
    }

    fn close_longest_idle(&mut self) {
        if let Some(((_, id), must_close)) = self.idle.pop_first() {
            self.idle_since.remove(&id);
            must_close.notify_one();
        }
    }

    fn longest_idle_time(&self) -> Duration {
        let first = self.idle.first_key_value();
        first.map_or(Duration::ZERO, |((since, _), _)| since.elapsed())
    }
}

fn lock(register: &Mutex<Register>) -> MutexGuard<'_, Register> {
    register.lock().expect("nothing panics under this lock")
}

/// One open connection.
pub struct Connection {
    id: u64,
    must_close: Arc<Notify>,
    register: Arc<Mutex<Register>>,
}

impl Connection {
    /// Notes that a request has begun to arrive, or has been answered.
    pub fn restart_idle_time(&self) {
        lock(&self.register).set_idle_since(self, Some(Instant::now()));
    }

    /// Keeps the connection from being closed until the result is dropped.
    pub fn keep_open(self: &Arc<Self>) -> ConnectionInUse {
        lock(&self.register).set_idle_since(self, None);
        ConnectionInUse(self.clone())
    }

    /// Completes when the connection has to close.
    pub async fn must_close(&self) {
        self.must_close.notified().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut register = lock(&self.register);
        register.set_idle_since(self, None);
        register.idle_since.remove(&self.id);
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
    register: Arc<Mutex<Register>>,
}

impl OpenConnections {
    /// Raises the process's limit on file descriptors as far as the connections need and the system
    /// allows.
    pub fn new(queue_capacity: usize) -> Self {
        let needed = queue_capacity + MAX_IDLE_CONNECTIONS + OTHER_DESCRIPTORS;
        let allowed = rlimit::increase_nofile_limit((needed + CLOSING_DESCRIPTORS) as u64);
        let descriptors = allowed.map_or(needed, |allowed| allowed.min(needed as u64) as usize);
        Self {
            limit: descriptors
                .saturating_sub(OTHER_DESCRIPTORS)
                .max(descriptors / 2),
            register: Arc::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn count(&self) -> usize {
        lock(&self.register).idle_since.len()
    }

    /// Adds a connection, which counts for as long as the result lives.
    pub fn add(&self) -> Arc<Connection> {
        let mut register = lock(&self.register);
        if register.idle_since.len() >= self.limit {
            register.close_longest_idle();
        }
        let connection = Connection {
            id: register.next_id,
            must_close: Arc::default(),
            register: self.register.clone(),
        };
        register.next_id += 1;
        register.idle_since.insert(connection.id, None);
        register.set_idle_since(&connection, Some(Instant::now()));
        Arc::new(connection)
    }

    /// Closes the connections that have been idle for [`IDLE_TIMEOUT`].
    pub fn close_expired(&self) {
        let mut register = lock(&self.register);
        while register.longest_idle_time() > IDLE_TIMEOUT {
            register.close_longest_idle();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn is_told_to_close(connection: &Connection) -> bool {
        connection.must_close().now_or_never().is_some()
    }

    #[test]
    fn the_longest_idle_connection_makes_way_and_one_in_use_never_does() {
        let connections = OpenConnections {
            limit: 3,
            register: Arc::default(),
        };
        let [in_use, older, newer] = [(); 3].map(|()| connections.add());
        let _request = in_use.keep_open();
        let last = connections.add();
        let told = [&in_use, &older, &newer, &last].map(|it| is_told_to_close(it));
        assert_eq!(told, [false, true, false, false]);

        older.restart_idle_time();
        assert_eq!(connections.count(), 3);
        drop([older, newer]);
        assert_eq!(connections.count(), 2);
    }
}
