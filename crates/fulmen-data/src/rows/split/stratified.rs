//! Chooses the parts at random, such that each has its share of each family and of each class.
//!
//! The groups are lined up by family and class, and are then dealt out in the shares. That is
//! systematic sampling, so a class of 10 rows reaches a part with a share of 10%. A part that has
//! missed a rarer class then trades one of its own groups for one of that class.

use std::cmp::Reverse;
use std::collections::HashMap;

use rayon::prelude::*;

use super::share::SplitShare;
use super::survey::{ClassCounts, Survey};

/// Groups are ordered by size class, where each class holds sizes within this factor of each other.
const SIZE_CLASS_FACTOR: usize = 8;
/// A group with many labels is lined up by this many of the rarest. With all of them, no two groups
/// would tie, and nothing would be left to the seed.
const SORTED_CLASSES: usize = 3;
/// A part stops trading once it has traded one in this many of its rows. Otherwise a long tail of
/// rare classes would fill a small part, which would no longer stand for the data.
const ROWS_PER_TRADED_ROW: usize = 5;

/// Returns the part of each group.
pub(super) fn assign(survey: &Survey, shares: &[SplitShare]) -> Vec<usize> {
    let mut part_of_group = vec![0; survey.groups.len()];
    let mut part_rows = vec![0; shares.len()];
    for group in line_up(survey) {
        let rows = survey.groups[group].rows;
        let part = least_filled_part(&part_rows, shares, rows);
        part_of_group[group] = part;
        part_rows[part] += rows;
    }

    let mut trader = Trader {
        survey,
        counts: ClassCounts::new(survey, &part_of_group, shares.len()),
        part_of_group,
        tradable_rows: part_rows
            .iter()
            .map(|rows| rows.div_ceil(ROWS_PER_TRADED_ROW))
            .collect(),
    };
    let mut parts: Vec<usize> = (0..shares.len()).collect();
    parts.sort_by_key(|&part| Reverse(part_rows[part]));
    for &part in &parts {
        trader.get_missing_classes(part, part == parts[0]);
    }
    trader.part_of_group
}

/// The groups in the order in which they are dealt out.
fn line_up(survey: &Survey) -> Vec<usize> {
    let mut order: Vec<usize> = (0..survey.groups.len()).collect();
    order.par_sort_by_cached_key(|&index| {
        let group = &survey.groups[index];
        // Within each family, large groups go first, so that small ones can even out the shares.
        let size_class = Reverse(group.rows.ilog(SIZE_CLASS_FACTOR));
        let classes = survey.classes_of(index);
        let rarest_classes = &classes[..classes.len().min(SORTED_CLASSES)];
        (group.family, size_class, rarest_classes, group.shuffle_key)
    });
    order
}

/// The part that is furthest below its share, counting half of the group that is to be added.
fn least_filled_part(part_rows: &[usize], shares: &[SplitShare], group_rows: usize) -> usize {
    let fill_level =
        |part: usize| (part_rows[part] as f64 + group_rows as f64 / 2.0) / shares[part].weight;
    (0..shares.len())
        .min_by(|&left, &right| fill_level(left).total_cmp(&fill_level(right)))
        .expect("there is at least one share")
}

/// Exchanges groups of equal size between the parts, which keeps the parts' sizes.
struct Trader<'a> {
    survey: &'a Survey,
    part_of_group: Vec<usize>,
    counts: ClassCounts,
    /// How many more rows each part may trade.
    tradable_rows: Vec<usize>,
}

impl Trader<'_> {
    /// Trades for the classes that `part` lacks and that have a group for every part. The largest
    /// part is the one to learn from, so it may also take a class's only group.
    fn get_missing_classes(&mut self, part: usize, is_largest: bool) {
        let missing = self.counts.missing_from(part);
        if missing.is_empty() {
            return;
        }
        let groups_by_class = self.groups_of_classes_missing_from(part);
        let mut own_groups_by_size = self.shuffled_groups_by_size(part);

        for class in missing {
            if self.tradable_rows[part] == 0 {
                return;
            }
            let groups = &groups_by_class[&class];
            let has_arrived = self.counts.groups[part][class] > 0;
            if has_arrived || (groups.len() < self.tradable_rows.len() && !is_largest) {
                continue;
            }
            for &wanted in groups {
                let owner = self.part_of_group[wanted];
                if self.tradable_rows[owner] == 0 || !(is_largest || self.is_spare(wanted)) {
                    continue;
                }
                let size = self.survey.groups[wanted].rows;
                let own_groups = own_groups_by_size.entry(size).or_default();
                if let Some(spare) = self.pop_spare(own_groups) {
                    self.move_group(wanted, part);
                    self.move_group(spare, owner);
                    break;
                }
            }
        }
    }

    /// The groups of each class that `part` lacks, in a random order.
    fn groups_of_classes_missing_from(&self, part: usize) -> HashMap<usize, Vec<usize>> {
        let mut groups_by_class: HashMap<usize, Vec<usize>> = HashMap::new();
        for group in 0..self.survey.groups.len() {
            for &class in self.survey.classes_of(group) {
                if self.counts.groups[part][class] == 0 {
                    groups_by_class.entry(class).or_default().push(group);
                }
            }
        }
        for groups in groups_by_class.values_mut() {
            self.shuffle(groups);
        }
        groups_by_class
    }

    fn shuffled_groups_by_size(&self, part: usize) -> HashMap<usize, Vec<usize>> {
        let mut groups_by_size: HashMap<usize, Vec<usize>> = HashMap::new();
        for (index, group) in self.survey.groups.iter().enumerate() {
            if self.part_of_group[index] == part {
                groups_by_size.entry(group.rows).or_default().push(index);
            }
        }
        for groups in groups_by_size.values_mut() {
            self.shuffle(groups);
        }
        groups_by_size
    }

    fn shuffle(&self, groups: &mut [usize]) {
        groups.sort_by_key(|&group| self.survey.groups[group].shuffle_key);
    }

    /// Whether a group's part has each of the group's classes in another group too.
    fn is_spare(&self, group: usize) -> bool {
        let counts = &self.counts.groups[self.part_of_group[group]];
        let classes = self.survey.classes_of(group);
        classes.iter().all(|&class| counts[class] > 1)
    }

    /// Removes groups from the end of `groups` until one is spare, and returns that one.
    fn pop_spare(&self, groups: &mut Vec<usize>) -> Option<usize> {
        std::iter::from_fn(|| groups.pop()).find(|&group| self.is_spare(group))
    }

    fn move_group(&mut self, group: usize, to: usize) {
        let from = self.part_of_group[group];
        for &class in self.survey.classes_of(group) {
            self.counts.groups[from][class] -= 1;
            self.counts.groups[to][class] += 1;
        }
        self.part_of_group[group] = to;
        let rows = self.survey.groups[group].rows;
        self.tradable_rows[from] = self.tradable_rows[from].saturating_sub(rows);
    }
}
