//! The parts of a request that say how it is read: its mode, effort, orders and temperatures.

use crate::json::Json;
use crate::{AttentionMode, Orders, QuestionType, RequestError, Tempering};

const EFFORT_TIERS: [&str; 3] = ["fast", "balanced", "thorough"];

fn unknown(name: &str, value: &Json, advice: &str) -> RequestError {
    RequestError::Setting(format!("{name} {} is unknown; {advice}", value.excerpt()))
}

pub fn attention_mode(body: &Json) -> Result<Option<AttentionMode>, RequestError> {
    let read = |holder: Option<&Json>| {
        let Some(name) = holder.and_then(|holder| holder.get("attention_mode")) else { return Ok(None) };
        let mode = name.as_str().and_then(AttentionMode::from_name);
        mode.map(Some).ok_or_else(|| unknown("attention_mode", name, "use causal or bidirectional"))
    };
    match (read(Some(body))?, read(body.get("kwargs"))?) {
        (Some(first), Some(second)) if first != second => {
            Err(RequestError::Setting("attention_mode and kwargs.attention_mode disagree; send one".into()))
        }
        (first, second) => Ok(first.or(second)),
    }
}

pub fn effort(body: &Json) -> Result<Option<String>, RequestError> {
    let Some(effort) = body.get("effort") else { return Ok(None) };
    let tier = effort.get("tier").unwrap_or(effort);
    let known = tier.as_str().filter(|tier| EFFORT_TIERS.contains(tier));
    known
        .map(|tier| Some(tier.into()))
        .ok_or_else(|| unknown("effort", tier, &format!("use {}", EFFORT_TIERS.join(", "))))
}

pub fn orders(body: &Json) -> Result<Option<Orders>, RequestError> {
    let given = body.get("kwargs").and_then(|kwargs| kwargs.get("readout")?.get("orders"));
    let read = |given: &Json| {
        let spelling = serde_json::Value::from(given.to_text(crate::json::JsonStyle::Compact));
        spelling.try_into().map_err(|advice: String| unknown("kwargs.readout.orders", given, &advice))
    };
    given.map(read).transpose()
}

/// Only under `kwargs`: clients of chat models send a top-level `temperature` that means something else.
pub fn tempering(body: &Json) -> Result<Tempering, RequestError> {
    let given = |key| body.get("kwargs").and_then(|kwargs| kwargs.get(key));
    let number = |name: &str, value: Option<&Json>| {
        value.map(|value| value.as_f64().ok_or_else(|| unknown(name, value, "use a number"))).transpose()
    };
    let mut tempering =
        Tempering { noul_floor: number("kwargs.noul_floor", given("noul_floor"))?, ..Default::default() };
    let by_type = given("temperature").filter(|given| given.as_object().is_some());
    let mut types = by_type.and_then(Json::as_object).into_iter().flat_map(|entries| entries.keys());
    if let Some(other) = types.find(|key| QuestionType::ALL.iter().all(|kind| kind.name() != *key)) {
        return Err(unknown(
            "kwargs.temperature's type",
            &Json::String(other.clone()),
            "use choice, noul or score",
        ));
    }
    for (kind, temperature) in QuestionType::ALL.into_iter().zip(&mut tempering.temperatures) {
        *temperature = number(
            "kwargs.temperature",
            by_type.map_or(given("temperature"), |by_type| by_type.get(kind.name())),
        )?;
    }
    tempering
        .validate()
        .map(|()| tempering)
        .map_err(|reason| RequestError::Setting(format!("in kwargs, {reason}")))
}
