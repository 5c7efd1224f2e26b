//! Reads the settings of a checkpoint folder's image processor into a [`VisionConfig`].

use std::path::{Path, PathBuf};

use fulmen_formats::{FormatError, text};
use serde_json::Value;

use super::config::{CHANNELS, VisionConfig};
use super::error::VisionConfigError;
use super::plan::QWEN_FRAMES;
use crate::config_error::ConfigError;
use crate::family::VisionTowerKind;
use crate::keys::{ConfigSection, PROCESSOR_SECTION};

/// Pillow's number for bicubic resampling.
const BICUBIC: usize = 3;
/// The smallest and the largest area of an image, where Qwen3.5's processor gives none.
const QWEN_FALLBACK_AREAS: [usize; 2] = [56 * 56, 28 * 28 * 1280];

impl VisionConfig {
    /// Takes over the settings of the image processor in `folder`, if there is one.
    pub(super) fn with_processor(mut self, folder: &Path) -> Result<Self, VisionConfigError> {
        let Some((path, section)) = find_processor(folder)? else {
            return Ok(self);
        };
        match self.apply_processor_keys(&ConfigSection::root(&section)) {
            Ok(()) => Ok(self),
            Err(cause) => Err(VisionConfigError::InProcessorFile {
                path,
                cause: Box::new(cause),
            }),
        }
    }

    fn apply_processor_keys(&mut self, keys: &ConfigSection) -> Result<(), VisionConfigError> {
        require_usual_steps(keys)?;
        keys.require("patch_size", self.patch_size)?;
        match self.kind {
            VisionTowerKind::Qwen3_5 => self.apply_qwen_keys(keys)?,
            VisionTowerKind::Gemma4 => self.apply_gemma_keys(keys)?,
        }
        self.note_unknown_keys(PROCESSOR_SECTION, keys);
        self.validate()
    }

    fn apply_qwen_keys(&mut self, keys: &ConfigSection) -> Result<(), ConfigError> {
        require_class(keys, "Qwen2VLImageProcessor")?;
        keys.require("merge_size", self.merge_size)?;
        keys.require("temporal_patch_size", QWEN_FRAMES)?;
        if keys.is_true_or_absent("do_normalize")? {
            // transformers' defaults are those of another model, so both must be given.
            self.image_mean = keys.get("image_mean")?;
            self.image_std = keys.get("image_std")?;
        } else {
            self.image_mean = [0.0; CHANNELS];
            self.image_std = [1.0; CHANNELS];
        }

        let size = keys.section("size")?;
        // Despite their names, `shortest_edge` and `longest_edge` are areas in pixels.
        let area = |key: &str, edge_key: &str| -> Result<Option<usize>, ConfigError> {
            let in_size = size.optional(edge_key)?.or(size.optional(key)?);
            Ok(keys.optional(key)?.or(in_size))
        };
        let [min_pixels, max_pixels] = QWEN_FALLBACK_AREAS;
        self.min_pixels = area("min_pixels", "shortest_edge")?.unwrap_or(min_pixels);
        self.max_pixels = area("max_pixels", "longest_edge")?.unwrap_or(max_pixels);
        Ok(())
    }

    fn apply_gemma_keys(&mut self, keys: &ConfigSection) -> Result<(), ConfigError> {
        require_class(keys, "Gemma4ImageProcessor")?;
        keys.require("pooling_kernel_size", self.merge_size)?;
        if keys.optional("do_normalize")? == Some(true) {
            self.image_mean = keys.optional("image_mean")?.unwrap_or(self.image_mean);
            self.image_std = keys.optional("image_std")?.unwrap_or(self.image_std);
        }
        // A caller chooses the number of tokens for each image, and here the contract does.
        keys.skip(&["max_soft_tokens", "size"]);
        Ok(())
    }
}

/// The image processor's keys and their file. As in transformers, a section of
/// `processor_config.json` wins over the older file.
fn find_processor(folder: &Path) -> Result<Option<(PathBuf, Value)>, FormatError> {
    let path = folder.join("processor_config.json");
    if path.exists()
        && let Some(section) = text::read_json::<Value>(&path)?.get(PROCESSOR_SECTION)
    {
        return Ok(Some((path, section.clone())));
    }
    let path = folder.join("preprocessor_config.json");
    if !path.exists() {
        return Ok(None);
    }
    let keys = text::read_json(&path)?;
    Ok(Some((path, keys)))
}

/// Requires that an image is made RGB, resized bicubically and scaled from 0 to 1, and no more.
fn require_usual_steps(keys: &ConfigSection) -> Result<(), ConfigError> {
    keys.require("do_convert_rgb", true)?;
    keys.require("do_resize", true)?;
    keys.require("resample", BICUBIC)?;
    keys.require("do_rescale", true)?;
    keys.require("rescale_factor", 1.0 / 255.0)?;
    keys.require("do_center_crop", false)?;
    keys.require("do_pad", false)?;
    // These belong to steps that are off, or say how a batch of tensors is laid out. The mean and
    // the deviation count only if the image is normalized.
    keys.skip(&[
        "_name_or_path",
        "crop_size",
        "data_format",
        "default_to_square",
        "device",
        "disable_grouping",
        "image_mean",
        "image_seq_length",
        "image_std",
        "input_data_format",
        "pad_size",
        "processor_class",
        "return_tensors",
    ]);
    Ok(())
}

/// Requires one of transformers' implementations of the processor `class`.
fn require_class(keys: &ConfigSection, class: &str) -> Result<(), ConfigError> {
    let names = ["", "Fast", "Pil"].map(|suffix| format!("{class}{suffix}"));
    keys.require_one_of("image_processor_type", names)
}
