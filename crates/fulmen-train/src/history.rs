//! What a run has seen so far: its metrics, its best step, and whether its answers have collapsed.

use std::collections::{BTreeMap, VecDeque};

use fulmen_calibrate::report::Curve;
use fulmen_calibrate::{Evaluation, Metrics};
use fulmen_decision::QuestionType;
use serde::{Deserialize, Serialize};

/// The reported loss is the mean of this many steps.
const LOSS_WINDOW: usize = 20;
const CURVE_POINTS: usize = 200;
/// A type has collapsed if, of its last answers, nearly all are in one place that is right far less often.
const ANSWER_WINDOW: usize = 60;
const COLLAPSED_SHARE: f64 = 0.95;
const RIGHT_SHARE: f64 = 0.75;

/// A line of `metrics.jsonl`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "event", rename_all = "lowercase")]
pub enum Event {
    Step(Step),
    Validation(Validation),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Step {
    pub step: usize,
    pub epoch: usize,
    pub loss: f32,
    pub gradient_norm: f32,
    pub learning_rate: f64,
    pub questions: usize,
    pub tokens: usize,
    pub seconds: f64,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Validation {
    pub step: usize,
    pub overall: Metrics,
    pub by_type: BTreeMap<QuestionType, Metrics>,
}

impl Validation {
    pub fn new(
        step: usize,
        Evaluation {
            overall, by_type, ..
        }: Evaluation,
    ) -> Self {
        Self {
            step,
            overall,
            by_type,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct History {
    pub events: Vec<Event>,
    /// The places of the latest answers, and of the right ones.
    answers: BTreeMap<QuestionType, VecDeque<[usize; 2]>>,
}

impl History {
    pub fn steps(&self) -> impl DoubleEndedIterator<Item = &Step> {
        self.events.iter().filter_map(|event| {
            if let Event::Step(step) = event {
                Some(step)
            } else {
                None
            }
        })
    }

    pub fn validations(&self) -> impl Iterator<Item = &Validation> {
        self.events.iter().filter_map(|event| {
            if let Event::Validation(scores) = event {
                Some(scores)
            } else {
                None
            }
        })
    }

    pub fn done(&self) -> usize {
        self.steps().next_back().map_or(0, |step| step.step)
    }

    pub fn recent_loss(&self) -> f32 {
        let losses = Vec::from_iter(self.steps().rev().take(LOSS_WINDOW).map(|step| step.loss));
        losses.iter().sum::<f32>() / losses.len().max(1) as f32
    }

    /// The first with the lowest NLL. The start does not compete.
    pub fn best(&self) -> Option<&Validation> {
        self.validations()
            .filter(|scores| scores.step > 0)
            .min_by(|a, b| a.overall.nll.total_cmp(&b.overall.nll))
    }

    /// How many validations have followed the best.
    pub fn since_best(&self) -> usize {
        self.best().map_or(0, |best| {
            self.validations()
                .filter(|scores| scores.step > best.step)
                .count()
        })
    }

    pub fn note_answer(&mut self, kind: QuestionType, answer: usize, right: usize) {
        let answers = self.answers.entry(kind).or_default();
        answers.push_back([answer, right]);
        answers.drain(..answers.len().saturating_sub(ANSWER_WINDOW));
    }

    pub fn warnings(&self) -> Vec<String> {
        let collapsed = self.answers.iter().filter(|(_, answers)| answers.len() == ANSWER_WINDOW).filter_map(|(kind, answers)| {
            let share = |side: usize, place: usize| answers.iter().filter(|pair| pair[side] == place).count() as f64 / answers.len() as f64;
            let place = answers.iter().map(|[answer, _]| *answer).find(|&place| share(0, place) >= COLLAPSED_SHARE && share(1, place) < RIGHT_SHARE)?;
            Some(format!(
                "{:.0}% of the latest {kind} answers are option {}, which is right in {:.0}%; train longer, or at another rate",
                100.0 * share(0, place), place + 1, 100.0 * share(1, place)
            ))
        });
        let worse = self
            .validations()
            .next()
            .zip(self.best())
            .filter(|(start, best)| best.overall.nll >= start.overall.nll)
            .map(|(start, best)| {
                format!(
                    "the validation NLL is {:.3} at best, and was {:.3} before training",
                    best.overall.nll, start.overall.nll
                )
            });
        collapsed.chain(worse).collect()
    }

    pub fn charts(&self) -> [(&'static str, Vec<Curve>); 3] {
        let steps = Vec::from_iter(self.steps());
        let losses = steps
            .chunks(
                (steps.len() / CURVE_POINTS)
                    .max(steps.len().isqrt() / 3)
                    .max(1),
            )
            .map(|run| {
                [
                    run[run.len() - 1].step as f64,
                    run.iter().map(|step| f64::from(step.loss)).sum::<f64>() / run.len() as f64,
                ]
            });
        let by_type = |pick: fn(&Metrics) -> f64| {
            let mut curves = BTreeMap::<&str, Vec<[f64; 2]>>::new();
            for Validation {
                step,
                overall,
                by_type,
            } in self.validations()
            {
                for (name, scores) in by_type
                    .iter()
                    .map(|(kind, scores)| (kind.name(), scores))
                    .chain([("all", overall)])
                {
                    curves
                        .entry(name)
                        .or_default()
                        .push([*step as f64, pick(scores)]);
                }
            }
            curves
                .into_iter()
                .map(|(name, points)| (name.into(), points))
                .collect()
        };
        [
            ("Training loss", vec![(String::new(), losses.collect())]),
            ("Validation NLL", by_type(|scores| scores.nll)),
            ("Validation accuracy", by_type(|scores| scores.accuracy)),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_answer_is_a_collapse_only_if_it_is_often_wrong() {
        let warnings = |pair: fn(usize) -> [usize; 2]| {
            let mut history = History::default();
            (0..100)
                .map(pair)
                .for_each(|[answer, right]| history.note_answer(QuestionType::Noul, answer, right));
            history.warnings()
        };
        assert!(
            warnings(|at| [1, at % 2])[0]
                .starts_with("100% of the latest noul answers are option 2, which is right in 50%")
        );
        assert_eq!(
            [
                warnings(|at| [0, usize::from(at % 10 == 0)]),
                warnings(|at| [at % 2, 0])
            ],
            [[""; 0]; 2]
        );
    }
}
