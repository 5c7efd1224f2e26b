//! A vision tower's sizes and its processor's settings, from a checkpoint folder or from `mmproj` keys.

use std::path::Path;

use fulmen_formats::gguf::{Gguf, Metadata};
use fulmen_formats::text;
use fulmen_image::{Rule, Sizing};
use serde::Deserialize;
use serde_json::{Value, json};

use super::plan::{POSITIONS, STANDARD_BIAS};
use crate::architectures::require_values;
use crate::config::{MAX_LAYERS, require, require_head_sizes, require_sizes};
use crate::{Architecture, FolderConfig};

const MAX_WIDTH: usize = 1 << 16;
const MAX_PATCH: usize = 64;
const MAX_MERGE: usize = 8;
const PROCESSOR_FILES: [&str; 2] = ["preprocessor_config.json", "processor_config.json"];
/// The areas of Qwen3.5's published processor.
const USUAL_AREAS: [usize; 2] = [1 << 16, 1 << 24];
/// Gemma 4's largest budget.
const MOST_FILL_TOKENS: usize = 1120;
const AREA_KEYS: [&str; 2] = [
    "clip.vision.image_min_pixels",
    "clip.vision.image_max_pixels",
];
const ROTARY_KEY: &str = "clip.vision.rope.freq_base";

/// The sizes of either family's tower.
#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    /// Qwen3.5 or Gemma 4.
    pub(super) architecture: Architecture,
    pub(super) layers: usize,
    pub(super) width: usize,
    pub(super) mlp: usize,
    pub(super) heads: usize,
    /// The side of a patch, in pixels.
    pub(super) patch: usize,
    /// The side of a token, in patches.
    pub(super) merge: usize,
    /// The position table's entries along one axis.
    pub(super) positions: usize,
    /// The text model's width.
    pub(super) output: usize,
    pub(super) epsilon: f32,
    pub(super) rope_theta: f32,
    pub(super) is_standardized: bool,
    pub(super) mean: [f32; 3],
    pub(super) deviation: [f32; 3],
    /// The least and the most pixels, for Qwen3.5.
    areas: [usize; 2],
}

/// llama.cpp's keys for the kind of tower and for its merge size, and that kind's name.
fn family_keys(architecture: Architecture) -> [&'static str; 3] {
    match architecture {
        Architecture::Gemma4 => [
            "clip.vision.projector_type",
            "clip.vision.projector.scale_factor",
            "gemma4v",
        ],
        _ => [
            "clip.projector_type",
            "clip.vision.spatial_merge_size",
            "qwen3vl_merger",
        ],
    }
}

#[derive(Deserialize)]
struct Keys {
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
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    #[serde(default)]
    size: Value,
}

impl VisionConfig {
    fn usual(architecture: Architecture, output: usize) -> Self {
        let is_gemma = architecture == Architecture::Gemma4;
        Self {
            architecture,
            layers: 0,
            width: 0,
            mlp: 0,
            heads: 0,
            patch: 0,
            merge: if is_gemma { 3 } else { 2 },
            positions: 0,
            output,
            epsilon: 1e-6,
            rope_theta: if is_gemma { 100.0 } else { 10_000.0 },
            is_standardized: false,
            mean: [if is_gemma { 0.0 } else { 0.5 }; 3],
            deviation: [if is_gemma { 1.0 } else { 0.5 }; 3],
            areas: USUAL_AREAS,
        }
    }

