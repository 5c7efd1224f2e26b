//! Translates a request in OpenAI's format into a native request, which has the format of
//! `/v1/systemone`: a record (the data that is asked about) and typed questions.
//!
//! Whatever H2O's server accepts is translated as it is there. The text of the prompts depends on
//! the translation, so any change to it changes the answers.

use fulmen_decision::json::Json;
use fulmen_decision::{
    Attachments, AttentionMode, Request, RequestError, RequestKwargs, SystemOneRequest,
};
use serde::Deserialize;
use utoipa::ToSchema;

use super::content::ImageList;
use super::input::DecisionInput;
use super::params::deserialize_body;
use super::questions::{DecisionQuestion, QuestionEcho, translate_questions};
use crate::api_error::ApiError;

/// A request in the format of OpenAI's Decisions API.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DecisionsRequest {
    /// The name of a served model, with or without its `owner/` prefix.
    model: String,
    input: DecisionInput,
    questions: Vec<DecisionQuestion>,
    /// Ignored, because the server stores nothing about its callers.
    #[serde(rename = "safety_identifier")]
    _safety_identifier: Option<String>,
    /// Ignored, because the server caches records by itself.
    #[serde(rename = "prompt_cache_key")]
    _prompt_cache_key: Option<String>,
    #[serde(rename = "prompt_cache_options")]
    _prompt_cache_options: Option<PromptCacheOptions>,
    /// `causal` (one-way) or `bidirectional` (two-way).
    attention_mode: Option<AttentionMode>,
    /// The same as `kwargs.temperature`, which wins over it. 0 sets nothing.
    #[schema(value_type = Option<Value>)]
    temperature: Option<Json>,
    /// Settings that replace the server's own for this request.
    #[serde(default, deserialize_with = "RequestKwargs::deserialize_field")]
    kwargs: Option<RequestKwargs>,
}

/// Ignored, because the server caches records by itself.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct PromptCacheOptions {
    #[serde(rename = "mode")]
    _mode: Option<String>,
    #[serde(rename = "ttl")]
    _ttl: Option<String>,
}

/// Parses a `/v1/decisions` body into a native request, and one echo for each of its questions.
pub fn parse(
    text: &str,
    attachments: Attachments,
) -> Result<(Request, Vec<QuestionEcho>), ApiError> {
    let json = Json::parse(Request::json_text(text)?).map_err(RequestError::Json)?;
    let body: DecisionsRequest = deserialize_body(&json)?;
    drop(json);

    // The input comes first, so that a question's image never changes the record.
    let mut images = ImageList::default();
    let record = body.input.into_record(&mut images)?;
    let (questions, echoes) = translate_questions(body.questions, &mut images)?;
    let body_bytes = text.len() - images.repeated_bytes();
    let native_body = SystemOneRequest {
        model: Some(body.model),
        state: record,
        images: Some(images.into_json()),
        questions: questions.into_iter().collect(),
        attention_mode: body.attention_mode,
        temperature: body.temperature,
        kwargs: body.kwargs,
        ..SystemOneRequest::default()
    };
    let request = Request::from_body(native_body, body_bytes, attachments)?;
    Ok((request, echoes))
}
