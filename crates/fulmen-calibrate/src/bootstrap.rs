//! Bootstrap confidence intervals and cross-validation folds, computed from sums.
//!
//! Every statistic in this crate is a function of sums over reads, such as the summed NLL and the
//! count. So each cluster of reads is summed once, and a bootstrap resample or a fold only adds up
//! the sums of its clusters.

use ndarray::ArrayView1;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rayon::prelude::*;
use statrs::distribution::{ContinuousCDF, Normal, StudentsT};

/// The number of cross-validation folds. Cluster `i` is in fold `i % FOLDS`.
pub const FOLDS: usize = 10;
/// The number of bootstrap resamples behind each confidence interval.
const RESAMPLES: usize = 2000;
/// The probability in each tail of a 95% interval.
const NOMINAL_TAIL: f64 = 0.025;

/// Sums over reads, which can be combined with the same sums over other reads.
pub trait Accumulate: Clone + Send + Sync {
    /// Adds `other` to `self`, field by field.
    fn accumulate(&mut self, other: &Self);
}

impl Accumulate for f64 {
    fn accumulate(&mut self, other: &Self) {
        *self += other;
    }
}

impl<T: Accumulate, const N: usize> Accumulate for [T; N] {
    fn accumulate(&mut self, other: &Self) {
        for (sum, addend) in self.iter_mut().zip(other) {
            sum.accumulate(addend);
        }
    }
}

impl<T: Accumulate> Accumulate for Vec<T> {
    fn accumulate(&mut self, other: &Self) {
        for (sum, addend) in self.iter_mut().zip(other) {
            sum.accumulate(addend);
        }
    }
}

/// The sums on either side of one cross-validation split.
pub struct FoldSums<T> {
    /// The sums over the fold itself.
    pub held_out: T,
    /// The sums over all other folds.
    pub training: T,
}

/// The sums of each cluster. A cluster is a set of reads that is resampled as a whole.
pub struct ClusterSums<T> {
    /// The sums over no reads.
    zero: T,
    clusters: Vec<T>,
}

impl<T: Accumulate> ClusterSums<T> {
    pub fn new(zero: T, clusters: Vec<T>) -> Self {
        Self { zero, clusters }
    }

    /// The sums over all clusters.
    pub fn total(&self) -> T {
        self.total_where(|_| true)
    }

    /// The sums over the clusters whose index `is_included` accepts.
    fn total_where(&self, is_included: impl Fn(usize) -> bool) -> T {
        let mut total = self.zero.clone();
        for (index, cluster) in self.clusters.iter().enumerate() {
            if is_included(index) {
                total.accumulate(cluster);
            }
        }
        total
    }

    /// The cross-validation split of each fold that has a cluster.
    pub fn by_fold(&self) -> Vec<FoldSums<T>> {
        (0..FOLDS.min(self.clusters.len()))
            .map(|fold| FoldSums {
                held_out: self.total_where(|cluster| cluster % FOLDS == fold),
                training: self.total_where(|cluster| cluster % FOLDS != fold),
            })
            .collect()
    }

    /// Evaluates `statistic` on each resample of the clusters, which are drawn with replacement.
    ///
    /// A resample's index is its seed, so the result does not depend on the number of threads.
    pub fn bootstrap<S: Send>(&self, statistic: impl Fn(&T) -> S + Sync) -> Bootstrap<S> {
        let cluster_count = self.clusters.len();
        let resample = |seed: usize| {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed as u64);
            let mut total = self.zero.clone();
            for _ in 0..cluster_count {
                let drawn: usize = rng.random_range(0..cluster_count);
                total.accumulate(&self.clusters[drawn]);
            }
            statistic(&total)
        };
        Bootstrap {
            replicates: (0..RESAMPLES).into_par_iter().map(resample).collect(),
            cluster_count,
        }
    }
}

impl ClusterSums<f64> {
    /// Whether the total exceeds its own standard error, `sqrt(n) * s`, where `s` is the sample
    /// standard deviation of the `n` clusters' sums.
    pub fn exceeds_standard_error(&self) -> bool {
        let sums = ArrayView1::from(self.clusters.as_slice());
        sums.len() > 1 && sums.sum() > sums.std(1.0) * (sums.len() as f64).sqrt()
    }
}

/// The bootstrap distribution of a statistic.
pub struct Bootstrap<S> {
    /// The statistic's value on each resample.
    replicates: Vec<S>,
    cluster_count: usize,
}

impl<S> Bootstrap<S> {
    /// The 95% percentile interval, `[low, high]`, of the number that `value_of` takes from each
    /// replicate.
    pub fn interval(&self, value_of: impl Fn(&S) -> f64) -> [f64; 2] {
        let mut values: Vec<f64> = self.replicates.iter().map(value_of).collect();
        values.sort_by(f64::total_cmp);
        let tail = (RESAMPLES as f64 * expanded_tail_probability(self.cluster_count)) as usize;
        [values[tail], values[RESAMPLES - 1 - tail]]
    }
}

/// The fraction of replicates to cut from each end, by Hesterberg's expanded percentile interval:
/// `Phi(sqrt(n / (n - 1)) * t(0.025, n - 1))` for `n` clusters.
///
/// The plain middle 95% of the replicates is too narrow when there are few clusters.
fn expanded_tail_probability(cluster_count: usize) -> f64 {
    let n = cluster_count.max(2) as f64;
    let t_quantile = StudentsT::new(0.0, 1.0, n - 1.0)
        .expect("at least one degree of freedom")
        .inverse_cdf(NOMINAL_TAIL);
    Normal::standard().cdf((n / (n - 1.0)).sqrt() * t_quantile)
}
