//! Finds the keys of H2O's `serve_config.json` that Fulmen does not use.
//!
//! H2O has not documented every key, so such a key gets a notice and is not refused.

use std::path::Path;

use fulmen_formats::{FormatError, text};
use serde_json::{Value, json};

use crate::contract::Contract;
use crate::serve_config::ServeConfig;

/// The keys that are read for every model. A key within an object follows that object's name.
const SHARED_KEYS: [&str; 18] = [
    "model",
    "noul_floor",
    "temperature.choice",
    "temperature.noul",
    "temperature.score",
    "prompt.selector",
    "prompt.max_state_tokens",
    "image.temperature",
    "image.max_images",
    "readout.orders",
    "two_way.default",
    "two_way.temperature.choice",
    "two_way.temperature.noul",
    "two_way.temperature.score",
    "two_way.noul_floor",
    "two_way.image_temperature",
    "two_way.probe_reference",
    "two_way.probe_tolerance",
];
/// The keys that are read only for a model whose contract is confirmed, which is H2O's 4B.
const CONFIRMED_KEYS: [&str; 10] = [
    "labels",
    "max_options",
    "prompt.system",
    "prompt.prefill",
    "prompt.default_instructions",
    "prompt.chat_template",
    "prompt.enable_thinking",
    "prompt.layout",
    "prompt.state_compact",
    "image.max_pixels",
];
/// The keys that cannot change an answer: provenance, and settings of H2O's own engines.
const HARMLESS_KEYS: [&str; 5] = [
    "base_model",
    "base_model_revision",
    "two_way.label_rows",
    "box.mode",
    "box.max_tokens",
];

impl ServeConfig {
    /// The keys of the config at `path` that [`open`](Self::open) neither applies to `contract` nor
    /// knows to be harmless.
    pub fn unused_keys(path: &Path, contract: &Contract) -> Result<Vec<String>, FormatError> {
        let mut known: Vec<String> = SHARED_KEYS.map(String::from).into();
        known.extend(HARMLESS_KEYS.map(String::from));
        if contract.confirmed {
            known.extend(CONFIRMED_KEYS.map(String::from));
        }
        if let Value::Object(box_keys) = json!(contract.boxes) {
            known.extend(box_keys.keys().map(|key| format!("box.{key}")));
        }
        let mut unused = Vec::new();
        collect_unused(&text::read_json(path)?, "", &known, &mut unused);
        Ok(unused)
    }
}

fn collect_unused(section: &Value, prefix: &str, known: &[String], unused: &mut Vec<String>) {
    for (key, value) in section.as_object().into_iter().flatten() {
        let name = format!("{prefix}{key}");
        let inner_prefix = format!("{name}.");
        if known.iter().any(|known| known.starts_with(&inner_prefix)) {
            collect_unused(value, &inner_prefix, known, unused);
        } else if !known.contains(&name) {
            unused.push(name);
        }
    }
}
