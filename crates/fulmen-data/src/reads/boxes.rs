//! The answers to labelled box questions, which ask where a target is in an image.

use fulmen_decision::Bounds;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::ReadError;
use crate::rows::Row;

/// A server's answer to a box question. Servers other than Fulmen's give only `bounds`.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct BoxAnswer {
    /// The predicted box, in fractions of the image's size.
    #[serde(rename = "box")]
    pub bounds: Bounds,
    /// Whether the model found a box. A generated box without an area counts as not found.
    pub found: Option<bool>,
    /// The model's confidence that the box is right.
    pub confidence: Option<f64>,
    /// The probability that the target is in the image.
    pub present: Option<f64>,
}

/// A model's answer to one box question, with the right answer.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "type", rename = "box")]
pub struct BoxRead {
    /// The row's id.
    pub id: String,
    /// The question's id.
    pub question: String,
    /// The answer as it was served.
    pub answer: BoxAnswer,
    /// The right box, or `None` if the target is not in the image. A file must have this key even
    /// when its value is null.
    #[serde(deserialize_with = "Option::deserialize")]
    pub gold: Option<Bounds>,
}

impl BoxRead {
    /// Extracts a read for each box question of `row` from the `answers` of a response.
    pub fn of_answers(row: &Row, answers: &Value) -> Result<Vec<Self>, ReadError> {
        let mut reads = Vec::new();
        for (question, &gold) in row.request.boxes.iter().zip(&row.gold_boxes) {
            let answer = BoxAnswer::deserialize(&answers[&question.id]).map_err(|cause| {
                ReadError::NotABox {
                    question: question.id.clone(),
                    cause,
                }
            })?;
            let read = Self {
                id: row.id.clone(),
                question: question.id.clone(),
                answer,
                gold,
            };
            read.validate()?;
            reads.push(read);
        }
        Ok(reads)
    }

    /// The predicted box, unless the model found none or the box has no area.
    pub fn found(&self) -> Option<Bounds> {
        let bounds = self.answer.bounds;
        (self.answer.found != Some(false) && bounds.is_valid()).then_some(bounds)
    }

    /// Checks a read that came from a file or a server.
    pub(super) fn validate(&self) -> Result<(), ReadError> {
        let is_fraction = |value: f64| (0.0..=1.0).contains(&value);
        let is_valid = self.answer.bounds.edges().into_iter().all(is_fraction)
            && self.answer.confidence.is_none_or(is_fraction)
            && self.answer.present.is_none_or(is_fraction)
            && self.gold.is_none_or(Bounds::is_valid);
        if is_valid {
            Ok(())
        } else {
            Err(ReadError::InvalidBox)
        }
    }
}
