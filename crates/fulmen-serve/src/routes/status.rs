//! The routes about the server itself: its models, health, metrics and calibration.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::extract::{RawQuery, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use fulmen_decision::{AttentionMode, Orders, Source};
use serde_json::{Map, Value, json};

use crate::app::{App, Model};
use crate::error::{ErrorBody, ServeError};

/// Lists the models, in the shapes of both TypeSafe's SDK (`models`) and OpenAI's (`data`).
#[utoipa::path(get, path = "/v1/models", responses(
    (status = 200, description = "The default model first", body = Object),
    (status = 503, description = "Not ready", body = ErrorBody),
))]
pub async fn models(State(app): State<Arc<App>>) -> Result<Json<Value>, ServeError> {
    let entries = app.models()?.0.iter().map(|model| {
        let (name, package) = (model.name(), &model.decider.package);
        let created = package.modified.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs());
        let date = chrono::DateTime::from_timestamp(created as i64, 0).unwrap_or_default().date_naive().to_string();
        let description = format!("A {} decision model, asked by contract {}", package.checkpoint.config().architecture, package.decision.contract.name);
        let owner = name.split_once('/').map_or("fulmen", |(owner, _)| owner);
        let architecture = json!({"input_modalities": Vec::from_iter(["text"].into_iter().chain(package.vision.as_ref().map(|_| "image"))), "output_modalities": ["decisions"]});
        (
            json!({"name": name, "description": description, "release_date": date}),
            json!({"id": name, "object": "model", "created": created, "owned_by": owner, "readout": "native", "architecture": architecture}),
        )
    });
    let (models, data): (Vec<_>, Vec<_>) = entries.unzip();
    Ok(Json(
        json!({"object": "list", "models": models, "data": data}),
    ))
}

/// Says whether the server is ready, and shows every setting with its source. It needs no key.
#[utoipa::path(get, path = "/health", params(("live" = Option<u8>, Query, description = "1: answer 200 while warming")), responses(
    (status = 200, description = "Ready", body = Object),
    (status = 503, description = "`warming`, or an `error` from a start-up check", body = Object),
))]
pub async fn health(State(app): State<Arc<App>>, RawQuery(query): RawQuery) -> Response {
    let asks_if_alive = query.is_some_and(|query| query.split('&').any(|pair| pair == "live=1"));
    match app.models() {
        Ok(models) => {
            let mut body = describe(&models.0[0]);
            body["adapters"] = models.0[1..].iter().map(|model| describe(model)).collect();
            body["queue"] = json!({"depth": app.queue.depth(), "capacity": app.options.queue, "batch_tokens": app.options.batch_tokens});
            body["timeout_seconds"] =
                json!(app.options.timeout.map(|timeout| timeout.as_secs_f64()));
            Json(body).into_response()
        }
        Err(ServeError::Warming) if asks_if_alive => {
            Json(json!({"ok": false, "warming": true})).into_response()
        }
        Err(ServeError::Warming) => (
            StatusCode::SERVICE_UNAVAILABLE,
            [(RETRY_AFTER, "1")],
            Json(json!({"ok": false, "warming": true})),
        )
            .into_response(),
        Err(error) => (
            StatusCode::SERVICE_UNAVAILABLE,
            Json(json!({"ok": false, "error": error.to_string()})),
        )
            .into_response(),
    }
}

