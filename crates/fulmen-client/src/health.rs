//! What a server's `/health` tells about its answers.

use std::path::Path;

use fulmen_decision::json::Json;
use fulmen_decision::{AttentionMode, Calibration, QuestionType, Temperatures};
use fulmen_formats::sha256;
use fulmen_formats::stored::MadeFrom;
use serde_json::json;

pub(crate) struct Health {
    /// Only Fulmen returns raw logits.
    pub is_fulmen: bool,
    /// Whether a request may turn the second reading order off.
    pub has_orders: bool,
    pub calibration: Option<Calibration>,
    /// H2O's shim shows the temperatures of this mode alone.
    pub mode: Option<AttentionMode>,
    /// What must not change during a read, nor differ between shards.
    pub made_from: MadeFrom,
}

impl Health {
    /// `model` picks one of Fulmen's adapters.
    pub fn new(whole: &Json, model: &str) -> Self {
        let adapters = if let Some(Json::Array(adapters)) = whole.get("adapters") {
            &adapters[..]
        } else {
            &[]
        };
        let is_named = |adapter: &&Json| {
            adapter
                .get("model")
                .and_then(Json::as_str)
                .is_some_and(|name| {
                    name == model || name.split_once('/').is_some_and(|(_, own)| own == model)
                })
        };
        let body = adapters.iter().find(is_named).unwrap_or(whole);
        let ours = body
            .get("temperatures")
            .and_then(|by_mode| serde_json::from_value::<Calibration>(json!(by_mode)).ok());
        let is_fulmen = ours.is_some() && body.get("contract").is_some();
        let calibration = ours.or_else(|| {
            Some(Calibration {
                causal: shim_temperatures(body)?,
                ..Default::default()
            })
        });
        let calibration =
            calibration.filter(|calibration| calibration.validate(Path::new("")).is_ok());
        // Raw logits do not depend on the temperatures, so those may be reloaded meanwhile.
        let settings = [
            "model",
            "made_from",
            "contract",
            "weights",
            "shim",
            "layout",
        ]
        .map(|key| body.get(key));
        let served_as =
            sha256(json!((settings, calibration.as_ref().filter(|_| !is_fulmen))).to_string());
        Self {
            is_fulmen,
            has_orders: body.get("readout").is_some(),
            mode: body
                .get("attention_mode")
                .and_then(|mode| AttentionMode::from_name(mode.as_str()?)),
            made_from: [("served_as".into(), served_as)].into(),
            calibration,
        }
    }
}

fn shim_temperatures(body: &Json) -> Option<Temperatures> {
    let mut temperatures = Temperatures {
        noul_floor: body
            .get("noul_floor")
            .and_then(|floor| floor.get("value").unwrap_or(floor).as_f64())
            .unwrap_or(0.0),
        image: body
            .get("images")
            .and_then(|images| images.get("temperature")?.as_f64()),
        ..Default::default()
    };
    for kind in QuestionType::ALL {
        temperatures.set(
            kind,
            body.get("temperature_by_type")?
                .get(kind.name())?
                .as_f64()?,
        );
    }
    Some(temperatures)
}
