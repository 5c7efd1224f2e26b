//! The reasons for which a request is refused.
//!
//! A string field named `found`, `name` or `reference` holds the
//! [`excerpt`](crate::json::Json::excerpt) of a part of the request, which is already quoted.
//!
//! `kwargs` is the request's object of further settings. `orders` is the number of orders in which
//! a choice's options are read, and `effort` names a level of effort, which changes nothing.

use super::BoxedError;
use super::contract::{NoImageSupport, PromptError};
use crate::calibration::CalibrationRangeError;
use crate::json::JsonError;
use crate::limits::{
    MAX_ANALYSIS_TOKENS, MAX_ASSET_REFERENCE_BYTES, MAX_BODY_BYTES, MAX_IMAGES, MAX_QUESTIONS,
    MAX_REQUEST_BYTES, MAX_REQUEST_TOKENS,
};

/// Why a request cannot be answered. The fault is the caller's.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RequestError {
    #[error("the request is {0}")]
    Json(JsonError),
    /// The request as a whole is unusable. The server adds causes of its own, such as a broken
    /// multipart body.
    #[error("{0}")]
    Malformed(BoxedError),
    #[error("question {id:?}: {reason}")]
    Question { id: String, reason: QuestionError },
    #[error("\"questions\" is empty; ask at least one")]
    NoQuestions,
    #[error(transparent)]
    Setting(#[from] RequestSettingError),
    #[error(transparent)]
    Images(#[from] ImagesError),
    #[error("unsupported_assets: {0}")]
    Assets(AssetsError),
    #[error(
        "the request's text is over the limit of {} MiB, which is too many tokens, or it is over \
         {} MiB with its images; shorten the record",
        MAX_REQUEST_BYTES >> 20,
        MAX_BODY_BYTES >> 20
    )]
    TooLarge,
    #[error(
        "question {id:?} has {found} options, and this model takes at most {limit} options per \
         choice, and as many options per score"
    )]
    TooManyOptions {
        id: String,
        found: usize,
        limit: usize,
    },
    #[error(
        "question {id:?} needs at least {tokens} tokens, over the maximum context length of \
         {context}; shorten it"
    )]
    TooLong {
        id: String,
        tokens: usize,
        context: usize,
    },
    #[error(
        "the record has over {limit} tokens, the most that this server's context window allows \
         it; shorten it"
    )]
    RecordTooLong { limit: usize },
    #[error(
        "question {id:?} leaves no room for the record in the maximum context length of \
         {context}; shorten the question"
    )]
    NoRoomForRecord { id: String, context: usize },
    #[error(
        "the request's prompts have over {limit} tokens in all: too many tokens; ask fewer \
         questions at once"
    )]
    TooManyTokens { limit: usize },
    /// The caller stopped waiting for the answer, so the remaining work is skipped.
    #[error("the caller left before the request was read")]
    Abandoned,
}

impl RequestError {
    /// The request as a whole is unusable, because of `cause`.
    pub fn malformed(cause: impl Into<BoxedError>) -> Self {
        Self::Malformed(cause.into())
    }

    /// The image at `index`, counted from 0, cannot be used.
    pub fn image(index: usize, cause: impl Into<BoxedError>) -> Self {
        Self::Images(ImagesError::Unusable {
            number: index + 1,
            cause: cause.into(),
        })
    }

    /// The question with this `id` cannot be asked.
    pub(crate) fn question(id: &str, reason: impl Into<QuestionError>) -> Self {
        Self::Question {
            id: id.to_owned(),
            reason: reason.into(),
        }
    }

    /// Fails if a request's prompts have too many tokens together.
    pub(crate) fn check_total_tokens(total_tokens: usize) -> Result<(), Self> {
        if total_tokens > MAX_REQUEST_TOKENS {
            return Err(Self::TooManyTokens {
                limit: MAX_REQUEST_TOKENS,
            });
        }
        Ok(())
    }
}

/// What is wrong with the top level of a request's JSON.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RequestShapeError {
    #[error("expected a JSON object with \"state\" and \"questions\"")]
    NotAnObject,
    #[error("\"state\" is missing; put the record there")]
    MissingState,
    #[error("\"questions\" must be an object from each question's id to the question")]
    QuestionsNotAnObject,
    #[error("there are {count} questions; ask at most {MAX_QUESTIONS}")]
    TooManyQuestions { count: usize },
    #[error("\"debug\" must be true or false")]
    DebugNotBoolean,
}

