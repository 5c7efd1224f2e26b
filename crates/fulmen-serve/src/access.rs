//! The middleware around every request. It assigns the request's id, checks the API key, and
//! records the request in the access log and the metrics.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use fulmen_formats::sha256;
use serde_json::json;

use crate::access_log::ResponseSummary;
use crate::api_error::{ApiError, ErrorCode, ErrorFormat};
use crate::app::AppState;
use crate::request_id::{RESPONSE_ID_HEADERS, RequestId};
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

/// Passes a request to its handler if it is authorized, and records how it ended.
pub async fn authorize_and_record(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let id = RequestId::from_headers(request.headers());
    let route = request
        .extensions()
        .get::<MatchedPath>()
        .map_or("other", MatchedPath::as_str)
        .to_owned();
    let is_public_route = route == paths::HEALTH || playground::is_route(&route);
    let is_authorized = is_public_route || is_trusted(&app, request.headers());
    // The status and the code start as those of a client that disconnects before the response.
    let mut recorder = RequestRecorder {
        app,
        id: id.clone(),
        route,
        started: Instant::now(),
        status: CLIENT_CLOSED_REQUEST,
        // The cause that the log and the metrics show for such a client.
        error_code: "caller_left",
        summary: None,
    };

    let id_header = HeaderValue::from_str(id.as_str()).expect("an id is plain ASCII");
    request.extensions_mut().insert(id);
    let mut response = if is_authorized {
        next.run(request).await
    } else if recorder.route == paths::DECISIONS {
        ApiError::Unauthorized.into_response_as(ErrorFormat::OpenAi)
    } else {
        ApiError::Unauthorized.into_response_as(ErrorFormat::Native)
    };
    for name in RESPONSE_ID_HEADERS {
        response.headers_mut().insert(name, id_header.clone());
    }

    recorder.status = response.status().as_u16();
    recorder.summary = response.extensions_mut().remove();
    recorder.error_code = response
        .extensions()
        .get::<ErrorCode>()
        .map_or("none", |code| code.0);
    response
}

/// Returns whether the request has the server's API key, or the server has none.
pub fn is_trusted(app: &AppState, headers: &HeaderMap) -> bool {
    match &app.options.api_key {
        Some(key) => has_bearer_token(headers, key),
        None => true,
    }
}

/// Returns whether the `Authorization` header is `Bearer` followed by `key`.
fn has_bearer_token(headers: &HeaderMap, key: &str) -> bool {
    let credentials = headers
        .get(AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((scheme, token)) = credentials else {
        return false;
    };
    // Hashes are compared, so that the time taken says nothing about the key.
    scheme.eq_ignore_ascii_case("bearer") && sha256(token.trim()) == sha256(key)
}
