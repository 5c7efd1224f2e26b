//! The OpenAPI schemas of a request to `/v1/systemone`.
//!
//! These types only describe the request, and are never constructed. The real parser is
//! `fulmen_decision::Request`, which has to keep the order of keys and the digits of long integers.

use std::collections::BTreeMap;

use fulmen_decision::AttentionMode;
use serde_json::Value;
use utoipa::ToSchema;

/// A record, and typed questions about it. Other fields are ignored.
#[derive(ToSchema)]
#[expect(dead_code, reason = "the type only describes a schema")]
pub struct SystemOneRequest {
    /// The record that the questions are about: a string, or any JSON value.
    state: Value,
    /// The questions by their ids. Each answer is returned under its question's id.
    questions: BTreeMap<String, TypedQuestion>,
    /// Images as data URIs. Images may also be inside the record, or be parts of a multipart body.
    images: Option<Vec<String>>,
    /// llama-server's name for `images`. If both are given, these images come first.
    files: Option<Vec<String>>,
    /// Images by the name under which the text refers to them. Each has a `type`, and either
    /// `data_base64`, or `part`, which names a part of a multipart body.
    assets: Option<BTreeMap<String, Value>>,
    /// The name of the adapter that should answer.
    model: Option<String>,
    attention_mode: Option<AttentionMode>,
    /// The same as `kwargs.temperature`, which wins over it. 0 sets nothing.
    temperature: Option<Value>,
    kwargs: Option<RequestKwargs>,
    /// Whether to add the prompts and their logits to the response.
    debug: Option<bool>,
}

/// One question about the record.
#[derive(ToSchema)]
#[expect(dead_code, reason = "the type only describes a schema")]
struct TypedQuestion {
    /// `choice` (the default), `noul` (yes/no), `score` or `box`.
    r#type: Option<String>,
    /// The question itself.
    instructions: Option<Value>,
    /// For `choice`, each option's description by its name. For `score`, the levels, lowest first.
    /// For `noul`, descriptions under the keys `true` and `false`.
    criteria: Option<Value>,
    /// Adds `decision` to the answer: whether the probability of yes, or for `choice` and `score`
    /// the top probability, reaches this value.
    threshold: Option<f64>,
}

/// Settings that replace the server's own for this request.
#[derive(ToSchema)]
// `Switches` is this type's published name in `/openapi.json`. Changing that name would break any
// client that is generated from the document.
#[schema(as = Switches)]
#[expect(dead_code, reason = "the type only describes a schema")]
pub struct RequestKwargs {
    attention_mode: Option<AttentionMode>,
    /// One temperature, or an object with a temperature for each question type.
    temperature: Option<Value>,
    /// The least probability that the likelier side of a yes/no answer is given. 0 turns this floor
    /// off.
    noul_floor: Option<f64>,
    /// `{"orders": 1, 2 or "auto"}`: whether a choice is also read with its options reversed. 1
    /// means never, 2 always, and `auto` only if the first answer is unsure.
    readout: Option<Value>,
    /// `true`, or `{"max_tokens": N}`: the model writes an analysis before each answer.
    reasoning: Option<Value>,
}
