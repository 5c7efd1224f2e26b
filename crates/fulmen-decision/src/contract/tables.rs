//! The optional tables of a contract: `[images]`, `[box]` and `[reasoning]`.
//!
//! Where H2O's `serve_config.json` has a key for boxes, the key has the same name here.
//!
//! A box comes with up to two yes/no questions: *presence* asks whether the target is in the image,
//! and *tightness* asks whether the box fits the target closely.

use serde::{Deserialize, Serialize};

use crate::calibration::{MAX_TEMPERATURE, MIN_TEMPERATURE, TEMPERATURE_RANGE};

/// A contract's `[images]`: how an image appears in a prompt.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ImageRules {
    /// Three control tokens: the one before an image, the one that is repeated for each of the
    /// image's embeddings, and the one after the image.
    pub marker: [String; 3],
    /// The most tokens for one image.
    pub tokens: usize,
}

/// A contract's `[reasoning]`: how the model is asked for an analysis before it answers.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReasoningRules {
    /// The system prompt while the analysis is generated.
    pub system: String,
    /// The text that is appended to the user's turn to ask for the analysis.
    pub request: String,
    /// The texts before and after the analysis, at the end of the user's turn, in the prompt that
    /// asks for the answer.
    pub around_analysis: [String; 2],
    /// The control tokens that end an analysis, besides the one that ends a turn.
    pub stop: Vec<String>,
}

/// A contract's `[box]`: how the model is asked for a box. `docs/contracts.md` explains each key.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct BoxRules {
    pub enabled: bool,
    /// Whether a box question makes the request's other questions one-way too.
    pub(crate) reads_request_one_way: bool,
    pub(crate) convention: BoxConvention,
    pub(crate) confidence: BoxConfidence,
    /// Turns the probability of the generated coordinates into a confidence.
    pub(crate) generation_calibration: PlattScaling,
    /// The temperature for the probability of the generated coordinates.
    pub(crate) generation_temperature: f64,
    /// How many of the likeliest tokens that probability is normalized over.
    pub(crate) top_logprobs: usize,
    /// Whether the model is asked `presence_question`.
    pub(crate) presence: bool,
    /// The temperature for the two yes/no questions.
    pub(crate) temperature: f64,
    /// The system prompt while the box is generated.
    pub(crate) system: String,
    /// The text that follows the question's instructions to ask for the box.
    pub(crate) request: String,
    /// Asks whether `{target}` is in the image.
    pub(crate) presence_question: String,
    /// Asks whether the box that is drawn on the image fits `{target}`.
    pub(crate) tightness_question: String,
}

/// The JSON key and the order of the coordinates with which a model writes a box.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum BoxConvention {
    /// `{"bbox_2d": [x1, y1, x2, y2]}`
    Qwen1000,
    /// `{"box_2d": [y1, x1, y2, x2]}`
    GemmaY1x1,
}

/// Where a box's confidence comes from.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BoxConfidence {
    /// From the probabilities of the box's digits.
    Generation,
    /// From a yes/no question about the image with the box drawn on it.
    Tightness,
}

/// Maps a probability `p` to `sigmoid(a * logit(p) + b)`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct PlattScaling {
    pub a: f64,
    pub b: f64,
}

/// A value under `[box]` that is out of range.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BoxRulesError {
    #[error("the temperatures under box must be from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}")]
    Temperature,
    #[error("box.generation_calibration must be finite, and box.top_logprobs above 0")]
    GenerationConfidence,
}

impl BoxConvention {
    /// The text of a box up to its first coordinate.
    pub fn answer_prefix(self) -> &'static str {
        match self {
            Self::Qwen1000 => r#"{"bbox_2d": ["#,
            Self::GemmaY1x1 => r#"{"box_2d": ["#,
        }
    }

    /// The line that tells the model the format, in H2O's words; see NOTICE.
    pub fn format_instruction(self) -> String {
        let prefix = self.answer_prefix();
        let (coordinates, sides) = match self {
            Self::Qwen1000 => ("x1, y1, x2, y2", "width and height"),
            Self::GemmaY1x1 => ("y1, x1, y2, x2", "height and width"),
        };
        format!(
            "Format: {prefix}{coordinates}]}} where the coordinates are integers from 0 to 1000, \
             relative to the image {sides}."
        )
    }
}

impl BoxRules {
    pub(crate) fn validate(&self) -> Result<(), BoxRulesError> {
        if !TEMPERATURE_RANGE.contains(&self.temperature)
            || !TEMPERATURE_RANGE.contains(&self.generation_temperature)
        {
            return Err(BoxRulesError::Temperature);
        }
        let scaling = self.generation_calibration;
        if !scaling.a.is_finite() || !scaling.b.is_finite() || self.top_logprobs == 0 {
            return Err(BoxRulesError::GenerationConfidence);
        }
        Ok(())
    }
}
