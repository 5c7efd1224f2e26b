//! Translates a native response, which has the format of `/v1/systemone`, into the format of
//! OpenAI's Decisions API.

use fulmen_decision::{Answer, Response, Usage};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::routes::decisions::questions::QuestionEcho;

/// The response of `/v1/decisions`.
#[derive(Serialize, ToSchema)]
pub struct Decision {
    model: String,
    /// The answers, in the order of the questions.
    answers: Vec<DecisionAnswer>,
    /// The model's analysis of each question, in the same order, if `kwargs.reasoning` was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    analysis: Option<Vec<String>>,
    usage: DecisionUsage,
    attention_mode: fulmen_decision::AttentionMode,
    /// Why the request was read in that attention mode.
    attention_reason: fulmen_decision::AttentionReason,
}

/// The answer to one question. It has the question's `type` and `name`.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
enum DecisionAnswer {
    Predicate {
        name: Option<String>,
        /// The probability of yes.
        probability: f64,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
    Choice {
        name: Option<String>,
        choice: Value,
        confidence: f64,
        probabilities: Vec<OptionProbability>,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
    Score {
        name: Option<String>,
        /// The expected level, with levels counted from 0.
        score: f64,
        confidence: f64,
        probabilities: Vec<OptionProbability>,
        /// Whether the answer is safe to act on. Present if the calibration has thresholds.
        #[serde(skip_serializing_if = "Option::is_none")]
        automate: Option<bool>,
    },
}

/// The probability of one option of a choice, or of one level of a score.
#[derive(Serialize, ToSchema)]
// `Share` is this type's published name in `/openapi.json`. Changing that name would break any
// client that is generated from the document.
#[schema(as = Share)]
struct OptionProbability {
    /// The level's label. The options of a choice have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<Value>,
    /// The option's value, or the level's index.
    value: Value,
    probability: f64,
}

/// The token counts of a request.
#[derive(Serialize, ToSchema)]
struct DecisionUsage {
    /// The tokens of each question's first prompt. The prefix that the prompts share counts once.
    input_tokens: usize,
    /// One for each question, plus the tokens of any analysis.
    output_tokens: usize,
    total_tokens: usize,
    /// The tokens of every prompt that the model ran, including second reads of a question.
    processed_input_tokens: usize,
    input_tokens_details: Value,
    output_tokens_details: Value,
}

impl Decision {
    /// Translates a native response. `echoes` has one entry for each answer, in the same order.
    pub fn from_native(response: Response, echoes: Vec<QuestionEcho>) -> Self {
        let answers = response
            .answers
            .into_values()
            .zip(echoes)
            .map(|(answer, echo)| DecisionAnswer::from_native(answer, echo))
            .collect();
        Self {
            model: response.model,
            answers,
            analysis: response
                .analysis
                .map(|analyses| analyses.into_values().collect()),
            usage: DecisionUsage::from_native(&response.usage),
            attention_mode: response.attention_mode,
            attention_reason: response.attention_reason,
        }
    }
}

impl DecisionAnswer {
    fn from_native(answer: Answer, echo: QuestionEcho) -> Self {
        let QuestionEcho { name, values } = echo;
        match answer {
            Answer::Box { .. } => unreachable!("this route has no box questions"),
            Answer::Noul { noul, automate, .. } => Self::Predicate {
                name,
                probability: noul,
                automate,
            },
            Answer::Choice {
                choice,
                probabilities,
                confidence,
                automate,
                ..
            } => {
                let chosen_index = probabilities
                    .get_index_of(&choice)
                    .expect("the choice is an option");
                let choice = values[chosen_index].clone();
                let probabilities = values
                    .into_iter()
                    .zip(probabilities.into_values())
                    .map(|(value, probability)| OptionProbability {
                        label: None,
                        value,
                        probability,
                    })
                    .collect();
                Self::Choice {
                    name,
                    choice,
                    confidence,
                    probabilities,
                    automate,
                }
            }
            Answer::Score {
                score,
                probabilities,
                confidence,
                automate,
                ..
            } => {
                let probabilities = values
                    .into_iter()
                    .zip(probabilities.into_values())
                    .enumerate()
                    .map(|(level, (label, probability))| OptionProbability {
                        label: Some(label),
                        value: level.into(),
                        probability,
                    })
                    .collect();
                Self::Score {
                    name,
                    score,
                    confidence,
                    probabilities,
                    automate,
                }
            }
        }
    }
}

impl DecisionUsage {
    fn from_native(usage: &Usage) -> Self {
        let reasoning_tokens = usage.reasoning_tokens.unwrap_or(0);
        Self {
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            total_tokens: usage.input_tokens + usage.output_tokens,
            processed_input_tokens: usage.processed_input_tokens,
            // OpenAI's format has these two counts for its prompt cache. Fulmen does not report
            // hits in its own KV cache, so both are always 0.
            input_tokens_details: json!({"cached_tokens": 0, "cache_write_tokens": 0}),
            output_tokens_details: json!({"reasoning_tokens": reasoning_tokens}),
        }
    }
}
