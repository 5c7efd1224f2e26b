//! A model's calibration as it is stored: softmax temperatures, the yes/no floor, the values of
//! recurring questions, and thresholds.
//!
//! [`QuestionCalibrator`](crate::QuestionCalibrator) applies these values to a question's logits.
//!
//! A *band* is a range of option counts, such as 3 to 5, that has a temperature of its own.

use std::ops::RangeInclusive;
use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::identity::ModelIdentity;
use fulmen_formats::stored::{MadeFrom, Stored};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::attention::AttentionMode;
use crate::by_type::ByType;
use crate::question::QuestionType;
use crate::recurring::{AutomationThreshold, MAX_BIAS, QuestionValues};

pub(crate) const MIN_TEMPERATURE: f64 = 0.05;
pub(crate) const MAX_TEMPERATURE: f64 = 20.0;

/// The temperatures that H2O's server accepts.
pub const TEMPERATURE_RANGE: RangeInclusive<f64> = MIN_TEMPERATURE..=MAX_TEMPERATURE;

/// The yes/no floor of H2O's benchmark profiles. The value is just over 0.8, the least confidence
/// at which JevBench counts a yes/no answer.
pub const BENCHMARK_NOUL_FLOOR: f64 = 0.801;

/// A value of a calibration that is out of range.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CalibrationRangeError {
    /// `name` is a question type's name, or `image`.
    #[error(
        "the {name} temperature is {found}; it must be from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}"
    )]
    Temperature { name: &'static str, found: f64 },
    #[error("noul_floor is {found}; it must be 0, or between 0.5 and 1")]
    NoulFloor { found: f64 },
    #[error(
        "question {question:?} has a bias for {option:?}; a bias must be for one of the question's \
         options, and from -{MAX_BIAS} to {MAX_BIAS}"
    )]
    Bias {
        question: Box<str>,
        option: Box<str>,
    },
    #[error("a threshold or its accuracy is {found}; it must be from 0 to 1")]
    Threshold { found: f64 },
}

/// A temperature for the questions of one type whose option count lies in a range.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct TemperatureBand {
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The fewest and the most options, both included.
    pub options: [usize; 2],
    pub temperature: f64,
}

impl TemperatureBand {
    /// The ranges of option counts that llama-server can give a temperature of their own.
    pub const RANGES: [[usize; 2]; 4] = [[1, 2], [3, 5], [6, 10], [11, 255]];

    pub(crate) fn covers(&self, kind: QuestionType, option_count: usize) -> bool {
        let [fewest, most] = self.options;
        self.kind == kind && (fewest..=most).contains(&option_count)
    }
}

/// The calibration of one attention mode.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Temperatures {
    pub choice: f64,
    pub noul: f64,
    pub score: f64,
    /// The temperature for every question of a request that has an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<f64>,
    /// The least probability that is reported for the likelier side of a yes/no answer. 0 turns the
    /// floor off.
    #[serde(default)]
    pub noul_floor: f64,
    /// A band's temperature replaces its type's for the questions that the band covers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bands: Vec<TemperatureBand>,
    /// The recurring questions that have values of their own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub questions: Vec<QuestionValues>,
    /// The thresholds above which answers are automated.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub thresholds: Vec<AutomationThreshold>,
}

impl Default for Temperatures {
    fn default() -> Self {
        Self {
            choice: 1.0,
            noul: 1.0,
            score: 1.0,
            image: None,
            noul_floor: 0.0,
            bands: Vec::new(),
            questions: Vec::new(),
            thresholds: Vec::new(),
        }
    }
}

impl Temperatures {
    /// The type's own temperature, whatever the bands say.
    pub fn of_type(&self, kind: QuestionType) -> f64 {
        match kind {
            QuestionType::Choice => self.choice,
            QuestionType::Noul => self.noul,
            QuestionType::Score => self.score,
        }
    }

    /// Sets a type's temperature, and removes its bands. Recurring questions keep their own.
    pub fn set(&mut self, kind: QuestionType, temperature: f64) {
        self.bands.retain(|band| band.kind != kind);
        self.change(kind, |_| temperature);
    }

