//! The two attention modes in which a prompt can be read, and the reasons for choosing one.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Which tokens the full-attention layers may attend to.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    Deserialize,
    Eq,
    Hash,
    Ord,
    PartialEq,
    PartialOrd,
    Serialize,
    ToSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum AttentionMode {
    /// One-way: each token attends only to itself and to earlier tokens.
    #[default]
    // The aliases of both modes are the spellings that H2O's server accepts.
    #[serde(alias = "one-way", alias = "one_way", alias = "oneway")]
    Causal,
    /// Two-way: each token attends to the whole prompt.
    #[serde(alias = "two-way", alias = "two_way", alias = "twoway")]
    Bidirectional,
}

impl AttentionMode {
    /// Parses any of the spellings that H2O's server accepts.
    pub fn from_name(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }
}

impl fmt::Display for AttentionMode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Causal => "causal",
            Self::Bidirectional => "bidirectional",
        })
    }
}

/// Why a request was read in its attention mode.
#[derive(Clone, Copy, Debug, Eq, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum AttentionReason {
    /// The mode is the server's default.
    Default,
    /// The request named the mode.
    Requested,
    /// The record is longer than the profile's `two_way_window`, the most tokens that are read
    /// two-way.
    OverWindow,
    /// The prompts add up to more than the cap for two-way reading.
    OverTotalTokens,
    /// The model cannot read two-way.
    Architecture,
    /// The request has a box question.
    Box,
}
