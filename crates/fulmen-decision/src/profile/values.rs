//! The values of the serving settings that are not plain numbers.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On or off, in the spellings of flags, variables and files.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Value")]
pub struct OnOff(pub bool);

/// A value that is not a spelling of [`OnOff`].
#[derive(Debug, thiserror::Error)]
#[error("use on or off")]
pub struct InvalidOnOff;

impl TryFrom<Value> for OnOff {
    type Error = InvalidOnOff;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        // Without its quotes, a string reads the same as a number or a boolean.
        match value.to_string().trim_matches('"') {
            "on" | "true" | "1" => Ok(Self(true)),
            "off" | "false" | "0" => Ok(Self(false)),
            _ => Err(InvalidOnOff),
        }
    }
}

/// What happens to a record that is too long.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    /// The parts that match the question are kept. H2O's server calls this selector `v2`.
    #[serde(alias = "v2")]
    Bm25,
    /// The start and the end of the record are kept.
    HeadTail,
    /// The request is refused.
    None,
}

/// When a choice question is also read with its options reversed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum Orders {
    /// Never.
    One,
    /// Always.
    Two,
    /// If the first read is unsure.
    Auto,
}

/// A value that is not a spelling of [`Orders`].
#[derive(Debug, thiserror::Error)]
#[error("use 1, 2 or auto")]
pub struct InvalidOrders;

impl TryFrom<Value> for Orders {
    type Error = InvalidOrders;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        // Without its quotes, a string reads the same as a number or a boolean.
        match value.to_string().trim_matches('"') {
            "1" | "off" => Ok(Self::One),
            "2" => Ok(Self::Two),
            "auto" => Ok(Self::Auto),
            _ => Err(InvalidOrders),
        }
    }
}

impl From<Orders> for Value {
    fn from(orders: Orders) -> Self {
        match orders {
            Orders::One => 1.into(),
            Orders::Two => 2.into(),
            Orders::Auto => "auto".into(),
        }
    }
}

/// What makes a first read unsure, for [`Orders::Auto`].
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OrdersGate {
    /// The top probability is under the cutoff.
    Cutoff,
    /// The top two probabilities are closer than the margin.
    Margin,
}

/// The prompt of a re-read, which asks an unsure question again with the record shown twice.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RereadLayout {
    /// The layout of FlexDM, another decision-model project (see NOTICE), which lists all questions
    /// before the record. H2O-Lightning-31B uses it, for choice and yes/no questions.
    Header,
    /// The user's turn, written twice. H2O-Lightning-4B uses it, for choice and score questions.
    Twice,
}

/// How a re-read is merged with the first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RereadCombine {
    /// Both reads count the same.
    Avg,
    /// The first read counts twice as much.
    Weighted,
}
