//! The access log: JSON lines on standard error, which a background thread writes.

use std::fmt::Display;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use serde_json::{Map, Value, json};

use crate::request_id::RequestId;

/// When standard error is this many lines behind, new lines are dropped so that no request blocks.
const MAX_PENDING_LINES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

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

enum LogMessage {
    Line(Value),
    Error(String),
    /// The writer drops this sender to signal that it has written all earlier lines.
    Flush(mpsc::Sender<()>),
}

/// The handle through which lines are sent to the writer thread.
pub struct AccessLog {
    sender: mpsc::SyncSender<LogMessage>,
    /// Whether each request gets a line. Warnings are written either way.
    pub logs_requests: bool,
}

impl AccessLog {
    pub fn new(logs_requests: bool) -> Self {
        let (sender, receiver) = mpsc::sync_channel(MAX_PENDING_LINES);
        std::thread::spawn(move || {
            for message in receiver {
                match message {
                    LogMessage::Line(line) => tracing::info!("{line}"),
                    LogMessage::Error(message) => tracing::error!("{message}"),
                    LogMessage::Flush(done) => drop(done),
                }
            }
        });
        Self {
            sender,
            logs_requests,
        }
    }

    /// Logs one line with the time, the request's id, and the fields of each of the JSON `objects`.
    pub fn write(&self, id: &RequestId, objects: impl IntoIterator<Item = Value>) {
        let now = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let mut line = Map::new();
        line.insert("time".into(), json!(now.as_millis() as f64 / 1e3));
        line.insert("request_id".into(), json!(id.as_str()));
        for object in objects {
            if let Value::Object(fields) = object {
                line.extend(fields);
            }
        }
        let _ = self.sender.try_send(LogMessage::Line(line.into()));
    }

    /// Logs a problem that did not keep the request from being answered.
    pub fn warn(&self, id: &RequestId, warning: impl Display) {
        self.write(id, [json!({"warning": warning.to_string()})]);
    }

    /// Logs a problem of the whole server, as plain text.
    pub fn error(&self, error: impl Display) {
        let _ = self.sender.try_send(LogMessage::Error(error.to_string()));
    }

    /// Waits up to [`FLUSH_TIMEOUT`] for the pending lines to be written.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        let _ = self.sender.try_send(LogMessage::Flush(done));
        let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}
