//! The report of `fulmen eval`.

use std::collections::BTreeMap;

use fulmen_data::{Read, Reads};
use fulmen_decision::{AttentionMode, Calibration, QuestionType, first_maximum, softmax};
use serde::Serialize;

use crate::metrics::{self, Bin, Metrics, SUMS, Truth, reliability, tally};
use crate::{Board, BoxScores};

/// By the right option's key, and then by the answer's.
type Confusion = BTreeMap<String, BTreeMap<String, usize>>;

/// Scores, whole and in slices. docs/calibration.md explains each field.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Evaluation {
    pub overall: Metrics,
    pub by_type: BTreeMap<QuestionType, Metrics>,
    pub by_family: BTreeMap<String, Metrics>,
    pub by_option_count: BTreeMap<usize, Metrics>,
    pub by_attention_mode: BTreeMap<AttentionMode, Metrics>,
    /// By type, for those that have soft labels.
    pub against_soft_labels: BTreeMap<QuestionType, Metrics>,
    pub reliability: BTreeMap<String, Vec<Bin>>,
    pub confusion: BTreeMap<QuestionType, Confusion>,
    pub order: Option<Order>,
    pub board: Option<Board>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boxes: Option<BoxScores>,
}

/// How much the place of a choice's options matters.
#[derive(Clone, Debug, Serialize)]
pub struct Order {
    /// The share of choices answered with the option that is listed first.
    pub first_answered: f64,
    /// The share in which that option is right.
    pub first_right: f64,
    /// How many were also read with their options reversed.
    pub reversed_count: usize,
    /// The share of those whose answer then changed.
    pub changed_answers: Option<f64>,
    /// The mean of their largest change in any probability.
    pub mean_change: Option<f64>,
}

/// Scores the reads at the temperatures in their header. Only `board` has the yes/no floor: it is a
/// reporting policy, and no part of the model's belief.
pub fn evaluate(all: &Reads) -> Evaluation {
    let (reads, calibration) = (&all.reads, &all.calibration());
    let by_type = slices(reads, calibration, Truth::Hard, |read| Some(read.kind));
    let overall = tally(
        reads
            .iter()
            .map(|read| (read, read.temperature(calibration))),
        Truth::Hard,
    );
    let named = by_type
        .iter()
        .map(|(kind, sums)| (kind.name(), sums))
        .chain([("overall", &overall)]);
    let is_soft = QuestionType::ALL.map(|kind| {
        reads
            .iter()
            .any(|read| read.kind == kind && read.target.is_some())
    });

    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    for read in reads {
        *counts
            .entry((
                read.kind,
                &read.options[read.gold],
                &read.options[first_maximum(&read.logits)],
            ))
            .or_default() += 1;
    }
    let mut confusion: BTreeMap<QuestionType, Confusion> = BTreeMap::new();
    for ((kind, gold, answer), count) in counts {
        confusion
            .entry(kind)
            .or_default()
            .entry(gold.clone())
            .or_default()
            .insert(answer.clone(), count);
    }
    Evaluation {
        overall: Metrics::of(&overall),
        reliability: named
            .map(|(name, sums)| (name.into(), reliability(sums)))
            .collect(),
        by_type: means(by_type),
        by_family: means(slices(reads, calibration, Truth::Hard, |read| {
            read.family.clone()
        })),
        by_option_count: means(slices(reads, calibration, Truth::Hard, |read| {
            Some(read.options.len())
        })),
        by_attention_mode: means(slices(reads, calibration, Truth::Hard, |read| {
            Some(read.attention_mode)
        })),
        against_soft_labels: means(slices(reads, calibration, Truth::Soft, |read| {
            is_soft[read.kind as usize].then_some(read.kind)
        })),
        order: order(reads, calibration),
        board: Board::estimate(reads, calibration),
        boxes: BoxScores::of(&all.boxes),
        confusion,
    }
}

impl Evaluation {
    /// The most frequent wrong answers: the type, the right option, the answer and the count.
    pub fn commonest_mistakes(&self, limit: usize) -> Vec<(QuestionType, &str, &str, usize)> {
        let by_gold = self
            .confusion
            .iter()
            .flat_map(|(kind, confusion)| confusion.iter().map(move |entry| (*kind, entry)));
        let cells = by_gold.flat_map(|(kind, (gold, answers))| {
            answers
                .iter()
                .map(move |(answer, count)| (kind, gold.as_str(), answer.as_str(), *count))
        });
        let mut mistakes = Vec::from_iter(cells.filter(|(_, gold, answer, _)| gold != answer));
        mistakes.sort_by_key(|(.., count)| std::cmp::Reverse(*count));
        mistakes.truncate(limit);
        mistakes
    }
}

fn slices<K: Ord>(
    reads: &[Read],
    calibration: &Calibration,
    truth: Truth,
    key: impl Fn(&Read) -> Option<K>,
) -> BTreeMap<K, [f64; SUMS]> {
    let mut slices = BTreeMap::new();
    for (key, read) in reads.iter().filter_map(|read| Some((key(read)?, read))) {
        metrics::add(
            slices.entry(key).or_insert([0.0; SUMS]),
            read,
            read.temperature(calibration),
            truth,
        );
    }
    slices
}

fn means<K: Ord>(slices: BTreeMap<K, [f64; SUMS]>) -> BTreeMap<K, Metrics> {
    slices
        .into_iter()
        .map(|(key, sums)| (key, Metrics::of(&sums)))
        .collect()
}

/// The largest change in any option's probability.
pub(crate) fn largest_change(before: &[f64], after: &[f64], temperature: f64) -> f64 {
    let [before, after] = [before, after].map(|logits| softmax(logits, temperature));
    before
        .iter()
        .zip(after)
        .map(|(before, after)| (before - after).abs())
        .fold(0.0, f64::max)
}

pub(crate) fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| sum / count)
}

fn order(reads: &[Read], calibration: &Calibration) -> Option<Order> {
    let choices = || {
        reads
            .iter()
            .filter(|read| read.kind == QuestionType::Choice && read.options.len() > 1)
    };
    let twice = || choices().filter_map(|read| Some((read, read.reversed.as_ref()?)));
    Some(Order {
        first_answered: mean(choices().map(|read| f64::from(first_maximum(&read.logits) == 0)))?,
        first_right: mean(choices().map(|read| f64::from(read.gold == 0)))?,
        reversed_count: twice().count(),
        changed_answers: mean(twice().map(|(read, reversed)| {
            f64::from(first_maximum(&read.logits) != first_maximum(reversed))
        })),
        mean_change: mean(twice().map(|(read, reversed)| {
            largest_change(&read.logits, reversed, read.temperature(calibration))
        })),
    })
}
