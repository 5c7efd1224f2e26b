//! Translates the rows of kev and decider, whose questions hold their own answers.

use fulmen_decision::json::{Json, Object};

use super::fields::{
    DEFAULT_QUESTION_ID, insert_if_some, lowercase_known_keys, questions_mut, remove_field,
};
use super::keyed_answers::collect_keyed_answers;
use super::{Dialect, QUESTION_KEYS};
use crate::files::{non_null, non_null_text};
use crate::rows::error::RowError;

/// The values of decider's `group`, which are kinds of message.
const DECIDER_MESSAGE_KINDS: [&str; 3] = ["generic", "specific", "catchall"];

/// Translates a row of kev, whose answers are inside its questions or under `_meta.gold`.
pub(super) fn translate_kev(row: &mut Object) -> Result<Dialect, RowError> {
    let meta = row.get("_meta").cloned().unwrap_or(Json::Null);
    extract_inline_labels(row, "label");
    if non_null(row, "labels").is_none()
        && let Some(gold) = meta.get("gold")
    {
        row.insert("gold".into(), gold.clone());
        collect_keyed_answers(row)?;
    }
    // The record of an unknowable question lacks the facts, so its label is arbitrary.
    let is_unknowable = |source: Option<&Json>| source.and_then(Json::as_str) == Some("unknowable");
    remove_answers(row, |question| {
        is_unknowable(meta.get("source")) || is_unknowable(question.get("src"))
    });
    Ok(Dialect::Kev)
}

/// Translates a teacher row of decider: a list of questions, each with its `answer`, where -1 means
/// that the answer is unknown.
pub(super) fn translate_decider(row: &mut Object) -> Dialect {
    if let Some(Json::Array(list)) = remove_field(row, "questions") {
        let by_id = (1..)
            .zip(list)
            .map(|(number, question)| (format!("{DEFAULT_QUESTION_ID}{number}"), question));
        row.insert("questions".into(), Json::Object(by_id.collect()));
    }
    extract_inline_labels(row, "answer");
    if let Some(Json::Object(labels)) = row.get_mut("labels") {
        labels.retain(|_, label| label.as_f64() != Some(-1.0));
    }

    let kind =
        non_null_text(row, "group").filter(|group| DECIDER_MESSAGE_KINDS.contains(&&**group));
    if kind.is_some() {
        row.shift_remove("group");
    }
    // decider drops an answer that its teacher did not give again. The exception is a generic
    // message that the teacher sent to the catch-all option, which is the teacher's known bias.
    let catch_all = remove_field(row, "catchall").filter(|_| kind.as_deref() == Some("generic"));
    remove_answers(row, |question| {
        let is_known_bias =
            catch_all.is_some() && question.get("teacher_pred") == catch_all.as_ref();
        question.get("teacher_ok") == Some(&Json::Bool(false)) && !is_known_bias
    });
    Dialect::Decider
}

/// Removes the label and the target of each question for which `is_excluded` holds.
fn remove_answers(row: &mut Object, is_excluded: impl Fn(&Object) -> bool) {
    let excluded: Vec<String> = questions_mut(row)
        .into_iter()
        .filter(|(_, question)| is_excluded(question))
        .map(|(id, _)| id.clone())
        .collect();
    for key in ["labels", "targets"] {
        if let Some(Json::Object(answers)) = row.get_mut(key) {
            for id in &excluded {
                answers.swap_remove(id);
            }
        }
    }
}

/// Translates a row whose questions contain their own label, under `label_key`, and whose ids are
/// under `_meta`. kev, any2jev and archai-jev write such rows.
fn extract_inline_labels(row: &mut Object, label_key: &str) {
    for (question_key, row_key) in [(label_key, "labels"), ("target", "targets")] {
        let mut by_question = Object::new();
        for (id, question) in questions_mut(row) {
            lowercase_known_keys(question, &QUESTION_KEYS);
            if let Some(value) = question.shift_remove(question_key) {
                by_question.insert(id.clone(), value);
            }
        }
        if !by_question.is_empty() {
            row.insert(row_key.into(), Json::Object(by_question));
        }
    }
    let meta = remove_field(row, "_meta").unwrap_or(Json::Null);
    for (meta_key, row_key) in [("id", "id"), ("group_id", "group"), ("source", "family")] {
        let value = non_null(row, row_key).or(meta.get(meta_key)).cloned();
        insert_if_some(row, row_key, value);
    }
}