    /// Applies `change` to a type's own temperature and to the temperatures of its bands.
    pub fn change(&mut self, kind: QuestionType, change: impl Fn(f64) -> f64) {
        for band in &mut self.bands {
            if band.kind == kind {
                band.temperature = change(band.temperature);
            }
        }
        let temperature = match kind {
            QuestionType::Choice => &mut self.choice,
            QuestionType::Noul => &mut self.noul,
            QuestionType::Score => &mut self.score,
        };
        *temperature = change(*temperature);
    }

    /// Each type's own temperature, keyed by the type's name.
    pub fn by_type(&self) -> IndexMap<String, f64> {
        QuestionType::ALL
            .into_iter()
            .map(|kind| (kind.name().to_owned(), self.of_type(kind)))
            .collect()
    }

    /// Whether there are only values that version 1 of the stored formats has a place for.
    pub fn fits_version_1(&self) -> bool {
        self.questions.is_empty() && self.thresholds.is_empty()
    }

    fn validate(&self) -> Result<(), CalibrationRangeError> {
        for values in &self.questions {
            values.validate()?;
        }
        for threshold in &self.thresholds {
            threshold.validate()?;
        }
        for kind in QuestionType::ALL {
            check_temperature(kind.name(), self.of_type(kind))?;
        }
        if let Some(temperature) = self.image {
            check_temperature("image", temperature)?;
        }
        for band in &self.bands {
            check_temperature(band.kind.name(), band.temperature)?;
        }
        let floor = self.noul_floor;
        if floor == 0.0 || (floor > 0.5 && floor < 1.0) {
            Ok(())
        } else {
            Err(CalibrationRangeError::NoulFloor { found: floor })
        }
    }
}

pub(crate) fn check_temperature(
    name: &'static str,
    found: f64,
) -> Result<(), CalibrationRangeError> {
    if TEMPERATURE_RANGE.contains(&found) {
        Ok(())
    } else {
        Err(CalibrationRangeError::Temperature { name, found })
    }
}

/// The temperatures and the floor that a profile or a request uses in place of the calibration's.
/// `None` keeps the calibration's value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CalibrationOverrides {
    /// A type's temperature also replaces those of the type's bands and recurring questions.
    pub temperatures: ByType<Option<f64>>,
    /// The temperature for requests that have an image.
    pub image: Option<f64>,
    /// The yes/no floor, which `Some(0.0)` turns off.
    pub noul_floor: Option<f64>,
}

impl CalibrationOverrides {
    /// Returns `calibrated` with these values written over its own.
    pub fn apply(self, mut calibrated: Temperatures) -> Temperatures {
        for (kind, temperature) in self.temperatures.iter() {
            if let Some(temperature) = *temperature {
                calibrated.set(kind, temperature);
                for own in &mut calibrated.questions {
                    if own.question.kind == kind {
                        own.temperature = temperature;
                    }
                }
            }
        }
        calibrated.image = self.image.or(calibrated.image);
        calibrated.noul_floor = self.noul_floor.unwrap_or(calibrated.noul_floor);
        calibrated
    }

    pub(crate) fn validate(self) -> Result<(), CalibrationRangeError> {
        self.apply(Temperatures::default()).validate()
    }
}

/// What turns a model's logits into probabilities. The default is temperature 1 without a floor.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// The values for one-way reads.
    pub causal: Temperatures,
    /// The values for two-way reads. If there are none, two-way reads use the one-way values.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bidirectional: Option<Temperatures>,
    /// What the temperatures were fitted on.
    #[serde(default, skip_serializing_if = "MadeFrom::is_empty")]
    pub made_from: MadeFrom,
    /// The report of each fit, for people to read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fits: Vec<serde_json::Value>,
}

impl Stored for Calibration {
    const FORMAT: &str = "fulmen-calibration";
    /// Version 2 adds `questions` and `thresholds`.
    const VERSION: u64 = 2;

