//! The playground's files. They hold nothing of the model, so they need no key.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// The page can reach nothing but this server, and run no script but these.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! files {
    ($($name:literal),*) => {
        &[("/", include_str!("../../playground/index.html")), $((concat!("/playground/", $name), include_str!(concat!("../../playground/", $name)))),*]
    };
}

/// Each route, and its text.
const FILES: &[(&str, &str)] = files!(
    "answers.js",
    "dom.js",
    "json.js",
    "main.js",
    "marks.js",
    "questions.js",
    "record.js",
    "sliders.js",
    "snippets.js",
    "style.css",
    "tempering.js"
);

pub fn has(route: &str) -> bool {
    FILES.iter().any(|(own, _)| *own == route)
}

pub fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.iter().fold(Router::new(), |router, &(route, text)| {
        let kind = match route.rsplit_once('.') {
            Some((_, "js")) => "text/javascript; charset=utf-8",
            Some((_, "css")) => "text/css; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(route, get(move || async move { (headers, text) }))
    })
}
