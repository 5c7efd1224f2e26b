//! The labelled rows of a file, for work that needs only a few of them at a time.
//!
//! A first pass checks every row, so that no long work starts on a bad file, and keeps a few bytes
//! about each. Every later pass parses the rows that it wants again.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_decision::{Question, QuestionType, Request, RequestError};
use fulmen_formats::FormatError;
use fulmen_formats::stored::MadeFrom;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use super::dataset::Dataset;
use super::reader::{RowOptions, RowPlace, RowReader};
use super::row::Row;
use super::shard::DataShard;
use super::summary::RowSummary;
use crate::bad_lines::BadLineList;
use crate::error::DataError;
use crate::level_names::LevelNames;
use crate::notice::DataNotice;
use crate::progress::Progress;

/// The key of the dataset's hash in the provenance (`made_from`) of reads.
pub const DATA_HASH_KEY: &str = "data_sha256";
/// The key of the shards that were read, in the provenance of reads.
pub(crate) const SHARD_KEY: &str = "shard";
/// Ends the id of a question's copy with reversed options, until the two reads are merged.
pub(crate) const REVERSED_SUFFIX: &str = " (options reversed)";

/// Rows that are in memory are copied and worked on this many at a time.
const HELD_CHUNK_ROWS: usize = 64;

/// A dataset has fewer rows than shards. The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("it has only {row_count} rows; use fewer shards")]
pub(super) struct TooFewRowsToShard {
    pub row_count: usize,
}

/// The rows of one file that have at least one labelled question.
pub struct RowStream<'a> {
    /// The file that the rows are read from.
    pub path: PathBuf,
    /// The hash of that file, and of any questions and images that are in other files.
    pub sha256: String,
    /// What was skipped or assumed, for the user.
    pub notices: Vec<DataNotice>,
    source: RowSource<'a>,
    summary: RowSummary,
    /// The rows that are selected.
    entries: Vec<RowEntry>,
    /// The shard that the selection has been reduced to, if any.
    shard: Option<DataShard>,
    /// Whether [`add_reversals`](Self::add_reversals) was called.
    has_reversals: bool,
}

enum RowSource<'a> {
    File(Box<RowReader>),
    Held(&'a [Row]),
}

/// What is kept of a row between the passes.
struct RowEntry {
    place: RowPlace,
    line: usize,
    questions: u16,
    reversible_questions: u16,
    has_images: bool,
}

impl RowEntry {
    fn new(place: RowPlace, row: &Row) -> Self {
        let to_u16 = |count: usize| u16::try_from(count).expect("a request's limit is lower");
        let questions = row.request.questions.iter();
        let reversible = questions.filter(|question| is_reversible(question));
        Self {
            place,
            line: row.line,
            questions: to_u16(row.question_count()),
            reversible_questions: to_u16(reversible.count()),
            has_images: !row.request.images.is_empty(),
        }
    }
}

impl Dataset {
    /// These rows as a stream.
    pub fn stream(&self) -> RowStream<'_> {
        let mut summary = RowSummary::default();
        let mut entries = Vec::with_capacity(self.rows.len());
        for (index, row) in self.rows.iter().enumerate() {
            summary.add(row);
            entries.push(RowEntry::new(RowPlace::new(index, row), row));
        }
        RowStream {
            path: self.path.clone(),
            sha256: self.sha256.clone(),
            notices: Vec::new(),
            source: RowSource::Held(&self.rows),
            summary,
            entries,
            shard: None,
            has_reversals: false,
        }
    }
}

