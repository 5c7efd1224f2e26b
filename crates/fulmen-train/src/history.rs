//! A run's history: its metrics, its best validation, and a check for answers that have collapsed
//! onto one option.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};

use fulmen_calibrate::report::{TrainingChart, TrainingCurve, type_name};
use fulmen_calibrate::{Evaluation, Metrics};
use fulmen_decision::QuestionType;
use serde::{Deserialize, Serialize};

/// The file that lists a run's events, one JSON object on each line.
pub const METRICS_FILE: &str = "metrics.jsonl";

/// The reported loss is the mean over this many steps.
const LOSS_WINDOW: usize = 20;
/// A long run's loss curve is averaged down to about this many points.
const CURVE_POINTS: usize = 200;
/// The check for a collapse looks at this many of the latest predictions of each question type.
const COLLAPSE_WINDOW: usize = 60;
/// A question type has collapsed if at least this share of its predictions are the same option,
/// and that option's share of the labels is below [`COLLAPSE_LABEL_SHARE`].
const COLLAPSE_PREDICTED_SHARE: f64 = 0.95;
/// An option that is the label at least this often may rightly be predicted nearly always.
const COLLAPSE_LABEL_SHARE: f64 = 0.75;

/// One line of [`METRICS_FILE`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum TrainingEvent {
    Step(StepMetrics),
    Validation(ValidationMetrics),
}

/// What was measured in one optimizer step. Steps and epochs count from 1, and the lessons are
/// epoch 0.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StepMetrics {
    pub step: usize,
    pub epoch: usize,
    pub loss: f32,
    /// The global norm of the gradients, before clipping.
    pub gradient_norm: f32,
    pub learning_rate: f64,
    pub questions: usize,
    pub tokens: usize,
    pub seconds: f64,
}

/// The metrics on the validation rows after `step` steps. Step 0 is the model before training.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ValidationMetrics {
    pub step: usize,
    pub overall: Metrics,
    pub by_type: BTreeMap<QuestionType, Metrics>,
}

impl ValidationMetrics {
    pub fn new(step: usize, evaluation: Evaluation) -> Self {
        Self {
            step,
            overall: evaluation.overall,
            by_type: evaluation.by_type,
        }
    }
}

/// The option that the model chose for a training sample, and the right one. A checkpoint stores
/// it as the array `[predicted, label]`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(from = "[usize; 2]", into = "[usize; 2]")]
struct TrainingPrediction {
    predicted: usize,
    label: usize,
}

impl From<[usize; 2]> for TrainingPrediction {
    fn from([predicted, label]: [usize; 2]) -> Self {
        Self { predicted, label }
    }
}

impl From<TrainingPrediction> for [usize; 2] {
    fn from(prediction: TrainingPrediction) -> Self {
        [prediction.predicted, prediction.label]
    }
}

/// Everything that a run has measured so far. It is saved with each checkpoint.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TrainingHistory {
    pub events: Vec<TrainingEvent>,
    /// The last [`COLLAPSE_WINDOW`] predictions of each question type.
    #[serde(rename = "answers")]
    recent_predictions: BTreeMap<QuestionType, VecDeque<TrainingPrediction>>,
}

/// Writes events in the format of [`METRICS_FILE`].
pub fn write_events(out: &mut dyn Write, events: &[TrainingEvent]) -> io::Result<()> {
    for event in events {
        let line = format!("{}\n", serde_json::json!(event));
        out.write_all(line.as_bytes())?;
    }
    Ok(())
}

impl TrainingHistory {
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = &StepMetrics> {
        self.events.iter().filter_map(|event| match event {
            TrainingEvent::Step(step) => Some(step),
            TrainingEvent::Validation(_) => None,
        })
    }

    pub fn validations(&self) -> impl Iterator<Item = &ValidationMetrics> {
        self.events.iter().filter_map(|event| match event {
            TrainingEvent::Validation(validation) => Some(validation),
            TrainingEvent::Step(_) => None,
        })
    }

    pub fn completed_steps(&self) -> usize {
        self.steps().next_back().map_or(0, |last| last.step)
    }

    /// The mean loss of the last [`LOSS_WINDOW`] steps.
    pub fn recent_loss(&self) -> f32 {
        let recent_steps = self.steps().rev().take(LOSS_WINDOW);
        let losses: Vec<f32> = recent_steps.map(|step| step.loss).collect();
        losses.iter().sum::<f32>() / losses.len().max(1) as f32
    }

    /// The earliest validation with the lowest NLL, not counting the one before training.
    pub fn best_validation(&self) -> Option<&ValidationMetrics> {
        self.validations()
            .filter(|validation| validation.step > 0)
            .min_by(|a, b| a.overall.nll.total_cmp(&b.overall.nll))
    }

    /// The number of validations after the best one, which early stopping compares with `patience`.
    pub fn validations_since_best(&self) -> usize {
        let Some(best) = self.best_validation() else {
            return 0;
        };
        self.validations()
            .filter(|validation| validation.step > best.step)
            .count()
    }

