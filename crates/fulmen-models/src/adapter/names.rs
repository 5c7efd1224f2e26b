//! The names of the tensors in an adapter's file.
//!
//! PEFT names a tensor by a prefix, the module's full name, and a suffix for the tensor's role.

pub(super) const HEAD_MODULE: &str = "lm_head";
/// The embedding's name within the text model.
pub(super) const EMBEDDING_MODULE: &str = "embed_tokens";

const KEY_PREFIX: &str = "base_model.model.";
pub(super) const LORA_A_SUFFIX: &str = ".lora_A.weight";
pub(super) const LORA_B_SUFFIX: &str = ".lora_B.weight";
/// The whole weight of a module that has no LoRA branch.
pub(super) const WEIGHT_SUFFIX: &str = ".weight";
/// The whole weight beneath a LoRA branch.
pub(super) const BASE_LAYER_SUFFIX: &str = ".base_layer.weight";

pub(super) fn tensor_key(module: &str, suffix: &str) -> String {
    format!("{KEY_PREFIX}{module}{suffix}")
}

/// The inverse of [`tensor_key`], for a tensor with that suffix.
pub(super) fn module_of_key<'a>(key: &'a str, suffix: &str) -> Option<&'a str> {
    key.strip_prefix(KEY_PREFIX)?.strip_suffix(suffix)
}
