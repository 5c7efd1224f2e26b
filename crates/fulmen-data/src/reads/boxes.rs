//! The answers to labelled box questions.

use fulmen_decision::Bounds;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Row;

/// What a model found.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct BoxAnswer {
    #[serde(rename = "box")]
    pub bounds: Bounds,
    /// Other servers give only a box.
    pub found: Option<bool>,
    pub confidence: Option<f64>,
    pub present: Option<f64>,
}

/// One labelled box question through the model.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "type", rename = "box")]
pub struct BoxRead {
    /// The row's id.
    pub id: String,
    /// The question's id.
    pub question: String,
    /// As it was served.
    pub answer: BoxAnswer,
    /// `None` if the target is not in the image.
    #[serde(deserialize_with = "Option::deserialize")]
    pub gold: Option<Bounds>,
}

impl BoxRead {
    /// One for each box question of `row`, from the `answers` of a response.
    pub fn of_answers(row: &Row, answers: &Value) -> Result<Vec<Self>, String> {
        let reads = row
            .request
            .boxes
            .iter()
            .zip(&row.gold_boxes)
            .map(|(question, &gold)| {
                let answer = BoxAnswer::deserialize(&answers[&question.id]).map_err(|error| {
                    format!(
                        "question {:?}: its answer is not a box: {error}",
                        question.id
                    )
                })?;
                Self {
                    id: row.id.clone(),
                    question: question.id.clone(),
                    answer,
                    gold,
                }
                .validated()
            });
        reads.collect()
    }

    /// The box, if one was found.
    pub fn found(&self) -> Option<Bounds> {
        Some(self.answer.bounds)
            .filter(|bounds| self.answer.found != Some(false) && bounds.is_sound())
    }

    pub(super) fn validated(self) -> Result<Self, String> {
        let BoxAnswer {
            bounds,
            confidence,
            present,
            ..
        } = self.answer;
        let mut shares = bounds.edges().into_iter().chain(confidence).chain(present);
        if shares.all(|share| (0.0..=1.0).contains(&share))
            && self.gold.is_none_or(Bounds::is_sound)
        {
            Ok(self)
        } else {
            Err("a box's edges and probabilities must be from 0 to 1, and \"gold\" must have an area".into())
        }
    }
}
