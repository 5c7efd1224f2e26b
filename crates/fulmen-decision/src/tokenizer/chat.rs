//! The chat template and named tokens that accompany a tokenizer.

use std::path::Path;

use fulmen_formats::{FormatError, text};
use serde_json::Value;

/// What `tokenizer_config.json` and `chat_template.jinja` say.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct ChatSettings {
    pub template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    pub pad_token: Option<String>,
    pub unk_token: Option<String>,
}

impl ChatSettings {
    /// Reads whichever of the two files `folder` has.
    pub fn open(folder: &Path) -> Result<Self, FormatError> {
        let config_path = folder.join("tokenizer_config.json");
        let template_path = folder.join("chat_template.jinja");
        let config: Value = if config_path.exists() {
            text::read_json(&config_path)?
        } else {
            Value::Null
        };
        // A token is a string, or an object that has the string under `content`.
        let token = |key: &str| {
            config[key]
                .as_str()
                .or(config[key]["content"].as_str())
                .map(str::to_owned)
        };
        let template = if template_path.exists() {
            Some(text::read(&template_path)?)
        } else {
            default_template(&config["chat_template"]).map(str::to_owned)
        };
        Ok(Self {
            template,
            bos_token: token("bos_token"),
            eos_token: token("eos_token"),
            pad_token: token("pad_token"),
            unk_token: token("unk_token"),
        })
    }
}

/// A config's `chat_template` is one template, or a list of named ones.
fn default_template(chat_template: &Value) -> Option<&str> {
    let Value::Array(named) = chat_template else {
        return chat_template.as_str();
    };
    let default = named.iter().find(|entry| entry["name"] == "default")?;
    default["template"].as_str()
}
