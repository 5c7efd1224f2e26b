//! Combines a row that has no questions of its own with a [`QuestionFile`], into a row of Fulmen's
//! own format. A *flat* row is one whose record and answers are in plain columns.

use std::borrow::Cow;

use fulmen_decision::json::{Json, Object};

use super::answer_columns::{AnswerColumns, RowAnswers};
use super::error::RowError;
use super::question_file::{QuestionFile, RECORD_COLUMNS, parse_questions};
use super::template::{fill_template, required_cell};
use crate::files::{find_field, normalize_name, parse_embedded_json};

/// The keys under which a row may hold its answers by question id.
const KEYED_ANSWERS: [&str; 4] = ["labels", "targets", "gold", "expected"];

/// Whether a row holds its answers in an object keyed by question id, and not in columns.
pub(super) fn has_keyed_answers(row: &Object) -> bool {
    KEYED_ANSWERS
        .into_iter()
        .any(|key| nested_object(row, key).is_some())
}

/// The object under `key`, which may be JSON text.
fn nested_object<'a>(row: &'a Object, key: &str) -> Option<Cow<'a, Object>> {
    match find_field(row, key)? {
        Json::Object(object) => Some(Cow::Borrowed(object)),
        cell => match parse_embedded_json(cell.clone()) {
            Json::Object(object) => Some(Cow::Owned(object)),
            _ => None,
        },
    }
}

impl QuestionFile {
    /// Builds a whole row from a flat one. A table must have a column for every question, while a
    /// JSON row may leave questions unanswered. The row's `questions` are null if they are simply
    /// this file's, so that they are not copied.
    pub fn expand_flat_row(&self, row: &Object, is_table: bool) -> Result<Object, RowError> {
        // Some tools nest the record's cells, the answers or the row's own questions in an object.
        let nested = |key: &str| {
            let is_plain_column = !row.contains_key(key) || self.is_answer_column(key);
            if is_plain_column {
                return None;
            }
            nested_object(row, key)
        };
        let cells = nested("fields").unwrap_or(Cow::Borrowed(row));
        let answer_cells = nested("values").or_else(|| nested("answers"));
        let answer_cells = answer_cells.as_deref().unwrap_or(row);

        let own_questions = nested("questions");
        let answers = match &own_questions {
            _ if !self.reads_answers => RowAnswers::default(),
            Some(own) => AnswerColumns::new(own, &parse_questions(own)?, &self.answer_settings)?
                .read(answer_cells, is_table)?,
            None => self.answers.read(answer_cells, is_table)?,
        };
        let mut questions = own_questions.map(Cow::into_owned);
        if self.instructions_are_templates {
            fill_instructions(
                questions.get_or_insert_with(|| self.questions.clone()),
                &cells,
            )?;
        }

        let mut expanded = self.metadata.read(row)?;
        expanded.insert("state".into(), self.record(row, &cells)?);
        expanded.insert(
            "questions".into(),
            questions.map_or(Json::Null, Json::Object),
        );
        expanded.insert("labels".into(), Json::Object(answers.labels));
        expanded.insert("targets".into(), Json::Object(answers.targets));
        if let Some(images) = self.images(&cells)? {
            expanded.insert("images".into(), images);
        }
        Ok(expanded)
    }

    /// Completes a row that has [keyed answers](has_keyed_answers). Its record, images, id and
    /// group are set if this file names their columns, and null `questions` stand for this file's.
    pub fn complete_keyed_row(&self, row: &mut Object) -> Result<(), RowError> {
        let has = |column: &str| find_field(row, column).is_some();
        if self.state.is_some() || !has("state") || has("text") {
            let record = self.record(row, row)?;
            row.insert("state".into(), record);
        }
        row.insert("questions".into(), Json::Null);
        if let Some(images) = self.images(row)? {
            row.insert("images".into(), images);
        }
        self.metadata.apply_to(row)
    }

    /// Whether `row` has the columns of a record. A column that merely has no other use does not
    /// count, as it may be anything in a file that needs no record.
    pub fn has_named_record(&self, row: &Object) -> bool {
        let cells = nested_object(row, "fields").unwrap_or(Cow::Borrowed(row));
        let is_missing = |error: RowError| matches!(error, RowError::MissingColumn { .. });
        if self.images(&cells).is_err_and(is_missing) {
            return false;
        }
        match self.state {
            Some(_) => !self.record(row, &cells).is_err_and(is_missing),
            None => find_field(row, "state").is_some() || find_field(&cells, "text").is_some(),
        }
    }

    /// Whether a JSON row is a request that lacks only its questions. Its other fields, such as
    /// its images, then count as they do in any request.
    pub fn is_bare_request(&self, row: &Object) -> bool {
        !self.reads_answers && self.state.is_none() && row.contains_key("state")
    }

    /// Whether a record can be made from a row with these columns.
    pub fn finds_record_in(&self, columns: &[String]) -> bool {
        let filled = |column: &String| (column.clone(), Json::String(column.clone()));
        let row: Object = columns.iter().map(filled).collect();
        // Read with a wrong delimiter, any header would be the one column without another use.
        let is_guess =
            self.state.is_none() && self.image_columns.is_empty() && !has_record_column(&row);
        if is_guess && columns.len() < 2 {
            return false;
        }
        !matches!(
            self.record(&row, &row),
            Err(RowError::MissingColumn { .. } | RowError::NoRecordColumn)
        )
    }

