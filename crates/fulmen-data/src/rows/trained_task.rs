//! Asks rows that come without questions what a model was trained on, and makes their records from
//! the same columns.
//!
//! A model records its recurring questions, and how its training table was read. Together, the two
//! are a file of questions.

use std::cell::OnceCell;
use std::error::Error;
use std::path::Path;
use std::sync::Arc;

use fulmen_decision::RecordedColumns;
use fulmen_decision::json::{Json, Object};
use serde_json::{Value, json};

use super::answer_columns::LABEL_COLUMN;
use super::error::QuestionFileError;
use super::metadata_columns::KEYS;
use super::question_file::QuestionFile;
use super::question_syntax::ANSWER_KEYS;
use super::table_question::TrainedQuestions;
use crate::files::{ExpectedColumns, normalize_name};
use crate::notice::DataNotice;

impl QuestionFile {
    /// What a model records of this file, if it is trained on rows such as `first_row`.
    pub fn recorded_columns(&self, first_row: &Object) -> RecordedColumns {
        let mut columns = RecordedColumns::new();
        // A later table may have further columns, among which the record could not be guessed. A
        // name with a brace would be taken for a template, and images may stand for the record.
        let guessed = self
            .guessed_record_column(first_row)
            .filter(|column| !column.contains('{') && self.image_columns.is_empty())
            .map(|column| Json::String(column.clone()));
        if let Some(state) = self.state.clone().or(guessed) {
            columns.insert("state".into(), json!(state));
        }
        if !self.image_columns.is_empty() {
            columns.insert("images".into(), json!(self.image_columns));
        }
        for (key, setting) in self.metadata.to_settings() {
            columns.insert(key, json!(setting));
        }

        let mut answers = Object::new();
        for (id, settings) in &self.answer_settings {
            let mut settings = settings.as_object().cloned().unwrap_or_default();
            // Other tools keep settings of their own here.
            settings.retain(|key, _| ANSWER_KEYS.contains(&key.as_str()));
            answers.insert(id.clone(), Json::Object(settings));
        }
        if !answers.is_empty() {
            columns.insert("answers".into(), json!(answers));
        }
        columns
    }
}

/// Names the columns of a record, given the `state` of a file of questions.
pub(super) fn describe_record(state: Option<&Json>) -> String {
    match state {
        Some(state) => format!("the record's columns, {}", state.excerpt()),
        None => "the record in a column state or text".into(),
    }
}

/// What a model was trained on, while one file of rows is opened.
pub(super) struct TrainedTask<'a> {
    /// Whether the rows must answer the questions.
    pub needs_labels: bool,
    given: &'a TrainedQuestions,
    /// `given` with what its server adds. The server is asked at most once.
    with_served: OnceCell<Result<TrainedQuestions, Arc<dyn Error + Send + Sync>>>,
}

impl<'a> TrainedTask<'a> {
    pub fn new(given: &'a TrainedQuestions, needs_labels: bool) -> Self {
        Self {
            needs_labels,
            given,
            with_served: OnceCell::new(),
        }
    }

    /// The recorded questions and columns, for which any server is asked now.
    pub fn questions(&self) -> Result<&TrainedQuestions, QuestionFileError> {
        let Some(server) = &self.given.server else {
            return Ok(self.given);
        };
        let outcome = self.with_served.get_or_init(|| {
            let served = server.trained_questions()?;
            let mut all = self.given.clone();
            all.questions.extend(served.questions);
            all.columns.extend(served.columns);
            Ok(all)
        });
        outcome
            .as_ref()
            .map_err(|cause| QuestionFileError::Server(Box::new(Arc::clone(cause))))
    }

    /// Why the server gave no questions, if it has been asked.
    pub fn server_failure(&self) -> Option<QuestionFileError> {
        self.with_served.get()?;
        self.questions().err()
    }

