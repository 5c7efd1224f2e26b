//! The labelled rows of one file in memory, and ways to select some of them.

use std::path::{Path, PathBuf};

use fulmen_decision::{Prompt, Prompter, RecordedColumns, Request, RequestError};
use rayon::prelude::*;

use super::held::{HeldRows, QuestionHashes};
use super::reader::{RowOptions, RowReader};
use super::row::Row;
use super::summary::RowSummary;
use crate::error::DataError;
use crate::notice::{BadLines, DataNotice};
use crate::progress::Progress;

/// The rows of one file that have at least one labelled question.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// The file that the rows were read from.
    pub path: PathBuf,
    /// The hash of that file, and of any questions and images that are in other files.
    pub sha256: String,
    /// The rows, in the file's order.
    pub rows: Vec<Row>,
    /// What was skipped or assumed, for the user.
    pub notices: Vec<DataNotice>,
    /// How the rows were made from a table's columns, if they were.
    pub columns: Option<RecordedColumns>,
}

/// The result of [`Dataset::sample`].
pub struct DatasetSample {
    /// The rows that were selected.
    pub selected: Dataset,
    /// All other rows.
    pub rest: Dataset,
}

impl Dataset {
    /// Reads a file in any supported format. Fails if it has no labelled question, or if its rows
    /// are past the limit on what may be held.
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        let mut reader = RowReader::open(path, options)?;
        let mut held = HeldRows::new(reader.record_count);
        reader.scan_labelled(QuestionHashes::of, |_, row, hashes| {
            held.push(row, hashes).map_err(|error| error.in_file(path))
        })?;
        Ok(Self::of_scanned(reader, held))
    }

    /// Like [`open`](Self::open), but also keeps the rows that have no label.
    pub(crate) fn open_all(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        let mut reader = RowReader::open(path, options)?;
        let mut held = HeldRows::new(reader.record_count);
        reader.scan(
            |parsed| Ok((QuestionHashes::of(&parsed), parsed.row)),
            |(hashes, row)| held.push(row, hashes).map_err(|error| error.in_file(path)),
        )?;
        Ok(Self::of_scanned(reader, held))
    }

    fn of_scanned(reader: RowReader, held: HeldRows) -> Self {
        Self {
            path: reader.path,
            sha256: reader.sha256,
            rows: held.rows,
            notices: reader.notices,
            columns: reader.columns,
        }
    }

    pub(super) fn new(path: &Path, sha256: String, rows: Vec<Row>) -> Self {
        Self {
            path: path.into(),
            sha256,
            rows,
            notices: Vec::new(),
            columns: None,
        }
    }

    /// One line with the rows' formats, and the counts of questions by type.
    pub fn summary(&self) -> String {
        let mut summary = RowSummary::default();
        for row in &self.rows {
            summary.add(row);
        }
        summary.describe(&self.path)
    }

    /// The number of labelled questions, without box questions.
    pub fn question_count(&self) -> usize {
        self.rows.iter().map(|row| row.golds.len()).sum()
    }

    /// Keeps only the first `limit` labelled questions.
    pub fn truncate(&mut self, limit: usize) {
        let mut remaining = limit;
        self.rows.retain_mut(|row| {
            row.request.questions.truncate(remaining);
            row.golds.truncate(remaining);
            remaining -= row.golds.len();
            !row.golds.is_empty()
        });
    }

    /// Selects evenly spaced rows that together have about `question_count` questions.
    pub fn sample(&self, question_count: usize) -> DatasetSample {
        let row_count = self.rows.len();
        let wanted_rows = (row_count * question_count)
            .div_ceil(self.question_count().max(1))
            .min(row_count);
        let mut selected = Vec::new();
        let mut rest = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            // The remainder wraps around exactly `wanted_rows` times, at even intervals.
            if index * wanted_rows % row_count < wanted_rows {
                selected.push(row.clone());
            } else {
                rest.push(row.clone());
            }
        }
        DatasetSample {
            selected: Self::new(&self.path, self.sha256.clone(), selected),
            rest: Self::new(&self.path, self.sha256.clone(), rest),
        }
    }

    /// The prompts of each row. Fails, listing their lines, if the model cannot take some rows.
    pub fn prompts(&self, prompter: &Prompter) -> Result<Vec<Vec<Prompt>>, DataError> {
        self.render(|request| prompter.prompts(request))
    }

    /// Calls `render` on each row's request. Fails, listing their lines, if it fails on some rows.
    pub fn render<T: Send>(
        &self,
        render: impl Fn(&Request) -> Result<T, RequestError> + Sync,
    ) -> Result<Vec<T>, DataError> {
        let task = format!("making the prompts of {}", self.path.display());
        let progress = Progress::steps(&task, self.rows.len());
        let results: Vec<_> = self
            .rows
            .par_iter()
            .map(|row| (row.line, render(&row.request)))
            .inspect(|_| progress.advance(1))
            .collect();
        BadLines::collect_valid(&self.path, results, None)
    }

    /// Removes the rows on which `render` fails, with a notice. Fails if no row is left.
    pub fn skip_unrenderable<T>(
        mut self,
        render: impl Fn(&Request) -> Result<T, RequestError> + Sync,
    ) -> Result<Self, DataError> {
        let outcomes = self.render(|request| Ok(render(request).map(drop)))?;
        let rows = std::mem::take(&mut self.rows).into_iter().zip(outcomes);
        let results = rows.map(|(row, outcome)| (row.line, outcome.map(|()| row)));
        self.rows = BadLines::collect_valid(&self.path, results, Some(&mut self.notices))?;
        if self.rows.is_empty() {
            return Err(DataError::NoLabelledRows {
                path: self.path,
                notices: self.notices,
            });
        }
        Ok(self)
    }
}
