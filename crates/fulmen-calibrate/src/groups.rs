//! Resampling and folds by whole groups of rows, since the questions of a group are not independent.
//!
//! Every statistic here is a function of sums, so a group is summed once and a draw only adds sums.

use fulmen_data::Read;

use ndarray::{Array1, Array2, Axis};
use rand::rngs::Xoshiro256PlusPlus;

use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

const DRAWS: usize = 2000;
/// More groups are pooled at random. Pools are as independent as groups, and a draw's cost stops growing.
const MAX_POOLS: usize = 1000;
const FOLDS: usize = 10;
/// With fewer, resampling says nothing.
pub const MIN_GROUPS: usize = 5;

/// Sums are taken over runs of this many reads and then added in order, so that threads do not change them.
const RUN: usize = 8192;

/// FNV-1a, as a generator's seed. It stands in for a name, and puts names in an order that is as good as random.
fn scramble(bytes: impl Iterator<Item = u8>) -> u64 {
    let hash = bytes.fold(0xCBF2_9CE4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01B3)
    });
    Xoshiro256PlusPlus::seed_from_u64(hash).random()
}

/// For each read that repeats an earlier one in its mode, its index and that of the first copy.
///
/// Without fingerprints, equal logits give repeats away, unless their rows have different ids of their own. Coarse
/// numbers are also equal by chance, and that shows as repeats with different answers.
pub fn repeats<'a>(reads: impl Iterator<Item = &'a Read>) -> Vec<[usize; 2]> {
    let reads = Vec::from_iter(reads);
    let with_equal = |is_taken: &(dyn Fn(&Read) -> bool + Sync),
                      key: &(dyn Fn(&Read) -> u64 + Sync)| {
        let taken = reads
            .par_iter()
            .enumerate()
            .filter(|(_, read)| is_taken(read));
        let mut keyed: Vec<_> = taken
            .map(|(at, read)| ((key(read), read.attention_mode), at))
            .collect();
        keyed.par_sort_unstable();
        Vec::from_iter(
            keyed
                .chunk_by(|a, b| a.0 == b.0)
                .flat_map(|copies| copies[1..].iter().map(|copy| [copy.1, copies[0].1])),
        )
    };
    let mut bare = with_equal(
        &|read| read.fingerprint.is_none() && read.flaw.is_none(),
        &|read| {
            let id = if read.id.starts_with("line-") {
                ""
            } else {
                &read.id
            };
            scramble(
                read.logits
                    .iter()
                    .flat_map(|logit| logit.to_le_bytes())
                    .chain(id.bytes()),
            )
        },
    );
    if bare
        .iter()
        .any(|&[copy, first]| reads[copy].gold != reads[first].gold)
    {
        bare.retain(|&[copy, first]| {
            reads[copy].id == reads[first].id && reads[copy].question == reads[first].question
        });
    }
    [
        bare,
        with_equal(&|read| read.fingerprint.is_some(), &|read| {
            scramble(read.fingerprint.iter().flat_map(|own| own.bytes()))
        }),
    ]
    .concat()
}

/// Some reads, by their group.
pub struct Groups {
    /// How many groups there are.
    pub count: usize,
    pool_of: Vec<usize>,
}

impl Groups {
    /// A read is in its row's group, or else its row is one. A repeat joins the group of its first copy.
    pub fn of<'a>(reads: impl Iterator<Item = &'a Read> + Clone) -> Self {
        let names = reads
            .clone()
            .map(|read| scramble(read.group.as_ref().unwrap_or(&read.id).bytes()));
        let mut members = Vec::from_iter(names.zip(0..));
        repeats(reads)
            .into_iter()
            .for_each(|[copy, first]| members[copy].0 = members[first].0);
        members.par_sort_unstable();
        let mut groups = Self {
            count: 0,
            pool_of: vec![0; members.len()],
        };
        for group in members.chunk_by(|a, b| a.0 == b.0) {
            group
                .iter()
                .for_each(|&(_, at): &(u64, usize)| groups.pool_of[at] = groups.count % MAX_POOLS);
            groups.count += 1;
        }
        groups
    }

    /// A row of `width` sums for each pool. `add` gets a read's index and its pool's row.
    pub fn sums(&self, width: usize, add: impl Fn(usize, &mut [f64]) + Sync) -> Sums {
        self.sums_in(MAX_POOLS, width, add)
    }

    /// As [`sums`](Self::sums), with one row for each fold.
    pub fn fold_sums(&self, width: usize, add: impl Fn(usize, &mut [f64]) + Sync) -> Sums {
        self.sums_in(FOLDS, width, add)
    }

    fn sums_in(&self, rows: usize, width: usize, add: impl Fn(usize, &mut [f64]) + Sync) -> Sums {
        let zeros = || Array2::zeros((self.count.min(rows), width));
        let runs = self
            .pool_of
            .par_chunks(RUN)
            .enumerate()
            .map(|(run, pools)| {
                let mut sums = zeros();
                (run * RUN..).zip(pools).for_each(|(at, pool)| {
                    add(
                        at,
                        sums.row_mut(pool % rows)
                            .as_slice_mut()
                            .expect("rows are contiguous"),
                    )
                });
                sums
            });
        Sums(
            runs.collect::<Vec<_>>()
                .into_iter()
                .fold(zeros(), |total, run| total + run),
        )
    }

    /// Each read's fold.
    pub fn folds(&self) -> impl Iterator<Item = usize> {
        self.pool_of.iter().map(|pool| pool % FOLDS)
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
            let rows = self
                .0
                .outer_iter()
                .enumerate()
                .filter(|(pool, _)| is_taken(pool % FOLDS));
            rows.fold(Array1::zeros(self.0.ncols()), |sum, (_, row)| sum + row)
                .to_vec()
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
    pub fn intervals<const N: usize>(
        &self,
        statistics: impl Fn(&[f64]) -> [f64; N] + Sync,
    ) -> [[f64; 2]; N] {
        let pools = self.0.nrows();
        let draw = |seed: usize| {
            let (mut random, mut total) = (
                Xoshiro256PlusPlus::seed_from_u64(seed as u64),
                vec![0.0; self.0.ncols()],
            );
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
    let quantile = StudentsT::new(0.0, 1.0, count - 1.0)
        .expect("at least one degree of freedom")
        .inverse_cdf(0.025);
    Normal::standard().cdf((count / (count - 1.0)).sqrt() * quantile)
}
