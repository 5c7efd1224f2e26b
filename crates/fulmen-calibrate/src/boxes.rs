//! Scores for box questions, which ask for the bounding box of a target in an image.

use fulmen_data::BoxRead;
use serde::Serialize;

use crate::statistics::mean;

/// The intersection over union (IoU) from which a box counts as right, as is usual in grounding
/// benchmarks.
const MIN_CORRECT_IOU: f64 = 0.5;

/// Mean scores over box questions. A score is `None` if it applies to no question.
#[derive(Clone, Debug, Serialize)]
pub struct BoxScores {
    /// The number of box questions.
    pub count: usize,
    /// The number of questions whose target is not in the image.
    pub absent: usize,
    /// The mean IoU over the questions with a target. A missing box has an IoU of 0.
    pub mean_iou: Option<f64>,
    /// The fraction of the questions with a target whose IoU is at least 0.5.
    pub accuracy: Option<f64>,
    /// The fraction of the questions with a target for which the model gave a box.
    pub found: Option<f64>,
    /// The Brier score of the model's confidence that its box is right.
    pub confidence_brier: Option<f64>,
    /// How often the model is right about whether the target is in the image.
    pub presence_accuracy: Option<f64>,
}

impl BoxScores {
    /// Scores the reads. Returns `None` if there are none.
    pub fn of(reads: &[BoxRead]) -> Option<Self> {
        if reads.is_empty() {
            return None;
        }
        let with_target = || reads.iter().filter(|read| read.gold.is_some());
        Some(Self {
            count: reads.len(),
            absent: reads.len() - with_target().count(),
            mean_iou: mean(reads.iter().filter_map(iou)),
            accuracy: mean(with_target().map(|read| f64::from(is_correct(read)))),
            found: mean(with_target().map(|read| f64::from(read.found().is_some()))),
            confidence_brier: mean(reads.iter().filter_map(confidence_brier)),
            presence_accuracy: mean(reads.iter().filter_map(is_presence_correct).map(f64::from)),
        })
    }

    /// Describes the scores in two sentences.
    pub fn text(&self) -> String {
        let iou = format_score(self.mean_iou);
        let accuracy = format_score(self.accuracy);
        let brier = format_score(self.confidence_brier);
        let presence = format_score(self.presence_accuracy);
        format!(
            "{} box questions, {} of them without a target: mean IoU {iou}, \
             share with an IoU of {MIN_CORRECT_IOU} or more {accuracy}.\n\
             Brier score of their confidence {brier}, accuracy of their presence {presence}.",
            self.count, self.absent
        )
    }
}

/// The IoU of the predicted and the labelled box, or `None` if the target is not in the image.
fn iou(read: &BoxRead) -> Option<f64> {
    let gold = read.gold?;
    Some(read.found().map_or(0.0, |predicted| predicted.iou(gold)))
}

fn is_correct(read: &BoxRead) -> bool {
    iou(read).is_some_and(|iou| iou >= MIN_CORRECT_IOU)
}

/// The squared error of the answer's confidence, if the server gave one.
fn confidence_brier(read: &BoxRead) -> Option<f64> {
    let confidence = read.answer.confidence?;
    Some((confidence - f64::from(is_correct(read))).powi(2))
}

/// Whether the answer is right about the target's presence, if the server gave a probability.
fn is_presence_correct(read: &BoxRead) -> Option<bool> {
    let predicts_present = read.answer.present? >= 0.5;
    Some(predicts_present == read.gold.is_some())
}

fn format_score(score: Option<f64>) -> String {
    match score {
        Some(score) => format!("{score:.3}"),
        None => "unknown".into(),
    }
}
