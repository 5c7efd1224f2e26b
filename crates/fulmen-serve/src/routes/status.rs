//! The routes about the server itself: its models, health, metrics and calibration.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use fulmen_engine::CacheOwner;
use serde_json::{Value, json};
use tower_http::request_id::RequestId;

use crate::api_error::{ApiError, ErrorBody};
use crate::app::AppState;
use crate::models::ServedModel;
use crate::routes::health_report::describe_server;

const OPENMETRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A probe waits this long for a file's checksum, which can take many seconds.
const FILE_CHECK_WAIT: Duration = Duration::from_millis(200);

/// Lists the models, in the formats of both TypeSafe's SDK (`models`) and OpenAI's (`data`).
#[utoipa::path(
    get,
    path = "/v1/models",
    responses(
        (status = 200, description = "The served models, with the default first", body = Object),
        (status = 503, description = "The server is not ready", body = ErrorBody),
    )
)]
pub async fn models(State(app): State<Arc<AppState>>) -> Result<Json<Value>, ApiError> {
    let mut typesafe_entries = Vec::new();
    let mut openai_entries = Vec::new();
    for model in app.models()?.all() {
        typesafe_entries.push(typesafe_entry(model));
        openai_entries.push(openai_entry(model));
    }
    let body = json!({"object": "list", "models": typesafe_entries, "data": openai_entries});
    Ok(Json(body))
}

/// Returns when the model's weights last changed, in seconds since the Unix epoch.
fn modified_timestamp(model: &ServedModel) -> u64 {
    let modified = model.decider.files.modified;
    modified
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since_epoch| since_epoch.as_secs())
}

/// Describes a model in the format of TypeSafe's model list.
fn typesafe_entry(model: &ServedModel) -> Value {
    let model_files = &model.decider.files;
    let description = format!(
        "A {} decision model, asked by contract {}",
        model_files.checkpoint.config().architecture,
        model_files.decision.contract.name
    );
    let release_date = chrono::DateTime::from_timestamp(modified_timestamp(model) as i64, 0)
        .unwrap_or_default()
        .date_naive()
        .to_string();
    json!({"name": model.name(), "description": description, "release_date": release_date})
}

/// Describes a model in the format of OpenAI's model list.
fn openai_entry(model: &ServedModel) -> Value {
    let name = model.name();
    let owner = name.split_once('/').map_or("fulmen", |(owner, _)| owner);
    let mut input_modalities = vec!["text"];
    if model.decider.files.vision.is_some() {
        input_modalities.push("image");
    }
    json!({
        "id": name,
        "object": "model",
        "created": modified_timestamp(model),
        "owned_by": owner,
        "readout": "native",
        "architecture": {
            "input_modalities": input_modalities,
            "output_modalities": ["decisions"],
        },
    })
}

/// Says whether the server is ready, and shows every setting with its source. Without the API key,
/// this route leaves out whatever can name a file or tell of other callers.
#[utoipa::path(
    get,
    path = "/health",
    params((
        "live" = Option<u8>,
        Query,
        description = "Pass 1 to get 200 instead of 503 while the server is warming up"
    )),
    responses(
        (status = 200, description = "The server is ready", body = Object),
        (
            status = 503,
            description = "The body has `warming`, or the `error` of a failed check",
            body = Object
        ),
    )
)]
pub async fn health(
    State(app): State<Arc<AppState>>,
    Query(parameters): Query<Vec<(String, String)>>,
    owner: Option<Extension<CacheOwner>>,
) -> Response {
    let owner = owner.map(|Extension(owner)| owner);
    let is_liveness_probe = parameters.contains(&("live".into(), "1".into()));
    look_for_changed_files(&app).await;
    match app.models() {
        Ok(served) => Json(describe_server(&app, served, owner)).into_response(),
        Err(ApiError::WarmingUp) => {
            let body = Json(json!({"ok": false, "warming": true}));
            if is_liveness_probe {
                body.into_response()
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, [(RETRY_AFTER, "1")], body).into_response()
            }
        }
        Err(error) => {
            let error = if owner.is_some() {
                error.to_string()
            } else {
                "a check has failed; send the API key to see which".to_owned()
            };
            let body = Json(json!({"ok": false, "error": error}));
            (StatusCode::SERVICE_UNAVAILABLE, body).into_response()
        }
    }
}

/// Lets a server that gets no requests notice a changed file. [`AppState::models`] then reports it.
async fn look_for_changed_files(app: &Arc<AppState>) {
    let app = app.clone();
    let check = tokio::task::spawn_blocking(move || app.check_files());
    _ = tokio::time::timeout(FILE_CHECK_WAIT, check).await;
}

/// Returns counters and histograms for Prometheus.
#[utoipa::path(
    get,
    path = "/metrics",
    responses((status = 200, description = "The metrics as OpenMetrics text", body = String))
)]
pub async fn metrics(State(app): State<Arc<AppState>>) -> impl IntoResponse {
    look_for_changed_files(&app).await;
    let is_ready = app.models().is_ok();
    let text = app.metrics.encode(app.load(), is_ready);
    ([(CONTENT_TYPE, OPENMETRICS_CONTENT_TYPE)], text)
}

/// Reloads each model's calibration from the file that it came from. The weights stay loaded.
#[utoipa::path(
    post,
    path = "/v1/calibration/reload",
    responses(
        (status = 200, description = "The calibration of each model", body = Object),
        (
            status = 422,
            description = "A calibration file cannot be used, so no calibration was changed",
            body = ErrorBody
        ),
    )
)]
pub async fn reload(
    State(app): State<Arc<AppState>>,
    Extension(id): Extension<RequestId>,
) -> Result<Json<Value>, ApiError> {
    // The log is written on the same thread, so that a client that leaves cannot prevent it.
    let reload_and_log = move || {
        let outcome = reload_calibrations(&app);
        let fields = match &outcome {
            Ok(calibrations) => json!({"event": "reload", "calibrations": calibrations}),
            Err(error) => json!({"event": "reload", "error": error.to_string()}),
        };
        // A reload changes the answers, so it is logged even if requests are not.
        app.access_log.write(&id, [fields]);
        outcome
    };
    let outcome = tokio::task::spawn_blocking(reload_and_log).await;
    outcome.map_err(|_| ApiError::Crashed)?.map(Json)
}

/// Reloads the calibrations, and returns them by their models' names.
fn reload_calibrations(app: &AppState) -> Result<Value, ApiError> {
    let models = app.models()?;
    models.reload_calibrations(app.options.describe_error)?;
    let calibrations = models
        .all()
        .iter()
        .map(|model| (model.name(), json!(model.decider.calibration().as_deref())));
    Ok(calibrations.collect())
}