/// Fulmen's own fields, then the same facts under the names of H2O's servers.
fn describe(model: &Model) -> Value {
    let (decider, package) = (&model.decider, &model.decider.package);
    let (profile, sources, contract) = (
        &package.profile.values,
        &package.profile.sources,
        &package.decision.contract,
    );
    let (calibration, mode, context) = (
        decider.calibration(),
        package.attention_mode(),
        package.prompter.context(),
    );
    let in_force = |mode| {
        profile.tempering().apply(
            calibration
                .clone()
                .unwrap_or_default()
                .for_mode(mode)
                .clone(),
        )
    };
    let calibrated_by = if calibration.is_some() {
        Source::Model
    } else {
        Source::Default
    };
    let source_of = |prefix: &str| {
        sources
            .iter()
            .filter(|(key, _)| key.starts_with(prefix))
            .map(|(_, source)| *source)
            .fold(calibrated_by, Source::max)
    };

    let mut values = json!(profile);
    values["context"] = json!(context);
    let mut settings = Map::from_iter(
        sources
            .iter()
            .map(|(&key, source)| (key.into(), json!({"value": values[key], "source": source}))),
    );
    let by_type = in_force(mode)
        .by_type()
        .into_iter()
        .map(|(kind, value)| (format!("temperature_{kind}"), value));
    for (key, value) in by_type.chain([("noul_floor".into(), in_force(mode).noul_floor)]) {
        let shared = sources.get("temperature").filter(|_| key != "noul_floor");
        let source = source_of(&key).max(shared.copied().unwrap_or(Source::Default));
        settings.insert(key, json!({"value": value, "source": source}));
    }
    let overrides = sources
        .iter()
        .filter(|(_, source)| **source > Source::Profile)
        .map(|(&key, _)| (key.into(), values[key].clone()));
    let is_routed = mode == AttentionMode::Bidirectional
        && profile.two_way_window.max(profile.max_total_tokens) > 0;
    let images = package.prompter.sizing().ok().map(|sizing| {
let file = package.vision.as_ref().and_then(|tower| Some(tower.file.as_ref()?.file_name()?.to_string_lossy()));
json!({"max_images": profile.max_images, "max_pixels": sizing.max_pixels, "tokens": sizing.tokens(), "temperature": in_force(mode).image, "mmproj": file})
});
    let cached = |part: usize| {
        decider
            .engines
            .iter()
            .map(|engine| engine.cached_records()[part])
            .sum::<usize>()
    };
    json!({
        "ok": true,
        "model": model.name(),
        "version": env!("CARGO_PKG_VERSION"),
        "architecture": package.checkpoint.config().architecture.to_string(),
        "weights": package.precision().map(|precision| precision.to_string()),
        "made_from": package.decision.made_from,
        "contract": {"name": contract.name, "confirmed": contract.confirmed, "sha256": contract.sha256(), "probability_floor": contract.probability_floor},
        "attention_mode": mode,
        "modes": decider.modes(),
        "calibrated": calibration.is_some(),
        "temperatures": Map::from_iter(decider.modes().into_iter().map(|mode| (mode.to_string(), json!(in_force(mode))))),
        "score_confidence": package.score_confidence,
        "max_options": contract.labels.len(),
        "context": context,
        "images": images,
        "boxes": package.finds_boxes(),
        "profile": {"name": package.profile.name, "overrides": Map::from_iter(overrides)},
        "settings": settings,
        "cache": {"records": cached(0), "bytes": cached(1)},
        "kernels": decider.engines[0].ops().kernels(),
        "replicas": decider.engines.len(),
        "self_checks_passed": model.checks_passed,
        "notices": package.notices_for_answers(calibration.is_some()),

        "temperature_by_type": in_force(mode).by_type(),
        "temperature_source": source_of("temperature"),
        "noul_floor": {"value": in_force(mode).noul_floor, "source": source_of("noul_floor")},
        "selector": profile.selector,
        "max_state_tokens": profile.state_limit(context),
        "serving": {"attention_mode": if is_routed { "auto".into() } else { mode.to_string() }},
        "auto": {"engine": "one", "max_total_tokens": profile.max_total_tokens, "two_way_window": profile.two_way_window},
        "readout": {"orders": if profile.orders == Orders::One { json!("off") } else { json!(profile.orders) }, "choice_cutoff": profile.orders_cutoff},
    })
}

/// Counters and histograms for Prometheus.
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "OpenMetrics text", body = String)))]
pub async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    (
        [(
            CONTENT_TYPE,
            "application/openmetrics-text; version=1.0.0; charset=utf-8",
        )],
        app.metrics.text(app.queue.depth(), app.models().is_ok()),
    )
}

/// Reads each model's calibration again from the file that it came from. The weights stay loaded.
#[utoipa::path(post, path = "/v1/calibration/reload", responses(
    (status = 200, description = "The calibration of each model", body = Object),
    (status = 422, description = "A file cannot be used, and nothing changed", body = ErrorBody),
))]
pub async fn reload(State(app): State<Arc<App>>) -> Result<Json<Value>, ServeError> {
    let reloading = app.clone();
    tokio::task::spawn_blocking(move || reloading.reload())
        .await
        .map_err(|_| ServeError::crashed())??;
    Ok(Json(
        app.models()?
            .0
            .iter()
            .map(|model| (model.name(), json!(model.decider.calibration().as_deref())))
            .collect(),
    ))
}
