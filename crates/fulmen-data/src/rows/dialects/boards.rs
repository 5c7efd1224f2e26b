//! Translates the rows of the two leaderboards, JevBench and the Decision Index.

use fulmen_decision::json::{Json, Object};

use super::fields::{as_number, insert_if_some, insert_single_question, remove_field};
use super::keyed_answers::adopt_decisionformer_grouping;
use super::{ACCEPTED_KEY, Dialect};
use crate::files::{non_null, non_null_text};

/// Translates a row with one `question`. It is a JevBench item if `labels` lists the options, and
/// otherwise decisionformer's short form.
pub(super) fn translate_single_question(row: &mut Object) -> Dialect {
    let mut question = remove_field(row, "question");
    let provenance = remove_field(row, "provenance").unwrap_or(Json::Null);
    let Some(Json::Array(option_keys)) = remove_field(row, "labels") else {
        adopt_decisionformer_grouping(row);
        let label = remove_field(row, "label");
        let target = remove_field(row, "target");
        insert_single_question(row, question, label, target);
        return Dialect::Decisionformer;
    };

    let keys = || {
        option_keys
            .iter()
            .filter_map(Json::as_str)
            .map(String::from)
    };
    if let Some(Json::Object(question)) = &mut question
        && non_null(question, "criteria").is_none()
        && non_null_text(question, "type").is_none_or(|kind| kind == "choice")
    {
        let criteria = keys().map(|key| (key, Json::Null)).collect();
        question.insert("criteria".into(), Json::Object(criteria));
    }
    let is_excluded = provenance.get("exclude_reason").is_some();
    let mut label = remove_field(row, "expected").filter(|_| !is_excluded);
    let kind = question.as_ref().and_then(|question| question.get("type"));
    if kind.and_then(Json::as_str) == Some("score") {
        label = label.map(as_number);
    }
    let target = match provenance.get("gold_probs") {
        _ if label.is_none() => None,
        // A list is in the order of `labels`, which need not be the order of the criteria.
        Some(Json::Array(list)) if list.len() == option_keys.len() => {
            Some(Json::Object(keys().zip(list.iter().cloned()).collect()))
        }
        other => other.cloned(),
    };
    insert_single_question(row, question, label, target);
    Dialect::JevBench
}

/// Translates a row of the Decision Index, whose ids are under `_evaluation` and whose labels are
/// under `expected`.
pub(super) fn translate_decision_index(row: &mut Object) -> Dialect {
    let evaluation = match remove_field(row, "_evaluation") {
        Some(Json::Object(fields)) => fields,
        _ => Object::new(),
    };
    insert_if_some(row, "id", non_null(&evaluation, "run_id").cloned());
    if let Some(group_id) = non_null_text(&evaluation, "group_id") {
        let catalog_id = non_null_text(&evaluation, "catalog_id").unwrap_or_default();
        row.insert(
            "group".into(),
            Json::String(format!("{catalog_id}:{group_id}")),
        );
    }
    let family = non_null(row, "family")
        .or(non_null(&evaluation, "dataset"))
        .cloned();
    insert_if_some(row, "family", family);

    let mut labels = remove_field(row, "expected").unwrap_or(Json::Object(Object::new()));
    let mut accepted = Object::new();
    if let Some(scoring) = non_null(row, "scoring")
        && let Json::Object(labels) = &mut labels
    {
        // A ranking labels only its relevant documents, so every label that it has says yes.
        if scoring.get("type").and_then(Json::as_str) == Some("retrieval_ranking") {
            labels.clear();
        }
        for (id, label) in labels.iter_mut() {
            let listed = scoring.get("accepted");
            if let Some(Json::Array(options)) = listed.map(|all| all.get(id).unwrap_or(all))
                && let Some(first) = options.first()
            {
                if !options.contains(label) {
                    *label = first.clone();
                }
                accepted.insert(id.clone(), Json::Array(options.clone()));
            }
        }
        // Any other answer that is not a single option belongs to a scorer of the benchmark's own.
        labels
            .retain(|_, label| !matches!(label, Json::Array(_) | Json::Object(_) | Json::Float(_)));
    }
    row.insert("labels".into(), labels);
    row.insert(ACCEPTED_KEY.into(), Json::Object(accepted));
    Dialect::DecisionIndex
}
