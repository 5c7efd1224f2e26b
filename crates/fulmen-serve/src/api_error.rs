//! The ways in which a request can fail, and the HTTP status and JSON body of each.
//!
//! The status codes are the same as those of H2O's server.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use fulmen_decision::RequestError;
use fulmen_engine::EngineError;
use fulmen_formats::FormatError;
use fulmen_loader::{ErrorFormatter, LoadError};
use serde::Serialize;
use utoipa::ToSchema;

use crate::error::{CRASH_MESSAGE, DeviceFault};

/// An error message quotes at most this many characters of a name that the client sent.
pub const MAX_QUOTED_NAME_CHARS: usize = 100;
/// Serde's messages quote the client's values, so they are cut to this many characters.
const MAX_SERDE_MESSAGE_CHARS: usize = 300;

/// Why a request gets an error response.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{0}")]
    Request(#[from] RequestError),
    #[error(transparent)]
    MalformedBody(#[from] MalformedBodyError),
    /// A field of a `/v1/decisions` request is wrong. `param` is its path, such as `questions[2]`.
    #[error("{param}: {problem}")]
    InvalidParam {
        param: String,
        problem: ParamProblem,
    },
    #[error("the model {name:?} is not served; use {}", served.join(", "))]
    UnknownModel { name: String, served: Vec<String> },
    #[error("this server needs its key; send `Authorization: Bearer KEY`")]
    Unauthorized,
    #[error(
        "this server has no key, and does not answer to the name {0:?}; call it by its address, \
         or start it with --allow-host or --api-key"
    )]
    ForeignHost(String),
    #[error(
        "this server has no key, and takes no requests from the pages of {0:?}; start it with \
         --allow-origin to let them in"
    )]
    ForeignOrigin(String),
    #[error("this route does not take that method; see /openapi.json")]
    WrongMethod,
    #[error("the body did not arrive within {} s; send it again", .0.as_secs())]
    BodyTimedOut(Duration),
    #[error("the Content-Encoding is unknown; use zstd, gzip, deflate, br or none")]
    UnknownEncoding,
    #[error("the calibration stays as it was: {0}")]
    ReloadFailed(#[source] Box<LoadError>),
    #[error("the queue is full; try again")]
    Busy,
    #[error("other requests take up the memory that this one needs; try again")]
    NoMemory,
    /// The model failed on this request, and can still answer others.
    #[error("{0}")]
    Engine(#[source] Box<EngineError>),
    /// A panic interrupted this request.
    #[error("{}", CRASH_MESSAGE)]
    Crashed,
    /// A GPU failed permanently while this request was waiting or running.
    #[error("{0}")]
    DeviceFailed(DeviceFault),
    #[error(
        "there was no answer within {} s; shorten the request, or raise --timeout",
        .0.as_secs_f64()
    )]
    TimedOut(Duration),
    #[error("the server is warming up; try again")]
    WarmingUp,
    /// A model failed a self-check (a request whose right answer is stored with the model) at
    /// start-up, so no request is served.
    #[error("{0}")]
    SelfCheckFailed(#[source] Arc<EngineError>),
    /// A GPU had already failed permanently when this request arrived.
    #[error("{0}")]
    DeviceUnavailable(DeviceFault),
    /// A file of weights has changed since it was opened, so no request is served.
    #[error("{0}")]
    FileChanged(#[source] Arc<FormatError>),
    /// Any other `ApiError`, with the text that `ServerOptions::describe_error` wrote for that
    /// error.
    #[error("{message}")]
    Described {
        message: String,
        error: Box<ApiError>,
    },
}

/// Why a request's body cannot be turned into JSON.
#[derive(Debug, thiserror::Error)]
pub enum MalformedBodyError {
    #[error("the body was cut off; send it again")]
    Truncated,
    #[error("the body is not valid {encoding}: {cause}")]
    Decompression {
        encoding: String,
        cause: axum::Error,
    },
    #[error("the multipart body cannot be read: {0}")]
    Multipart(MultipartError),
    #[error("the multipart body has no part called {name}; put the JSON there")]
    MissingPart { name: &'static str },
    #[error("the request is not UTF-8 text; send JSON")]
    NotUtf8,
}

/// Why a multipart body cannot be split into its parts.
#[derive(Debug, thiserror::Error)]
pub enum MultipartError {
    #[error(transparent)]
    Syntax(#[from] multer::Error),
    #[error("it has two requests; send one")]
    DuplicateRequest,
    #[error("it has over {limit} parts; send fewer")]
    TooManyParts { limit: usize },
}

/// What is wrong with one field of a `/v1/decisions` request.
#[derive(Debug, thiserror::Error)]
pub enum ParamProblem {
    /// The field is missing, unknown or of the wrong type.
    #[error("{}", first_chars(.0, MAX_SERDE_MESSAGE_CHARS))]
    Schema(serde_json::Error),
    #[error("ask from 1 to {max}")]
    QuestionCount { max: usize },
    #[error("it must be a JSON object")]
    NotAnObject,
    #[error("the list is empty; send a string, or at least one message")]
    EmptyInput,
    #[error("URLs are not fetched; send the image as a base64 data URL")]
    LinkedImage,
    #[error("a choice needs at least two options")]
    TooFewChoices,
    #[error("two choices have the same value")]
    DuplicateChoice,
}

/// Returns the first `count` characters of `text`.
pub fn first_chars(text: impl Display, count: usize) -> String {
    text.to_string().chars().take(count).collect()
}

/// The body of every error response.
#[derive(Serialize, ToSchema)]
pub struct ErrorBody {
    /// What went wrong, and how to fix it.
    detail: String,
    /// The same error in OpenAI's format. Only `/v1/decisions` returns it.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<OpenAiError>,
}

/// An error in the format of OpenAI's API.
#[derive(Serialize, ToSchema)]
struct OpenAiError {
    message: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// The field of the request that is wrong, if the error is about one field.
    param: Option<String>,
    code: &'static str,
}

/// A response extension that names the failure in logs and metrics, without quoting the request.
#[derive(Clone, Copy)]
pub struct ErrorCode(pub &'static str);

/// Which fields the body of an error response has.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum ErrorFormat {
    /// Only `detail`, as on `/v1/systemone`.
    Native,
    /// `detail`, and the `error` object that OpenAI's SDK reads.
    OpenAi,
}

impl ApiError {
    /// Replaces the error's message by the text that `describe` writes, which may add a hint. An
    /// error that is already `Described` is returned unchanged.
    pub fn described_by(self, describe: ErrorFormatter) -> Self {
        if matches!(self, Self::Described { .. }) {
            return self;
        }
        Self::Described {
            message: describe(&self),
            error: Box::new(self),
        }
    }

    /// The error inside a `Described` wrapper, or else `self`.
    fn undescribed(&self) -> &Self {
        match self {
            Self::Described { error, .. } => error,
            _ => self,
        }
    }

    fn status_and_code(&self) -> (StatusCode, &'static str) {
        match self {
            Self::Described { error, .. } => error.status_and_code(),
            Self::Request(error) => request_status_and_code(error),
            Self::InvalidParam { .. } | Self::UnknownModel { .. } => {
                (StatusCode::BAD_REQUEST, "invalid_request")
            }
            Self::MalformedBody(_) => (StatusCode::UNPROCESSABLE_ENTITY, "malformed"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "invalid_api_key"),
            Self::ForeignHost(_) => (StatusCode::FORBIDDEN, "foreign_host"),
            Self::ForeignOrigin(_) => (StatusCode::FORBIDDEN, "foreign_origin"),
            Self::WrongMethod => (StatusCode::METHOD_NOT_ALLOWED, "wrong_method"),
            Self::BodyTimedOut(_) => (StatusCode::REQUEST_TIMEOUT, "stalled"),
            Self::UnknownEncoding => (StatusCode::UNPROCESSABLE_ENTITY, "unknown_encoding"),
            Self::ReloadFailed(_) => (StatusCode::UNPROCESSABLE_ENTITY, "not_reloaded"),
            Self::Busy | Self::NoMemory => (StatusCode::TOO_MANY_REQUESTS, "busy"),
            Self::Engine(_) | Self::Crashed | Self::DeviceFailed(_) => {
                (StatusCode::BAD_GATEWAY, "engine_failed")
            }
            Self::TimedOut(_) => (StatusCode::BAD_GATEWAY, "timed_out"),
            Self::WarmingUp => (StatusCode::SERVICE_UNAVAILABLE, "warming"),
            Self::SelfCheckFailed(_) | Self::DeviceUnavailable(_) | Self::FileChanged(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, "broken")
            }
        }
    }

    fn to_openai_error(&self) -> OpenAiError {
        let (status, code) = self.status_and_code();
        let kind = if status.is_client_error() {
            "invalid_request_error"
        } else {
            "server_error"
        };
        let param = match self.undescribed() {
            Self::InvalidParam { param, .. } => Some(param.clone()),
            Self::UnknownModel { .. } => Some("model".to_owned()),
            _ => None,
        };
        OpenAiError {
            message: self.to_string(),
            kind,
            param,
            code,
        }
    }

    /// Builds the HTTP response for this error.
    pub fn into_response_as(self, format: ErrorFormat) -> Response {
        let (status, code) = self.status_and_code();
        let body = ErrorBody {
            detail: self.to_string(),
            error: (format == ErrorFormat::OpenAi).then(|| self.to_openai_error()),
        };
        let mut response = (status, Json(body)).into_response();
        response.extensions_mut().insert(ErrorCode(code));
        let headers = response.headers_mut();
        match self.undescribed() {
            Self::Busy | Self::NoMemory | Self::WarmingUp => {
                headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
            }
            Self::Unauthorized => {
                headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            _ => {}
        }
        response
    }
}

fn request_status_and_code(error: &RequestError) -> (StatusCode, &'static str) {
    match error {
        RequestError::NoQuestions | RequestError::Setting(_) | RequestError::Assets(_) => {
            (StatusCode::BAD_REQUEST, "invalid_request")
        }
        RequestError::Json(_) | RequestError::Malformed(_) | RequestError::Question { .. } => {
            (StatusCode::UNPROCESSABLE_ENTITY, "malformed")
        }
        RequestError::Images(_) => (StatusCode::UNPROCESSABLE_ENTITY, "images"),
        RequestError::TooManyOptions { .. } => {
            (StatusCode::UNPROCESSABLE_ENTITY, "too_many_options")
        }
        RequestError::TooLong { .. }
        | RequestError::RecordTooLong { .. }
        | RequestError::NoRoomForRecord { .. }
        | RequestError::TooManyTokens { .. } => {
            (StatusCode::UNPROCESSABLE_ENTITY, "context_length_exceeded")
        }
        RequestError::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
        RequestError::Abandoned => (StatusCode::BAD_GATEWAY, "timed_out"),
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.into_response_as(ErrorFormat::Native)
    }
}
