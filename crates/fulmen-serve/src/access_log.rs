//! The access log: JSON lines on standard error, which a background thread writes.

use std::fmt::Display;
use std::io::Write;
use std::time::SystemTime;

use serde_json::{Map, Value, json};
use tower_http::request_id::RequestId;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

use crate::request_id::id_text;

/// When standard error is this many lines behind, new lines are dropped so that no request blocks.
const MAX_PENDING_LINES: usize = 4096;

/// The fields that the access log shows about a successful response. They are counts, and names
/// that the server chose, and never text that the client wrote.
#[derive(Clone)]
pub struct ResponseSummary(Value);

impl ResponseSummary {
    pub fn new(response: &fulmen_decision::Response) -> Self {
        Self(json!({
            "model": response.model,
            "questions": response.answers.len(),
            "attention_mode": response.attention_mode,
            "attention_reason": response.attention_reason,
            "input_tokens": response.usage.input_tokens,
            "processed_input_tokens": response.usage.processed_input_tokens,
        }))
    }

    /// Returns the fields as a JSON object.
    pub fn into_json(self) -> Value {
        self.0
    }
}

/// The handle through which lines are sent to the writer thread.
pub struct AccessLog {
    writer: NonBlocking,
    /// Whether each request gets a line. Warnings are written either way.
    pub logs_requests: bool,
}

impl AccessLog {
    /// Dropping the guard waits up to a second for the pending lines to be written.
    pub fn new(logs_requests: bool) -> (Self, WorkerGuard) {
        let (writer, guard) = NonBlockingBuilder::default()
            .buffered_lines_limit(MAX_PENDING_LINES)
            .lossy(true)
            .finish(std::io::stderr());
        let log = Self {
            writer,
            logs_requests,
        };
        (log, guard)
    }

    /// The line is one write, so that it is neither mixed with another nor dropped in part.
    fn write_line(&self, line: impl Display) {
        _ = self
            .writer
            .clone()
            .write_all(format!("{line}\n").as_bytes());
    }

    /// Logs one line with the time, the request's id, and the fields of each of the JSON `objects`.
    pub fn write(&self, id: &RequestId, objects: impl IntoIterator<Item = Value>) {
        let now = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let mut line = Map::new();
        line.insert("time".into(), json!(now.as_millis() as f64 / 1e3));
        line.insert("request_id".into(), json!(id_text(id)));
        for object in objects {
            if let Value::Object(fields) = object {
                line.extend(fields);
            }
        }
        self.write_line(Value::Object(line));
    }

    /// Logs a problem that did not keep the request from being answered.
    pub fn warn(&self, id: &RequestId, warning: impl Display) {
        self.write(id, [json!({"warning": warning.to_string()})]);
    }

    /// Logs a problem of the whole server, as plain text.
    pub fn error(&self, error: impl Display) {
        self.write_line(format_args!("error: {error}"));
    }
}
