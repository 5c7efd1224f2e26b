//! The scores that `fulmen eval` reports.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use fulmen_data::{Read, Reads};
use fulmen_decision::{AttentionMode, Calibration, QuestionType, first_maximum};
use serde::Serialize;

use crate::board::BoardEstimate;
use crate::boxes::BoxScores;
use crate::metrics::{LabelKind, MetricSums, Metrics, ReliabilityBin, ScaledRead};
use crate::statistics::{max_probability_change, mean};

/// Counts of questions, by the key of the right option and then by the key of the answer.
type ConfusionMatrix = BTreeMap<String, BTreeMap<String, usize>>;

/// The scores of a set of reads, overall and broken down in several ways.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The scores over all questions except box questions.
    pub overall: Metrics,
    /// The scores of each question type.
    pub by_type: BTreeMap<QuestionType, Metrics>,
    /// The scores of each task family, for the rows that name one.
    pub by_family: BTreeMap<String, Metrics>,
    /// The scores by the number of options that a question has.
    pub by_option_count: BTreeMap<usize, Metrics>,
    /// The scores of one-way (causal) and of two-way (bidirectional) reads.
    pub by_attention_mode: BTreeMap<AttentionMode, Metrics>,
    /// The scores against soft labels, for the question types that have any.
    pub against_soft_labels: BTreeMap<QuestionType, Metrics>,
    /// A reliability diagram under each question type's name, and one under `overall`.
    pub reliability: BTreeMap<String, Vec<ReliabilityBin>>,
    /// The confusion matrix of each question type.
    pub confusion: BTreeMap<QuestionType, ConfusionMatrix>,
    /// The position bias, if there are choice questions.
    pub order: Option<OptionOrderEffect>,
    /// The estimated scores on the JevBench leaderboard, if any question has several options.
    pub board: Option<BoardEstimate>,
    /// The scores of the box questions, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boxes: Option<BoxScores>,
}

/// How much the answers to choice questions depend on the order of the options.
#[derive(Clone, Debug, Serialize)]
pub struct OptionOrderEffect {
    /// The fraction of questions that are answered with the first option.
    pub first_answered: f64,
    /// The fraction of questions whose first option is right.
    pub first_right: f64,
    /// The number of questions that were also read with their options reversed.
    pub reversed_count: usize,
    /// The fraction of the reversed questions whose answer changed.
    pub changed_answers: Option<f64>,
    /// The mean over the reversed questions of the largest change in any option's probability.
    pub mean_change: Option<f64>,
}

/// A cell of a confusion matrix that is off the diagonal.
#[derive(Clone, Debug, Serialize)]
pub struct Mistake<'a> {
    /// The type of the questions.
    pub kind: QuestionType,
    /// The key of the right option.
    pub gold: &'a str,
    /// The key of the option that the model chose instead.
    pub answer: &'a str,
    /// How often the model made this mistake.
    pub count: usize,
}

/// Scores the reads at the temperatures in their header.
///
/// Only [`Evaluation::board`] applies the yes/no floor, because the floor is a way of reporting
/// answers and no part of the model's prediction.
pub fn evaluate(all: &Reads) -> Evaluation {
    let reads = all.reads.as_slice();
    let calibration = all.calibration();
    let answers: Vec<ScaledRead> = reads
        .iter()
        .map(|read| ScaledRead::new(read, &calibration))
        .collect();

    let overall = MetricSums::new(answers.iter().copied(), LabelKind::Hard);
    let mut reliability = BTreeMap::from([("overall".to_owned(), overall.reliability())]);
    let mut by_type = BTreeMap::new();
    for (kind, sums) in sums_by(&answers, LabelKind::Hard, |read| Some(read.kind)) {
        reliability.insert(kind.name().to_owned(), sums.reliability());
        by_type.insert(kind, sums.metrics());
    }
    let types_with_soft_labels: BTreeSet<QuestionType> = reads
        .iter()
        .filter(|read| read.target.is_some())
        .map(|read| read.kind)
        .collect();

    Evaluation {
        overall: overall.metrics(),
        by_type,
        by_family: metrics_by(&answers, LabelKind::Hard, |read| read.family.clone()),
        by_option_count: metrics_by(&answers, LabelKind::Hard, |read| Some(read.options.len())),
        by_attention_mode: metrics_by(&answers, LabelKind::Hard, |read| Some(read.attention_mode)),
        against_soft_labels: metrics_by(&answers, LabelKind::Soft, |read| {
            types_with_soft_labels.get(&read.kind).copied()
        }),
        reliability,
        confusion: confusion_matrices(reads),
        order: option_order_effect(reads, &calibration),
        board: BoardEstimate::new(reads, &calibration),
        boxes: BoxScores::of(&all.boxes),
    }
}

