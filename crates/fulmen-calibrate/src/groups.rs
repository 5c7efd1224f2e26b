//! Resampling and folds by whole groups of rows, since the questions of a group are not independent.
//!
//! Every statistic here is a function of sums, so a group is summed once and a draw only adds sums.

use std::collections::{BTreeMap, HashMap};

use fulmen_data::Read;
use ndarray::parallel::prelude::*;
use ndarray::{Array1, Array2, Axis};
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

const DRAWS: usize = 2000;
/// More groups are pooled at random. Pools are as independent as groups, and a draw's cost stops growing.
const MAX_POOLS: usize = 1000;
const FOLDS: usize = 10;

/// What two reads share if they are the same question about the same record.
#[derive(Eq, Hash, PartialEq)]
pub enum Identity<'a> {
    Fingerprint(&'a str),
    Logits(Vec<u64>),
}

impl<'a> Identity<'a> {
    /// Without a fingerprint, equal logits give a repeat away, unless they are rounded.
    pub fn of(read: &'a Read) -> Option<Self> {
        let is_precise = |value: f64| ((value * 1e4).round() - value * 1e4).abs() > 1e-3;
        let by_logits = || {
            let is_telling = read.flaw.is_none()
                && read.logits.iter().any(|&logit| is_precise(logit) && is_precise(logit.exp()));
            is_telling.then(|| Self::Logits(read.logits.iter().map(|logit| logit.to_bits()).collect()))
        };
        read.fingerprint.as_deref().map(Self::Fingerprint).or_else(by_logits)
    }
}

/// Some reads, by their group.
pub struct Groups {
    /// How many groups there are.
    pub count: usize,
    /// The indices of each pool's reads.
    pools: Vec<Vec<usize>>,
}

impl Groups {
    /// A read is in its row's group, or else its row is one. A repeat joins the group of its first copy.
    pub fn of<'a>(reads: impl Iterator<Item = &'a Read>) -> Self {
        let (mut groups, mut firsts) = (BTreeMap::<&str, Vec<usize>>::new(), HashMap::new());
        for (at, read) in reads.enumerate() {
            let own = read.group.as_ref().unwrap_or(&read.id).as_str();
            groups
                .entry(Identity::of(read).map_or(own, |identity| *firsts.entry(identity).or_insert(own)))
                .or_default()
                .push(at);
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.shuffle(&mut Xoshiro256PlusPlus::seed_from_u64(0));
        let (count, mut pools) = (groups.len(), vec![Vec::new(); groups.len().min(MAX_POOLS)]);
        groups.into_iter().enumerate().for_each(|(at, group)| pools[at % MAX_POOLS].extend(group));
        Self { count, pools }
    }

    /// A row of `width` sums for each pool. `add` gets a read's index, its fold, and its pool's row.
    pub fn sums(&self, width: usize, add: impl Fn(usize, usize, &mut [f64]) + Sync) -> Sums {
        let mut rows = Array2::zeros((self.pools.len(), width));
        rows.outer_iter_mut().into_par_iter().enumerate().for_each(|(pool, mut row)| {
            let row = row.as_slice_mut().expect("rows are contiguous");
            self.pools[pool].iter().for_each(|&at| add(at, pool % FOLDS, row));
        });
        Sums(rows)
    }

    /// Each read's index and fold.
    pub fn folds(&self) -> impl Iterator<Item = (usize, usize)> {
        self.pools
            .iter()
            .enumerate()
            .flat_map(|(pool, members)| members.iter().map(move |&at| (at, pool % FOLDS)))
    }
}

/// One row of sums for each pool of groups.
pub struct Sums(Array2<f64>);

impl Sums {
    pub fn total(&self) -> Vec<f64> {
        self.0.sum_axis(Axis(0)).to_vec()
    }

    /// For each fold, its own sums and those of all the others.
    pub fn by_fold(&self) -> Vec<[Vec<f64>; 2]> {
        let sum = |is_taken: &dyn Fn(usize) -> bool| {
            let rows = self.0.outer_iter().enumerate().filter(|(pool, _)| is_taken(pool % FOLDS));
            rows.fold(Array1::zeros(self.0.ncols()), |sum, (_, row)| sum + row).to_vec()
        };
        (0..FOLDS.min(self.0.nrows()))
            .map(|fold| [sum(&|other| other == fold), sum(&|other| other != fold)])
            .collect()
    }

    /// Whether the first column's total is over its standard error.
    pub fn is_clearly_positive(&self) -> bool {
        let column = self.0.column(0);
        column.len() > 1 && column.sum() > column.std(1.0) * (column.len() as f64).sqrt()
    }

    /// A 95% interval for each statistic of the total. The draws are seeded.
    pub fn intervals<const N: usize>(&self, statistics: impl Fn(&[f64]) -> [f64; N] + Sync) -> [[f64; 2]; N] {
        let pools = self.0.nrows();
        let draw = |seed: usize| {
            let (mut random, mut total) =
                (Xoshiro256PlusPlus::seed_from_u64(seed as u64), vec![0.0; self.0.ncols()]);
            for _ in 0..pools {
                let row = self.0.row(random.random_range(0..pools));
                total
                    .iter_mut()
                    .zip(row.as_slice().expect("rows are contiguous"))
                    .for_each(|(total, value)| *total += value);
            }
            statistics(&total)
        };
        let (draws, tail) = (
            (0..DRAWS).into_par_iter().map(draw).collect::<Vec<_>>(),
            (DRAWS as f64 * tail_share(pools)) as usize,
        );
        std::array::from_fn(|which| {
            let mut values = Vec::from_iter(draws.iter().map(|draw| draw[which]));
            values.sort_by(f64::total_cmp);
            [values[tail], values[DRAWS - 1 - tail]]
        })
    }
}

/// The middle 95% of the draws is too narrow for few groups. This is Hesterberg's expanded percentile.
fn tail_share(groups: usize) -> f64 {
    let count = groups.max(2) as f64;
    let quantile =
        StudentsT::new(0.0, 1.0, count - 1.0).expect("at least one degree of freedom").inverse_cdf(0.025);
    Normal::standard().cdf((count / (count - 1.0)).sqrt() * quantile)
}
