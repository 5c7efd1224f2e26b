//! Serves the playground, a web page for trying requests, from files embedded in the binary.
//!
//! The files contain nothing about the model, so their routes need no API key.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// Lets the page connect only to this server, and run only the scripts that this server sends.
const SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
                               img-src data:; connect-src 'self'; base-uri 'none'; \
                               form-action 'none'; frame-ancestors 'none'";

/// Embeds `index.html` for the route `/`, and each named file for the route `/playground/NAME`.
macro_rules! embed_files {
    ($($name:literal),*) => {
        &[
            ("/", include_str!("../playground/index.html")),
            $((
                concat!("/playground/", $name),
                include_str!(concat!("../playground/", $name)),
            )),*
        ]
    };
}

/// The route and the content of each file.
const FILES: &[(&str, &str)] = embed_files!(
    "answers.js",
    "asking.js",
    "cards.js",
    "debug.js",
    "dom.js",
    "drafts.js",
    "errors.js",
    "images.js",
    "json.js",
    "main.js",
    "marks.js",
    "questions.js",
    "record.js",
    "rows.js",
    "saving.js",
    "server.js",
    "sides.js",
    "sliders.js",
    "snippets.js",
    "state.js",
    "storage.js",
    "style.css"
);

/// Returns whether `route` is the route of one of the playground's files.
pub fn is_route(route: &str) -> bool {
    FILES.iter().any(|(file_route, _)| *file_route == route)
}

/// Returns a router with one route for each file.
pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut router = Router::new();
    for &(route, content) in FILES {
        let content_type = match route.rsplit_once('.') {
            Some((_, "js")) => "text/javascript; charset=utf-8",
            Some((_, "css")) => "text/css; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, content_type),
            (CONTENT_SECURITY_POLICY, SECURITY_POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router = router.route(route, get(move || async move { (headers, content) }));
    }
    router
}
