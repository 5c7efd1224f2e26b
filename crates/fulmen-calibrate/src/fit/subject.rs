//! The fit of one class of questions in one attention mode: the temperature with its confidence
//! interval, any bands by option count, and the verdict from cross-validation.
//!
//! Such a class is a *subject*. A *band* is a range of option counts, such as 3 to 5, that has a
//! temperature of its own. The *verdict* is to keep the shipped temperature or to refit it. An
//! *out-of-fold* temperature is one that was fitted without the read's own cross-validation fold.

use fulmen_data::Read;
use fulmen_decision::{AttentionMode, Calibration, TEMPERATURE_RANGE, TemperatureBand};

use super::curve::{NllCurve, mean_nll, nll, refine_temperature};
use super::types::{
    BandFit, FitOptions, FitSubject, FitVerdict, HeldOutRead, OutOfFold, TemperatureFit,
};
use crate::bootstrap::ClusterSums;
use crate::groups::{MIN_GROUPS, ReadGroups};
use crate::metrics::{LabelKind, MetricSums, Metrics, ScaledRead};

/// With fewer questions than this, a fit is mostly noise.
const MIN_QUESTIONS: usize = 20;
/// A band with fewer questions than this gets no temperature of its own.
const MIN_BAND_QUESTIONS: usize = 50;

const MIN_TEMPERATURE: f64 = *TEMPERATURE_RANGE.start();
const MAX_TEMPERATURE: f64 = *TEMPERATURE_RANGE.end();

/// Fits the reads of `all_reads` that `indices` selects. `shipped` is the model's own calibration.
pub fn fit_subject(
    all_reads: &[Read],
    indices: &[usize],
    subject: FitSubject,
    attention_mode: AttentionMode,
    shipped: &Calibration,
    options: FitOptions,
) -> TemperatureFit {
    let sample = FitSample::new(indices.iter().map(|&index| &all_reads[index]).collect());
    let count = sample.reads.len();
    let group_count = sample.groups.count;
    let curves = sample.nll_curves(|_| true);
    let estimate = TemperatureEstimate::new(&sample.reads, &curves);

    // This is the result if the fit fails. A successful fit fills in the rest below.
    let failure = failure_reason(count, group_count, estimate.temperature);
    let previous = shipped_temperature(shipped, subject, attention_mode);
    let nll_before = mean_nll(&sample.reads, |read| read.temperature(shipped));
    let mut fit = TemperatureFit {
        kind: subject,
        attention_mode,
        temperature: previous,
        interval: if group_count < MIN_GROUPS {
            [MIN_TEMPERATURE, MAX_TEMPERATURE]
        } else {
            estimate.interval
        },
        count,
        groups: group_count,
        left_out: 0,
        previous,
        nll_before,
        nll_after: nll_before,
        out_of_fold: None,
        bands: Vec::new(),
        verdict: FitVerdict::Keep,
        reason: failure.clone().unwrap_or_default(),
        kept: failure,
        curve: curves.total().mean(count),
        held_out: Vec::new(),
    };
    if !fit.succeeded() {
        return fit;
    }

    let shipped_temperatures = sample.temperatures(|read, _| read.temperature(shipped));
    let mut held_out_temperatures = sample.temperatures(|_, fold| estimate.without_fold[fold]);
    if !options.no_bands
        && subject != FitSubject::Image
        && let Some(banded) = sample.fit_bands(&estimate, &held_out_temperatures)
    {
        fit.bands = banded.bands;
        held_out_temperatures = banded.held_out_temperatures;
    }

    let gains = sample.nll_gains(&shipped_temperatures, &held_out_temperatures);
    let (verdict, reason) = match common_value(&shipped_temperatures) {
        Some(temperature) if fit.bands.is_empty() => {
            verdict_by_interval(temperature, estimate.interval, gains.total())
        }
        _ => verdict_by_standard_error(&gains),
    };
    fit.verdict = verdict;
    fit.reason = reason.into();
    fit.temperature = estimate.temperature;
    fit.nll_after = mean_nll(&sample.reads, |read| {
        let band = fit.bands.iter().find(|band| is_in_band(read, band.options));
        band.map_or(estimate.temperature, |band| band.temperature)
    });
    fit.out_of_fold = Some(OutOfFold {
        shipped: sample.metrics(&shipped_temperatures),
        refit: sample.metrics(&held_out_temperatures),
    });
    fit.held_out = indices
        .iter()
        .zip(held_out_temperatures)
        .map(|(&index, temperature)| HeldOutRead { index, temperature })
        .collect();
    fit
}

