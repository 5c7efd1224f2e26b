//! The contract: how a model was trained to be asked, as data.

mod tables;

use std::collections::HashSet;
use std::path::Path;

use fulmen_formats::{FormatError, did_you_mean, sha256, text, with_suggestion};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub(crate) use tables::{BoxConfidence, BoxConvention};
pub use tables::{BoxRules, ImageRules, ReasoningRules};

use crate::chat_markup::ChatMarkup;
use crate::json::JsonStyle;
use crate::limits::MAX_IMAGE_TOKENS;
use crate::template::set_statement;
use crate::tokenizer::{ChatSettings, Tokenizer, WordSplit};

/// The newest version of the contract file that this build reads.
const VERSION: u64 = 1;

/// `probability_floor` must be under this.
/// That floor applies to every option, and is not the yes/no floor.
const PROBABILITY_FLOOR_LIMIT: f64 = 1e-3;

/// The name and the TOML text of each built-in contract.
const BUILT_IN: [(&str, &str); 2] = [
    (
        Contract::LIGHTNING_4B,
        include_str!("../../../../configs/contracts/h2o-lightning-4b.toml"),
    ),
    (
        Contract::LIGHTNING_31B,
        include_str!("../../../../configs/contracts/h2o-lightning-31b.toml"),
    ),
];

/// Why a contract's file is refused. Each message follows the file's name.
#[derive(Debug, thiserror::Error)]
enum ContractFileError {
    #[error(
        "no such file or built-in contract{}; those are {}",
        did_you_mean(name, built_in_names()),
        built_in_names().join(", ")
    )]
    NotFound { name: String },
    /// The file is valid TOML, but a key is unknown, missing or of the wrong type.
    #[error("{}", with_suggestion(cause))]
    Schema { cause: toml::de::Error },
    #[error(
        "probability_floor must be at least 0 and under {}",
        PROBABILITY_FLOOR_LIMIT
    )]
    ProbabilityFloorOutOfRange,
    #[error("images.tokens must be from 1 to {}", MAX_IMAGE_TOKENS)]
    ImageTokensOutOfRange,
}

fn built_in_names() -> [&'static str; BUILT_IN.len()] {
    BUILT_IN.map(|(name, _)| name)
}

/// A prompt layout with its labels and tokenizer rules. `docs/contracts.md` describes the file.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Contract {
    version: u64,
    /// The name in messages and manifests.
    pub name: String,
    /// Whether the layout is known to be the one that the model was trained on.
    #[serde(default = "default_confirmed")]
    pub confirmed: bool,
    /// The most tokens in a prompt, if fewer than the model's own limit.
    pub context: Option<usize>,
    /// A word split (pre-tokenizer) to use instead of the tokenizer's own.
    pub split: Option<WordSplit>,
    /// How a record that is not a string is written.
    pub state_json: JsonStyle,
    /// How instructions that are not a string are written.
    pub instructions_json: JsonStyle,
    /// Whether instructions lose their leading white space before the template sees them.
    #[serde(default)]
    pub trim_instructions_start: bool,
    /// Whether the last option's description loses its trailing white space before the template
    /// sees it.
    #[serde(default)]
    pub trim_last_description: bool,
    /// Whether a one-byte label also gets the probability of its byte-fallback token.
    #[serde(default)]
    pub sum_byte_tokens: bool,
    /// The least probability that an option has before the temperature is applied.
    #[serde(default)]
    pub probability_floor: f64,
    /// A Jinja template. It gets the inputs of llama-server's `systemone` template and `strings`.
    pub template: String,
    /// What precedes each label within the token that is read, such as a space.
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
    /// How the model is asked for an analysis, which is the reasoning that it writes before an
    /// answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<ReasoningRules>,
}

fn default_confirmed() -> bool {
    true
}

impl Contract {
    /// The name of the built-in contract of H2O-Lightning-4B.
    pub const LIGHTNING_4B: &str = "h2o-lightning-4b";
    /// The name of the built-in contract of H2O-Lightning-31B.
    pub const LIGHTNING_31B: &str = "h2o-lightning-31b";

    /// The built-in contract of this name, or else the contract file at this path.
    pub fn open(name_or_path: &str) -> Result<Self, FormatError> {
        let path = Path::new(name_or_path);
        let source = read_source(name_or_path)?;

        // The version is checked first, as a newer file may have keys that this build would reject.
        let table: toml::Table = source
            .parse()
            .map_err(|error| FormatError::invalid(path, error))?;
        if let Some(version) = table.get("version").and_then(toml::Value::as_integer)
            && let Ok(version) = u64::try_from(version)
        {
            check_version(version, path)?;
        }

        let contract: Self = toml::from_str(&source)
            .map_err(|cause| FormatError::invalid(path, ContractFileError::Schema { cause }))?;
        contract.validate(path)?;
        Ok(contract)
    }

    /// Checks that every value is in range. An error names `path` as the contract's file.
    pub(crate) fn validate(&self, path: &Path) -> Result<(), FormatError> {
        check_version(self.version, path)?;
        if !(0.0..PROBABILITY_FLOOR_LIMIT).contains(&self.probability_floor) {
            return Err(FormatError::invalid(
                path,
                ContractFileError::ProbabilityFloorOutOfRange,
            ));
        }
        if let Some(images) = &self.images
            && !(1..=MAX_IMAGE_TOKENS).contains(&images.tokens)
        {
            return Err(FormatError::invalid(
                path,
                ContractFileError::ImageTokensOutOfRange,
            ));
        }
        if let Some(boxes) = &self.boxes {
            boxes
                .validate()
                .map_err(|error| FormatError::invalid(path, error))?;
        }
        Ok(())
    }

