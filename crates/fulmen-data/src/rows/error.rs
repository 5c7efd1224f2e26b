//! What can be wrong with a label, a row, or a file of shared questions.
//!
//! A field that quotes the user's data holds a short excerpt of its JSON.

use std::sync::Arc;

use fulmen_decision::json::JsonError;
use fulmen_decision::{BoxedError, QuestionType, RequestError};
use fulmen_formats::FormatError;

use super::split::TimeError;
use crate::files::LineSyntaxError;

/// Why a label or a soft label (`target`) does not fit its question.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum LabelError {
    #[error("the label {label} must be spelled exactly, as it could be {first:?} or {second:?}")]
    Ambiguous {
        label: String,
        first: String,
        second: String,
    },
    #[error("the label {label} must be one of its options, {options}")]
    UnknownOption { label: String, options: String },
    #[error("the label {label} must be true or false")]
    NotYesOrNo { label: String },
    #[error(
        "the label {label} must be one of its levels, {levels}, or an index from 0 to {last_level}"
    )]
    UnknownLevel {
        label: String,
        levels: String,
        last_level: usize,
    },
    /// An index counts a score's levels from 0, but their descriptions are numbered otherwise. With
    /// "1. poor", "2. fair" and "3. good", the label 2 could be fair or good.
    #[error(
        "{label} could be an index, or count as the level {level} does; write the level's text or \
         {{\"index\": N}}, or say which in a map under \"answers\" in the questions' file"
    )]
    AmbiguousLevel { label: String, level: String },
    #[error(
        "its levels, {levels}, have numbers of their own, so a number such as {label} could be an \
         index or one of those; write a level's text, {{\"index\": N}} or a list of shares, or \
         give a map under \"answers\" in the questions' file"
    )]
    NumberedLevels { label: String, levels: String },
    #[error(
        "beside \"targets\", {label} could be an index, as Fulmen 0.1.0 wrote it into a split; \
         split the table again, write {{\"index\": N}}, or remove \"targets\" from your own rows"
    )]
    TextOrSplitIndex { label: String },
    #[error(
        "its shares leave options out, and sum to less than 1; give each option its share, or 0"
    )]
    PartialShares,
    #[error("the value {value} is in neither its map nor its left_out; add it to one")]
    Unmapped { value: String },
    #[error(
        "the label {label} must be false, or left, top, right and bottom as fractions from 0 to 1 \
         that enclose an area"
    )]
    InvalidBox { label: String },
    #[error("{value} is not a number")]
    NotANumber { value: String },
    #[error("expected a share for each of its {option_count} options, and found {found}")]
    WrongShape { option_count: usize, found: String },
    #[error("its target holds {weight}; use a number from 0")]
    InvalidWeight { weight: f64 },
    #[error("its target is all zeros; give some option a share")]
    ZeroTarget,
}

impl LabelError {
    /// Whether the label has several readings, and is not simply wrong.
    pub(crate) fn is_ambiguous(&self) -> bool {
        matches!(
            self,
            Self::Ambiguous { .. }
                | Self::AmbiguousLevel { .. }
                | Self::NumberedLevels { .. }
                | Self::TextOrSplitIndex { .. }
                | Self::PartialShares
        )
    }
}

