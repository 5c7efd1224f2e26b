//! Reads a [`VisionConfig`] from the keys of an `mmproj` file, and writes those keys.
//!
//! An `mmproj` file is the separate GGUF file in which llama.cpp keeps a model's vision tower (its
//! image encoder).

use fulmen_formats::gguf::{Gguf, Metadata};
use fulmen_image::{ImageSizing, SizingRule};

use super::config::{
    CHANNELS, DEFAULT_MAX_PIXELS, DEFAULT_MIN_PIXELS, TowerDefaults, VisionConfig,
};
use super::error::VisionConfigError;
use super::plan::{POSITION_EMBEDDING, STD_BIAS};
use crate::config::ModelConfig;
use crate::config_error::ConfigError;
use crate::family::VisionTowerKind;
use crate::gguf_keys::{GgufKeyReader, GgufKeyWriter};

/// llama.cpp calls every vision tower "clip", whatever its architecture.
const KEY_PREFIX: &str = "clip.vision";
/// llama.cpp requires `image_size` for Gemma 4, but ignores its value.
const GEMMA_IMAGE_SIZE: usize = 224;

/// The keys that llama.cpp names differently for each kind of tower.
struct ProjectorKeys {
    /// The whole name of the key that holds `type_name`.
    type_key: &'static str,
    /// llama.cpp's name for this kind of tower.
    type_name: &'static str,
    /// The key of the merge size, without [`KEY_PREFIX`].
    merge_size_key: &'static str,
}

impl ProjectorKeys {
    fn of(kind: VisionTowerKind) -> Self {
        match kind {
            VisionTowerKind::Qwen3_5 => Self {
                type_key: "clip.projector_type",
                type_name: "qwen3vl_merger",
                merge_size_key: "spatial_merge_size",
            },
            VisionTowerKind::Gemma4 => Self {
                type_key: "clip.vision.projector_type",
                type_name: "gemma4v",
                merge_size_key: "projector.scale_factor",
            },
        }
    }
}

impl VisionConfig {
    /// Reads an `mmproj` file, which must be for a text model of `model`'s family and hidden size.
    pub(super) fn from_gguf(gguf: &Gguf, model: &ModelConfig) -> Result<Self, VisionConfigError> {
        let wrong_model = VisionConfigError::WrongModel {
            architecture: model.architecture,
            hidden_size: model.hidden_size,
        };
        let Some(kind) = model.architecture.family().vision_tower else {
            return Err(wrong_model);
        };
        let projector = ProjectorKeys::of(kind);
        let keys = GgufKeyReader::new(gguf, "clip");
        let type_name: Option<String> = gguf
            .metadata
            .optional(projector.type_key)
            .map_err(ConfigError::GgufKey)?;
        if type_name.as_deref() != Some(projector.type_name)
            || keys.get::<usize>("vision.projection_dim")? != model.hidden_size
        {
            return Err(wrong_model);
        }

        keys.require("has_vision_encoder", true)?;
        keys.require("use_gelu", true)?;
        keys.require("use_silu", false)?;
        // The type is checked above, and images are never of one fixed size. DeepStack would bring
        // tensors that are refused.
        keys.skip(&[
            "projector_type",
            "vision.projector_type",
            "vision.image_size",
            "vision.is_deepstack_layers",
        ]);

        let position_table =
            gguf.tensors
                .get(POSITION_EMBEDDING)
                .ok_or(ConfigError::MissingTensor {
                    name: POSITION_EMBEDDING,
                })?;
        let positions_per_axis = match *position_table.shape() {
            // Gemma 4 has a table for each axis, and Qwen3.5 has one square table.
            [_, positions, _] => positions,
            [square, _] => square.isqrt(),
            // Validation refuses this count.
            _ => 0,
        };
        let defaults = TowerDefaults::of(kind);
        let config = Self {
            kind,
            layer_count: keys.get("vision.block_count")?,
            hidden_size: keys.get("vision.embedding_length")?,
            intermediate_size: keys.get("vision.feed_forward_length")?,
            heads: keys.get("vision.attention.head_count")?,
            patch_size: keys.get("vision.patch_size")?,
            merge_size: keys
                .optional(&format!("vision.{}", projector.merge_size_key))?
                .unwrap_or(defaults.merge_size),
            positions_per_axis,
            text_hidden_size: model.hidden_size,
            epsilon: keys.get::<f64>("vision.attention.layer_norm_epsilon")? as f32,
            rope_theta: keys
                .optional::<f64>("vision.rope.freq_base")?
                .map_or(defaults.rope_theta, |theta| theta as f32),
            is_standardized: keys.has_tensor(STD_BIAS),
            image_mean: read_channel_values(&keys, "vision.image_mean")?,
            image_std: read_channel_values(&keys, "vision.image_std")?,
            min_pixels: keys
                .optional("vision.image_min_pixels")?
                .unwrap_or(DEFAULT_MIN_PIXELS),
            max_pixels: keys
                .optional("vision.image_max_pixels")?
                .unwrap_or(DEFAULT_MAX_PIXELS),
            // This comes last, when every other key has been asked for. Fulmen takes no audio.
            unknown_keys: keys.unknown_keys(&["audio.", "has_audio_encoder"]),
        };
        config.validate()?;
        Ok(config)
    }

