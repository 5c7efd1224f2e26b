//! Translates the rows of other tools that spread one question over their own keys. Each function
//! leaves a row of Fulmen's format.

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::Dialect;
use super::fields::{insert_if_some, insert_single_question, remove_field};
use super::keyed_answers::adopt_decisionformer_grouping;
use crate::files::{non_null, non_null_text};
use crate::rows::error::RowError;

/// Translates a row that has a text under `question`, and a list under `options`.
pub(super) fn translate_listed_options(row: &mut Object) -> Result<Dialect, RowError> {
    let Some(Json::Array(options)) = remove_field(row, "options") else {
        return Err(RowError::MissingQuestions);
    };
    // decider's trainer calls its record a situation, and has an index under `answer`.
    if non_null(row, "state").is_none()
        && let Some(situation) = remove_field(row, "situation")
    {
        row.insert("state".into(), situation);
        let answer = remove_field(row, "answer");
        let label = answer
            .map(|index| option_at(&options, &index))
            .transpose()?;
        let question = question_of(row, "choice", &options)?;
        insert_single_question(row, Some(question), label, None);
        return Ok(Dialect::Decider);
    }

    let answer_keys = ["label", "label_index", "soft_target"];
    if !answer_keys.iter().any(|&key| row.contains_key(key)) {
        return Err(RowError::MissingListedAnswer);
    }
    let kind = match non_null_text(row, "question_type").as_deref() {
        None => "choice".to_owned(),
        Some("binary" | "bool") => "noul".to_owned(),
        Some(kind) => kind.to_owned(),
    };
    let name = remove_field(row, "label");
    let label = match remove_field(row, "label_index") {
        Some(index) if kind == "score" => Some(index),
        Some(index) if name.is_none() => Some(option_at(&options, &index)?),
        // Only `label_index` is an index, so a level's name is read as text.
        _ => name.map(|name| Json::String(name.to_text(JsonStyle::Compact))),
    };
    let target = match remove_field(row, "soft_target") {
        Some(Json::Array(shares)) if kind != "score" => {
            Some(by_option(&options, shares, "soft_target")?)
        }
        other => other,
    };
    let question = question_of(row, &kind, &options)?;
    adopt_decisionformer_grouping(row);
    insert_single_question(row, Some(question), label, target);
    Ok(Dialect::Decisionformer)
}

/// Takes the question's text, and any `option_descriptions`, out of `row`.
fn question_of(row: &mut Object, kind: &str, options: &[Json]) -> Result<Json, RowError> {
    let criteria = match remove_field(row, "option_descriptions") {
        _ if kind == "score" => Json::Array(options.to_vec()),
        Some(Json::Array(descriptions)) if !descriptions.is_empty() => {
            by_option(options, descriptions, "option_descriptions")?
        }
        _ => by_option(options, vec![Json::Null; options.len()], "options")?,
    };
    let mut question = Object::from([("type".into(), Json::String(kind.into()))]);
    insert_if_some(&mut question, "instructions", remove_field(row, "question"));
    question.insert("criteria".into(), criteria);
    Ok(Json::Object(question))
}

/// Pairs the options with the `values` that the row lists under `key`.
fn by_option(options: &[Json], values: Vec<Json>, key: &'static str) -> Result<Json, RowError> {
    let value_count = values.len();
    let names = options.iter().map(|name| name.to_text(JsonStyle::Compact));
    let entries: Object = names.zip(values).collect();
    if entries.len() == options.len() && value_count == options.len() {
        Ok(Json::Object(entries))
    } else {
        Err(RowError::NotOnePerOption { key })
    }
}

/// The name of the option at `index`, or null for -1, which means that the answer is unknown.
fn option_at(options: &[Json], index: &Json) -> Result<Json, RowError> {
    let text = index.to_text(JsonStyle::Compact);
    if text == "-1" {
        return Ok(Json::Null);
    }
    let position = text.trim_end_matches(".0").parse::<usize>().ok();
    match position.and_then(|position| options.get(position)) {
        Some(name) => Ok(Json::String(name.to_text(JsonStyle::Compact))),
        None => Err(RowError::NoSuchOption {
            index: index.excerpt(),
            option_count: options.len(),
        }),
    }
}

/// Whether a row is an image with `instructions` for what to find, and the right box under `gold`.
pub(super) fn is_box_item(row: &Object) -> bool {
    ["image", "instructions", "gold"]
        .iter()
        .all(|key| non_null(row, key).is_some())
}

pub(super) fn translate_box_item(row: &mut Object) -> Dialect {
    let mut question = Object::from([("type".into(), Json::String("box".into()))]);
    let instructions = remove_field(row, "instructions");
    insert_if_some(&mut question, "instructions", instructions);
    let label = remove_field(row, "gold");
    insert_single_question(row, Some(Json::Object(question)), label, None);
    row.entry("state".into())
        .or_insert(Json::String(String::new()));
    Dialect::BoxItem
}
