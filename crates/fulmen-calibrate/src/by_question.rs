//! The scores of each recurring question, and the accuracy of always giving the commonest answer.
//!
//! A recurring question has a commonest answer of its own. The other questions are pooled by their
//! type and number of options, and their commonest answer is a position among those options.

use std::collections::BTreeMap;

use fulmen_data::{LevelNames, Read};
use fulmen_decision::{AttentionMode, QuestionKey, QuestionType, first_maximum};
use serde::Serialize;

use crate::bootstrap::Accumulate;
use crate::evaluation::Evaluation;
use crate::metrics::{MetricSums, Metrics};
use crate::questions::{MIN_RECURRENCES, names_its_question};

/// A question that first appears after so many others is pooled, which bounds the memory.
const MAX_TRACKED_QUESTIONS: usize = 10_000;

/// The scores of one recurring question.
#[derive(Clone, Debug, Serialize)]
pub struct QuestionScores {
    /// The question's id.
    pub question: String,
    /// The question's type.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The scores.
    #[serde(flatten)]
    pub metrics: Metrics,
    /// How often each option is the answer, and how often it is right.
    pub shares: Vec<OptionShare>,
}

/// One option's fraction of a question's answers and of its labels.
#[derive(Clone, Debug, Serialize)]
pub struct OptionShare {
    /// The option's key.
    pub option: String,
    /// The option's name for people. It differs from the key for a score's level.
    pub name: String,
    /// The fraction of the reads that answer with this option.
    pub predicted: f64,
    /// The fraction of the reads for which this option is right.
    #[serde(rename = "true")]
    pub labelled: f64,
}

/// How often each option is right, by the reads' attention mode and family.
#[derive(Default)]
struct LabelCounts(BTreeMap<(AttentionMode, Option<String>), Vec<f64>>);

impl LabelCounts {
    /// `position_of` gives the place in the counts of one of the read's options.
    fn add(&mut self, read: &Read, position_of: impl Fn(usize) -> usize) {
        let slice = self.0.entry((read.attention_mode, read.family.clone()));
        let counts = slice.or_insert_with(|| vec![0.0; read.options.len()]);
        for &option in read.accepted.iter().chain([&read.gold]) {
            counts[position_of(option)] += 1.0;
        }
    }

    fn merge(&mut self, other: Self) {
        for (slice, counts) in other.0 {
            let own = self
                .0
                .entry(slice)
                .or_insert_with(|| vec![0.0; counts.len()]);
            own.accumulate(&counts);
        }
    }

    fn total(&self, option_count: usize) -> Vec<f64> {
        let mut total = vec![0.0; option_count];
        for counts in self.0.values() {
            total.accumulate(counts);
        }
        total
    }

    /// Adds the right answers of the commonest option to each slice of `evaluation` that they
    /// belong to.
    fn credit(&self, kind: QuestionType, option_count: usize, evaluation: &mut Evaluation) {
        let commonest = first_maximum(&self.total(option_count));
        for ((mode, family), counts) in &self.0 {
            let slices = [
                Some(&mut evaluation.overall),
                evaluation.by_type.get_mut(&kind),
                evaluation.by_option_count.get_mut(&option_count),
                evaluation.by_attention_mode.get_mut(mode),
                family
                    .as_ref()
                    .and_then(|family| evaluation.by_family.get_mut(family)),
            ];
            for metrics in slices.into_iter().flatten() {
                let share = counts[commonest] / metrics.count as f64;
                *metrics.commonest_accuracy.get_or_insert(0.0) += share;
            }
        }
    }
}

/// Sums over the reads of one question.
struct QuestionSums {
    /// The options in the order of the first read, which is also that of the counts.
    options: Vec<String>,
    sums: MetricSums,
    answers: Vec<f64>,
    labels: LabelCounts,
}

/// What is kept of a stream of reads for the scores by question.
#[derive(Default)]
pub struct QuestionTally {
    by_question: BTreeMap<QuestionKey, QuestionSums>,
    pooled: BTreeMap<(QuestionType, usize), LabelCounts>,
}

impl QuestionTally {
    /// Adds a read, whose own scores are `sums`.
    pub fn add(&mut self, read: &Read, sums: &MetricSums) {
        let key = QuestionKey::new(&read.question, read.kind, &read.options);
        let is_full = self.by_question.len() >= MAX_TRACKED_QUESTIONS;
        if !names_its_question(read) || (is_full && !self.by_question.contains_key(&key)) {
            let pool = self.pooled.entry((read.kind, read.options.len()));
            pool.or_default().add(read, |option| option);
            return;
        }
        let question = self.by_question.entry(key).or_insert_with(|| QuestionSums {
            options: read.options.to_vec(),
            sums: MetricSums::default(),
            answers: vec![0.0; read.options.len()],
            labels: LabelCounts::default(),
        });
        let position_of = |option: usize| {
            let mut known = question.options.iter();
            let position = known.position(|key| *key == read.options[option]);
            position.expect("the reads of a question have the same options")
        };
        question.sums.accumulate(sums);
        question.labels.add(read, position_of);
        if !read.is_refused() {
            question.answers[position_of(read.predicted())] += 1.0;
        }
    }

    /// Adds the recurring questions to `evaluation`, and the commonest answer's accuracy to each of
    /// its slices.
    pub fn finish(mut self, evaluation: &mut Evaluation, levels: &LevelNames) {
        for (key, question) in self.by_question {
            let option_count = key.options.len();
            let mut metrics = question.sums.metrics();
            if metrics.count < MIN_RECURRENCES {
                let pool = self.pooled.entry((key.kind, option_count));
                pool.or_default().merge(question.labels);
                continue;
            }
            question.labels.credit(key.kind, option_count, evaluation);

            let count = metrics.count as f64;
            let labels = question.labels.total(option_count);
            metrics.commonest_accuracy = Some(labels[first_maximum(&labels)] / count);
            let option_names = levels.of_question(&key.id, key.kind, &key.options);
            let mut shares = Vec::new();
            for (index, option) in question.options.into_iter().enumerate() {
                shares.push(OptionShare {
                    name: option_names.name(&option),
                    option,
                    predicted: question.answers[index] / count,
                    labelled: labels[index] / count,
                });
            }
            evaluation.by_question.push(QuestionScores {
                question: key.id,
                kind: key.kind,
                metrics,
                shares,
            });
        }
        for ((kind, option_count), labels) in self.pooled {
            labels.credit(kind, option_count, evaluation);
        }
    }
}
