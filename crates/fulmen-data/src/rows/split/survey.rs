//! The first pass of a split, which keeps what the choice of the parts needs to know of each row.

use std::collections::HashMap;
use std::ops::Range;

use indexmap::IndexSet;
use rayon::prelude::*;

use super::SplitOptions;
use super::by_time::{RowTime, TimeError};
use crate::error::DataError;
use crate::rows::error::RowError;
use crate::rows::fingerprint::short_hash;
use crate::rows::links::{LinkedRows, RowLink, links, quick_hash};
use crate::rows::parser::ParsedRow;
use crate::rows::reader::{RowPlace, RowReader};
use crate::rows::row::Row;

/// The rows of a file, with their groups and classes.
pub(super) struct Survey {
    pub rows: Vec<SurveyedRow>,
    pub groups: Vec<Group>,
    /// From the rarest class to the commonest.
    pub classes: Vec<Class>,
    /// The classes of all groups, one group after the other.
    group_classes: Vec<usize>,
    /// The bytes that the shared questions would take if every row repeated them.
    pub repeated_question_bytes: usize,
}

pub(super) struct SurveyedRow {
    pub place: RowPlace,
    pub group: usize,
    /// The row's time, or 0 if the split is not by time.
    pub time: f64,
}

/// Rows that must stay in one part.
pub(super) struct Group {
    pub rows: usize,
    pub questions: usize,
    /// The number of its first row's family.
    pub family: usize,
    /// A seeded hash of its first row, by which groups are put in a random order.
    pub shuffle_key: u64,
    /// The time of its newest row.
    pub time: f64,
    classes: Range<usize>,
}

/// One label of one question.
pub(super) struct Class {
    pub name: String,
    pub rows: usize,
}

/// What is computed of a row in parallel.
struct HashedRow {
    place: RowPlace,
    row: Row,
    links: Vec<RowLink>,
    class_hashes: Vec<u64>,
    shuffle_key: u64,
    time: Option<RowTime>,
    question_bytes: usize,
}

impl HashedRow {
    fn new(parsed: ParsedRow, options: &SplitOptions) -> Result<Self, RowError> {
        let time = match &options.by_time {
            Some(column) => Some(RowTime::of(&parsed, column)?),
            None => None,
        };
        let place = parsed.place();
        let row = parsed.row;
        let labels = row.request.questions.iter().zip(&row.golds);
        let class_hashes = labels
            .map(|(question, gold)| quick_hash((&question.id, &question.options[gold.option].key)))
            .collect();
        let seed = options.seed;
        Ok(Self {
            place,
            links: links(&row),
            class_hashes,
            shuffle_key: short_hash(format!("{seed}:{}:{}", row.id, row.fingerprint.normal)),
            time,
            question_bytes: parsed.shared.map_or(0, |shared| shared.text_bytes),
            row,
        })
    }
}

/// A survey while its rows arrive. Until they are all linked, each row is a group of its own.
#[derive(Default)]
struct SurveyBuilder {
    rows: Vec<SurveyedRow>,
    single_groups: Vec<Group>,
    row_classes: Vec<usize>,
    linked: LinkedRows,
    family_hashes: IndexSet<u64>,
    class_by_hash: HashMap<u64, usize>,
    classes: Vec<Class>,
    repeated_question_bytes: usize,
}

impl SurveyBuilder {
    fn push(&mut self, hashed: HashedRow) {
        let row = hashed.row;
        let first_class = self.row_classes.len();
        for (index, hash) in hashed.class_hashes.into_iter().enumerate() {
            let class = *self.class_by_hash.entry(hash).or_insert(self.classes.len());
            if class == self.classes.len() {
                let question = &row.request.questions[index];
                let option = &question.options[row.golds[index].option];
                let name = format!("{:?} of {:?}", option.key, question.id);
                self.classes.push(Class { name, rows: 0 });
            }
            self.classes[class].rows += 1;
            self.row_classes.push(class);
        }

        let (family, _) = self.family_hashes.insert_full(quick_hash(&row.family));
        let time = hashed.time.map_or(0.0, |time| time.value);
        self.single_groups.push(Group {
            rows: 1,
            questions: row.question_count(),
            family,
            shuffle_key: hashed.shuffle_key,
            time,
            classes: first_class..self.row_classes.len(),
        });
        self.rows.push(SurveyedRow {
            place: hashed.place,
            group: self.rows.len(),
            time,
        });
        self.linked.push(hashed.links);
        self.repeated_question_bytes += hashed.question_bytes;
    }

