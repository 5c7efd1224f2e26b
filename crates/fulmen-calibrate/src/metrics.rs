//! Accuracy, negative log-likelihood (NLL), Brier score, expected calibration error (ECE), and the
//! risk-coverage curve.
//!
//! In the formulas, `p_k` is the predicted probability of option `k` and `y_k` its target
//! probability. The *confidence* of an answer is its largest `p_k`.

use fulmen_data::Read;
use fulmen_decision::{Calibration, LogitCalibrator};
use serde::{Deserialize, Serialize};

use crate::bootstrap::Accumulate;

/// The number of equal-width confidence bins, for ECE and reliability diagrams.
pub const BINS: usize = 10;

/// Which labels the answers are scored against.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum LabelKind {
    /// The right option, as a one-hot target.
    Hard,
    /// The soft label, for the reads that have one.
    Soft,
}

impl LabelKind {
    /// The target probability `y_k` of an option.
    fn target(self, read: &Read, option: usize) -> f64 {
        match self {
            Self::Soft if read.accepted.is_empty() => read.target_probability(option),
            Self::Hard | Self::Soft => f64::from(read.accepts(option)),
        }
    }
}

/// A read with the temperature at which it is scored. The read must already be
/// [`biased`](Read::biased), if its question has biases.
#[derive(Clone, Copy)]
pub struct ScaledRead<'a> {
    pub read: &'a Read,
    pub temperature: f64,
}

impl<'a> ScaledRead<'a> {
    /// Takes the read's temperature from `calibration`.
    pub fn new(read: &'a Read, calibration: &Calibration) -> Self {
        Self {
            read,
            temperature: read.temperature(calibration),
        }
    }

    /// The probabilities as a server returns them. A yes/no answer whose confidence is below
    /// `noul_floor` is raised to that floor; a floor of 0 changes nothing.
    pub fn served_probabilities(self, noul_floor: f64) -> Vec<f64> {
        let mut probabilities = self.read.log_probabilities(self.temperature);
        for value in &mut probabilities {
            *value = value.exp();
        }
        if let Some(yes_index) = self.read.yes_index() {
            let calibrator = LogitCalibrator {
                temperature: self.temperature,
                noul_floor,
            };
            calibrator.apply_noul_floor(&mut probabilities, yes_index);
        }
        probabilities
    }
}

/// Mean scores over a set of questions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Metrics {
    /// The number of questions. Those that a server refused count only here and in `accuracy`.
    pub count: usize,
    /// The fraction of questions whose most probable option is right.
    pub accuracy: f64,
    /// In an evaluation, the accuracy of always giving each question's commonest answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commonest_accuracy: Option<f64>,
    /// The mean negative log-likelihood, `-sum_k y_k ln p_k`, in nats.
    pub nll: f64,
    /// The mean Brier score, `sum_k (p_k - y_k)^2`.
    pub brier: f64,
    /// The expected calibration error over ten equal-width bins of confidence:
    /// `sum_b (n_b / n) |confidence_b - accuracy_b|`.
    pub ece: f64,
}

/// One bin of a reliability diagram.
#[derive(Clone, Debug, Serialize)]
pub struct ReliabilityBin {
    /// The lowest and the highest confidence of the bin.
    pub range: [f64; 2],
    /// The number of answers in the bin.
    pub count: usize,
    /// The mean confidence of those answers.
    pub confidence: f64,
    /// The accuracy of those answers.
    pub accuracy: f64,
}

/// The index of the bin that a probability falls into.
pub fn bin_index(probability: f64) -> usize {
    ((probability * BINS as f64) as usize).min(BINS - 1)
}

/// Sums over the answers in one confidence bin.
#[derive(Clone, Default)]
struct BinSums {
    count: f64,
    confidence: f64,
    correct: f64,
}

impl Accumulate for BinSums {
    fn accumulate(&mut self, other: &Self) {
        self.count += other.count;
        self.confidence += other.confidence;
        self.correct += other.correct;
    }
}

/// The sums over answers from which [`Metrics`] and a reliability diagram are computed.
#[derive(Clone, Default)]
pub struct MetricSums {
    /// The number of answers.
    count: f64,
    /// The number of questions that got no answer.
    refused: f64,
    /// The number of right answers. Against a soft label, an answer is right by a fraction.
    correct: f64,
    nll: f64,
    brier: f64,
    bins: [BinSums; BINS],
}

