//! Requests, contracts, profiles, prompts and answers: everything about a decision but the model.
//!
//! A [`Request`] holds a *record* (any JSON value) and typed questions about it. A [`Prompter`]
//! renders one [`Prompt`] for each question, as the model's [`Contract`] lays down. A *read* is the
//! result of running one prompt: the logits of the options' label tokens. A [`LogitCalibrator`]
//! turns those logits into probabilities, from which an [`Answer`] is made. An [`Inquiry`] takes
//! one request through all of these steps, under the serving settings of a [`Profile`].
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod answer;
mod attention;
mod bounds;
mod box_decoder;
mod box_search;
mod by_type;
mod calibration;
mod chat_format;
mod chat_markup;
mod contract;
mod decision_file;
mod error;
mod generation;
mod images;
mod inquiry;
pub mod json;
mod limits;
mod long_record;
mod probabilities;
mod profile;
mod prompt;
mod prompter;
mod question;
mod question_calibrator;
mod reasoning;
mod recurring;
mod request;
mod reread;
mod response;
mod row_prompts;
mod serve_config;
mod serve_config_keys;
mod template;
mod tokenizer;
mod usage;

pub use answer::{Answer, ScoreConfidence};
pub use attention::{AttentionMode, AttentionReason};
pub use bounds::Bounds;
pub use by_type::ByType;
pub use calibration::{
    BENCHMARK_NOUL_FLOOR, Calibration, CalibrationOverrides, TEMPERATURE_RANGE, TemperatureBand,
    Temperatures,
};
pub use chat_markup::ChatMarkup;
pub use contract::{BoxRules, Contract, ImageRules, ReasoningRules};
pub use decision_file::{DecisionFile, RecordedColumns, RecordedQuestions};
pub use error::{
    BoxedError, ChatTemplateError, ContractError, NoImageSupport, RequestError,
    RequestSettingError, TokenizeError, UnusableTokenizer,
};
pub use fulmen_image::Image;
pub use generation::Generation;
pub use images::{Attachments, image_placeholder, keep_image_links_as_text};
pub use inquiry::{Inquiry, QuestionRead, ReadKind, ServingPolicy};
pub use limits::{MAX_BODY_BYTES, MAX_IMAGES, MAX_REQUEST_BYTES};
pub use probabilities::{LogitCalibrator, first_maximum, log_softmax, softmax};
pub use profile::{
    OnOff, Orders, OrdersGate, Profile, ProfileChoice, ProfileError, ProfileKeys, ProfileSetting,
    RereadLayout, ResolvedProfile, SETTINGS, Selector, SettingSource,
};
pub use prompt::{Prompt, common_prefix_len};
pub use prompter::Prompter;
pub use question::{AnswerOption, BoxQuestion, Question, QuestionType};
pub use question_calibrator::{AskedQuestion, QuestionCalibrator};
pub use recurring::{
    AutomationThreshold, MAX_BIAS, QuestionKey, QuestionValues, ThresholdScope, level_name,
};
pub use request::{
    Request, RequestKwargs, SystemOneRequest, TypedQuestion, TypedQuestionKind, explain_wrong_field,
};
pub use reread::Rereader;
pub use response::Response;
pub use serve_config::{ServeConfig, ServeConfigError};
pub use tokenizer::{ChatSettings, TokenKind, Tokenizer, Vocabulary, WordSplit};
pub use usage::Usage;
