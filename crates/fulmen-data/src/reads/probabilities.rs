//! Recovers logits from the probabilities that a server returned.
//!
//! `T * ln p` equals the logits up to a constant, unless the server rounded the probabilities or
//! raised yes/no answers to a *floor*, a minimum confidence. Such reads are marked with a [`Flaw`].

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, BENCHMARK_NOUL_FLOOR, Calibration, QuestionType};

use super::collection::ReadsHeader;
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

/// What only a whole set of answers shows: how they were rounded, and any floors.
#[derive(Default)]
pub(super) struct ProbabilitySurvey {
    /// The smallest positive probability, if any read holds probabilities.
    smallest_positive: Option<f64>,
    /// The confidence of each yes/no answer.
    confidences_by_mode: BTreeMap<AttentionMode, Vec<f64>>,
}

impl ProbabilitySurvey {
    pub fn add(&mut self, read: &Read) {
        if !holds_probabilities(read) {
            return;
        }
        let positive = read.logits.iter().copied().filter(|&value| value > 0.0);
        let smallest = positive.fold(self.smallest_positive.unwrap_or(1.0), f64::min);
        self.smallest_positive = Some(smallest);
        if read.kind == QuestionType::Noul {
            let confidences = self.confidences_by_mode.entry(read.attention_mode);
            confidences.or_default().push(confidence(read));
        }
    }

    /// Whether no read holds probabilities.
    pub fn is_empty(&self) -> bool {
        self.smallest_positive.is_none()
    }

    /// The decoder for the reads that were added. They are taken to be at the temperatures of
    /// `header` unless that is `tempered`, and its calibration gets the floors that were detected.
    pub fn into_decoder(self, header: &mut ReadsHeader) -> ProbabilityDecoder {
        let applied = header.calibration.clone().filter(|_| !header.tempered);
        let mut floors = BTreeMap::new();
        for (mode, confidences) in self.confidences_by_mode {
            let declared = applied
                .as_ref()
                .map(|applied| applied.for_mode(mode).noul_floor);
            if let Some(floor) = detect_floor(&confidences, declared.unwrap_or(0.0)) {
                floors.insert(mode, floor);
            }
        }
        if let Some(calibration) = &mut header.calibration {
            store_floors(calibration, &floors);
        }
        let half_of_smallest = self.smallest_positive.unwrap_or(1.0) / 2.0;
        ProbabilityDecoder {
            zero_replacement: half_of_smallest.clamp(f64::MIN_POSITIVE, MAX_ZERO_REPLACEMENT),
            floors,
            applied,
        }
    }
}

/// Stores the yes/no floors that were detected in a server's answers, rounded to six decimals.
fn store_floors(calibration: &mut Calibration, floors: &BTreeMap<AttentionMode, f64>) {
    // The order is reversed to put the bidirectional mode first. If that has no values of its own,
    // it must copy the causal values before those are changed.
    for (&mode, floor) in floors.iter().rev() {
        let floor = (floor * 1e6).round() / 1e6;
        if floor < 1.0 && calibration.for_mode(mode).noul_floor != floor {
            calibration.for_mode_mut(mode).noul_floor = floor;
        }
    }
}

/// Turns the probabilities of one set of answers into logits.
pub(super) struct ProbabilityDecoder {
    /// The probability to assume in place of 0.
    zero_replacement: f64,
    floors: BTreeMap<AttentionMode, f64>,
    applied: Option<Calibration>,
}

impl ProbabilityDecoder {
    /// If `read` holds probabilities, converts them to logits and undoes the applied temperature.
    /// The read is marked if it has lost information.
    pub fn decode(&self, read: &mut Read) {
        if !holds_probabilities(read) {
            return;
        }
        if let Some(flaw) = detect_flaw(read, self.floors.get(&read.attention_mode).copied()) {
            read.add_flaw(flaw);
        }
        for value in &mut read.logits {
            *value = value.max(self.zero_replacement).ln();
        }
        read.scale = LogitScale::Logits;
        if let Some(applied) = &self.applied {
            undo_temperature(read, applied);
        }
    }
}

/// Takes the temperature and any biases of `applied` out of a read's logits.
pub(super) fn undo_temperature(read: &mut Read, applied: &Calibration) {
    let calibrator = read.calibrator(applied);
    calibrator.undo(&mut read.logits);
    if let Some(reversed) = &mut read.reversed {
        calibrator.undo(reversed);
    }
}

fn holds_probabilities(read: &Read) -> bool {
    read.scale == LogitScale::Probabilities
}

/// The largest probability of a read that holds probabilities.
fn confidence(read: &Read) -> f64 {
    read.logits.iter().copied().fold(0.0, f64::max)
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
