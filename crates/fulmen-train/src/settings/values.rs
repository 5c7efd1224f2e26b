//! The types of the training settings' values, and how each type is written as text.

use std::collections::BTreeMap;
use std::num::{ParseFloatError, ParseIntError};
use std::str::ParseBoolError;

use fulmen_formats::JsonSchemaError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Which weights are trained.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum TrainingMethod {
    /// A LoRA branch on every linear layer.
    #[default]
    Lora,
    /// Every layer, and the rows of the embedding and the output head that the data uses.
    Full,
    /// Only the output head's rows for the label tokens.
    LabelRows,
}

/// The learning rate's schedule after the warm-up.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "these are the schedules' usual names")]
pub enum LearningRateDecay {
    #[default]
    Linear,
    Cosine,
    Constant,
}

/// How a setting is given on the command line. It follows from the setting's type.
#[derive(Clone, Copy, Debug)]
pub enum SettingSyntax {
    /// One number or name.
    Single,
    /// No value: the flag alone sets the setting to `true`.
    Switch,
    /// `true` or `false`.
    TrueOrFalse,
    /// Any number of `NAME=NUMBER` pairs, which are set one at a time.
    Pairs,
}

/// Why a text is not a value of a setting.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum SettingTextError {
    #[error(transparent)]
    NotAnInteger(#[from] ParseIntError),
    #[error(transparent)]
    NotANumber(#[from] ParseFloatError),
    #[error(transparent)]
    NotABoolean(#[from] ParseBoolError),
    #[error(transparent)]
    UnknownName(#[from] JsonSchemaError),
    #[error("use NAME=NUMBER")]
    NotAPair,
}

/// A type that a training setting can have.
pub(super) trait SettingValue {
    const SYNTAX: SettingSyntax = SettingSyntax::Single;

    /// Replaces the value with the one that `text` spells. A map replaces only the named entry.
    fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError>;

    /// The value as the help shows it, or `None` if the help shows no default for this type.
    fn help_text(&self) -> Option<String> {
        None
    }
}

macro_rules! impl_setting_value_for_numbers {
    ($($number:ty),+) => {$(
        impl SettingValue for $number {
            fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError> {
                *self = text.parse::<Self>()?;
                Ok(())
            }

            fn help_text(&self) -> Option<String> {
                Some(self.to_string())
            }
        }
    )+};
}

impl_setting_value_for_numbers!(usize, u64, f32, f64);

macro_rules! impl_setting_value_for_enums {
    ($($names:ty),+) => {$(
        impl SettingValue for $names {
            fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError> {
                *self = parse_name(text)?;
                Ok(())
            }

            fn help_text(&self) -> Option<String> {
                json!(self).as_str().map(str::to_owned)
            }
        }
    )+};
}

impl_setting_value_for_enums!(TrainingMethod, LearningRateDecay);

impl SettingValue for bool {
    const SYNTAX: SettingSyntax = SettingSyntax::Switch;

    fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError> {
        *self = text.parse::<Self>()?;
        Ok(())
    }
}

impl<T: SettingValue + Default> SettingValue for Option<T> {
    // An optional boolean is as often turned off as on, so its flag always takes a value.
    const SYNTAX: SettingSyntax = match T::SYNTAX {
        SettingSyntax::Switch => SettingSyntax::TrueOrFalse,
        other => other,
    };

    fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError> {
        let mut value = T::default();
        value.set_from_text(text)?;
        *self = Some(value);
        Ok(())
    }
}

impl<Name: DeserializeOwned + Ord> SettingValue for BTreeMap<Name, f64> {
    const SYNTAX: SettingSyntax = SettingSyntax::Pairs;

    fn set_from_text(&mut self, text: &str) -> Result<(), SettingTextError> {
        let (name, number) = text.rsplit_once('=').ok_or(SettingTextError::NotAPair)?;
        let number: f64 = number.parse().map_err(|_| SettingTextError::NotAPair)?;
        self.insert(parse_name(name)?, number);
        Ok(())
    }
}

/// Parses a name in the same way as the recipe's parser does.
fn parse_name<T: DeserializeOwned>(name: &str) -> Result<T, JsonSchemaError> {
    fulmen_formats::text::from_value(&Value::from(name))
}
