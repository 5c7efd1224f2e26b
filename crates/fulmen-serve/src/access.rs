//! The middleware that decides who may call the server, and as whom.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use axum::middleware::Next;
use axum::response::Response;
use fulmen_engine::CacheOwner;
use fulmen_formats::sha256;

use crate::api_error::{ApiError, ErrorFormat};
use crate::app::AppState;
use crate::sites::check_site;
use crate::{paths, playground};

/// Passes an authorized request to its handler, with its [`CacheOwner`] as an extension. A request
/// for a public route passes without one if it has no key.
pub async fn authorize(
    State(app): State<Arc<AppState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let route = paths::route_of(&request);
    let is_public_route = route == paths::HEALTH || playground::is_route(route);
    let error_format = match route {
        paths::DECISIONS => ErrorFormat::OpenAi,
        _ => ErrorFormat::Native,
    };
    match identify(&app, request.headers()) {
        Ok(owner) => _ = request.extensions_mut().insert(owner),
        Err(ApiError::Unauthorized) if is_public_route => {}
        Err(error) => return error.into_response_as(error_format),
    }
    next.run(request).await
}

/// Each key is an owner. Without keys, all callers are one owner, and a foreign page is kept out by
/// its site, as nothing else would stop it.
fn identify(app: &AppState, headers: &HeaderMap) -> Result<CacheOwner, ApiError> {
    let keys = &app.options.api_keys;
    if keys.is_empty() {
        check_site(&app.options, headers)?;
        return Ok(CacheOwner::default());
    }
    let token = bearer_token(headers).ok_or(ApiError::Unauthorized)?;
    // Hashes are compared, so that the time taken says nothing about the keys.
    let token_hash = sha256(token);
    let index = keys.iter().position(|key| sha256(key) == token_hash);
    index.map(CacheOwner).ok_or(ApiError::Unauthorized)
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
