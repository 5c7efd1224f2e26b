//! The keys that cannot change a logit, whatever the architecture.

/// What transformers and the tools around it may save in any section of a `config.json`.
pub(super) const HARMLESS_CONFIG_KEYS: [&[&str]; 6] = [
    PROVENANCE,
    EXECUTION,
    TRAINING,
    SPECIAL_TOKENS,
    GENERATION,
    OTHER_TASKS,
];

/// The starts of GGUF keys that say where a file came from and how it is stored, and of those that
/// the readers of the tokenizer and the contract are responsible for.
pub(crate) const HARMLESS_GGUF_PREFIXES: [&str; 6] = [
    "general.",
    "quantize.",
    "split.",
    // A publisher of quantized files records its name and the date here.
    "mradermacher.",
    "tokenizer.",
    "fulmen.",
];

const PROVENANCE: &[&str] = &[
    "_commit_hash",
    "_name_or_path",
    "architectures",
    "model_name",
    "model_type",
    "name_or_path",
    "tokenizer_class",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
];

/// How an engine computes, and what it returns. Fulmen takes each tensor's type from its file.
const EXECUTION: &[&str] = &[
    "_attn_implementation",
    "_attn_implementation_autoset",
    "_attn_implementation_internal",
    "_experts_implementation",
    "_experts_implementation_internal",
    "attn_implementation",
    "cache_implementation",
    "chunk_size_feed_forward",
    "dtype",
    "experts_implementation",
    "head_dtype",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "tf_legacy_loss",
    "torch_dtype",
    "torchscript",
    "transformers.js_config",
    "use_bfloat16",
    "use_cache",
];

const TRAINING: &[&str] = &[
    "attention_dropout",
    "gradient_checkpointing",
    "initializer_range",
    "keys_to_ignore_at_inference",
];

/// Fulmen finds these tokens in the tokenizer, by the texts that the contract gives.
const SPECIAL_TOKENS: &[&str] = &[
    "audio_token_id",
    "boa_token_id",
    "boi_token_id",
    "bos_token_id",
    "decoder_start_token_id",
    "eoa_token_id",
    "eoa_token_index",
    "eoi_token_id",
    "eos_token_id",
    "image_token_id",
    "pad_token_id",
    "sep_token_id",
    "video_token_id",
    "vision_end_token_id",
    "vision_start_token_id",
];

/// The defaults for sampling text, which transformers 4 saved in the model's config.
const GENERATION: &[&str] = &[
    "bad_words_ids",
    "begin_suppress_tokens",
    "diversity_penalty",
    "do_sample",
    "early_stopping",
    "encoder_no_repeat_ngram_size",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "min_length",
    "no_repeat_ngram_size",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "output_scores",
    "remove_invalid_values",
    "repetition_penalty",
    "return_dict_in_generate",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
    "typical_p",
];

/// The settings of classifiers and of encoder-decoder models, which every config class has. A model
/// that used them would have tensors that Fulmen refuses.
const OTHER_TASKS: &[&str] = &[
    "add_cross_attention",
    "cross_attention_hidden_size",
    "finetuning_task",
    "id2label",
    "is_decoder",
    "is_encoder_decoder",
    "label2id",
    "num_labels",
    "prefix",
    "problem_type",
    "pruned_heads",
    "task_specific_params",
    "tie_encoder_decoder",
];