    /// Copies from `fallback`, the default contract of the model's architecture, any of the tables
    /// `[images]`, `[box]` and `[reasoning]` that this contract lacks.
    pub fn complete_from(&mut self, fallback: &Self) {
        if self.images.is_none() {
            self.images = fallback.images.clone();
        }
        if self.boxes.is_none() {
            self.boxes = fallback.boxes.clone();
        }
        if self.reasoning.is_none() {
            self.reasoning = fallback.reasoning.clone();
        }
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

    /// Describes what llama-server does differently from this contract, because a GGUF file's
    /// decision keys (the metadata that llama-server reads for `/v1/systemone`) cannot express the
    /// difference.
    pub fn lost_in_systemone(&self) -> Vec<&'static str> {
        let llama_server = Self::from_systemone(String::new(), Vec::new());
        let mut differences = Vec::new();
        if self.state_json != llama_server.state_json {
            differences.push("a JSON state is spelled compactly");
        }
        if self.instructions_json != llama_server.instructions_json {
            differences.push("JSON instructions are indented and ASCII");
        }
        if !self.trim_instructions_start {
            differences.push("instructions lose leading white space");
        }
        if !self.trim_last_description {
            differences.push("the last description loses trailing white space");
        }
        if self.sum_byte_tokens {
            differences.push("a label's byte token is not counted");
        }
        if self.probability_floor > 0.0 {
            differences.push("probabilities have no floor");
        }
        differences
    }

    /// The template with the contract's strings defined at its top, so that it stands alone.
    ///
    /// `added_bos` is the token, if any, that llama-server itself puts at the start of a prompt
    /// that has images. The template leaves that token out of such a prompt, unless the input
    /// `adds_nothing` is defined. Fulmen defines that input, and llama-server does not.
    pub fn standalone_template(&self, added_bos: Option<&str>) -> String {
        let mut template = String::new();
        for (name, text) in &self.strings {
            template += &set_statement(name, text);
        }
        if let Some(bos) = added_bos
            && let Some(before_system) = self.strings.get("before_system")
            && let Some(without_bos) = before_system.strip_prefix(bos)
        {
            template += "{% if images and adds_nothing is not defined %}";
            template += &set_statement("before_system", without_bos);
            template += "{% endif %}\n";
        }
        template += &self.template;
        template
    }

    /// The text of the token that is read for each option.
    pub fn label_texts(&self) -> impl Iterator<Item = String> {
        self.labels
            .iter()
            .map(|label| format!("{}{label}", self.label_prefix))
    }

    /// Drops the labels that are not a token of their own in this vocabulary.
    pub fn keep_single_token_labels(&mut self, tokenizer: &Tokenizer) {
        let mut seen_ids = HashSet::new();
        let prefix = &self.label_prefix;
        self.labels.retain(|label| {
            tokenizer
                .label_token(&format!("{prefix}{label}"))
                .is_some_and(|id| seen_ids.insert(id))
        });
    }

    /// The text of the system's message.
    pub fn system_text(&self) -> &str {
        self.strings.get("system").map_or("", String::as_str)
    }

    /// The contract's chat markup, unless its template spells the markup out by itself.
    pub fn chat_markup(&self) -> Option<ChatMarkup> {
        Some(ChatMarkup {
            before_system: self.strings.get("before_system")?.clone(),
            before_user: self.strings.get("before_user")?.clone(),
            after_user: self.strings.get("after_user")?.clone(),
        })
    }

    /// Replaces the contract's chat markup.
    pub fn set_chat_markup(&mut self, markup: ChatMarkup) {
        self.strings.extend([
            ("before_system".into(), markup.before_system),
            ("before_user".into(), markup.before_user),
            ("after_user".into(), markup.after_user),
        ]);
    }

    /// Puts the contract's wording into the `markup` of another family of models.
    ///
    /// The contract also gets `-chat` after its name, loses its `split`, and ends an analysis at
    /// the model's end-of-sequence token too.
    pub fn adopt_chat_format(&mut self, markup: ChatMarkup, chat: &ChatSettings) {
        self.set_chat_markup(markup);
        if let Some(reasoning) = &mut self.reasoning
            && let Some(eos_token) = &chat.eos_token
        {
            reasoning.stop.push(eos_token.clone());
        }
        self.name += "-chat";
        self.split = None;
    }

    /// Identifies the contract in stored files. The hash leaves out the three optional tables,
    /// which have no effect on a plain read of text.
    pub fn sha256(&self) -> String {
        let text_only = Self {
            images: None,
            boxes: None,
            reasoning: None,
            ..self.clone()
        };
        sha256(serde_json::to_vec(&text_only).expect("a contract serializes"))
    }
}

/// The TOML text of the built-in contract of this name, or else of the file at this path.
fn read_source(name_or_path: &str) -> Result<String, FormatError> {
    for (name, source) in BUILT_IN {
        if name == name_or_path {
            return Ok(source.to_owned());
        }
    }
    let path = Path::new(name_or_path);
    if path.exists() {
        return text::read(path);
    }
    let cause = ContractFileError::NotFound {
        name: name_or_path.to_owned(),
    };
    Err(FormatError::invalid(path, cause))
}

fn check_version(version: u64, path: &Path) -> Result<(), FormatError> {
    if version > VERSION {
        return Err(FormatError::TooNew {
            path: path.into(),
            found: version,
            known: VERSION,
        });
    }
    Ok(())
}
