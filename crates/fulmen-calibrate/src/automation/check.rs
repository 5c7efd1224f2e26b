//! Checks the promises of a calibration on new rows.

use std::collections::BTreeMap;

use fulmen_data::{Flaw, Read};
use fulmen_decision::{AttentionMode, Calibration, QuestionType, ThresholdScope};
use serde::Serialize;
use statrs::distribution::{Binomial, DiscreteCDF};

use super::trials::{Trial, one_per_group};
use crate::groups::own_group_hash;

/// If all promises hold, this is the most that the chance can be of calling any of them broken.
const FALSE_ALARM_RATE: f64 = 0.01;

/// How one promise fares on new rows.
#[derive(Clone, Debug, Serialize)]
pub struct PromiseCheck {
    /// The question's id, or `None` for the other questions of the type.
    pub question: Option<String>,
    /// The type of the questions.
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The attention mode of the reads.
    pub attention_mode: AttentionMode,
    /// The top probability from which answers are automated.
    pub threshold: f64,
    /// The promised accuracy.
    pub target: f64,
    /// The number of answers that were checked, which is one for each group of rows.
    pub count: usize,
    /// The fraction of those answers that are automated.
    pub coverage: f64,
    /// The accuracy of the automated answers, if there are any.
    pub accuracy: Option<f64>,
    /// Whether the automated answers have more errors than chance can explain.
    pub broken: bool,
    /// The questions that the promise is about.
    #[serde(skip)]
    pub scope: ThresholdScope,
}

/// What tells promises apart. In a server's log, a refit may change those about one question.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
struct PromiseKey {
    attention_mode: AttentionMode,
    scope: ThresholdScope,
    threshold_bits: u64,
    accuracy_bits: u64,
}

/// What is kept of a stream of reads to check the promises about them.
#[derive(Default)]
pub struct PromiseTally(BTreeMap<PromiseKey, Vec<Trial>>);

impl PromiseTally {
    /// Adds a read that has the biases of `calibration`.
    pub fn add(&mut self, read: &Read, calibration: &Calibration) {
        let calibration = read.calibration_in_force(calibration);
        let temperatures = calibration.for_mode(read.attention_mode);
        // A server reads a question again only if it has not automated the answer.
        let was_read_again = read.flaw == Some(Flaw::Averaged) && read.served_with.is_some();
        if (was_read_again || matches!(read.flaw, None | Some(Flaw::Rounded | Flaw::Saturated)))
            && let Some(promise) = read.asked().promise(temperatures)
            && let Some(threshold) = promise.in_force(temperatures)
        {
            let key = PromiseKey {
                attention_mode: read.attention_mode,
                scope: promise.scope.clone(),
                threshold_bits: threshold.to_bits(),
                accuracy_bits: promise.accuracy.to_bits(),
            };
            let mut trial = Trial::new(read, read.temperature(calibration), own_group_hash(read));
            if was_read_again {
                trial.confidence = f64::NEG_INFINITY;
            }
            self.0.entry(key).or_default().push(trial);
        }
    }

    /// Checks each promise that any read falls under, by an exact binomial test.
    pub fn finish(self) -> Vec<PromiseCheck> {
        let significance = FALSE_ALARM_RATE / self.0.len() as f64;
        let mut checks = Vec::new();
        for (key, trials) in self.0 {
            let threshold = f64::from_bits(key.threshold_bits);
            let target = f64::from_bits(key.accuracy_bits);
            let scope = key.scope;
            let mut trials = one_per_group(trials);
            let count = trials.len();
            trials.retain(|trial| trial.confidence >= threshold);
            let automated = trials.len();
            let right = trials.iter().filter(|trial| !trial.is_wrong).count();
            let as_promised = Binomial::new(target, automated as u64)
                .expect("a valid calibration's accuracy is a probability");
            checks.push(PromiseCheck {
                question: scope.question_id().map(str::to_owned),
                kind: scope.kind(),
                attention_mode: key.attention_mode,
                threshold,
                target,
                count,
                coverage: automated as f64 / count as f64,
                accuracy: (automated > 0).then(|| right as f64 / automated as f64),
                broken: as_promised.cdf(right as u64) <= significance,
                scope,
            });
        }
        checks
    }
}
