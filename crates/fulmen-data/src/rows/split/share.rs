//! The name and the relative size of a requested part.

use std::str::FromStr;

/// A part's weight must be below this.
const MAX_WEIGHT: f64 = 1e12;

/// A requested part: its name, and its size relative to the other parts. It is written `train=80`.
#[derive(Clone, Debug)]
pub struct SplitShare {
    pub(super) name: String,
    pub(super) weight: f64,
}

/// A text that is no valid [`SplitShare`].
#[derive(Debug, thiserror::Error)]
#[error("use NAME=SHARE, such as train=80, with a name of letters and digits and a share over 0")]
pub struct ParseShareError;

impl FromStr for SplitShare {
    type Err = ParseShareError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, weight) = text.split_once('=').ok_or(ParseShareError)?;
        let weight: f64 = weight
            .trim_end_matches('%')
            .parse()
            .map_err(|_| ParseShareError)?;
        // The name becomes a file's name.
        let is_valid_name = !name.is_empty()
            && name
                .chars()
                .all(|c| c.is_alphanumeric() || "-_".contains(c));
        if is_valid_name && weight > 0.0 && weight < MAX_WEIGHT {
            Ok(Self {
                name: name.into(),
                weight,
            })
        } else {
            Err(ParseShareError)
        }
    }
}