impl Accumulate for MetricSums {
    fn accumulate(&mut self, other: &Self) {
        self.count += other.count;
        self.refused += other.refused;
        self.correct += other.correct;
        self.nll += other.nll;
        self.brier += other.brier;
        self.bins.accumulate(&other.bins);
    }
}

impl MetricSums {
    /// Sums the scores of all `answers`.
    pub fn new<'a>(answers: impl Iterator<Item = ScaledRead<'a>>, labels: LabelKind) -> Self {
        let mut sums = Self::default();
        for answer in answers {
            sums.add_answer(answer, labels);
        }
        sums
    }

    /// Adds the scores of one answer.
    pub fn add_answer(&mut self, answer: ScaledRead, labels: LabelKind) {
        let read = answer.read;
        if read.is_refused() {
            self.refused += 1.0;
            return;
        }
        let log_probabilities = read.log_probabilities(answer.temperature);
        let predicted = read.predicted();
        let correct = labels.target(read, predicted);
        let confidence = log_probabilities[predicted].exp();

        self.count += 1.0;
        self.correct += correct;
        // Several accepted options count as one, which has their summed probability.
        let has_several_right = !read.accepted.is_empty();
        if has_several_right {
            let log_probability = read.right_log_probability(&log_probabilities);
            self.nll -= log_probability;
            self.brier += (log_probability.exp() - 1.0).powi(2);
        }
        for (option, log_probability) in log_probabilities.iter().enumerate() {
            if has_several_right && read.accepts(option) {
                continue;
            }
            let target = labels.target(read, option);
            self.nll -= target * log_probability;
            self.brier += (log_probability.exp() - target).powi(2);
        }

        let bin = &mut self.bins[bin_index(confidence)];
        bin.count += 1.0;
        bin.confidence += confidence;
        bin.correct += correct;
    }

    /// Divides the sums by the number of answers.
    pub fn metrics(&self) -> Metrics {
        let calibration_gap: f64 = self
            .bins
            .iter()
            .map(|bin| (bin.confidence - bin.correct).abs())
            .sum();
        Metrics {
            count: (self.count + self.refused) as usize,
            accuracy: self.correct / (self.count + self.refused),
            commonest_accuracy: None,
            nll: self.nll / self.count,
            brier: self.brier / self.count,
            ece: calibration_gap / self.count,
        }
    }

    /// The bins of the reliability diagram that are not empty.
    pub fn reliability(&self) -> Vec<ReliabilityBin> {
        self.bins
            .iter()
            .enumerate()
            .filter(|(_, bin)| bin.count > 0.0)
            .map(|(index, bin)| ReliabilityBin {
                range: [index as f64 / BINS as f64, (index + 1) as f64 / BINS as f64],
                count: bin.count as usize,
                confidence: bin.confidence / bin.count,
                accuracy: bin.correct / bin.count,
            })
            .collect()
    }
}

/// Scores biased reads against their hard labels, at the temperatures of `calibration`.
pub fn measure(reads: &[Read], calibration: &Calibration) -> Metrics {
    let answers = reads.iter().map(|read| ScaledRead::new(read, calibration));
    MetricSums::new(answers, LabelKind::Hard).metrics()
}

/// How confident one answer is, and whether it is wrong.
pub struct Prediction {
    confidence: f64,
    is_wrong: bool,
}

impl Prediction {
    /// Takes the most probable option as the answer to `read`.
    pub fn new(read: &Read, probabilities: &[f64]) -> Self {
        Self {
            confidence: if read.is_refused() {
                0.0
            } else {
                probabilities[read.predicted()]
            },
            is_wrong: !read.is_right(),
        }
    }
}

/// The result of accepting only the answers at or above some confidence.
pub struct RiskPoint {
    /// The fraction of all answers that are accepted.
    pub coverage: f64,
    /// The error rate among the accepted answers.
    pub risk: f64,
}

/// The risk-coverage curve: one point for each distinct confidence, from the highest down.
pub fn risk_coverage_curve(mut predictions: Vec<Prediction>) -> Vec<RiskPoint> {
    predictions.sort_unstable_by(|left, right| right.confidence.total_cmp(&left.confidence));
    let mut curve = Vec::new();
    let mut accepted = 0;
    let mut wrong = 0;
    for tied in predictions.chunk_by(|left, right| left.confidence == right.confidence) {
        accepted += tied.len();
        wrong += tied.iter().filter(|prediction| prediction.is_wrong).count();
        curve.push(RiskPoint {
            coverage: accepted as f64 / predictions.len() as f64,
            risk: wrong as f64 / accepted as f64,
        });
    }
    curve
}
