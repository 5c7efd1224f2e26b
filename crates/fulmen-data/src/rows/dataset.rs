//! The labelled rows of one file, and ways to select some of them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use fulmen_decision::{Image, Prompt, Prompter, QuestionType, Request, RequestError};
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FormatError, sha256};
use indexmap::IndexSet;

use super::reader::{RowFile, RowOptions};
use super::row::Row;
use crate::error::DataError;
use crate::notice::{BadLines, DataNotice};

/// The key of the dataset's hash in the provenance (`made_from`) of reads.
pub(crate) const DATA_HASH_KEY: &str = "data_sha256";
/// The key of the shards that were read, in the provenance of reads.
pub(crate) const SHARD_KEY: &str = "shard";
/// Ends the id of a question's copy with reversed options, until the two reads are merged.
pub(crate) const REVERSED_SUFFIX: &str = " (options reversed)";

const MAX_SHARDS: usize = 100_000;

/// One of several consecutive ranges of rows of about equal size. It is written `2/8`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct DataShard {
    /// The number of shards that the dataset is divided into.
    pub(crate) count: usize,
    /// The number of this shard, from 1.
    pub(crate) number: usize,
}

/// A text that is no valid [`DataShard`].
#[derive(Debug, thiserror::Error)]
#[error(
    "use I/N, such as 2/8, with I at most N, and N from 1 to {}",
    MAX_SHARDS
)]
pub struct ParseShardError;

/// A dataset has fewer rows than shards. The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error("it has only {row_count} rows; use fewer shards")]
struct TooFewRowsToShard {
    row_count: usize,
}

impl FromStr for DataShard {
    type Err = ParseShardError;

    /// Cluster job arrays count from 0 or from 1. To suit both, `0/N` means `N/N`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, count) = text.split_once('/').ok_or(ParseShardError)?;
        let number: usize = number.parse().map_err(|_| ParseShardError)?;
        let count: usize = count.parse().map_err(|_| ParseShardError)?;
        if !(1..=MAX_SHARDS).contains(&count) || number > count {
            return Err(ParseShardError);
        }
        Ok(Self {
            count,
            number: if number == 0 { count } else { number },
        })
    }
}

impl fmt::Display for DataShard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.number, self.count)
    }
}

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
    /// The shard that `rows` has been reduced to, if any.
    shard: Option<DataShard>,
    /// Whether [`add_reversals`](Self::add_reversals) was called.
    has_reversals: bool,
}

/// The result of [`Dataset::sample`].
pub struct DatasetSample {
    /// The rows that were selected.
    pub selected: Dataset,
    /// All other rows.
    pub rest: Dataset,
}

impl Dataset {
    /// Reads a file in any supported format. Fails if it has no labelled question.
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        let file = RowFile::open(path, options, |row, _| row)?;
        let mut dataset = Self::new(path, file.sha256, file.rows);
        dataset.notices = file.notices;

