//! Temperatures by attention mode and question type, and the yes/no floor.

use std::ops::RangeInclusive;
use std::path::Path;

use fulmen_formats::FormatError;
use fulmen_formats::stored::{MadeFrom, Stored};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::{AttentionMode, QuestionType};

/// The temperatures that H2O's server accepts.
pub const TEMPERATURE_RANGE: RangeInclusive<f64> = 0.05..=20.0;
/// The floor of H2O's benchmark profiles: just over what JevBench counts as an answer.
pub const USUAL_NOUL_FLOOR: f64 = 0.801;

/// A temperature for the questions of one type whose option count lies in a range.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Band {
    #[serde(rename = "type")]
    pub kind: QuestionType,
    /// The fewest and the most options, both included.
    pub options: [usize; 2],
    pub temperature: f64,
}

impl Band {
    /// The option counts that llama-server can give a temperature of their own.
    pub const RANGES: [[usize; 2]; 4] = [[1, 2], [3, 5], [6, 10], [11, 255]];
}

/// The calibration of one attention mode.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Temperatures {
    pub choice: f64,
    pub noul: f64,
    pub score: f64,
    /// For every question of a request with an image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<f64>,
    /// A yes/no answer less sure than this is reported as this sure; 0 is off.
    #[serde(default)]
    pub noul_floor: f64,
    /// These win over the type's own temperature.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bands: Vec<Band>,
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

    /// The temperature for a text question with this many options.
    pub fn of(&self, kind: QuestionType, options: usize) -> f64 {
        let covers = |band: &&Band| {
            band.kind == kind && (band.options[0]..=band.options[1]).contains(&options)
        };
        self.bands
            .iter()
            .find(covers)
            .map_or(self.of_type(kind), |band| band.temperature)
    }

    /// Gives all questions of a type one temperature.
    pub fn set(&mut self, kind: QuestionType, temperature: f64) {
        self.bands.retain(|band| band.kind != kind);
        self.change(kind, |_| temperature);
    }

    /// Changes a type's temperature, and those of its bands.
    pub fn change(&mut self, kind: QuestionType, change: impl Fn(f64) -> f64) {
        let own = match kind {
            QuestionType::Choice => &mut self.choice,
            QuestionType::Noul => &mut self.noul,
            QuestionType::Score => &mut self.score,
        };
        let bands = self
            .bands
            .iter_mut()
            .filter(|band| band.kind == kind)
            .map(|band| &mut band.temperature);
        bands
            .chain([own])
            .for_each(|temperature| *temperature = change(*temperature));
    }

    /// Each type's own temperature, by its name.
    pub fn by_type(&self) -> IndexMap<String, f64> {
        QuestionType::ALL
            .into_iter()
            .map(|kind| (kind.name().into(), self.of_type(kind)))
            .collect()
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let by_type = QuestionType::ALL.map(|kind| (kind.name(), self.of_type(kind)));
        let by_band = self
            .bands
            .iter()
            .map(|band| (band.kind.name(), band.temperature));
        for (name, temperature) in by_type
            .into_iter()
            .chain(self.image.map(|t| ("image", t)))
            .chain(by_band)
        {
            if !TEMPERATURE_RANGE.contains(&temperature) {
                let (low, high) = TEMPERATURE_RANGE.into_inner();
                return Err(format!(
                    "the {name} temperature is {temperature}; it must be from {low} to {high}"
                ));
            }
        }
        match self.noul_floor {
            floor if floor == 0.0 || (floor > 0.5 && floor < 1.0) => Ok(()),
            floor => Err(format!(
                "noul_floor is {floor}; it must be 0, or between 0.5 and 1"
            )),
        }
    }
}

/// What turns a model's logits into probabilities. The default is temperature 1 without a floor.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Calibration {
    /// For one-way reads.
    pub causal: Temperatures,
    /// For two-way reads; without it, they use the one-way values.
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
    const VERSION: u64 = 1;
}

impl Calibration {
    /// Reads and validates a calibration file.
    pub fn open(path: &Path) -> Result<Self, FormatError> {
        let calibration = Self::load(path)?;
        calibration.validate(path)?;
        Ok(calibration)
    }

    /// Checks the ranges of values that were read from `path`.
    pub fn validate(&self, path: &Path) -> Result<(), FormatError> {
        let mut modes = std::iter::once(&self.causal).chain(&self.bidirectional);
        modes
            .try_for_each(Temperatures::validate)
            .map_err(|reason| FormatError::invalid(path, reason))
    }

    /// The values for reads in `mode`.
    pub fn for_mode(&self, mode: AttentionMode) -> &Temperatures {
        match (mode, &self.bidirectional) {
            (AttentionMode::Bidirectional, Some(two_way)) => two_way,
            _ => &self.causal,
        }
    }

    /// The values for reads in `mode`, to change without touching the other mode's.
    pub fn for_mode_mut(&mut self, mode: AttentionMode) -> &mut Temperatures {
        match mode {
            AttentionMode::Causal => &mut self.causal,
            AttentionMode::Bidirectional => self
                .bidirectional
                .get_or_insert_with(|| self.causal.clone()),
        }
    }
}
