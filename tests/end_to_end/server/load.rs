//! Helpers that keep a server busy, and watch what it does.

use std::io::Write;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use super::*;

/// A record of this many tokens takes a tiny model minutes to read.
pub const ENDLESS_TOKENS: usize = 400_000;

/// The metric that counts the batches that the model has started.
pub const BATCH_COUNT: &str = "fulmen_batch_requests_count";

/// The metric that counts the requests that were rendered and queued.
pub const PREPARED_COUNT: &str = "fulmen_stage_seconds_count{stage=\"preparing\"}";

/// Polls `condition` for up to a minute.
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("timed out waiting until {description}");
}

impl Server {
    pub fn connect(&self) -> TcpStream {
        TcpStream::connect(self.url.trim_start_matches("http://")).unwrap()
    }

    /// Sends `body`, which may be shorter than `content_length`, and keeps the connection open.
    pub fn start_request(&self, body: &str, content_length: usize) -> TcpStream {
        let mut stream = self.connect();
        write!(
            stream,
            "POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
             Content-Length: {content_length}\r\n\r\n{body}"
        )
        .unwrap();
        stream
    }

    /// Keeps the model busy with a record of `tokens` tokens. Dropping the connection cancels that
    /// request.
    pub fn occupy(&self, tokens: usize) -> TcpStream {
        self.occupy_with(&asking("7".repeat(tokens), json!({})))
    }

    /// Sends `body`, and returns once the model has started on it.
    pub fn occupy_with(&self, body: &Value) -> TcpStream {
        let body = body.to_string();
        let before = self.metric(BATCH_COUNT);
        let stream = self.start_request(&body, body.len());
        wait_until("the model is busy", || self.metric(BATCH_COUNT) > before);
        stream
    }

    /// The value of a Prometheus metric, or 0 if it has not been recorded yet.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.call("/metrics", &[], None).into_body();
        text.lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
            .unwrap_or(0.0)
    }
}
