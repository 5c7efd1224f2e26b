//! The body of a request, as it is sent.
//!
//! Every field that a request can have is a field of these types. The server's OpenAPI document is
//! derived from them too, so their doc comments are its text.

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};
use serde_path_to_error::{Path, Segment};
use utoipa::ToSchema;

use super::lenient::{ignore_other_types, ignore_unless_object, keep_null};
use crate::attention::AttentionMode;
use crate::error::{QuestionError, RequestError, RequestSettingError, RequestShapeError};
use crate::json::{Json, Object};
use crate::limits::MAX_QUESTIONS;

/// A record, and typed questions about it. Other fields are ignored.
#[derive(Default, Deserialize, ToSchema)]
pub struct SystemOneRequest {
    /// The record that the questions are about: a string, or any JSON value.
    #[schema(value_type = Value)]
    pub state: Json,
    /// The questions by their ids. Each answer is returned under its question's id.
    pub questions: IndexMap<String, TypedQuestion>,
    /// Images as data URIs. Images may also be inside the record, or be parts of a multipart body.
    #[schema(value_type = Option<Vec<String>>)]
    pub images: Option<Json>,
    /// llama-server's name for `images`. If both are given, these images come first.
    #[schema(value_type = Option<Vec<String>>)]
    pub files: Option<Json>,
    /// Images by the name under which the text refers to them. Each has a `type`, and either
    /// `data_base64`, or `part`, which names a part of a multipart body.
    #[schema(value_type = Option<IndexMap<String, Value>>)]
    pub assets: Option<Json>,
    /// A further image, or a list of them.
    #[schema(value_type = Option<Value>)]
    pub image: Option<Json>,
    /// The same as `image`. A URL is never fetched.
    #[schema(value_type = Option<Value>)]
    pub image_url: Option<Json>,
    /// The same as `image`. A URL is never fetched.
    #[schema(value_type = Option<Value>)]
    pub image_urls: Option<Json>,
    /// The same as `image`.
    #[schema(value_type = Option<Value>)]
    pub image_data: Option<Json>,
    /// The same as `image`.
    #[schema(value_type = Option<Value>)]
    pub image_base64: Option<Json>,
    /// Videos are not supported, so a request is refused unless this is empty.
    #[schema(value_type = Option<Value>)]
    pub videos: Option<Json>,
    /// The name of the adapter that should answer.
    #[serde(default, deserialize_with = "ignore_other_types")]
    pub model: Option<String>,
    /// `causal` (one-way) or `bidirectional` (two-way).
    pub attention_mode: Option<AttentionMode>,
    /// `fast`, `balanced` or `thorough`, or an object with one of those under `tier`. All run as
    /// `fast`.
    #[schema(value_type = Option<Value>)]
    pub effort: Option<Json>,
    /// The same as `kwargs.temperature`, which wins over it. 0 sets nothing.
    #[schema(value_type = Option<Value>)]
    pub temperature: Option<Json>,
    /// `true` is the same as under `kwargs`, which wins over it. Other values are ignored.
    #[serde(default, deserialize_with = "ignore_other_types")]
    pub reasoning: Option<bool>,
    /// Settings that replace the server's own for this request.
    #[serde(default, deserialize_with = "RequestKwargs::deserialize_field")]
    pub kwargs: Option<RequestKwargs>,
    /// Whether to add the prompts and their logits to the response.
    pub debug: Option<bool>,
}

/// One question about the record.
#[derive(Default, Deserialize, ToSchema)]
pub struct TypedQuestion {
    /// The kind of answer. The default is `choice`.
    #[serde(rename = "type")]
    pub kind: Option<TypedQuestionKind>,
    /// The question itself.
    #[serde(default, deserialize_with = "keep_null")]
    #[schema(value_type = Option<Value>)]
    pub instructions: Option<Json>,
    /// For `choice`, each option's description by its name. For `score`, the levels, lowest first.
    /// For `noul`, descriptions under the keys `true` and `false`.
    #[schema(value_type = Option<Value>)]
    pub criteria: Option<Json>,
    /// Adds `decision` to the answer: whether the probability of yes, or for `choice` and `score`
    /// the top probability, reaches this value.
    #[serde(default, deserialize_with = "ignore_other_types")]
    pub threshold: Option<f64>,
    /// The same as `threshold`, which wins over it.
    #[serde(default, deserialize_with = "ignore_other_types")]
    pub noul_threshold: Option<f64>,
    /// The fields that mean nothing. They are kept so that an image in one can be refused.
    #[serde(flatten)]
    #[schema(ignore = true, value_type = IndexMap<String, Value>)]
    pub unknown_fields: Object,
}

