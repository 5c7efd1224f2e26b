//! Finds a model's vision tower, and decides the size to which its images are scaled.
//!
//! The *vision tower* is the model's image encoder. llama.cpp keeps it in a separate GGUF file,
//! called an `mmproj` file.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fulmen_decision::{Contract, Profile};
use fulmen_formats::gguf::Metadata;
use fulmen_image::ImageSizing;
use fulmen_models::{Adapter, Checkpoint, CheckpointOrigin, UnknownKeys, VisionWeights};

use crate::error::LoadError;
use crate::file_names::is_mmproj;
use crate::hub::snapshot_root;
use crate::notice::ModelNotice;
use crate::overrides::ModelOverrides;
use crate::source::ModelSource;

/// The result of looking for a vision tower.
pub(crate) enum TowerSearch {
    Found(Box<VisionWeights>),
    /// The model still reads text.
    Absent(NoTowerReason),
}

/// Why a model does not read images. A request with images is refused with this text.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message documents it")]
pub enum NoTowerReason {
    #[error("it was opened for text only")]
    TextOnly,
    #[error("max_images is 0, or its serve_config.json has no image block")]
    NoImagesAllowed,
    #[error("no mmproj file for it lies beside it")]
    NoMmprojFile,
    #[error("it has no vision tower")]
    NotInCheckpoint,
    #[error("{0}")]
    Unusable(#[source] Arc<LoadError>),
}

/// Looks for the vision tower of the `checkpoint` at the path `base`.
///
/// A damaged tower is an error only if the user named its file. Otherwise this function adds a
/// notice, and the model is opened for text alone.
pub(crate) fn find_tower(
    checkpoint: &Checkpoint,
    base: &Path,
    adapter: Option<&Adapter>,
    overrides: &ModelOverrides,
    profile: &Profile,
    notices: &mut Vec<ModelNotice>,
) -> Result<TowerSearch, LoadError> {
    if overrides.text_only {
        return Ok(TowerSearch::Absent(NoTowerReason::TextOnly));
    }
    if profile.max_images == 0 {
        return Ok(TowerSearch::Absent(NoTowerReason::NoImagesAllowed));
    }
    if let Some(path) = &overrides.mmproj {
        let tower = VisionWeights::open_mmproj(path, checkpoint.config())?;
        UnknownKeys::check(path, &tower.config.unknown_keys, &overrides.ignored_keys)?;
        return Ok(TowerSearch::Found(Box::new(tower)));
    }
    if !checkpoint.config().architecture.has_vision_tower() {
        return Ok(TowerSearch::Absent(NoTowerReason::NotInCheckpoint));
    }

    let opened;
    let reason_if_missing;
    if let CheckpointOrigin::Gguf { path, metadata, .. } = checkpoint.origin() {
        opened = open_mmproj_beside(path, checkpoint, metadata, notices);
        reason_if_missing = NoTowerReason::NoMmprojFile;
    } else {
        opened = VisionWeights::of_checkpoint(checkpoint, adapter).map_err(LoadError::from);
        reason_if_missing = NoTowerReason::NotInCheckpoint;
    }
    let opened = opened.and_then(|found| {
        if let Some(tower) = &found {
            UnknownKeys::check(
                tower.file.as_deref().unwrap_or(base),
                &tower.config.unknown_keys,
                &overrides.ignored_keys,
            )?;
        }
        Ok(found)
    });
    Ok(match opened {
        Ok(Some(tower)) => TowerSearch::Found(Box::new(tower)),
        Ok(None) => TowerSearch::Absent(reason_if_missing),
        Err(error) => {
            let error = Arc::new(error);
            notices.push(ModelNotice::ImagesRefused(Arc::clone(&error)));
            TowerSearch::Absent(NoTowerReason::Unusable(error))
        }
    })
}

/// Opens an `mmproj` file from the folder of the GGUF file at `model_path`.
///
/// Among the files that are compatible with the model, this takes the one whose `general.name` is
/// the model's. Other tools do not always give both files one name, so for their models it takes
/// the only compatible file otherwise.
fn open_mmproj_beside(
    model_path: &Path,
    checkpoint: &Checkpoint,
    metadata: &Metadata,
    notices: &mut Vec<ModelNotice>,
) -> Result<Option<VisionWeights>, LoadError> {
    let mut folder = match model_path.parent() {
        Some(parent) if parent != Path::new("") => parent,
        _ => Path::new("."),
    };
    // Repositories on the hub keep large models in subfolders, and the tower at their top.
    if mmproj_files(folder).is_empty() {
        folder = snapshot_root(folder).unwrap_or(folder);
    }
    let model_name: Option<String> = metadata.get("general.name").ok();
    let mut compatible = Vec::new();
    let mut errors = Vec::new();
    for file in mmproj_files(folder) {
        match VisionWeights::open_mmproj(&file, checkpoint.config()) {
            Ok(tower) if tower.name.is_some() && tower.name == model_name => {
                return Ok(Some(tower));
            }
            Ok(tower) => compatible.push(tower),
            Err(error) => errors.push(error),
        }
    }

    if let Some(file) = missing_mmproj(model_path) {
        return Err(LoadError::ListedFileMissing { file });
    }
    if compatible.len() > 1 {
        return Err(LoadError::SeveralTowers {
            folder: folder.into(),
        });
    }
    let Some(tower) = compatible.pop() else {
        return match errors.into_iter().next() {
            Some(first_error) => Err(first_error.into()),
            None => Ok(None),
        };
    };
    if let Some(file) = &tower.file {
        if metadata.0.keys().any(|key| key.starts_with("fulmen.")) {
            return Err(LoadError::TowerOfAnotherModel { file: file.clone() });
        }
        notices.push(ModelNotice::TowerGuessed { file: file.clone() });
    }
    Ok(Some(tower))
}

/// The `mmproj` file that the release of the model at `model_path` lists, if that file is gone.
fn missing_mmproj(model_path: &Path) -> Option<PathBuf> {
    let release = ModelSource::release_of(model_path).ok()??;
    let name = release.manifest.files.keys().find(|name| is_mmproj(name))?;
    Some(release.folder.join(name)).filter(|file| !file.exists())
}

/// The `mmproj` files in `folder`, sorted. A folder that cannot be listed has none.
fn mmproj_files(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else {
        return Vec::new();
    };
    let mut files: Vec<PathBuf> = entries
        .filter_map(Result::ok)
        .filter(|entry| is_mmproj(&entry.file_name().to_string_lossy()))
        .map(|entry| entry.path())
        .collect();
    files.sort();
    files
}

/// How large an image may be: the profile's limit in tokens or pixels if it sets one, or else the
/// lesser of the contract's limit and that of the model's image processor.
pub(crate) fn image_sizing(
    tower: &VisionWeights,
    contract: &Contract,
    profile: &Profile,
) -> ImageSizing {
    let processor_sizing = tower.config.sizing();
    if profile.image_tokens > 0 {
        return processor_sizing.with_tokens(profile.image_tokens);
    }
    if profile.max_pixels > 0 {
        return ImageSizing {
            max_pixels: profile.max_pixels,
            ..processor_sizing
        };
    }
    if let Some(rules) = &contract.images
        && rules.tokens < processor_sizing.tokens()
    {
        return processor_sizing.with_tokens(rules.tokens);
    }
    processor_sizing
}
