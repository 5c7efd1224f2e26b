//! What can go wrong with one HTTP attempt, with one row, and with a whole run.

use std::error::Error;
use std::io;

use fulmen_data::{DataError, ReadError};
use fulmen_decision::AttentionMode;
use fulmen_decision::json::JsonError;
use fulmen_formats::FormatError;

/// Why a server cannot be used. A field `endpoint` holds its URL without any secrets.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ClientError {
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    File(#[from] FormatError),
    #[error("--endpoint must be a URL, such as http://127.0.0.1:8741")]
    InvalidUrl,
    #[error("cannot set up HTTP: {}", root_cause(.0))]
    HttpSetup(reqwest::Error),
    #[error("this server returns raw logits and names its temperatures; leave out --applied")]
    NeedlessApplied,
    /// A row cannot be written as a request's body, for example because an image file is gone.
    #[error("{0}")]
    RequestBody(Box<dyn Error + Send + Sync>),
    #[error("the answer of {endpoint} is {cause}; check the URL")]
    InvalidJson { endpoint: String, cause: JsonError },
    #[error("{endpoint}: {response}; pass --endpoint-key")]
    Unauthorized {
        endpoint: String,
        response: ErrorResponse,
    },
    #[error("{endpoint}: {response}; check the URL")]
    UnexpectedStatus {
        endpoint: String,
        response: ErrorResponse,
    },
    #[error(
        "{endpoint} keeps failing ({cause}); check the server, and run the same command to go on"
    )]
    KeepsFailing {
        endpoint: String,
        cause: AttemptError,
    },
    #[error(
        "{endpoint} now answers with another model; serve the first one again, and run the same \
         command to go on"
    )]
    ModelChanged { endpoint: String },
    #[error(
        "{endpoint} does not confirm that its answers are {asked}, so it may have ignored that \
         mode, as llama-server does; leave out --attention-mode"
    )]
    ModeNotConfirmed {
        endpoint: String,
        asked: AttentionMode,
    },
    #[error("{endpoint} refuses every row: {cause}")]
    RefusesEveryRow {
        endpoint: String,
        cause: Box<RowRejection>,
    },
    /// The server refused the one request of `Endpoint::answer`, or kept failing on it.
    #[error("{0}")]
    Rejected(Box<RowRejection>),
}

/// An HTTP response with an error status.
#[derive(Debug, thiserror::Error)]
#[error("the server answered {status}: {message}")]
pub struct ErrorResponse {
    /// The HTTP status code.
    pub status: u16,
    /// The start of the server's own explanation.
    pub message: String,
}

/// Why one attempt at a request failed in a way that is worth a retry.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum AttemptError {
    #[error("{}", root_cause(.0))]
    Send(reqwest::Error),
    #[error("{}", root_cause(.0))]
    Receive(io::Error),
    #[error("its answer is over {} MiB", limit_bytes >> 20)]
    ResponseTooLarge { limit_bytes: u64 },
    #[error(transparent)]
    Status(ErrorResponse),
}

/// Why one row got no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum RowRejection {
    /// The server responded with an error.
    #[error(transparent)]
    Status(ErrorResponse),
    /// The server's answers do not fit the row's questions.
    #[error(transparent)]
    InvalidAnswer(ReadError),
}

/// Why a request failed after all retries, by what that means for other requests.
pub(crate) enum RequestFailure {
    /// The fault lies with this request, so other requests may succeed.
    Refused(Box<RowRejection>),
    /// The server keeps failing on this request, and may be failing on all.
    ServerError(ErrorResponse),
    /// No other request would succeed either.
    Fatal(ClientError),
}

impl From<ReadError> for RequestFailure {
    fn from(error: ReadError) -> Self {
        Self::Refused(Box::new(RowRejection::InvalidAnswer(error)))
    }
}

/// The message of the innermost error, which is the most specific, such as "Connection refused".
fn root_cause(error: &(dyn Error + 'static)) -> String {
    let mut innermost = error;
    while let Some(source) = innermost.source() {
        innermost = source;
    }
    innermost.to_string()
}