impl RowStream<'_> {
    /// Checks a file in any supported format. Fails if it has no labelled question.
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        let mut reader = RowReader::open(path, options)?;
        let mut summary = RowSummary::default();
        let mut entries = Vec::with_capacity(reader.record_count);
        reader.scan_labelled(
            |_| (),
            |place, row, ()| {
                summary.add(&row);
                entries.push(RowEntry::new(place, &row));
                Ok(())
            },
        )?;
        Ok(Self {
            path: path.into(),
            sha256: reader.sha256.clone(),
            notices: std::mem::take(&mut reader.notices),
            source: RowSource::File(Box::new(reader)),
            summary,
            entries,
            shard: None,
            has_reversals: false,
        })
    }

    /// One line with the formats of the file's rows, and the counts of its questions by type.
    pub fn summary(&self) -> String {
        self.summary.describe(&self.path)
    }

    /// The names of the levels in the whole file, so that all of its shards have the same ones.
    pub(crate) fn level_names(&self) -> &LevelNames {
        &self.summary.levels
    }

    /// The provenance entries that identify these rows in a file of reads.
    pub fn made_from(&self) -> MadeFrom {
        let mut made_from = MadeFrom::new();
        made_from.insert(DATA_HASH_KEY.into(), self.sha256.clone());
        if let Some(shard) = self.shard {
            made_from.insert(SHARD_KEY.into(), shard.to_string());
        }
        if self.has_reversals {
            made_from.insert("orders".into(), "2".into());
        }
        made_from
    }

    /// The hash of the rows' line numbers.
    pub fn lines_sha256(&self) -> String {
        let mut hasher = Sha256::new();
        for entry in &self.entries {
            hasher.update((entry.line as u64).to_le_bytes());
        }
        hex::encode(hasher.finalize())
    }

    /// Whether any row has an image.
    pub fn has_images(&self) -> bool {
        self.entries.iter().any(|entry| entry.has_images)
    }

    /// The number of labelled questions, with box questions and any reversed copies.
    pub fn question_count(&self) -> usize {
        let mut count = 0;
        for entry in &self.entries {
            count += usize::from(entry.questions);
            if self.has_reversals {
                count += usize::from(entry.reversible_questions);
            }
        }
        count
    }

    /// Keeps only the rows of one shard.
    pub fn shard(&mut self, shard: DataShard) -> Result<(), FormatError> {
        let row_count = self.entries.len();
        if row_count < shard.count {
            let cause = TooFewRowsToShard { row_count };
            return Err(FormatError::invalid(&self.path, cause));
        }
        self.entries = self.entries.drain(shard.range(row_count)).collect();
        self.shard = Some(shard);
        Ok(())
    }

    /// Inserts after each choice question a copy with its options in reverse order, so that the
    /// model's position bias can be measured.
    pub fn add_reversals(&mut self) {
        self.has_reversals = true;
    }

    /// Calls `render` on each row's request. If that fails on some rows, the error lists their
    /// lines. With `skip_bad`, they are removed with a notice instead, unless none is left.
    pub fn check<T>(
        &mut self,
        render: impl Fn(&Request) -> Result<T, RequestError> + Sync,
        skip_bad: bool,
    ) -> Result<(), DataError> {
        let task = format!("checking the prompts of {}", self.path.display());
        let progress = Progress::steps(&task, self.entries.len());
        let mut bad_lines = BadLineList::new(&self.path);
        let mut is_usable = Vec::with_capacity(self.entries.len());
        let outcomes = self.map(self.entries.iter(), |row| {
            progress.advance(1);
            render(&row.request).map(drop)
        });
        for (entry, outcome) in self.entries.iter().zip(outcomes) {
            let outcome = outcome?;
            is_usable.push(outcome.is_ok());
            if let Err(error) = outcome {
                bad_lines.push(entry.line, error);
            }
        }
        bad_lines.finish(skip_bad.then_some(&mut self.notices))?;

        let mut is_usable = is_usable.into_iter();
        self.entries.retain(|_| is_usable.next() == Some(true));
        if self.entries.is_empty() {
            return Err(DataError::NoLabelledRows {
                path: self.path.clone(),
                notices: self.notices.clone(),
            });
        }
        Ok(())
    }

    /// The rows whose position `is_wanted` accepts, each with that position. An item is an error if
    /// the file has changed since it was opened.
    pub fn rows<'s>(
        &'s self,
        is_wanted: impl Fn(usize) -> bool + Copy + 's,
    ) -> impl Iterator<Item = Result<(usize, Row), DataError>> {
        let positions = (0..self.entries.len()).filter(move |&position| is_wanted(position));
        let entries = positions.clone().map(|position| &self.entries[position]);
        positions
            .zip(self.map(entries, |row| row))
            .map(|(position, row)| Ok((position, row?)))
    }

    /// What `map` makes of the row of each of `entries`, computed in parallel.
    fn map<'s, T: Send + 's>(
        &'s self,
        mut entries: impl Iterator<Item = &'s RowEntry> + 's,
        map: impl Fn(Row) -> T + Sync + 's,
    ) -> Box<dyn Iterator<Item = Result<T, DataError>> + 's> {
        let has_reversals = self.has_reversals;
        let finish = move |mut row: Row| {
            if has_reversals {
                insert_reversals(&mut row);
            }
            map(row)
        };
        match &self.source {
            RowSource::File(reader) => {
                let keeps_boxes = reader.keeps_boxes;
                let places = entries.map(|entry| entry.place);
                Box::new(reader.revisit(places, move |mut parsed| {
                    if !keeps_boxes {
                        parsed.row.remove_boxes();
                    }
                    finish(parsed.row)
                }))
            }
            RowSource::Held(rows) => {
                let chunks = std::iter::from_fn(move || {
                    let chunk: Vec<&RowEntry> = entries.by_ref().take(HELD_CHUNK_ROWS).collect();
                    let results: Vec<_> = chunk
                        .into_par_iter()
                        .map(|entry| Ok(finish(rows[entry.place.index].clone())))
                        .collect();
                    (!results.is_empty()).then_some(results)
                });
                Box::new(chunks.flatten())
            }
        }
    }
}

fn is_reversible(question: &Question) -> bool {
    question.kind == QuestionType::Choice && question.options.len() > 1
}

fn insert_reversals(row: &mut Row) {
    let questions = std::mem::take(&mut row.request.questions);
    let golds = std::mem::take(&mut row.golds);
    for (question, gold) in questions.into_iter().zip(golds) {
        row.request.questions.push(Arc::clone(&question));
        row.golds.push(gold.clone());
        if is_reversible(&question) {
            let mut reversed = Arc::unwrap_or_clone(question);
            reversed.options.reverse();
            reversed.id += REVERSED_SUFFIX;
            row.request.questions.push(Arc::new(reversed));
            // The copy's label is only a placeholder, as nothing but its logits is kept.
            row.golds.push(gold);
        }
    }
}
