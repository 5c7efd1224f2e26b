//! Recognizes the checkpoints of other tools for decision models.
//!
//! Such a model was trained on its tool's prompt, and may be read through a head of its own. Asked
//! in a built-in contract, it would give answers that look right and are not.

use std::path::Path;

use fulmen_decision::{DecisionFile, ServeConfig};

use crate::error::LoadError;

/// The files in which other tools keep a prompt, temperatures or a head, and whose they are. The
/// names are from those tools, and from their readers in transformers and llama.cpp.
const PEER_FILES: [(&str, &str); 14] = [
    ("decider_config.json", "decider"),
    (
        "decision_config.json",
        "decisionformer, transformers or vLLM",
    ),
    ("any2jev.json", "any2jev"),
    ("judge_config.json", "JEV"),
    ("joint_config.json", "pplx"),
    ("joint_head_config.json", "Clef"),
    ("lev_release.json", "Lev"),
    ("schema_config.json", "Nimble"),
    ("helper/shim.py", "OpenJev"),
    ("head.pt", "kev"),
    ("head.safetensors", "another tool"),
    ("heads.safetensors", "another tool"),
    ("joint_head.safetensors", "another tool"),
    ("readout.safetensors", "another tool"),
];

pub(crate) fn peer_file_names() -> impl Iterator<Item = &'static str> {
    PEER_FILES.into_iter().map(|(name, _)| name)
}

/// Fails if the model at `path` has another tool's file, and no contract that Fulmen reads. For a
/// GGUF file, the files beside it count.
pub(crate) fn refuse_peer_model(path: &Path) -> Result<(), LoadError> {
    let folder = match path.parent() {
        Some(parent) if path.is_file() => parent,
        _ => path,
    };
    let own_files = [DecisionFile::FILE, ServeConfig::FILE];
    if own_files.iter().any(|name| path.join(name).exists()) {
        return Ok(());
    }
    for (name, tool) in PEER_FILES {
        let file = folder.join(name);
        if file.exists() {
            return Err(LoadError::PeerModel { file, tool });
        }
    }
    Ok(())
}
