//! Sums up an [`Evaluation`] from one read at a time, so that the reads need not be in memory.

use std::collections::{BTreeMap, BTreeSet};

use fulmen_data::{BoxRead, LevelNames, OptionNames, Read, ReadsHeader};
use fulmen_decision::{AttentionMode, Calibration, QuestionType, first_maximum};

use crate::automation::PromiseTally;
use crate::board::BoardTally;
use crate::bootstrap::Accumulate;
use crate::boxes::BoxScores;
use crate::by_question::QuestionTally;
use crate::evaluation::{ConfusionMatrix, Evaluation, OptionOrderEffect};
use crate::metrics::{LabelKind, MetricSums, Metrics, ScaledRead};
use crate::statistics::max_probability_change;

/// The sums over the reads that have been scored so far.
#[derive(Default)]
pub struct Evaluator {
    calibration: Calibration,
    levels: LevelNames,
    overall: MetricSums,
    by_type: BTreeMap<QuestionType, MetricSums>,
    by_family: BTreeMap<String, MetricSums>,
    by_option_count: BTreeMap<usize, MetricSums>,
    by_attention_mode: BTreeMap<AttentionMode, MetricSums>,
    against_soft_labels: BTreeMap<QuestionType, MetricSums>,
    types_with_soft_labels: BTreeSet<QuestionType>,
    confusion: BTreeMap<QuestionType, ConfusionMatrix>,
    level_confusion: BTreeMap<Option<String>, ConfusionMatrix>,
    order: OptionOrderSums,
    board: BoardTally,
    questions: QuestionTally,
    promises: PromiseTally,
}

impl Evaluator {
    /// Starts to score reads under the calibration in their `header`.
    pub fn new(header: &ReadsHeader) -> Self {
        Self {
            calibration: header.applicable_calibration(),
            levels: header.levels.clone(),
            ..Default::default()
        }
    }

    /// Scores the next read.
    pub fn add(&mut self, raw: &Read) {
        let biased = raw.biased(&self.calibration);
        let read = biased.as_ref();
        let answer = ScaledRead::new(read, &self.calibration);
        let mut sums = MetricSums::new(std::iter::once(answer), LabelKind::Hard);
        self.overall.accumulate(&sums);
        self.questions.add(read, &sums);
        self.promises.add(read, &self.calibration);
        add_to(&mut self.by_type, read.kind, &sums);
        add_to(&mut self.by_option_count, read.options.len(), &sums);
        add_to(&mut self.by_attention_mode, read.attention_mode, &sums);
        if let Some(family) = &read.family {
            add_to(&mut self.by_family, family.clone(), &sums);
        }
        // A read without a soft label scores the same against both kinds of label.
        if read.target.is_some() {
            self.types_with_soft_labels.insert(read.kind);
            sums = MetricSums::new(std::iter::once(answer), LabelKind::Soft);
        }
        add_to(&mut self.against_soft_labels, read.kind, &sums);

        self.board.add(read, &self.calibration);
        if !read.is_refused() {
            self.add_to_confusion(read);
            self.order.add(answer);
        }
    }

    fn add_to_confusion(&mut self, read: &Read) {
        let answer = read.options[read.predicted()].as_str();
        let gold = if read.is_right() {
            answer
        } else {
            read.gold_key()
        };
        let matrix = self.confusion.entry(read.kind).or_default();
        count_in(matrix, gold.to_owned(), answer.to_owned());

        if read.kind == QuestionType::Score {
            let levels = &self.levels;
            let names = levels.of_question(&read.question, read.kind, &read.options);
            let is_named = matches!(names, OptionNames::Levels(_));
            let question = is_named.then(|| read.question.clone());
            let matrix = self.level_confusion.entry(question).or_default();
            count_in(matrix, names.name(gold), names.name(answer));
        }
    }

    /// The scores of the reads that were added, and of `boxes`.
    pub fn finish(mut self, boxes: &[BoxRead]) -> Evaluation {
        let mut reliability = BTreeMap::from([("overall".to_owned(), self.overall.reliability())]);
        for (kind, sums) in &self.by_type {
            reliability.insert(kind.name().to_owned(), sums.reliability());
        }
        self.against_soft_labels
            .retain(|kind, _| self.types_with_soft_labels.contains(kind));
        let mut evaluation = Evaluation {
            overall: self.overall.metrics(),
            by_type: to_metrics(self.by_type),
            by_question: Vec::new(),
            thresholds: self.promises.finish(),
            by_family: to_metrics(self.by_family),
            by_option_count: to_metrics(self.by_option_count),
            by_attention_mode: to_metrics(self.by_attention_mode),
            against_soft_labels: to_metrics(self.against_soft_labels),
            reliability,
            confusion: self.confusion,
            level_confusion: self.level_confusion,
            order: self.order.effect(),
            board: self.board.estimate(),
            boxes: BoxScores::of(boxes),
        };
        self.questions.finish(&mut evaluation, &self.levels);
        evaluation
    }
}

fn count_in(matrix: &mut ConfusionMatrix, gold: String, answer: String) {
    *matrix.entry(gold).or_default().entry(answer).or_default() += 1;
}

fn add_to<K: Ord>(sums_by_key: &mut BTreeMap<K, MetricSums>, key: K, sums: &MetricSums) {
    sums_by_key.entry(key).or_default().accumulate(sums);
}

fn to_metrics<K: Ord>(sums_by_key: BTreeMap<K, MetricSums>) -> BTreeMap<K, Metrics> {
    let entries = sums_by_key.into_iter();
    entries.map(|(key, sums)| (key, sums.metrics())).collect()
}

/// Sums over the choice questions that have at least two options.
#[derive(Default)]
struct OptionOrderSums {
    count: usize,
    first_answered: f64,
    first_right: f64,
    reversed_count: usize,
    changed_answers: f64,
    probability_change: f64,
}

impl OptionOrderSums {
    fn add(&mut self, answer: ScaledRead) {
        let read = answer.read;
        if read.kind != QuestionType::Choice || read.options.len() < 2 {
            return;
        }
        self.count += 1;
        self.first_answered += f64::from(read.predicted() == 0);
        self.first_right += f64::from(read.accepts(0));
        if let Some(reversed) = &read.reversed {
            self.reversed_count += 1;
            self.changed_answers +=
                f64::from(first_maximum(&read.logits) != first_maximum(reversed));
            self.probability_change +=
                max_probability_change(&read.logits, reversed, answer.temperature);
        }
    }

    fn effect(&self) -> Option<OptionOrderEffect> {
        let mean = |sum: f64, count: usize| (count > 0).then(|| sum / count as f64);
        Some(OptionOrderEffect {
            first_answered: mean(self.first_answered, self.count)?,
            first_right: mean(self.first_right, self.count)?,
            reversed_count: self.reversed_count,
            changed_answers: mean(self.changed_answers, self.reversed_count),
            mean_change: mean(self.probability_change, self.reversed_count),
        })
    }
}
