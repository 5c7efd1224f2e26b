//! What happens around every request: its id, the key, and its line in the log and the metrics.

use std::fmt::Display;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use fulmen_engine::log;
use fulmen_formats::sha256;
use serde_json::{Map, Value, json};

use crate::app::App;
use crate::error::{Cause, ServeError};
use crate::routes::{DECISIONS, HEALTH, METRICS, playground};

/// OpenAI's SDK reads the first, and TypeSafe's the second.
const ID_HEADERS: [&str; 2] = ["x-request-id", "x-typesafe-request-id"];
const MAX_ID_BYTES: usize = 128;
/// When standard error is this far behind, lines are dropped rather than requests held up.
const MAX_LINES_WAITING: usize = 4096;
/// nginx's status for a caller that left. It is never sent.
const CALLER_LEFT: u16 = 499;

#[derive(Clone)]
pub struct RequestId(pub String);

impl RequestId {
    /// The caller's own if it is plain, and otherwise a new one.
    fn of(headers: &HeaderMap) -> Self {
        let is_plain = |id: &&str| {
            (1..=MAX_ID_BYTES).contains(&id.len())
                && id
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        };
        let given = headers
            .get(ID_HEADERS[0])
            .and_then(|id| id.to_str().ok())
            .filter(is_plain);
        Self(given.map_or_else(|| uuid::Uuid::now_v7().to_string(), String::from))
    }
}

/// What the log says of an answer: counts and names of ours, and nothing that the caller wrote.
#[derive(Clone)]
pub struct Summary(Value);

impl Summary {
    pub fn of(response: &fulmen_decision::Response) -> Self {
        Self(json!({
            "model": response.model,
            "questions": response.answers.len(),
            "attention_mode": response.attention_mode,
            "attention_reason": response.attention_reason,
            "input_tokens": response.usage.input_tokens,
            "processed_input_tokens": response.usage.processed_input_tokens,
        }))
    }
}

enum Message {
    Line(Value),
    Flush(mpsc::Sender<()>),
}

/// JSON lines on standard error, written by a thread of their own.
pub struct AccessLog {
    messages: mpsc::SyncSender<Message>,
    logs_requests: bool,
}

impl AccessLog {
    pub fn new(logs_requests: bool) -> Self {
        let (messages, waiting) = mpsc::sync_channel(MAX_LINES_WAITING);
        std::thread::spawn(move || {
            waiting.into_iter().for_each(|message| match message {
                Message::Line(line) => log(line),
                Message::Flush(done) => drop(done),
            })
        });
        Self {
            messages,
            logs_requests,
        }
    }

    fn write(&self, id: &RequestId, fields: impl IntoIterator<Item = Value>) {
        let now = SystemTime::now()
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let parts = [json!({"time": now.as_millis() as f64 / 1e3, "request_id": id.0})]
            .into_iter()
            .chain(fields);
        let line = Map::from_iter(
            parts
                .filter_map(|part| serde_json::from_value::<Map<_, _>>(part).ok())
                .flatten(),
        );
        let _ = self.messages.try_send(Message::Line(line.into()));
    }

    pub fn warn(&self, id: &RequestId, warning: impl Display) {
        self.write(id, [json!({"warning": warning.to_string()})]);
    }

    /// Waits a moment for the lines that are on their way.
    pub fn flush(&self) {
        let (done, flushed) = mpsc::channel();
        let _ = self.messages.try_send(Message::Flush(done));
        let _ = flushed.recv_timeout(Duration::from_secs(1));
    }
}

/// Records a request when it is dropped, which also happens when its caller leaves.
struct Visit {
    app: Arc<App>,
    id: RequestId,
    route: String,
    started: Instant,
    status: u16,
    cause: &'static str,
    summary: Option<Summary>,
}

impl Drop for Visit {
    fn drop(&mut self) {
        let (app, elapsed) = (&self.app, self.started.elapsed());
        app.metrics
            .visit(&self.route, self.status, self.cause, elapsed);
        let is_routine =
            [HEALTH, METRICS].contains(&self.route.as_str()) || playground::has(&self.route);
        if app.access_log.logs_requests && !is_routine {
            let visit = json!({"route": self.route, "status": self.status, "cause": self.cause, "ms": elapsed.as_micros() as f64 / 1e3});
            app.access_log.write(
                &self.id,
                [visit]
                    .into_iter()
                    .chain(self.summary.take().map(|summary| summary.0)),
            );
        }
    }
}

pub async fn guard(State(app): State<Arc<App>>, mut request: Request, next: Next) -> Response {
    let id = RequestId::of(request.headers());
    let route = request
        .extensions()
        .get::<MatchedPath>()
        .map_or("other", MatchedPath::as_str)
        .to_owned();
    let is_allowed = route == HEALTH
        || playground::has(&route)
        || app
            .options
            .api_key
            .as_deref()
            .is_none_or(|key| bears(request.headers(), key));
    let mut visit = Visit {
        app,
        id: id.clone(),
        route,
        started: Instant::now(),
        status: CALLER_LEFT,
        cause: "caller_left",
        summary: None,
    };

    let header = HeaderValue::from_str(&id.0).expect("an id is plain ASCII");
    request.extensions_mut().insert(id);
    let mut response = if is_allowed {
        next.run(request).await
    } else {
        ServeError::Unauthorized.respond(visit.route == DECISIONS)
    };
    ID_HEADERS
        .into_iter()
        .for_each(|name| _ = response.headers_mut().insert(name, header.clone()));
    (visit.status, visit.summary) = (
        response.status().as_u16(),
        response.extensions_mut().remove(),
    );
    visit.cause = response
        .extensions()
        .get::<Cause>()
        .map_or("none", |cause| cause.0);
    response
}

/// Hashes are compared, so that the time taken says nothing about the key.
fn bears(headers: &HeaderMap, key: &str) -> bool {
    let given = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && sha256(token.trim()) == sha256(key)
    })
}
