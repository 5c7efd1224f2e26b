//! Validates a question of a request's body, and writes it back.

use std::collections::HashSet;

use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::body::TypedQuestion;
use crate::error::QuestionError;
use crate::json::{Json, Object};
use crate::question::{AnswerOption, BoxQuestion, Question, QuestionType};

/// The `type` of a box question.
const BOX_TYPE: &str = "box";

impl Question {
    pub(super) fn new(
        id: &str,
        kind: QuestionType,
        question: TypedQuestion,
    ) -> Result<Self, QuestionError> {
        let criteria = question.criteria.as_ref();
        let options = match kind {
            QuestionType::Choice => choice_options(criteria)?,
            QuestionType::Noul => noul_options(criteria)?,
            QuestionType::Score => score_options(criteria)?,
        };
        // A threshold that is not a probability is ignored.
        let threshold = question
            .threshold
            .or(question.noul_threshold)
            .filter(|threshold| (0.0..=1.0).contains(threshold));
        Ok(Self {
            id: id.to_owned(),
            kind,
            instructions: question.instructions,
            options,
            threshold,
        })
    }

    /// The question as a request gives it, without its threshold.
    pub fn to_json(&self) -> Json {
        let mut fields = Object::new();
        fields.insert("type".to_owned(), Json::String(self.kind.name().to_owned()));
        if let Some(instructions) = &self.instructions {
            fields.insert("instructions".to_owned(), instructions.clone());
        }
        if let Some(criteria) = self.criteria() {
            fields.insert("criteria".to_owned(), criteria);
        }
        Json::Object(fields)
    }

    /// The options as a request gives them. A yes/no question without descriptions gives none.
    fn criteria(&self) -> Option<Json> {
        let has_description = self
            .options
            .iter()
            .any(|option| option.description != Json::Null);
        match self.kind {
            QuestionType::Noul if !has_description => None,
            QuestionType::Noul | QuestionType::Choice => {
                let entries = self
                    .options
                    .iter()
                    .map(|option| (option.key.clone(), option.description.clone()));
                Some(Json::Object(entries.collect()))
            }
            QuestionType::Score => {
                let levels = self.options.iter().map(|level| level.description.clone());
                Some(Json::Array(levels.collect()))
            }
        }
    }
}

fn choice_options(criteria: Option<&Json>) -> Result<Vec<AnswerOption>, QuestionError> {
    let descriptions = match criteria {
        Some(Json::Object(descriptions)) if !descriptions.is_empty() => descriptions,
        _ => return Err(QuestionError::InvalidChoiceCriteria),
    };
    check_distinct_names(descriptions)?;
    let options = descriptions.iter().map(|(name, description)| AnswerOption {
        key: name.clone(),
        description: description.clone(),
    });
    Ok(options.collect())
}

/// Fails if two options have the same name in NFC. They look alike, and most tokenizers give them
/// the same tokens.
fn check_distinct_names(descriptions: &Object) -> Result<(), QuestionError> {
    let mut composed_names = HashSet::new();
    for name in descriptions.keys().filter(|name| !is_nfc(name)) {
        let composed: String = name.nfc().collect();
        if descriptions.contains_key(&composed) || !composed_names.insert(composed) {
            return Err(QuestionError::DuplicateOption {
                name: Json::String(name.clone()).excerpt(),
            });
        }
    }
    Ok(())
}

fn score_options(criteria: Option<&Json>) -> Result<Vec<AnswerOption>, QuestionError> {
    let levels = match criteria {
        Some(Json::Array(levels)) if !levels.is_empty() => levels,
        _ => return Err(QuestionError::InvalidScoreCriteria),
    };
    let options = levels
        .iter()
        .enumerate()
        .map(|(index, level)| AnswerOption {
            key: index.to_string(),
            description: level.clone(),
        });
    Ok(options.collect())
}

fn noul_options(criteria: Option<&Json>) -> Result<Vec<AnswerOption>, QuestionError> {
    let descriptions = match criteria {
        None => None,
        Some(Json::Object(descriptions)) => Some(descriptions),
        Some(_) => return Err(QuestionError::InvalidNoulCriteria),
    };
    let option = |key: &str, alias: &str| {
        let description = descriptions.and_then(|given| given.get(key).or(given.get(alias)));
        AnswerOption {
            key: key.to_owned(),
            description: description.cloned().unwrap_or(Json::Null),
        }
    };
    Ok(vec![option("true", "yes"), option("false", "no")])
}

impl BoxQuestion {
    pub(super) fn new(id: String, question: TypedQuestion) -> Self {
        let instructions = match question.instructions {
            None | Some(Json::Null) => Json::String(String::new()),
            Some(instructions) => instructions,
        };
        Self { id, instructions }
    }

    pub(super) fn to_json(&self) -> Json {
        let mut fields = Object::new();
        fields.insert("type".to_owned(), Json::String(BOX_TYPE.to_owned()));
        fields.insert("instructions".to_owned(), self.instructions.clone());
        Json::Object(fields)
    }
}
