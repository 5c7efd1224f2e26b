//! Tells from its name which part of a model a tensor in a safetensors file belongs to.

/// The text model's prefix in a checkpoint that has a vision tower.
pub(crate) const MULTIMODAL_TEXT_PREFIX: &str = "model.language_model.";
/// The text model's prefix in a text-only checkpoint.
pub(crate) const TEXT_ONLY_PREFIX: &str = "model.";
/// The prefixes of vision towers and their projectors.
const TOWER_PREFIXES: [&str; 3] = [
    "model.visual.",
    "model.vision_tower.",
    "model.embed_vision.",
];
/// The prefixes of the parts that Fulmen never runs: Gemma 4 12B's embedder of images, whatever
/// reads audio, and multi-token-prediction heads.
const UNUSED_PREFIXES: [&str; 5] = [
    "model.vision_embedder.",
    "model.audio_tower.",
    "model.embed_audio.",
    "mtp.",
    "model.mtp.",
];

fn has_prefix(name: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| name.starts_with(prefix))
}

/// Whether this is one of the RoPE tables that old files store.
fn is_rope_table(name: &str) -> bool {
    name.ends_with(".rotary_emb.inv_freq")
}

/// Whether this is a weight of a vision tower.
pub(crate) fn is_in_vision_tower(name: &str) -> bool {
    has_prefix(name, &TOWER_PREFIXES) && !is_rope_table(name)
}

/// Whether this is a known tensor that the text model does not use.
pub(super) fn is_unused_by_text_model(name: &str) -> bool {
    has_prefix(name, &TOWER_PREFIXES) || has_prefix(name, &UNUSED_PREFIXES) || is_rope_table(name)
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
