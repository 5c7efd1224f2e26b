//! The bounds that an entry in the table of serving settings can have.

use crate::calibration::CalibrationRangeError;

/// Why a setting's value is refused. The caller adds the setting's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum SettingValueError {
    /// The key is unknown, or its value is of the wrong kind.
    #[error("{}", fulmen_formats::with_suggestion(.0))]
    Unreadable(serde_json::Error),
    #[error("it must be from 0 to 1")]
    NotAProbability,
    #[error("it must be at most {limit}")]
    TooLarge { limit: usize },
    #[error(transparent)]
    Calibration(#[from] CalibrationRangeError),
}

/// A number from 0 to 1.
pub(super) struct Probability;

impl Probability {
    pub(super) fn check(self, value: f64) -> Result<(), SettingValueError> {
        if !(0.0..=1.0).contains(&value) {
            return Err(SettingValueError::NotAProbability);
        }
        Ok(())
    }
}

/// A count from 0 up to and including this limit.
pub(super) struct AtMost(pub usize);

impl AtMost {
    pub(super) fn check(self, value: usize) -> Result<(), SettingValueError> {
        let Self(limit) = self;
        if value > limit {
            return Err(SettingValueError::TooLarge { limit });
        }
        Ok(())
    }
}