/// One of several options, yes or no (`noul`), one of ordered levels, or a box in an image.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum TypedQuestionKind {
    Choice,
    Noul,
    Score,
    Box,
}

/// Settings that replace the server's own for this request.
#[derive(Default, Deserialize, ToSchema)]
// `Switches` is this type's published name in `/openapi.json`. Changing that name would break any
// client that is generated from the document.
#[schema(as = Switches)]
pub struct RequestKwargs {
    /// The same as at the top level. If both are given, they must agree.
    pub attention_mode: Option<AttentionMode>,
    /// One temperature, or an object with a temperature for each question type.
    #[schema(value_type = Option<Value>)]
    pub temperature: Option<Json>,
    /// The least probability that the likelier side of a yes/no answer is given. 0 turns this floor
    /// off.
    pub noul_floor: Option<f64>,
    /// `{"orders": 1, 2 or "auto"}`: whether a choice is also read with its options reversed. 1
    /// means never, 2 always, and `auto` only if the first answer is unsure.
    #[schema(value_type = Option<Value>)]
    pub readout: Option<Json>,
    /// `true`, or `{"max_tokens": N}`: the model writes an analysis before each answer.
    #[schema(value_type = Option<Value>)]
    pub reasoning: Option<Json>,
}

impl RequestKwargs {
    /// Deserializes a body's `kwargs`, which is ignored unless it is an object.
    pub fn deserialize_field<'de, D: Deserializer<'de>>(
        field: D,
    ) -> Result<Option<Self>, D::Error> {
        ignore_unless_object(field)
    }
}

impl SystemOneRequest {
    pub(super) fn from_json(body: &Json) -> Result<Self, RequestError> {
        check_outline(body).map_err(RequestError::malformed)?;
        serde_path_to_error::deserialize(body).map_err(|error| {
            let explained = explain_wrong_field(body, error.path());
            explained.unwrap_or_else(|| RequestError::malformed(error))
        })
    }
}

/// Checks the two required fields. This comes first, so that no more questions are built than a
/// request may have.
fn check_outline(body: &Json) -> Result<(), RequestShapeError> {
    let fields = body.as_object().ok_or(RequestShapeError::NotAnObject)?;
    // `Json::get` would take `null` for a missing record, and `null` is a valid one.
    if !fields.contains_key("state") {
        return Err(RequestShapeError::MissingState);
    }
    let questions = body
        .get("questions")
        .and_then(Json::as_object)
        .ok_or(RequestShapeError::QuestionsNotAnObject)?;
    if questions.len() > MAX_QUESTIONS {
        return Err(RequestShapeError::TooManyQuestions {
            count: questions.len(),
        });
    }
    Ok(())
}

/// Our own error for the field of `body` that serde refused, which unlike serde's says how to fix
/// the field. Gives `None` if `path` is not that of a field of [`SystemOneRequest`].
pub fn explain_wrong_field(body: &Json, path: &Path) -> Option<RequestError> {
    let mut keys = Vec::new();
    let mut value = body;
    for segment in path {
        let Segment::Map { key } = segment else {
            return None;
        };
        keys.push(key.as_str());
        value = value.as_object()?.get(key)?;
    }
    let error = match keys.as_slice() {
        ["questions", id] => RequestError::question(id, QuestionError::NotAnObject),
        ["questions", id, "type"] => {
            let found = value.excerpt();
            RequestError::question(id, QuestionError::UnknownType { found })
        }
        ["attention_mode"] | ["kwargs", "attention_mode"] => {
            let found = value.excerpt();
            RequestSettingError::UnknownAttentionMode { found }.into()
        }
        ["kwargs", "noul_floor"] => {
            let key = "kwargs.noul_floor";
            let found = value.excerpt();
            RequestSettingError::NotANumber { key, found }.into()
        }
        ["debug"] => RequestError::malformed(RequestShapeError::DebugNotBoolean),
        _ => return None,
    };
    Some(error)
}
