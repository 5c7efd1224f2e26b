//! Reads H2O's `serve_config.json` as changes to a built-in contract, a calibration and a profile.
//!
//! "The 4B" and "the 31B" are the two released models, H2O-Lightning-4B and H2O-Lightning-31B.

use std::path::Path;

use fulmen_formats::{FormatError, JsonSchemaError, text};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::attention::AttentionMode;
use crate::calibration::{Calibration, Temperatures};
use crate::contract::{BoxRules, Contract};
use crate::decision_file::DecisionFile;
use crate::error::BoxedError;
use crate::profile::{ProfileChoice, ProfileKeys};

/// The keys of `serve_config.json` that affect decisions. List a new one in
/// `serve_config_keys.rs` too.
#[derive(Deserialize)]
pub struct ServeConfig {
    model: String,
    #[serde(default)]
    prompt: PromptKeys,
    labels: Option<Vec<String>>,
    max_options: Option<usize>,
    temperature: TemperatureKey,
    #[serde(default)]
    noul_floor: f64,
    image: Option<ImageKeys>,
    #[serde(default, rename = "box")]
    boxes: Option<serde_json::Map<String, Value>>,
    two_way: Option<TwoWayKeys>,
    #[serde(default)]
    readout: Value,
}

/// The answers of the released weights to H2O's *probes*, fixed requests with which a server checks
/// itself. The probes are read two-way at temperature 1.
pub struct ProbeReference {
    /// For each probe request, the probabilities by question id and option key.
    pub answers: Vec<IndexMap<String, IndexMap<String, f64>>>,
    /// How far a probability may be from its reference.
    pub tolerance: f64,
}

/// The length to which the 4B cuts a record under the selector `headtail`, which keeps the record's
/// start and end, if its config does not say.
const DEFAULT_HEAD_TAIL_TOKENS: usize = 32_000;
/// By default, a box's confidence is the model's answer to whether the box fits its target closely.
const DEFAULT_BOX_CONFIDENCE: &str = "tightness";
/// The value of `box.mode` under which the model writes the box.
const GENERATED_BOX_MODE: &str = "generate";
const DEFAULT_PROBE_TOLERANCE: f64 = 0.05;

#[derive(Default, Deserialize)]
struct PromptKeys {
    system: Option<String>,
    /// The text that starts the assistant's turn, just before the label token. `prefill` is H2O's
    /// name for that text, and does not mean the prefill phase of inference.
    prefill: Option<String>,
    default_instructions: Option<String>,
    chat_template: Option<bool>,
    enable_thinking: Option<bool>,
    layout: Option<String>,
    state_compact: Option<bool>,
    selector: Option<String>,
    max_state_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct ImageKeys {
    temperature: Option<f64>,
    max_images: Option<usize>,
    max_pixels: Option<usize>,
}

#[derive(Deserialize)]
struct TwoWayKeys {
    temperature: Option<TemperatureKey>,
    noul_floor: Option<f64>,
    image_temperature: Option<f64>,
    default: Option<String>,
    #[serde(default)]
    probe_reference: Value,
    probe_tolerance: Option<f64>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(
    untagged,
    expecting = "a number, or an object with the numbers choice, noul and score"
)]
enum TemperatureKey {
    Shared(f64),
    ByType { choice: f64, noul: f64, score: f64 },
}

impl TemperatureKey {
    fn into_temperatures(self, noul_floor: f64, image: Option<f64>) -> Temperatures {
        let (choice, noul, score) = match self {
            Self::Shared(temperature) => (temperature, temperature, temperature),
            Self::ByType {
                choice,
                noul,
                score,
            } => (choice, noul, score),
        };
        Temperatures {
            choice,
            noul,
            score,
            image,
            noul_floor,
            ..Default::default()
        }
    }
}

/// Why a `serve_config.json` is refused. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ServeConfigError {
    /// A key of the `prompt` block asks for another layout than the built-in contract has.
    #[error(
        "prompt.{key} differs from the released model's; remove it, and describe the layout in a \
         contract"
    )]
    UnsupportedPromptKey { key: &'static str },
    #[error("box: {cause}")]
    InvalidBoxRules { cause: BoxedError },
    #[error("two_way.probe_reference: {cause}")]
    InvalidProbeReference { cause: JsonSchemaError },
    #[error("two_way.default is {name:?}; use causal or bidirectional")]
    UnknownAttentionMode { name: String },
}

