//! From a question's logits to its answer.

use std::str::FromStr;

use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::json::{Json, JsonStyle};
use crate::{Bounds, Question, QuestionType};

/// `log(softmax(logits / temperature))`.
pub fn log_softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let scaled = logits.iter().map(|logit| (logit - largest) / temperature);
    let log_total = scaled.clone().map(f64::exp).sum::<f64>().ln();
    scaled.map(|logit| logit - log_total).collect()
}

/// `softmax(logits / temperature)`.
pub fn softmax(logits: &[f64], temperature: f64) -> Vec<f64> {
    log_softmax(logits, temperature)
        .into_iter()
        .map(f64::exp)
        .collect()
}

/// The index of the largest value; the earliest wins a tie.
pub fn first_maximum(values: &[f64]) -> usize {
    (0..values.len()).fold(0, |best, index| {
        if values[index] > values[best] {
            index
        } else {
            best
        }
    })
}

/// What a score's `confidence` means. H2O's two servers disagree.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ScoreConfidence {
    /// The top probability, as in H2O's shim.
    Top,
    /// How closely the probability gathers around the top level, as in llama-server.
    Spread,
}

impl FromStr for ScoreConfidence {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "top" => Ok(Self::Top),
            "spread" => Ok(Self::Spread),
            _ => Err("use top or spread".into()),
        }
    }
}

impl ScoreConfidence {
    fn of(self, probabilities: &[f64]) -> f64 {
        let (top, count) = (first_maximum(probabilities), probabilities.len());
        if self == Self::Top || count == 1 {
            return probabilities[top];
        }
        let distance: f64 = probabilities
            .iter()
            .enumerate()
            .map(|(level, p)| p * level.abs_diff(top) as f64)
            .sum();
        let middle = (count - 1) as f64 / 2.0;
        let uniform_distance = (0..count)
            .map(|level| (level as f64 - middle).abs())
            .sum::<f64>()
            / count as f64;
        (1.0 - distance / uniform_distance).max(0.0)
    }
}

/// One question's answer, as it goes on the wire.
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
    },
    Noul {
        noul: f64,
        #[serde(skip_serializing_if = "Option::is_none")]
        threshold: Option<f64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        decision: Option<bool>,
    },
    Score {
        score: f64,
        legend: IndexMap<String, String>,
        probabilities: IndexMap<String, f64>,
        confidence: f64,
    },
    Box {
        #[serde(rename = "box")]
        bounds: Bounds,
        confidence: f64,
        /// If not, the box is the whole image and the confidence 0.
        found: bool,
        /// The probability that the target is in the image.
        present: f64,
    },
}

impl Answer {
    /// The answer for one probability per option of `question`.
    pub fn new(
        question: &Question,
        probabilities: &[f64],
        noul_floor: f64,
        confidence: ScoreConfidence,
    ) -> Self {
        let keys = || question.options.iter().map(|option| option.key.clone());
        let by_key = || keys().zip(probabilities.iter().copied()).collect();
        match question.kind {
            QuestionType::Choice => {
                let (top, count) = (first_maximum(probabilities), probabilities.len() as f64);
                Self::Choice {
                    orders: None,
                    choice: question.options[top].key.clone(),
                    probabilities: by_key(),
                    confidence: match probabilities {
                        [_] => 1.0,
                        _ => ((count * probabilities[top] - 1.0) / (count - 1.0)).max(0.0),
                    },
                }
            }
            QuestionType::Noul => {
                let yes = probabilities[0];
                let noul = if yes >= 0.5 {
                    yes.max(noul_floor)
                } else {
                    yes.min(1.0 - noul_floor)
                };
                let threshold = question.threshold;
                Self::Noul {
                    noul,
                    threshold,
                    decision: threshold.map(|threshold| noul >= threshold),
                }
            }
            QuestionType::Score => {
                let levels = question
                    .options
                    .iter()
                    .map(|level| Json::to_text(&level.description, JsonStyle::Inline));
                Self::Score {
                    score: probabilities
                        .iter()
                        .enumerate()
                        .map(|(level, p)| level as f64 * p)
                        .sum(),
                    legend: keys().zip(levels).collect(),
                    probabilities: by_key(),
                    confidence: confidence.of(probabilities),
                }
            }
        }
    }
}
