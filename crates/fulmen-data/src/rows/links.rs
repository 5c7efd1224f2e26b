//! Finds the rows that are not independent of each other, because they share a group or a record.

use std::hash::{DefaultHasher, Hash, Hasher};

use fulmen_decision::json::JsonStyle;
use rayon::prelude::*;

use super::row::Row;

/// A hash for comparisons within one process. It must never be stored, or decide an order.
pub(super) fn quick_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The hash of something that two rows can have in common, and that keeps them in one part.
#[derive(Clone, Copy, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct RowLink(u64);

pub(super) fn links(row: &Row) -> Vec<RowLink> {
    let mut links = Vec::new();
    if let Some(group) = &row.group {
        links.push(RowLink(quick_hash(group)));
    }
    // Some benchmarks leave the record empty and put everything into the question.
    let record = row.request.state.to_text(JsonStyle::Compact);
    let has_text = !["", "null", "{}", "[]"].contains(&record.trim());
    if has_text || !row.request.images.is_empty() {
        links.push(RowLink(row.fingerprint.normal));
    } else {
        for question in &row.request.questions {
            links.push(RowLink(row.fingerprint.of_question(question).normal));
        }
    }
    links
}

/// The links of a file's rows.
#[derive(Default)]
pub(super) struct LinkedRows {
    /// Each link with the index of its row.
    links: Vec<(RowLink, usize)>,
    row_count: usize,
}

impl LinkedRows {
    /// Adds the next row.
    pub fn push(&mut self, links: Vec<RowLink>) {
        let row = self.row_count;
        self.links.extend(links.into_iter().map(|link| (link, row)));
        self.row_count += 1;
    }

    /// The group of each row, found by union-find. A group holds the rows that are linked directly
    /// or through other rows. Groups are numbered in the order of their first rows.
    pub fn into_groups(mut self) -> Vec<usize> {
        let mut parents: Vec<usize> = (0..self.row_count).collect();
        self.links.par_sort_unstable();
        for &[(link, row), (next_link, next_row)] in self.links.array_windows() {
            if link == next_link {
                let root = find_root(&mut parents, row);
                let next_root = find_root(&mut parents, next_row);
                // A group's root is always its first row.
                parents[root.max(next_root)] = root.min(next_root);
            }
        }

        let mut group_of_row = Vec::with_capacity(self.row_count);
        let mut group_count = 0;
        for row in 0..self.row_count {
            let root = find_root(&mut parents, row);
            if root == row {
                group_of_row.push(group_count);
                group_count += 1;
            } else {
                group_of_row.push(group_of_row[root]);
            }
        }
        group_of_row
    }
}

/// The indices of the rows of each group.
pub(super) fn connected_groups(rows: &[Row]) -> Vec<Vec<usize>> {
    let mut linked = LinkedRows::default();
    for row in rows {
        linked.push(links(row));
    }
    let mut groups: Vec<Vec<usize>> = Vec::new();
    for (row, group) in linked.into_groups().into_iter().enumerate() {
        if group == groups.len() {
            groups.push(Vec::new());
        }
        groups[group].push(row);
    }
    groups
}

/// The root of `node` in a union-find forest, with path halving.
fn find_root(parents: &mut [usize], mut node: usize) -> usize {
    while parents[node] != node {
        parents[node] = parents[parents[node]];
        node = parents[node];
    }
    node
}
