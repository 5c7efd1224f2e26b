//! Streams the rows of a file in any supported format, and parses them in parallel.
//!
//! The first pass, a *scan*, finds the bad lines. Later passes *revisit* the rows that it found.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use fulmen_decision::RecordedColumns;
use fulmen_decision::json::Object;
use fulmen_formats::{FormatError, sha256};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::error::{QuestionFileError, RowError};
use super::flat_row::has_keyed_answers;
use super::metadata_columns::MetadataColumns;
use super::parser::{ParsedRow, RecordPosition, RowParser, is_self_contained};
use super::question_file::QuestionFile;
use super::row::Row;
use super::shared_questions::named_file;
use super::table_question::TrainedQuestions;
use super::trained_task::{TrainedTask, describe_record};
use crate::bad_lines::BadLineList;
use crate::error::DataError;
use crate::files::{
    DataFile, ExpectedColumns, ExpectedHeader, FileOptions, FileRecord, LineSyntaxError, find_field,
};
use crate::host::file_behind;
use crate::limits::{LimitError, MAX_READS, MAX_ROWS};
use crate::notice::DataNotice;
use crate::progress::Progress;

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

/// How a later pass finds a row again.
#[derive(Clone, Copy)]
pub(super) struct RowPlace {
    pub index: usize,
    /// The file itself is known not to change, but the images that a row names may.
    record_hash: Option<NonZeroU64>,
}

impl RowPlace {
    pub fn new(index: usize, row: &Row) -> Self {
        Self {
            index,
            record_hash: NonZeroU64::new(row.fingerprint.as_written),
        }
    }

    /// The place of a row of which nothing was kept, so that a changed image goes unnoticed.
    pub fn at(index: usize) -> Self {
        Self {
            index,
            record_hash: None,
        }
    }

    fn holds(self, parsed: &ParsedRow) -> bool {
        self.record_hash.is_none() || self.record_hash == parsed.place().record_hash
    }
}

/// The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("an image of line {line} has changed while it was in use; start again")]
struct ImageChanged {
    line: usize,
}

/// A record that has not been parsed yet.
struct NumberedRecord {
    position: RecordPosition,
    record: Result<FileRecord, LineSyntaxError>,
}

/// An open file of rows.
pub(super) struct RowReader {
    pub path: PathBuf,
    /// The hash of the file and of its shared questions. A scan adds the files that the rows name.
    pub sha256: String,
    /// What was skipped or assumed, for the user.
    pub notices: Vec<DataNotice>,
    /// The number of records, good or bad.
    pub record_count: usize,
    pub keeps_boxes: bool,
    /// How the rows are made from their columns, unless they have their own questions.
    pub columns: Option<RecordedColumns>,
    skip_bad: bool,
    file: DataFile,
    parser: RowParser,
}

