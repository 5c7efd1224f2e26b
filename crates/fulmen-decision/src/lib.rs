//! Requests, contracts, profiles, prompts and answers: everything about a decision except the model.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod answer;
mod boxes;
mod calibration;
mod contract;
mod decision_file;
mod error;
mod frame;
mod generation;
mod images;
mod inquiry;
pub mod json;
mod long_record;
mod profile;
mod prompt;
mod reasoning;
mod request;
mod reread;
mod response;
mod row_prompts;
mod second_reads;
mod serve_config;
mod switches;
mod template;
mod tokenizer;

pub use answer::{Answer, ScoreConfidence, first_maximum, log_softmax, softmax};
pub use boxes::{Bounds, BoxQuestion, BoxRules};
pub use calibration::{Band, Calibration, TEMPERATURE_RANGE, Temperatures, USUAL_NOUL_FLOOR};
pub use contract::Contract;
pub use decision_file::DecisionFile;
pub use error::{ContractError, RequestError};
pub use fulmen_image::Image;
pub use generation::Generation;
pub use images::{Attachments, ImageRules};
pub use inquiry::{Inquiry, Pass, Policy, Reading};
pub use profile::{
    Orders, OrdersGate, Profile, ProfileChoice, ProfileKeys, RereadLayout, Resolved, SETTINGS,
    Selector, Setting, Source, Switch, Tempering,
};
pub use prompt::{Prompt, Prompter};
pub use reasoning::ReasoningRules;
pub use request::{
    AnswerOption, AttentionMode, MAX_BODY_BYTES, MAX_REQUEST_BYTES, Question, QuestionType, Request,
};
pub use reread::Rereader;
pub use response::{AttentionReason, Response, Usage, common_prefix_len};
pub use serve_config::ServeConfig;
pub use tokenizer::{ChatSettings, Split, TokenKind, Tokenizer, Vocabulary};
