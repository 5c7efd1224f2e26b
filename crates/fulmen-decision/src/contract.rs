//! How a model wants to be asked, as data.

use std::path::Path;

use fulmen_formats::{FormatError, sha256, text};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::json::JsonStyle;
use crate::profile::MAX_IMAGE_TOKENS;
use crate::{BoxRules, ChatSettings, ImageRules, ReasoningRules, Split, Tokenizer, template};

const VERSION: u64 = 1;
const BUILT_IN: [(&str, &str); 2] = [
    (
        Contract::LIGHTNING_4B,
        include_str!("../../../configs/contracts/h2o-lightning-4b.toml"),
    ),
    (
        Contract::LIGHTNING_31B,
        include_str!("../../../configs/contracts/h2o-lightning-31b.toml"),
    ),
];

/// A prompt layout with its labels and tokenizer rules. `docs/contracts.md` describes the file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Contract {
    version: u64,
    /// For messages and manifests.
    pub name: String,
    /// Whether the layout is known to be the one that the model was trained on.
    #[serde(default = "yes")]
    pub confirmed: bool,
    /// The most tokens in a prompt, if fewer than the model's own limit.
    pub context: Option<usize>,
    /// A word split to use instead of the tokenizer's own.
    pub split: Option<Split>,
    /// How a state that is not a string is spelled.
    pub state_json: JsonStyle,
    /// How instructions that are not a string are spelled.
    pub instructions_json: JsonStyle,
    /// Whether instructions lose their leading white space before the template sees them.
    #[serde(default)]
    pub trim_instructions_start: bool,
    /// Whether the last option's description loses its trailing white space before the template sees it.
    #[serde(default)]
    pub trim_last_description: bool,
    /// Whether a one-byte label also counts its byte token.
    #[serde(default)]
    pub sum_byte_tokens: bool,
    /// The least probability that an option has before the temperature.
    #[serde(default)]
    pub probability_floor: f64,
    /// Jinja, with the inputs of llama-server's `systemone` template and `strings`.
    pub template: String,
    /// What precedes each label in the token that is read.
    #[serde(default)]
    pub label_prefix: String,
    /// Option `i` takes label `i`.
    pub labels: Vec<String>,
    /// Named texts for the template.
    #[serde(default)]
    pub strings: IndexMap<String, String>,
    /// How images are shown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub images: Option<ImageRules>,
    /// How boxes are asked for.
    #[serde(default, rename = "box", skip_serializing_if = "Option::is_none")]
    pub boxes: Option<BoxRules>,
    /// How analyses are asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<ReasoningRules>,
}

fn yes() -> bool {
    true
}

impl Contract {
    /// The name of the 4B's built-in contract.
    pub const LIGHTNING_4B: &str = "h2o-lightning-4b";
    /// The name of the 31B's built-in contract.
    pub const LIGHTNING_31B: &str = "h2o-lightning-31b";

    /// The built-in contract of this name, or else the contract file at this path.
    pub fn open(name_or_path: &str) -> Result<Self, FormatError> {
        let path = Path::new(name_or_path);
        let source = match BUILT_IN.iter().find(|(name, _)| *name == name_or_path) {
            Some((_, source)) => (*source).to_owned(),
            None if path.exists() => text::read(path)?,
            None => {
                let names = BUILT_IN.map(|(name, _)| name);
                let (meant, names) = (
                    fulmen_formats::did_you_mean(name_or_path, names),
                    names.join(", "),
                );
                return Err(FormatError::invalid(
                    path,
                    format!("no such file or built-in contract{meant}; those are {names}"),
                ));
            }
        };
        // The version comes first: a newer file may have keys that this build would reject.
        let table: toml::Table = source
            .parse()
            .map_err(|error| FormatError::invalid(path, error))?;
        if let Some(found) = table
            .get("version")
            .and_then(toml::Value::as_integer)
            .filter(|&v| v > VERSION as i64)
        {
            return Err(FormatError::TooNew {
                path: path.into(),
                found: found as u64,
                known: VERSION,
            });
        }
        let contract: Self = toml::from_str(&source)
            .map_err(|error| FormatError::invalid(path, fulmen_formats::with_suggestion(error)))?;
        contract.validate(path)?;
        Ok(contract)
    }

    /// Checks the values of a contract that was read from `path`.
    pub(crate) fn validate(&self, path: &Path) -> Result<(), FormatError> {
        if self.version > VERSION {
            return Err(FormatError::TooNew {
                path: path.into(),
                found: self.version,
                known: VERSION,
            });
        }
        if !(0.0..1e-3).contains(&self.probability_floor) {
            return Err(FormatError::invalid(
                path,
                "probability_floor must be at least 0 and under 0.001",
            ));
        }
        if self
            .images
            .as_ref()
            .is_some_and(|images| !(1..=MAX_IMAGE_TOKENS).contains(&images.tokens))
        {
            return Err(FormatError::invalid(
                path,
                format!("images.tokens must be from 1 to {MAX_IMAGE_TOKENS}"),
            ));
        }
        self.boxes
            .iter()
            .try_for_each(BoxRules::validate)
            .map_err(|reason| FormatError::invalid(path, reason))
    }