/// Why one line of a dataset is not a valid row. Each message follows the line's number.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum RowError {
    #[error(transparent)]
    Syntax(#[from] LineSyntaxError),
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error("question {question:?}: {cause}")]
    Label { question: String, cause: LabelError },
    #[error("this is a model's answer, and not a labelled row")]
    IsModelOutput,
    #[error("\"questions\" is missing; put them in the row")]
    MissingQuestions,
    /// The file of questions that the row names cannot be read.
    #[error("{0}; the row names this file for its questions, so keep it beside the rows")]
    NamedQuestions(Arc<FormatError>),
    #[error(transparent)]
    Time(TimeError),
    #[error("\"labels\" is missing; give each question's answer under its id")]
    MissingLabels,
    #[error("a row with \"options\" needs \"label\", \"label_index\" or \"soft_target\"")]
    MissingListedAnswer,
    #[error("\"{key}\" must have one entry for each option, and no option may occur twice")]
    NotOnePerOption { key: &'static str },
    #[error("its answer {index} must be the index of one of its {option_count} options")]
    NoSuchOption { index: String, option_count: usize },
    #[error("\"{key}\" must be an object keyed by question id")]
    NotKeyedByQuestion { key: &'static str },
    #[error("an answer is given for {question:?}, which is not one of the row's questions")]
    UnknownQuestion { question: String },
    #[error("it has no {column:?}, only {available}; correct the name in the questions' file")]
    MissingColumn { column: String, available: String },
    #[error("the template {template:?} has a lone brace; double it")]
    LoneBrace { template: String },
    #[error("in answers.{question}.map, {cause}")]
    InvalidMap { question: String, cause: LabelError },
    #[error("\"state\" in the questions' file must hold columns' names or templates")]
    InvalidStateSetting,
    #[error(
        "no column is called state or text; name the record's columns under \"state\" in the \
         questions' file"
    )]
    NoRecordColumn,
    #[error("its record is empty; fill it in, or delete the row")]
    EmptyRecord,
    #[error(
        "it has both the columns state and text; rename the one that is not the record, or name \
         the record's columns under \"state\" in a file of questions"
    )]
    TwoRecordColumns,
    #[error("column {column:?} has the type {type_name}, which is not read; store it as text")]
    OpaqueColumn { column: String, type_name: String },

    // The rows that label a server's log.
    #[error("it has no \"id\"; give it the id of the request that it labels")]
    MissingRequestId,
    #[error("the id {id:?} has labels on an earlier line too")]
    RepeatedRequestId { id: String },
    #[error(
        "its answer to {question:?} does not fit the question that was served, a {kind} with the \
         options {options}; ask the same question here"
    )]
    NotTheServedQuestion {
        question: String,
        kind: QuestionType,
        options: String,
    },
}

impl RowError {
    /// Whether the fault is in how the whole file is written or read, and not in this line.
    pub(crate) fn concerns_whole_file(&self) -> bool {
        match self {
            Self::Label { cause, .. } => cause.is_ambiguous(),
            Self::Time(TimeError::NoColumn { .. })
            | Self::TwoRecordColumns
            | Self::OpaqueColumn { .. } => true,
            _ => false,
        }
    }
}

/// Why shared questions cannot be read from their file, or inferred from a table. Each message
/// follows the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum QuestionFileError {
    #[error("neither JSON nor valid YAML: {0}")]
    Yaml(Box<serde_saphyr::Error>),
    #[error(transparent)]
    Json(#[from] JsonError),
    #[error("it has a key twice: {0}; delete or rename one")]
    RepeatedKey(serde_json::Error),
    #[error("{place} has the key {key:?}{suggestion}; its keys can be {known}, each once")]
    UnknownKey {
        place: String,
        key: String,
        suggestion: String,
        known: String,
    },
    #[error(transparent)]
    Question(#[from] RequestError),
    #[error("expected \"questions\", with each question under its id")]
    MissingQuestions,
    #[error("\"{key}\" must be an object keyed by question id")]
    NotKeyedByQuestion { key: &'static str },
    #[error("\"images\" must be a column's name, or a list of those")]
    InvalidImageColumns,
    #[error("\"{key}\" must be a column's name, or false for none")]
    InvalidMetadataColumn { key: &'static str },
    #[error(
        "answers.{question} must be an object, with a name under column, an object under map and \
         a list under left_out"
    )]
    InvalidAnswerSettings { question: String },
    #[error(transparent)]
    Answers(Box<RowError>),
    #[error("\"answers\" names {question:?}{suggestion}, which is not one of the questions")]
    UnknownQuestion {
        question: String,
        suggestion: String,
    },
    /// A table has a column `question`, so no single question can be inferred for all its rows.
    #[error("each row has its own question")]
    QuestionPerRow,
    #[error("its labels have {count} different values, which make no choice")]
    TooFewLabels { count: usize },
    #[error("its labels have over {limit} different values, which make no choice")]
    TooManyLabels { limit: usize },
    #[error("the server was asked for this table's question: {0}")]
    Server(BoxedError),
    #[error("its label {label} is not a single class")]
    NestedLabel { label: String },
    #[error("its labels fit two questions that the model was trained on, {first:?} and {second:?}")]
    SeveralTrainedQuestions { first: String, second: String },
    #[error(
        "none of its labels, {labels}, answers a question that the model is trained on; write \
         each class's name, as in the training rows"
    )]
    UntrainedLabels { labels: String },
    #[error(
        "its label {label} could be a class, or mean that a row has no label; in a file of \
         questions, list it as an option or under answers.label.left_out"
    )]
    ClassOrMissing { label: String },
}
