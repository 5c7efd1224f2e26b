//! Every failure as a status and a JSON body, with the codes of H2O's server.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use fulmen_decision::RequestError;
use serde_json::json;

pub enum ServeError {
    Request(RequestError),
    TooLarge,
    WrongMethod,
    Busy,
    Engine(String),
}

impl From<RequestError> for ServeError {
    fn from(error: RequestError) -> Self {
        Self::Request(error)
    }
}

impl ServeError {
    /// The work panicked. The panic's own message is in the server's log.
    pub fn crashed() -> Self {
        Self::Engine("the engine failed on this request, which is a bug in Fulmen".into())
    }
}

impl IntoResponse for ServeError {
    fn into_response(self) -> Response {
        let body = |detail: &str| Json(json!({"detail": detail}));
        match self {
            Self::Request(error) => {
                let status = match error {
                    RequestError::NoQuestions | RequestError::Setting(_) => StatusCode::BAD_REQUEST,
                    RequestError::Json(_)
                    | RequestError::Malformed(_)
                    | RequestError::Question { .. }
                    | RequestError::Images
                    | RequestError::TooManyOptions { .. }
                    | RequestError::TooLong { .. }
                    | RequestError::TooManyTokens { .. } => StatusCode::UNPROCESSABLE_ENTITY,
                };
                (status, body(&error.to_string())).into_response()
            }
            Self::TooLarge => {
                (StatusCode::PAYLOAD_TOO_LARGE, body(&fulmen_decision::Request::too_large().to_string()))
                    .into_response()
            }
            Self::WrongMethod => {
                (StatusCode::METHOD_NOT_ALLOWED, body("use POST for /v1/systemone and GET for /health"))
                    .into_response()
            }
            Self::Busy => {
                (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], body("the queue is full; try again"))
                    .into_response()
            }
            Self::Engine(reason) => (StatusCode::BAD_GATEWAY, body(&reason)).into_response(),
        }
    }
}