    /// Takes the tables that it lacks from its architecture's `usual` contract.
    pub fn complete_from(&mut self, usual: &Self) {
        self.images = self.images.take().or(usual.images.clone());
        self.boxes = self.boxes.take().or(usual.boxes.clone());
        self.reasoning = self.reasoning.take().or(usual.reasoning.clone());
    }

    /// The contract that llama-server follows for a GGUF file's `systemone` template and labels.
    pub fn from_systemone(template: String, labels: Vec<String>) -> Self {
        Self {
            version: VERSION,
            name: "systemone".into(),
            confirmed: true,
            context: None,
            split: None,
            state_json: JsonStyle::Compact,
            instructions_json: JsonStyle::IndentedAscii,
            trim_instructions_start: true,
            trim_last_description: true,
            sum_byte_tokens: false,
            probability_floor: 0.0,
            template,
            label_prefix: String::new(),
            labels,
            strings: IndexMap::new(),
            images: None,
            boxes: None,
            reasoning: None,
        }
    }

    /// The parts of this contract that a GGUF file's decision keys cannot express.
    pub fn lost_in_systemone(&self) -> Vec<&'static str> {
        let fixed = Self::from_systemone(String::new(), Vec::new());
        let differences = [
            (
                self.state_json != fixed.state_json,
                "a JSON state is spelled compactly",
            ),
            (
                self.instructions_json != fixed.instructions_json,
                "JSON instructions are indented and ASCII",
            ),
            (
                !self.trim_instructions_start,
                "instructions lose leading white space",
            ),
            (
                !self.trim_last_description,
                "the last description loses trailing white space",
            ),
            (self.sum_byte_tokens, "a label's byte token is not counted"),
            (self.probability_floor > 0.0, "probabilities have no floor"),
        ];
        differences
            .into_iter()
            .filter_map(|(differs, effect)| differs.then_some(effect))
            .collect()
    }

    /// The template with its strings defined at the top, so that it stands alone. llama-server starts a prompt that has
    /// images with the `added` token by itself, so only Fulmen, which sets `adds_nothing`, then gets it from the template.
    pub fn standalone_template(&self, added: Option<&str>) -> String {
        let definitions = self
            .strings
            .iter()
            .map(|(name, text)| template::definition(name, text));
        let shortened = added
            .and_then(|added| self.strings.get("before_system")?.strip_prefix(added))
            .map(|rest| {
                format!(
                    "{{% if images and adds_nothing is not defined %}}{}{{% endif %}}\n",
                    template::definition("before_system", rest)
                )
            });
        definitions
            .chain(shortened)
            .chain([self.template.clone()])
            .collect()
    }

    /// The text of the token that is read for each option.
    pub fn label_texts(&self) -> impl Iterator<Item = String> {
        self.labels
            .iter()
            .map(|label| format!("{}{label}", self.label_prefix))
    }

    /// Drops the labels that are not a token of their own in this vocabulary.
    pub fn keep_single_token_labels(&mut self, tokenizer: &Tokenizer) {
        let mut seen = std::collections::HashSet::new();
        let prefix = &self.label_prefix;
        self.labels.retain(|label| {
            tokenizer
                .single_token(&format!("{prefix}{label}"))
                .is_some_and(|id| seen.insert(id))
        });
    }

    /// Moves the contract's text into a model's own chat template, or into ChatML if it has none.
    /// A template that cannot be rendered also gives ChatML, and the reason is returned.
    pub fn adopt_chat_format(&mut self, chat: &ChatSettings) -> Option<String> {
        let system = self.strings.get("system").cloned().unwrap_or_default();
        let own = chat
            .template
            .as_ref()
            .map(|source| template::chat_frame(source, chat, &system));
        let failure = own.clone().and_then(Result::err);
        let frame = own
            .and_then(Result::ok)
            .unwrap_or_else(template::chatml_frame);
        for (name, text) in ["before_system", "before_user", "after_user"]
            .into_iter()
            .zip(frame)
        {
            self.strings.insert(name.into(), text);
        }
        self.reasoning
            .iter_mut()
            .for_each(|rules| rules.stop.extend(chat.eos_token.clone()));
        self.name += "-chat";
        self.split = None;
        failure
    }

    /// Identifies the contract in stored files. It covers what decides a text read.
    pub fn sha256(&self) -> String {
        let for_text = Self {
            images: None,
            boxes: None,
            reasoning: None,
            ..self.clone()
        };
        sha256(serde_json::to_vec(&for_text).expect("a contract serializes"))
    }
}
