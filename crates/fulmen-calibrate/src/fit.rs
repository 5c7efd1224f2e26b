//! One temperature for each question type and attention mode, by least NLL.

use std::collections::BTreeMap;

use fulmen_data::{Read, Reads};
use fulmen_decision::{AttentionMode, Calibration, QuestionType, TEMPERATURE_RANGE, log_softmax};
use serde::Serialize;

use crate::bootstrap;

/// With fewer questions, a fit is mostly noise.
const MIN_QUESTIONS: usize = 20;

/// Why no calibration was made.
#[derive(Debug, thiserror::Error)]
#[error("no temperature could be fitted ({0})")]
pub struct CalibrateError(String);

/// The result for one question type in one attention mode.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Fit {
    #[serde(rename = "type")]
    pub kind: QuestionType,
    pub attention_mode: AttentionMode,
    /// The fitted temperature, or the previous one if that was kept.
    pub temperature: f64,
    /// The middle 95% of the fits on resampled groups of rows.
    pub interval: [f64; 2],
    pub count: usize,
    /// The temperature that the model came with.
    pub previous: f64,
    /// In sample, against soft labels where there are some.
    pub nll_before: f64,
    pub nll_after: f64,
    /// Why the previous temperature was kept, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<String>,
}

/// Refits the calibration in the reads' header. Whatever the reads say nothing about stays as it was.
pub fn calibrate(reads: &Reads) -> Result<(Calibration, Vec<Fit>), CalibrateError> {
    let previous = reads.header.calibration.clone().unwrap_or_default();
    let mut slices: BTreeMap<_, Vec<&Read>> = BTreeMap::new();
    // A question with one option says nothing about a temperature.
    for read in reads.reads.iter().filter(|read| read.options.len() > 1) {
        slices.entry((read.attention_mode, read.kind)).or_default().push(read);
    }
    if slices.is_empty() {
        return Err(CalibrateError("no question has two options".into()));
    }
    let fits: Vec<Fit> = slices
        .iter()
        .map(|(&(mode, kind), reads)| fit(reads, kind, mode, previous.for_mode(mode).of_type(kind)))
        .collect();
    let reasons = fits.iter().map(|fit| Some(format!("{}: {}", fit.kind, fit.kept.as_ref()?)));
    if let Some(reasons) = reasons.collect::<Option<Vec<_>>>() {
        return Err(CalibrateError(reasons.join("; ")));
    }
    let mut calibration = previous;
    // Two-way first: where it has no values of its own, it starts from the one-way ones as they were.
    for fit in fits.iter().rev().filter(|fit| fit.kept.is_none()) {
        calibration.for_mode_mut(fit.attention_mode).set(fit.kind, fit.temperature);
    }
    calibration.made_from = reads.header.made_from.clone();
    calibration.fits = fits.iter().map(|fit| serde_json::json!(fit)).collect();
    Ok((calibration, fits))
}

struct Sample<'a> {
    logits: &'a [f64],
    target: Vec<f64>,
}

fn fit(reads: &[&Read], kind: QuestionType, attention_mode: AttentionMode, previous: f64) -> Fit {
    let groups = bootstrap::grouped(
        reads.iter().map(|&read| (read, Sample { logits: &read.logits, target: read.distribution() })),
    );
    let samples: Vec<&Sample> = groups.iter().flatten().collect();
    let (low, high) = TEMPERATURE_RANGE.into_inner();
    let best = best_temperature(&samples);
    let kept = match samples.len() {
        count if count < MIN_QUESTIONS => {
            Some(format!("{count} questions are too few; label at least {MIN_QUESTIONS}"))
        }
        _ if best == high => {
            Some(format!("the fit ran to {high}: the model is no better than chance on these rows"))
        }
        _ if best == low => {
            Some(format!("the fit ran to {low}: the model makes no real error on these rows"))
        }
        _ => None,
    };
    let temperature = if kept.is_some() { previous } else { best };
    Fit {
        kind,
        attention_mode,
        temperature,
        interval: bootstrap::interval(&groups, best_temperature),
        count: samples.len(),
        previous,
        nll_before: mean_nll(&samples, previous),
        nll_after: mean_nll(&samples, temperature),
        kept,
    }
}

fn mean_nll(samples: &[&Sample], temperature: f64) -> f64 {
    let nll = |sample: &&Sample| -dot(&log_softmax(sample.logits, temperature), &sample.target);
    samples.iter().map(nll).sum::<f64>() / samples.len() as f64
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(left, right)| left * right).sum()
}

/// The NLL's first and second derivatives by the inverse temperature.
fn derivatives(samples: &[&Sample], inverse: f64) -> (f64, f64) {
    let (mut slope, mut curvature) = (0.0, 0.0);
    for sample in samples {
        let largest = sample.logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let (mut total, mut first, mut second) = (0.0, 0.0, 0.0);
        for (logit, target) in sample.logits.iter().zip(&sample.target) {
            let gap = logit - largest;
            let weight = (gap * inverse).exp();
            total += weight;
            first += weight * gap;
            second += weight * gap * gap;
            slope -= target * gap;
        }
        slope += first / total;
        curvature += second / total - (first / total).powi(2);
    }
    (slope, curvature)
}

/// The NLL is convex in the inverse temperature, so Newton's steps inside a shrinking bracket find its minimum.
fn best_temperature(samples: &[&Sample]) -> f64 {
    let (coldest, hottest) = TEMPERATURE_RANGE.into_inner();
    let (mut low, mut high) = (1.0 / hottest, 1.0 / coldest);
    if derivatives(samples, low).0 >= 0.0 {
        return hottest;
    }
    if derivatives(samples, high).0 <= 0.0 {
        return coldest;
    }
    let mut inverse = 1.0;
    for _ in 0..100 {
        let (slope, curvature) = derivatives(samples, inverse);
        *(if slope > 0.0 { &mut high } else { &mut low }) = inverse;
        let newton = inverse - slope / curvature;
        let next = if (low..=high).contains(&newton) { newton } else { (low + high) / 2.0 };
        if (std::mem::replace(&mut inverse, next) - next).abs() < 1e-10 {
            break;
        }
    }
    1.0 / inverse
}