    /// The columns to ask for, if a table has no header that fits.
    pub fn expected_columns(&self) -> ExpectedColumns {
        let state = self.given.columns.get("state");
        let state = state.and_then(|state| Json::parse(&state.to_string()).ok());
        let record = describe_record(state.as_ref());
        let ids: Vec<&String> = self.given.questions.keys().collect();
        if !self.needs_labels && ids.is_empty() {
            ExpectedColumns::OwnQuestions
        } else if !self.needs_labels {
            ExpectedColumns::Record(record)
        } else if state.is_some() && !ids.is_empty() {
            ExpectedColumns::Record(format!("{record}, and answers to one of {ids:?}"))
        } else {
            ExpectedColumns::TextAndLabel
        }
    }

    /// The file of questions for rows with these `columns`, or `None` if the model was trained on
    /// no such rows.
    pub fn file_for(
        &self,
        columns: &[String],
        is_table: bool,
    ) -> Result<Option<QuestionFile>, QuestionFileError> {
        let trained = self.questions()?;
        let mut document = trained.columns.clone();
        // The labels of such a table show which question it is asked, and may bring a new one.
        if self.needs_labels && QuestionFile::is_needless_for(columns) {
            let names_columns = document.contains_key("state") || document.contains_key("answers");
            if trained.allows_new_labels || !names_columns {
                return Ok(None);
            }
        }

        let mut questions = trained.questions.clone();
        if self.needs_labels && is_table {
            let is_only_question = questions.len() == 1;
            questions.retain(|id, _| {
                let settings = document.get("answers").and_then(|all| all.get(id));
                match settings.and_then(|settings| settings["column"].as_str()) {
                    Some(name) => has_answers(columns, name),
                    None if is_only_question && has_answers(columns, LABEL_COLUMN) => true,
                    None => has_answers(columns, id),
                }
            });
        }
        if questions.is_empty() {
            return Ok(None);
        }
        if let Some(Value::Object(answers)) = document.get_mut("answers") {
            answers.retain(|id, _| questions.contains_key(id));
        }
        // The record is all that a later table must have in common with the training table.
        document.retain(|key, setting| match setting.as_str() {
            Some(name) if KEYS.contains(&key.as_str()) => has_column(columns, name),
            _ => true,
        });
        document.insert("questions".into(), questions.into());

        let file = QuestionFile::parse(&json!(document).to_string())?;
        if file.finds_record_in(columns) {
            return Ok(Some(file));
        }
        if is_table {
            return Ok(None);
        }
        if columns.iter().any(|key| key == "state") {
            // Such a JSON row has its finished record, as a request does.
            document.retain(|key, _| key != "state" && key != "images");
            return QuestionFile::parse(&json!(document).to_string()).map(Some);
        }
        // Each line's error then names the column that it lacks.
        Ok((!self.needs_labels).then_some(file))
    }

    /// Tells the user that the rows at `path` are read with `file`, which came from the model.
    pub fn notice(&self, path: &Path, file: &QuestionFile) -> DataNotice {
        let ids: Vec<&String> = file.questions.keys().collect();
        let mut text = format!(
            "{}: asking the questions that the model is trained on, {ids:?}",
            path.display()
        );
        if let Some(state) = &file.state {
            text += &format!(", about {}", state.excerpt());
        }
        if let Ok(trained) = self.questions()
            && let Some(Value::String(column)) = trained.columns.get("id")
            && !file.metadata.to_settings().contains_key("id")
        {
            text += &format!("; it lacks {column:?}, which held the training rows' ids");
        }
        text.into()
    }
}

fn has_column(columns: &[String], name: &str) -> bool {
    let name = normalize_name(name);
    columns.iter().any(|column| normalize_name(column) == name)
}

/// Whether there is a column `name` of labels, or one `name:option` of a soft label's shares.
fn has_answers(columns: &[String], name: &str) -> bool {
    let mut soft_labels = columns.iter().filter_map(|column| column.split_once(':'));
    has_column(columns, name)
        || soft_labels.any(|(question, _)| normalize_name(question) == normalize_name(name))
}
