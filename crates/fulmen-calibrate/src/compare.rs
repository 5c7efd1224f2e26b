//! Compares a model with a reference model, such as a quantized export with its source, when both
//! have read the same questions in the same order.

use fulmen_data::Read;
use fulmen_decision::Calibration;
use fulmen_formats::manifest::AnswerComparison;

use crate::bootstrap::Accumulate;
use crate::groups::ReadGroups;
use crate::metrics::{ScaledRead, measure};
use crate::statistics::{largest_difference, max_probability_change, quantile};

/// A model's reads, with the temperatures that the model answers with.
#[derive(Clone, Copy)]
pub struct CalibratedReads<'a> {
    /// The logits before any temperature, with their labels.
    pub reads: &'a [Read],
    /// The temperatures to apply to the logits.
    pub calibration: &'a Calibration,
}

/// Compares a model with a reference. Both must have read the same questions, at least one.
pub fn compare(reference: CalibratedReads, model: CalibratedReads) -> AnswerComparison {
    summarize(
        reference,
        model,
        probability_changes(reference, model.reads),
    )
}

/// Like [`compare`], but the changes are between the probabilities that each side would serve, at
/// its own temperatures and with its own yes/no floor.
pub fn compare_served(reference: CalibratedReads, model: CalibratedReads) -> AnswerComparison {
    let served = |read: &Read, calibration: &Calibration| {
        let noul_floor = read.calibrator(calibration).scaling.noul_floor;
        ScaledRead::new(&read.biased(calibration), calibration).served_probabilities(noul_floor)
    };
    let mut changes = Vec::new();
    for (before, after) in reference.reads.iter().zip(model.reads) {
        let before = served(before, reference.calibration);
        let after = served(after, model.calibration);
        changes.push(largest_difference(&before, &after));
    }
    summarize(reference, model, changes)
}

/// `changes` has each question's largest change in any option's probability.
fn summarize(
    reference: CalibratedReads,
    model: CalibratedReads,
    mut changes: Vec<f64>,
) -> AnswerComparison {
    let reference_reads = Read::all_biased(reference.reads, reference.calibration);
    let model_reads = Read::all_biased(model.reads, model.calibration);
    let [low, high] = accuracy_gain_interval(&reference_reads, &model_reads);
    let reference_metrics = measure(&reference_reads, reference.calibration);
    let model_metrics = measure(&model_reads, model.calibration);
    let same_answers = reference_reads
        .iter()
        .zip(model_reads.iter())
        .filter(|(before, after)| before.predicted() == after.predicted())
        .count();
    let mean_change = changes.iter().sum::<f64>() / changes.len() as f64;
    changes.sort_by(f64::total_cmp);

    AnswerComparison {
        count: model_metrics.count,
        same_answers: same_answers as f64 / model_metrics.count as f64,
        mean_change,
        p95_change: quantile(&changes, 0.95),
        accuracy: model_metrics.accuracy,
        reference_accuracy: reference_metrics.accuracy,
        accuracy_interval: [low, high],
        within_noise: (low..=high).contains(&0.0),
        ece: model_metrics.ece,
        reference_ece: reference_metrics.ece,
    }
}

/// The mean over questions of the largest change in any option's probability.
pub fn mean_change(reference: CalibratedReads, reads: &[Read]) -> f64 {
    probability_changes(reference, reads).iter().sum::<f64>() / reads.len() as f64
}

/// For each question, the largest change in any option's probability. Both sides get the
/// reference's temperatures and biases, so that a refit does not count as a change.
fn probability_changes(reference: CalibratedReads, reads: &[Read]) -> Vec<f64> {
    assert_eq!(
        reference.reads.len(),
        reads.len(),
        "both read the same questions"
    );
    reference
        .reads
        .iter()
        .zip(reads)
        .map(|(before, after)| {
            let temperature = before.temperature(reference.calibration);
            let before = before.biased(reference.calibration);
            let after = after.biased(reference.calibration);
            max_probability_change(&before.logits, &after.logits, temperature)
        })
        .collect()
}

#[derive(Clone, Default)]
struct AccuracyGainSums {
    /// The model's number of right answers minus the reference's.
    gain: f64,
    count: f64,
}

impl Accumulate for AccuracyGainSums {
    fn accumulate(&mut self, other: &Self) {
        self.gain += other.gain;
        self.count += other.count;
    }
}

/// The 95% paired bootstrap interval of the model's accuracy minus the reference's.
fn accuracy_gain_interval(reference: &[Read], model: &[Read]) -> [f64; 2] {
    let correct = |read: &Read| f64::from(read.is_right());
    let reference_reads: Vec<&Read> = reference.iter().collect();
    let groups = ReadGroups::new(&reference_reads);
    let cluster_sums = groups.sum_by_cluster(AccuracyGainSums::default(), |index, sums| {
        sums.gain += correct(&model[index]) - correct(&reference[index]);
        sums.count += 1.0;
    });
    cluster_sums
        .bootstrap(|sums| sums.gain / sums.count)
        .interval(|&mean_gain| mean_gain)
}
