//! Translates a request in OpenAI's format into a native request, which has the format of
//! `/v1/systemone`: a record (the data that is asked about) and typed questions.
//!
//! The translation is the same as in H2O's server. The text of the prompts depends on the
//! translation, so any change here changes the answers.

use std::collections::HashSet;

use fulmen_decision::json::Json;
use fulmen_decision::{Attachments, Request, RequestError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::api_error::{
    ApiError, MAX_QUOTED_NAME_CHARS, MalformedBodyError, ParamProblem, first_chars,
};
use crate::routes::schema::RequestKwargs;

/// The most questions that one request on this route may ask.
const MAX_QUESTIONS: usize = 400;

/// A request in the format of OpenAI's Decisions API.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DecisionsRequest {
    /// The name of a served model, with or without its `owner/` prefix.
    model: String,
    /// What the questions are about: a string, or a list of user messages with text and images.
    input: Value,
    questions: Vec<DecisionQuestion>,
    #[expect(
        dead_code,
        reason = "the field is accepted, but the server stores nothing about its callers"
    )]
    safety_identifier: Option<String>,
    /// `causal` (one-way) or `bidirectional` (two-way).
    attention_mode: Option<String>,
    /// Settings that replace the server's own for this request.
    #[schema(value_type = Option<RequestKwargs>)]
    kwargs: Option<Value>,
}

/// A yes/no question (`predicate`), a choice among options, or a score on ordered levels.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
enum DecisionQuestion {
    Predicate {
        name: Option<String>,
        instructions: String,
    },
    Choice {
        name: Option<String>,
        instructions: String,
        choices: Vec<Choice>,
    },
    Score {
        name: Option<String>,
        instructions: String,
        levels: Vec<Level>,
    },
}

/// One option of a choice question.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Choice {
    value: ChoiceValue,
    description: Option<String>,
}

#[derive(Deserialize, Eq, Hash, PartialEq, Serialize, ToSchema)]
#[serde(untagged, expecting = "a choice's value must be a string or a boolean")]
enum ChoiceValue {
    Text(String),
    Flag(bool),
}

/// One level of a score question.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Level {
    label: String,
    description: Option<String>,
}

/// One message of `input`. The fields that start with `_` are validated, but not used.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Message {
    #[serde(rename = "role")]
    _role: Role,
    #[serde(rename = "type")]
    _kind: Option<MessageType>,
    content: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    User,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum MessageType {
    Message,
}

/// One part of a message's content. Serde's error messages quote the names of these types.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
enum Part {
    InputText {
        #[serde(rename = "text")]
        _text: String,
    },
    InputImage {
        image_url: String,
        #[serde(rename = "detail")]
        _detail: Option<String>,
    },
}

/// The parts of a question that its answer repeats.
pub struct QuestionEcho {
    pub name: Option<String>,
    /// The values of a choice's options, or the labels of a score's levels.
    pub values: Vec<Value>,
}

/// Parses a `/v1/decisions` body into a native request, and one echo for each of its questions.
pub fn parse(
    text: &str,
    attachments: Attachments,
) -> Result<(Request, Vec<QuestionEcho>), ApiError> {
    let DecisionsRequest {
        model,
        input,
        questions,
        attention_mode,
        kwargs,
        ..
    } = parse_body(text)?;
    let (questions, echoes) = translate_questions(questions)?;
    let mut images = Vec::new();
    let record = translate_input(input, &mut images)?;
    let native_body = json!({
        "model": model,
        "state": record,
        "images": images,
        "questions": questions,
        "attention_mode": attention_mode,
        "kwargs": kwargs,
    });
    let native_body = Json::parse(&native_body.to_string()).map_err(RequestError::Json)?;
    let request = Request::from_json(&native_body, attachments)?;
    Ok((request, echoes))
}

fn parse_body(text: &str) -> Result<DecisionsRequest, ApiError> {
    const BYTE_ORDER_MARK: char = '\u{feff}';

    Request::check_size(text)?;
    let text = text.trim_start_matches(BYTE_ORDER_MARK);
    // This parse only enforces the native parser's limits on nesting and on the number of values.
    Json::parse(text).map_err(RequestError::Json)?;
    let body: Value = serde_json::from_str(text).map_err(MalformedBodyError::NotJson)?;
    deserialize_param("", &body)
}

fn invalid_param(param: &str, problem: ParamProblem) -> ApiError {
    ApiError::InvalidParam {
        param: param.into(),
        problem,
    }
}

/// Deserializes `value`, whose path in the request is `param`. The whole body has the empty path.
/// An error names the full path of the field that is wrong.
fn deserialize_param<T: DeserializeOwned>(param: &str, value: &Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let inner_path = first_chars(error.path(), MAX_QUOTED_NAME_CHARS);
        let full_path = format!("{param}.{}", inner_path.trim_matches('.'));
        let full_path = match full_path.trim_matches('.') {
            "" => "body",
            path => path,
        };
        invalid_param(full_path, ParamProblem::Schema(error.into_inner()))
    })
}

