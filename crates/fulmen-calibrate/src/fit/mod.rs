//! One temperature for each question type and attention mode, by least NLL, and whether it is worth changing.

pub(crate) mod curve;
mod slice;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use fulmen_data::{Flaw, Read, Reads};
use fulmen_decision::{AttentionMode, Band, Calibration, QuestionType};
use serde::{Deserialize, Serialize, Serializer};

use crate::{CalibrateError, Metrics};

/// The questions that share a temperature.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Subject {
    /// Those of one type, about text.
    Text(QuestionType),
    /// All those of a request with an image.
    Image,
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if let Self::Text(kind) = self {
            kind.name()
        } else {
            "image"
        })
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What to do about the shipped temperature.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Verdict {
    Keep,
    Refit,
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// How temperatures are chosen.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FitOptions {
    /// One temperature for a type, even where bands would win.
    pub no_bands: bool,
    /// Takes every fitted temperature, whatever its verdict.
    pub always_refit: bool,
}

/// The result for one question type in one attention mode. docs/calibration.md explains each field.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Fit {
    #[serde(rename = "type")]
    pub kind: Subject,
    pub attention_mode: AttentionMode,
    /// The fitted temperature, or the previous one if none could be fitted.
    pub temperature: f64,
    pub interval: [f64; 2],
    pub count: usize,
    pub groups: usize,
    pub left_out: usize,
    pub previous: f64,
    pub nll_before: f64,
    pub nll_after: f64,
    pub out_of_fold: Option<OutOfFold>,
    pub bands: Vec<BandFit>,
    pub verdict: Verdict,
    pub reason: String,
    /// Why no temperature could be fitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<String>,
    /// The mean NLL at the curve's nodes.
    #[serde(skip)]
    pub(crate) curve: Vec<f64>,
    /// The index of each read that was fitted, and the temperature that the other folds give it.
    #[serde(skip)]
    pub(crate) held_out: Vec<(usize, f64)>,
}

/// Scores against soft labels where there are some.
#[derive(Clone, Debug, Serialize)]
pub struct OutOfFold {
    pub shipped: Metrics,
    pub refit: Metrics,
}

/// The temperature of the questions whose option count lies in a range.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct BandFit {
    pub options: [usize; 2],
    pub temperature: f64,
    pub interval: [f64; 2],
    pub count: usize,
}

/// Refits the calibration in the reads' header. Whatever the reads give no cause to change stays as it was.
pub fn calibrate(
    reads: &Reads,
    options: FitOptions,
) -> Result<(Calibration, Vec<Fit>), CalibrateError> {
    let mut slices: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    // A question with one option says nothing about a temperature.
    for (at, read) in reads
        .reads
        .iter()
        .enumerate()
        .filter(|(_, read)| read.options.len() > 1)
    {
        let subject = if read.image {
            Subject::Image
        } else {
            Subject::Text(read.kind)
        };
        slices
            .entry((read.attention_mode, subject))
            .or_default()
            .push(at);
    }
    if slices.is_empty() {
        return Err(CalibrateError::NothingFitted(
            "no question has two options".into(),
        ));
    }
    let (mut calibration, fitted) = (reads.calibration(), without_rounded_options(&reads.reads));
    let fits = Vec::from_iter(slices.into_iter().map(|((mode, subject), all)| {
        let fit = slice::fit(
            &fitted,
            &usable(&fitted, &all),
            subject,
            mode,
            &calibration,
            options,
        );
        Fit {
            left_out: all.len() - fit.count,
            ..fit
        }
    }));
    let reasons = fits
        .iter()
        .map(|fit| Some(format!("{}: {}", fit.kind, fit.kept.as_ref()?)));
    if let Some(reasons) = reasons.collect::<Option<Vec<_>>>() {
        return Err(CalibrateError::NothingFitted(reasons.join("; ")));
    }
    let is_taken =
        |fit: &&Fit| fit.verdict == Verdict::Refit || (options.always_refit && fit.kept.is_none());
    // Two-way reads and images borrow what they lack, so what was kept is pinned before its lender changes.
    for fit in fits
        .iter()
        .rev()
        .filter(|_| fits.iter().any(|fit| is_taken(&fit)))
    {
        let own = calibration.for_mode_mut(fit.attention_mode);
        let is_uniform = own.bands.is_empty()
            && own
                .by_type()
                .values()
                .all(|&temperature| temperature == fit.previous);
        own.image = own
            .image
            .or((fit.kind == Subject::Image).then_some(if is_uniform {
                fit.previous
            } else {
                fit.temperature
            }));
    }
    for fit in fits.iter().filter(is_taken) {
        let temperatures = calibration.for_mode_mut(fit.attention_mode);
        let Subject::Text(kind) = fit.kind else {
            temperatures.image = Some(fit.temperature);
            continue;
        };
        temperatures.set(kind, fit.temperature);
        temperatures.bands.extend(fit.bands.iter().map(|band| Band {
            kind,
            options: band.options,
            temperature: band.temperature,
        }));
    }
    calibration.made_from = reads.header.made_from.clone();
    calibration.fits = fits.iter().map(|fit| serde_json::json!(fit)).collect();
    Ok((calibration, fits))
}

/// An option that was rounded to 0 has no known logit. The others' odds do not depend on it, so such a read is
/// fitted as a choice among those, and is of no use if its answer is not one of them.
fn without_rounded_options(reads: &[Read]) -> Cow<'_, [Read]> {
    const OUT_OF_REACH: f64 = 1e4;

    let mut reads = Cow::Borrowed(reads);
    for at in Vec::from_iter((0..reads.len()).filter(|&at| reads[at].flaw == Some(Flaw::Rounded))) {
        let read = &mut reads.to_mut()[at];
        let zero = read.logits.iter().copied().fold(f64::INFINITY, f64::min);
        let known = Vec::from_iter((0..read.logits.len()).map(|option| {
            if read.logits[option] > zero {
                read.share(option)
            } else {
                0.0
            }
        }));
        match known.iter().sum::<f64>() {
            0.0 => read.flaw = Some(Flaw::Saturated),
            total => read.target = Some(known.iter().map(|share| share / total).collect()),
        }
        read.logits
            .iter_mut()
            .filter(|logit| **logit == zero)
            .for_each(|logit| *logit -= OUT_OF_REACH);
    }
    reads
}

/// Floors and rounding strike by the model's own confidence and never by the label, so leaving those reads out biases no fit.
fn usable(reads: &[Read], all: &[usize]) -> Vec<usize> {
    let up_to = |worst| {
        Vec::from_iter(
            all.iter()
                .copied()
                .filter(|&at| reads[at].flaw <= Some(worst)),
        )
    };
    Some(up_to(Flaw::Rounded))
        .filter(|sound| !sound.is_empty())
        .unwrap_or_else(|| up_to(Flaw::Averaged))
}
