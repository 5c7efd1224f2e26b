//! Intervals from resampling whole groups of rows, since the questions of a group are not independent.

use std::collections::BTreeMap;

use fulmen_data::Read;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;

const DRAWS: usize = 1000;

/// The items, gathered by their read's group, or else its row.
pub fn grouped<'a, T>(items: impl Iterator<Item = (&'a Read, T)>) -> Vec<Vec<T>> {
    let mut groups: BTreeMap<&str, Vec<T>> = BTreeMap::new();
    for (read, item) in items {
        groups.entry(read.group.as_ref().unwrap_or(&read.id)).or_default().push(item);
    }
    groups.into_values().collect()
}

/// The middle 95% of a statistic. The draws are seeded.
pub fn interval<T: Sync>(groups: &[Vec<T>], statistic: impl Fn(&[&T]) -> f64 + Sync) -> [f64; 2] {
    let draw = |seed: usize| {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed as u64);
        statistic(&Vec::from_iter(groups.iter().flat_map(|_| &groups[random.random_range(0..groups.len())])))
    };
    let mut values: Vec<f64> = (0..DRAWS).into_par_iter().map(draw).collect();
    values.sort_by(f64::total_cmp);
    let tail = DRAWS / 40;
    [values[tail], values[DRAWS - 1 - tail]]
}
