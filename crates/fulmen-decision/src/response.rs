//! The JSON body that answers a request. `docs/api.md` describes each field.

use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::answer::Answer;
use crate::attention::{AttentionMode, AttentionReason};
use crate::usage::Usage;

/// The response of `POST /v1/systemone`.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[allow(missing_docs)]
pub struct Response {
    pub model: String,
    pub answers: IndexMap<String, Answer>,
    /// Each question's analysis by the question's id, if the request asked for reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub analysis: Option<IndexMap<String, String>>,
    /// Always `native`: the probabilities come from the model's own logits.
    pub(crate) probability_source: &'static str,
    pub(crate) effort_used: EffortUsed,
    pub usage: Usage,
    pub attention_mode: AttentionMode,
    pub attention_reason: AttentionReason,
    /// Each question's reads by the question's id, if the request set `debug`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) debug: Option<IndexMap<String, Vec<DebugRead>>>,
    /// What was generated for each question, if the request set `debug` and anything was generated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) debug_generations: Option<IndexMap<String, DebugGeneration>>,
    /// Each image in which a box was searched for, by its placeholder, if the request set `debug`.
    /// It is the data URI of the upright and resized pixels that the model saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) debug_images: Option<IndexMap<String, String>>,
}

/// What was done to answer a request.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct EffortUsed {
    /// The level of effort in use, which is always `fast`.
    pub tier: &'static str,
    /// The most reads that any one question took.
    pub passes_per_decision: usize,
    /// The tier that the request named, if that is not the tier in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requested: Option<String>,
    pub attention_mode: AttentionMode,
    pub attention_reason: AttentionReason,
    /// How the record was shortened, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_selection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reread: Option<Reread>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_reread: Option<Reread>,
    /// The temperatures in force by type, if the request set a temperature or a floor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<IndexMap<String, f64>>,
    /// The yes/no floor in force, if the request set a temperature or a floor.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub noul_floor: Option<f64>,
}

/// Which questions were read a second time because the first read was unsure.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct Reread {
    /// A question is read again if its top probability is under this.
    pub below: f64,
    /// The first read's weight in the average of the two reads.
    pub first_weight: f64,
    /// The ids of the questions that were read again.
    pub questions: Vec<String>,
}

/// One prompt with the logits of its label tokens.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct DebugRead {
    pub prompt: String,
    pub token_ids: Vec<u32>,
    pub label_ids: Vec<u32>,
    pub logits: Vec<f32>,
    /// For each label token, the key of the option that it counts for.
    pub label_options: Vec<String>,
    pub attention_mode: AttentionMode,
    pub temperature: f64,
    /// Whether the calibration has values for this very question.
    pub fit_by_question: bool,
    /// What is added to each option's logit after the temperature, by the option's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub biases: Option<IndexMap<String, f64>>,
}

/// One prompt with the tokens that were generated after it.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub(crate) struct DebugGeneration {
    pub prompt: String,
    pub token_ids: Vec<u32>,
    pub generated_ids: Vec<u32>,
    /// For a box, the placeholder of the image that was searched, such as `[image 2]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}
