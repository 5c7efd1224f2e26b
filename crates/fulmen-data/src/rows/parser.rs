//! Parses one record of a file into a row, in whichever dialect it is written.
//!
//! A *dialect* is another tool's format of a row. A *flat* row has its record and answers in plain
//! columns, and gets its questions from a shared file. mlx-decision is another project that trains
//! decision models.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_decision::json::{Json, Object};

use super::dialects::{self, Dialect};
use super::error::RowError;
use super::flat_row::has_keyed_answers;
use super::question_file::{QuestionFile, RECORD_COLUMNS};
use super::reader::RowPlace;
use super::row::{Row, Tier};
use super::shared_questions::{NamedFiles, SharedQuestions, named_file};
use super::split::TimeError;
use crate::files::{
    DataFile, OpaqueColumn, find_field, non_null, normalize_name, parse_embedded_json,
};

/// Where a record is in its file.
#[derive(Clone, Copy)]
pub(super) struct RecordPosition {
    /// The number of records before it, good or bad.
    pub index: usize,
    pub line: usize,
    /// Its number among the records that start on this line, from 1. A JSON array may be one line.
    pub number_on_line: usize,
}

/// A row with the JSON that it was made from.
pub(super) struct ParsedRow {
    pub row: Row,
    /// The row in its own dialect, or in Fulmen's if it is flat. If it has `shared` questions, this
    /// lacks them.
    pub fields: Object,
    pub shared: Option<Arc<SharedQuestions>>,
    /// Whether the id is the row's own, and not made from its line number.
    pub has_own_id: bool,
    /// The columns of a flat row.
    pub cells: Option<Object>,
    index: usize,
}

impl ParsedRow {
    pub fn place(&self) -> RowPlace {
        RowPlace::new(self.index, &self.row)
    }

    /// The row's columns, as its file has them.
    pub fn cells(&self) -> &Object {
        self.cells.as_ref().unwrap_or(&self.fields)
    }
}

/// What all rows of one file are parsed with.
pub(super) struct RowParser {
    question_file: Option<QuestionFile>,
    pub named_files: NamedFiles,
    is_table: bool,
    /// The columns that cannot be read. Rows are parsed as if they lacked them.
    opaque_columns: Vec<OpaqueColumn>,
    /// The folder that image paths are relative to.
    folder: PathBuf,
    /// The tier of the JevBench items that name none.
    file_tier: Option<Tier>,
    /// Whether rows must have labels. Otherwise any that they have are ignored.
    needs_labels: bool,
}

impl RowParser {
    /// The parser for the file at `path`. `question_file` is for the rows without questions.
    pub fn new(path: &Path, question_file: Option<QuestionFile>, file: &DataFile) -> Self {
        let folder = path.parent().unwrap_or(Path::new(""));
        Self {
            question_file,
            named_files: NamedFiles::in_folder(folder),
            is_table: file.is_table(),
            opaque_columns: file.opaque_columns(),
            folder: folder.into(),
            file_tier: tier_in_file_name(path),
            needs_labels: true,
        }
    }

    /// Names the real cause, if `error` is about a column that the file has but that is opaque.
    pub fn explain(&self, error: RowError) -> RowError {
        let (RowError::MissingColumn { column, .. }
        | RowError::Time(TimeError::NoColumn { column, .. })) = &error
        else {
            return error;
        };
        let name = normalize_name(column);
        let mut opaque = self.opaque_columns.iter();
        let found = opaque.find(|column| normalize_name(&column.name) == name);
        found.map_or(error, opaque_error)
    }

    /// Removes the opaque columns. Fails if one would be used without being asked for by name.
    fn remove_opaque_columns(&self, fields: &mut Object) -> Result<(), RowError> {
        for column in &self.opaque_columns {
            let name = normalize_name(&column.name);
            let is_used = match &self.question_file {
                Some(file) => {
                    let is_record = file.state.is_none() && RECORD_COLUMNS.contains(&&*name);
                    is_record
                        || file.is_answer_column(&column.name)
                        || file.metadata.contains(&column.name)
                }
                None => RECORD_COLUMNS.contains(&&*name) || dialects::is_row_key(&name),
            };
            if is_used {
                return Err(opaque_error(column));
            }
            fields.shift_remove(&column.name);
        }
        Ok(())
    }

    pub fn ignore_labels(&mut self) {
        self.needs_labels = false;
        if let Some(file) = &mut self.question_file {
            file.ignore_labels();
        }
    }

    /// Whether the JSON `row` is a request that gets only its questions from the shared file.
    fn is_bare_request(&self, row: &Object) -> bool {
        let is_bare = |file: &QuestionFile| file.is_bare_request(row);
        !self.is_table && self.question_file.as_ref().is_some_and(is_bare)
    }

