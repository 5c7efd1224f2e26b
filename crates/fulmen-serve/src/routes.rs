use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::header::CONTENT_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use fulmen_decision::{AttentionMode, MAX_REQUEST_BYTES, RequestError, Response};
use fulmen_engine::{Decider, Package};
use serde_json::{Value, json};

use crate::error::ServeError;
use crate::queue::Queue;

pub fn router(decider: Arc<Decider>, self_checks: usize) -> Router {
    let health = Json(health(&decider.package, self_checks));
    Router::new()
        .route("/v1/systemone", post(systemone))
        .route("/health", get(|| async { health }))
        .method_not_allowed_fallback(|| async { ServeError::WrongMethod })
        .fallback(|| async { (StatusCode::NOT_FOUND, Json(json!({"error": "not found"}))) })
        .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
        .with_state(Queue::start(decider))
}

async fn systemone(
    State(queue): State<Queue>,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Response>, ServeError> {
    let malformed = |reason: &str| ServeError::Request(RequestError::Malformed(reason.into()));
    let body = body.map_err(|rejection| match rejection.status() {
        StatusCode::PAYLOAD_TOO_LARGE => ServeError::TooLarge,
        _ => malformed(&rejection.body_text()),
    })?;
    if headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(malformed("compressed bodies are not supported; send the JSON without Content-Encoding"));
    }
    let text =
        String::from_utf8(body.into()).map_err(|_| malformed("the request is not UTF-8 text; send JSON"))?;
    queue.decide(text).await.map(Json)
}

fn health(package: &Package, self_checks: usize) -> Value {
    let (temperatures, contract) = (package.calibration().causal, &package.decision.contract);
    json!({
        "ok": true,
        "model": package.decision.name,
        "version": env!("CARGO_PKG_VERSION"),
        "architecture": package.checkpoint.config().architecture.to_string(),
        "contract": {"name": contract.name, "confirmed": contract.confirmed, "sha256": contract.sha256()},
        "attention_mode": AttentionMode::Causal,
        "modes": [AttentionMode::Causal],
        "calibrated": package.decision.calibration.is_some(),
        "temperature_by_type": {"choice": temperatures.choice, "noul": temperatures.noul, "score": temperatures.score},
        "noul_floor": {"value": temperatures.noul_floor},
        "score_confidence": package.score_confidence,
        "max_options": contract.labels.len(),
        "context": package.prompter.context(),
        "self_checks_passed": self_checks,
        "notices": package.answering_notices(),
    })
}
