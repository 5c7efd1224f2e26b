//! Recovers logits from the probabilities that a server returned.
//!
//! `T * ln p` equals the logits up to a constant, unless the server rounded the probabilities or
//! raised yes/no answers to a *floor*, a minimum confidence. Such reads are marked with a [`Flaw`].

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, BENCHMARK_NOUL_FLOOR, Calibration, QuestionType};

use super::error::ReadError;
use super::read::{Flaw, LogitScale, Read};

/// How far an answer's probabilities may sum from 1. JevBench's harness allows the same.
const SUM_TOLERANCE: f64 = 0.02;
/// Probabilities that differ by less than this count as equal.
const EQUALITY_TOLERANCE: f64 = 1e-6;
/// No floor is detected below this, because answers that are rounded to two digits repeat values
/// near 0.5 even without a floor.
const MIN_DETECTED_FLOOR: f64 = 0.55;
/// The largest probability that is assumed for an option that was rounded to 0.
const MAX_ZERO_REPLACEMENT: f64 = 0.005;

/// Checks that every option has a probability, and that together they are a distribution.
pub(super) fn validate_probabilities(by_option: Vec<Option<f64>>) -> Result<Vec<f64>, ReadError> {
    let probabilities: Vec<f64> = by_option
        .into_iter()
        .collect::<Option<_>>()
        .ok_or(ReadError::MissingProbability)?;
    if !probabilities
        .iter()
        .all(|probability| (0.0..=1.0).contains(probability))
    {
        return Err(ReadError::ProbabilityOutOfRange);
    }
    let total: f64 = probabilities.iter().sum();
    if (total - 1.0).abs() > SUM_TOLERANCE {
        return Err(ReadError::NotNormalized { total });
    }
    Ok(probabilities)
}

/// Converts the reads that hold probabilities to logits, undoes the `applied` temperatures, and
/// marks the reads that lost information. Returns the floor that was detected in each mode, if any.
pub(super) fn convert_to_logits(
    reads: &mut [Read],
    applied: Option<&Calibration>,
) -> BTreeMap<AttentionMode, f64> {
    let zero_replacement = zero_replacement(reads);
    let floors = detect_floors(reads, applied);
    for read in reads.iter_mut().filter(|read| holds_probabilities(read)) {
        if let Some(flaw) = detect_flaw(read, floors.get(&read.attention_mode).copied()) {
            read.add_flaw(flaw);
        }
        for value in &mut read.logits {
            *value = value.max(zero_replacement).ln();
        }
        read.scale = LogitScale::Logits;
        if let Some(applied) = applied {
            undo_temperature(read, applied);
        }
    }
    floors
}

/// Multiplies a read's logits by the temperature that they were divided by.
pub(super) fn undo_temperature(read: &mut Read, applied: &Calibration) {
    let temperature = read.temperature(applied);
    let reversed_logits = read.reversed.as_deref_mut().unwrap_or_default();
    for logit in read.logits.iter_mut().chain(reversed_logits) {
        *logit *= temperature;
    }
}

fn holds_probabilities(read: &Read) -> bool {
    read.scale == LogitScale::Probabilities
}

/// The largest probability of a read that holds probabilities.
fn confidence(read: &Read) -> f64 {
    read.logits.iter().copied().fold(0.0, f64::max)
}

/// The probability to assume in place of 0: half of the smallest positive probability of any read.
fn zero_replacement(reads: &[Read]) -> f64 {
    let smallest_positive = reads
        .iter()
        .filter(|read| holds_probabilities(read))
        .flat_map(|read| &read.logits)
        .copied()
        .filter(|&probability| probability > 0.0)
        .fold(1.0, f64::min);
    (smallest_positive / 2.0).clamp(f64::MIN_POSITIVE, MAX_ZERO_REPLACEMENT)
}

/// The flaw of a read that holds probabilities, given the `floor` of its attention mode.
fn detect_flaw(read: &Read, floor: Option<f64>) -> Option<Flaw> {
    if read.kind == QuestionType::Noul
        && let Some(floor) = floor
        && confidence(read) < floor + EQUALITY_TOLERANCE
    {
        return Some(Flaw::Floored);
    }
    let zero_count = read
        .logits
        .iter()
        .filter(|&&probability| probability == 0.0)
        .count();
    if zero_count == 0 {
        None
    } else if zero_count + 1 == read.logits.len() {
        Some(Flaw::Saturated)
    } else {
        Some(Flaw::Rounded)
    }
}

/// The floor of each attention mode whose yes/no answers show one.
fn detect_floors(reads: &[Read], applied: Option<&Calibration>) -> BTreeMap<AttentionMode, f64> {
    let mut confidences_by_mode: BTreeMap<AttentionMode, Vec<f64>> = BTreeMap::new();
    for read in reads {
        if holds_probabilities(read) && read.kind == QuestionType::Noul {
            confidences_by_mode
                .entry(read.attention_mode)
                .or_default()
                .push(confidence(read));
        }
    }
    let mut floors = BTreeMap::new();
    for (mode, confidences) in confidences_by_mode {
        let declared_floor = applied.map_or(0.0, |applied| applied.for_mode(mode).noul_floor);
        if let Some(floor) = detect_floor(&confidences, declared_floor) {
            floors.insert(mode, floor);
        }
    }
    floors
}

/// The lowest of the yes/no `confidences`, if it is a floor. It is one if many answers have exactly
/// that confidence, or if it equals the declared or the usual floor.
fn detect_floor(confidences: &[f64], declared_floor: f64) -> Option<f64> {
    /// The fewest answers that must share the lowest confidence.
    const MIN_TIES: usize = 3;
    /// In a large set, at least one in this many answers must have the lowest confidence.
    const ANSWERS_PER_TIE: usize = 50;

    let lowest = confidences.iter().copied().fold(1.0, f64::min);
    let equals_lowest = |value: f64| (value - lowest).abs() < EQUALITY_TOLERANCE;
    let ties = confidences
        .iter()
        .filter(|&&value| equals_lowest(value))
        .count();
    let has_many_ties = (MIN_DETECTED_FLOOR..1.0).contains(&lowest)
        && ties >= MIN_TIES.max(confidences.len() / ANSWERS_PER_TIE);
    let is_known_floor = equals_lowest(declared_floor) || equals_lowest(BENCHMARK_NOUL_FLOOR);
    (has_many_ties || is_known_floor).then_some(lowest)
}
