//! Divides a step's batch among ranks or replicas. A *shard* here is one part of the batch, and not
//! a file of weights. A step takes as long as its largest shard, so that one is kept small.

use std::cmp::Reverse;

use crate::micro_batch::count_tokens;
use crate::sample::TrainingSample;

/// Shards are even enough if the smallest has this share of the largest one's tokens.
const EVEN_SHARE: f64 = 0.95;

/// Some of a batch's samples, in the batch's order.
pub struct Shard {
    pub samples: Vec<TrainingSample>,
    positions: Positions,
}

/// Where some samples stand in the batch, in rising order.
type Positions = Vec<usize>;

/// Splits a batch into `count` shards with about equal numbers of tokens. Questions about one
/// record stay together, unless it is faster for two shards to read that record. A shard is empty
/// if there are fewer questions than shards.
pub fn split_into_shards(batch: &[TrainingSample], count: usize) -> Vec<Shard> {
    let mut shards = place_records(batch, count);
    while move_one_question(batch, &mut shards) {}
    let with_samples = |positions: Positions| Shard {
        samples: positions.iter().map(|&at| batch[at].clone()).collect(),
        positions,
    };
    shards.into_iter().map(with_samples).collect()
}

/// Places whole records, the largest first, each in the shard that has the fewest tokens so far.
fn place_records(batch: &[TrainingSample], count: usize) -> Vec<Positions> {
    let all_positions: Positions = (0..batch.len()).collect();
    let mut records: Vec<&[usize]> = by_record(batch, &all_positions).collect();
    records.sort_by_cached_key(|record| Reverse(tokens_at(batch, record)));

    let mut shards = vec![Positions::new(); count];
    let mut totals = vec![0; count];
    for record in records {
        let smallest = (0..count).min_by_key(|&shard| totals[shard]);
        let smallest = smallest.expect("there is a shard");
        shards[smallest].extend(record);
        totals[smallest] += tokens_at(batch, record);
    }
    for shard in &mut shards {
        shard.sort_unstable();
    }
    shards
}

/// Moves the last question of one record from the largest shard to the smallest, if both are then
/// smaller than the largest was. Returns whether it has moved one.
fn move_one_question(batch: &[TrainingSample], shards: &mut [Positions]) -> bool {
    let totals: Vec<usize> = shards.iter().map(|it| tokens_at(batch, it)).collect();
    let mut by_size: Vec<usize> = (0..shards.len()).collect();
    by_size.sort_by_key(|&shard| totals[shard]);
    let smallest = by_size[0];
    let largest = by_size[shards.len() - 1];
    if totals[smallest] as f64 >= EVEN_SHARE * totals[largest] as f64 {
        return false;
    }

    let mut best_tokens = totals[largest];
    let mut best_move = None;
    for record in by_record(batch, &shards[largest]) {
        let moved = record[record.len() - 1];
        let mut giver = shards[largest].clone();
        giver.retain(|&position| position != moved);
        let mut taker = shards[smallest].clone();
        taker.insert(taker.partition_point(|&position| position < moved), moved);

        let tokens = tokens_at(batch, &giver).max(tokens_at(batch, &taker));
        if tokens < best_tokens {
            best_tokens = tokens;
            best_move = Some((giver, taker));
        }
    }
    let Some((giver, taker)) = best_move else {
        return false;
    };
    shards[largest] = giver;
    shards[smallest] = taker;
    true
}

/// Groups `positions` into the questions of each record.
fn by_record<'a>(
    batch: &'a [TrainingSample],
    positions: &'a [usize],
) -> impl Iterator<Item = &'a [usize]> {
    positions.chunk_by(|&a, &b| batch[a].row == batch[b].row)
}

fn tokens_at(batch: &[TrainingSample], positions: &[usize]) -> usize {
    count_tokens(positions.iter().map(|&position| &batch[position]))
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
    use fulmen_decision::{AttentionMode, Prompt};
    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const QUESTION_TOKENS: usize = 10;

    struct Record {
        tokens: usize,
        questions: u32,
    }

    fn record(tokens: usize, questions: u32) -> Record {
        Record { tokens, questions }
    }

    fn batch_of(records: &[Record]) -> Vec<TrainingSample> {
        let mut batch = Vec::new();
        for (row, record) in records.iter().enumerate() {
            for question in 0..record.questions {
                let mut prompt = Prompt::of_labels(vec![1, 2]);
                prompt.token_ids = vec![row as u32; record.tokens];
                prompt.token_ids.extend([1000 + question; QUESTION_TOKENS]);
                batch.push(TrainingSample {
                    prompt,
                    target: Vec::new(),
                    weight: 1.0,
                    mode: AttentionMode::Causal,
                    row,
                    hidden: None,
                });
            }
        }
        batch
    }

    #[track_caller]
    fn check(records: &[Record], expected: &[&[usize]]) {
        let shards = split_into_shards(&batch_of(records), expected.len());
        let positions: Vec<&[usize]> = shards.iter().map(|it| &it.positions[..]).collect();
        assert_eq!(positions, expected);
    }

    #[test]
    fn a_long_record_is_offset_by_several_short_ones() {
        let records = [record(10, 1), record(50, 1), record(10, 1), record(10, 1)];
        check(&records, &[&[1], &[0, 2, 3]]);
    }

    #[test]
    fn a_short_record_is_read_twice_if_that_shortens_the_step() {
        // Whole records give 54 and 32 tokens. With the first one cut, each shard has 44.
        let records = [record(2, 3), record(2, 3), record(2, 2)];
        check(&records, &[&[0, 1, 6, 7], &[2, 3, 4, 5]]);
    }

    #[test]
    fn a_long_record_is_not_read_twice_to_no_gain() {
        check(&[record(300, 3), record(200, 1)], &[&[0, 1, 2], &[3]]);
    }

    #[test]
    fn idle_shards_take_questions_of_a_lone_record() {
        check(&[record(20, 4)], &[&[0, 1], &[2, 3]]);
        check(&[record(20, 2)], &[&[0], &[1], &[]]);
    }

    #[test]
    fn every_question_is_in_one_shard_and_moves_never_slow_a_step() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
        for _ in 0..300 {
            let records: Vec<Record> = (0..rng.random_range(1..8))
                .map(|_| record(rng.random_range(1..60), rng.random_range(1..7)))
                .collect();
            let batch = batch_of(&records);
            let count = rng.random_range(1..6);
            let shards = split_into_shards(&batch, count);

            let prompts_of = |samples: &[TrainingSample]| -> Vec<Vec<u32>> {
                let prompts = samples.iter().map(|it| it.prompt.token_ids.clone());
                prompts.collect()
            };
            let by_shard = shards.iter().map(|shard| prompts_of(&shard.samples));
            assert_eq!(in_batch_order(&shards, by_shard), prompts_of(&batch));

            let largest = shards.iter().map(|it| count_tokens(&it.samples)).max();
            let whole_records = place_records(&batch, count);
            assert!(largest <= whole_records.iter().map(|it| tokens_at(&batch, it)).max());
        }
    }
}
