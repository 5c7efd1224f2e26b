//! Accuracy, NLL, Brier score and ECE against each question's right option.

use std::collections::BTreeMap;

use fulmen_data::{Read, Reads};
use fulmen_decision::{Calibration, QuestionType, first_maximum, log_softmax};
use serde::{Deserialize, Serialize};

const ECE_BINS: usize = 10;

/// Means over a set of questions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Metrics {
    /// How many questions.
    pub count: usize,
    /// The share whose top option is right.
    pub accuracy: f64,
    /// Minus the natural log of the right option's probability.
    pub nll: f64,
    /// The squared error, summed over all options.
    pub brier: f64,
    /// The gap between the top probability and accuracy, over ten equal bins.
    pub ece: f64,
}

/// The report of `fulmen eval`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[allow(missing_docs)]
pub struct Evaluation {
    pub overall: Metrics,
    pub by_type: BTreeMap<QuestionType, Metrics>,
}

/// Scores the reads at the temperatures in their header. The yes/no floor is left out: it is a
/// reporting policy, and no part of the model's belief.
pub fn evaluate(Reads { header, reads }: &Reads) -> Evaluation {
    let calibration = &header.calibration.clone().unwrap_or_default();
    let by_type = QuestionType::ALL
        .into_iter()
        .map(|kind| (kind, measure(reads.iter().filter(|read| read.kind == kind), calibration)))
        .filter(|(_, metrics)| metrics.count > 0);
    Evaluation { overall: measure(reads.iter(), calibration), by_type: by_type.collect() }
}

pub(crate) fn measure<'a>(reads: impl Iterator<Item = &'a Read>, calibration: &Calibration) -> Metrics {
    let (mut count, mut hits, mut nll, mut brier) = (0, 0.0, 0.0, 0.0);
    let mut bin_gaps = [0.0; ECE_BINS];
    for read in reads {
        let temperature = calibration.for_mode(read.attention_mode).of(read.kind, read.options.len());
        let log_probabilities = log_softmax(&read.logits, temperature);
        let top = first_maximum(&log_probabilities);
        let (hit, confidence) = (f64::from(top == read.gold), log_probabilities[top].exp());
        count += 1;
        hits += hit;
        nll -= log_probabilities[read.gold];
        for (option, log_probability) in log_probabilities.iter().enumerate() {
            brier += (log_probability.exp() - f64::from(option == read.gold)).powi(2);
        }
        bin_gaps[((confidence * ECE_BINS as f64) as usize).min(ECE_BINS - 1)] += hit - confidence;
    }
    let mean = |total: f64| total / count as f64;
    let gap = bin_gaps.iter().map(|gap| gap.abs()).sum();
    Metrics { count, accuracy: mean(hits), nll: mean(nll), brier: mean(brier), ece: mean(gap) }
}
