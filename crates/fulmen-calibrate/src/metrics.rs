//! Accuracy, NLL, Brier score, ECE, and risk against coverage.

use fulmen_data::Read;
use fulmen_decision::{Calibration, first_maximum};
use serde::{Deserialize, Serialize};

pub const BINS: usize = 10;
/// The count, hits, NLL and Brier score, and then each bin's count, confidence and hits.
pub const SUMS: usize = 4 + 3 * BINS;

/// What an answer is scored against.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Truth {
    /// The right option.
    Hard,
    /// The soft label, where there is one.
    Soft,
}

impl Truth {
    fn share(self, read: &Read, option: usize) -> f64 {
        if self == Self::Soft {
            read.share(option)
        } else {
            f64::from(option == read.gold)
        }
    }
}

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

/// The answers whose top probability lies in one tenth of the range.
#[derive(Clone, Debug, Serialize)]
pub struct Bin {
    pub range: [f64; 2],
    pub count: usize,
    pub confidence: f64,
    pub accuracy: f64,
}

pub fn bin_of(probability: f64) -> usize {
    ((probability * BINS as f64) as usize).min(BINS - 1)
}

/// Adds one answer to `sums`.
pub fn add(sums: &mut [f64], read: &Read, temperature: f64, truth: Truth) {
    let log_probabilities = read.log_probabilities(temperature);
    let top = first_maximum(&log_probabilities);
    let (hit, confidence) = (truth.share(read, top), log_probabilities[top].exp());
    sums[0] += 1.0;
    sums[1] += hit;
    for (option, log_probability) in log_probabilities.iter().enumerate() {
        sums[2] -= truth.share(read, option) * log_probability;
        sums[3] += (log_probability.exp() - truth.share(read, option)).powi(2);
    }
    let bin = &mut sums[4 + 3 * bin_of(confidence)..];
    bin.iter_mut()
        .zip([1.0, confidence, hit])
        .for_each(|(sum, value)| *sum += value);
}

/// The sums of some reads, each at its temperature.
pub fn tally<'a>(answers: impl Iterator<Item = (&'a Read, f64)>, truth: Truth) -> [f64; SUMS] {
    let mut sums = [0.0; SUMS];
    answers.for_each(|(read, temperature)| add(&mut sums, read, temperature, truth));
    sums
}

/// The scores of some reads against their right options.
pub fn measure<'a>(reads: impl Iterator<Item = &'a Read>, calibration: &Calibration) -> Metrics {
    Metrics::of(&tally(
        reads.map(|read| (read, read.temperature(calibration))),
        Truth::Hard,
    ))
}

impl Metrics {
    pub(crate) fn of(sums: &[f64]) -> Self {
        let mean = |total: f64| total / sums[0];
        let gap = sums[4..SUMS]
            .as_chunks()
            .0
            .iter()
            .map(|[_, confidence, hits]| (confidence - hits).abs())
            .sum();
        Self {
            count: sums[0] as usize,
            accuracy: mean(sums[1]),
            nll: mean(sums[2]),
            brier: mean(sums[3]),
            ece: mean(gap),
        }
    }
}

/// The bins that hold any answer.
pub fn reliability(sums: &[f64]) -> Vec<Bin> {
    let filled = sums[4..SUMS]
        .as_chunks::<3>()
        .0
        .iter()
        .enumerate()
        .filter(|(_, [count, ..])| *count > 0.0);
    let bin = |(at, &[count, confidence, hits]): (usize, &[f64; 3])| Bin {
        range: [at, at + 1].map(|edge| edge as f64 / BINS as f64),
        count: count as usize,
        confidence: confidence / count,
        accuracy: hits / count,
    };
    filled.map(bin).collect()
}

/// `[coverage, error rate]` for each threshold on the top probability, from the highest down.
pub fn risk_curve<'a>(answers: impl Iterator<Item = (&'a Read, Vec<f64>)>) -> Vec<[f64; 2]> {
    let mut answers = Vec::from_iter(answers.map(|(read, probabilities)| {
        let top = first_maximum(&probabilities);
        (probabilities[top], top != read.gold)
    }));
    answers.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
    let points = answers
        .chunk_by(|a, b| a.0 == b.0)
        .scan((0, 0), |(taken, wrong), tied| {
            *taken += tied.len();
            *wrong += tied.iter().filter(|(_, is_wrong)| *is_wrong).count();
            Some([
                *taken as f64 / answers.len() as f64,
                *wrong as f64 / *taken as f64,
            ])
        });
    points.collect()
}

/// The probabilities as they are served.
pub fn probabilities(read: &Read, temperature: f64, noul_floor: f64) -> Vec<f64> {
    let mut shares = read.log_probabilities(temperature);
    shares.iter_mut().for_each(|share| *share = share.exp());
    if let Some(yes) = read.yes().filter(|_| noul_floor > 0.0) {
        let top = if shares[yes] >= 0.5 { yes } else { 1 - yes };
        shares[top] = shares[top].max(noul_floor);
        shares[1 - top] = 1.0 - shares[top];
    }
    shares
}