        let mut unlabelled: BTreeMap<&str, usize> = BTreeMap::new();
        for row in dataset.rows.iter().filter(|row| row.unlabelled > 0) {
            *unlabelled.entry(row.dialect.why_unlabelled()).or_default() += row.unlabelled;
        }
        for (reason, count) in unlabelled {
            dataset.notices.push(DataNotice::Text(format!(
                "{}: left out {count} questions that {reason}",
                path.display()
            )));
        }
        if !options.keeps_boxes {
            dataset.remove_box_questions();
        }
        dataset
            .rows
            .retain(|row| row.golds.len() + row.gold_boxes.len() > 0);
        dataset.hash_image_files();
        dataset.check_not_empty()?;
        Ok(dataset)
    }

    pub(super) fn new(path: &Path, sha256: String, rows: Vec<Row>) -> Self {
        Self {
            path: path.into(),
            sha256,
            rows,
            notices: Vec::new(),
            shard: None,
            has_reversals: false,
        }
    }

    fn remove_box_questions(&mut self) {
        let count = self.box_count();
        if count == 0 {
            return;
        }
        self.notices.push(DataNotice::Text(format!(
            "{}: left out {count} box questions, which only `read` and `eval` use",
            self.path.display()
        )));
        for row in &mut self.rows {
            row.request.boxes.clear();
            row.gold_boxes.clear();
        }
    }

    /// Makes the dataset's hash cover the images that its rows refer to by a path.
    fn hash_image_files(&mut self) {
        let image_hashes: String = self
            .rows
            .iter()
            .flat_map(|row| &row.request.images)
            .filter(|image| image.path().is_some())
            .map(Image::sha256)
            .collect();
        if !image_hashes.is_empty() {
            self.sha256 = sha256(format!("{}{image_hashes}", self.sha256));
        }
    }

    /// Fails if no row is left. The error includes the notices, which usually explain why.
    fn check_not_empty(&self) -> Result<(), DataError> {
        if !self.rows.is_empty() {
            return Ok(());
        }
        Err(DataError::NoLabelledRows {
            path: self.path.clone(),
            notices: self.notices.clone(),
        })
    }

    /// One line with the rows' formats, and the counts of questions by type.
    pub fn summary(&self) -> String {
        let mut option_counts: BTreeMap<QuestionType, Vec<usize>> = BTreeMap::new();
        for question in self.rows.iter().flat_map(|row| &row.request.questions) {
            option_counts
                .entry(question.kind)
                .or_default()
                .push(question.options.len());
        }
        let mut contents: Vec<String> = option_counts
            .iter()
            .map(|(&kind, counts)| describe_questions(kind, counts))
            .collect();
        let box_count = self.box_count();
        if box_count > 0 {
            contents.push(format!("{box_count} box"));
        }
        let image_rows = self
            .rows
            .iter()
            .filter(|row| !row.request.images.is_empty())
            .count();
        if image_rows > 0 {
            contents.push(format!("{image_rows} rows with images"));
        }

        let distinct_formats: IndexSet<&str> =
            self.rows.iter().map(|row| row.dialect.name()).collect();
        let formats: Vec<&str> = distinct_formats.into_iter().collect();
        format!(
            "{}: {} rows ({}): {}",
            self.path.display(),
            self.rows.len(),
            formats.join(", "),
            contents.join(", ")
        )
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

    /// Keeps only the rows of one shard.
    pub fn shard(mut self, shard: DataShard) -> Result<Self, FormatError> {
        let total = self.rows.len();
        if total < shard.count {
            return Err(FormatError::invalid(
                &self.path,
                TooFewRowsToShard { row_count: total },
            ));
        }
        let start = total * (shard.number - 1) / shard.count;
        let end = total * shard.number / shard.count;
        let shard_rows = self.rows.drain(start..end).collect();
        self.rows = shard_rows;
        self.shard = Some(shard);
        Ok(self)
    }

    /// Inserts after each choice question a copy with its options in reverse order, so that the
    /// model's position bias can be measured.
    pub fn add_reversals(&mut self) {
        self.has_reversals = true;
        for row in &mut self.rows {
            for index in (0..row.golds.len()).rev() {
                let question = &row.request.questions[index];
                if question.kind != QuestionType::Choice || question.options.len() < 2 {
                    continue;
                }
                let mut reversed = question.clone();
                reversed.options.reverse();
                reversed.id += REVERSED_SUFFIX;
                // The copy's label is only a placeholder, as nothing but its logits is kept.
                let gold = row.golds[index].clone();
                row.request.questions.insert(index + 1, reversed);
                row.golds.insert(index + 1, gold);
            }
        }
    }

    /// Whether any row has an image.
    pub fn has_images(&self) -> bool {
        self.rows.iter().any(|row| !row.request.images.is_empty())
    }

    /// The number of labelled box questions.
    pub fn box_count(&self) -> usize {
        self.rows.iter().map(|row| row.gold_boxes.len()).sum()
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
    pub fn render<T>(
        &self,
        render: impl Fn(&Request) -> Result<T, RequestError>,
    ) -> Result<Vec<T>, DataError> {
        let results = self.rows.iter().map(|row| (row.line, render(&row.request)));
        BadLines::collect_valid(&self.path, results, None)
    }

    /// Removes the rows on which `render` fails, with a notice. Fails if no row is left.
    pub fn skip_unrenderable<T>(
        mut self,
        render: impl Fn(&Request) -> Result<T, RequestError>,
    ) -> Result<Self, DataError> {
        let results = std::mem::take(&mut self.rows).into_iter().map(|row| {
            let line = row.line;
            let result = render(&row.request).map(|_| row);
            (line, result)
        });
        self.rows = BadLines::collect_valid(&self.path, results, Some(&mut self.notices))?;
        self.check_not_empty()?;
        Ok(self)
    }
}

/// Describes the questions of one type, as in `12 choice of 2 to 5 options`. `option_counts` has an
/// entry for each question.
fn describe_questions(kind: QuestionType, option_counts: &[usize]) -> String {
    let count = option_counts.len();
    let fewest = option_counts.iter().copied().min().unwrap_or_default();
    let most = option_counts.iter().copied().max().unwrap_or_default();
    if kind == QuestionType::Noul {
        format!("{count} {kind}")
    } else if fewest == most {
        format!("{count} {kind} of {most} options")
    } else {
        format!("{count} {kind} of {fewest} to {most} options")
    }
}