impl RowReader {
    /// Opens the file at `path`, finds its shared questions, and counts its records.
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        Self::open_with(path, options, true)
    }

    /// Like [`open`](Self::open), for rows that need no labels. Any that they have are ignored.
    pub fn open_unlabelled(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        // A row that was left out unnoticed would shift all later answers against their frame.
        let mut options = options.clone();
        options.file.keeps_empty_rows = true;
        let mut reader = Self::open_with(path, &options, false)?;
        reader.parser.ignore_labels();
        Ok(reader)
    }

    fn open_with(path: &Path, options: &RowOptions, needs_labels: bool) -> Result<Self, DataError> {
        let trained = TrainedTask::new(&options.trained, needs_labels);
        let mut shared = options
            .questions
            .as_deref()
            .map(QuestionFile::open)
            .transpose()?;
        let file = open_data_file(path, shared.as_ref(), &trained, &options.file)?;
        let record_count = count_records(path, &file)?;
        let mut notices = file.notices.clone();

        let first_row = file.valid_objects().next().transpose()?;
        let first_row = first_row.unwrap_or_default();
        let has_questions = is_self_contained(&first_row) || named_file(&first_row).is_some();
        let mut columns = None;
        if !first_row.is_empty() && !has_questions {
            if shared.is_none() {
                shared = implicit_questions(path, &file, &first_row, &trained, &mut notices)?;
            }
            if let Some(shared) = &mut shared
                && shared.state.is_none()
                && shared.image_columns.is_empty()
            {
                shared.image_columns = file.image_columns();
            }
            columns = shared
                .as_ref()
                .map(|file| file.recorded_columns(&first_row));
            let is_request = !needs_labels && !file.is_table() && first_row.contains_key("state");
            if let Some(shared) = &shared
                && !is_request
                && let Some(column) = shared.ignored_image_column(&first_row)
            {
                notices.push(DataNotice::IgnoredImageColumn {
                    path: path.into(),
                    column: column.clone(),
                });
            }
        }
        if let Some(shared) = &shared
            && needs_labels
            && !is_self_contained(&first_row)
            && (file.is_table() || !has_keyed_answers(&first_row))
        {
            notices.extend(implicit_column_notices(
                path,
                &file,
                &shared.metadata,
                &first_row,
            )?);
        }

        Ok(Self {
            path: path.into(),
            sha256: match &shared {
                Some(shared) => sha256(file.sha256.clone() + &shared.sha256),
                None => file.sha256.clone(),
            },
            notices,
            record_count,
            keeps_boxes: options.keeps_boxes,
            columns,
            skip_bad: options.skip_bad,
            parser: RowParser::new(path, shared, &file),
            file,
        })
    }

    /// Checks every row, including those without a label. `map` runs in parallel, and `consume`
    /// gets its results in the file's order.
    pub fn scan<T: Send>(
        &mut self,
        map: impl Fn(ParsedRow) -> Result<T, RowError> + Sync,
        mut consume: impl FnMut(T) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let task = format!("checking {}", self.path.display());
        let progress = Progress::steps(&task, self.record_count);
        let parser = &self.parser;
        let check = |numbered: NumberedRecord| -> Result<(usize, T), RowError> {
            let parsed = numbered.parse(parser)?;
            parsed.row.check_images()?;
            Ok((parsed.row.question_count(), map(parsed)?))
        };

        let mut bad_lines = BadLineList::new(&self.path);
        let mut question_count = 0;
        for chunk in numbered_chunks(&self.file) {
            let results: Vec<_> = chunk?
                .into_par_iter()
                .map(|numbered| (numbered.position.line, check(numbered)))
                .inspect(|_| progress.advance(1))
                .collect();
            for (line, result) in results {
                match result {
                    Ok((questions, value)) => {
                        question_count += questions;
                        consume(value)?;
                    }
                    Err(error) => bad_lines.push(line, parser.explain(error)),
                }
            }
            if question_count > MAX_READS {
                return Err(LimitError::Questions.in_file(&self.path));
            }
        }
        bad_lines.finish(self.skip_bad.then_some(&mut self.notices))?;

        let named_hashes = self.parser.named_files.hashes();
        if !named_hashes.is_empty() {
            self.sha256 = sha256(format!("{}{named_hashes}", self.sha256));
        }
        Ok(())
    }

    /// Scans the rows that have a labelled question, and fails if there are none. `consume` gets
    /// each with what `map` made of it. The hash then covers the images that they name by a path.
    pub fn scan_labelled<T: Send>(
        &mut self,
        map: impl Fn(&ParsedRow) -> T + Sync,
        mut consume: impl FnMut(RowPlace, Row, T) -> Result<(), DataError>,
    ) -> Result<(), DataError> {
        let keeps_boxes = self.keeps_boxes;
        let mut unlabelled: BTreeMap<&str, usize> = BTreeMap::new();
        let mut removed_boxes = 0;
        let mut has_rows = false;
        let mut image_hasher = None;
        let file_hash = self.sha256.clone();
        let scanned = |parsed: ParsedRow| Ok((map(&parsed), parsed.place(), parsed.row));
        self.scan(scanned, |(value, place, mut row)| {
            if row.unlabelled > 0 {
                *unlabelled.entry(row.dialect.why_unlabelled()).or_default() += row.unlabelled;
            }
            if !keeps_boxes {
                removed_boxes += row.gold_boxes.len();
                row.remove_boxes();
            }
            if row.question_count() == 0 {
                return Ok(());
            }
            has_rows = true;
            for image in row
                .request
                .images
                .iter()
                .filter(|image| image.path().is_some())
            {
                let hasher =
                    image_hasher.get_or_insert_with(|| Sha256::new_with_prefix(&file_hash));
                hasher.update(image.sha256());
            }
            consume(place, row, value)
        })?;
        if let Some(mut hasher) = image_hasher {
            hasher.update(self.parser.named_files.hashes());
            self.sha256 = hex::encode(hasher.finalize());
        }

        let path = self.path.display();
        for (reason, count) in unlabelled {
            let notice = format!("{path}: left out {count} questions that {reason}");
            self.notices.push(notice.into());
        }
        if removed_boxes > 0 {
            self.notices.push(DataNotice::Text(format!(
                "{path}: left out {removed_boxes} box questions, which only `read` and `eval` use"
            )));
        }
        if has_rows {
            return Ok(());
        }
        // The notices usually explain why.
        Err(DataError::NoLabelledRows {
            path: self.path.clone(),
            notices: self.notices.clone(),
        })
    }

    /// What `map` makes of the row at each of `places`, which must be in the file's order. Only
    /// those rows are parsed, a chunk at a time.
    pub fn revisit<T: Send>(
        &self,
        places: impl Iterator<Item = RowPlace>,
        map: impl Fn(ParsedRow) -> T + Sync,
    ) -> impl Iterator<Item = Result<T, DataError>> {
        let parser = &self.parser;
        let path = &self.path;
        let parse = move |(place, numbered): (RowPlace, NumberedRecord)| {
            let line = numbered.position.line;
            match numbered.parse(parser) {
                Ok(parsed) if place.holds(&parsed) => Ok(map(parsed)),
                _ => Err(FormatError::invalid(path, ImageChanged { line }).into()),
            }
        };

        let mut places = places.peekable();
        let mut chunks = numbered_chunks(&self.file);
        let results = std::iter::from_fn(move || {
            places.peek()?;
            let chunk = match chunks.next()? {
                Ok(chunk) => chunk,
                Err(error) => return Some(vec![Err(error.into())]),
            };
            let mut wanted = Vec::new();
            for numbered in chunk {
                if let Some(place) = places.next_if(|place| place.index == numbered.position.index)
                {
                    wanted.push((place, numbered));
                }
            }
            Some(wanted.into_par_iter().map(&parse).collect())
        });
        results.flatten()
    }
}

