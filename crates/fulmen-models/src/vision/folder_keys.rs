//! Reads a [`VisionConfig`] from the `vision_config` section of `config.json`.

use serde_json::{Value, json};

use super::config::{
    CHANNELS, DEFAULT_EPSILON, DEFAULT_MAX_PIXELS, DEFAULT_MIN_PIXELS, TowerDefaults, VisionConfig,
};
use super::error::VisionConfigError;
use super::plan::QWEN_FRAMES;
use crate::checkpoint::FolderConfig;
use crate::config_error::ConfigError;
use crate::family::VisionTowerKind;
use crate::keys::ConfigSection;

const SECTION: &str = "vision_config";
const ACTIVATION: &str = "gelu_pytorch_tanh";

/// The values that the two kinds of tower keep under different keys.
struct TowerKeys {
    layer_count: usize,
    heads: usize,
    merge_size: usize,
    positions_per_axis: usize,
    epsilon: f32,
    is_standardized: bool,
}

impl VisionConfig {
    /// Reads the tower that a `config.json` describes, or returns `None` if it describes none. The
    /// processor's settings are those of the published models.
    pub fn of_folder(config: &FolderConfig) -> Option<Result<Self, VisionConfigError>> {
        let family = config.model.architecture.family();
        let kind = family.vision_tower?;
        let section = &config.json[SECTION];
        if !section.is_object() || config.json["model_type"] != family.model_type {
            return None;
        }
        let image_mask = &config.json["text_config"]["use_bidirectional_attention"];
        if kind == VisionTowerKind::Gemma4 && image_mask != "vision" {
            return Some(Err(VisionConfigError::CausalImages));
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
        let keys = ConfigSection::root(section);
        keys.skip_common_keys();
        let tower = match kind {
            VisionTowerKind::Qwen3_5 => read_qwen_keys(&keys)?,
            VisionTowerKind::Gemma4 => read_gemma_keys(&keys)?,
        };
        let rope_keys = keys.section("rope_parameters")?;
        // In a tower's config, the two mean the same.
        rope_keys.require_one_of("rope_type", ["default", "axial"])?;
        let rope_theta: Option<f32> = rope_keys.optional("rope_theta")?;

        let defaults = TowerDefaults::of(kind);
        let mut config = Self {
            unknown_keys: Vec::new(),
            kind,
            layer_count: tower.layer_count,
            hidden_size: keys.get("hidden_size")?,
            intermediate_size: keys.get("intermediate_size")?,
            heads: tower.heads,
            patch_size: keys.get("patch_size")?,
            merge_size: tower.merge_size,
            positions_per_axis: tower.positions_per_axis,
            text_hidden_size,
            epsilon: tower.epsilon,
            rope_theta: rope_theta.unwrap_or(defaults.rope_theta),
            is_standardized: tower.is_standardized,
            image_mean: defaults.image_mean,
            image_std: defaults.image_std,
            min_pixels: DEFAULT_MIN_PIXELS,
            max_pixels: DEFAULT_MAX_PIXELS,
        };
        config.note_unknown_keys(SECTION, &keys);
        config.validate()?;
        Ok(config)
    }

    /// Adds the unknown keys of `keys`, which is the section called `section`.
    pub(super) fn note_unknown_keys(&mut self, section: &str, keys: &ConfigSection) {
        for name in keys.unknown_keys() {
            self.unknown_keys.push(format!("{section}.{name}"));
        }
    }
}

fn read_qwen_keys(keys: &ConfigSection) -> Result<TowerKeys, ConfigError> {
    keys.require("hidden_act", ACTIVATION)?;
    keys.require("in_channels", CHANNELS)?;
    keys.require("temporal_patch_size", QWEN_FRAMES)?;
    keys.require("deepstack_visual_indexes", json!([]))?;
    // The projector's tensors must have the text model's width.
    keys.skip(&["out_hidden_size"]);
    let positions: usize = keys.get("num_position_embeddings")?;
    Ok(TowerKeys {
        layer_count: keys.get("depth")?,
        heads: keys.get("num_heads")?,
        merge_size: keys.get("spatial_merge_size")?,
        // There is one square table of positions.
        positions_per_axis: positions.isqrt(),
        epsilon: DEFAULT_EPSILON,
        is_standardized: false,
    })
}

fn read_gemma_keys(keys: &ConfigSection) -> Result<TowerKeys, ConfigError> {
    let heads: usize = keys.get("num_attention_heads")?;
    let hidden_size: usize = keys.get("hidden_size")?;
    keys.require("hidden_activation", ACTIVATION)?;
    keys.require("use_clipped_linears", false)?;
    keys.require("num_key_value_heads", heads)?;
    keys.require("head_dim", hidden_size / heads.max(1))?;
    // The published config has these, and transformers computes nothing from them.
    keys.skip(&[
        "attention_bias",
        "default_output_length",
        "global_head_dim",
        "max_position_embeddings",
    ]);
    Ok(TowerKeys {
        layer_count: keys.get("num_hidden_layers")?,
        heads,
        merge_size: keys.get("pooling_kernel_size")?,
        // There is a table for each axis.
        positions_per_axis: keys.get("position_embedding_size")?,
        epsilon: keys.optional("rms_norm_eps")?.unwrap_or(DEFAULT_EPSILON),
        is_standardized: keys.optional("standardize")?.unwrap_or(false),
    })
}
