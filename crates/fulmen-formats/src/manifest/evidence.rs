//! What was measured on an artifact. docs/formats/manifest.md explains each field.
#![allow(missing_docs)]

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::Arithmetic;

/// One model's answers against a reference's, on the same labelled questions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AnswerComparison {
    /// The number of questions.
    pub count: usize,
    /// The share of the questions that both models answer alike.
    pub same_answers: f64,
    /// The mean over the questions of the largest change in any option's probability.
    pub mean_change: f64,
    /// The 95th percentile of the change in probability.
    pub p95_change: f64,
    pub accuracy: f64,
    pub reference_accuracy: f64,
    /// The middle 95% of the difference in accuracy, over resampled groups of rows.
    pub accuracy_interval: [f64; 2],
    /// Whether the difference in accuracy could be chance, judging by `accuracy_interval`.
    pub within_noise: bool,
    /// The expected calibration error.
    pub ece: f64,
    pub reference_ece: f64,
}

/// What a comparison must meet. A limit that is not set is not checked.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
// `expecting` sets what an error message calls this table when a file has another kind of value.
#[serde(deny_unknown_fields, expecting = "struct Limits")]
pub struct GateLimits {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_same_answers: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_mean_change: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_p95_change: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_accuracy_drop: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_ece_increase: Option<f64>,
    /// If true, the accuracy must not fall by more than chance explains.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within_noise: Option<bool>,
}

/// The quality gate: whether an artifact's answers stayed close enough to its source's.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gate {
    pub passed: bool,
    pub failures: Vec<String>,
    pub limits: GateLimits,
    /// What the artifact was measured in. Older manifests do not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arithmetic: Option<Arithmetic>,
    #[serde(flatten)]
    pub comparison: AnswerComparison,
    /// The same comparison for llama-server's reading of a GGUF file, if that gives other
    /// probabilities than Fulmen's. The limits do not apply to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub llama_server: Option<AnswerComparison>,
}

/// A request, and what the artifact answered when it was exported. Both maps are keyed by
/// question id.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SelfCheck {
    pub request: serde_json::Value,
    pub temperatures: IndexMap<String, f64>,
    /// The probability of each option, without any yes/no floor.
    pub probabilities: IndexMap<String, IndexMap<String, f64>>,
}

/// How `fulmen export --to auto` chose a type for each group of tensors within a size budget.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct QuantizationSearch {
    pub budget_bytes: u64,
    pub groups: Vec<GroupChoice>,
    /// The mixes (one type for each group) that fitted the budget, best first. The first was
    /// written.
    pub candidates: Vec<QuantizationCandidate>,
}

/// The type that was chosen for one group of tensors.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct GroupChoice {
    pub tensors: String,
    #[serde(rename = "type")]
    pub encoding: String,
    /// For each type that was tried, the mean change in probability with only this group
    /// quantized.
    pub mean_change: IndexMap<String, f64>,
}

/// One mix of tensor types that was measured as a whole.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct QuantizationCandidate {
    pub mix: String,
    pub bytes: u64,
    pub mean_change: f64,
}