    /// `None` if the config has no tower. The processor's settings are those of the published models.
    pub fn of_folder(config: &FolderConfig) -> Option<Result<Self, String>> {
        let (given, model) = (&config.json["vision_config"], &config.model);
        let usual = Self::usual(model.architecture, model.hidden_size);
        let read = || {
            let keys: Keys = text::from_value(given)?;
            let (width, heads, table) = (
                keys.hidden_size,
                keys.num_attention_heads,
                keys.num_position_embeddings,
            );
            require_values(
                given,
                &[
                    ("hidden_act", json!("gelu_pytorch_tanh")),
                    ("hidden_activation", json!("gelu_pytorch_tanh")),
                    ("in_channels", json!(3)),
                    ("temporal_patch_size", json!(2)),
                    ("deepstack_visual_indexes", json!([])),
                    ("use_clipped_linears", json!(false)),
                    ("attention_bias", json!(false)),
                    ("num_key_value_heads", json!(heads)),
                    ("head_dim", json!(width / heads.max(1))),
                ],
            )?;
            Self {
                layers: keys.num_hidden_layers,
                width,
                mlp: keys.intermediate_size,
                heads,
                patch: keys.patch_size,
                merge: keys.spatial_merge_size,
                positions: if model.architecture == Architecture::Gemma4 {
                    table
                } else {
                    table.isqrt()
                },
                epsilon: keys.rms_norm_eps.unwrap_or(usual.epsilon),
                rope_theta: given["rope_parameters"]["rope_theta"]
                    .as_f64()
                    .map_or(usual.rope_theta, |theta| theta as f32),
                is_standardized: keys.standardize,
                ..usual
            }
            .validated()
        };
        (given.is_object() && model.architecture != Architecture::Llama)
            .then(|| read().map_err(|reason| format!("vision_config: {reason}")))
    }

    /// With the settings of the image processor in `folder`, if it has any.
    pub(super) fn with_processor(mut self, folder: &Path) -> Result<Self, String> {
        let Some(path) = PROCESSOR_FILES
            .map(|file| folder.join(file))
            .into_iter()
            .find(|path| path.exists())
        else {
            return Ok(self);
        };
        let file: Value = text::read_json(&path).map_err(|error| error.to_string())?;
        let named = |reason| format!("{}: {reason}", path.display());
        let keys: ProcessorKeys =
            text::from_value(file.get("image_processor").unwrap_or(&file)).map_err(named)?;
        [self.mean, self.deviation] = match keys.do_normalize {
            Some(false) => [[0.0; 3], [1.0; 3]],
            _ => [
                keys.image_mean.unwrap_or(self.mean),
                keys.image_std.unwrap_or(self.deviation),
            ],
        };
        for ((area, own), edge) in self
            .areas
            .iter_mut()
            .zip([keys.min_pixels, keys.max_pixels])
            .zip(["shortest_edge", "longest_edge"])
        {
            *area = own
                .or(keys.size[edge].as_u64().map(|area| area as usize))
                .unwrap_or(*area);
        }
        self.validated().map_err(named)
    }

    /// From an `mmproj` file, which must be for a text model of this family and width.
    pub(super) fn from_gguf(
        gguf: &Gguf,
        architecture: Architecture,
        output: usize,
    ) -> Result<Self, String> {
        let (keys, usual, [kind_key, merge_key, kind]) = (
            &gguf.metadata,
            Self::usual(architecture, output),
            family_keys(architecture),
        );
        let size = |key: &str| keys.get::<usize>(&format!("clip.vision.{key}"));
        let found = keys.optional::<String>(kind_key)?;
        require(
            architecture != Architecture::Llama
                && found.as_deref() == Some(kind)
                && size("projection_dim")? == output,
            || format!("it is not the mmproj file of a {architecture} model of width {output}"),
        )?;
        let colours = |key: &str| {
            let values = <[f64; 3]>::try_from(keys.get::<Vec<f64>>(key)?);
            values
                .map(|values| values.map(|value| value as f32))
                .map_err(|_| format!("key {key} must have three values"))
        };
        let table = gguf
            .tensors
            .get(POSITIONS)
            .ok_or(format!("tensor {POSITIONS} is missing"))?;
        let area = |at: usize| {
            keys.optional(AREA_KEYS[at])
                .map(|area| area.unwrap_or(USUAL_AREAS[at]))
        };
        Self {
            layers: size("block_count")?,
            width: size("embedding_length")?,
            mlp: size("feed_forward_length")?,
            heads: size("attention.head_count")?,
            patch: size("patch_size")?,
            merge: keys.optional(merge_key)?.unwrap_or(usual.merge),
            positions: match *table.shape() {
                [_, positions, _] => positions,
                [square, _] => square.isqrt(),
                _ => 0,
            },
            epsilon: keys.get::<f64>("clip.vision.attention.layer_norm_epsilon")? as f32,
            rope_theta: keys
                .optional::<f64>(ROTARY_KEY)?
                .map_or(usual.rope_theta, |theta| theta as f32),
            is_standardized: gguf.tensors.contains_key(STANDARD_BIAS),
            mean: colours("clip.vision.image_mean")?,
            deviation: colours("clip.vision.image_std")?,
            areas: [area(0)?, area(1)?],
            ..usual
        }
        .validated()
    }