    /// Notes the index of the option that the model chose for a sample, and of the right one.
    pub fn add_prediction(&mut self, kind: QuestionType, predicted: usize, label: usize) {
        let predictions = self.recent_predictions.entry(kind).or_default();
        predictions.push_back(TrainingPrediction { predicted, label });
        while predictions.len() > COLLAPSE_WINDOW {
            predictions.pop_front();
        }
    }

    /// Describes the signs that training is going badly: collapsed answers, or no gain on the
    /// validation rows.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<String> = self
            .recent_predictions
            .iter()
            .filter_map(|(&kind, predictions)| collapse_warning(kind, predictions))
            .collect();
        if let Some(initial) = self.validations().next()
            && let Some(best) = self.best_validation()
            && best.overall.nll >= initial.overall.nll
        {
            warnings.push(format!(
                "the validation NLL is {:.3} at best, and was {:.3} before training",
                best.overall.nll, initial.overall.nll
            ));
        }
        warnings
    }

    /// The charts of the training report.
    pub fn charts(&self) -> [TrainingChart; 3] {
        [
            TrainingChart {
                title: "Training loss",
                y_label: "loss",
                explanation: "The loss on the rows of each step, averaged over nearby steps. It \
                              should fall, and then level off.",
                curves: vec![self.loss_curve()],
            },
            TrainingChart {
                title: "Validation NLL",
                y_label: "NLL",
                explanation: "The NLL on the validation rows, from before the first step. If it \
                              rises while the loss falls, the model is learning its rows by heart.",
                curves: self.validation_curves(|metrics| metrics.nll),
            },
            TrainingChart {
                title: "Validation accuracy",
                y_label: "share right",
                explanation: "The share of right answers on the validation rows, for each type of \
                              question and for all together.",
                curves: self.validation_curves(|metrics| metrics.accuracy),
            },
        ]
    }

    /// The training loss by step, averaged over windows of consecutive steps.
    fn loss_curve(&self) -> TrainingCurve {
        let steps: Vec<&StepMetrics> = self.steps().collect();
        // The window grows with the square root of a short run's length, to smooth its noise. For
        // example, 900 steps get windows of 10.
        let smoothing_window = (steps.len().isqrt() / 3).max(1);
        let window_len = (steps.len() / CURVE_POINTS).max(smoothing_window);
        let points = steps.chunks(window_len).map(|window| {
            let last_step = window[window.len() - 1].step;
            let total_loss: f64 = window.iter().map(|step| f64::from(step.loss)).sum();
            [last_step as f64, total_loss / window.len() as f64]
        });
        ("training rows".into(), points.collect())
    }

    /// One validation metric by step: a curve for each question type, and one for all together.
    fn validation_curves(&self, metric: fn(&Metrics) -> f64) -> Vec<TrainingCurve> {
        let mut curves = BTreeMap::<&str, Vec<[f64; 2]>>::new();
        for validation in self.validations() {
            let point = |metrics: &Metrics| [validation.step as f64, metric(metrics)];
            for (kind, metrics) in &validation.by_type {
                let curve = curves.entry(type_name(*kind)).or_default();
                curve.push(point(metrics));
            }
            let overall = point(&validation.overall);
            curves.entry("all").or_default().push(overall);
        }
        curves
            .into_iter()
            .map(|(name, points)| (name.into(), points))
            .collect()
    }
}

/// A warning if nearly all predictions are one option, although that option is the right answer far
/// less often.
fn collapse_warning(
    kind: QuestionType,
    predictions: &VecDeque<TrainingPrediction>,
) -> Option<String> {
    if predictions.len() != COLLAPSE_WINDOW {
        return None;
    }
    let share = |count: usize| count as f64 / predictions.len() as f64;
    for prediction in predictions {
        let option = prediction.predicted;
        let times_predicted = predictions.iter().filter(|p| p.predicted == option).count();
        let times_right = predictions.iter().filter(|p| p.label == option).count();
        let predicted_share = share(times_predicted);
        let label_share = share(times_right);
        if predicted_share >= COLLAPSE_PREDICTED_SHARE && label_share < COLLAPSE_LABEL_SHARE {
            return Some(format!(
                "{:.0}% of the latest {kind} answers are option {}, which is right in {:.0}%; \
                 train longer, or at another rate",
                100.0 * predicted_share,
                option + 1,
                100.0 * label_share
            ));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The warnings after 100 samples, whose prediction and label are functions of their index.
    fn warnings(predicted: fn(usize) -> usize, label: fn(usize) -> usize) -> Vec<String> {
        let mut history = TrainingHistory::default();
        for index in 0..100 {
            history.add_prediction(QuestionType::Noul, predicted(index), label(index));
        }
        history.warnings()
    }

    #[test]
    fn a_constant_answer_that_is_often_wrong_is_a_collapse() {
        // The message counts options from 1, so the predicted index 1 is option 2.
        let expected = "100% of the latest noul answers are option 2, which is right in 50%";
        assert!(warnings(|_| 1, |index| index % 2)[0].starts_with(expected));
    }

    #[test]
    fn a_constant_answer_that_is_mostly_right_is_no_collapse() {
        assert!(warnings(|_| 0, |index| usize::from(index.is_multiple_of(10))).is_empty());
    }

    #[test]
    fn varied_answers_are_no_collapse() {
        assert!(warnings(|index| index % 2, |_| 0).is_empty());
    }
}