impl Evaluation {
    /// The `limit` most frequent mistakes, the most frequent first.
    pub fn commonest_mistakes(&self, limit: usize) -> Vec<Mistake<'_>> {
        let mut mistakes = Vec::new();
        for (&kind, matrix) in &self.confusion {
            for (gold, answers) in matrix {
                for (answer, &count) in answers {
                    if answer != gold {
                        mistakes.push(Mistake {
                            kind,
                            gold,
                            answer,
                            count,
                        });
                    }
                }
            }
        }
        mistakes.sort_by_key(|mistake| Reverse(mistake.count));
        mistakes.truncate(limit);
        mistakes
    }
}

/// Sums the scores separately for each value of `key`. Reads whose key is `None` are skipped.
fn sums_by<K: Ord>(
    answers: &[ScaledRead],
    labels: LabelKind,
    key: impl Fn(&Read) -> Option<K>,
) -> BTreeMap<K, MetricSums> {
    let mut sums: BTreeMap<K, MetricSums> = BTreeMap::new();
    for &answer in answers {
        if let Some(key) = key(answer.read) {
            sums.entry(key).or_default().add_answer(answer, labels);
        }
    }
    sums
}

/// Like [`sums_by`], but returns the mean scores.
fn metrics_by<K: Ord>(
    answers: &[ScaledRead],
    labels: LabelKind,
    key: impl Fn(&Read) -> Option<K>,
) -> BTreeMap<K, Metrics> {
    sums_by(answers, labels, key)
        .into_iter()
        .map(|(key, sums)| (key, sums.metrics()))
        .collect()
}

fn confusion_matrices(reads: &[Read]) -> BTreeMap<QuestionType, ConfusionMatrix> {
    // Counting under borrowed keys first copies each key once per cell, and not once per read.
    let mut counts: BTreeMap<_, usize> = BTreeMap::new();
    for read in reads.iter().filter(|read| !read.is_refused()) {
        let answer = read.options[read.predicted()].as_str();
        let gold = if read.is_right() {
            answer
        } else {
            read.gold_key()
        };
        let cell = (read.kind, gold, answer);
        *counts.entry(cell).or_default() += 1;
    }
    let mut matrices: BTreeMap<QuestionType, ConfusionMatrix> = BTreeMap::new();
    for ((kind, gold, answer), count) in counts {
        let matrix = matrices.entry(kind).or_default();
        let row = matrix.entry(gold.to_owned()).or_default();
        row.insert(answer.to_owned(), count);
    }
    matrices
}

/// Returns `None` if there is no choice question with at least two options.
fn option_order_effect(reads: &[Read], calibration: &Calibration) -> Option<OptionOrderEffect> {
    let choices = || {
        reads
            .iter()
            .filter(|read| read.kind == QuestionType::Choice && read.options.len() > 1)
            .filter(|read| !read.is_refused())
    };
    let first_answered = mean(choices().map(|read| f64::from(read.predicted() == 0)))?;
    let first_right = mean(choices().map(|read| f64::from(read.accepts(0))))?;

    let with_reversed = || choices().filter_map(|read| Some((read, read.reversed.as_ref()?)));
    let answer_changes = with_reversed().map(|(read, reversed_logits)| {
        f64::from(first_maximum(&read.logits) != first_maximum(reversed_logits))
    });
    let probability_changes = with_reversed().map(|(read, reversed_logits)| {
        max_probability_change(&read.logits, reversed_logits, read.temperature(calibration))
    });
    Some(OptionOrderEffect {
        first_answered,
        first_right,
        reversed_count: with_reversed().count(),
        changed_answers: mean(answer_changes),
        mean_change: mean(probability_changes),
    })
}
