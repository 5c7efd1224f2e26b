//! Parses the fields of a request that say how it is read: its attention mode, effort, orders,
//! reasoning and temperatures. Most of them stand under `kwargs`.

use crate::attention::AttentionMode;
use crate::calibration::CalibrationOverrides;
use crate::error::{RequestSettingError, RequestShapeError};
use crate::json::{Json, JsonStyle};
use crate::limits::MAX_ANALYSIS_TOKENS;
use crate::profile::Orders;
use crate::question::QuestionType;

/// The levels of effort, or *tiers*, that a request may name. All of them run as `fast`.
const EFFORT_TIERS: [&str; 3] = ["fast", "balanced", "thorough"];

/// The key under `kwargs.temperature` for requests that have an image.
const IMAGE_KEY: &str = "image";

/// The value of `kwargs.<key>`, unless it is absent or `null`.
fn kwarg<'a>(body: &'a Json, key: &str) -> Option<&'a Json> {
    body.get("kwargs")?.get(key)
}

/// The mode may stand at the top level, under `kwargs`, or in both places if the two agree.
pub fn attention_mode(body: &Json) -> Result<Option<AttentionMode>, RequestSettingError> {
    let top_level = parse_attention_mode(body.get("attention_mode"))?;
    let in_kwargs = parse_attention_mode(kwarg(body, "attention_mode"))?;
    if top_level.is_some() && in_kwargs.is_some() && top_level != in_kwargs {
        return Err(RequestSettingError::AttentionModesDisagree);
    }
    Ok(top_level.or(in_kwargs))
}

fn parse_attention_mode(
    value: Option<&Json>,
) -> Result<Option<AttentionMode>, RequestSettingError> {
    let Some(value) = value else {
        return Ok(None);
    };
    match value.as_str().and_then(AttentionMode::from_name) {
        Some(mode) => Ok(Some(mode)),
        None => Err(RequestSettingError::UnknownAttentionMode {
            found: value.excerpt(),
        }),
    }
}

/// `effort` is a tier's name, or an object that has the name under `tier`.
pub fn effort(body: &Json) -> Result<Option<String>, RequestSettingError> {
    let Some(effort) = body.get("effort") else {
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
pub fn orders(body: &Json) -> Result<Option<Orders>, RequestSettingError> {
    let Some(value) = kwarg(body, "readout").and_then(|readout| readout.get("orders")) else {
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
pub fn reasoning(body: &Json) -> Result<Option<usize>, RequestSettingError> {
    let top_level = body
        .get("reasoning")
        .filter(|value| **value == Json::Bool(true));
    let value = match kwarg(body, "reasoning").or(top_level) {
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
/// `top_level` is a temperature outside `kwargs`. Clients of chat models send 0 there to ask for
/// the same answer each time, which they always get, so 0 sets nothing.
pub fn calibration_overrides(
    body: &Json,
    top_level: Option<&Json>,
) -> Result<CalibrationOverrides, RequestSettingError> {
    let mut overrides = CalibrationOverrides {
        noul_floor: parse_number("kwargs.noul_floor", kwarg(body, "noul_floor"))?,
        ..Default::default()
    };

    let top_level = top_level.filter(|value| value.as_f64() != Some(0.0));
    let temperature = kwarg(body, "temperature").or(top_level);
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
        parse_number("temperature", value)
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

/// `key` names the value in an error.
fn parse_number(
    key: &'static str,
    value: Option<&Json>,
) -> Result<Option<f64>, RequestSettingError> {
    let Some(value) = value else {
        return Ok(None);
    };
    match value.as_f64() {
        Some(number) => Ok(Some(number)),
        None => Err(RequestSettingError::NotANumber {
            key,
            found: value.excerpt(),
        }),
    }
}

pub fn debug(body: &Json) -> Result<bool, RequestShapeError> {
    match body.get("debug") {
        None => Ok(false),
        Some(Json::Bool(debug)) => Ok(*debug),
        Some(_) => Err(RequestShapeError::DebugNotBoolean),
    }
}
