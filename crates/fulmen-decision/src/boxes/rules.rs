//! A contract's `[box]`. Where H2O's `serve_config.json` has a key, it is the same here.

use serde::{Deserialize, Serialize};

use crate::TEMPERATURE_RANGE;

/// How a model is asked for a box. `docs/contracts.md` explains each key.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct BoxRules {
    pub enabled: bool,
    pub(crate) reads_request_one_way: bool,
    pub(crate) convention: Convention,
    pub(crate) confidence: Confidence,
    pub(crate) generation_calibration: Line,
    pub(crate) generation_temperature: f64,
    pub(crate) top_logprobs: usize,
    pub(crate) presence: bool,
    pub(crate) temperature: f64,
    pub(crate) system: String,
    pub(crate) request: String,
    pub(crate) presence_question: String,
    pub(crate) tightness_question: String,
}

/// The order of a box's numbers.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Convention {
    Qwen1000,
    GemmaY1x1,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Confidence {
    /// From the probabilities of the box's digits.
    Generation,
    /// From a yes/no question about the image with the box drawn on it.
    Tightness,
}

/// `a · x + b`
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Line {
    pub a: f64,
    pub b: f64,
}

impl Convention {
    /// The answer, up to its first number.
    pub fn opening(self) -> &'static str {
        if self == Self::Qwen1000 {
            r#"{"bbox_2d": ["#
        } else {
            r#"{"box_2d": ["#
        }
    }

    /// The line that tells the model the format, in H2O's words; see NOTICE.
    pub fn format(self) -> String {
        let (numbers, sides) = if self == Self::Qwen1000 {
            ("x1, y1, x2, y2", "width and height")
        } else {
            ("y1, x1, y2, x2", "height and width")
        };
        format!(
            "Format: {}{numbers}]}} where the coordinates are integers from 0 to 1000, relative to the image {sides}.",
            self.opening()
        )
    }
}

impl BoxRules {
    pub(crate) fn validate(&self) -> Result<(), String> {
        let (Line { a, b }, (low, high)) =
            (self.generation_calibration, TEMPERATURE_RANGE.into_inner());
        if ![self.temperature, self.generation_temperature]
            .iter()
            .all(|value| TEMPERATURE_RANGE.contains(value))
        {
            return Err(format!(
                "the temperatures under box must be from {low} to {high}"
            ));
        }
        if !(a.is_finite() && b.is_finite()) || self.top_logprobs == 0 {
            return Err(
                "box.generation_calibration must be finite, and box.top_logprobs above 0".into(),
            );
        }
        Ok(())
    }
}
