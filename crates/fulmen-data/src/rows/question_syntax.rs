//! Parses the text of a file of questions, and refuses each key that would be ignored.

use std::collections::HashSet;
use std::fmt;

use fulmen_decision::json::{Json, Object};
use fulmen_formats::did_you_mean;
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::error::QuestionFileError;

const FILE_KEYS: [&str; 8] = [
    "questions",
    "state",
    "images",
    "answers",
    "id",
    "group",
    "family",
    "tier",
];
const QUESTION_KEYS: [&str; 5] = [
    "type",
    "instructions",
    "criteria",
    "threshold",
    "noul_threshold",
];
const YES_NO_KEYS: [&str; 4] = ["true", "false", "yes", "no"];
pub(super) const ANSWER_KEYS: [&str; 3] = ["column", "map", "left_out"];

/// Words that people use for a key, and that are too far from it to count as a typing error.
const SYNONYMS: [(&str, &[&str]); 5] = [
    (
        "instructions",
        &["question", "prompt", "text", "description"],
    ),
    (
        "criteria",
        &["options", "choices", "classes", "labels", "levels"],
    ),
    ("state", &["text", "record", "input", "columns"]),
    ("answers", &["labels", "targets"]),
    ("left_out", &["ignore", "skip", "exclude", "missing"]),
];

/// Parses JSON or YAML. Neither may have a key twice in one object.
pub(super) fn parse_document(source: &str) -> Result<Json, QuestionFileError> {
    if source.trim_start().starts_with('{') {
        // YAML may start with a brace too. A text that is neither was most likely meant as JSON.
        let document = match Json::parse(source) {
            Ok(document) => document,
            Err(error) => return parse_yaml(source).map_err(|_| error.into()),
        };
        serde_json::from_str::<DistinctKeys>(source).map_err(QuestionFileError::RepeatedKey)?;
        return Ok(document);
    }
    parse_yaml(source)
}

fn parse_yaml(source: &str) -> Result<Json, QuestionFileError> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    let value: serde_json::Value = serde_saphyr::from_str_with_options(source, options)
        .map_err(|error| QuestionFileError::Yaml(Box::new(error)))?;
    Ok(Json::parse(&value.to_string())?)
}

/// A JSON object that has no key twice, and neither has any object under its keys.
struct DistinctKeys;

impl<'de> Deserialize<'de> for DistinctKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self)
    }
}

impl<'de> Visitor<'de> for DistinctKeys {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some((key, value)) = entries.next_entry::<String, &RawValue>()? {
            if value.get().starts_with('{') {
                serde_json::from_str::<Self>(value.get()).map_err(de::Error::custom)?;
            }
            if let Some(key) = seen.replace(key) {
                return Err(de::Error::custom(format_args!("{key:?}")));
            }
        }
        Ok(self)
    }
}

/// Checks the top level of a file that has `questions` and settings.
pub(super) fn check_file_keys(document: &mut Object) -> Result<(), QuestionFileError> {
    check_keys(document, &FILE_KEYS, "the file")
}

/// Whether an entry at the top level is meant as `questions`, and is not a question itself.
pub(super) fn holds_questions(key: &str, value: &Json) -> bool {
    let is_question = value.get("type").is_some() || value.get("criteria").is_some();
    let is_misspelled = !did_you_mean(key, ["questions"]).is_empty() && !is_question;
    key.eq_ignore_ascii_case("questions") || is_misspelled
}

pub(super) fn check_question_keys(questions: &mut Object) -> Result<(), QuestionFileError> {
    for (id, question) in questions {
        let Json::Object(question) = question else {
            continue;
        };
        check_keys(question, &QUESTION_KEYS, &format!("question {id:?}"))?;
        if question.get("type").and_then(Json::as_str) == Some("noul")
            && let Some(Json::Object(criteria)) = question.get_mut("criteria")
        {
            let place = format!("\"criteria\" of question {id:?}");
            check_keys(criteria, &YES_NO_KEYS, &place)?;
        }
    }
    Ok(())
}

/// Checks the value of `answers`, which has settings for each question id.
pub(super) fn check_answer_keys(answers: &mut Object) -> Result<(), QuestionFileError> {
    for (id, settings) in answers {
        let invalid = || QuestionFileError::InvalidAnswerSettings {
            question: id.clone(),
        };
        let Json::Object(settings) = settings else {
            return Err(invalid());
        };
        check_keys(settings, &ANSWER_KEYS, &format!("answers.{id}"))?;
        for (key, value) in settings {
            let is_valid = match value {
                Json::Null => true,
                Json::Object(_) => key == "map",
                Json::Array(_) => key == "left_out",
                _ => key != "map",
            };
            if !is_valid {
                return Err(invalid());
            }
        }
    }
    Ok(())
}

/// Puts each key of `fields` in lower case, and fails on one that is not `known` or then repeats.
fn check_keys(fields: &mut Object, known: &[&str], place: &str) -> Result<(), QuestionFileError> {
    for (key, value) in std::mem::take(fields) {
        let lowercase = key.trim().to_lowercase();
        if !known.contains(&lowercase.as_str()) || fields.contains_key(&lowercase) {
            return Err(QuestionFileError::UnknownKey {
                place: place.to_owned(),
                suggestion: suggest(&lowercase, known),
                key,
                known: known.join(", "),
            });
        }
        fields.insert(lowercase, value);
    }
    Ok(())
}

fn suggest(typed: &str, known: &[&str]) -> String {
    let meant = SYNONYMS
        .iter()
        .find(|(key, synonyms)| known.contains(key) && synonyms.contains(&typed));
    did_you_mean(meant.map_or(typed, |(key, _)| key), known)
}
