//! Turns a request's questions into native ones, as H2O's server does.

use std::collections::HashSet;

use fulmen_decision::json::{Json, Object};
use fulmen_decision::{TypedQuestion, TypedQuestionKind};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::content::{Content, ImageList};
use super::params::invalid_param;
use crate::api_error::{ApiError, ParamProblem};

/// The most questions that one request on this route may ask.
const MAX_QUESTIONS: usize = 400;

/// A yes/no question (`predicate`), a choice among options, or a score on ordered levels.
#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
pub enum DecisionQuestion {
    Predicate {
        name: Option<String>,
        instructions: Content,
    },
    Choice {
        name: Option<String>,
        instructions: Content,
        choices: Vec<Choice>,
    },
    Score {
        name: Option<String>,
        instructions: Content,
        levels: Vec<Level>,
    },
}

/// One option of a choice question.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Choice {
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
pub struct Level {
    label: String,
    description: Option<String>,
}

/// The parts of a question that its answer repeats.
pub struct QuestionEcho {
    pub name: Option<String>,
    /// The values of a choice's options, or the labels of a score's levels.
    pub values: Vec<Value>,
}

/// A native question, with its id.
type NamedQuestion = (String, TypedQuestion);

/// Returns the native questions, and the echo of each question in the same order. Each image of
/// their instructions is moved to `images`.
pub fn translate_questions(
    questions: Vec<DecisionQuestion>,
    images: &mut ImageList,
) -> Result<(Vec<NamedQuestion>, Vec<QuestionEcho>), ApiError> {
    if !(1..=MAX_QUESTIONS).contains(&questions.len()) {
        let problem = ParamProblem::QuestionCount { max: MAX_QUESTIONS };
        return Err(invalid_param("questions", problem));
    }
    let mut native_questions: Vec<NamedQuestion> = Vec::new();
    let mut echoes = Vec::new();
    for (index, question) in questions.into_iter().enumerate() {
        let param = format!("questions[{index}]");
        let (native_question, echo) = question.into_native(&param, images)?;
        // A log of reads is joined to its labels by the question's id, so the id is the question's
        // name, if possible. If the name is missing, is taken, or starts with `questions[`, the id
        // is the question's position, such as `questions[2]`.
        let is_taken = |name: &str| native_questions.iter().any(|(id, _)| id == name);
        let id = match &echo.name {
            Some(name) if !is_taken(name) && !name.starts_with("questions[") => name.clone(),
            _ => param,
        };
        native_questions.push((id, native_question));
        echoes.push(echo);
    }
    Ok((native_questions, echoes))
}

impl DecisionQuestion {
    /// Returns the question at `param` as a native question, and its echo.
    fn into_native(
        self,
        param: &str,
        images: &mut ImageList,
    ) -> Result<(TypedQuestion, QuestionEcho), ApiError> {
        let mut native_question = |kind, instructions: Content, criteria| {
            let param = format!("{param}.instructions");
            Ok::<_, ApiError>(TypedQuestion {
                kind: Some(kind),
                instructions: Some(instructions.into_instructions(&param, images)?),
                criteria,
                ..TypedQuestion::default()
            })
        };
        match self {
            Self::Predicate { name, instructions } => {
                let question = native_question(TypedQuestionKind::Noul, instructions, None)?;
                let values = Vec::new();
                Ok((question, QuestionEcho { name, values }))
            }
            Self::Choice {
                name,
                instructions,
                choices,
            } => {
                let criteria =
                    choice_criteria(&choices).map_err(|problem| invalid_param(param, problem))?;
                let question =
                    native_question(TypedQuestionKind::Choice, instructions, Some(criteria))?;
                let values = choices.iter().map(|choice| json!(choice.value)).collect();
                Ok((question, QuestionEcho { name, values }))
            }
            Self::Score {
                name,
                instructions,
                levels,
            } => {
                let texts = levels.iter().map(Level::prompt_text).map(Json::String);
                let criteria = Json::Array(texts.collect());
                let question =
                    native_question(TypedQuestionKind::Score, instructions, Some(criteria))?;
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

/// Returns the `criteria` of a native choice question: an object from option names to descriptions.
///
/// The choices' values are used as the names. If a value is blank, or two values have the same text
/// (`true` and `"true"`), the options are named `option_0`, `option_1` and so on instead.
fn choice_criteria(choices: &[Choice]) -> Result<Json, ParamProblem> {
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

    let mut criteria = Object::new();
    for (index, (choice, name)) in choices.iter().zip(names).enumerate() {
        let description = choice
            .description
            .clone()
            .filter(|description| !description.is_empty());
        if names_are_usable {
            criteria.insert(name, description.map_or(Json::Null, Json::String));
        } else {
            let description = description.unwrap_or_else(|| json!(choice.value).to_string());
            criteria.insert(format!("option_{index}"), Json::String(description));
        }
    }
    Ok(Json::Object(criteria))
}
