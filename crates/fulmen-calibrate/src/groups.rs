//! Assigns reads to the clusters that the bootstrap and cross-validation keep together.
//!
//! Questions about one row, or about rows of one `group`, are not independent of each other.
//! Resampling them one by one would give intervals that are too narrow.

use fulmen_data::Read;
use rayon::prelude::*;

use crate::bootstrap::{Accumulate, ClusterSums, FOLDS};
use crate::duplicates::{ReadIdentity, find_duplicates, mixed_hash};

/// With fewer groups than this, a bootstrap interval means nothing.
pub const MIN_GROUPS: usize = 5;

/// Beyond this many groups, several random groups share a cluster. Such clusters are still
/// independent of each other, and the cost of a resample stops growing with the data.
const MAX_CLUSTERS: usize = 1000;

/// Reads are summed in parallel in chunks of this size, and the chunks are then added in order,
/// so that floating-point rounding does not depend on the number of threads.
const CHUNK_READS: usize = 8192;

/// The hash of the `group` of a read's row, or of the row's id if it has no group.
pub fn own_group_hash(read: &Read) -> u64 {
    mixed_hash(read.group.as_ref().unwrap_or(&read.id).bytes())
}

/// The hash of each read's group. A duplicate read joins the group of its original.
pub fn group_hashes(reads: &[&Read]) -> Vec<u64> {
    let mut hashes: Vec<u64> = reads.iter().map(|read| own_group_hash(read)).collect();
    let identities: Vec<_> = reads
        .par_iter()
        .map(|read| ReadIdentity::of(read))
        .collect();
    for duplicate in find_duplicates(&identities) {
        hashes[duplicate.copy] = hashes[duplicate.original];
    }
    hashes
}

/// Which of several independent groups each read belongs to.
pub struct ReadGroups {
    /// The number of groups.
    pub count: usize,
    /// The cluster of each read.
    cluster_of: Vec<usize>,
}

impl ReadGroups {
    /// Groups reads by their [`group_hashes`].
    pub fn new(reads: &[&Read]) -> Self {
        // Sorting by hash brings each group together, and puts the groups in a pseudo-random order.
        let mut members: Vec<(u64, usize)> = group_hashes(reads).into_iter().zip(0..).collect();
        members.par_sort_unstable();

        let mut count = 0;
        let mut cluster_of = vec![0; members.len()];
        for group in members.chunk_by(|(left, _), (right, _)| left == right) {
            for &(_, read_index) in group {
                cluster_of[read_index] = count % MAX_CLUSTERS;
            }
            count += 1;
        }
        Self { count, cluster_of }
    }

    /// Sums the reads of each cluster, starting from `zero`. `add_read` is called with each read's
    /// index and the sums of that read's cluster.
    pub fn sum_by_cluster<T: Accumulate>(
        &self,
        zero: T,
        add_read: impl Fn(usize, &mut T) + Sync,
    ) -> ClusterSums<T> {
        self.sum_into(MAX_CLUSTERS, zero, add_read)
    }

    /// Like [`sum_by_cluster`](Self::sum_by_cluster), but with each fold as one cluster. That
    /// takes less memory, and is enough for cross-validation.
    pub fn sum_by_fold<T: Accumulate>(
        &self,
        zero: T,
        add_read: impl Fn(usize, &mut T) + Sync,
    ) -> ClusterSums<T> {
        self.sum_into(FOLDS, zero, add_read)
    }

    fn sum_into<T: Accumulate>(
        &self,
        max_clusters: usize,
        zero: T,
        add_read: impl Fn(usize, &mut T) + Sync,
    ) -> ClusterSums<T> {
        let cluster_count = self.count.min(max_clusters);
        let chunk_sums: Vec<Vec<T>> = self
            .cluster_of
            .par_chunks(CHUNK_READS)
            .enumerate()
            .map(|(chunk_index, clusters)| {
                let first_read = chunk_index * CHUNK_READS;
                let mut sums = vec![zero.clone(); cluster_count];
                for (offset, &cluster) in clusters.iter().enumerate() {
                    add_read(first_read + offset, &mut sums[cluster % max_clusters]);
                }
                sums
            })
            .collect();

        let mut totals = vec![zero.clone(); cluster_count];
        for sums in &chunk_sums {
            totals.accumulate(sums);
        }
        ClusterSums::new(zero, totals)
    }

    /// The cross-validation fold of each read.
    pub fn folds(&self) -> impl Iterator<Item = usize> {
        self.cluster_of.iter().map(|cluster| cluster % FOLDS)
    }
}
