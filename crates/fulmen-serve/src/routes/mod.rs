//! The router, and the OpenAPI document that is derived from the handlers.
//!
//! The doc comments of handlers and of `ToSchema` types are the text of that document.

mod decisions;
mod health_report;
mod questions;
mod status;
mod systemone;

use std::sync::Arc;

use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::middleware::from_fn_with_state;
use axum::routing::get;
use axum::{Json, Router};
use serde_json::json;
use tower::ServiceBuilder;
use tower_http::request_id::{PropagateRequestIdLayer, SetRequestIdLayer};
use tower_http::timeout::{DeadlineBody, RequestBodyDeadlineLayer};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Info, OpenApi, Paths};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::api_error::ApiError;
use crate::app::AppState;
use crate::body::BODY_TIMEOUT;
use crate::request_id::{NewRequestId, drop_invalid_id};
use crate::sites::cors_layer;
use crate::unread_body::discard_unread_body;
use crate::{access, playground, recorder};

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
    // A request passes through these from the top down.
    let layers = ServiceBuilder::new()
        .layer(RequestBodyDeadlineLayer::new(BODY_TIMEOUT))
        .map_request(|request: Request<DeadlineBody<Body>>| request.map(Body::new))
        .map_request(discard_unread_body)
        .map_request(drop_invalid_id)
        .layer(SetRequestIdLayer::x_request_id(NewRequestId))
        .layer(PropagateRequestIdLayer::x_request_id())
        .layer(from_fn_with_state(app.clone(), recorder::record))
        .option_layer(cors_layer(&app.options.allowed_origins))
        .layer(from_fn_with_state(app.clone(), access::authorize));
    router
        .route("/openapi.json", get(|| async { Json(document) }))
        .merge(playground::router())
        .method_not_allowed_fallback(|| async { ApiError::WrongMethod })
        .fallback(|| async { (StatusCode::NOT_FOUND, Json(json!({"error": "not found"}))) })
        .layer(layers)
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
