//! Small edits to the fields of a row, which the translations of several dialects share.

use fulmen_decision::json::{Json, Object};

use crate::rows::spelling::is_digits;

/// The id of a question that has none. The questions of a list also get their number, as in `q1`.
pub(super) const DEFAULT_QUESTION_ID: &str = "q";

/// Removes `key`, and returns its value unless that is null.
pub(super) fn remove_field(row: &mut Object, key: &str) -> Option<Json> {
    row.shift_remove(key).filter(|value| *value != Json::Null)
}

pub(super) fn insert_if_some(row: &mut Object, key: &str, value: Option<Json>) {
    if let Some(value) = value {
        row.insert(key.into(), value);
    }
}

/// Lowercases each key that is one of `known` in another case, unless the lowercase key exists.
pub(super) fn lowercase_known_keys(fields: &mut Object, known: &[&str]) {
    let needs_lowercasing = |key: &str| {
        known
            .iter()
            .any(|known| key.eq_ignore_ascii_case(known) && !fields.contains_key(*known))
    };
    let keys: Vec<String> = fields
        .keys()
        .filter(|key| needs_lowercasing(key))
        .cloned()
        .collect();
    for key in keys {
        let value = remove_field(fields, &key);
        insert_if_some(fields, &key.to_lowercase(), value);
    }
}

/// The row's questions with their ids. Malformed questions are skipped here, and reported when the
/// request is parsed.
pub(super) fn questions_mut(row: &mut Object) -> Vec<(&String, &mut Object)> {
    let Some(Json::Object(questions)) = row.get_mut("questions") else {
        return Vec::new();
    };
    questions
        .iter_mut()
        .filter_map(|(id, question)| match question {
            Json::Object(fields) => Some((id, fields)),
            _ => None,
        })
        .collect()
}

/// Whether the question `id` of a row is a score.
pub(super) fn is_score(row: &Object, id: &str) -> bool {
    let question = row.get("questions").and_then(|questions| questions.get(id));
    let kind = question.and_then(|question| question.get("type")?.as_str());
    kind.is_some_and(|kind| kind.eq_ignore_ascii_case("score"))
}

/// Turns the text of an index into a number, so that it is not taken for a level's description.
pub(super) fn as_number(label: Json) -> Json {
    match label {
        Json::String(text) if is_digits(&text) && (text == "0" || !text.starts_with('0')) => {
            Json::Integer(text)
        }
        other => other,
    }
}

/// Stores a row's only question, label and target under [`DEFAULT_QUESTION_ID`].
pub(super) fn insert_single_question(
    row: &mut Object,
    question: Option<Json>,
    label: Option<Json>,
    target: Option<Json>,
) {
    for (key, value) in [
        ("questions", question),
        ("labels", label),
        ("targets", target),
    ] {
        let mut by_id = Object::new();
        insert_if_some(&mut by_id, DEFAULT_QUESTION_ID, value);
        row.insert(key.into(), Json::Object(by_id));
    }
}
