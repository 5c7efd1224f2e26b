//! Splits a dataset into parts, such as train and test, without leakage: rows that share a group or
//! a record always go to the same part.
//!
//! A row's `group` names rows that are related, such as paraphrases. Its `family` is its kind of
//! task.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;
use std::str::FromStr;

use fulmen_decision::Image;
use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::{FormatError, sha256};
use indexmap::IndexMap;

use super::fingerprint::question_fingerprint;
use super::reader::{RowFile, RowOptions};
use super::row::Row;
use crate::error::DataError;
use crate::notice::DataNotice;

/// A part's weight must be below this.
const MAX_WEIGHT: f64 = 1e12;
/// Groups are ordered by size class, where each class holds sizes within this factor of each other.
const SIZE_CLASS_FACTOR: usize = 8;

/// A requested part: its name, and its size relative to the other parts. It is written `train=80`.
#[derive(Clone, Debug)]
pub struct SplitShare {
    name: String,
    weight: f64,
}

/// A text that is no valid [`SplitShare`].
#[derive(Debug, thiserror::Error)]
#[error("use NAME=SHARE, such as train=80, with a name of letters and digits and a share over 0")]
pub struct ParseShareError;

impl FromStr for SplitShare {
    type Err = ParseShareError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, weight) = text.split_once('=').ok_or(ParseShareError)?;
        let weight: f64 = weight
            .trim_end_matches('%')
            .parse()
            .map_err(|_| ParseShareError)?;
        // The name becomes a file's name.
        let is_valid_name = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "-_".contains(c));
        if is_valid_name && weight > 0.0 && weight < MAX_WEIGHT {
            Ok(Self {
                name: name.into(),
                weight,
            })
        } else {
            Err(ParseShareError)
        }
    }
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
    /// The rows as JSON Lines, in their original order.
    #[serde(skip)]
    pub text: String,
    /// The images that the rows refer to by a path.
    #[serde(skip)]
    pub images: Vec<Image>,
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

/// A row with the line that is written for it.
struct SplitRow {
    row: Row,
    json: String,
}

/// Splits the rows of a file into one part for each of `shares`, and returns the parts with any
/// notices about the file.
///
/// The split is stratified: each family is divided in the same shares, as far as its groups allow.
pub fn split(
    path: &Path,
    options: &RowOptions,
    shares: &[SplitShare],
    seed: u64,
) -> Result<(Vec<SplitPart>, Vec<DataNotice>), DataError> {
    let RowFile { rows, notices, .. } = RowFile::open(path, options, |row, fields| SplitRow {
        json: Json::Object(standalone_fields(&row, fields)).to_document(),
        row,
    })?;

    // Within each family, large groups go first, so that the small ones can even out the shares.
    // The seeded hash shuffles the groups of similar size.
    let mut groups = connected_groups(&rows.iter().map(|entry| &entry.row).collect::<Vec<_>>());
    groups.sort_by_cached_key(|members| {
        let first = &rows[members[0]].row;
        let size_class = members.len().ilog(SIZE_CLASS_FACTOR);
        let shuffle_key = sha256(format!("{seed}:{}:{}", first.id, first.record_hash));
        (first.family.clone(), Reverse(size_class), shuffle_key)
    });

    let mut parts: Vec<SplitPart> = shares
        .iter()
        .map(|share| SplitPart {
            name: share.name.clone(),
            ..Default::default()
        })
        .collect();
    let mut part_of_row = vec![0; rows.len()];
    for members in &groups {
        let chosen = least_filled_part(&parts, shares, members.len());
        parts[chosen].rows += members.len();
        parts[chosen].groups += 1;
        for &row_index in members {
            part_of_row[row_index] = chosen;
        }
    }

    for (SplitRow { row, json }, part_index) in rows.iter().zip(part_of_row) {
        let part = &mut parts[part_index];
        part.questions += row.golds.len() + row.gold_boxes.len();
        let image_files = row
            .request
            .images
            .iter()
            .filter(|image| image.path().is_some());
        part.images.extend(image_files.cloned());
        part.text.push_str(json);
        part.text.push('\n');
    }
    check_parts(&parts, groups.len()).map_err(|error| FormatError::invalid(path, error))?;
    Ok((parts, notices))
}

