//! A question's answer, made from the probabilities of its options.

use std::str::FromStr;

use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::bounds::Bounds;
use crate::json::JsonStyle;
use crate::probabilities::first_maximum;
use crate::question::{Question, QuestionType};

/// The formula for a score's `confidence`. H2O's server and llama-server use different ones.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ScoreConfidence {
    /// The top probability, as in H2O's server.
    Top,
    /// How closely the probability gathers around the top level, as in llama-server.
    Spread,
}

/// A name that is not that of a [`ScoreConfidence`].
#[derive(Debug, thiserror::Error)]
#[error("use top or spread")]
pub struct UnknownScoreConfidence;

impl FromStr for ScoreConfidence {
    type Err = UnknownScoreConfidence;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "top" => Ok(Self::Top),
            "spread" => Ok(Self::Spread),
            _ => Err(UnknownScoreConfidence),
        }
    }
}

impl ScoreConfidence {
    /// [`Spread`](Self::Spread) is `max(0, 1 - d / u)`, where `d` is the expected distance from the
    /// top level, and `u` is a uniform distribution's expected distance from the middle level.
    fn compute(self, probabilities: &[f64]) -> f64 {
        let top_level = first_maximum(probabilities);
        let level_count = probabilities.len();
        if self == Self::Top || level_count == 1 {
            return probabilities[top_level];
        }
        let expected_distance: f64 = probabilities
            .iter()
            .enumerate()
            .map(|(level, probability)| probability * level.abs_diff(top_level) as f64)
            .sum();
        let middle = (level_count - 1) as f64 / 2.0;
        let total_distance: f64 = (0..level_count)
            .map(|level| (level as f64 - middle).abs())
            .sum();
        let uniform_distance = total_distance / level_count as f64;
        (1.0 - expected_distance / uniform_distance).max(0.0)
    }
}

/// One question's answer, as the response gives it.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Answer {
    Choice {
        choice: String,
        probabilities: IndexMap<String, f64>,
        confidence: f64,
        /// 2 if the options were also read in reverse.
        #[serde(skip_serializing_if = "Option::is_none")]
        orders: Option<u8>,
        #[serde(skip_serializing_if = "Option::is_none")]
        threshold: Option<f64>,
        /// Whether the top probability reaches the question's threshold, if it has one.
        #[serde(skip_serializing_if = "Option::is_none")]
        decision: Option<bool>,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
    Noul {
        /// The probability of yes.
        noul: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        threshold: Option<f64>,
        /// Whether the probability reaches the question's threshold, if it has one.
        #[serde(skip_serializing_if = "Option::is_none")]
        decision: Option<bool>,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
    Score {
        /// The expected level.
        score: f64,
        legend: IndexMap<String, String>,
        probabilities: IndexMap<String, f64>,
        confidence: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        threshold: Option<f64>,
        /// Whether the top probability reaches the question's threshold, if it has one.
        #[serde(skip_serializing_if = "Option::is_none")]
        decision: Option<bool>,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
    Box {
        #[serde(rename = "box")]
        bounds: Bounds,
        confidence: f64,
        /// Whether a box was found. If not, the box is the whole image and the confidence is 0.
        found: bool,
        /// The probability that the target is in the image.
        present: f64,
    },
}

impl Answer {
    /// Makes the answer from one probability for each option of `question`. The probabilities are
    /// final: any yes/no floor has been applied.
    pub fn new(question: &Question, probabilities: &[f64], confidence: ScoreConfidence) -> Self {
        match question.kind {
            QuestionType::Choice => Self::for_choice(question, probabilities),
            QuestionType::Noul => Self::for_noul(question, probabilities[Question::YES]),
            QuestionType::Score => Self::for_score(question, probabilities, confidence),
        }
    }

    /// Says whether the answer is safe to act on. `is_promised` is whether a tested threshold
    /// vouches for its likeliest option.
    pub(crate) fn set_automate(&mut self, is_promised: bool) {
        match self {
            Self::Choice { automate, .. } | Self::Score { automate, .. } => {
                *automate = Some(is_promised);
            }
            Self::Noul {
                noul,
                decision,
                automate,
                ..
            } => {
                // The request's own threshold can make the decision the less likely side.
                let is_likelier_side = decision.is_none_or(|is_yes| is_yes == (*noul >= 0.5));
                *automate = Some(is_promised && is_likelier_side);
            }
            Self::Box { .. } => {}
        }
    }

    fn for_choice(question: &Question, probabilities: &[f64]) -> Self {
        let top = first_maximum(probabilities);
        // The top probability is rescaled so that a uniform guess gives 0, and certainty gives 1.
        let confidence = if probabilities.len() == 1 {
            1.0
        } else {
            let count = probabilities.len() as f64;
            ((count * probabilities[top] - 1.0) / (count - 1.0)).max(0.0)
        };
        Self::Choice {
            choice: question.options[top].key.clone(),
            probabilities: by_option_key(question, probabilities),
            confidence,
            orders: None,
            threshold: question.threshold,
            decision: top_reaches_threshold(question, probabilities),
            automate: None,
        }
    }

    fn for_noul(question: &Question, yes: f64) -> Self {
        Self::Noul {
            noul: yes,
            threshold: question.threshold,
            decision: question.threshold.map(|threshold| yes >= threshold),
            automate: None,
        }
    }

    fn for_score(question: &Question, probabilities: &[f64], confidence: ScoreConfidence) -> Self {
        let expected_level: f64 = probabilities
            .iter()
            .enumerate()
            .map(|(level, probability)| level as f64 * probability)
            .sum();
        let mut legend = IndexMap::new();
        for level in &question.options {
            let description = level.description.to_text(JsonStyle::Inline);
            legend.insert(level.key.clone(), description);
        }
        Self::Score {
            score: expected_level,
            legend,
            probabilities: by_option_key(question, probabilities),
            confidence: confidence.compute(probabilities),
            threshold: question.threshold,
            decision: top_reaches_threshold(question, probabilities),
            automate: None,
        }
    }
}

fn top_reaches_threshold(question: &Question, probabilities: &[f64]) -> Option<bool> {
    let top = probabilities[first_maximum(probabilities)];
    question.threshold.map(|threshold| top >= threshold)
}

fn by_option_key(question: &Question, probabilities: &[f64]) -> IndexMap<String, f64> {
    let keys = question.options.iter().map(|option| option.key.clone());
    keys.zip(probabilities.iter().copied()).collect()
}
