//! H2O's mapping from OpenAI's request to a record and typed questions. It fixes the prompt.

use std::collections::HashSet;

use fulmen_decision::json::Json;
use fulmen_decision::{Attachments, Request, RequestError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use crate::error::ServeError;
use crate::routes::systemone::Switches;

const MAX_QUESTIONS: usize = 400;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DecisionsRequest {
    /// A served name, with or without its owner.
    model: String,
    /// A string, or a list of user messages with text and images.
    input: Value,
    questions: Vec<DecisionQuestion>,
    #[expect(
        dead_code,
        reason = "it is accepted, and nothing is kept about callers"
    )]
    safety_identifier: Option<String>,
    attention_mode: Option<String>,
    #[schema(value_type = Option<Switches>)]
    kwargs: Option<Value>,
}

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

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Level {
    label: String,
    description: Option<String>,
}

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

/// What an answer repeats of its question.
pub struct Asked {
    pub name: Option<String>,
    /// The choices' values, or the levels' labels.
    pub values: Vec<Value>,
}

fn invalid(param: &str, reason: impl ToString) -> ServeError {
    let reason = String::from_iter(reason.to_string().chars().take(300));
    ServeError::Invalid {
        reason: format!("{param}: {reason}"),
        param: param.into(),
    }
}

fn convert<T: DeserializeOwned>(param: &str, value: &Value) -> Result<T, ServeError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = String::from_iter(error.path().to_string().chars().take(100));
        let path = [param, path.trim_matches('.')].join(".");
        invalid(
            Some(path.trim_matches('.'))
                .filter(|path| !path.is_empty())
                .unwrap_or("body"),
            error.inner(),
        )
    })
}

pub fn parse(text: &str, attachments: Attachments) -> Result<(Request, Vec<Asked>), ServeError> {
    Request::check_size(text)?;
    let text = text.trim_start_matches('\u{feff}');
    // For its limits on nesting and on the number of values.
    Json::parse(text).map_err(RequestError::Json)?;
    let body: Value = serde_json::from_str(text).map_err(|error| {
        RequestError::Malformed(format!("the request is not valid JSON: {error}"))
    })?;
    let DecisionsRequest {
        model,
        input,
        questions,
        attention_mode,
        kwargs,
        ..
    } = convert("", &body)?;
    drop(body);
    if !(1..=MAX_QUESTIONS).contains(&questions.len()) {
        return Err(invalid(
            "questions",
            format!("ask from 1 to {MAX_QUESTIONS}"),
        ));
    }
    let (mut typed, mut asked) = (Map::new(), Vec::new());
    for (at, question) in questions.into_iter().enumerate() {
        let param = format!("questions[{at}]");
        let (question, echo) = question.typed().map_err(|reason| invalid(&param, reason))?;
        // A log of reads is joined to its labels by this id.
        let is_free = |name: &String| !typed.contains_key(name) && !name.starts_with("questions[");
        typed.insert(echo.name.clone().filter(is_free).unwrap_or(param), question);
        asked.push(echo);
    }
    let mut images = Vec::new();
    let state = state(input, &mut images)?;
    let native = json!({"model": model, "state": state, "images": images, "questions": typed, "attention_mode": attention_mode, "kwargs": kwargs});
    Ok((
        Request::from_json(
            &Json::parse(&native.to_string()).map_err(RequestError::Json)?,
            attachments,
        )?,
        asked,
    ))
}

/// Each image moves to `images`, and leaves its index.
fn state(input: Value, images: &mut Vec<String>) -> Result<Value, ServeError> {
    let messages = match input {
        Value::String(_) => return Ok(input),
        Value::Array(messages) if !messages.is_empty() => messages,
        _ => {
            return Err(invalid(
                "input",
                "send a string, or a list of user messages",
            ));
        }
    };
    let message = |(at, message): (usize, &Value)| {
        let param = format!("input[{at}]");
        let content = match convert::<Message>(&param, message)?.content {
            Value::String(text) => json!([{"type": "input_text", "text": text}]),
            // Text is checked, and then kept as sent, since key order reaches the prompt.
            mut parts => {
                for (at, part) in convert::<Vec<Part>>(&format!("{param}.content"), &parts)?
                    .into_iter()
                    .enumerate()
                {
                    if let Part::InputImage { image_url, .. } = part {
                        parts[at] = json!({"type": "input_image", "image_index": images.len()});
                        images.push(image_url);
                    }
                }
                parts
            }
        };
        Ok(json!({"role": "user", "content": content}))
    };
    Ok(
        json!({"messages": messages.iter().enumerate().map(message).collect::<Result<Vec<_>, ServeError>>()?}),
    )
}

impl DecisionQuestion {
    fn typed(self) -> Result<(Value, Asked), &'static str> {
        let (kind, name, instructions, criteria, values) = match self {
            Self::Predicate { name, instructions } => {
                ("noul", name, instructions, Value::Null, Vec::new())
            }
            Self::Choice {
                name,
                instructions,
                choices,
            } => {
                let values = choices.iter().map(|choice| json!(choice.value)).collect();
                ("choice", name, instructions, criteria(&choices)?, values)
            }
            Self::Score {
                name,
                instructions,
                levels,
            } => {
                let text = |level: &Level| match level.description.as_deref() {
                    None | Some("") => level.label.clone(),
                    Some(description) => format!("{}: {description}", level.label),
                };
                (
                    "score",
                    name,
                    instructions,
                    levels.iter().map(text).collect(),
                    levels.iter().map(|level| json!(level.label)).collect(),
                )
            }
        };
        Ok((
            json!({"type": kind, "instructions": instructions, "criteria": criteria}),
            Asked { name, values },
        ))
    }
}

fn criteria(choices: &[Choice]) -> Result<Value, &'static str> {
    if choices.len() < 2 {
        return Err("a choice needs at least two options");
    }
    if HashSet::<_>::from_iter(choices.iter().map(|choice| &choice.value)).len() < choices.len() {
        return Err("two choices have the same value");
    }
    let names = Vec::from_iter(choices.iter().map(|choice| match &choice.value {
        ChoiceValue::Text(text) => text.clone(),
        ChoiceValue::Flag(flag) => flag.to_string(),
    }));
    let are_usable = HashSet::<_>::from_iter(&names).len() == names.len()
        && names.iter().all(|name| !name.trim().is_empty());
    let options = choices
        .iter()
        .zip(names)
        .enumerate()
        .map(|(at, (choice, name))| {
            let description = choice
                .description
                .clone()
                .filter(|description| !description.is_empty());
            match are_usable {
                true => (name, json!(description)),
                false => (
                    format!("option_{at}"),
                    json!(description.unwrap_or(json!(choice.value).to_string())),
                ),
            }
        });
    Ok(options.collect())
}
