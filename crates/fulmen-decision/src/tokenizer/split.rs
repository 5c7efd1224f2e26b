//! The ways of splitting text into words that GGUF files name.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// A word split. Its serialized name is llama.cpp's.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    /// Qwen2's, which parts combining marks from their letters.
    Qwen2,
    /// Qwen3.5's, which keeps them together.
    Qwen35,
    /// GPT-2's, with each digit alone.
    Smollm,
    /// Llama 3's.
    #[serde(rename = "llama-bpe")]
    Llama3,
    /// GPT-2's.
    #[serde(rename = "gpt-2")]
    Gpt2,
    /// No split: spaces become `▁`, and unknown characters fall back to byte tokens.
    Gemma4,
}

impl Split {
    const BYTE_LEVEL: [Self; 5] = [
        Self::Qwen2,
        Self::Qwen35,
        Self::Smollm,
        Self::Llama3,
        Self::Gpt2,
    ];

    pub(super) fn gemma_normalizer() -> Value {
        json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub(super) fn pre_tokenizer(self) -> Value {
        let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex});
        let regex = |pattern: &str| {
            let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            vec![split, bytes(false)]
        };
        let steps = match self {
            Self::Qwen2 => regex(QWEN2),
            Self::Qwen35 => regex(QWEN35),
            Self::Llama3 => regex(LLAMA3),
            Self::Smollm => vec![
                json!({"type": "Digits", "individual_digits": true}),
                bytes(true),
            ],
            Self::Gpt2 => vec![bytes(true)],
            Self::Gemma4 => return Value::Null,
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }

    /// The split that these parts of a `tokenizer.json` perform.
    pub(super) fn recognize(normalizer: &Value, pre_tokenizer: &Value) -> Option<Self> {
        // Gemma's own file splits at spaces, which its normalizer has already replaced.
        let no_split =
            pre_tokenizer.is_null() || pre_tokenizer["pattern"] == json!({"String": " "});
        if no_split && *normalizer == Self::gemma_normalizer() {
            return Some(Self::Gemma4);
        }
        Self::BYTE_LEVEL
            .into_iter()
            .find(|split| steps(&split.pre_tokenizer()) == steps(pre_tokenizer))
    }
}

/// The steps of a pre-tokenizer, without the setting that changes offsets alone.
fn steps(pre_tokenizer: &Value) -> Vec<Value> {
    let mut steps = pre_tokenizer["pretokenizers"]
        .as_array()
        .cloned()
        .unwrap_or_else(|| vec![pre_tokenizer.clone()]);
    for step in steps.iter_mut().filter_map(Value::as_object_mut) {
        step.remove("trim_offsets");
    }
    steps
}