impl NumberedRecord {
    fn parse(self, parser: &RowParser) -> Result<ParsedRow, RowError> {
        parser.parse(self.position, self.record?.into_object()?)
    }
}

fn numbered_chunks(
    file: &DataFile,
) -> impl Iterator<Item = Result<Vec<NumberedRecord>, FormatError>> {
    let mut previous: Option<RecordPosition> = None;
    file.chunks().map(move |chunk| {
        let mut numbered = Vec::new();
        for (line, record) in chunk? {
            let on_same_line = previous.filter(|previous| previous.line == line);
            let position = RecordPosition {
                index: previous.map_or(0, |previous| previous.index + 1),
                line,
                number_on_line: on_same_line.map_or(1, |previous| previous.number_on_line + 1),
            };
            previous = Some(position);
            numbered.push(NumberedRecord { position, record });
        }
        Ok(numbered)
    })
}

/// Counting needs no row to be parsed, so a file that is past the limit is refused early.
fn count_records(path: &Path, file: &DataFile) -> Result<usize, DataError> {
    let progress = Progress::rows(&format!("counting the rows of {}", path.display()));
    let mut count = 0;
    for chunk in file.chunks() {
        let length = chunk?.len();
        progress.advance(length);
        count += length;
        if count > MAX_ROWS {
            return Err(LimitError::Rows.in_file(path));
        }
    }
    Ok(count)
}

