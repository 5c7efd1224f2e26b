//! The fit of one type in one mode: its temperature and interval, any bands, and the verdict.

use fulmen_data::Read;
use fulmen_decision::{AttentionMode, Band, Calibration, TEMPERATURE_RANGE};

use super::curve::{self, NODES};
use super::{BandFit, Fit, FitOptions, OutOfFold, Subject, Verdict};
use crate::groups::{Groups, MIN_GROUPS, Sums};
use crate::metrics::{Metrics, Truth, tally};

/// With fewer, a fit is mostly noise.
const MIN_QUESTIONS: usize = 20;

const MIN_BAND_QUESTIONS: usize = 50;

/// The reads of a slice, with the temperatures that might be theirs.
struct Slice<'a> {
    reads: Vec<&'a Read>,
    groups: Groups,
}

/// A temperature fitted on some of a slice's reads.
struct Estimate {
    temperature: f64,
    interval: [f64; 2],
    /// For each fold, the fit on all the others.
    by_fold: Vec<f64>,
}

fn is_bound(temperature: f64) -> bool {
    temperature == *TEMPERATURE_RANGE.start() || temperature == *TEMPERATURE_RANGE.end()
}

impl Slice<'_> {
    fn curves(&self, is_taken: impl Fn(&Read) -> bool + Sync) -> Sums {
        self.groups.sums(NODES, |at, values| {
            if is_taken(self.reads[at]) {
                curve::add(values, self.reads[at]);
            }
        })
    }

    /// Each read's temperature, from the read and its fold.
    fn assign(&self, temperature: impl Fn(&Read, usize) -> f64) -> Vec<f64> {
        self.reads
            .iter()
            .zip(self.groups.folds())
            .map(|(read, fold)| temperature(read, fold))
            .collect()
    }

    /// What the `new` temperatures save in NLL.
    fn gains(&self, old: &[f64], new: &[f64]) -> Sums {
        self.groups.sums(1, |at, gain| {
            gain[0] += curve::loss(self.reads[at], old[at]) - curve::loss(self.reads[at], new[at])
        })
    }

    fn scores(&self, temperatures: &[f64]) -> Metrics {
        Metrics::of(&tally(
            self.reads.iter().copied().zip(temperatures.iter().copied()),
            Truth::Soft,
        ))
    }

    /// The bands, with each read's held-out temperature, if they clearly beat the `plain` ones.
    fn bands(&self, whole: &Estimate, plain: &[f64]) -> Option<(Vec<BandFit>, Vec<f64>)> {
        let is_in =
            |[fewest, most]: [usize; 2], read: &Read| (fewest..=most).contains(&read.options.len());
        let members = Band::RANGES.map(|range| {
            (
                range,
                Vec::from_iter(self.reads.iter().copied().filter(|read| is_in(range, read))),
            )
        });
        let filled = Vec::from_iter(
            members
                .into_iter()
                .filter(|(_, reads)| reads.len() >= MIN_BAND_QUESTIONS),
        );
        filled.get(1)?;
        let estimates = filled.iter().map(|(range, reads)| {
            (
                *range,
                reads.len(),
                Estimate::new(reads, &self.curves(|read| is_in(*range, read))),
            )
        });
        let estimates =
            Vec::from_iter(estimates.filter(|(.., estimate)| !is_bound(estimate.temperature)));
        let banded = self.assign(|read, fold| {
            estimates
                .iter()
                .find(|(range, ..)| is_in(*range, read))
                .map_or(whole, |(.., own)| own)
                .by_fold[fold]
        });
        let fits = estimates.iter().map(
            |&(
                options,
                count,
                Estimate {
                    temperature,
                    interval,
                    ..
                },
            )| {
                BandFit {
                    options,
                    temperature,
                    interval,
                    count,
                }
            },
        );
        self.gains(plain, &banded)
            .is_clearly_positive()
            .then(|| (fits.collect(), banded))
    }
}

impl Estimate {
    fn new(reads: &[&Read], curves: &Sums) -> Self {
        let rough = curve::minimum(&curves.total());
        let [interval] = curves.intervals(|values| [curve::minimum(values)]);
        Self {
            temperature: if is_bound(rough) {
                rough
            } else {
                curve::polish(reads, rough)
            },
            by_fold: curves
                .by_fold()
                .iter()
                .map(|[_, others]| curve::minimum(others))
                .collect(),
            interval,
        }
    }
}

