//! Validates the fields of a request that say how it is read: its attention mode, effort,
//! orders, reasoning and temperatures. Most of them stand under `kwargs`.

use super::body::{RequestKwargs, SystemOneRequest};
use crate::attention::AttentionMode;
use crate::calibration::CalibrationOverrides;
use crate::error::RequestSettingError;
use crate::json::{Json, JsonStyle};
use crate::limits::MAX_ANALYSIS_TOKENS;
use crate::profile::Orders;
use crate::question::QuestionType;

/// The levels of effort, or *tiers*, that a request may name. All of them run as `fast`.
const EFFORT_TIERS: [&str; 3] = ["fast", "balanced", "thorough"];

/// The key under `kwargs.temperature` for requests that have an image.
const IMAGE_KEY: &str = "image";

/// The mode may stand at the top level, under `kwargs`, or in both places if the two agree.
pub fn attention_mode(
    body: &SystemOneRequest,
    kwargs: &RequestKwargs,
) -> Result<Option<AttentionMode>, RequestSettingError> {
    let top_level = body.attention_mode;
    let in_kwargs = kwargs.attention_mode;
    if top_level.is_some() && in_kwargs.is_some() && top_level != in_kwargs {
        return Err(RequestSettingError::AttentionModesDisagree);
    }
    Ok(top_level.or(in_kwargs))
}

/// `effort` is a tier's name, or an object that has the name under `tier`.
pub fn effort(body: &SystemOneRequest) -> Result<Option<String>, RequestSettingError> {
    let Some(effort) = &body.effort else {
        return Ok(None);
    };
    let tier = effort.get("tier").unwrap_or(effort);
    match tier.as_str() {
        Some(name) if EFFORT_TIERS.contains(&name) => Ok(Some(name.to_owned())),
        _ => Err(RequestSettingError::UnknownEffort {
            found: tier.excerpt(),
        }),
    }
}

/// Parses `kwargs.readout.orders`, which says when a choice is also read with its options reversed.
pub fn orders(kwargs: &RequestKwargs) -> Result<Option<Orders>, RequestSettingError> {
    let readout = kwargs.readout.as_ref();
    let Some(value) = readout.and_then(|readout| readout.get("orders")) else {
        return Ok(None);
    };
    let text = serde_json::Value::String(value.to_text(JsonStyle::Compact));
    match Orders::try_from(text) {
        Ok(orders) => Ok(Some(orders)),
        Err(_) => Err(RequestSettingError::UnknownOrders {
            found: value.excerpt(),
        }),
    }
}

/// The most tokens in each analysis, if the request asks for reasoning.
///
/// At the top level only `"reasoning": true` counts, because clients of chat models send an object
/// there that means something else.
pub fn reasoning(
    body: &SystemOneRequest,
    kwargs: &RequestKwargs,
) -> Result<Option<usize>, RequestSettingError> {
    let top_level = body.reasoning.map(Json::Bool);
    let value = match kwargs.reasoning.as_ref().or(top_level.as_ref()) {
        None | Some(Json::Bool(false)) => return Ok(None),
        Some(Json::Bool(true)) => return Ok(Some(MAX_ANALYSIS_TOKENS)),
        Some(value) => value,
    };
    let max_tokens = value
        .get("max_tokens")
        .and_then(|count| count.to_text(JsonStyle::Compact).parse::<usize>().ok());
    match max_tokens {
        Some(count) if (1..=MAX_ANALYSIS_TOKENS).contains(&count) => Ok(Some(count)),
        _ => Err(RequestSettingError::UnknownReasoning {
            found: value.excerpt(),
        }),
    }
}

/// Parses `kwargs.noul_floor` and `kwargs.temperature`. The temperature is one number for all
/// questions, or an object with a number for some of the types and for images.
///
/// The temperature may also stand at the top level. Clients of chat models send 0 there to ask for
/// the same answer each time, which they always get, so 0 sets nothing.
pub fn calibration_overrides(
    body: &SystemOneRequest,
    kwargs: &RequestKwargs,
) -> Result<CalibrationOverrides, RequestSettingError> {
    let mut overrides = CalibrationOverrides {
        noul_floor: kwargs.noul_floor,
        ..Default::default()
    };

    let top_level = body
        .temperature
        .as_ref()
        .filter(|value| value.as_f64() != Some(0.0));
    let temperature = kwargs.temperature.as_ref().or(top_level);
    if let Some(Json::Object(by_name)) = temperature {
        for name in by_name.keys() {
            if name != IMAGE_KEY && QuestionType::from_name(name).is_none() {
                return Err(RequestSettingError::UnknownTemperatureType {
                    found: Json::String(name.clone()).excerpt(),
                });
            }
        }
    }
    let temperature_for = |name: &str| {
        let value = match temperature {
            Some(by_name @ Json::Object(_)) => by_name.get(name),
            shared => shared,
        };
        value.map(parse_temperature).transpose()
    };
    for kind in QuestionType::ALL {
        overrides.temperatures[kind] = temperature_for(kind.name())?;
    }
    overrides.image = temperature_for(IMAGE_KEY)?;

    overrides
        .validate()
        .map_err(RequestSettingError::CalibrationOutOfRange)?;
    Ok(overrides)
}

fn parse_temperature(value: &Json) -> Result<f64, RequestSettingError> {
    value
        .as_f64()
        .ok_or_else(|| RequestSettingError::NotANumber {
            key: "temperature",
            found: value.excerpt(),
        })
}