/// The notices about a table's columns that are taken by their name alone.
pub(super) fn implicit_column_notices(
    path: &Path,
    file: &DataFile,
    metadata: &MetadataColumns,
    first_row: &Object,
) -> Result<Vec<DataNotice>, FormatError> {
    let mut columns = metadata.census(first_row);
    if !columns.is_empty() {
        let progress = Progress::rows(&format!("counting the groups of {}", path.display()));
        for row in file.valid_objects() {
            columns.add(&row?);
            progress.advance(1);
        }
    }
    Ok(columns.notices(path))
}

/// Opens a file of rows. If it is a table, its header must have a column that answers one of the
/// `shared` questions, or those of their record if no labels are needed. Without `shared`, it must
/// have columns that need no shared questions, or those that the model was `trained` on.
pub(super) fn open_data_file(
    path: &Path,
    shared: Option<&QuestionFile>,
    trained: &TrainedTask,
    options: &FileOptions,
) -> Result<DataFile, FormatError> {
    let is_header = |columns: &[String]| match shared {
        Some(shared) if trained.needs_labels => {
            columns.iter().any(|column| shared.is_answer_column(column))
        }
        _ if QuestionFile::is_needless_for(columns) => true,
        Some(shared) => shared.finds_record_in(columns),
        None => matches!(trained.file_for(columns, true), Ok(Some(_))),
    };
    let expected_columns = match shared {
        Some(shared) if !trained.needs_labels => {
            ExpectedColumns::Record(describe_record(shared.state.as_ref()))
        }
        Some(shared) => {
            let names = shared.answer_columns().into_iter().map(String::from);
            ExpectedColumns::Answers(names.collect())
        }
        None => trained.expected_columns(),
    };
    let header = ExpectedHeader {
        matches: &is_header,
        columns: expected_columns,
    };
    DataFile::open(path, &header, options).map_err(|error| match trained.server_failure() {
        Some(cause) => FormatError::invalid(path, cause),
        None => error,
    })
}

/// Finds the shared questions when the user named none: in mlx-decision's file next to JSON rows,
/// among those that the model was `trained` on, or from the labels of a table.
fn implicit_questions(
    path: &Path,
    file: &DataFile,
    first_row: &Object,
    trained: &TrainedTask,
    notices: &mut Vec<DataNotice>,
) -> Result<Option<QuestionFile>, FormatError> {
    let invalid = |error: QuestionFileError| FormatError::invalid(path, error);
    if !file.is_table() {
        // Rows in memory have no neighbours, least of all in the current folder.
        let sidecar = file_behind(path).with_file_name(QuestionFile::SIDECAR_NAME);
        if sidecar.is_file() && sidecar != path {
            return QuestionFile::open(&sidecar).map(Some);
        }
    }
    let columns: Vec<String> = first_row.keys().cloned().collect();
    if let Some(recorded) = trained
        .file_for(&columns, file.is_table())
        .map_err(invalid)?
    {
        notices.push(trained.notice(path, &recorded));
        return Ok(Some(recorded));
    }
    // pandas and `datasets` write a table as JSON Lines too.
    let has = |key: &str| find_field(first_row, key).is_some();
    let is_labelled_table = file.is_table() || (has("text") && has("label"));
    if !is_labelled_table {
        return Ok(None);
    }
    let progress = Progress::rows(&format!("finding the labels of {}", path.display()));
    let mut failure = None;
    let rows = file
        .valid_objects()
        .inspect(|_| progress.advance(1))
        .map_while(|row| row.map_err(|error| failure = Some(error)).ok());
    let inference = QuestionFile::for_table(path, rows, trained.questions().map_err(invalid)?);
    if let Some(error) = failure {
        return Err(error);
    }
    let (inferred, notice) = inference.map_err(invalid)?;
    notices.push(notice);
    Ok(Some(inferred))
}