/// Why one question cannot be asked. In the messages, "it" is the question.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum QuestionError {
    #[error("it must be an object with \"type\" and \"instructions\"")]
    NotAnObject,
    #[error("the type {found} is unknown; use choice, noul, score or box")]
    UnknownType { found: String },
    #[error("\"criteria\" must be an object from each option's name to its description or null")]
    InvalidChoiceCriteria,
    #[error("\"criteria\" must be a list of levels, lowest first")]
    InvalidScoreCriteria,
    #[error("\"criteria\" must be an object that describes \"true\" and \"false\", or absent")]
    InvalidNoulCriteria,
    #[error("its criteria have {name} twice; give each option its own name")]
    DuplicateOption { name: String },
    #[error("it holds an image; put that in the record or in \"images\", or refer to an asset")]
    HoldsImage,
    /// The answer is read at a prompt's last token, so a prompt needs at least one.
    #[error("the contract's template gives it an empty prompt")]
    EmptyPrompt,
    #[error("the contract's template must write each of `images` once; mend it, or send no image")]
    ImageMarkersMismatch,
    #[error(transparent)]
    Prompt(#[from] PromptError),
    #[error(transparent)]
    BoxToken(#[from] MissingBoxToken),
}

/// The vocabulary cannot spell one of the characters of a box.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("the vocabulary has no token for {0:?}, which a box needs")]
pub struct MissingBoxToken(pub(crate) char);

/// A setting in the request that is unknown, out of range or not served.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RequestSettingError {
    #[error("attention_mode {found} is unknown; use causal or bidirectional")]
    UnknownAttentionMode { found: String },
    #[error("attention_mode and kwargs.attention_mode disagree; send one")]
    AttentionModesDisagree,
    #[error(
        "attention_mode bidirectional is not served: this architecture reads one-way only; send \
         causal"
    )]
    TwoWayNotServed,
    /// A dataset row asks for two-way reading. A row that names `causal` is accepted.
    #[error("a row cannot choose its attention_mode; remove that key")]
    AttentionModeInRow,
    #[error("effort {found} is unknown; use fast, balanced, thorough")]
    UnknownEffort { found: String },
    #[error("kwargs.readout.orders {found} is unknown; use 1, 2 or auto")]
    UnknownOrders { found: String },
    #[error("{key} {found} is unknown; use a number")]
    NotANumber { key: &'static str, found: String },
    #[error("kwargs.temperature's type {found} is unknown; use choice, noul, score or image")]
    UnknownTemperatureType { found: String },
    #[error("in kwargs, {0}")]
    CalibrationOutOfRange(CalibrationRangeError),
    #[error(
        "kwargs.reasoning {found} is unknown; use true, or {{\"max_tokens\": N}} with N from 1 to \
         {MAX_ANALYSIS_TOKENS}"
    )]
    UnknownReasoning { found: String },
    #[error("reasoning is for text only; leave it out, or send no images and no box questions")]
    ReasoningWithImages,
    #[error(
        "reasoning is not served: the contract needs a [reasoning] table; mend it, or leave out \
         reasoning"
    )]
    ReasoningNeedsTable,
    #[error(
        "reasoning is not served: the contract needs its strings before_user and after_user \
         around the user's turn; mend it, or leave out reasoning"
    )]
    ReasoningNeedsUserTurn,
    #[error("box questions are off for this model")]
    BoxesOff,
    #[error("a box question needs an image; send one with the request")]
    BoxWithoutImage,
}

/// Why a request's images are refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ImagesError {
    /// `number` is counted from 1, as in the record's `[image N]`.
    #[error("image {number}: {cause}")]
    Unusable { number: usize, cause: BoxedError },
    #[error(
        "image {number}: it has no content; give a data URI, or an object with one under \"url\""
    )]
    NoContent { number: usize },
    /// The image is the file `name` of a multipart body.
    #[error("image {number}: the part {name}: {cause}")]
    UnusablePart {
        number: usize,
        name: String,
        cause: BoxedError,
    },
    #[error("this model reads text only, and no images: {0}")]
    TextOnlyModel(NoImageSupport),
    #[error("there are {count} images, and this model takes at most {limit}; send fewer")]
    TooManyForModel { count: usize, limit: usize },
    #[error("there are over {MAX_IMAGES} images, and no model takes more than that; send fewer")]
    TooManyForAnyModel,
    #[error("videos are not supported; leave out \"videos\", or send some frames as images")]
    Videos,
}

/// Why a request's `assets`, the images that its text refers to by name, are refused.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum AssetsError {
    #[error(
        "\"assets\" must be an object from each reference to its image, with at most {MAX_IMAGES} \
         of them"
    )]
    InvalidTable,
    #[error("{reference}: {reason}")]
    Asset {
        reference: String,
        reason: AssetError,
    },
    #[error("no asset has the part {name}; name it in one, or leave it out")]
    UnclaimedPart { name: String },
}

/// What is wrong with one asset. In the messages, "it" is the asset.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum AssetError {
    #[error("a reference must have from 1 to {MAX_ASSET_REFERENCE_BYTES} bytes")]
    ReferenceLength,
    #[error(
        "it must have \"type\": \"image\", and either \"data_base64\" or a multipart body's \
         \"part\"; URLs are not fetched"
    )]
    InvalidFields,
    #[error("its part is not in the body, or is another asset's; upload one for each")]
    MissingPart,
    #[error("{0}")]
    UnusableImage(BoxedError),
    #[error("its file is not in the format {found}; correct that, or leave it out")]
    WrongFormat { found: String },
    #[error(
        "it is never referenced; write its reference in the record or a question, or leave it out"
    )]
    NeverReferenced,
}