    fn finish(mut self, seed: u64) -> Survey {
        let (classes, rank_of_class) = rank_classes(self.classes, seed);

        let mut groups: Vec<Group> = Vec::with_capacity(self.rows.len());
        // Each entry is a group and one of its classes.
        let mut memberships = Vec::with_capacity(self.row_classes.len());
        let group_of_row = self.linked.into_groups();
        for (row, single) in self.single_groups.into_iter().enumerate() {
            let group = group_of_row[row];
            self.rows[row].group = group;
            for &class in &self.row_classes[single.classes.clone()] {
                memberships.push((group, rank_of_class[class]));
            }
            if let Some(joined) = groups.get_mut(group) {
                joined.rows += 1;
                joined.questions += single.questions;
                joined.time = joined.time.max(single.time);
            } else {
                groups.push(Group {
                    classes: 0..0,
                    ..single
                });
            }
        }

        memberships.par_sort_unstable();
        memberships.dedup();
        let mut group_classes = Vec::with_capacity(memberships.len());
        for of_one_group in memberships.chunk_by(|(left, _), (right, _)| left == right) {
            let (group, _) = of_one_group[0];
            let start = group_classes.len();
            group_classes.extend(of_one_group.iter().map(|&(_, class)| class));
            groups[group].classes = start..group_classes.len();
        }
        Survey {
            rows: self.rows,
            groups,
            classes,
            group_classes,
            repeated_question_bytes: self.repeated_question_bytes,
        }
    }
}

/// Sorts the classes from the rarest to the commonest, with ties in a random order. Also returns
/// the new index of each class.
fn rank_classes(classes: Vec<Class>, seed: u64) -> (Vec<Class>, Vec<usize>) {
    let mut ranked: Vec<(usize, Class)> = classes.into_iter().enumerate().collect();
    ranked.par_sort_by_cached_key(|(_, class)| {
        (class.rows, short_hash(format!("{seed}:{}", class.name)))
    });
    let mut rank_of_class = vec![0; ranked.len()];
    for (rank, &(class, _)) in ranked.iter().enumerate() {
        rank_of_class[class] = rank;
    }
    let classes = ranked.into_iter().map(|(_, class)| class).collect();
    (classes, rank_of_class)
}

impl Survey {
    pub fn new(reader: &mut RowReader, options: &SplitOptions) -> Result<Self, DataError> {
        let path = reader.path.clone();
        let mut builder = SurveyBuilder::default();
        builder.rows.reserve_exact(reader.record_count);
        builder.single_groups.reserve_exact(reader.record_count);
        let mut holds_dates = None;
        reader.scan(
            |parsed| HashedRow::new(parsed, options),
            |hashed| {
                if let Some(time) = hashed.time
                    && *holds_dates.get_or_insert(time.is_date) != time.is_date
                {
                    let line = hashed.row.line;
                    return Err(TimeError::DatesAndNumbers { line }.in_file(&path));
                }
                builder.push(hashed);
                Ok(())
            },
        )?;
        Ok(builder.finish(options.seed))
    }

    /// The classes of a group's rows, from the rarest to the commonest.
    pub fn classes_of(&self, group: usize) -> &[usize] {
        &self.group_classes[self.groups[group].classes.clone()]
    }
}

/// How many groups of each class each part has.
pub(super) struct ClassCounts {
    /// Indexed by the part and then by the class.
    pub groups: Vec<Vec<u32>>,
}

impl ClassCounts {
    pub fn new(survey: &Survey, part_of_group: &[usize], part_count: usize) -> Self {
        let mut groups = vec![vec![0; survey.classes.len()]; part_count];
        for (group, &part) in part_of_group.iter().enumerate() {
            for &class in survey.classes_of(group) {
                groups[part][class] += 1;
            }
        }
        Self { groups }
    }

    /// The classes that `part` lacks, from the commonest to the rarest.
    pub fn missing_from(&self, part: usize) -> Vec<usize> {
        let counts = &self.groups[part];
        let classes = (0..counts.len()).rev();
        classes.filter(|&class| counts[class] == 0).collect()
    }
}