/// Fits the reads at the indices `taken`.
pub fn fit(
    all: &[Read],
    taken: &[usize],
    kind: Subject,
    attention_mode: AttentionMode,
    shipped: &Calibration,
    options: FitOptions,
) -> Fit {
    let reads = Vec::from_iter(taken.iter().map(|&at| &all[at]));
    let slice = Slice {
        groups: Groups::of(reads.iter().copied()),
        reads,
    };
    let (count, groups, temperatures) = (
        slice.reads.len(),
        slice.groups.count,
        shipped.for_mode(attention_mode),
    );
    let previous = if let Subject::Text(kind) = kind {
        temperatures.of_type(kind)
    } else {
        temperatures.image.unwrap_or(temperatures.choice)
    };
    let (curves, (coldest, hottest)) = (slice.curves(|_| true), TEMPERATURE_RANGE.into_inner());
    let whole = Estimate::new(&slice.reads, &curves);
    let kept = match whole.temperature {
        _ if count < MIN_QUESTIONS => Some(format!(
            "{count} questions are too few; label at least {MIN_QUESTIONS}"
        )),
        _ if groups < MIN_GROUPS => Some(format!(
            "{groups} groups of rows are too few; label at least {MIN_GROUPS} that are independent"
        )),
        best if best == hottest => Some(format!(
            "the fit ran to {hottest}: the model is no better than chance on these rows"
        )),
        best if best == coldest => Some(format!(
            "the fit ran to {coldest}: the model makes no real error on these rows"
        )),
        _ => None,
    };
    let nll_before = curve::mean_loss(&slice.reads, |read| read.temperature(shipped));
    let unchanged = Fit {
        kind,
        attention_mode,
        temperature: previous,
        interval: if groups < MIN_GROUPS {
            [coldest, hottest]
        } else {
            whole.interval
        },
        count,
        groups,
        left_out: 0,
        previous,
        nll_before,
        nll_after: nll_before,
        out_of_fold: None,
        bands: Vec::new(),
        verdict: Verdict::Keep,
        reason: kept.clone().unwrap_or_default(),
        kept,
        curve: curves
            .total()
            .iter()
            .map(|total| total / count as f64)
            .collect(),
        held_out: Vec::new(),
    };
    if unchanged.kept.is_some() {
        return unchanged;
    }

    let (as_shipped, plain) = (
        slice.assign(|read, _| read.temperature(shipped)),
        slice.assign(|_, fold| whole.by_fold[fold]),
    );
    let banded = (!options.no_bands && kind != Subject::Image)
        .then(|| slice.bands(&whole, &plain))
        .flatten();
    let (bands, held_out) = banded.unwrap_or((Vec::new(), plain));
    let (gains, [low, high]) = (slice.gains(&as_shipped, &held_out), whole.interval);
    let is_one_for_one = bands.is_empty()
        && as_shipped
            .iter()
            .all(|&temperature| temperature == as_shipped[0]);
    let (verdict, reason) = match is_one_for_one {
        true if (low..=high).contains(&as_shipped[0]) => {
            (Verdict::Keep, "the shipped value is inside the interval")
        }
        true if gains.total()[0] > 0.0 => (
            Verdict::Refit,
            "the shipped value is outside the interval, and the fit wins out of fold",
        ),
        false if gains.is_clearly_positive() => (
            Verdict::Refit,
            "the fit wins out of fold by more than its standard error",
        ),
        _ => (Verdict::Keep, "the gain out of fold is noise"),
    };
    let fitted = |read: &Read| {
        let band = bands.iter().find(
            |BandFit {
                 options: [fewest, most],
                 ..
             }| (*fewest..=*most).contains(&read.options.len()),
        );
        band.map_or(whole.temperature, |band| band.temperature)
    };
    Fit {
        temperature: whole.temperature,
        nll_after: curve::mean_loss(&slice.reads, fitted),
        out_of_fold: Some(OutOfFold {
            shipped: slice.scores(&as_shipped),
            refit: slice.scores(&held_out),
        }),
        held_out: taken.iter().copied().zip(held_out).collect(),
        reason: reason.into(),
        bands,
        verdict,
        ..unchanged
    }
}
