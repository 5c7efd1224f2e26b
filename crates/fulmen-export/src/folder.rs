//! A checkpoint folder in the layout and precision of its source, vision tower included.

use std::fs;
use std::path::Path;

use fulmen_decision::DecisionFile;
use fulmen_engine::Package;
use fulmen_formats::stored::{MadeFrom, Stored};
use fulmen_formats::{IoContext, safetensors};
use fulmen_models::Origin;

use crate::ExportError;
use crate::stream::{Outgoing, prepare};

/// Copied where the source has them. H2O's `serve_config.json` is not: `decision.json` replaces it.
const COMPANIONS: [&str; 14] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE",
];

pub fn write(package: &Package, made_from: &MadeFrom, path: &Path) -> Result<(), ExportError> {
    let Origin::Folder { path: source, shards } = package.checkpoint.origin() else {
        return Err(ExportError::FolderFromGguf);
    };
    for shard in shards {
        let tensors: Vec<_> =
            shard.tensors.iter().map(|(name, tensor)| Outgoing::unchanged(name, tensor)).collect();
        let (headers, progress) = prepare(&shard.file_name, &tensors);
        safetensors::write(&path.join(&shard.file_name), &headers, |at, out| {
            tensors[at].write(package, &progress, out)
        })?;
    }
    for name in COMPANIONS.into_iter().filter(|name| source.join(name).exists()) {
        let (from, to) = (source.join(name), path.join(name));
        // Not `fs::copy`, which would keep a read-only source's permissions.
        fs::write(&to, fs::read(&from).reading(&from)?).writing(&to)?;
    }
    let decision = DecisionFile { made_from: made_from.clone(), ..package.decision.clone() };
    Ok(decision.save(&path.join(DecisionFile::FILE))?)
}