    fn version(&self) -> u64 {
        if self.modes().all(Temperatures::fits_version_1) {
            1
        } else {
            Self::VERSION
        }
    }
}

impl Calibration {
    /// The key of `made_from` that names the format to which weights were converted on loading.
    pub const WEIGHTS_FORMAT_KEY: &str = "weights_format";

    /// Whether the calibration says which model it was fitted on.
    pub fn names_a_model(&self) -> bool {
        ModelIdentity::recorded_in(&self.made_from).names_a_model()
    }

    /// Whether reads with the provenance `made_from` are of the weights that this calibration was
    /// fitted on, as far as both say.
    pub fn is_of_same_weights(&self, made_from: &MadeFrom) -> bool {
        let fitted_on = ModelIdentity::recorded_in(&self.made_from);
        let read_with = ModelIdentity::recorded_in(made_from);
        let is_other_model = fitted_on.names_a_model()
            && read_with.names_a_model()
            && read_with.difference(&fitted_on).is_some();
        let key = Self::WEIGHTS_FORMAT_KEY;
        !is_other_model && self.made_from.get(key) == made_from.get(key)
    }

    /// Reads and validates a calibration file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let calibration = Self::load(path)?;
        calibration.validate(path)?;
        Ok(calibration)
    }

    /// Checks that every value is in range. An error names `path` as the values' file.
    pub fn validate(&self, path: &Path) -> Result<(), FormatError> {
        let invalid = |error: CalibrationRangeError| FormatError::invalid(path, error);
        self.causal.validate().map_err(invalid)?;
        if let Some(two_way) = &self.bidirectional {
            two_way.validate().map_err(invalid)?;
        }
        Ok(())
    }

    /// The same calibration for a model's files, which get shared. Its provenance names no server
    /// and no path.
    pub fn without_locations(mut self) -> Self {
        self.made_from
            .retain(|_, value| !fulmen_formats::privacy::is_location(value));
        self
    }

    /// The values of each attention mode that has its own.
    pub fn modes(&self) -> impl Iterator<Item = &Temperatures> {
        std::iter::once(&self.causal).chain(&self.bidirectional)
    }

    /// Like [`modes`](Self::modes), to change the values.
    pub fn modes_mut(&mut self) -> impl Iterator<Item = &mut Temperatures> {
        std::iter::once(&mut self.causal).chain(&mut self.bidirectional)
    }

    /// The promises of both attention modes. If there are any, answers have the field `automate`.
    pub fn promises(&self) -> impl Iterator<Item = &AutomationThreshold> {
        self.modes().flat_map(|values| &values.thresholds)
    }

    /// Whether some threshold can automate an answer.
    pub fn automates(&self) -> bool {
        self.promises().any(|promise| promise.threshold.is_some())
    }

    /// Stops every promise from automating, for a model on which they were not tested.
    pub fn withdraw_thresholds(&mut self) {
        for promise in self.modes_mut().flat_map(|values| &mut values.thresholds) {
            promise.threshold = None;
        }
    }

    /// The same calibration with only what holds for a whole type, as other servers apply it.
    pub fn without_questions(mut self) -> Self {
        for values in self.modes_mut() {
            values.questions.clear();
            values.thresholds.clear();
        }
        self
    }

    /// The values for reads in `mode`.
    pub fn for_mode(&self, mode: AttentionMode) -> &Temperatures {
        match (mode, &self.bidirectional) {
            (AttentionMode::Bidirectional, Some(two_way)) => two_way,
            _ => &self.causal,
        }
    }

    /// The values for reads in `mode`, to change. If two-way reads have no values of their own,
    /// they first get a copy of the one-way values, so that the one-way values stay as they are.
    pub fn for_mode_mut(&mut self, mode: AttentionMode) -> &mut Temperatures {
        match mode {
            AttentionMode::Causal => &mut self.causal,
            AttentionMode::Bidirectional => {
                // The one-way thresholds were not tested on two-way reads.
                self.bidirectional.get_or_insert_with(|| Temperatures {
                    thresholds: Vec::new(),
                    ..self.causal.clone()
                })
            }
        }
    }
}
