//! Tells from its name which part of a model a tensor in a safetensors file belongs to.

/// The text model's prefix in a checkpoint that has a vision tower.
pub(super) const MULTIMODAL_TEXT_PREFIX: &str = "model.language_model.";
/// The text model's prefix in a text-only checkpoint.
pub(super) const TEXT_ONLY_PREFIX: &str = "model.";
/// The prefixes of what embeds images and audio, and of multi-token-prediction heads.
const NON_TEXT_PREFIXES: [&str; 8] = [
    "model.visual.",
    "model.vision_tower.",
    "model.embed_vision.",
    "model.vision_embedder.",
    "model.audio_tower.",
    "model.embed_audio.",
    "mtp.",
    "model.mtp.",
];

/// Whether this is a known tensor that the text model does not use: one under those prefixes, or
/// one of the RoPE tables that old Llama files store.
pub(super) fn is_unused_by_text_model(name: &str) -> bool {
    NON_TEXT_PREFIXES
        .iter()
        .any(|prefix| name.starts_with(prefix))
        || name.ends_with(".rotary_emb.inv_freq")
}

/// A name without the text model's prefix, or `None` if it is not under that prefix.
pub fn text_name(name: &str) -> Option<&str> {
    if is_unused_by_text_model(name) {
        return None;
    }
    name.strip_prefix(MULTIMODAL_TEXT_PREFIX)
        .or(name.strip_prefix(TEXT_ONLY_PREFIX))
}

/// A multi-token-prediction tensor's name from `mtp.` on, or `None` for any other tensor.
pub fn prediction_head_name(name: &str) -> Option<&str> {
    let name = name.strip_prefix("model.").unwrap_or(name);
    name.starts_with("mtp.").then_some(name)
}
