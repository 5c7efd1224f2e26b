//! The paths of the routes that the middleware treats specially.

/// The OpenAI-compatible route, whose errors have OpenAI's format.
pub const DECISIONS: &str = "/v1/decisions";
/// The readiness route, which needs no API key and is left out of the access log.
pub const HEALTH: &str = "/health";
/// The Prometheus route, which is left out of the access log.
pub const METRICS: &str = "/metrics";
