//! The pre-tokenizers that have a name. A pre-tokenizer splits text into words, within which BPE
//! then merges.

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

/// A way of splitting text into words. The serialized name of a byte-level split is llama.cpp's
/// `tokenizer.ggml.pre`.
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
    #[serde(rename = "llama-bpe", alias = "llama3", alias = "llama-v3")]
    Llama3,
    /// Llama 3's too. In a GGUF file, this name also says that a word which is in the vocabulary
    /// still goes through the merges.
    #[serde(rename = "smaug-bpe")]
    Smaug,
    /// GPT-2's.
    #[serde(rename = "gpt-2")]
    Gpt2,
    /// No split: spaces become `▁`, and unknown characters fall back to byte tokens.
    Gemma4,
    /// No split, for Llama 2's kind of vocabulary: spaces become `▁`, and so does the start of the
    /// text, but not the place after a control token.
    Metaspace,
}

impl WordSplit {
    /// The splits that their pre-tokenizer alone tells apart.
    const BY_PRE_TOKENIZER: [Self; 5] = [
        Self::Qwen2,
        Self::Qwen35,
        Self::Smollm,
        Self::Llama3,
        Self::Gpt2,
    ];

    /// Whether the split is for a vocabulary that spells bytes as GPT-2's does.
    pub fn is_byte_level(self) -> bool {
        !matches!(self, Self::Gemma4 | Self::Metaspace)
    }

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
            Self::Llama3 | Self::Smaug => regex_steps(LLAMA3),
            Self::Smollm => vec![
                json!({"type": "Digits", "individual_digits": true}),
                byte_level_step(true),
            ],
            Self::Gpt2 => vec![byte_level_step(true)],
            Self::Gemma4 => return Value::Null,
            Self::Metaspace => {
                return json!({
                    "type": "Metaspace",
                    "replacement": "▁",
                    "prepend_scheme": "first",
                    "split": false,
                });
            }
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
        if normalizer.is_null() && *pre_tokenizer == Self::Metaspace.pre_tokenizer() {
            return Some(Self::Metaspace);
        }
        Self::BY_PRE_TOKENIZER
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
