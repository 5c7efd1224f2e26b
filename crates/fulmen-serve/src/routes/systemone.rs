//! `POST /v1/systemone`, the route of TypeSafe's SDK and of the benchmark kits.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use fulmen_decision::{Attachments, AttentionMode, Request, Response};
use serde_json::Value;
use utoipa::ToSchema;

use crate::access::{RequestId, Summary};
use crate::app::{App, Models};
use crate::body::Payload;
use crate::error::{ErrorBody, ServeError};

type Answered = Result<(Extension<Summary>, Json<Response>), ServeError>;

/// A record, and typed questions about it. Other fields are ignored.
#[derive(ToSchema)]
#[expect(
    dead_code,
    reason = "only a description: the parser must keep key order and long integers"
)]
struct SystemOneRequest {
    /// The record: a string, or any JSON.
    state: Value,
    /// By the id under which each is answered.
    questions: BTreeMap<String, TypedQuestion>,
    /// Data URIs. Images may also stand in the record, or be parts of a multipart body.
    images: Option<Vec<String>>,
    /// Images by a reference that the text uses, each with `type`, and `data_base64` or `part`.
    assets: Option<BTreeMap<String, Value>>,
    /// Picks an adapter.
    model: Option<String>,
    attention_mode: Option<AttentionMode>,
    kwargs: Option<Switches>,
    /// Adds prompts and logits to the response.
    debug: Option<bool>,
}

#[derive(ToSchema)]
#[expect(dead_code, reason = "only a description")]
struct TypedQuestion {
    /// `choice` (the default), `noul`, `score` or `box`.
    r#type: Option<String>,
    instructions: Option<Value>,
    /// choice: descriptions by name. score: levels, lowest first. noul: descriptions under `true` and `false`.
    criteria: Option<Value>,
    /// Adds `decision` to a yes/no answer.
    threshold: Option<f64>,
}

/// How this request is read.
#[derive(ToSchema)]
#[expect(dead_code, reason = "only a description")]
pub struct Switches {
    attention_mode: Option<AttentionMode>,
    /// A number, or numbers by question type.
    temperature: Option<Value>,
    noul_floor: Option<f64>,
    /// `{"orders": 1, 2 or "auto"}`
    readout: Option<Value>,
    /// `true`, or `{"max_tokens": N}`: an analysis is written before each answer.
    reasoning: Option<Value>,
}

/// Answers typed questions about a record.
#[utoipa::path(post, path = "/v1/systemone", request_body = SystemOneRequest, responses(
    (status = 200, description = "The answers", body = Response),
    (status = "4XX", description = "The request is refused; 429 if the queue is full", body = ErrorBody),
    (status = "5XX", description = "The model failed, timed out or is not ready", body = ErrorBody),
))]
pub async fn systemone(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    payload: Payload,
) -> Answered {
    let parse = |text: &str, attachments: Attachments, models: &Models| {
        let request = Request::parse_with(text, attachments)?;
        let model = models.asked_for(request.model.as_deref())?.clone();
        Ok((request, model, ()))
    };
    let (response, ()) = app.decide(id, payload, parse).await?;
    Ok((Extension(Summary::of(&response)), Json(response)))
}

/// The same as `/v1/systemone`.
#[utoipa::path(post, path = "/api/alpha/decisions", request_body = SystemOneRequest, responses(
    (status = 200, description = "The answers", body = Response),
    (status = "default", description = "As for /v1/systemone", body = ErrorBody),
))]
pub async fn alias(app: State<Arc<App>>, id: Extension<RequestId>, payload: Payload) -> Answered {
    systemone(app, id, payload).await
}
