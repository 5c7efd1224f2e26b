//! The pre-tokenizers that GGUF files have a name for. A pre-tokenizer splits text into words,
//! within which BPE then merges.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// A way of splitting text into words. Its serialized name is llama.cpp's `tokenizer.ggml.pre`.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum WordSplit {
    /// Qwen2's, which separates combining marks from their letters.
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

impl WordSplit {
    const BYTE_LEVEL: [Self; 5] = [
        Self::Qwen2,
        Self::Qwen35,
        Self::Smollm,
        Self::Llama3,
        Self::Gpt2,
    ];

    /// The `normalizer` of a `tokenizer.json` for Gemma.
    pub(super) fn gemma_normalizer() -> Value {
        json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    }

    /// The `pre_tokenizer` of a `tokenizer.json`.
    pub(super) fn pre_tokenizer(self) -> Value {
        let byte_level_step = |use_regex: bool| {
            json!({
                "type": "ByteLevel",
                "add_prefix_space": false,
                "trim_offsets": true,
                "use_regex": use_regex,
            })
        };
        let regex_steps = |pattern: &str| {
            let split = json!({
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Isolated",
                "invert": false,
            });
            vec![split, byte_level_step(false)]
        };
        let steps = match self {
            Self::Qwen2 => regex_steps(QWEN2),
            Self::Qwen35 => regex_steps(QWEN35),
            Self::Llama3 => regex_steps(LLAMA3),
            Self::Smollm => vec![
                json!({"type": "Digits", "individual_digits": true}),
                byte_level_step(true),
            ],
            Self::Gpt2 => vec![byte_level_step(true)],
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
