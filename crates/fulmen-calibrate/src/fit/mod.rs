//! One temperature for each question type and attention mode, by least NLL, and whether it is worth changing.

pub(crate) mod curve;
mod slice;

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
        formatter.write_str(if let Self::Text(kind) = self { kind.name() } else { "image" })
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
pub fn calibrate(reads: &Reads, options: FitOptions) -> Result<(Calibration, Vec<Fit>), CalibrateError> {
    let mut slices: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    // A question with one option says nothing about a temperature.
    for (at, read) in reads.reads.iter().enumerate().filter(|(_, read)| read.options.len() > 1) {
        let subject = if read.image { Subject::Image } else { Subject::Text(read.kind) };
        slices.entry((read.attention_mode, subject)).or_default().push(at);
    }
    if slices.is_empty() {
        return Err(CalibrateError::NothingFitted("no question has two options".into()));
    }
    let mut calibration = reads.calibration();
    let fits = Vec::from_iter(slices.into_iter().map(|((mode, subject), all)| {
        let fit = slice::fit(&reads.reads, &usable(&reads.reads, &all), subject, mode, &calibration, options);
        Fit { left_out: all.len() - fit.count, ..fit }
    }));
    let reasons = fits.iter().map(|fit| Some(format!("{}: {}", fit.kind, fit.kept.as_ref()?)));
    if let Some(reasons) = reasons.collect::<Option<Vec<_>>>() {
        return Err(CalibrateError::NothingFitted(reasons.join("; ")));
    }
    // Two-way first: where it has no values of its own, it starts from the one-way ones as they were.
    for fit in fits
        .iter()
        .rev()
        .filter(|fit| fit.verdict == Verdict::Refit || (options.always_refit && fit.kept.is_none()))
    {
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

/// Floors and rounding strike by the model's own confidence and never by the label, so leaving those reads out biases no fit.
fn usable(reads: &[Read], all: &[usize]) -> Vec<usize> {
    let up_to = |worst| Vec::from_iter(all.iter().copied().filter(|&at| reads[at].flaw <= Some(worst)));
    Some(up_to(Flaw::Rounded)).filter(|sound| !sound.is_empty()).unwrap_or_else(|| up_to(Flaw::Averaged))
}
