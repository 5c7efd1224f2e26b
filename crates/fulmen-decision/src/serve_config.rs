//! H2O's `serve_config.json`, read as changes to a built-in contract.

use std::path::Path;

use fulmen_formats::{FormatError, text};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    AttentionMode, Calibration, Contract, DecisionFile, ProfileChoice, ProfileKeys, Temperatures,
};

/// The keys of `serve_config.json` that bear on decisions.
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

/// The answers of the released weights to H2O's probes, read two-way at temperature 1.
pub struct ProbeReference {
    /// For each request, by question and option.
    pub answers: Vec<IndexMap<String, IndexMap<String, f64>>>,
    pub tolerance: f64,
}

/// Where the 4B's head-and-tail cut falls, if its config does not say.
const USUAL_HEAD_TAIL_TOKENS: usize = 32_000;
const USUAL_BOX_CONFIDENCE: &str = "tightness";
const USUAL_PROBE_TOLERANCE: f64 = 0.05;

#[derive(Default, Deserialize)]
struct PromptKeys {
    system: Option<String>,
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
    fn with(self, noul_floor: f64, image: Option<f64>) -> Temperatures {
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
            bands: Vec::new(),
        }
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
        let invalid = |reason| FormatError::invalid(&path, reason);
        let config: Self = text::read_json(&path)?;
        // Only the 4B's prompt keys are documented; the 31B's could mean anything.
        if contract.confirmed {
            config.apply_prompt(&mut contract).map_err(invalid)?;
        }
        config
            .apply_box(&mut contract)
            .map_err(|reason| invalid(format!("box: {reason}")))?;
        let mut attention_mode = AttentionMode::Causal;
        if let Some(two_way) = &config.two_way {
            let name = two_way.default.as_deref().unwrap_or("bidirectional");
            attention_mode = AttentionMode::from_name(name).ok_or_else(|| {
                invalid(format!(
                    "two_way.default is {name:?}; use causal or bidirectional"
                ))
            })?;
        }
        let two_way_path = folder.join(Self::TWO_WAY_FILE);
        let second = two_way_path
            .exists()
            .then(|| text::read_json::<Self>(&two_way_path))
            .transpose()?;
        let calibration = config.calibration(second.as_ref());
        calibration.validate(&path)?;
        Ok(DecisionFile {
            attention_mode,
            calibration: Some(calibration),
            profile: config.profile(contract.confirmed),
            ..DecisionFile::new(config.model, contract)
        })
    }

    /// The temperatures of both modes. A `second` file wins over the `two_way` block, which takes what it lacks from the one-way values.
    pub fn calibration(&self, second: Option<&Self>) -> Calibration {
        let block = self.two_way.as_ref().map(|two_way| {
            two_way.temperature.unwrap_or(self.temperature).with(
                two_way.noul_floor.unwrap_or(self.noul_floor),
                two_way.image_temperature.or(self.temperatures().image),
            )
        });
        Calibration {
            causal: self.temperatures(),
            bidirectional: second.map(Self::temperatures).or(block),
            ..Default::default()
        }
    }

    /// The probes' answers in `folder`, if it has a config with some.
    pub fn probe_reference(folder: &Path) -> Result<Option<ProbeReference>, FormatError> {
        let path = folder.join(Self::FILE);
        let two_way = path
            .exists()
            .then(|| text::read_json::<Self>(&path))
            .transpose()?
            .and_then(|config| config.two_way);
        let Some(keys) = two_way.filter(|keys| !keys.probe_reference.is_null()) else {
            return Ok(None);
        };
        let answers = text::from_value(&keys.probe_reference).map_err(|reason| {
            FormatError::invalid(&path, format!("two_way.probe_reference: {reason}"))
        })?;
        Ok(Some(ProbeReference {
            answers,
            tolerance: keys.probe_tolerance.unwrap_or(USUAL_PROBE_TOLERANCE),
        }))
    }

    /// The 4B selects only when a prompt does not fit. The 31B is shipped with its one-way profile.
    fn profile(&self, is_4b: bool) -> ProfileKeys {
        let PromptKeys {
            selector,
            max_state_tokens,
            ..
        } = &self.prompt;
        let mut keys = ProfileChoice::named("one-way")
            .expect("it is built in")
            .keys()
            .clone();
        keys.retain(|key, _| !is_4b && key != "attention_mode");
        let selector = selector.as_deref().unwrap_or("bm25");
        let limit = match (is_4b, selector) {
            (true, "headtail") => max_state_tokens.or(Some(USUAL_HEAD_TAIL_TOKENS)),
            (true, _) => None,
            (false, _) => *max_state_tokens,
        };
        let own = [
            ("selector", json!(selector)),
            ("max_state_tokens", json!(limit)),
            ("orders", self.readout["orders"].clone()),
            // Without an image block, H2O's server takes none.
            (
                "max_images",
                json!(
                    self.image
                        .as_ref()
                        .map_or(Some(0), |image| image.max_images)
                ),
            ),
            (
                "max_pixels",
                json!(
                    self.image
                        .as_ref()
                        .and_then(|image| image.max_pixels)
                        .filter(|_| is_4b)
                ),
            ),
        ];
        keys.extend(
            own.into_iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(key, value)| (key.into(), value)),
        );
        keys
    }

    fn temperatures(&self) -> Temperatures {
        self.temperature.with(
            self.noul_floor,
            self.image.as_ref().and_then(|image| image.temperature),
        )
    }

    /// Keys that only H2O's engines need, such as `mode`, are left aside.
    fn apply_box(&self, contract: &mut Contract) -> Result<(), String> {
        let Some(rules) = &mut contract.boxes else {
            return Ok(());
        };
        let mut keys = json!(rules);
        keys["confidence"] = USUAL_BOX_CONFIDENCE.into();
        for (key, value) in self
            .boxes
            .iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
        {
            keys.get_mut(key)
                .into_iter()
                .for_each(|own| *own = value.clone());
        }
        *rules = text::from_value(&keys)?;
        rules.validate()
    }

    fn apply_prompt(&self, contract: &mut Contract) -> Result<(), String> {
        let prompt = &self.prompt;
        let unsupported = [
            ("chat_template", prompt.chat_template == Some(false)),
            ("enable_thinking", prompt.enable_thinking == Some(true)),
            ("state_compact", prompt.state_compact == Some(false)),
            (
                "layout",
                prompt
                    .layout
                    .as_ref()
                    .is_some_and(|layout| layout != "plain"),
            ),
        ];
        if let Some((key, _)) = unsupported.iter().find(|(_, differs)| *differs) {
            return Err(format!(
                "prompt.{key} differs from the released model's; remove it, and describe the layout with --contract"
            ));
        }
        let system = prompt.system.as_deref().unwrap_or_default().trim();
        let strings = &mut contract.strings;
        if system.is_empty() {
            strings.insert("before_system".into(), String::new());
            strings.insert("before_user".into(), "<|im_start|>user\n".into());
        }
        strings.insert("system".into(), system.into());
        for (name, text) in [
            ("prefill", &prompt.prefill),
            ("default_instructions", &prompt.default_instructions),
        ] {
            strings.extend(text.clone().map(|text| (name.into(), text)));
        }
        if let Some(labels) = &self.labels {
            contract.labels = labels.clone();
        }
        contract
            .labels
            .truncate(self.max_options.unwrap_or(usize::MAX));
        Ok(())
    }
}