/// The part that is furthest below its share, counting half of the group that is to be added.
fn least_filled_part(parts: &[SplitPart], shares: &[SplitShare], group_size: usize) -> usize {
    let fill_level =
        |index: usize| (parts[index].rows as f64 + group_size as f64 / 2.0) / shares[index].weight;
    (0..parts.len())
        .min_by(|&left, &right| fill_level(left).total_cmp(&fill_level(right)))
        .expect("there is at least one share")
}

/// Fails if a part is empty, or has the name of another part.
fn check_parts(parts: &[SplitPart], group_count: usize) -> Result<(), SplitError> {
    for (index, part) in parts.iter().enumerate() {
        let name = part.name.clone();
        if parts[..index]
            .iter()
            .any(|earlier| earlier.name.eq_ignore_ascii_case(&name))
        {
            return Err(SplitError::DuplicateName { name });
        }
        if group_count == 0 {
            return Err(SplitError::NoRows);
        }
        if part.rows == 0 {
            return Err(SplitError::EmptyPart { name, group_count });
        }
    }
    Ok(())
}

/// A row's fields, with a tier (JevBench's difficulty) that came from the file's name, and would be
/// lost in another file.
fn standalone_fields(row: &Row, fields: &Object) -> Object {
    let mut fields = fields.clone();
    if let Some(tier) = row.tier {
        fields.insert(
            "tier".into(),
            Json::String(format!("{tier:?}").to_lowercase()),
        );
    }
    fields
}

/// Something that two rows can have in common, and that keeps them in one part.
#[derive(Eq, Hash, PartialEq)]
pub(super) enum RowLink<'a> {
    Group(&'a str),
    Record(&'a str),
    /// The fingerprint of a question, in a row whose record is empty.
    Question(String),
}

pub(super) fn links(row: &Row) -> Vec<RowLink<'_>> {
    let mut links = Vec::new();
    if let Some(group) = &row.group {
        links.push(RowLink::Group(group));
    }
    // Some benchmarks leave the record empty and put everything into the question.
    let record = row.request.state.to_text(JsonStyle::Compact);
    let has_text = !["", "null", "{}", "[]"].contains(&record.trim());
    if has_text || !row.request.images.is_empty() {
        links.push(RowLink::Record(&row.record_hash));
    } else {
        for question in &row.request.questions {
            let fingerprint = question_fingerprint(&row.record_hash, question);
            links.push(RowLink::Question(fingerprint));
        }
    }
    links
}

/// The indices of the rows that are linked directly or through other rows, found by union-find.
pub(super) fn connected_groups(rows: &[&Row]) -> Vec<Vec<usize>> {
    let mut parents: Vec<usize> = (0..rows.len()).collect();
    let mut first_row_with: HashMap<RowLink, usize> = HashMap::new();
    for (index, row) in rows.iter().enumerate() {
        for link in links(row) {
            let linked_row = *first_row_with.entry(link).or_insert(index);
            let root = find_root(&mut parents, index);
            let linked_root = find_root(&mut parents, linked_row);
            parents[root] = linked_root;
        }
    }
    let mut members_by_root: IndexMap<usize, Vec<usize>> = IndexMap::new();
    for index in 0..rows.len() {
        let root = find_root(&mut parents, index);
        members_by_root.entry(root).or_default().push(index);
    }
    members_by_root.into_values().collect()
}

/// The root of `node` in a union-find forest, with path halving.
fn find_root(parents: &mut [usize], mut node: usize) -> usize {
    while parents[node] != node {
        parents[node] = parents[parents[node]];
        node = parents[node];
    }
    node
}
