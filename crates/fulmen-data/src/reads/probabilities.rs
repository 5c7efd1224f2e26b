//! From the probabilities that a server answered with, back to logits.

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, Calibration, QuestionType, USUAL_NOUL_FLOOR};

use super::{Flaw, Read, Scale};

/// As JevBench's harness allows.
const SUM_TOLERANCE: f64 = 0.02;
const SAME_PROBABILITY: f64 = 1e-6;
/// Answers rounded to two digits pile up near one half without any floor.
const LOWEST_FLOOR: f64 = 0.55;
/// What a rounded-off probability is at most taken to have been.
const LARGEST_ZERO: f64 = 0.005;

/// Checks one answer's probabilities.
pub(super) fn validate(shares: Vec<Option<f64>>) -> Result<Vec<f64>, String> {
    let shares: Vec<f64> = shares
        .into_iter()
        .collect::<Option<_>>()
        .ok_or("an option has no probability")?;
    match shares.iter().sum::<f64>() {
        _ if !shares.iter().all(|share| (0.0..=1.0).contains(share)) => {
            Err("a probability is not from 0 to 1".into())
        }
        total if (total - 1.0).abs() > SUM_TOLERANCE => Err(format!(
            "the probabilities add up to {total:.3}, and not to 1"
        )),
        _ => Ok(shares),
    }
}

fn top(read: &Read) -> f64 {
    read.logits.iter().copied().fold(0.0, f64::max)
}

/// Converts the reads that hold probabilities, undoing the `applied` temperatures, and marks what cannot be undone.
/// Returns the floors that it found.
pub(super) fn to_logits(
    reads: &mut [Read],
    applied: Option<&Calibration>,
) -> BTreeMap<AttentionMode, f64> {
    let answered = || {
        reads
            .iter()
            .filter(|read| read.scale == Scale::Probabilities)
    };
    let smallest = answered()
        .flat_map(|read| &read.logits)
        .copied()
        .filter(|&share| share > 0.0)
        .fold(1.0, f64::min);
    let zero = (smallest / 2.0).clamp(f64::MIN_POSITIVE, LARGEST_ZERO);
    let mut tops: BTreeMap<AttentionMode, Vec<f64>> = BTreeMap::new();
    for read in answered().filter(|read| read.kind == QuestionType::Noul) {
        tops.entry(read.attention_mode).or_default().push(top(read));
    }
    let known = |mode| applied.map_or(0.0, |applied| applied.for_mode(mode).noul_floor);
    let floors = BTreeMap::from_iter(
        tops.iter()
            .filter_map(|(&mode, tops)| Some((mode, floor(tops, known(mode))?))),
    );

    for read in reads
        .iter_mut()
        .filter(|read| read.scale == Scale::Probabilities)
    {
        let floor = floors
            .get(&read.attention_mode)
            .filter(|_| read.kind == QuestionType::Noul);
        match read.logits.iter().filter(|&&share| share == 0.0).count() {
            _ if floor.is_some_and(|floor| top(read) < floor + SAME_PROBABILITY) => {
                read.add_flaw(Flaw::Floored)
            }
            0 => {}
            zeros if zeros + 1 == read.logits.len() => read.add_flaw(Flaw::Saturated),
            _ => read.add_flaw(Flaw::Rounded),
        }
        read.logits
            .iter_mut()
            .for_each(|share| *share = share.max(zero).ln());
        read.scale = Scale::Logits;
        applied.iter().for_each(|applied| undo(read, applied));
    }
    floors
}

/// Takes a temperature back out of a read's logits.
pub(super) fn undo(read: &mut Read, applied: &Calibration) {
    let temperature = read.temperature(applied);
    read.logits
        .iter_mut()
        .chain(read.reversed.iter_mut().flatten())
        .for_each(|logit| *logit *= temperature);
}

/// A floor shows as a pile of yes/no answers at the lowest confidence that there is.
fn floor(tops: &[f64], known: f64) -> Option<f64> {
    let lowest = tops.iter().copied().fold(1.0, f64::min);
    let is_at = |value: f64| (value - lowest).abs() < SAME_PROBABILITY;
    let pile = tops.iter().filter(|&&top| is_at(top)).count();
    let is_pile = (LOWEST_FLOOR..1.0).contains(&lowest) && pile >= 3.max(tops.len() / 50);
    (is_pile || is_at(known) || is_at(USUAL_NOUL_FLOOR)).then_some(lowest)
}