/// Returns the native questions by their ids, and the echo of each question in the same order.
fn translate_questions(
    questions: Vec<DecisionQuestion>,
) -> Result<(Map<String, Value>, Vec<QuestionEcho>), ApiError> {
    if !(1..=MAX_QUESTIONS).contains(&questions.len()) {
        let problem = ParamProblem::QuestionCount { max: MAX_QUESTIONS };
        return Err(invalid_param("questions", problem));
    }
    let mut native_questions = Map::new();
    let mut echoes = Vec::new();
    for (index, question) in questions.into_iter().enumerate() {
        let param = format!("questions[{index}]");
        let (native_question, echo) = question
            .into_native()
            .map_err(|problem| invalid_param(&param, problem))?;
        // A log of reads is joined to its labels by the question's id, so the id is the question's
        // name, if possible. If the name is missing, is taken, or starts with `questions[`, the id
        // is the question's position, such as `questions[2]`.
        let id = match &echo.name {
            Some(name)
                if !native_questions.contains_key(name) && !name.starts_with("questions[") =>
            {
                name.clone()
            }
            _ => param,
        };
        native_questions.insert(id, native_question);
        echoes.push(echo);
    }
    Ok((native_questions, echoes))
}

/// Turns `input` into the record. Each image's URL is moved to `images`, and the record gets the
/// image's index in its place.
fn translate_input(input: Value, images: &mut Vec<String>) -> Result<Value, ApiError> {
    let messages = match input {
        Value::String(_) => return Ok(input),
        Value::Array(messages) if !messages.is_empty() => messages,
        _ => return Err(invalid_param("input", ParamProblem::UnsupportedInput)),
    };
    let mut native_messages = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let param = format!("input[{index}]");
        let message: Message = deserialize_param(&param, message)?;
        let content = match message.content {
            Value::String(text) => json!([{"type": "input_text", "text": text}]),
            parts => extract_images(&format!("{param}.content"), parts, images)?,
        };
        native_messages.push(json!({"role": "user", "content": content}));
    }
    Ok(json!({"messages": native_messages}))
}

/// Validates the parts of a message, and replaces each image by its index in `images`. Text parts
/// stay exactly as they were sent, because the order of their keys shows in the prompt.
fn extract_images(
    param: &str,
    mut parts: Value,
    images: &mut Vec<String>,
) -> Result<Value, ApiError> {
    let typed_parts: Vec<Part> = deserialize_param(param, &parts)?;
    for (index, part) in typed_parts.into_iter().enumerate() {
        if let Part::InputImage { image_url, .. } = part {
            parts[index] = json!({"type": "input_image", "image_index": images.len()});
            images.push(image_url);
        }
    }
    Ok(parts)
}

impl DecisionQuestion {
    /// Returns the question as the JSON of a native question, and its echo.
    fn into_native(self) -> Result<(Value, QuestionEcho), ParamProblem> {
        match self {
            Self::Predicate { name, instructions } => {
                let question = native_question("noul", &instructions, Value::Null);
                let values = Vec::new();
                Ok((question, QuestionEcho { name, values }))
            }
            Self::Choice {
                name,
                instructions,
                choices,
            } => {
                let question = native_question("choice", &instructions, choice_criteria(&choices)?);
                let values = choices.iter().map(|choice| json!(choice.value)).collect();
                Ok((question, QuestionEcho { name, values }))
            }
            Self::Score {
                name,
                instructions,
                levels,
            } => {
                let criteria = levels.iter().map(Level::prompt_text).collect();
                let question = native_question("score", &instructions, criteria);
                let values = levels.iter().map(|level| json!(level.label)).collect();
                Ok((question, QuestionEcho { name, values }))
            }
        }
    }
}

impl Level {
    fn prompt_text(&self) -> String {
        match self.description.as_deref() {
            None | Some("") => self.label.clone(),
            Some(description) => format!("{}: {description}", self.label),
        }
    }
}

fn native_question(kind: &str, instructions: &str, criteria: Value) -> Value {
    json!({"type": kind, "instructions": instructions, "criteria": criteria})
}

/// Returns the `criteria` of a native choice question: an object from option names to descriptions.
///
/// The choices' values are used as the names. If a value is blank, or two values have the same text
/// (`true` and `"true"`), the options are named `option_0`, `option_1` and so on instead.
fn choice_criteria(choices: &[Choice]) -> Result<Value, ParamProblem> {
    if choices.len() < 2 {
        return Err(ParamProblem::TooFewChoices);
    }
    let distinct_values: HashSet<&ChoiceValue> =
        choices.iter().map(|choice| &choice.value).collect();
    if distinct_values.len() < choices.len() {
        return Err(ParamProblem::DuplicateChoice);
    }
    let names: Vec<String> = choices
        .iter()
        .map(|choice| match &choice.value {
            ChoiceValue::Text(text) => text.clone(),
            ChoiceValue::Flag(flag) => flag.to_string(),
        })
        .collect();
    let names_are_distinct = names.iter().collect::<HashSet<_>>().len() == names.len();
    let names_are_usable = names_are_distinct && names.iter().all(|name| !name.trim().is_empty());

    let mut criteria = Map::new();
    for (index, (choice, name)) in choices.iter().zip(names).enumerate() {
        let description = choice
            .description
            .clone()
            .filter(|description| !description.is_empty());
        if names_are_usable {
            criteria.insert(name, json!(description));
        } else {
            let description = description.unwrap_or_else(|| json!(choice.value).to_string());
            criteria.insert(format!("option_{index}"), json!(description));
        }
    }
    Ok(Value::Object(criteria))
}
