//! Translates the row formats of other tools into Fulmen's own, in which `questions`, `labels` and
//! `targets` are objects keyed by question id. docs/formats/rows.md shows each format.
//!
//! Such a format is a *dialect*. kev, any2jev, archai-jev, laya, decider and decisionformer are
//! other projects that train decision models. A *target* is a soft label, and a *teacher* is a
//! model whose answers serve as labels. JevBench calls its rows *items*.

use fulmen_decision::json::{Json, Object};

use super::error::RowError;
use crate::files::{non_null, non_null_text};

/// The id of a question that has none. The questions of a list also get their number, as in `q1`.
const DEFAULT_QUESTION_ID: &str = "q";
/// The keys of a row that are accepted in upper or lower case.
const ROW_KEYS: [&str; 11] = [
    "id",
    "group",
    "family",
    "state",
    "questions",
    "question",
    "labels",
    "targets",
    "gold",
    "expected",
    "answers",
];
/// The keys of a question that are accepted in upper or lower case.
const QUESTION_KEYS: [&str; 6] = [
    "type",
    "instructions",
    "criteria",
    "label",
    "target",
    "answer",
];

/// The format of a row. Most are named after the tool or benchmark that writes them.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Dialect {
    Fulmen,
    JevBench,
    DecisionIndex,
    Kev,
    Laya,
    Decisionformer,
    Decider,
    /// A row of plain columns, whose questions are in a separate file.
    Flat,
}

impl Dialect {
    /// The format's name in a dataset's summary.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fulmen => "Fulmen or mlx-decision",
            Self::JevBench => "JevBench",
            Self::DecisionIndex => "Decision Index",
            Self::Kev => "kev",
            Self::Laya => "laya",
            Self::Decisionformer => "decisionformer",
            Self::Decider => "decider",
            Self::Flat => "with shared questions",
        }
    }

    /// Whether a label between two answers, such as 0.7 for a yes/no question, is a soft label.
    pub fn allows_fractional_labels(self) -> bool {
        matches!(self, Self::Laya | Self::Decisionformer | Self::Flat)
    }
}

/// Detects a row's dialect from its keys, and rewrites the row in Fulmen's own format.
pub(super) fn translate(row: &mut Object) -> Result<Dialect, RowError> {
    lowercase_known_keys(row, &ROW_KEYS);
    let has = |key: &str| non_null(row, key).is_some();
    let has_any = |keys: &[&str]| keys.iter().any(|key| has(key));
    if !has("state") && has_any(&["logits", "probs", "level_logits", "response"]) {
        return Err(RowError::IsModelOutput);
    }
    let dialect = match (non_null(row, "questions"), non_null(row, "question")) {
        (Some(Json::Array(_)), _) => translate_decider(row),
        (None, Some(Json::Object(_))) => translate_single_question(row),
        (None, _) => return Err(RowError::MissingQuestions),
        _ if has("labels") => Dialect::Fulmen,
        _ if has("_evaluation") => translate_decision_index(row),
        _ if has_any(&["gold", "expected", "answers", "teachers"]) => translate_keyed_answers(row)?,
        _ if has("targets") => Dialect::Fulmen,
        _ => {
            extract_inline_labels(row, "label");
            Dialect::Kev
        }
    };
    normalize_case(row);
    Ok(dialect)
}

/// Lowercases the known keys of a row and of its questions, and each question's type.
pub(super) fn normalize_case(row: &mut Object) {
    lowercase_known_keys(row, &ROW_KEYS);
    for (_, question) in questions_mut(row) {
        lowercase_known_keys(question, &QUESTION_KEYS);
        if let Some(Json::String(kind)) = question.get_mut("type") {
            *kind = kind.trim().to_lowercase();
        }
    }
}

/// Removes `key`, and returns its value unless that is null.
fn remove_field(row: &mut Object, key: &str) -> Option<Json> {
    row.shift_remove(key).filter(|value| *value != Json::Null)
}

fn insert_if_some(row: &mut Object, key: &str, value: Option<Json>) {
    if let Some(value) = value {
        row.insert(key.into(), value);
    }
}

/// Lowercases each key that is one of `known` in another case, unless the lowercase key exists.
fn lowercase_known_keys(fields: &mut Object, known: &[&str]) {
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
fn questions_mut(row: &mut Object) -> Vec<(&String, &mut Object)> {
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

/// Translates a teacher row of decider: a list of questions, each with its `answer`, where -1 means
/// that the answer is unknown.
fn translate_decider(row: &mut Object) -> Dialect {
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
    Dialect::Decider
}

/// Translates a row with one `question`. It is a JevBench item if `labels` lists the options, and
/// otherwise decisionformer's short form.
fn translate_single_question(row: &mut Object) -> Dialect {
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
    let label = remove_field(row, "expected").filter(|_| !is_excluded);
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

/// Stores a row's only question, label and target under [`DEFAULT_QUESTION_ID`].
fn insert_single_question(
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

/// Translates a row of the Decision Index, whose ids are under `_evaluation` and whose labels are
/// under `expected`.
fn translate_decision_index(row: &mut Object) -> Dialect {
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
    if non_null(row, "scoring").is_some()
        && let Json::Object(labels) = &mut labels
    {
        // A ranking, a set of accepted answers or a forecast has no single right option.
        labels
            .retain(|_, label| !matches!(label, Json::Array(_) | Json::Object(_) | Json::Float(_)));
    }
    row.insert("labels".into(), labels);
    Dialect::DecisionIndex
}

/// Translates a row whose answers are keyed by question id under `answers`, `expected` or `gold`.
/// laya stores distributions there, and decisionformer stores labels.
fn translate_keyed_answers(row: &mut Object) -> Result<Dialect, RowError> {
    let may_be_decisionformer = ["gold", "answers", "teachers", "family"]
        .iter()
        .any(|key| non_null(row, key).is_some());
    let mut dialect = if may_be_decisionformer {
        Dialect::Decisionformer
    } else {
        Dialect::Laya
    };

    let mut labels = Object::new();
    let mut targets = remove_keyed_object(row, "targets")?;
    // If several keys answer one question, the later key wins.
    for key in ["answers", "expected", "gold"] {
        for (id, answer) in remove_keyed_object(row, key)? {
            if let Some(probabilities) = answer.get("probabilities") {
                dialect = Dialect::Laya;
                labels.shift_remove(&id);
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

    if dialect == Dialect::Decisionformer {
        adopt_decisionformer_grouping(row);
    }
    row.insert("labels".into(), Json::Object(labels));
    row.insert("targets".into(), Json::Object(targets));
    Ok(dialect)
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
fn adopt_decisionformer_grouping(row: &mut Object) {
    if non_null(row, "group").is_none() {
        let family = remove_field(row, "family");
        let task = remove_field(row, "task");
        insert_if_some(row, "group", family);
        insert_if_some(row, "family", task);
    }
}
