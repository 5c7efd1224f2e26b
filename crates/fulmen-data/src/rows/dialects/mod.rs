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
pub(super) use fields::as_number;
use fields::{lowercase_known_keys, questions_mut};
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
/// In a translated row, whether it had one of the [`TELLING_KEYS`].
const SHOWS_TOOL_KEY: &str = "_shows_tool";

/// The keys of other tools that a user would not choose by chance, as they would `gold`.
const TELLING_KEYS: [&str; 7] = [
    "_meta",
    "teachers",
    "question_type",
    "label_index",
    "catchall",
    "teacher_ok",
    "probabilities",
];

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

    /// What a number means as the label of a score in a translated `row`. The other tools define it
    /// as an index, but only the boards' rows cannot be a user's own by their shape.
    pub fn level_numbers(self, row: &Json) -> LevelNumbers {
        match self {
            Self::Fulmen | Self::Flat => LevelNumbers::Unstated,
            Self::JevBench | Self::DecisionIndex => LevelNumbers::Indices,
            _ if row.get(SHOWS_TOOL_KEY) == Some(&Json::Bool(true)) => LevelNumbers::Indices,
            _ => LevelNumbers::Unstated,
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

/// Whether `name` is a key that rows have in many dialects.
pub(super) fn is_row_key(name: &str) -> bool {
    ROW_KEYS.contains(&name)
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
    let shows_tool = has_telling_key(row);
    let dialect = match (non_null(row, "questions"), non_null(row, "question")) {
        (Some(Json::Array(_)), _) => translate_decider(row),
        (None, Some(Json::Object(_))) => translate_single_question(row),
        (None, Some(Json::String(_))) if has("options") => translate_listed_options(row)?,
        (None, None) if is_box_item(row) => translate_box_item(row),
        (None, _) => return Err(RowError::MissingQuestions),
        _ if has("labels") => Dialect::Fulmen,
        _ if has("_evaluation") => translate_decision_index(row),
        _ if has_any(&["gold", "expected", "answers", "teachers"]) => translate_keyed_answers(row)?,
        _ if has("targets") => Dialect::Fulmen,
        _ => translate_kev(row)?,
    };
    normalize_case(row);
    row.insert(SHOWS_TOOL_KEY.into(), Json::Bool(shows_tool));
    Ok(dialect)
}

/// Whether a row, or one of its questions or answers, has one of the [`TELLING_KEYS`].
fn has_telling_key(row: &Object) -> bool {
    let is_telling = |fields: &Object| {
        let mut keys = TELLING_KEYS.iter();
        keys.any(|key| non_null(fields, key).is_some())
    };
    let is_telling_entry = |entry: &Json| entry.as_object().is_some_and(is_telling);
    let has_telling_entry = |key: &str| match row.get(key) {
        Some(Json::Object(entries)) => entries.values().any(is_telling_entry),
        Some(Json::Array(entries)) => entries.iter().any(is_telling_entry),
        _ => false,
    };
    let nesting_keys = ["questions", "gold", "expected", "answers"];
    is_telling(row) || nesting_keys.into_iter().any(has_telling_entry)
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
