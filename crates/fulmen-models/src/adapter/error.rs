//! Why an adapter cannot be run as PEFT runs it.

use serde_json::Value;

const MERGE_FIRST: &str = "merge the adapter with PEFT and load the result";

/// Why an adapter is refused. Each message follows the name of one of its files.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AdapterError {
    #[error("peft_type is {found}; Fulmen reads LORA adapters")]
    PeftType { found: Value },
    #[error(
        "task_type is {found}, which answers with a head of its own; Fulmen reads a language \
         model's logits, so use an adapter for CAUSAL_LM"
    )]
    TaskType { found: Value },
    #[error("{key} is not supported; {MERGE_FIRST}")]
    UnsupportedOption { key: String },
    #[error(
        "init_lora_weights is {found}, which may have changed the base model's weights; convert \
         the adapter to plain LoRA with PEFT, or merge it there"
    )]
    Initialization { found: Value },
    #[error("modules_to_save has {module}, but only embed_tokens and lm_head work; {MERGE_FIRST}")]
    SavedModule { module: String },
    #[error("every rank in {key} must be at least 1")]
    ZeroRank { key: &'static str },
    #[error("{key} has {count} entries, but may have at most {limit}")]
    TooManyPatterns {
        key: &'static str,
        count: usize,
        limit: usize,
    },
    #[error("{key} has a regular expression that cannot be used ({cause}); rewrite it")]
    Pattern {
        key: &'static str,
        cause: Box<fancy_regex::Error>,
    },
    #[error("{tensor} is LoRA on the embedding, which is not supported; {MERGE_FIRST}")]
    EmbeddingLora { tensor: String },
    #[error("{key} cannot be combined with LoRA on lm_head; {MERGE_FIRST}")]
    ConflictOnHead { key: &'static str },
    #[error("{tensor} was trained under the option bias, which is not supported; {MERGE_FIRST}")]
    TrainedBias { tensor: String },
    #[error(
        "{tensor} has {found} tokens, but the base model has {expected}; an adapter cannot resize \
         the vocabulary, so {MERGE_FIRST}"
    )]
    ResizedVocabulary {
        tensor: String,
        expected: usize,
        found: usize,
    },
    #[error("{tensor} is quantized; save the adapter in F32, F16 or BF16")]
    Quantized { tensor: String },
    #[error("the adapter has no LoRA tensors")]
    Empty,
}
