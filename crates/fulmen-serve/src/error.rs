//! Every failure as a status and a JSON body, with the codes of H2O's server.

use std::time::Duration;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use fulmen_decision::RequestError;
use serde::Serialize;
use utoipa::ToSchema;

use crate::body::BODY_TIMEOUT;

/// The panic's own message is in the server's log.
pub const CRASHED: &str = "the engine failed, which is a bug in Fulmen";

#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("{reason}")]
    Invalid { param: String, reason: String },
    #[error("this server needs its key; send `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error("this route does not take that method; see /openapi.json")]
    WrongMethod,
    #[error("the body did not arrive within {} s; send it again", BODY_TIMEOUT.as_secs())]
    Stalled,
    #[error("the Content-Encoding is unknown; use zstd, gzip, deflate, br or none")]
    UnknownEncoding,
    #[error("the calibration stays as it was: {0}")]
    NotReloaded(String),
    #[error("the queue is full; try again")]
    Busy,
    #[error("{0}")]
    Engine(String),
    #[error("there was no answer within {} s; shorten the request, or raise --timeout", .0.as_secs_f64())]
    TimedOut(Duration),
    #[error("the server is warming up; try again")]
    Warming,
    #[error("{0}")]
    Broken(String),
}

/// The body of every error.
#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    /// The cause and the fix.
    detail: String,
    /// The same in OpenAI's shape, on `/v1/decisions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<OpenAiError>,
}

#[derive(Serialize, ToSchema)]
struct OpenAiError {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    param: Option<String>,
    code: &'static str,
}

/// Names a failure in logs and metrics without quoting the request.
#[derive(Clone, Copy)]
pub struct Cause(pub &'static str);

impl ServeError {
    pub fn crashed() -> Self {
        Self::Engine(CRASHED.into())
    }

    fn status_and_cause(&self) -> (StatusCode, &'static str) {
        use RequestError::*;

        match self {
            Self::Request(NoQuestions | Setting(_) | Assets(_)) | Self::Invalid { .. } => {
                (StatusCode::BAD_REQUEST, "invalid_request")
            }
            Self::Request(Json(_) | Malformed(_) | Question { .. }) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "malformed")
            }
            Self::Request(Images(_)) => (StatusCode::UNPROCESSABLE_ENTITY, "images"),
            Self::Request(TooManyOptions { .. }) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "too_many_options")
            }
            Self::Request(TooLong { .. } | RecordTooLong { .. } | TooManyTokens { .. }) => {
                (StatusCode::UNPROCESSABLE_ENTITY, "context_length_exceeded")
            }
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::Stalled => (StatusCode::REQUEST_TIMEOUT, "stalled"),
            Self::Request(TooLarge) => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::UnknownEncoding => (StatusCode::UNPROCESSABLE_ENTITY, "unknown_encoding"),
            Self::NotReloaded(_) => (StatusCode::UNPROCESSABLE_ENTITY, "not_reloaded"),
            Self::Busy => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            Self::Engine(_) => (StatusCode::BAD_GATEWAY, "engine_failed"),
            Self::TimedOut(_) | Self::Request(Abandoned) => (StatusCode::BAD_GATEWAY, "timed_out"),
            Self::Warming => (StatusCode::SERVICE_UNAVAILABLE, "warming"),
            Self::Broken(_) => (StatusCode::SERVICE_UNAVAILABLE, "broken"),
        }
    }

    pub fn respond(self, for_openai: bool) -> Response {
        let ((status, code), detail) = (self.status_and_cause(), self.to_string());
        let error = for_openai.then(|| OpenAiError {
            message: detail.clone(),
            kind: if status.is_client_error() {
                "invalid_request_error"
            } else {
                "server_error"
            },
            param: if let Self::Invalid { param, .. } = &self {
                Some(param.clone())
            } else {
                None
            },
            code,
        });
        let mut response = (status, Json(ErrorBody { detail, error })).into_response();
        response.extensions_mut().insert(Cause(code));
        let header = match self {
            Self::Busy | Self::Warming => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
            Self::Unauthorized => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(header);
        response
    }
}

impl IntoResponse for ServeError {
    fn into_response(self) -> Response {
        self.respond(false)
    }
}
