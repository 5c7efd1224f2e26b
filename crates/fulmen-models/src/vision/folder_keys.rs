//! Reads a [`VisionConfig`] from a checkpoint folder: `config.json` and the processor's file.

use std::path::Path;

use fulmen_formats::text;
use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{
    CHANNELS, DEFAULT_EPSILON, DEFAULT_MAX_PIXELS, DEFAULT_MIN_PIXELS, TowerDefaults, VisionConfig,
};
use super::error::VisionConfigError;
use crate::checkpoint::FolderConfig;
use crate::family::VisionTowerKind;
use crate::json_keys::{parse_keys, require_values};

const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];

/// The `vision_config` section. The aliases cover both Qwen3.5's and Gemma 4's names.
#[derive(Deserialize)]
struct TowerKeys {
    #[serde(alias = "depth")]
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    #[serde(alias = "num_heads")]
    num_attention_heads: usize,
    patch_size: usize,
    #[serde(alias = "pooling_kernel_size")]
    spatial_merge_size: usize,
    #[serde(alias = "position_embedding_size")]
    num_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    #[serde(default)]
    standardize: bool,
}

#[derive(Deserialize)]
struct ProcessorKeys {
    do_normalize: Option<bool>,
    image_mean: Option<[f32; CHANNELS]>,
    image_std: Option<[f32; CHANNELS]>,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    /// Despite their names, this object's `shortest_edge` and `longest_edge` are areas in pixels,
    /// and stand in for the two keys above.
    #[serde(default)]
    size: Value,
}

impl VisionConfig {
    /// Reads the tower that a `config.json` describes, or returns `None` if it describes none. The
    /// processor's settings are those of the published models.
    pub fn of_folder(config: &FolderConfig) -> Option<Result<Self, VisionConfigError>> {
        let kind = config.model.architecture.family().vision_tower?;
        let section = &config.json["vision_config"];
        if !section.is_object() {
            return None;
        }
        let result = Self::from_json(section, kind, config.model.hidden_size);
        Some(result.map_err(|cause| VisionConfigError::InModelConfig {
            cause: Box::new(cause),
        }))
    }

    fn from_json(
        section: &Value,
        kind: VisionTowerKind,
        text_hidden_size: usize,
    ) -> Result<Self, VisionConfigError> {
        let keys: TowerKeys = parse_keys(section)?;
        let heads = keys.num_attention_heads;
        require_values(
            section,
            &[
                ("hidden_act", json!("gelu_pytorch_tanh")),
                ("hidden_activation", json!("gelu_pytorch_tanh")),
                ("in_channels", json!(3)),
                ("temporal_patch_size", json!(2)),
                ("deepstack_visual_indexes", json!([])),
                ("use_clipped_linears", json!(false)),
                ("attention_bias", json!(false)),
                ("num_key_value_heads", json!(heads)),
                ("head_dim", json!(keys.hidden_size / heads.max(1))),
            ],
        )?;

        let defaults = TowerDefaults::of(kind);
        let positions_per_axis = match kind {
            // Qwen3.5 has one square table, and Gemma 4 has a table for each axis.
            VisionTowerKind::Qwen3_5 => keys.num_position_embeddings.isqrt(),
            VisionTowerKind::Gemma4 => keys.num_position_embeddings,
        };
        let rope_theta = section["rope_parameters"]["rope_theta"].as_f64();
        let config = Self {
            kind,
            layer_count: keys.num_hidden_layers,
            hidden_size: keys.hidden_size,
            intermediate_size: keys.intermediate_size,
            heads,
            patch_size: keys.patch_size,
            merge_size: keys.spatial_merge_size,
            positions_per_axis,
            text_hidden_size,
            epsilon: keys.rms_norm_eps.unwrap_or(DEFAULT_EPSILON),
            rope_theta: rope_theta.map_or(defaults.rope_theta, |theta| theta as f32),
            is_standardized: keys.standardize,
            image_mean: defaults.image_mean,
            image_std: defaults.image_std,
            min_pixels: DEFAULT_MIN_PIXELS,
            max_pixels: DEFAULT_MAX_PIXELS,
        };
        config.validate()?;
        Ok(config)
    }

    /// Takes over the settings of the image processor in `folder`, if there is one.
    pub(super) fn with_processor(mut self, folder: &Path) -> Result<Self, VisionConfigError> {
        let mut paths = PROCESSOR_FILES.iter().map(|file| folder.join(file));
        let Some(path) = paths.find(|path| path.exists()) else {
            return Ok(self);
        };
        let file: Value = text::read_json(&path)?;
        let section = file.get("image_processor").unwrap_or(&file);
        match self.apply_processor_keys(section) {
            Ok(()) => Ok(self),
            Err(cause) => Err(VisionConfigError::InProcessorFile {
                path,
                cause: Box::new(cause),
            }),
        }
    }

    fn apply_processor_keys(&mut self, section: &Value) -> Result<(), VisionConfigError> {
        let keys: ProcessorKeys = parse_keys(section)?;
        if keys.do_normalize == Some(false) {
            self.image_mean = [0.0; CHANNELS];
            self.image_std = [1.0; CHANNELS];
        } else {
            self.image_mean = keys.image_mean.unwrap_or(self.image_mean);
            self.image_std = keys.image_std.unwrap_or(self.image_std);
        }
        let area = |key: &str| keys.size[key].as_u64().map(|pixels| pixels as usize);
        self.min_pixels = keys
            .min_pixels
            .or(area("shortest_edge"))
            .unwrap_or(self.min_pixels);
        self.max_pixels = keys
            .max_pixels
            .or(area("longest_edge"))
            .unwrap_or(self.max_pixels);
        self.validate()
    }
}
