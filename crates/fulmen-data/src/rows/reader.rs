//! Reads the rows of a file in any supported format and dialect.
//!
//! A *dialect* is another tool's format of a row. A *flat* row has its record and answers in plain
//! columns, and gets its questions from a shared file. mlx-decision is another project that trains
//! decision models.

use std::path::{Path, PathBuf};

use fulmen_decision::json::{Json, Object};
use fulmen_formats::{FormatError, sha256};

use super::dialects::{self, Dialect};
use super::error::RowError;
use super::flat_row::has_keyed_answers;
use super::question_file::QuestionFile;
use super::row::{Row, Tier};
use super::table_question::TrainedQuestions;
use crate::error::DataError;
use crate::files::{
    DataFile, ExpectedColumns, ExpectedHeader, FileOptions, find_field, normalize_name,
    parse_embedded_json,
};
use crate::notice::{BadLines, DataNotice};

/// How files of rows are read.
#[derive(Clone, Debug, Default)]
pub struct RowOptions {
    /// A file with the questions for rows that have none of their own.
    pub questions: Option<PathBuf>,
    /// Whether bad lines are skipped with a notice, instead of failing the file.
    pub skip_bad: bool,
    /// Whether box questions are kept. Only scoring uses them; fitting, export checks and training
    /// do not.
    pub keeps_boxes: bool,
    /// The questions for a table that has neither its own nor a file of `questions`.
    pub trained: TrainedQuestions,
    /// The sheet of a workbook, and the encoding of a text file.
    pub file: FileOptions,
}

/// Every row of a file, including rows without any label.
pub(crate) struct RowFile<T> {
    /// The hash of the file, combined with that of its shared questions if it has any.
    pub sha256: String,
    pub rows: Vec<T>,
    /// What was skipped or assumed, for the user.
    pub notices: Vec<DataNotice>,
}

impl<T: Send> RowFile<T> {
    /// Reads the file at `path`, and stores what `map_row` makes of each row. `map_row` also gets
    /// the row's JSON, with any shared questions included.
    pub fn open(
        path: &Path,
        options: &RowOptions,
        map_row: impl Fn(Row, &Object) -> T + Sync,
    ) -> Result<Self, DataError> {
        let mut shared = options
            .questions
            .as_deref()
            .map(QuestionFile::open)
            .transpose()?;
        let file = open_data_file(path, shared.as_ref(), &options.file)?;
        let mut notices = file.notices.clone();

        let first_row = file.valid_objects().next().transpose()?;
        let first_row = first_row.unwrap_or_default();
        if !first_row.is_empty() && !is_self_contained(&first_row) {
            if shared.is_none() {
                shared = implicit_questions(path, &file, &first_row, options, &mut notices)?;
            }
            if let Some(shared) = &mut shared
                && shared.state.is_none()
                && shared.image_columns.is_empty()
            {
                shared.image_columns = file.image_columns();
            }
            if let Some(shared) = &shared
                && let Some(column) = shared.ignored_image_column(&first_row)
            {
                notices.push(DataNotice::IgnoredImageColumn {
                    path: path.into(),
                    column: column.clone(),
                });
            }
        }

        if let Some(shared) = &shared
            && !is_self_contained(&first_row)
            && (file.is_table() || !has_keyed_answers(&first_row))
        {
            let mut columns = shared.metadata.census(&first_row);
            for row in file.valid_objects() {
                columns.add(&row?);
            }
            notices.extend(columns.notices(path));
        }

        let parser = RowParser {
            shared: shared.as_ref(),
            is_table: file.is_table(),
            folder: path.parent().unwrap_or(Path::new("")),
            file_tier: tier_in_file_name(path),
        };
        let convert = |line: usize, fields: Object| -> Result<T, RowError> {
            let (row, json) = parser.parse(line, fields)?;
            Ok(map_row(row, &json))
        };
        let results = file.par_map(convert)?;
        let rows =
            BadLines::collect_valid(path, results, options.skip_bad.then_some(&mut notices))?;

        let sha256 = match &shared {
            Some(shared) => sha256(file.sha256 + &shared.sha256),
            None => file.sha256,
        };
        Ok(Self {
            sha256,
            rows,
            notices,
        })
    }
}

