//! Keeps the rows that a model is scored on apart from those that it was trained or tuned on.
//!
//! To *tune* is to fit temperatures, or to guide a quantizer.

use std::collections::HashSet;

use fulmen_formats::{FormatError, sha256};

use super::dataset::Dataset;
use super::fingerprint::to_hex;
use super::links::{connected_groups, links};
use super::row::Row;
use crate::reads::TrainedOn;

/// The message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[error(
    "its rows are all about one record or in one group, so they cannot be divided between tuning \
     and scoring; add rows, or name other rows as calibration data"
)]
struct Indivisible;

/// Rows for tuning and rows for scoring, which share no record and no group.
pub struct SeparatedRows {
    /// The rows to tune on.
    pub tuning: Dataset,
    /// The rows to score on.
    pub scoring: Dataset,
    /// How the rows were divided, unless they were apart already.
    pub notice: Option<String>,
}

impl SeparatedRows {
    /// Leaves the rows that both datasets have to `scoring`, unless `tuning` has no others. If
    /// neither has rows of its own, `scoring` is split in half.
    pub fn new(tuning: &Dataset, scoring: &Dataset) -> Result<Self, FormatError> {
        let given_count = tuning.rows.len() + scoring.rows.len();
        let (tuning, scoring) = if let Some(own) = tuning.apart_from(scoring) {
            (own, scoring.clone())
        } else if let Some(own) = scoring.apart_from(tuning) {
            (tuning.clone(), own)
        } else {
            scoring.halves()?
        };
        let is_divided = tuning.rows.len() + scoring.rows.len() < given_count;
        let notice = is_divided.then(|| {
            format!(
                "no row may serve for both tuning and scoring, so {} questions are for tuning, \
                 and {} others for scoring",
                tuning.question_count(),
                scoring.question_count()
            )
        });
        Ok(Self {
            tuning,
            scoring,
            notice,
        })
    }
}

impl Dataset {
    /// The questions that are not in `trained_on`, or `None` if there are none.
    pub fn held_out(&self, trained_on: &TrainedOn) -> Option<Self> {
        let mut rows = self.rows.clone();
        rows.retain_mut(|row| {
            for index in (0..row.golds.len()).rev() {
                if trained_on.contains(row, index) {
                    row.request.questions.remove(index);
                    row.golds.remove(index);
                }
            }
            !row.golds.is_empty()
        });
        self.subset(rows)
    }

    /// The rows that share no record and no group with `other`, or `None` if there are none.
    fn apart_from(&self, other: &Self) -> Option<Self> {
        let taken: HashSet<_> = other.rows.iter().flat_map(links).collect();
        let is_apart = |row: &&Row| links(row).iter().all(|link| !taken.contains(link));
        self.subset(self.rows.iter().filter(is_apart).cloned().collect())
    }

    /// Divides the rows into two parts of about equal size, and each family likewise.
    fn halves(&self) -> Result<(Self, Self), FormatError> {
        let mut groups = connected_groups(&self.rows);
        // The hash shuffles the groups, so that a pattern in the file's order favours no half.
        groups.sort_by_cached_key(|members| {
            let row = &self.rows[members[0]];
            let shuffle_key = sha256(format!("{}:{}", row.id, to_hex(row.fingerprint.as_written)));
            (row.family.clone(), shuffle_key)
        });
        let mut first = Vec::new();
        let mut second = Vec::new();
        for members in groups {
            if first.len() < second.len() {
                first.extend(members);
            } else {
                second.extend(members);
            }
        }

        let select = |mut indices: Vec<usize>| {
            indices.sort_unstable();
            let rows = indices.into_iter().map(|index| self.rows[index].clone());
            self.subset(rows.collect())
        };
        select(first)
            .zip(select(second))
            .ok_or_else(|| FormatError::invalid(&self.path, Indivisible))
    }

    /// A dataset of some of this one's questions, or `None` if `rows` is empty. Only the whole
    /// keeps the file's hash, so that results on different parts are never taken for the same.
    fn subset(&self, rows: Vec<Row>) -> Option<Self> {
        if rows.is_empty() {
            return None;
        }
        let mut subset = Self::new(&self.path, self.sha256.clone(), rows);
        if subset.question_count() < self.question_count() {
            let mut selection = self.sha256.clone();
            for row in &subset.rows {
                for question in &row.request.questions {
                    selection += &format!("\n{}:{}", row.line, question.id);
                }
            }
            subset.sha256 = sha256(selection);
        }
        Some(subset)
    }
}