    pub fn parse(
        &self,
        position: RecordPosition,
        mut fields: Object,
    ) -> Result<ParsedRow, RowError> {
        self.remove_opaque_columns(&mut fields)?;
        let mut shared = None;
        let mut cells = None;
        if let Some(name) = named_file(&fields) {
            shared = Some(self.named_files.get(name)?);
        } else if let Some(file) = &self.question_file
            && !is_self_contained(&fields)
        {
            let has_unmapped_values = find_field(&fields, "values")
                .and_then(Json::as_object)
                .is_some();
            let is_whole = has_keyed_answers(&fields) || self.is_bare_request(&fields);
            if has_unmapped_values || !is_whole {
                let expanded = file.expand_flat_row(&fields, self.is_table)?;
                cells = Some(std::mem::replace(&mut fields, expanded));
            } else {
                file.complete_keyed_row(&mut fields)?;
            }
            if non_null(&fields, "questions").is_none() {
                shared = Some(file.shared.clone().ok_or(RowError::MissingQuestions)?);
            }
        } else if self.is_table {
            fields = parse_json_cells(fields)?;
        }
        // Assets rewrite the questions, so such a row needs a copy of its own.
        if let Some(shared) = shared.take_if(|_| fields.contains_key("assets")) {
            fields.insert("questions".into(), Json::Object(shared.json.clone()));
        }

        let mut translated = fields.clone();
        if let Some(shared) = &shared {
            // The answers of a flat row are translated already.
            let outline = match cells {
                Some(_) => Object::new(),
                None => shared.outline.clone(),
            };
            translated.insert("questions".into(), Json::Object(outline));
        }
        if !self.needs_labels {
            // A row that lists its options is translated only if it has a key for its answer.
            translated.entry("label".into()).or_insert(Json::Null);
        }
        let detected = dialects::translate(&mut translated)?;
        let dialect = if cells.is_some() {
            Dialect::Flat
        } else {
            detected
        };
        let has_own_id = non_null(&translated, "id").is_some();
        let mut row = Row::new(
            position.line,
            translated,
            dialect,
            &self.folder,
            shared.as_deref(),
            self.needs_labels,
        )?;
        if !has_own_id && position.number_on_line > 1 {
            row.id += &format!(".{}", position.number_on_line);
        }
        if detected == Dialect::JevBench {
            row.tier = row.tier.or(self.file_tier);
        }
        Ok(ParsedRow {
            row,
            fields,
            shared,
            has_own_id,
            cells,
            index: position.index,
        })
    }
}

fn opaque_error(column: &OpaqueColumn) -> RowError {
    RowError::OpaqueColumn {
        column: column.name.clone(),
        type_name: column.type_name.clone(),
    }
}

/// The first word of the file's name that is a JevBench tier (a level of difficulty), as in
/// `hard.jsonl`.
fn tier_in_file_name(path: &Path) -> Option<Tier> {
    let file_name = path.file_name().unwrap_or_default().to_string_lossy();
    file_name
        .split(|c: char| !c.is_alphabetic())
        .find_map(Tier::from_name)
}

/// Whether a row can be parsed without shared questions. An mlx-decision row that has only unmapped
/// `values` cannot, because the shared file maps those values to labels.
pub(super) fn is_self_contained(row: &Object) -> bool {
    let is_nested = |value: &Json| {
        matches!(
            parse_embedded_json(value.clone()),
            Json::Object(_) | Json::Array(_)
        )
    };
    let has_questions = ["questions", "question"]
        .iter()
        .any(|key| find_field(row, key).is_some_and(is_nested));
    let has_labels = row.contains_key("labels") || row.contains_key("targets");
    let lists_options = row.contains_key("options")
        && (row.contains_key("question_type") || row.contains_key("situation"));
    (has_questions || lists_options) && (has_labels || !row.contains_key("values"))
}

/// Prepares a table row that has its own questions: cells that hold JSON are parsed, and the column
/// `text` becomes `state`.
fn parse_json_cells(cells: Object) -> Result<Object, RowError> {
    let has = |column: &str| find_field(&cells, column).is_some();
    if RECORD_COLUMNS.into_iter().all(has) {
        return Err(RowError::TwoRecordColumns);
    }
    let mut fields = Object::new();
    for (column, cell) in cells {
        let key = if normalize_name(&column) == "text" {
            "state".to_owned()
        } else {
            column
        };
        fields.insert(key, parse_embedded_json(cell));
    }
    Ok(fields)
}
