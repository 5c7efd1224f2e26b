//! Splits a dataset into parts, such as train and test, without leakage: rows that share a group or
//! a record always go to the same part.
//!
//! The file is read twice. The first pass keeps a few numbers of each row, from which the parts are
//! chosen, and the second pass writes the rows. A *class* is one label of one question.

mod by_time;
mod share;
mod stratified;
mod survey;
mod writing;

use std::collections::HashSet;
use std::path::Path;

use fulmen_decision::RecordedColumns;
use fulmen_formats::FormatError;

use super::reader::{RowOptions, RowReader};
use crate::error::DataError;
use crate::notice::DataNotice;
pub use by_time::TimeError;
pub use share::{ParseShareError, SplitShare};
use survey::{ClassCounts, Survey};
pub use writing::SplitFiles;

/// The most labels that one notice names. A question has no more options than this.
const MAX_NAMED_CLASSES: usize = 255;

/// How rows are divided.
#[derive(Clone, Debug)]
pub struct SplitOptions {
    /// The parts, of which there must be at least one.
    pub shares: Vec<SplitShare>,
    /// Seeds every random choice.
    pub seed: u64,
    /// The column of times, if the parts are to follow each other in time. Otherwise each family
    /// and each class is divided in the same shares.
    pub by_time: Option<String>,
}

/// One part of a split dataset.
#[derive(Debug, Default, serde::Serialize)]
pub struct SplitPart {
    /// The name of the part's [`SplitShare`].
    pub name: String,
    /// The number of rows.
    pub rows: usize,
    /// The number of groups of rows that had to stay together.
    pub groups: usize,
    /// The number of labelled questions.
    pub questions: usize,
}

impl SplitPart {
    /// The name of the part's file.
    pub fn file_name(&self) -> String {
        format!("{}.jsonl", self.name)
    }
}

/// Why the rows cannot be split as requested. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
enum SplitError {
    /// Each name becomes a file's name, so the names must differ in more than their case.
    #[error("two parts are called {name}")]
    DuplicateName { name: String },
    #[error("it holds no rows")]
    NoRows,
    #[error("its {group_count} groups leave none for {name}; use other shares, or more rows")]
    EmptyPart { name: String, group_count: usize },
}

/// The choice of a part for each row of a file.
pub struct Split {
    /// One part for each share.
    pub parts: Vec<SplitPart>,
    /// What was skipped or assumed, and which labels a part lacks.
    pub notices: Vec<DataNotice>,
    /// Whether a table's rows are written as their cells, and so still need the file of questions.
    /// By default they are written as whole rows.
    pub keeps_cells: bool,
    reader: RowReader,
    survey: Survey,
    part_of_group: Vec<usize>,
}

impl Split {
    /// Checks the rows of a file, and chooses their parts.
    pub fn new(
        path: &Path,
        row_options: &RowOptions,
        options: &SplitOptions,
    ) -> Result<Self, DataError> {
        let invalid = |error: SplitError| FormatError::invalid(path, error);
        check_names(&options.shares).map_err(invalid)?;
        let mut reader = RowReader::open(path, row_options)?;
        let survey = Survey::new(&mut reader, options)?;
        if survey.rows.is_empty() {
            return Err(invalid(SplitError::NoRows).into());
        }

        let mut notices = std::mem::take(&mut reader.notices);
        if survey.unlabelled_questions > 0 {
            notices.push(DataNotice::Text(format!(
                "{}: {} questions have no label; their rows are in the parts, but other commands \
                 leave those questions out",
                path.display(),
                survey.unlabelled_questions
            )));
        }
        let part_of_group = if options.by_time.is_some() {
            let part_of_group = by_time::assign(&survey.groups, &options.shares);
            notices.extend(by_time::overlap_notice(path, &survey, &part_of_group));
            notices.extend(by_time::tie_notice(path, &survey, &part_of_group));
            part_of_group
        } else {
            stratified::assign(&survey, &options.shares)
        };
        let parts = count_parts(&survey, &part_of_group, &options.shares);
        if let Some(part) = parts.iter().find(|part| part.rows == 0) {
            return Err(invalid(SplitError::EmptyPart {
                name: part.name.clone(),
                group_count: survey.groups.len(),
            })
            .into());
        }

        let counts = ClassCounts::new(&survey, &part_of_group, parts.len());
        for (index, part) in parts.iter().enumerate() {
            let missing = counts.missing_from(index);
            if !missing.is_empty() {
                notices.push(DataNotice::Text(format!(
                    "{}: the part {} has no row with {}",
                    path.display(),
                    part.name,
                    name_classes(&survey, &missing)
                )));
            }
        }
        Ok(Self {
            parts,
            notices,
            keeps_cells: false,
            reader,
            survey,
            part_of_group,
        })
    }

    /// How the rows are made from a table's columns, if they are.
    pub fn columns(&self) -> Option<&RecordedColumns> {
        self.reader.columns.as_ref()
    }
}

fn check_names(shares: &[SplitShare]) -> Result<(), SplitError> {
    let mut seen = HashSet::new();
    for share in shares {
        if !seen.insert(share.name.to_lowercase()) {
            let name = share.name.clone();
            return Err(SplitError::DuplicateName { name });
        }
    }
    Ok(())
}

fn count_parts(survey: &Survey, part_of_group: &[usize], shares: &[SplitShare]) -> Vec<SplitPart> {
    let mut parts: Vec<SplitPart> = shares
        .iter()
        .map(|share| SplitPart {
            name: share.name.clone(),
            ..Default::default()
        })
        .collect();
    for (group, &part) in survey.groups.iter().zip(part_of_group) {
        parts[part].rows += group.rows;
        parts[part].groups += 1;
        parts[part].questions += group.questions;
    }
    parts
}

/// Names `classes`, as in `the label "fraud" of "team" (2 rows in all)`.
fn name_classes(survey: &Survey, classes: &[usize]) -> String {
    let mut names = Vec::new();
    for &class in classes.iter().take(MAX_NAMED_CLASSES) {
        let class = &survey.classes[class];
        let noun = if class.rows == 1 { "row" } else { "rows" };
        names.push(format!("{} ({} {noun} in all)", class.name, class.rows));
    }
    let noun = if names.len() == 1 { "label" } else { "labels" };
    let mut text = format!("the {noun} {}", names.join(", "));
    if classes.len() > names.len() {
        text += &format!(", nor with {} rarer ones", classes.len() - names.len());
    }
    text
}
