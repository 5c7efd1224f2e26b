//! The scores of box questions.

use fulmen_data::BoxRead;
use serde::Serialize;

use crate::evaluation::mean;

/// The overlap from which a box counts as right, as is usual in grounding benchmarks.
const HIT_IOU: f64 = 0.5;

/// docs/images.md explains each field. A mean of nothing is `None`.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct BoxScores {
    pub count: usize,
    pub absent: usize,
    pub mean_iou: Option<f64>,
    pub accuracy: Option<f64>,
    pub found: Option<f64>,
    pub confidence_brier: Option<f64>,
    pub presence_accuracy: Option<f64>,
}

impl BoxScores {
    /// `None` if there are no reads.
    pub fn of(reads: &[BoxRead]) -> Option<Self> {
        let iou = |read: &BoxRead| {
            read.gold
                .map(|gold| read.found().map_or(0.0, |found| found.iou(gold)))
        };
        let is_hit = |read: &BoxRead| f64::from(iou(read) >= Some(HIT_IOU));
        let with_target = || reads.iter().filter(|read| read.gold.is_some());
        (!reads.is_empty()).then(|| Self {
            count: reads.len(),
            absent: reads.len() - with_target().count(),
            mean_iou: mean(reads.iter().filter_map(iou)),
            accuracy: mean(with_target().map(is_hit)),
            found: mean(with_target().map(|read| f64::from(read.found().is_some()))),
            confidence_brier: mean(
                reads
                    .iter()
                    .filter_map(|read| Some((read.answer.confidence? - is_hit(read)).powi(2))),
            ),
            presence_accuracy: mean(reads.iter().filter_map(|read| {
                Some(f64::from(
                    (read.answer.present? >= 0.5) == read.gold.is_some(),
                ))
            })),
        })
    }

    /// In a sentence or two.
    pub fn text(&self) -> String {
        let figure =
            |value: Option<f64>| value.map_or("unknown".into(), |value| format!("{value:.3}"));
        let [iou, accuracy, brier, presence] = [
            self.mean_iou,
            self.accuracy,
            self.confidence_brier,
            self.presence_accuracy,
        ]
        .map(figure);
        format!(
            "{} box questions, {} of them without a target: mean IoU {iou}, share with an IoU of {HIT_IOU} or more {accuracy}.\n\
             Brier score of their confidence {brier}, accuracy of their presence {presence}.",
            self.count, self.absent
        )
    }
}