    /// The keys of an `mmproj` file, for images that are sized by `sizing`.
    pub fn gguf_keys(&self, sizing: &Sizing) -> Metadata {
        let (mut keys, [kind_key, merge_key, kind]) =
            (Metadata::default(), family_keys(self.architecture));
        keys.set("general.architecture", "clip");
        keys.set("general.type", "mmproj");
        keys.set("clip.has_vision_encoder", true);
        keys.set("clip.use_gelu", true);
        keys.set(kind_key, kind);
        keys.set(merge_key, self.merge);
        // For Gemma 4, llama.cpp wants the key and ignores its value.
        let image_size = if self.architecture == Architecture::Gemma4 {
            224
        } else {
            self.positions * self.patch
        };
        for (key, size) in [
            ("projection_dim", self.output),
            ("image_size", image_size),
            ("patch_size", self.patch),
            ("embedding_length", self.width),
            ("feed_forward_length", self.mlp),
            ("block_count", self.layers),
            ("attention.head_count", self.heads),
        ] {
            keys.set(format!("clip.vision.{key}"), size);
        }
        keys.set("clip.vision.attention.layer_norm_epsilon", self.epsilon);
        keys.set("clip.vision.image_mean", self.mean.to_vec());
        keys.set("clip.vision.image_std", self.deviation.to_vec());
        keys.set(ROTARY_KEY, self.rope_theta);
        if let Rule::AtLeast(least) = sizing.rule {
            keys.set("clip.vision.is_deepstack_layers", vec![false; self.layers]);
            keys.set(AREA_KEYS[0], least.min(sizing.max_pixels));
            keys.set(AREA_KEYS[1], sizing.max_pixels);
        }
        keys
    }

    /// How the processor sizes images, at the most that it allows.
    pub fn sizing(&self) -> Sizing {
        let (cell, [least, max_pixels]) = (self.patch * self.merge, self.areas);
        let by_area = Sizing {
            rule: Rule::AtLeast(least),
            cell,
            max_pixels,
            max_side: usize::MAX,
        };
        match self.architecture {
            Architecture::Gemma4 => Sizing {
                rule: Rule::Fill,
                max_side: self.positions / self.merge,
                ..by_area.with_tokens(MOST_FILL_TOKENS)
            },
            _ => by_area,
        }
    }

    pub(super) fn head_dim(&self) -> usize {
        self.width / self.heads
    }

    fn validated(self) -> Result<Self, String> {
        require_sizes(MAX_LAYERS, &[("the number of layers", self.layers)])?;
        require_sizes(
            MAX_WIDTH,
            &[
                ("hidden_size", self.width),
                ("intermediate_size", self.mlp),
                ("the number of positions", self.positions),
            ],
        )?;
        require_sizes(MAX_PATCH, &[("patch_size", self.patch)])?;
        require_sizes(MAX_MERGE, &[("the merge size", self.merge)])?;
        require_sizes(
            u32::MAX as usize,
            &[
                ("the least pixels", self.areas[0]),
                ("the most pixels", self.areas[1]),
            ],
        )?;
        require_head_sizes(&[("the number of heads", self.heads)])?;
        require(self.width.is_multiple_of(4 * self.heads), || {
            "each head's size must be a multiple of 4".into()
        })?;
        let is_positive = |value: &f32| value.is_finite() && *value > 0.0;
        let is_sound = [self.epsilon, self.rope_theta]
            .iter()
            .chain(&self.deviation)
            .all(is_positive)
            && self.mean.iter().all(|mean| mean.is_finite());
        require(is_sound, || {
            "the epsilon, rope_theta and image_std must be above 0, and image_mean finite".into()
        })?;
        Ok(self)
    }
}
