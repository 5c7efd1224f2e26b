//! Makes sure that transformers and vLLM can tokenize an exported folder as Fulmen does.
//!
//! transformers rarely uses a `tokenizer.json` as it is. It picks a class by the model's type or by
//! `tokenizer_class`, and that class brings its own word split. vLLM loads tokenizers through
//! transformers. Where that split is not the model's, the folder gets a subfolder `tokenizer`,
//! which has no `config.json` and names the class that takes the file as it is.

use std::fs;
use std::path::Path;

use fulmen_decision::{ChatSettings, Tokenizer, WordSplit};
use fulmen_formats::{FormatError, IoContext, text, write_atomically};
use fulmen_loader::{ModelFiles, TOKENIZER_FOLDER};
use fulmen_models::FolderConfig;
use serde_json::{Map, Value};

/// The class that takes a `tokenizer.json` as it is, by a name that transformers 4 and 5 know.
const PLAIN_CLASS: &str = "PreTrainedTokenizerFast";

/// Completes the tokenizer's files that were copied from the base model into `folder`.
pub fn complete(
    model_files: &ModelFiles,
    model_config: &FolderConfig,
    folder: &Path,
) -> Result<(), FormatError> {
    let tokenizer = model_files.prompter.tokenizer();
    let chat = &model_files.chat;
    // The copied template is the base's, and an adapter may have its own.
    if ChatSettings::open(folder, tokenizer)?.template != chat.template {
        write_template(chat, folder)?;
    }

    let config_file = folder.join(ChatSettings::CONFIG_FILE);
    let mut config = Map::new();
    if config_file.exists() {
        config = text::read_json(&config_file)?;
    }
    if transformers_has_same_split(tokenizer, &model_config.json["model_type"], &config) {
        return Ok(());
    }
    let subfolder = folder.join(TOKENIZER_FOLDER);
    fs::create_dir_all(&subfolder).writing(&subfolder)?;
    write_text(&subfolder.join(Tokenizer::FILE), &tokenizer.to_json())?;
    config.insert("tokenizer_class".into(), PLAIN_CLASS.into());
    config.shift_remove("auto_map");
    text::write_json(&subfolder.join(ChatSettings::CONFIG_FILE), &config)?;
    write_template(chat, &subfolder)
}

/// Whether `AutoTokenizer` is known to give the word split of `tokenizer` to a folder that has this
/// `model_type`, and this content in `tokenizer_config.json`.
fn transformers_has_same_split(
    tokenizer: &Tokenizer,
    model_type: &Value,
    config: &Map<String, Value>,
) -> bool {
    let is_set = |key: &str, value: bool| config.get(key) == Some(&Value::Bool(value));
    let class = match config.get("tokenizer_class").and_then(Value::as_str) {
        // transformers takes this model type's `tokenizer_class` for a mistake.
        _ if model_type == "qwen3_5" => "Qwen3_5Tokenizer",
        Some(class) => class.trim_end_matches("Fast"),
        None => return false,
    };
    let split = match class {
        "PreTrainedTokenizer" | "TokenizersBackend" => return !tokenizer.has_other_split(),
        "Qwen2Tokenizer" => WordSplit::Qwen2,
        "Qwen3_5Tokenizer" => WordSplit::Qwen35,
        "GPT2Tokenizer" => WordSplit::Gpt2,
        "GemmaTokenizer" => WordSplit::Gemma4,
        "LlamaTokenizer" if !is_set("legacy", true) && !is_set("add_prefix_space", false) => {
            WordSplit::Metaspace
        }
        _ => return false,
    };
    tokenizer.split() == Some(split)
}

fn write_template(chat: &ChatSettings, folder: &Path) -> Result<(), FormatError> {
    match &chat.template {
        Some(template) => write_text(&folder.join(ChatSettings::TEMPLATE_FILE), template),
        None => Ok(()),
    }
}

fn write_text(path: &Path, text: &str) -> Result<(), FormatError> {
    write_atomically(path, |out| out.write_all(text.as_bytes()))
}
