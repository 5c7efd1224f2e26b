//! The router, and the OpenAPI document that is derived from the handlers.
//!
//! The doc comments of handlers and of `ToSchema` types are the text of that document.

mod decisions;
mod health_report;
mod questions;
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

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::{access, playground};

/// Returns the router of the whole server.
pub fn router(app: Arc<AppState>) -> Router {
    let info = Info::new("Fulmen", env!("CARGO_PKG_VERSION"));
    let (router, mut document) = OpenApiRouter::with_openapi(OpenApi::new(info, Paths::new()))
        .routes(routes!(systemone::systemone))
        .routes(routes!(systemone::alias))
        .routes(routes!(decisions::decisions))
        .routes(routes!(status::models))
        .routes(routes!(questions::questions))
        .routes(routes!(status::health))
        .routes(routes!(status::metrics))
        .routes(routes!(status::reload))
        .split_for_parts();
    document_optional_api_key(&mut document);
    router
        .route("/openapi.json", get(|| async { Json(document) }))
        .merge(playground::router())
        .method_not_allowed_fallback(|| async { ApiError::WrongMethod })
        .fallback(|| async { (StatusCode::NOT_FOUND, Json(json!({"error": "not found"}))) })
        .layer(middleware::from_fn_with_state(
            app.clone(),
            access::authorize_and_record,
        ))
        .with_state(app)
}

/// Declares that a request carries either no credentials or a bearer token.
fn document_optional_api_key(document: &mut OpenApi) {
    const SCHEME_NAME: &str = "key";
    const NO_SCOPES: [&str; 0] = [];

    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document
        .components
        .get_or_insert_default()
        .add_security_scheme(SCHEME_NAME, bearer);
    document.security = Some(vec![
        SecurityRequirement::default(),
        SecurityRequirement::new(SCHEME_NAME, NO_SCOPES),
    ]);
}
