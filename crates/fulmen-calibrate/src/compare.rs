//! Two models' answers to the same questions, pair by pair.

use fulmen_data::Read;
use fulmen_decision::{Calibration, first_maximum};
use fulmen_formats::manifest::Comparison;

use crate::evaluation::largest_change;
use crate::groups::Groups;
use crate::metrics::measure;

/// A model's reads, and the temperatures that it answers with.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Reading<'a> {
    pub reads: &'a [Read],
    pub calibration: &'a Calibration,
}

/// For each question, the largest change in any option's probability. Both sides get the reference's
/// temperatures, so that a refit does not count as a change.
fn changes(reference: Reading, reads: &[Read]) -> Vec<f64> {
    assert_eq!(
        reference.reads.len(),
        reads.len(),
        "both read the same questions"
    );
    let change = |(before, after): (&Read, &Read)| {
        largest_change(
            &before.logits,
            &after.logits,
            before.temperature(reference.calibration),
        )
    };
    reference.reads.iter().zip(reads).map(change).collect()
}

/// The mean over questions of the largest change in any option's probability.
pub fn mean_change(reference: Reading, reads: &[Read]) -> f64 {
    changes(reference, reads).iter().sum::<f64>() / reads.len() as f64
}

/// Compares a model with a reference. Both must have read the same questions, at least one.
pub fn compare(reference: Reading, model: Reading) -> Comparison {
    let pairs = || reference.reads.iter().zip(model.reads);
    let top = |read: &Read| first_maximum(&read.logits);
    let hit = |read: &Read| f64::from(top(read) == read.gold);
    let gains = Groups::of(reference.reads.iter()).sums(2, |at, sums| {
        sums[0] += hit(&model.reads[at]) - hit(&reference.reads[at]);
        sums[1] += 1.0;
    });
    let [[low, high]] = gains.intervals(|sums| [sums[0] / sums[1]]);
    let [before, after] =
        [reference, model].map(|side| measure(side.reads.iter(), side.calibration));

    let mut changes = changes(reference, model.reads);
    changes.sort_by(f64::total_cmp);
    // Between the two nearest ranks, as NumPy's percentile is.
    let rank = 0.95 * (changes.len() - 1) as f64;
    let [below, above] = [rank.floor(), rank.ceil()].map(|rank| changes[rank as usize]);
    Comparison {
        count: after.count,
        same_answers: pairs()
            .filter(|(before, after)| top(before) == top(after))
            .count() as f64
            / after.count as f64,
        mean_change: mean_change(reference, model.reads),
        p95_change: below + rank.fract() * (above - below),
        accuracy: after.accuracy,
        reference_accuracy: before.accuracy,
        accuracy_interval: [low, high],
        within_noise: (low..=high).contains(&0.0),
        ece: after.ece,
        reference_ece: before.ece,
    }
}
