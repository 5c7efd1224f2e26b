//! The labelled rows of one file, and the parts of them that get read.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use fulmen_decision::{Image, Prompt, Prompter, QuestionType, Request, RequestError};
use fulmen_formats::stored::MadeFrom;
use fulmen_formats::{FormatError, sha256};
use indexmap::IndexSet;

use super::{Row, RowFile, RowOptions};
use crate::reads::{DATA, REVERSED, SHARD};
use crate::{DataError, Faults};

/// The rows of one file.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Dataset {
    pub path: PathBuf,
    /// Of the file, and of any questions and images in other files.
    pub sha256: String,
    pub rows: Vec<Row>,
    /// What was left out or assumed.
    pub notices: Vec<String>,
    shard: Option<Shard>,
    has_reversals: bool,
}

/// One of several equal runs of rows.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Shard {
    pub(crate) count: usize,
    /// From 1.
    pub(crate) number: usize,
}

impl FromStr for Shard {
    type Err = String;

    /// Job arrays count from 0 or from 1, so `0/N` is `N/N`.
    fn from_str(text: &str) -> Result<Self, String> {
        let numbers = text
            .split_once('/')
            .and_then(|(number, count)| Some((number.parse().ok()?, count.parse().ok()?)));
        match numbers {
            Some((number, count @ 1..=100_000)) if number <= count => Ok(Self {
                count,
                number: if number == 0 { count } else { number },
            }),
            _ => Err("use I/N, such as 2/8, with I at most N, and N from 1 to 100000".into()),
        }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.number, self.count)
    }
}

impl Dataset {
    /// Reads rows in any format that is known.
    pub fn open(path: &Path, options: &RowOptions) -> Result<Self, DataError> {
        let RowFile {
            sha256: own,
            mut rows,
            mut notices,
        } = RowFile::open(path, options, |row, _| row)?;
        let unlabelled: usize = rows.iter().map(|row| row.unlabelled).sum();
        notices.extend((unlabelled > 0).then(|| {
            format!(
                "{}: left out {unlabelled} questions that have no label",
                path.display()
            )
        }));
        if let (count @ 1.., false) = (
            rows.iter().map(|row| row.gold_boxes.len()).sum::<usize>(),
            options.keeps_boxes,
        ) {
            notices.push(format!(
                "{}: left out {count} box questions, which only `read` and `eval` use",
                path.display()
            ));
            rows.iter_mut()
                .for_each(|row| (row.request.boxes, row.gold_boxes) = (Vec::new(), Vec::new()));
        }
        rows.retain(|row| row.golds.len() + row.gold_boxes.len() > 0);
        let outside = rows
            .iter()
            .flat_map(|row| &row.request.images)
            .filter(|image| image.path().is_some());
        let outside = String::from_iter(outside.map(Image::sha256));
        Self {
            notices,
            ..Self::new(
                path,
                if outside.is_empty() {
                    own
                } else {
                    sha256(own + &outside)
                },
                rows,
            )
        }
        .filled()
    }

    fn new(path: &Path, sha256: String, rows: Vec<Row>) -> Self {
        Self {
            path: path.into(),
            sha256,
            rows,
            notices: Vec::new(),
            shard: None,
            has_reversals: false,
        }
    }

    fn filled(self) -> Result<Self, DataError> {
        let reason =
            "no labelled question was found; a row needs \"state\", \"questions\" and \"labels\"";
        let reasons = Vec::from_iter(
            [reason]
                .into_iter()
                .chain(self.notices.iter().map(String::as_str)),
        );
        if self.rows.is_empty() {
            Err(FormatError::invalid(&self.path, reasons.join("\n")).into())
        } else {
            Ok(self)
        }
    }

    /// The format, and the counts by type and number of options.
    pub fn summary(&self) -> String {
        let mut counts: BTreeMap<QuestionType, Vec<usize>> = BTreeMap::new();
        for question in self.rows.iter().flat_map(|row| &row.request.questions) {
            counts
                .entry(question.kind)
                .or_default()
                .push(question.options.len());
        }
        let types = counts.iter().map(|(kind, options)| {
            match (kind, options.iter().min(), options.iter().max()) {
                (QuestionType::Noul, ..) | (_, None, _) | (.., None) => {
                    format!("{} {kind}", options.len())
                }
                (_, Some(fewest), Some(most)) if fewest == most => {
                    format!("{} {kind} of {most} options", options.len())
                }
                (_, Some(fewest), Some(most)) => {
                    format!("{} {kind} of {fewest} to {most} options", options.len())
                }
            }
        });
        let with_images = self
            .rows
            .iter()
            .filter(|row| !row.request.images.is_empty())
            .count();
        let others = [(self.box_count(), "box"), (with_images, "rows with images")]
            .into_iter()
            .filter(|(count, _)| *count > 0);
        let types = types.chain(others.map(|(count, what)| format!("{count} {what}")));
        let formats = Vec::from_iter(IndexSet::<_>::from_iter(
            self.rows.iter().map(|row| row.dialect.name()),
        ));
        format!(
            "{}: {} rows ({}): {}",
            self.path.display(),
            self.rows.len(),
            formats.join(", "),
            Vec::from_iter(types).join(", ")
        )
    }

