//! The values that a refit has chosen, each beside the shipped one.
//!
//! They are read from the two calibrations, and not from the fits. So whatever has changed a value,
//! no report can say that it was kept.

mod listing;

use std::fmt;

use fulmen_decision::{AttentionMode, TemperatureBand};
use indexmap::IndexMap;
use serde::Serialize;

pub(crate) use listing::list_values;

use crate::fit::FitSubject;

/// One value of a calibration, before and after a refit.
#[derive(Clone, Debug, Serialize)]
pub struct ChosenValue {
    /// The value's name, for people.
    pub name: String,
    /// What the value is.
    pub kind: ValueKind,
    /// The type of the questions that it applies to.
    #[serde(rename = "type")]
    pub subject: FitSubject,
    /// The question's id, if the value applies to one recurring question.
    pub question: Option<String>,
    /// The attention mode that it applies to.
    pub attention_mode: AttentionMode,
    /// What the model came with.
    pub shipped: ValueSetting,
    /// What the new calibration has.
    pub chosen: ValueSetting,
    /// What has happened to the value. It is `Keep` exactly if the two settings are equal.
    pub verdict: ValueVerdict,
    /// The reason for the verdict.
    pub reason: String,
}

/// The kinds of value in a calibration.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ValueKind {
    /// The temperature of a type or of images, with any bands.
    Temperature,
    /// The yes/no floor.
    Floor,
    /// A recurring question's own temperature, with any biases.
    Question,
    /// The top probability from which answers are automated.
    Threshold,
}

/// A value as one calibration has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ValueSetting {
    /// The temperature, the floor or the threshold, or `None` if the calibration has none.
    pub value: Option<f64>,
    /// A type's temperatures for certain numbers of options.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bands: Vec<TemperatureBand>,
    /// A question's biases, by the names of its options or levels.
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    pub biases: IndexMap<String, f64>,
    /// The accuracy that a threshold promises.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
}

impl ValueSetting {
    fn of(value: Option<f64>) -> Self {
        Self {
            value,
            ..Default::default()
        }
    }

    /// The main number, or what holds in its place, for a value of this `kind`.
    pub fn text(&self, kind: ValueKind) -> String {
        match (self.value, kind) {
            (Some(value), ValueKind::Threshold) => format!("{value:.4}"),
            (Some(value), _) => format!("{value:.3}"),
            (None, ValueKind::Floor | ValueKind::Threshold) => "none".into(),
            (None, ValueKind::Temperature | ValueKind::Question) => "the type's".into(),
        }
    }

    /// A phrase for each further number.
    pub fn details(&self) -> Vec<String> {
        let mut details = Vec::new();
        for band in &self.bands {
            let [fewest, most] = band.options;
            let temperature = band.temperature;
            details.push(format!("{fewest} to {most} options {temperature:.3}"));
        }
        for (option, bias) in &self.biases {
            details.push(format!("{option} {bias:+.2}"));
        }
        if let Some(accuracy) = self.accuracy {
            details.push(format!("for an accuracy of {accuracy}"));
        }
        details
    }
}

/// What a refit has done to a value.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ValueVerdict {
    /// The value is as it was.
    Keep,
    /// The value is the fit to the rows.
    Refit,
    /// The value is the best one for the leaderboard, and not the fit.
    Tune,
    /// The value is a new floor or threshold.
    Set,
    /// The calibration no longer has the value.
    Remove,
}

impl fmt::Display for ValueVerdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