impl PromptKeys {
    fn check_layout(&self) -> Result<(), ServeConfigError> {
        let key = if self.chat_template == Some(false) {
            "chat_template"
        } else if self.enable_thinking == Some(true) {
            "enable_thinking"
        } else if self.state_compact == Some(false) {
            "state_compact"
        } else if self.layout.as_ref().is_some_and(|layout| layout != "plain") {
            "layout"
        } else {
            return Ok(());
        };
        Err(ServeConfigError::UnsupportedPromptKey { key })
    }
}

impl ServeConfig {
    /// The file's name inside a model's folder.
    pub const FILE: &str = "serve_config.json";
    /// The 31B keeps its two-way temperatures in a second file.
    pub const TWO_WAY_FILE: &str = "serve_config_two_way.json";

    /// Reads the config in `folder` on top of the architecture's `contract`.
    pub fn open(folder: &Path, mut contract: Contract) -> Result<DecisionFile, FormatError> {
        let path = folder.join(Self::FILE);
        let config: Self = text::read_json(&path)?;

        // Of the built-in contracts, only the 4B's is `confirmed`, which means that its layout is
        // known to be the one that the model was trained on. So that flag tells the two models
        // apart.
        let is_4b = contract.confirmed;
        // Only the 4B's prompt keys are documented, so the 31B's are not interpreted.
        if is_4b {
            config
                .apply_prompt_keys(&mut contract)
                .map_err(|error| FormatError::invalid(&path, error))?;
        }
        if let Some(rules) = &mut contract.boxes {
            *rules = config.merged_box_rules(rules).map_err(|cause| {
                FormatError::invalid(&path, ServeConfigError::InvalidBoxRules { cause })
            })?;
        }
        let attention_mode = config.default_attention_mode(&path)?;

        let two_way_config = Self::read_if_present(&folder.join(Self::TWO_WAY_FILE))?;
        let calibration = config.calibration(two_way_config.as_ref());
        calibration.validate(&path)?;
        Ok(DecisionFile {
            attention_mode,
            calibration: Some(calibration),
            profile: config.profile_keys(is_4b),
            ..DecisionFile::new(config.model, contract)
        })
    }

    fn read_if_present(path: &Path) -> Result<Option<Self>, FormatError> {
        if !path.exists() {
            return Ok(None);
        }
        let config: Self = text::read_json(path)?;
        Ok(Some(config))
    }

    /// The temperatures of both attention modes.
    ///
    /// The two-way values come from `two_way_config`, the content of [`Self::TWO_WAY_FILE`], or
    /// else from the `two_way` block, whose missing keys take the one-way values.
    pub fn calibration(&self, two_way_config: Option<&Self>) -> Calibration {
        let causal = self.top_level_temperatures();
        let bidirectional = match (two_way_config, &self.two_way) {
            (Some(config), _) => Some(config.top_level_temperatures()),
            (None, Some(block)) => {
                let temperature = block.temperature.unwrap_or(self.temperature);
                let noul_floor = block.noul_floor.unwrap_or(self.noul_floor);
                let image = block.image_temperature.or(causal.image);
                Some(temperature.into_temperatures(noul_floor, image))
            }
            (None, None) => None,
        };
        Calibration {
            causal,
            bidirectional,
            ..Default::default()
        }
    }

    /// The reference answers to the probes, if `folder` has a config that gives them.
    pub fn probe_reference(folder: &Path) -> Result<Option<ProbeReference>, FormatError> {
        let path = folder.join(Self::FILE);
        let Some(two_way) = Self::read_if_present(&path)?.and_then(|config| config.two_way) else {
            return Ok(None);
        };
        if two_way.probe_reference.is_null() {
            return Ok(None);
        }
        let answers = text::from_value(&two_way.probe_reference).map_err(|cause| {
            FormatError::invalid(&path, ServeConfigError::InvalidProbeReference { cause })
        })?;
        Ok(Some(ProbeReference {
            answers,
            tolerance: two_way.probe_tolerance.unwrap_or(DEFAULT_PROBE_TOLERANCE),
        }))
    }

