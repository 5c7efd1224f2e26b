//! The scores that `fulmen eval` reports.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use fulmen_data::Reads;
use fulmen_decision::{AttentionMode, QuestionType};
use serde::Serialize;

use crate::automation::PromiseCheck;
use crate::board::BoardEstimate;
use crate::boxes::BoxScores;
use crate::by_question::QuestionScores;
use crate::evaluator::Evaluator;
use crate::metrics::{Metrics, ReliabilityBin};

/// Counts of questions, by the key of the right option and then by the key of the answer.
pub type ConfusionMatrix = BTreeMap<String, BTreeMap<String, usize>>;

/// The scores of a set of reads, overall and broken down in several ways.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    /// The scores over all questions except box questions.
    pub overall: Metrics,
    /// The scores of each question type.
    pub by_type: BTreeMap<QuestionType, Metrics>,
    /// The scores of each recurring question.
    pub by_question: Vec<QuestionScores>,
    /// The check of each threshold that applies to some of the reads.
    pub thresholds: Vec<PromiseCheck>,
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
    /// The confusion matrix of each score question, by the names of its levels. The scores whose
    /// names are unknown share the one under `None`.
    #[serde(skip)]
    pub level_confusion: BTreeMap<Option<String>, ConfusionMatrix>,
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
    /// The question's id, if it is a score whose levels have names.
    pub question: Option<&'a str>,
    /// The name of the right option.
    pub gold: &'a str,
    /// The name of the option that the model chose instead.
    pub answer: &'a str,
    /// How often the model made this mistake.
    pub count: usize,
}

/// Scores the reads under the calibration in their header.
///
/// Only [`Evaluation::board`] applies the yes/no floor, because the floor is a way of reporting
/// answers and no part of the model's prediction.
pub fn evaluate(all: &Reads) -> Evaluation {
    let mut evaluator = Evaluator::new(&all.header);
    for read in &all.reads {
        evaluator.add(read);
    }
    evaluator.finish(&all.boxes)
}

impl Evaluation {
    /// The `limit` most frequent mistakes, the most frequent first.
    pub fn commonest_mistakes(&self, limit: usize) -> Vec<Mistake<'_>> {
        let mut matrices = Vec::new();
        for (&kind, matrix) in &self.confusion {
            // The same index is another level in each question.
            if kind != QuestionType::Score {
                matrices.push((kind, None, matrix));
            }
        }
        for (question, matrix) in &self.level_confusion {
            matrices.push((QuestionType::Score, question.as_deref(), matrix));
        }

        let mut mistakes = Vec::new();
        for (kind, question, matrix) in matrices {
            for (gold, answers) in matrix {
                for (answer, &count) in answers {
                    if answer != gold {
                        mistakes.push(Mistake {
                            kind,
                            question,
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
