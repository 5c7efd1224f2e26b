//! The profile: the serving settings that decide a request's attention mode, its second reads, and
//! what happens to a long record.

mod layers;
mod settings;
mod values;

use serde::{Deserialize, Serialize};

pub use layers::{ProfileChoice, ProfileError, ProfileKeys, ResolvedProfile, SettingSource};
pub use settings::{ProfileSetting, SETTINGS};
pub use values::{OnOff, Orders, OrdersGate, RereadCombine, RereadLayout, Selector};

use crate::attention::AttentionMode;
use crate::by_type::ByType;
use crate::calibration::{CalibrationOverrides, CalibrationRangeError};
use crate::limits::{MAX_IMAGE_TOKENS, MAX_IMAGES};

/// How many tokens of the context H2O's server keeps for the question when it limits a record.
pub(crate) const QUESTION_RESERVE: usize = 4096;

/// One of Qwen3.5's image tokens covers 32 by 32 pixels.
const MAX_IMAGE_PIXELS: usize = MAX_IMAGE_TOKENS * 32 * 32;

/// The settings of a server. [`SETTINGS`] has a line of help for each, and `docs/serving.md`
/// explains them. A limit of 0 is no limit.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Profile {
    pub attention_mode: AttentionMode,
    pub context: usize,
    pub two_way_window: usize,
    pub max_total_tokens: usize,
    pub selector: Selector,
    pub max_state_tokens: usize,
    pub orders: Orders,
    pub orders_gate: OrdersGate,
    pub orders_cutoff: f64,
    pub orders_margin: f64,
    pub reread_below: f64,
    pub reread_layout: RereadLayout,
    pub reread_combine: RereadCombine,
    pub reread_max_tokens: usize,
    pub temperature: Option<f64>,
    pub temperature_choice: Option<f64>,
    pub temperature_noul: Option<f64>,
    pub temperature_score: Option<f64>,
    pub noul_floor: Option<f64>,
    pub max_images: usize,
    pub image_tokens: usize,
    pub max_pixels: usize,
    pub image_temperature: Option<f64>,
    pub image_orders: Option<Orders>,
    pub image_reread_tokens: usize,
    pub image_reread_below: f64,
    pub boxes: Option<OnOff>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            attention_mode: AttentionMode::Causal,
            context: 0,
            two_way_window: 0,
            max_total_tokens: 0,
            selector: Selector::None,
            max_state_tokens: 0,
            orders: Orders::One,
            orders_gate: OrdersGate::Cutoff,
            orders_cutoff: 0.8,
            orders_margin: 0.1,
            reread_below: 0.0,
            reread_layout: RereadLayout::Header,
            reread_combine: RereadCombine::Avg,
            reread_max_tokens: 2000,
            temperature: None,
            temperature_choice: None,
            temperature_noul: None,
            temperature_score: None,
            noul_floor: None,
            max_images: 4,
            image_tokens: 0,
            max_pixels: 0,
            image_temperature: None,
            image_orders: None,
            image_reread_tokens: 0,
            image_reread_below: 0.8,
            boxes: None,
        }
    }
}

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
        check_probability(self.orders_cutoff)?;
        check_probability(self.orders_margin)?;
        check_probability(self.reread_below)?;
        check_probability(self.image_reread_below)?;
        check_at_most(self.max_images, MAX_IMAGES)?;
        check_at_most(self.image_tokens, MAX_IMAGE_TOKENS)?;
        check_at_most(self.image_reread_tokens, MAX_IMAGE_TOKENS)?;
        check_at_most(self.max_pixels, MAX_IMAGE_PIXELS)?;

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

fn check_probability(value: f64) -> Result<(), SettingValueError> {
    if !(0.0..=1.0).contains(&value) {
        return Err(SettingValueError::NotAProbability);
    }
    Ok(())
}

fn check_at_most(value: usize, limit: usize) -> Result<(), SettingValueError> {
    if value > limit {
        return Err(SettingValueError::TooLarge { limit });
    }
    Ok(())
}