    /// A config with a `two_way` block is read two-way, unless the block says otherwise.
    fn default_attention_mode(&self, path: &Path) -> Result<AttentionMode, FormatError> {
        let Some(two_way) = &self.two_way else {
            return Ok(AttentionMode::Causal);
        };
        let Some(name) = &two_way.default else {
            return Ok(AttentionMode::Bidirectional);
        };
        AttentionMode::from_name(name).ok_or_else(|| {
            let cause = ServeConfigError::UnknownAttentionMode { name: name.clone() };
            FormatError::invalid(path, cause)
        })
    }

    fn top_level_temperatures(&self) -> Temperatures {
        let image = self.image.as_ref().and_then(|image| image.temperature);
        self.temperature.into_temperatures(self.noul_floor, image)
    }

    /// The serving settings that come with the model.
    fn profile_keys(&self, is_4b: bool) -> ProfileKeys {
        let mut keys = ProfileKeys::new();
        if !is_4b {
            // The 31B is shipped with the values of the one-way profile, but has its own mode.
            let one_way = ProfileChoice::named("one-way").expect("the profile is built in");
            keys = one_way.keys().clone();
            keys.shift_remove("attention_mode");
        }

        let selector = self.prompt.selector.as_deref().unwrap_or("bm25");
        keys.insert("selector".into(), json!(selector));
        let max_state_tokens = match (is_4b, selector) {
            (true, "headtail") => self
                .prompt
                .max_state_tokens
                .or(Some(DEFAULT_HEAD_TAIL_TOKENS)),
            // The 4B selects from a record only when the prompt does not fit the context.
            (true, _) => None,
            (false, _) => self.prompt.max_state_tokens,
        };
        if let Some(tokens) = max_state_tokens {
            keys.insert("max_state_tokens".into(), json!(tokens));
        }
        let orders = &self.readout["orders"];
        if !orders.is_null() {
            keys.insert("orders".into(), orders.clone());
        }

        let Some(image) = &self.image else {
            // Without an image block, H2O's server takes no images.
            keys.insert("max_images".into(), json!(0));
            return keys;
        };
        if let Some(count) = image.max_images {
            keys.insert("max_images".into(), json!(count));
        }
        if is_4b && let Some(pixels) = image.max_pixels {
            keys.insert("max_pixels".into(), json!(pixels));
        }
        keys
    }

    /// Returns `built_in` with the values of the config's `box` block. Keys that only H2O's engines
    /// need are ignored.
    fn merged_box_rules(&self, built_in: &BoxRules) -> Result<BoxRules, BoxedError> {
        let mut merged = json!(built_in);
        merged["confidence"] = json!(DEFAULT_BOX_CONFIDENCE);
        if let Some(block) = &self.boxes {
            for (key, value) in block {
                if !value.is_null()
                    && let Some(merged_value) = merged.get_mut(key)
                {
                    *merged_value = value.clone();
                }
            }
            // Fulmen gets a box in one way, which would not be this model's.
            if let Some(mode) = block.get("mode").and_then(Value::as_str)
                && mode != GENERATED_BOX_MODE
            {
                merged["enabled"] = json!(false);
            }
        }
        let rules: BoxRules = text::from_value(&merged)?;
        rules.validate()?;
        Ok(rules)
    }

    /// Writes the config's prompt strings and labels into `contract`.
    fn apply_prompt_keys(&self, contract: &mut Contract) -> Result<(), ServeConfigError> {
        self.prompt.check_layout()?;

        let strings = &mut contract.strings;
        let system = self.prompt.system.as_deref().unwrap_or_default().trim();
        if system.is_empty() {
            // Without a system prompt there is no system turn.
            strings.insert("before_system".into(), String::new());
            strings.insert("before_user".into(), "<|im_start|>user\n".into());
        }
        strings.insert("system".into(), system.into());
        if let Some(prefill) = &self.prompt.prefill {
            strings.insert("prefill".into(), prefill.clone());
        }
        if let Some(instructions) = &self.prompt.default_instructions {
            strings.insert("default_instructions".into(), instructions.clone());
        }

        if let Some(labels) = &self.labels {
            contract.labels = labels.clone();
        }
        if let Some(max_options) = self.max_options {
            contract.labels.truncate(max_options);
        }
        Ok(())
    }
}
