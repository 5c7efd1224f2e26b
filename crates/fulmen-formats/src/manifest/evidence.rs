//! What was measured on an artifact. docs/formats/manifest.md explains each field.
#![allow(missing_docs)]

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

/// One model's answers against a reference's, on the same labelled questions.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Comparison {
    pub count: usize,
    pub same_answers: f64,
    pub mean_change: f64,
    pub p95_change: f64,
    pub accuracy: f64,
    pub reference_accuracy: f64,
    /// The middle 95% of the difference in accuracy, over resampled groups of rows.
    pub accuracy_interval: [f64; 2],
    pub within_noise: bool,
    pub ece: f64,
    pub reference_ece: f64,
}

/// What a comparison must meet. A limit that is not set is not checked.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within_noise: Option<bool>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Gate {
    pub passed: bool,
    pub failures: Vec<String>,
    pub limits: Limits,
    #[serde(flatten)]
    pub comparison: Comparison,
}

/// A request, and what the artifact answered when it was exported. Both maps are by question id.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct SelfCheck {
    pub request: serde_json::Value,
    pub temperatures: IndexMap<String, f64>,
    /// By option, without any yes/no floor.
    pub probabilities: IndexMap<String, IndexMap<String, f64>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Search {
    pub budget_bytes: u64,
    pub groups: Vec<GroupChoice>,
    /// The mixes that fitted the budget, best first. The first was written.
    pub candidates: Vec<Candidate>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct GroupChoice {
    pub tensors: String,
    #[serde(rename = "type")]
    pub encoding: String,
    /// The mean change in probability with only this group quantized, for each type that was tried.
    pub mean_change: IndexMap<String, f64>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Candidate {
    pub mix: String,
    pub bytes: u64,
    pub mean_change: f64,
}