    /// The keys of an `mmproj` file whose images are resized as `sizing` says.
    pub fn gguf_keys(&self, sizing: &ImageSizing) -> Metadata {
        let projector = ProjectorKeys::of(self.kind);
        let mut metadata = Metadata::default();
        metadata.set("general.architecture", "clip");
        metadata.set("general.type", "mmproj");
        metadata.set("clip.has_vision_encoder", true);
        metadata.set("clip.use_gelu", true);
        metadata.set(projector.type_key, projector.type_name);

        let image_size = match self.kind {
            VisionTowerKind::Qwen3_5 => self.positions_per_axis * self.patch_size,
            VisionTowerKind::Gemma4 => GEMMA_IMAGE_SIZE,
        };
        let mut keys = GgufKeyWriter {
            metadata: &mut metadata,
            prefix: KEY_PREFIX,
        };
        keys.set(projector.merge_size_key, self.merge_size);
        keys.set("projection_dim", self.text_hidden_size);
        keys.set("image_size", image_size);
        keys.set("patch_size", self.patch_size);
        keys.set("embedding_length", self.hidden_size);
        keys.set("feed_forward_length", self.intermediate_size);
        keys.set("block_count", self.layer_count);
        keys.set("attention.head_count", self.heads);
        keys.set("attention.layer_norm_epsilon", self.epsilon);
        keys.set("image_mean", self.image_mean.to_vec());
        keys.set("image_std", self.image_std.to_vec());
        keys.set("rope.freq_base", self.rope_theta);
        // This is the rule of Qwen3.5's processor, so Gemma 4 gets none of these keys.
        if let SizingRule::AtLeast(min_pixels) = sizing.rule {
            // DeepStack feeds inner layers of a tower to the text model. These towers do not use
            // it.
            keys.set("is_deepstack_layers", vec![false; self.layer_count]);
            keys.set("image_min_pixels", min_pixels.min(sizing.max_pixels));
            keys.set("image_max_pixels", sizing.max_pixels);
        }
        metadata
    }
}

/// Reads a key that holds one value for each colour channel.
fn read_channel_values(
    keys: &GgufKeyReader,
    key: &str,
) -> Result<[f32; CHANNELS], VisionConfigError> {
    let values: Vec<f64> = keys.get(key)?;
    let [red, green, blue] = values[..] else {
        return Err(VisionConfigError::NotOnePerChannel {
            key: keys.name(key),
        });
    };
    Ok([red as f32, green as f32, blue as f32])
}
