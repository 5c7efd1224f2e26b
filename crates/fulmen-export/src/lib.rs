//! Releases: a model with its adapter merged, in each format asked for, and a manifest.
//!
//! Tensors are streamed a few rows at a time; the model is never built.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.

mod folder;
mod gguf;
mod stream;
mod target;

use std::path::Path;

use fulmen_decision::ContractError;
use fulmen_engine::Package;
use fulmen_formats::gguf::Metadata;
use fulmen_formats::stored::Stored;
use fulmen_formats::{Artifact, FormatError, Manifest, StagedFolder};
use fulmen_models::Origin;

pub use gguf::gguf_notice;
pub use target::Target;

/// Why a release was not written.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ExportError {
    #[error(transparent)]
    File(#[from] FormatError),
    #[error(transparent)]
    Tokenizer(#[from] ContractError),
    #[error("this model cannot be written as GGUF: {0}")]
    NotGguf(String),
    #[error(
        "a GGUF file lacks the config and tokenizer files of a safetensors folder; export from the checkpoint"
    )]
    FolderFromGguf,
    #[error("no format was asked for; name one, such as Q8_0")]
    NoTargets,
}

/// Fails if the package cannot be written in one of these formats. It reads no weights.
pub fn check(package: &Package, targets: &[Target]) -> Result<(), ExportError> {
    checked_gguf_keys(package, targets).map(drop)
}

/// Does the work of [`check`], and returns the keys that the GGUF targets share: none if there is no such target.
fn checked_gguf_keys(package: &Package, targets: &[Target]) -> Result<Metadata, ExportError> {
    if targets.is_empty() {
        return Err(ExportError::NoTargets);
    }
    if targets.contains(&Target::Safetensors) && !matches!(package.checkpoint.origin(), Origin::Folder { .. })
    {
        return Err(ExportError::FolderFromGguf);
    }
    if targets.iter().any(|target| *target != Target::Safetensors) {
        gguf::metadata(package)
    } else {
        Ok(Metadata::default())
    }
}

/// Writes a release folder at `out`, whole or not at all. The same inputs give the same bytes.
pub fn export(
    package: &Package,
    targets: &[Target],
    out: &Path,
    overwrite: bool,
) -> Result<Manifest, ExportError> {
    let gguf_keys = checked_gguf_keys(package, targets)?;
    package.check_outside(out)?;
    let release = StagedFolder::new(out, overwrite)?;
    let replaced = Manifest::open(out).ok();
    let mut made_from = package.decision.made_from.clone();
    made_from.extend(package.made_from()?);
    let calibration = package.calibration();
    let mut artifacts: Vec<Artifact> = Vec::new();
    for target in targets {
        let name = target.path(&package.decision.name);
        if artifacts.iter().any(|artifact| artifact.path == name) {
            continue;
        }
        let path = release.path().join(&name);
        match *target {
            Target::Gguf(encoding) => gguf::write(package, gguf_keys.clone(), encoding, &path)?,
            Target::Safetensors => folder::write(package, &made_from, &path)?,
        }
        artifacts.push(Artifact::measure(release.path(), target.to_string(), name)?);
    }
    let manifest = Manifest {
        name: package.decision.name.clone(),
        generator: format!("fulmen {}", env!("CARGO_PKG_VERSION")),
        made_from,
        calibration: serde_json::json!(calibration),
        artifacts,
    };
    manifest.save(&release.path().join(Manifest::FILE))?;
    release.commit(Manifest::FILE)?;
    replaced.iter().try_for_each(|replaced| replaced.remove_stale(out, &manifest))?;
    Ok(manifest)
}
