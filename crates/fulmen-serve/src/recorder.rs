//! The middleware that records every request in the access log and the metrics.

use std::sync::Arc;
use std::time::Instant;

use axum::Extension;
use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;
use tower_http::request_id::RequestId;

use crate::access_log::ResponseSummary;
use crate::api_error::ErrorCode;
use crate::app::AppState;
use crate::request_id::TYPESAFE_ID_HEADER;
use crate::{paths, playground};

/// nginx's status for a client that disconnected before the response. It is logged, never sent.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// Adds a request to the metrics and the access log when this value is dropped. The value is also
/// dropped when the client disconnects, because the request's future is then dropped.
struct RequestRecorder {
    app: Arc<AppState>,
    id: RequestId,
    route: String,
    started: Instant,
    status: u16,
    error_code: &'static str,
    summary: Option<ResponseSummary>,
}

impl Drop for RequestRecorder {
    fn drop(&mut self) {
        let elapsed = self.started.elapsed();
        self.app
            .metrics
            .record_request(&self.route, self.status, self.error_code, elapsed);

        let is_unlogged_route = self.route == paths::HEALTH
            || self.route == paths::METRICS
            || playground::is_route(&self.route);
        if is_unlogged_route || !self.app.access_log.logs_requests {
            return;
        }
        let mut fields = vec![json!({
            "route": self.route,
            "status": self.status,
            "cause": self.error_code,
            "ms": elapsed.as_micros() as f64 / 1e3,
        })];
        if let Some(summary) = self.summary.take() {
            fields.push(summary.into_json());
        }
        self.app.access_log.write(&self.id, fields);
    }
}

/// Passes a request on, and records how it ended.
pub async fn record(
    State(app): State<Arc<AppState>>,
    Extension(id): Extension<RequestId>,
    request: Request,
    next: Next,
) -> Response {
    // The status and the code start as those of a client that disconnects before the response.
    let mut recorder = RequestRecorder {
        app,
        id,
        route: paths::route_of(&request).to_owned(),
        started: Instant::now(),
        status: CLIENT_CLOSED_REQUEST,
        error_code: "caller_left",
        summary: None,
    };
    let mut response = next.run(request).await;
    let id_header = recorder.id.header_value().clone();
    response.headers_mut().insert(TYPESAFE_ID_HEADER, id_header);

    recorder.status = response.status().as_u16();
    recorder.summary = response.extensions_mut().remove();
    recorder.error_code = response
        .extensions()
        .get::<ErrorCode>()
        .map_or("none", |code| code.0);
    response
}
