//! The options and the results of a temperature fit.
//!
//! A fit's *verdict* says whether to adopt its temperature. A read's *out-of-fold* temperature is
//! fitted without the cross-validation fold that holds the read.

use std::fmt;

use fulmen_data::Read;
use fulmen_decision::{AttentionMode, QuestionType};
use serde::{Deserialize, Serialize, Serializer};

use super::curve::NllCurve;
use crate::automation::TargetAccuracy;
use crate::metrics::Metrics;
use crate::report::type_name;

/// A class of questions that share one temperature.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum FitSubject {
    /// The questions of one type, in requests without images.
    Text(QuestionType),
    /// The questions of all types, in requests with an image.
    Image,
}

impl FitSubject {
    pub(super) fn of(read: &Read) -> Self {
        if read.image {
            Self::Image
        } else {
            Self::Text(read.kind)
        }
    }

    pub(crate) fn name_for_people(self) -> &'static str {
        match self {
            Self::Text(kind) => type_name(kind),
            Self::Image => "image",
        }
    }
}

impl fmt::Display for FitSubject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(kind) => formatter.write_str(kind.name()),
            Self::Image => formatter.write_str("image"),
        }
    }
}

impl Serialize for FitSubject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// What to do with the shipped temperature, which is the one that the model came with.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FitVerdict {
    /// The reads give no evidence against the shipped temperature.
    Keep,
    /// The fitted temperature should replace the shipped one.
    Refit,
}

impl fmt::Display for FitVerdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What is fitted, and how the values are chosen.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FitOptions {
    /// Fits one temperature for each question type, even if [bands](BandFit) would fit better.
    pub no_bands: bool,
    /// Adopts every fitted temperature, whatever its verdict.
    pub always_refit: bool,
    /// Also fits a temperature and biases for each recurring question.
    pub per_question: bool,
    /// Also finds the thresholds above which answers have this accuracy.
    pub automate: Option<TargetAccuracy>,
}

/// The fit of one class of questions in one attention mode.
#[derive(Clone, Debug, Serialize)]
pub struct TemperatureFit {
    /// The questions that were fitted.
    #[serde(rename = "type")]
    pub kind: FitSubject,
    /// The attention mode in which those questions were read.
    pub attention_mode: AttentionMode,
    /// The fitted temperature, or the shipped one if the fit failed.
    pub temperature: f64,
    /// The 95% bootstrap interval of the fitted temperature.
    pub interval: [f64; 2],
    /// The number of reads that were fitted.
    pub count: usize,
    /// The number of independent groups among the fitted reads.
    pub groups: usize,
    /// The number of reads that were left out for a flaw, such as an answer that a server raised to
    /// its yes/no floor.
    pub left_out: usize,
    /// The shipped temperature.
    pub previous: f64,
    /// The mean NLL at the shipped temperatures.
    pub nll_before: f64,
    /// The mean NLL at the fitted temperatures, in sample.
    pub nll_after: f64,
    /// The cross-validated scores, unless the fit failed.
    pub out_of_fold: Option<OutOfFold>,
    /// Temperatures by option count, if they clearly beat a single temperature.
    pub bands: Vec<BandFit>,
    /// Whether the rows call for the fitted temperature. [`ChosenValue`](crate::ChosenValue) says
    /// what was taken.
    pub verdict: FitVerdict,
    /// The reason for the verdict.
    pub reason: String,
    /// If the fit failed, the reason why the shipped temperature is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<String>,
    /// The mean NLL as a function of the temperature, for the report.
    #[serde(skip)]
    pub(crate) curve: NllCurve,
    /// The out-of-fold temperature of each fitted read, for the report.
    #[serde(skip)]
    pub(crate) held_out: Vec<HeldOutRead>,
}

impl TemperatureFit {
    /// Whether a temperature could be fitted, whatever the verdict on it is.
    pub(crate) fn succeeded(&self) -> bool {
        self.kept.is_none()
    }
}

/// A read with the temperature that was fitted without its fold.
#[derive(Clone, Debug)]
pub(crate) struct HeldOutRead {
    /// The read's index among all reads.
    pub index: usize,
    pub temperature: f64,
}

/// Cross-validated scores, against soft labels where the reads have them.
#[derive(Clone, Debug, Serialize)]
pub struct OutOfFold {
    /// The scores at the shipped temperatures.
    pub shipped: Metrics,
    /// The scores when each fold gets the temperatures fitted on the other folds.
    pub refit: Metrics,
}

/// The fit of a *band*: the questions of one type whose number of options lies in a range.
#[derive(Clone, Debug, Serialize)]
pub struct BandFit {
    /// The fewest and the most options, both included.
    pub options: [usize; 2],
    /// The fitted temperature.
    pub temperature: f64,
    /// The 95% bootstrap interval of the temperature.
    pub interval: [f64; 2],
    /// The number of reads in the band.
    pub count: usize,
}
