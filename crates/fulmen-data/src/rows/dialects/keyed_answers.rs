//! Translates the rows of laya and decisionformer, whose answers are keyed by question id.

use fulmen_decision::json::{Json, Object};

use super::fields::{as_number, insert_if_some, is_score, remove_field};
use super::{Dialect, TIE_BREAKERS_KEY};
use crate::files::non_null;
use crate::rows::error::RowError;

/// Translates a row whose answers are keyed by question id under `answers`, `expected` or `gold`.
/// laya stores distributions there, and decisionformer stores labels.
pub(super) fn translate_keyed_answers(row: &mut Object) -> Result<Dialect, RowError> {
    let may_be_decisionformer = ["gold", "answers", "teachers", "family"]
        .iter()
        .any(|key| non_null(row, key).is_some());
    let has_distributions = collect_keyed_answers(row)?;
    if has_distributions || !may_be_decisionformer {
        return Ok(Dialect::Laya);
    }
    adopt_decisionformer_grouping(row);
    Ok(Dialect::Decisionformer)
}

/// Moves a row's keyed answers to `labels` and `targets`. Returns whether any was a distribution.
pub(super) fn collect_keyed_answers(row: &mut Object) -> Result<bool, RowError> {
    let mut has_distributions = false;
    let mut labels = Object::new();
    let mut tie_breakers = Object::new();
    let mut targets = remove_keyed_object(row, "targets")?;
    // If several keys answer one question, the later key wins.
    for key in ["answers", "expected", "gold"] {
        for (id, answer) in remove_keyed_object(row, key)? {
            if let Some(probabilities) = answer.get("probabilities") {
                has_distributions = true;
                let earlier_label = labels.swap_remove(&id);
                let own_label = answer.get("label").cloned();
                if own_label.is_none() {
                    insert_if_some(&mut tie_breakers, &id, earlier_label);
                } else if is_score(row, &id) && probabilities.get("0").is_some() {
                    insert_if_some(&mut labels, &id, own_label.map(as_number));
                } else {
                    insert_if_some(&mut labels, &id, own_label);
                }
                targets.insert(id, probabilities.clone());
            } else if answer != Json::Null {
                labels.insert(id, answer);
            }
        }
    }
    // A teacher's distribution is used only for a question that has no other answer.
    for (id, probabilities) in remove_keyed_object(row, "teachers")? {
        if !labels.contains_key(&id) {
            targets.entry(id).or_insert(probabilities);
        }
    }

    row.insert("labels".into(), Json::Object(labels));
    row.insert("targets".into(), Json::Object(targets));
    row.insert(TIE_BREAKERS_KEY.into(), Json::Object(tie_breakers));
    Ok(has_distributions)
}

/// Removes and returns the object under `key`. A missing key gives an empty object.
fn remove_keyed_object(row: &mut Object, key: &'static str) -> Result<Object, RowError> {
    match remove_field(row, key) {
        None => Ok(Object::new()),
        Some(Json::Object(entries)) => Ok(entries),
        Some(_) => Err(RowError::NotKeyedByQuestion { key }),
    }
}

/// Renames decisionformer's `family`, the rows that must stay in one split, to `group`, and its
/// `task`, the kind of task, to `family`. A row that has a `group` stays as it is.
pub(super) fn adopt_decisionformer_grouping(row: &mut Object) {
    if non_null(row, "group").is_none() {
        let family = remove_field(row, "family");
        let task = remove_field(row, "task");
        insert_if_some(row, "group", family);
        insert_if_some(row, "family", task);
    }
}
