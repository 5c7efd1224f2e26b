//! The paths of the routes that the middleware treats specially.

use axum::extract::{MatchedPath, Request};

/// The OpenAI-compatible route, whose errors have OpenAI's format.
pub const DECISIONS: &str = "/v1/decisions";
/// The readiness route, which needs no API key and is left out of the access log.
pub const HEALTH: &str = "/health";
/// The Prometheus route, which is left out of the access log.
pub const METRICS: &str = "/metrics";

/// The path of the route that a request has matched, or `other`. It is never the client's own text.
pub fn route_of(request: &Request) -> &str {
    let matched = request.extensions().get::<MatchedPath>();
    matched.map_or("other", MatchedPath::as_str)
}
