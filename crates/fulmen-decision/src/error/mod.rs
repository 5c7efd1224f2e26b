//! The errors of requests, and of the contracts and tokenizers that turn requests into prompts.

mod contract;
mod request;

pub use contract::{
    ChatTemplateError, ContractError, NoImageSupport, PromptError, TokenizeError, UnusableTokenizer,
};
pub use request::{
    AssetError, AssetsError, ImagesError, MissingBoxToken, QuestionError, RequestError,
    RequestSettingError, RequestShapeError,
};

/// A cause that may come from any crate, and that is only ever shown.
pub type BoxedError = Box<dyn std::error::Error + Send + Sync>;
