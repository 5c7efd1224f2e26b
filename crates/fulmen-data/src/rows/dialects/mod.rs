//! Translates the row formats of other tools into Fulmen's own, in which `questions`, `labels` and
//! `targets` are objects keyed by question id. docs/formats/rows.md shows each format.
//!
//! Such a format is a *dialect*. kev, any2jev, archai-jev, laya, decider and decisionformer are
//! other projects that train decision models. A *target* is a soft label, and a *teacher* is a
//! model whose answers serve as labels. JevBench calls its rows *items*.

mod boards;
mod fields;
mod inline_answers;
mod keyed_answers;
mod one_question;

use fulmen_decision::json::{Json, Object};

use boards::{translate_decision_index, translate_single_question};
use fields::{as_number, is_score, lowercase_known_keys, questions_mut};
use inline_answers::{translate_decider, translate_kev};
use keyed_answers::translate_keyed_answers;
use one_question::{is_box_item, translate_box_item, translate_listed_options};

use super::error::RowError;
use super::option_keys::LevelNumbers;
use crate::files::{non_null, parse_embedded_json};

/// In a translated row of the Decision Index, the list of each question's right options.
pub(super) const ACCEPTED_KEY: &str = "accepted";
/// In a translated row of laya, the labels that count only between tied shares.
pub(super) const TIE_BREAKERS_KEY: &str = "expected";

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
/// The keys of a row whose values are objects or lists, and may therefore be JSON text.
const NESTED_KEYS: [&str; 16] = [
    "questions",
    "question",
    "labels",
    "targets",
    "target",
    "gold",
    "expected",
    "answers",
    "teachers",
    "options",
    "option_descriptions",
    "soft_target",
    "provenance",
    "scoring",
    "_meta",
    "_evaluation",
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
    /// An image with one box question.
    BoxItem,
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
            Self::BoxItem => "box items",
            Self::Flat => "with shared questions",
        }
    }

    /// Whether a label between two answers, such as 0.7 for a yes/no question, is a soft label.
    pub fn allows_fractional_labels(self) -> bool {
        matches!(self, Self::Laya | Self::Decisionformer)
    }

    /// What a number means as the label of a score. The other tools define it as an index.
    pub fn level_numbers(self) -> LevelNumbers {
        match self {
            Self::Fulmen | Self::Flat => LevelNumbers::Unstated,
            _ => LevelNumbers::Indices,
        }
    }

    /// Completes "questions that", for the questions of such rows that are not scored.
    pub fn why_unlabelled(self) -> &'static str {
        match self {
            Self::DecisionIndex => "have no label, or that the Decision Index scores as a ranking",
            Self::Kev => "have no label, or that kev marks as unknowable",
            Self::Decider => "have no label, or one that decider's teacher did not confirm",
            _ => "have no label",
        }
    }
}

/// Detects a row's dialect from its keys, and rewrites the row in Fulmen's own format.
pub(super) fn translate(row: &mut Object) -> Result<Dialect, RowError> {
    lowercase_known_keys(row, &ROW_KEYS);
    parse_json_text(row);
    let has = |key: &str| non_null(row, key).is_some();
    let has_any = |keys: &[&str]| keys.iter().any(|key| has(key));
    if !has("state") && has_any(&["logits", "probs", "level_logits", "response"]) {
        return Err(RowError::IsModelOutput);
    }
    let dialect = match (non_null(row, "questions"), non_null(row, "question")) {
        (Some(Json::Array(_)), _) => translate_decider(row),
        (None, Some(Json::Object(_))) => translate_single_question(row),
        (None, Some(Json::String(_))) if has("options") => translate_listed_options(row)?,
        (None, None) if is_box_item(row) => translate_box_item(row),
        (None, _) => return Err(RowError::MissingQuestions),
        _ if has("labels") => translate_own(row),
        _ if has("_evaluation") => translate_decision_index(row),
        _ if has_any(&["gold", "expected", "answers", "teachers"]) => translate_keyed_answers(row)?,
        _ if has("targets") => Dialect::Fulmen,
        _ => translate_kev(row)?,
    };
    normalize_case(row);
    Ok(dialect)
}

/// Parses the values that are JSON text, as they are in a row that once was a table's. The record
/// is parsed only if the questions are such text too, because a record may be any text.
fn parse_json_text(row: &mut Object) {
    let has_text_questions = matches!(row.get("questions"), Some(Json::String(_)));
    for (key, value) in row {
        let is_nested =
            NESTED_KEYS.contains(&key.as_str()) || (key == "state" && has_text_questions);
        if is_nested && matches!(value, Json::String(_)) {
            *value = parse_embedded_json(std::mem::replace(value, Json::Null));
        }
    }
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

/// Prepares a row of Fulmen's own format.
///
/// Fulmen 0.1.0 split a table into rows that have `targets`, and each level's index as text. In
/// such a row, "3" must not pass for the description of a rating from 1 to 5.
fn translate_own(row: &mut Object) -> Dialect {
    let Some(targets @ Json::Object(_)) = row.get("targets") else {
        return Dialect::Fulmen;
    };
    let Some(Json::Object(labels)) = row.get("labels") else {
        return Dialect::Fulmen;
    };
    let mut labels = labels.clone();
    for (id, label) in &mut labels {
        let may_be_index = targets
            .get(id)
            .is_none_or(|target| target.get("0").is_some());
        if may_be_index && is_score(row, id) {
            *label = as_number(label.clone());
        }
    }
    row.insert("labels".into(), Json::Object(labels));
    Dialect::Fulmen
}
