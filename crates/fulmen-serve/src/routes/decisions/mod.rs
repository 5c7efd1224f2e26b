//! `POST /v1/decisions`, OpenAI's shape of the same questions.

mod request;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use fulmen_decision::{Answer, Attachments};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::access::{RequestId, Summary};
use crate::app::{App, Models};
use crate::body::Payload;
use crate::error::{ErrorBody, ServeError};
use request::{Asked, DecisionsRequest};

#[derive(Serialize, ToSchema)]
struct Decision {
    model: String,
    /// In the order of the questions.
    answers: Vec<DecisionAnswer>,
    /// In the same order, if `kwargs.reasoning` asked for them.
    #[serde(skip_serializing_if = "Option::is_none")]
    analysis: Option<Vec<String>>,
    usage: DecisionUsage,
    attention_mode: fulmen_decision::AttentionMode,
    attention_reason: fulmen_decision::AttentionReason,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum DecisionAnswer {
    Predicate {
        name: Option<String>,
        probability: f64,
    },
    Choice {
        name: Option<String>,
        choice: Value,
        confidence: f64,
        probabilities: Vec<Share>,
    },
    Score {
        name: Option<String>,
        score: f64,
        confidence: f64,
        probabilities: Vec<Share>,
    },
}

#[derive(Serialize, ToSchema)]
struct Share {
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Value>,
    /// A choice's value, or a level's index.
    value: Value,
    probability: f64,
}

#[derive(Serialize, ToSchema)]
struct DecisionUsage {
    input_tokens: usize,
    output_tokens: usize,
    total_tokens: usize,
    processed_input_tokens: usize,
    input_tokens_details: Value,
    output_tokens_details: Value,
}

/// Answers questions in the shape of OpenAI's Decisions API.
#[utoipa::path(post, path = "/v1/decisions", request_body = DecisionsRequest, responses(
    (status = 200, description = "The answers", body = Decision),
    (status = "default", description = "As for /v1/systemone; 400 for a field or model that is not served", body = ErrorBody),
))]
pub async fn decisions(
    State(app): State<Arc<App>>,
    Extension(id): Extension<RequestId>,
    payload: Result<Payload, ServeError>,
) -> Response {
    let parse = |text: &str, attachments: Attachments, models: &Models| {
        let (request, asked) = request::parse(text, attachments)?;
        let model = models
            .named(request.model.as_deref().unwrap_or_default())?
            .clone();
        Ok((request, model, asked))
    };
    match async { app.decide(id, payload?, parse).await }.await {
        Ok((response, asked)) => (
            Extension(Summary::of(&response)),
            Json(translate(response, asked)),
        )
            .into_response(),
        Err(error) => error.respond(true),
    }
}

fn translate(response: fulmen_decision::Response, asked: Vec<Asked>) -> Decision {
    let answers =
        response
            .answers
            .into_values()
            .zip(asked)
            .map(|(answer, Asked { name, values })| match answer {
                Answer::Box { .. } => unreachable!("this route has no box questions"),
                Answer::Noul { noul, .. } => DecisionAnswer::Predicate {
                    name,
                    probability: noul,
                },
                Answer::Choice {
                    choice,
                    probabilities,
                    confidence,
                    ..
                } => {
                    let choice = values[probabilities
                        .get_index_of(&choice)
                        .expect("the choice is an option")]
                    .clone();
                    let shares = values.into_iter().zip(probabilities.into_values()).map(
                        |(value, probability)| Share {
                            label: None,
                            value,
                            probability,
                        },
                    );
                    DecisionAnswer::Choice {
                        name,
                        choice,
                        confidence,
                        probabilities: shares.collect(),
                    }
                }
                Answer::Score {
                    score,
                    probabilities,
                    confidence,
                    ..
                } => {
                    let levels = values
                        .into_iter()
                        .zip(probabilities.into_values())
                        .enumerate();
                    let shares = levels.map(|(level, (label, probability))| Share {
                        label: Some(label),
                        value: level.into(),
                        probability,
                    });
                    DecisionAnswer::Score {
                        name,
                        score,
                        confidence,
                        probabilities: shares.collect(),
                    }
                }
            });
    let fulmen_decision::Usage {
        input_tokens,
        output_tokens,
        processed_input_tokens,
        reasoning_tokens,
        ..
    } = response.usage;
    Decision {
        model: response.model,
        answers: answers.collect(),
        analysis: response
            .analysis
            .map(|analyses| analyses.into_values().collect()),
        usage: DecisionUsage {
            input_tokens,
            output_tokens,
            total_tokens: input_tokens + output_tokens,
            processed_input_tokens,
            input_tokens_details: json!({"cached_tokens": 0, "cache_write_tokens": 0}),
            output_tokens_details: json!({"reasoning_tokens": reasoning_tokens.unwrap_or(0)}),
        },
        attention_mode: response.attention_mode,
        attention_reason: response.attention_reason,
    }
}