/// The shipped temperature to report for a subject, ignoring any bands. Images without a
/// temperature of their own report that of choice questions.
fn shipped_temperature(shipped: &Calibration, subject: FitSubject, mode: AttentionMode) -> f64 {
    let temperatures = shipped.for_mode(mode);
    match subject {
        FitSubject::Text(kind) => temperatures.of_type(kind),
        FitSubject::Image => temperatures.image.unwrap_or(temperatures.choice),
    }
}

/// Why a fitted temperature cannot be used, or `None` if it can.
fn failure_reason(read_count: usize, group_count: usize, temperature: f64) -> Option<String> {
    if read_count < MIN_QUESTIONS {
        Some(format!(
            "{read_count} questions are too few; label at least {MIN_QUESTIONS}"
        ))
    } else if group_count < MIN_GROUPS {
        Some(format!(
            "{group_count} groups of rows are too few; label at least {MIN_GROUPS} that are \
             independent"
        ))
    } else if temperature == MAX_TEMPERATURE {
        Some(format!(
            "the fit ran to {MAX_TEMPERATURE}: the model is no better than chance on these rows"
        ))
    } else if temperature == MIN_TEMPERATURE {
        Some(format!(
            "the fit ran to {MIN_TEMPERATURE}: the model makes no real error on these rows"
        ))
    } else {
        None
    }
}

const GAIN_IS_NOISE: &str = "the gain out of fold is noise";

/// The verdict and its reason, when one fitted temperature would replace one shipped temperature.
fn verdict_by_interval(
    shipped_temperature: f64,
    [low, high]: [f64; 2],
    out_of_fold_gain: f64,
) -> (FitVerdict, &'static str) {
    if (low..=high).contains(&shipped_temperature) {
        (FitVerdict::Keep, "the shipped value is inside the interval")
    } else if out_of_fold_gain > 0.0 {
        let reason = "the shipped value is outside the interval, and the fit wins out of fold";
        (FitVerdict::Refit, reason)
    } else {
        (FitVerdict::Keep, GAIN_IS_NOISE)
    }
}

/// The verdict and its reason, when either side has several temperatures, so that there is no
/// single value to compare with the interval.
fn verdict_by_standard_error(out_of_fold_gains: &ClusterSums<f64>) -> (FitVerdict, &'static str) {
    if out_of_fold_gains.exceeds_standard_error() {
        let reason = "the fit wins out of fold by more than its standard error";
        (FitVerdict::Refit, reason)
    } else {
        (FitVerdict::Keep, GAIN_IS_NOISE)
    }
}

/// The value that all of `values` share, if they are all equal.
fn common_value(values: &[f64]) -> Option<f64> {
    let first = *values.first()?;
    values.iter().all(|&value| value == first).then_some(first)
}

fn is_at_bound(temperature: f64) -> bool {
    temperature == MIN_TEMPERATURE || temperature == MAX_TEMPERATURE
}

fn is_in_band(read: &Read, [fewest_options, most_options]: [usize; 2]) -> bool {
    (fewest_options..=most_options).contains(&read.options.len())
}

/// The maximum-likelihood temperature of some reads.
struct TemperatureEstimate {
    temperature: f64,
    /// The 95% bootstrap interval.
    interval: [f64; 2],
    /// For each fold, the temperature that is fitted on all other folds.
    without_fold: Vec<f64>,
}

impl TemperatureEstimate {
    /// `curves` are the NLL curves of `reads`, summed by cluster.
    fn new(reads: &[&Read], curves: &ClusterSums<NllCurve>) -> Self {
        let mut temperature = curves.total().best_temperature();
        if !is_at_bound(temperature) {
            temperature = refine_temperature(reads, temperature);
        }
        let interval = curves
            .bootstrap(NllCurve::best_temperature)
            .interval(|&replicate| replicate);
        let without_fold = curves
            .by_fold()
            .iter()
            .map(|fold| fold.training.best_temperature())
            .collect();
        Self {
            temperature,
            interval,
            without_fold,
        }
    }
}

