//! Finding a model's vision tower, and settling how it sees images.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use fulmen_decision::{Contract, Profile};
use fulmen_formats::FormatError;
use fulmen_image::Sizing;
use fulmen_kernels::Ops;
use fulmen_models::{Adapter, Architecture, Checkpoint, Origin, VisionTower, VisionWeights};

use crate::{EngineError, ImageEncoder, Overrides, Package};

/// Whether a file's name is that of a vision tower for llama.cpp.
pub(crate) fn is_mmproj(name: &str) -> bool {
    name.ends_with(".gguf") && name.to_lowercase().contains("mmproj")
}

/// The tower, or why there is none. One that is damaged leaves a model that reads text, unless the user named it.
pub(crate) fn find(
    checkpoint: &Checkpoint,
    adapter: Option<&Adapter>,
    overrides: &Overrides,
    profile: &Profile,
    notices: &mut Vec<String>,
) -> Result<Result<VisionWeights, String>, EngineError> {
    let found = match (&overrides.mmproj, checkpoint.origin()) {
        _ if overrides.text_only => return Ok(Err("it was opened with --text-only".into())),
        _ if profile.max_images == 0 => {
            return Ok(Err(
                "max_images is 0, or its serve_config.json has no image block; pass --max-images"
                    .into(),
            ));
        }
        (Some(path), _) => return Ok(Ok(VisionWeights::open_mmproj(path, checkpoint.config())?)),
        _ if checkpoint.config().architecture == Architecture::Llama => Ok(None),
        (None, Origin::Gguf { path, metadata }) => {
            match beside(path, checkpoint, metadata.get("general.name").ok(), notices) {
                Ok(None) => {
                    return Ok(Err(
                        "no mmproj file for it lies beside it; name one with --mmproj".into(),
                    ));
                }
                found => found,
            }
        }
        (None, _) => VisionWeights::of_checkpoint(checkpoint, adapter).map_err(EngineError::from),
    };
    let found = found
        .map_err(|error| error.to_string())
        .inspect_err(|reason| notices.push(format!("images are refused: {reason}")));
    Ok(found.and_then(|found| found.ok_or("it has no vision tower".into())))
}

/// Of the files in the model's folder that fit it, the one with its `name`, or else the only one.
fn beside(
    path: &Path,
    checkpoint: &Checkpoint,
    name: Option<String>,
    notices: &mut Vec<String>,
) -> Result<Option<VisionWeights>, EngineError> {
    let folder = path
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut files = Vec::from_iter(
        entries
            .filter(|entry| is_mmproj(&entry.file_name().to_string_lossy()))
            .map(|entry| entry.path()),
    );
    files.sort();
    let (opened, failed): (Vec<_>, Vec<_>) = files
        .iter()
        .map(|file| VisionWeights::open_mmproj(file, checkpoint.config()))
        .partition(Result::is_ok);
    let mut fitting = Vec::from_iter(opened.into_iter().flatten());
    if let Some(own) = fitting
        .iter()
        .position(|tower| tower.name.is_some() && tower.name == name)
    {
        return Ok(Some(fitting.swap_remove(own)));
    }
    match &fitting[..] {
        [] => Ok(failed.into_iter().next().transpose()?),
        [only] => {
            notices.extend(only.file.iter().map(|file| {
                format!(
                    "images are read with {}; --mmproj names another file",
                    file.display()
                )
            }));
            Ok(fitting.pop())
        }
        _ => Err(FormatError::invalid(
            folder,
            "several mmproj files there fit the model; name one with --mmproj",
        )
        .into()),
    }
}

/// The profile's budget, or else the lesser of the contract's and the processor's.
pub(crate) fn sizing(tower: &VisionWeights, contract: &Contract, profile: &Profile) -> Sizing {
    let own = tower.config.sizing();
    match (profile.image_tokens, profile.max_pixels, &contract.images) {
        (tokens @ 1.., ..) => own.with_tokens(tokens),
        (_, max_pixels @ 1.., _) => Sizing { max_pixels, ..own },
        (.., Some(rules)) if rules.tokens < own.tokens() => own.with_tokens(rules.tokens),
        _ => own,
    }
}

impl Package {
    /// Its vision tower on a device.
    pub fn image_encoder(&self, ops: &Ops) -> Arc<ImageEncoder> {
        Arc::new(ImageEncoder::new(
            self.vision
                .as_ref()
                .map(|weights| VisionTower::load(weights, ops)),
        ))
    }

    /// Whether box questions are answered.
    pub fn finds_boxes(&self) -> bool {
        let is_on = |rules: &fulmen_decision::BoxRules| {
            self.profile
                .values
                .boxes
                .map_or(rules.enabled, |switch| switch.0)
        };
        self.vision.is_some() && self.decision.contract.boxes.as_ref().is_some_and(is_on)
    }
}
