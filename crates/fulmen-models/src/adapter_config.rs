//! `adapter_config.json`, the configuration of a LoRA adapter in PEFT's folder format.

use std::path::Path;

use fulmen_formats::{FormatError, text};
use regex::Regex;
use serde::Deserialize;
use serde_json::Value;

/// PEFT options that change the arithmetic in ways that plain LoRA does not cover.
const UNSUPPORTED_OPTIONS: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "fan_in_fan_out",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
];
/// These initializations change the base model's weights, so the adapter does not fit the original.
const UNSUPPORTED_INITIALIZATIONS: [&str; 4] = ["pissa", "olora", "corda", "loftq"];

/// The keys of `adapter_config.json` that Fulmen uses.
#[derive(Clone, Debug, Deserialize)]
pub struct AdapterConfig {
    /// The base model's name on the hub, or its path.
    #[serde(rename = "base_model_name_or_path")]
    pub base: Option<String>,
    /// The base model's revision.
    pub revision: Option<String>,
    /// The rank of every LoRA branch.
    #[serde(rename = "r")]
    pub rank: usize,
    /// The numerator of [`scale`](Self::scale).
    #[serde(rename = "lora_alpha")]
    pub alpha: f32,
    /// Whether the scale is `alpha / sqrt(rank)`, rather than `alpha / rank`.
    #[serde(default)]
    pub use_rslora: bool,
    /// Matches the modules that must have a LoRA branch. `None` if `target_modules` alone does not
    /// say which those are.
    #[serde(skip)]
    pub targets: Option<Regex>,
}

/// Why an adapter's config does not describe plain LoRA.
#[derive(Debug, thiserror::Error)]
enum UnsupportedAdapter {
    #[error("peft_type is {found}; Fulmen reads LORA adapters")]
    PeftType { found: Value },
    #[error("{key} is not supported; merge the adapter with PEFT and load the result")]
    PeftOption { key: &'static str },
    #[error("init_lora_weights is {found:?}; convert the adapter to plain LoRA with PEFT")]
    Initialization { found: String },
    #[error("r must be at least 1")]
    ZeroRank,
}

impl AdapterConfig {
    /// The file's name inside an adapter folder.
    pub const FILE: &str = "adapter_config.json";

    /// Reads the config of the adapter in `folder`.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let path = folder.join(Self::FILE);
        let keys: Value = text::read_json(&path)?;
        require_plain_lora(&keys).map_err(|error| FormatError::invalid(&path, error))?;
        let mut config: Self =
            text::from_value(&keys).map_err(|error| FormatError::invalid(&path, error))?;
        if config.rank == 0 {
            return Err(FormatError::invalid(&path, UnsupportedAdapter::ZeroRank));
        }
        if !is_set(&keys["layers_to_transform"]) && !is_set(&keys["exclude_modules"]) {
            config.targets = target_pattern(&keys["target_modules"]);
        }
        Ok(config)
    }

    /// The factor on the output of each LoRA branch.
    pub fn scale(&self) -> f32 {
        let rank = self.rank as f32;
        if self.use_rslora {
            self.alpha / rank.sqrt()
        } else {
            self.alpha / rank
        }
    }
}

fn require_plain_lora(keys: &Value) -> Result<(), UnsupportedAdapter> {
    if keys["peft_type"] != "LORA" {
        let found = keys["peft_type"].clone();
        return Err(UnsupportedAdapter::PeftType { found });
    }
    for key in UNSUPPORTED_OPTIONS {
        if is_set(&keys[key]) {
            return Err(UnsupportedAdapter::PeftOption { key });
        }
    }
    let initialization = keys["init_lora_weights"].as_str().unwrap_or_default();
    for unsupported in UNSUPPORTED_INITIALIZATIONS {
        if initialization.starts_with(unsupported) {
            let found = initialization.to_owned();
            return Err(UnsupportedAdapter::Initialization { found });
        }
    }
    Ok(())
}

/// Whether an option is in use. PEFT writes an unused one as null, false or an empty collection.
fn is_set(option: &Value) -> bool {
    match option {
        Value::Null | Value::Bool(false) => false,
        Value::Array(entries) => !entries.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

/// Turns `target_modules` into a regex over whole module names. PEFT matches a string as a regex
/// against the whole name, and each entry of a list against the name's last components.
fn target_pattern(target_modules: &Value) -> Option<Regex> {
    let pattern = match target_modules {
        Value::String(pattern) if pattern == "all-linear" => ".*".to_owned(),
        Value::String(pattern) => pattern.clone(),
        Value::Array(entries) => {
            let suffixes: Vec<String> = entries
                .iter()
                .filter_map(Value::as_str)
                .map(regex::escape)
                .collect();
            format!(r"(.*\.)?({})", suffixes.join("|"))
        }
        _ => return None,
    };
    // Python's regexes have features that the `regex` crate lacks. A pattern that uses such a
    // feature gives `None`, and the adapter's modules are then not checked against it.
    Regex::new(&format!("^({pattern})$")).ok()
}