/// The estimate for the reads of one band.
struct BandEstimate {
    /// The fewest and the most options, both included.
    options: [usize; 2],
    read_count: usize,
    estimate: TemperatureEstimate,
}

/// A fit with a temperature for each band.
struct BandedFit {
    bands: Vec<BandFit>,
    /// The out-of-fold temperature of each read.
    held_out_temperatures: Vec<f64>,
}

/// The reads that one fit uses, with the group and the fold of each.
struct FitSample<'a> {
    reads: Vec<&'a Read>,
    groups: ReadGroups,
}

impl<'a> FitSample<'a> {
    fn new(reads: Vec<&'a Read>) -> Self {
        let groups = ReadGroups::new(&reads);
        Self { reads, groups }
    }

    /// The NLL curve of each cluster, over the reads that `is_included` accepts.
    fn nll_curves(&self, is_included: impl Fn(&Read) -> bool + Sync) -> ClusterSums<NllCurve> {
        self.groups.sum_by_cluster(NllCurve::ZERO, |index, curve| {
            let read = self.reads[index];
            if is_included(read) {
                curve.add_read(read);
            }
        })
    }

    /// One temperature for each read. `temperature_of` is called with the read and its fold.
    fn temperatures(&self, temperature_of: impl Fn(&Read, usize) -> f64) -> Vec<f64> {
        self.reads
            .iter()
            .zip(self.groups.folds())
            .map(|(read, fold)| temperature_of(read, fold))
            .collect()
    }

    /// The decrease in each cluster's NLL from the `old` to the `new` temperatures.
    fn nll_gains(&self, old: &[f64], new: &[f64]) -> ClusterSums<f64> {
        self.groups.sum_by_cluster(0.0, |index, gain: &mut f64| {
            let read = self.reads[index];
            *gain += nll(read, old[index]) - nll(read, new[index]);
        })
    }

    /// Scores each read at its entry of `temperatures`, against its soft label if it has one.
    fn metrics(&self, temperatures: &[f64]) -> Metrics {
        let answers = self
            .reads
            .iter()
            .zip(temperatures)
            .map(|(&read, &temperature)| ScaledRead { read, temperature });
        MetricSums::new(answers, LabelKind::Soft).metrics()
    }

    /// Fits a temperature for each band that has enough reads. The other reads keep `pooled`, the
    /// estimate over all reads, whose out-of-fold temperatures are `pooled_held_out`.
    ///
    /// Returns `None` unless at least two bands have enough reads, and the bands beat the pooled
    /// temperature out of fold by more than the standard error.
    fn fit_bands(
        &self,
        pooled: &TemperatureEstimate,
        pooled_held_out: &[f64],
    ) -> Option<BandedFit> {
        let mut large_bands = Vec::new();
        for options in TemperatureBand::RANGES {
            let reads: Vec<&Read> = self
                .reads
                .iter()
                .copied()
                .filter(|read| is_in_band(read, options))
                .collect();
            if reads.len() >= MIN_BAND_QUESTIONS {
                large_bands.push((options, reads));
            }
        }
        if large_bands.len() < 2 {
            return None;
        }

        let mut estimates = Vec::new();
        for (options, reads) in large_bands {
            let curves = self.nll_curves(|read| is_in_band(read, options));
            let estimate = TemperatureEstimate::new(&reads, &curves);
            if !is_at_bound(estimate.temperature) {
                estimates.push(BandEstimate {
                    options,
                    read_count: reads.len(),
                    estimate,
                });
            }
        }

        let held_out_temperatures = self.temperatures(|read, fold| {
            match estimates.iter().find(|band| is_in_band(read, band.options)) {
                Some(band) => band.estimate.without_fold[fold],
                None => pooled.without_fold[fold],
            }
        });
        let gains = self.nll_gains(pooled_held_out, &held_out_temperatures);
        if !gains.exceeds_standard_error() {
            return None;
        }
        let bands = estimates
            .iter()
            .map(|band| BandFit {
                options: band.options,
                temperature: band.estimate.temperature,
                interval: band.estimate.interval,
                count: band.read_count,
            })
            .collect();
        Some(BandedFit {
            bands,
            held_out_temperatures,
        })
    }
}
