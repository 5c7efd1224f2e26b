//! Requests, contracts, prompts and answers: everything about a decision except the model.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod answer;
mod calibration;
mod contract;
mod decision_file;
mod error;
pub mod json;
mod prompt;
mod request;
mod response;
mod serve_config;
mod template;
mod tokenizer;

pub use answer::{Answer, ScoreConfidence, first_maximum, log_softmax, softmax};
pub use calibration::{Band, Calibration, TEMPERATURE_RANGE, Temperatures};
pub use contract::Contract;
pub use decision_file::DecisionFile;
pub use error::{ContractError, RequestError};
pub use prompt::{Prompt, Prompter};
pub use request::{AnswerOption, AttentionMode, MAX_REQUEST_BYTES, Question, QuestionType, Request};
pub use response::{Responder, Response, Usage, common_prefix_len};
pub use serve_config::ServeConfig;
pub use tokenizer::{ChatSettings, Split, TokenKind, Tokenizer, Vocabulary};
