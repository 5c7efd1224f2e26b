//! What a server's `/health` reveals about how it computes its answers.
//!
//! Two kinds of body are understood: Fulmen's own, and that of the shim, the server that H2O
//! publishes with its models.

use std::path::Path;

use fulmen_data::TrainingRecord;
use fulmen_decision::json::Json;
use fulmen_decision::{AttentionMode, Calibration, QuestionType, Temperatures};
use fulmen_formats::identity::Lineage;
use fulmen_formats::{Arithmetic, sha256};
use serde_json::json;

/// The fields of `/health` that identify the model and how it is served.
const IDENTITY_KEYS: [&str; 6] = [
    "model",
    "made_from",
    "contract",
    "weights",
    "shim",
    "layout",
];

/// A server's capabilities and settings.
pub(crate) struct ServerInfo {
    /// Whether the server is Fulmen's, which alone can return raw logits, which are those before
    /// any temperature.
    pub is_fulmen: bool,
    /// Whether a request can turn off the server's second read with the options in another order.
    pub accepts_orders_setting: bool,
    /// The temperatures that the server reports, if they are valid.
    pub calibration: Option<Calibration>,
    /// The server's attention mode. H2O's shim reports the temperatures of this mode alone.
    pub mode: Option<AttentionMode>,
    /// What the server computes in. Only Fulmen reports that.
    pub arithmetic: Option<Arithmetic>,
    /// The format to which the server has converted its weights, if any.
    pub weights_format: Option<String>,
    /// The identity of the model, and its sources. Only Fulmen reports that.
    pub lineage: Option<Lineage>,
    /// The id of the served model's training record. Only Fulmen reports that.
    pub training_id: Option<String>,
    /// A hash of the settings that must neither change during a run nor differ between shards.
    pub settings_hash: String,
}

impl ServerInfo {
    /// Interprets the body of `/health`. `model` selects one of a Fulmen server's adapters.
    pub fn from_health(health: &Json, model: &str) -> Self {
        let body = adapter_health(health, model).unwrap_or(health);
        let fulmen_calibration = body
            .get("temperatures")
            .and_then(|by_mode| serde_json::from_value::<Calibration>(json!(by_mode)).ok());
        let is_fulmen = fulmen_calibration.is_some() && body.get("contract").is_some();
        let calibration = fulmen_calibration
            .or_else(|| shim_calibration(body))
            .filter(|calibration| calibration.validate(Path::new("")).is_ok());

        // Raw logits do not depend on the temperatures, so a Fulmen server may change its
        // temperatures during a run.
        let hashed_calibration = if is_fulmen {
            None
        } else {
            calibration.as_ref()
        };
        let identity = IDENTITY_KEYS.map(|key| body.get(key));
        let settings_hash = sha256(json!((identity, hashed_calibration)).to_string());
        Self {
            is_fulmen,
            accepts_orders_setting: body.get("readout").is_some(),
            calibration,
            mode: body
                .get("attention_mode")
                .and_then(Json::as_str)
                .and_then(AttentionMode::from_name),
            arithmetic: body
                .get(Arithmetic::KEY)
                .and_then(Json::as_str)
                .and_then(Arithmetic::from_name),
            weights_format: body
                .get("weights")
                .and_then(Json::as_str)
                .filter(|_| is_fulmen)
                .map(String::from),
            lineage: body
                .get("identity")
                .and_then(|identity| serde_json::from_value::<Lineage>(json!(identity)).ok())
                .filter(|lineage| lineage.model.has_digests()),
            training_id: body
                .get("made_from")
                .and_then(|made_from| made_from.get(TrainingRecord::KEY)?.as_str())
                .map(String::from),
            settings_hash,
        }
    }
}

/// The entry of `adapters` whose name is `model`, with or without the part up to its first slash.
fn adapter_health<'a>(health: &'a Json, model: &str) -> Option<&'a Json> {
    let Json::Array(adapters) = health.get("adapters")? else {
        return None;
    };
    adapters.iter().find(|adapter| {
        let Some(name) = adapter.get("model").and_then(Json::as_str) else {
            return false;
        };
        name == model
            || name
                .split_once('/')
                .is_some_and(|(_, short_name)| short_name == model)
    })
}

/// The temperatures in the health report of H2O's shim, if it has one for every question type.
fn shim_calibration(body: &Json) -> Option<Calibration> {
    let noul_floor = body
        .get("noul_floor")
        .and_then(|floor| floor.get("value").unwrap_or(floor).as_f64());
    let mut temperatures = Temperatures {
        noul_floor: noul_floor.unwrap_or(0.0),
        image: body
            .get("images")
            .and_then(|images| images.get("temperature")?.as_f64()),
        ..Default::default()
    };
    let by_type = body.get("temperature_by_type")?;
    for kind in QuestionType::ALL {
        temperatures.set(kind, by_type.get(kind.name())?.as_f64()?);
    }
    Some(Calibration {
        causal: temperatures,
        ..Default::default()
    })
}
