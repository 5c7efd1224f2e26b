//! Divides a step's batch among ranks or replicas. A *shard* here is one part of the batch, and not
//! a file of weights.

use std::cmp::Reverse;

use crate::micro_batch::count_tokens;
use crate::sample::TrainingSample;

/// Some of a batch's samples, in the batch's order.
#[derive(Default)]
pub struct Shard {
    pub samples: Vec<TrainingSample>,
    /// Where each of them stands in the batch.
    positions: Vec<usize>,
}

/// Splits a batch into `count` shards with about equal numbers of tokens. Questions about one
/// record stay together, so a shard is empty if there are fewer records than shards.
pub fn split_into_shards(batch: &[TrainingSample], count: usize) -> Vec<Shard> {
    let records: Vec<&[TrainingSample]> = batch.chunk_by(|a, b| a.row == b.row).collect();
    let tokens: Vec<usize> = records.iter().map(|record| count_tokens(record)).collect();

    let mut shards: Vec<Shard> = (0..count).map(|_| Shard::default()).collect();
    let mut position = 0;
    for (record, shard) in records.iter().zip(balance(&tokens, count)) {
        shards[shard].samples.extend_from_slice(record);
        shards[shard]
            .positions
            .extend(position..position + record.len());
        position += record.len();
    }
    shards
}

/// Returns a shard for each size. A step takes as long as its largest shard, so the largest sizes
/// are placed first, each in the shard that has the least so far.
fn balance(sizes: &[usize], count: usize) -> Vec<usize> {
    let mut largest_first: Vec<usize> = (0..sizes.len()).collect();
    largest_first.sort_by_key(|&index| Reverse(sizes[index]));
    let mut totals = vec![0; count];
    let mut shards = vec![0; sizes.len()];
    for index in largest_first {
        let emptiest = (0..count).min_by_key(|&shard| totals[shard]);
        shards[index] = emptiest.expect("there is a shard");
        totals[shards[index]] += sizes[index];
    }
    shards
}

/// Puts the results for each shard's samples into the order of the batch.
pub fn in_batch_order<T>(shards: &[Shard], results: impl IntoIterator<Item = Vec<T>>) -> Vec<T> {
    let positions = shards.iter().flat_map(|shard| &shard.positions);
    let mut placed: Vec<(&usize, T)> = positions.zip(results.into_iter().flatten()).collect();
    placed.sort_by_key(|(position, _)| **position);
    placed.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_record_is_offset_by_several_short_ones() {
        assert_eq!(balance(&[10, 30, 10, 10], 2), [1, 0, 1, 1]);
    }

    #[test]
    fn the_last_shards_stay_empty_if_records_are_few() {
        assert_eq!(balance(&[5, 7], 4), [1, 0]);
    }
}
