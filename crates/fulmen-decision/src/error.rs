use crate::json::JsonError;
use crate::{MAX_BODY_BYTES, MAX_REQUEST_BYTES};

/// Why a request cannot be answered. The fault is the caller's.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RequestError {
    #[error("the request is {0}")]
    Json(JsonError),
    #[error("{0}")]
    Malformed(String),
    #[error("question {id:?}: {reason}")]
    Question { id: String, reason: String },
    #[error("\"questions\" is empty; ask at least one")]
    NoQuestions,
    /// An option of the request that is unknown or not served.
    #[error("{0}")]
    Setting(String),
    /// An image that cannot be read, or one too many.
    #[error("{0}")]
    Images(String),
    #[error("unsupported_assets: {0}")]
    Assets(String),
    #[error("the request's text is over the limit of {} MiB, which is too many tokens, or it is over {} MiB with its images; shorten the record", MAX_REQUEST_BYTES >> 20, MAX_BODY_BYTES >> 20)]
    TooLarge,
    #[error(
        "question {id:?} has {found} options, and this model takes at most {limit} options per choice, and as many options per score"
    )]
    TooManyOptions {
        id: String,
        found: usize,
        limit: usize,
    },
    #[error(
        "question {id:?} needs at least {tokens} tokens, over the maximum context length of {context}; \
         shorten it, or serve with a larger --context or another --selector"
    )]
    TooLong {
        id: String,
        tokens: usize,
        context: usize,
    },
    #[error(
        "the record has over {limit} tokens, the most that this server's context window allows it; shorten it, or serve with another --selector"
    )]
    RecordTooLong { limit: usize },
    #[error(
        "the request's prompts have over {limit} tokens in all: too many tokens; ask fewer questions at once"
    )]
    TooManyTokens { limit: usize },
    #[error("the caller left before the request was read")]
    Abandoned,
}

impl RequestError {
    /// What is wrong with the image at `index`, from 0.
    pub fn image(index: usize, reason: String) -> Self {
        Self::Images(format!("image {}: {reason}", index + 1))
    }
}

/// Why a contract or a tokenizer cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ContractError {
    #[error("the tokenizer cannot be used: {0}")]
    Tokenizer(String),
    #[error("the template of contract {name} is broken: {reason}")]
    Template { name: String, reason: String },
    #[error(
        "label {label:?} of contract {name} is not a token of its own in this model's vocabulary; check that the tokenizer belongs to the model, or pass --contract"
    )]
    Label { name: String, label: String },
    #[error(
        "contract {name} has fewer than two labels that are single tokens in this model's vocabulary; pass another with --contract"
    )]
    NoLabels { name: String },
}
