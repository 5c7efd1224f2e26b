//! Which reads a request gets: routing, second reads, and what happens to a long record.

mod layers;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use layers::{ProfileChoice, ProfileKeys, Resolved, SETTINGS, Setting, Source};

use crate::images::MAX_IMAGES;
use crate::{AttentionMode, QuestionType, Temperatures};

/// The part of the context that H2O keeps for the question when it limits a record.
pub(crate) const QUESTION_RESERVE: usize = 4096;

/// The area of Qwen3.5's processor at its largest.
pub(crate) const MAX_IMAGE_TOKENS: usize = 16_384;

/// The settings of a server. `docs/serving.md` explains each. A limit of 0 is no limit.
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
    pub boxes: Option<Switch>,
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

/// On or off, in the spellings of flags, variables and files.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Value")]
pub struct Switch(pub bool);

impl TryFrom<Value> for Switch {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value.to_string().trim_matches('"') {
            "on" | "true" | "1" => Ok(Self(true)),
            "off" | "false" | "0" => Ok(Self(false)),
            _ => Err("use on or off"),
        }
    }
}

/// What happens to a record that is too long.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    /// The parts that match the question are kept.
    #[serde(alias = "v2")]
    Bm25,
    /// Its start and its end are kept.
    HeadTail,
    /// The request is refused.
    None,
}

/// When a choice question is also read with its options reversed.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "Value", into = "Value")]
#[allow(missing_docs)]
pub enum Orders {
    One,
    Two,
    Auto,
}

impl TryFrom<Value> for Orders {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.to_string().trim_matches('"') {
            "1" | "off" => Ok(Self::One),
            "2" => Ok(Self::Two),
            "auto" => Ok(Self::Auto),
            _ => Err("use 1, 2 or auto".into()),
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
    /// Its top probability is under the cutoff.
    Cutoff,
    /// Its top two are closer than the margin.
    Margin,
}

/// The prompt of a re-read.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RereadLayout {
    /// The 31B's, for choice and yes/no questions: FlexDM's header layout.
    Header,
    /// The 4B's, for choice and score questions: the user's turn written twice.
    Twice,
}

/// How a re-read is merged with the first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RereadCombine {
    /// Half each.
    Avg,
    /// The first counts twice as much.
    Weighted,
}

/// Temperatures and a floor to use instead of the calibration's.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tempering {
    /// In the order of [`QuestionType::ALL`].
    pub temperatures: [Option<f64>; 3],
    /// For requests with an image.
    pub image: Option<f64>,
    /// 0 turns the floor off.
    pub noul_floor: Option<f64>,
}

impl Tempering {
    /// Puts these values into `temperatures`.
    pub fn apply(self, mut temperatures: Temperatures) -> Temperatures {
        for (kind, temperature) in QuestionType::ALL.into_iter().zip(self.temperatures) {
            temperature
                .into_iter()
                .for_each(|temperature| temperatures.set(kind, temperature));
        }
        Temperatures {
            noul_floor: self.noul_floor.unwrap_or(temperatures.noul_floor),
            image: self.image.or(temperatures.image),
            ..temperatures
        }
    }

    pub(crate) fn validate(self) -> Result<(), String> {
        self.apply(Temperatures::default()).validate()
    }
}

impl Profile {
    /// What it changes in the calibration, in both modes.
    pub fn tempering(&self) -> Tempering {
        let own = [
            self.temperature_choice,
            self.temperature_noul,
            self.temperature_score,
        ];
        Tempering {
            temperatures: own.map(|own| own.or(self.temperature)),
            image: self.image_temperature,
            noul_floor: self.noul_floor,
        }
    }

    /// The most tokens in a record, if there is a limit besides the context.
    pub fn state_limit(&self, context: usize) -> Option<usize> {
        let most = if context >= 2 * QUESTION_RESERVE {
            context - QUESTION_RESERVE
        } else {
            context
        };
        (self.max_state_tokens > 0).then(|| self.max_state_tokens.min(most))
    }

    pub(crate) fn first_weight(&self) -> f64 {
        if self.reread_combine == RereadCombine::Avg {
            0.5
        } else {
            2.0 / 3.0
        }
    }

    fn validate(&self) -> Result<(), String> {
        if [
            self.orders_cutoff,
            self.orders_margin,
            self.reread_below,
            self.image_reread_below,
        ]
        .iter()
        .any(|share| !(0.0..=1.0).contains(share))
        {
            return Err("it must be from 0 to 1".into());
        }
        let limits = [
            (self.max_images, MAX_IMAGES),
            (
                self.image_tokens.max(self.image_reread_tokens),
                MAX_IMAGE_TOKENS,
            ),
            (self.max_pixels, MAX_IMAGE_TOKENS << 10),
        ];
        if let Some((_, limit)) = limits.iter().find(|(value, limit)| value > limit) {
            return Err(format!("it must be at most {limit}"));
        }
        Tempering {
            temperatures: [self.temperature; 3],
            ..Default::default()
        }
        .validate()?;
        self.tempering().validate()
    }
}
