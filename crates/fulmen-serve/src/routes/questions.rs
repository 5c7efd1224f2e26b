//! The route that tells a caller which questions a model was trained on.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use serde_json::{Value, json};

use crate::api_error::{ApiError, ErrorBody};
use crate::app::AppState;

/// Gives the recurring questions that a model was trained on, under `questions` as in a request.
/// If it was trained on a table, `columns` says how that table was read.
#[utoipa::path(
    get,
    path = "/v1/questions",
    params((
        "model" = Option<String>,
        Query,
        description = "The served model to describe, if it is not the default one"
    )),
    responses(
        (status = 200, description = "The questions, of which there may be none", body = Object),
        (status = 400, description = "No served model has that name", body = ErrorBody),
        (status = 503, description = "The server is not ready", body = ErrorBody),
    )
)]
pub async fn questions(
    State(app): State<Arc<AppState>>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Result<Json<Value>, ApiError> {
    let named = parameters.iter().find(|(key, _)| key == "model");
    let model = app
        .models()?
        .find_or_default(named.map(|(_, name)| name.as_str()))?;
    let decision = &model.decider.files.decision;
    let mut body = json!({"questions": decision.questions});
    if !decision.columns.is_empty() {
        body["columns"] = json!(decision.columns);
    }
    Ok(Json(body))
}
