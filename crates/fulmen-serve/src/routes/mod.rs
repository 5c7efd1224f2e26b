//! The routes, and the OpenAPI document that is derived from their handlers.

mod decisions;
pub mod playground;
mod status;
mod systemone;

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router, middleware};
use serde_json::json;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Info, OpenApi, Paths};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::access;
use crate::app::App;
use crate::error::ServeError;

pub const DECISIONS: &str = "/v1/decisions";
pub const HEALTH: &str = "/health";
pub const METRICS: &str = "/metrics";

pub fn router(app: Arc<App>) -> Router {
    let (router, mut document) = OpenApiRouter::with_openapi(OpenApi::new(
        Info::new("Fulmen", env!("CARGO_PKG_VERSION")),
        Paths::new(),
    ))
    .routes(routes!(systemone::systemone))
    .routes(routes!(systemone::alias))
    .routes(routes!(decisions::decisions))
    .routes(routes!(status::models))
    .routes(routes!(status::health))
    .routes(routes!(status::metrics))
    .routes(routes!(status::reload))
    .split_for_parts();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme(
            "key",
            SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
        );
    document.security = Some(vec![
        SecurityRequirement::default(),
        SecurityRequirement::new("key", [""; 0]),
    ]);
    router
        .route("/openapi.json", get(|| async { Json(document) }))
        .merge(playground::router())
        .method_not_allowed_fallback(|| async { ServeError::WrongMethod })
        .fallback(|| async { (StatusCode::NOT_FOUND, Json(json!({"error": "not found"}))) })
        .layer(middleware::from_fn_with_state(app.clone(), access::guard))
        .with_state(app)
}
