//! The chat template and named tokens that accompany a tokenizer.

use std::path::Path;

use fulmen_formats::{FormatError, text};
use serde_json::{Value, json};

use super::Tokenizer;

/// What `tokenizer_config.json` and `chat_template.jinja` say.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct ChatSettings {
    pub template: Option<String>,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    pub pad_token: Option<String>,
    pub unk_token: Option<String>,
    /// The BOS token that the model's tokenizer puts before every text, if it adds one.
    pub added_bos: Option<String>,
}

impl ChatSettings {
    /// The file with a tokenizer's settings.
    pub const CONFIG_FILE: &str = "tokenizer_config.json";
    /// The file with the chat template, which wins over one in the config.
    pub const TEMPLATE_FILE: &str = "chat_template.jinja";

    /// Reads whichever of the two files `folder` has. They belong to `tokenizer`.
    pub fn open(folder: &Path, tokenizer: &Tokenizer) -> Result<Self, FormatError> {
        let config_path = folder.join(Self::CONFIG_FILE);
        let template_path = folder.join(Self::TEMPLATE_FILE);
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
        // As in llama.cpp's converter, the config counts only if the post-processor does not say.
        let added_bos = match special_token_layout(tokenizer) {
            Some(layout) => layout[0]["SpecialToken"]["id"].as_str().map(str::to_owned),
            None => token("bos_token").filter(|_| config["add_bos_token"] == true),
        };
        Ok(Self {
            template,
            added_bos,
            bos_token: token("bos_token"),
            eos_token: token("eos_token"),
            pad_token: token("pad_token"),
            unk_token: token("unk_token"),
        })
    }
}

/// The list in which the tokenizer's post-processor places special tokens around a text.
fn special_token_layout(tokenizer: &Tokenizer) -> Option<Value> {
    let processor = json!(tokenizer.inner.get_post_processor());
    let nested = processor["processors"].as_array().into_iter().flatten();
    let mut steps = nested.chain([&processor]);
    let step = steps.find(|step| step["type"] == "TemplateProcessing")?;
    Some(step["single"].clone())
}

/// A config's `chat_template` is one template, or a list of named ones.
fn default_template(chat_template: &Value) -> Option<&str> {
    let Value::Array(named) = chat_template else {
        return chat_template.as_str();
    };
    let default = named.iter().find(|entry| entry["name"] == "default")?;
    default["template"].as_str()
}