    /// What reads of these rows are made from.
    pub fn made_from(&self) -> MadeFrom {
        let shard = self.shard.map(|shard| (SHARD.into(), shard.to_string()));
        let orders = self.has_reversals.then(|| ("orders".into(), "2".into()));
        [(DATA.into(), self.sha256.clone())]
            .into_iter()
            .chain(shard)
            .chain(orders)
            .collect()
    }

    /// Keeps one shard of the rows.
    pub fn shard(mut self, shard: Shard) -> Result<Self, FormatError> {
        let total = self.rows.len();
        if total < shard.count {
            return Err(FormatError::invalid(
                &self.path,
                format!("it has only {total} rows; use fewer shards"),
            ));
        }
        let [start, end] =
            [shard.number - 1, shard.number].map(|number| total * number / shard.count);
        Ok(Self {
            rows: self.rows.drain(start..end).collect(),
            shard: Some(shard),
            ..self
        })
    }

    /// Follows each choice question with a twin whose options run backwards.
    pub fn add_reversals(&mut self) {
        self.has_reversals = true;
        for row in &mut self.rows {
            for at in (0..row.golds.len()).rev() {
                let (mut twin, gold) = (row.request.questions[at].clone(), row.golds[at].clone());
                if twin.kind == QuestionType::Choice && twin.options.len() > 1 {
                    twin.options.reverse();
                    twin.id += REVERSED;
                    row.request.questions.insert(at + 1, twin);
                    row.golds.insert(at + 1, gold);
                }
            }
        }
    }

    /// Whether any row has one.
    pub fn has_images(&self) -> bool {
        self.rows.iter().any(|row| !row.request.images.is_empty())
    }

    /// How many labelled box questions there are.
    pub fn box_count(&self) -> usize {
        self.rows.iter().map(|row| row.gold_boxes.len()).sum()
    }

    /// How many other labelled questions there are.
    pub fn question_count(&self) -> usize {
        self.rows.iter().map(|row| row.golds.len()).sum()
    }

    /// Keeps the first `limit` labelled questions.
    pub fn truncate(&mut self, mut limit: usize) {
        self.rows.retain_mut(|row| {
            row.request.questions.truncate(limit);
            row.golds.truncate(limit);
            limit -= row.golds.len();
            !row.golds.is_empty()
        });
    }

    /// Rows spread evenly over the file that hold about `questions` questions, and the other rows.
    pub fn sample(&self, questions: usize) -> [Self; 2] {
        let (count, total) = (self.rows.len(), self.question_count().max(1));
        let wanted = (count * questions).div_ceil(total).min(count);
        [true, false].map(|is_taken| {
            let rows = self
                .rows
                .iter()
                .enumerate()
                .filter(|(at, _)| (at * wanted % count < wanted) == is_taken);
            let rows = rows.map(|(_, row)| row.clone()).collect();
            Self::new(&self.path, self.sha256.clone(), rows)
        })
    }

    /// Each row's prompts. A row that the model cannot take fails the whole file.
    pub fn prompts(&self, prompter: &Prompter) -> Result<Vec<Vec<Prompt>>, DataError> {
        self.render(|request| prompter.prompts(request))
    }

    /// What `render` makes of each row. One that it refuses fails the whole file.
    pub fn render<T>(
        &self,
        render: impl Fn(&Request) -> Result<T, RequestError>,
    ) -> Result<Vec<T>, DataError> {
        let tried = self.rows.iter().map(|row| {
            (
                row.line,
                render(&row.request).map_err(|error| error.to_string()),
            )
        });
        Faults::sift(&self.path, tried, None)
    }

    /// Leaves out the rows that `render` refuses, with a notice.
    pub fn without_unfit<T>(
        mut self,
        render: impl Fn(&Request) -> Result<T, RequestError>,
    ) -> Result<Self, DataError> {
        let tried = self.rows.drain(..).map(|row| {
            (
                row.line,
                render(&row.request)
                    .map(|_| row)
                    .map_err(|error| error.to_string()),
            )
        });
        self.rows = Faults::sift(&self.path, tried, Some(&mut self.notices))?;
        self.filled()
    }
}