/// Opens a file of rows. If it is a table, its header must have a column that answers one of the
/// `shared` questions, or else columns that need no shared questions.
fn open_data_file(
    path: &Path,
    shared: Option<&QuestionFile>,
    options: &FileOptions,
) -> Result<DataFile, FormatError> {
    let is_header = |columns: &[String]| match shared {
        Some(shared) => columns.iter().any(|column| shared.is_answer_column(column)),
        None => QuestionFile::is_needless_for(columns),
    };
    let expected_columns = match shared {
        Some(shared) => {
            let names = shared.answer_columns().into_iter().map(String::from);
            ExpectedColumns::Answers(names.collect())
        }
        None => ExpectedColumns::TextAndLabel,
    };
    let header = ExpectedHeader {
        matches: &is_header,
        columns: expected_columns,
    };
    DataFile::open(path, &header, options)
}

/// Finds the shared questions when the user named none: in mlx-decision's file next to JSON rows,
/// or from the labels of a table.
fn implicit_questions(
    path: &Path,
    file: &DataFile,
    first_row: &Object,
    options: &RowOptions,
    notices: &mut Vec<DataNotice>,
) -> Result<Option<QuestionFile>, FormatError> {
    if !file.is_table() {
        let sidecar = path.with_file_name(QuestionFile::SIDECAR_NAME);
        if sidecar.is_file() && sidecar != path {
            return QuestionFile::open(&sidecar).map(Some);
        }
        // pandas and `datasets` write a table as JSON Lines too.
        let has = |key: &str| find_field(first_row, key).is_some();
        if !(has("text") && has("label")) {
            return Ok(None);
        }
    }
    let mut failure = None;
    let rows = file
        .valid_objects()
        .map_while(|row| row.map_err(|error| failure = Some(error)).ok());
    let inference = QuestionFile::for_table(path, rows, &options.trained);
    if let Some(error) = failure {
        return Err(error);
    }
    let (inferred, notice) = inference.map_err(|error| FormatError::invalid(path, error))?;
    notices.push(notice);
    Ok(Some(inferred))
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
fn is_self_contained(row: &Object) -> bool {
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

/// What all rows of one file are parsed with.
struct RowParser<'a> {
    shared: Option<&'a QuestionFile>,
    is_table: bool,
    /// The folder that image paths are relative to.
    folder: &'a Path,
    /// The tier of the JevBench items that name none.
    file_tier: Option<Tier>,
}

impl RowParser<'_> {
    /// Parses one row. Also returns its JSON with any shared questions included.
    fn parse(&self, line: usize, mut fields: Object) -> Result<(Row, Object), RowError> {
        let mut is_flat = false;
        if let Some(shared) = self.shared
            && !is_self_contained(&fields)
        {
            let has_unmapped_values = find_field(&fields, "values")
                .and_then(Json::as_object)
                .is_some();
            is_flat = has_unmapped_values || !has_keyed_answers(&fields);
            if is_flat {
                fields = shared.expand_flat_row(&fields, self.is_table)?;
            } else {
                shared.add_questions_to(&mut fields)?;
            }
        } else if self.is_table {
            fields = parse_json_cells(fields);
        }

        let mut translated = fields.clone();
        let detected = dialects::translate(&mut translated)?;
        let dialect = if is_flat { Dialect::Flat } else { detected };
        let mut row = Row::new(line, translated, dialect, self.folder)?;
        if detected == Dialect::JevBench {
            row.tier = row.tier.or(self.file_tier);
        }
        Ok((row, fields))
    }
}

/// Prepares a table row that has its own questions: cells that hold JSON are parsed, and the column
/// `text` becomes `state`.
fn parse_json_cells(cells: Object) -> Object {
    let mut fields = Object::new();
    for (column, cell) in cells {
        let key = if normalize_name(&column) == "text" {
            "state".to_owned()
        } else {
            column
        };
        fields.insert(key, parse_embedded_json(cell));
    }
    fields
}
