//! The parts of a request that say how it is read: its mode, effort, orders, reasoning and temperatures.

use crate::json::Json;
use crate::reasoning::MAX_ANALYSIS_TOKENS;
use crate::{AttentionMode, Orders, QuestionType, RequestError, Tempering};

const EFFORT_TIERS: [&str; 3] = ["fast", "balanced", "thorough"];

fn unknown(name: &str, value: &Json, advice: &str) -> RequestError {
    RequestError::Setting(format!("{name} {} is unknown; {advice}", value.excerpt()))
}

pub fn attention_mode(body: &Json) -> Result<Option<AttentionMode>, RequestError> {
    let read = |holder: Option<&Json>| {
        let Some(name) = holder.and_then(|holder| holder.get("attention_mode")) else {
            return Ok(None);
        };
        let mode = name.as_str().and_then(AttentionMode::from_name);
        mode.map(Some)
            .ok_or_else(|| unknown("attention_mode", name, "use causal or bidirectional"))
    };
    match (read(Some(body))?, read(body.get("kwargs"))?) {
        (Some(first), Some(second)) if first != second => Err(RequestError::Setting(
            "attention_mode and kwargs.attention_mode disagree; send one".into(),
        )),
        (first, second) => Ok(first.or(second)),
    }
}

pub fn effort(body: &Json) -> Result<Option<String>, RequestError> {
    let Some(effort) = body.get("effort") else {
        return Ok(None);
    };
    let tier = effort.get("tier").unwrap_or(effort);
    let known = tier.as_str().filter(|tier| EFFORT_TIERS.contains(tier));
    known
        .map(|tier| Some(tier.into()))
        .ok_or_else(|| unknown("effort", tier, &format!("use {}", EFFORT_TIERS.join(", "))))
}

pub fn orders(body: &Json) -> Result<Option<Orders>, RequestError> {
    let given = body
        .get("kwargs")
        .and_then(|kwargs| kwargs.get("readout")?.get("orders"));
    let read = |given: &Json| {
        let spelling = serde_json::Value::from(given.to_text(crate::json::JsonStyle::Compact));
        spelling
            .try_into()
            .map_err(|advice: String| unknown("kwargs.readout.orders", given, &advice))
    };
    given.map(read).transpose()
}

/// At the top level only `true` counts: clients of chat models send an object there that means something else.
pub fn reasoning(body: &Json) -> Result<Option<usize>, RequestError> {
    let at_top = body
        .get("reasoning")
        .filter(|given| **given == Json::Bool(true));
    match body
        .get("kwargs")
        .and_then(|kwargs| kwargs.get("reasoning"))
        .or(at_top)
    {
        None | Some(Json::Bool(false)) => Ok(None),
        Some(Json::Bool(true)) => Ok(Some(MAX_ANALYSIS_TOKENS)),
        Some(given) => {
            let limit = given
                .get("max_tokens")
                .and_then(|limit| limit.to_text(crate::json::JsonStyle::Compact).parse().ok());
            let advice = format!(
                "use true, or {{\"max_tokens\": N}} with N from 1 to {MAX_ANALYSIS_TOKENS}"
            );
            limit
                .filter(|limit| (1..=MAX_ANALYSIS_TOKENS).contains(limit))
                .map(Some)
                .ok_or_else(|| unknown("kwargs.reasoning", given, &advice))
        }
    }
}

/// Only under `kwargs`: clients of chat models send a top-level `temperature` that means something else.
pub fn tempering(body: &Json) -> Result<Tempering, RequestError> {
    let given = |key| body.get("kwargs").and_then(|kwargs| kwargs.get(key));
    let number = |name: &str, value: Option<&Json>| {
        value
            .map(|value| {
                value
                    .as_f64()
                    .ok_or_else(|| unknown(name, value, "use a number"))
            })
            .transpose()
    };
    let mut tempering = Tempering {
        noul_floor: number("kwargs.noul_floor", given("noul_floor"))?,
        ..Default::default()
    };
    let by_type = given("temperature").filter(|given| given.as_object().is_some());
    let mut types = by_type
        .and_then(Json::as_object)
        .into_iter()
        .flat_map(|entries| entries.keys());
    if let Some(other) = types
        .find(|key| *key != "image" && QuestionType::ALL.iter().all(|kind| kind.name() != *key))
    {
        return Err(unknown(
            "kwargs.temperature's type",
            &Json::String(other.clone()),
            "use choice, noul, score or image",
        ));
    }
    let names = QuestionType::ALL
        .map(QuestionType::name)
        .into_iter()
        .chain(["image"]);
    for (name, temperature) in names.zip(
        tempering
            .temperatures
            .iter_mut()
            .chain([&mut tempering.image]),
    ) {
        *temperature = number(
            "kwargs.temperature",
            by_type.map_or(given("temperature"), |by_type| by_type.get(name)),
        )?;
    }
    tempering
        .validate()
        .map(|()| tempering)
        .map_err(|reason| RequestError::Setting(format!("in kwargs, {reason}")))
}
