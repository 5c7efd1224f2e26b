//! The profile: the serving settings that decide a request's attention mode, its second reads, and
//! what happens to a long record. Each setting is declared once, in the table in `settings.rs`.

mod bounds;
mod declare;
mod layers;
mod settings;
mod values;

pub use bounds::SettingValueError;
pub use declare::ProfileSetting;
pub use layers::{ProfileChoice, ProfileError, ProfileKeys, ResolvedProfile, SettingSource};
pub use settings::{Profile, SETTINGS};
pub use values::{OnOff, Orders, OrdersGate, RereadCombine, RereadLayout, Selector};

use crate::by_type::ByType;
use crate::calibration::CalibrationOverrides;

/// How many tokens of the context H2O's server keeps for the question when it limits a record.
pub(crate) const QUESTION_RESERVE: usize = 4096;

impl Profile {
    /// What the profile changes in the calibration. It applies to both attention modes.
    pub fn calibration_overrides(&self) -> CalibrationOverrides {
        CalibrationOverrides {
            temperatures: ByType {
                choice: self.temperature_choice.or(self.temperature),
                noul: self.temperature_noul.or(self.temperature),
                score: self.temperature_score.or(self.temperature),
            },
            image: self.image_temperature,
            noul_floor: self.noul_floor,
        }
    }

    /// The most tokens in a record, if the profile has a limit besides the context. In a context
    /// that is large enough, the limit leaves room for the question.
    pub fn state_limit(&self, context: usize) -> Option<usize> {
        if self.max_state_tokens == 0 {
            return None;
        }
        let room_for_record = if context >= 2 * QUESTION_RESERVE {
            context - QUESTION_RESERVE
        } else {
            context
        };
        Some(self.max_state_tokens.min(room_for_record))
    }

    /// The first read's weight when it is averaged with a re-read.
    pub(crate) fn first_read_weight(&self) -> f64 {
        match self.reread_combine {
            RereadCombine::Avg => 0.5,
            RereadCombine::Weighted => 2.0 / 3.0,
        }
    }

    fn validate(&self) -> Result<(), SettingValueError> {
        self.check_bounds()?;

        // The shared temperature must be in range even if every type has its own.
        let shared_temperature = CalibrationOverrides {
            temperatures: ByType::from_fn(|_| self.temperature),
            ..Default::default()
        };
        shared_temperature.validate()?;
        self.calibration_overrides().validate()?;
        Ok(())
    }
}
