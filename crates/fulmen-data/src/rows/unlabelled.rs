//! The rows of a file as requests to answer, whether or not they have labels.
//!
//! A first pass checks every row, and every later pass parses the rows again. Nothing is kept of a
//! good row, so the memory does not grow with the file.

use std::ops::Range;
use std::path::Path;

use fulmen_decision::{Request, RequestError};
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FormatError, sha256};
use sha2::{Digest, Sha256};

use super::reader::{RowOptions, RowPlace, RowReader};
use super::shard::DataShard;
use super::stream::{DATA_HASH_KEY, TooFewRowsToShard};
use crate::bad_lines::BadLineList;
use crate::error::DataError;
use crate::notice::DataNotice;
use crate::progress::Progress;

/// A row without its labels.
pub struct UnlabelledRow {
    /// The row's line number in its file, from 1.
    pub line: usize,
    /// The row's own id, or else `line-N`.
    pub id: String,
    /// The record and all of its questions.
    pub request: Request,
}

/// The positions of some records in their file, as runs of consecutive ones.
#[derive(Default)]
struct Selection(Vec<Range<usize>>);

impl Selection {
    fn push(&mut self, index: usize) {
        match self.0.last_mut() {
            Some(run) if run.end == index => run.end += 1,
            _ => self.0.push(index..index + 1),
        }
    }

    fn indices(&self) -> impl Iterator<Item = usize> {
        self.0.iter().cloned().flatten()
    }
}

/// The rows of one file that are to be answered. There is at least one.
pub struct UnlabelledRows {
    /// What was skipped or assumed, for the user.
    pub notices: Vec<DataNotice>,
    reader: RowReader,
    selection: Selection,
    /// The hash of the rows' images, if there are any.
    images_sha256: Option<String>,
    skip_bad: bool,
}

impl UnlabelledRows {
    /// Checks a file in any supported format, and shows each good row's request to `visit`.
    pub fn open(
        path: &Path,
        options: &RowOptions,
        mut visit: impl FnMut(&Request) -> Result<(), FormatError>,
    ) -> Result<Self, DataError> {
        let mut reader = RowReader::open_unlabelled(path, options)?;
        let mut selection = Selection::default();
        let mut image_hasher = None;
        reader.scan(
            |parsed| Ok((parsed.place().index, parsed.row.request)),
            |(index, request)| {
                selection.push(index);
                for image in &request.images {
                    let hasher = image_hasher.get_or_insert_with(Sha256::new);
                    hasher.update(image.sha256());
                }
                Ok(visit(&request)?)
            },
        )?;
        let rows = Self {
            notices: std::mem::take(&mut reader.notices),
            reader,
            selection,
            images_sha256: image_hasher.map(|hasher| hex::encode(hasher.finalize())),
            skip_bad: options.skip_bad,
        };
        rows.check_not_empty()?;
        Ok(rows)
    }

    /// The file that the rows are read from.
    pub fn path(&self) -> &Path {
        &self.reader.path
    }

    /// The number of rows.
    pub fn count(&self) -> usize {
        self.selection.0.iter().map(|run| run.len()).sum()
    }

    /// Whether any row of the file has an image.
    pub fn has_images(&self) -> bool {
        self.images_sha256.is_some()
    }

    /// The provenance entries that identify these rows.
    pub fn made_from(&self) -> MadeFrom {
        let mut made_from = MadeFrom::new();
        made_from.insert(DATA_HASH_KEY.into(), self.reader.sha256.clone());
        let selection = serde_json::json!(self.selection.0).to_string();
        made_from.insert("selection_sha256".into(), sha256(selection));
        if let Some(hash) = &self.images_sha256 {
            made_from.insert("images_sha256".into(), hash.clone());
        }
        made_from
    }

    /// Keeps only the rows of one shard.
    pub fn shard(&mut self, shard: DataShard) -> Result<(), FormatError> {
        let row_count = self.count();
        if row_count < shard.count {
            let cause = TooFewRowsToShard { row_count };
            return Err(FormatError::invalid(self.path(), cause));
        }
        let range = shard.range(row_count);
        let mut kept = Selection::default();
        for index in self.selection.indices().take(range.end).skip(range.start) {
            kept.push(index);
        }
        self.selection = kept;
        Ok(())
    }

    /// Calls `prepare` on each row's request. If that fails on some rows, the error lists their
    /// lines. If bad lines may be skipped, they are removed with a notice instead.
    pub fn check(
        &mut self,
        prepare: impl Fn(Request) -> Result<(), RequestError> + Sync,
    ) -> Result<(), DataError> {
        let task = format!("checking the prompts of {}", self.path().display());
        let progress = Progress::steps(&task, self.count());
        let mut bad_lines = BadLineList::new(self.path());
        let mut kept = Selection::default();
        let places = self.selection.indices().map(RowPlace::at);
        let outcomes = self.reader.revisit(places, |parsed| {
            progress.advance(1);
            (parsed.row.line, prepare(parsed.row.request))
        });
        for (index, outcome) in self.selection.indices().zip(outcomes) {
            match outcome? {
                (_, Ok(())) => kept.push(index),
                (line, Err(error)) => bad_lines.push(line, error),
            }
        }
        bad_lines.finish(self.skip_bad.then_some(&mut self.notices))?;
        self.selection = kept;
        self.check_not_empty()
    }

    /// The rows after the first `skipped`. An item is an error if the file has changed.
    pub fn rows(&self, skipped: usize) -> impl Iterator<Item = Result<UnlabelledRow, DataError>> {
        let places = self.selection.indices().skip(skipped).map(RowPlace::at);
        self.reader.revisit(places, |parsed| UnlabelledRow {
            line: parsed.row.line,
            id: parsed.row.id,
            request: parsed.row.request,
        })
    }

    fn check_not_empty(&self) -> Result<(), DataError> {
        if self.selection.0.is_empty() {
            return Err(DataError::NoRows {
                path: self.path().into(),
                notices: self.notices.clone(),
            });
        }
        Ok(())
    }
}