    /// The column that is the record only because `row` has no other without a use.
    pub fn guessed_record_column<'a>(&self, row: &'a Object) -> Option<&'a String> {
        if self.state.is_some() || has_record_column(row) || row.contains_key("fields") {
            return None;
        }
        self.only_unused_cell(row).map(|(column, _)| column)
    }

    /// A column of a flat row that seems to hold images, although this file names no such column.
    pub fn ignored_image_column<'a>(&self, row: &'a Object) -> Option<&'a String> {
        if !self.image_columns.is_empty() || has_keyed_answers(row) {
            return None;
        }
        row.keys().find(|column| {
            normalize_name(column).starts_with("image") && !self.is_answer_column(column)
        })
    }

    /// The array of the images in a row's image columns, or `None` if those cells are all empty.
    fn images(&self, cells: &Object) -> Result<Option<Json>, RowError> {
        let mut images = Vec::new();
        for column in &self.image_columns {
            match parse_embedded_json(required_cell(cells, column)?.clone()) {
                Json::Null => {}
                Json::Array(several) => images.extend(several),
                image => images.push(image),
            }
        }
        Ok((!images.is_empty()).then_some(Json::Array(images)))
    }

    /// Builds a row's record as this file's `state` says. `cells` are the row's own fields, or
    /// those that it nests under `fields`.
    fn record(&self, row: &Object, cells: &Object) -> Result<Json, RowError> {
        let mut entries = Object::new();
        match &self.state {
            None => return self.default_record(row, cells),
            Some(Json::Array(columns)) => {
                for column in columns {
                    let column = state_text(column)?;
                    entries.insert(column.to_owned(), required_cell(cells, column)?.clone());
                }
            }
            Some(Json::Object(templates)) => {
                for (key, template) in templates {
                    let text = fill_template(state_text(template)?, cells)?;
                    entries.insert(key.clone(), Json::String(text));
                }
            }
            Some(column_or_template) => {
                let text = state_text(column_or_template)?;
                return if text.contains('{') {
                    fill_template(text, cells).map(Json::String)
                } else {
                    non_empty_record(required_cell(cells, text)?)
                };
            }
        }
        let is_blank = |value: &Json| *value == Json::Null || value.as_str() == Some("");
        if entries.values().all(is_blank) {
            return Err(RowError::EmptyRecord);
        }
        Ok(Json::Object(entries))
    }

    /// The record if this file has no `state`: the column `state` or `text`, or else the only
    /// column without another use. A row with images may have no record.
    fn default_record(&self, row: &Object, cells: &Object) -> Result<Json, RowError> {
        let is_free = |column| !self.is_answer_column(column) && !self.metadata.contains(column);
        let state = find_field(row, "state").filter(|_| is_free("state"));
        if state.is_some() && find_field(row, "text").is_some() && is_free("text") {
            return Err(RowError::TwoRecordColumns);
        }
        let record = state
            .or_else(|| find_field(cells, "text").filter(|_| is_free("text")))
            .or_else(|| self.only_unused_cell(cells).map(|(_, cell)| cell));
        if record.is_none_or(|record| *record == Json::Null) && self.images(cells)?.is_some() {
            return Ok(Json::String(String::new()));
        }
        non_empty_record(record.ok_or(RowError::NoRecordColumn)?)
    }

    /// The one cell that holds no image, answer or metadata. If there are several, none is chosen,
    /// because any of them could leak the answer into the prompt.
    fn only_unused_cell<'a>(&self, cells: &'a Object) -> Option<(&'a String, &'a Json)> {
        let mut unused = cells.iter().filter(|(column, _)| {
            let name = normalize_name(column);
            let is_image = self
                .image_columns
                .iter()
                .any(|image| normalize_name(image) == name);
            let holds_answers = self.is_answer_column(column) || KEYED_ANSWERS.contains(&&*name);
            !is_image && !holds_answers && !self.metadata.contains(column)
        });
        let first = unused.next()?;
        unused.next().is_none().then_some(first)
    }
}

fn has_record_column(row: &Object) -> bool {
    RECORD_COLUMNS
        .into_iter()
        .any(|name| find_field(row, name).is_some())
}

/// Fills the templates in the instructions of `questions`.
fn fill_instructions(questions: &mut Object, cells: &Object) -> Result<(), RowError> {
    for question in questions.values_mut() {
        if let Json::Object(question) = question
            && let Some(Json::String(instructions)) = question.get_mut("instructions")
        {
            *instructions = fill_template(instructions, cells)?;
        }
    }
    Ok(())
}

/// A column's name or a template in the `state` setting, which must be a string.
fn state_text(value: &Json) -> Result<&str, RowError> {
    value.as_str().ok_or(RowError::InvalidStateSetting)
}

fn non_empty_record(record: &Json) -> Result<Json, RowError> {
    if *record == Json::Null {
        return Err(RowError::EmptyRecord);
    }
    Ok(record.clone())
}
