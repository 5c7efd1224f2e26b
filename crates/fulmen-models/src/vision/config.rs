//! A vision tower's sizes, and the settings of its image processor.
//!
//! A *vision tower* is a model's image encoder. Its *projector* maps the encoder's output to the
//! text model's width.

use fulmen_image::{ImageSizing, SizingRule};

use super::error::VisionConfigError;
use crate::config_error::{MAX_HEAD_SIZE, MAX_LAYERS, check_size};
use crate::family::VisionTowerKind;

/// Red, green and blue.
pub(super) const CHANNELS: usize = 3;
/// The smallest image area of Qwen3.5's published processor.
pub(super) const DEFAULT_MIN_PIXELS: usize = 1 << 16;
/// The largest image area of Qwen3.5's published processor.
pub(super) const DEFAULT_MAX_PIXELS: usize = 1 << 24;
pub(super) const DEFAULT_EPSILON: f32 = 1e-6;
/// The largest token budget that Gemma 4's processor allows for one image.
const GEMMA_MAX_IMAGE_TOKENS: usize = 1120;

// These limits are far above any published tower. They keep a damaged config from overflowing a
// size.
const MAX_WIDTH: usize = 1 << 16;
const MAX_PATCH_SIZE: usize = 64;
const MAX_MERGE_SIZE: usize = 8;

/// The configuration of a vision tower of any kind.
#[derive(Clone, Debug, PartialEq)]
pub struct VisionConfig {
    /// The names of the keys that Fulmen neither applies nor knows to be harmless. The tower may
    /// run only if the user ignores them.
    pub unknown_keys: Vec<String>,
    pub(super) kind: VisionTowerKind,
    pub(super) layer_count: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) heads: usize,
    /// The side of a patch, in pixels.
    pub(super) patch_size: usize,
    /// The side of the square of patches that becomes one token, in patches.
    pub(super) merge_size: usize,
    /// The number of position embeddings along one axis.
    pub(super) positions_per_axis: usize,
    /// The text model's hidden size, which the projector maps to.
    pub(super) text_hidden_size: usize,
    /// The epsilon of the norms.
    pub(super) epsilon: f32,
    pub(super) rope_theta: f32,
    /// Whether Gemma 4's pooled tokens are shifted and scaled by `std_bias` and `std_scale`.
    pub(super) is_standardized: bool,
    /// A pixel value `x` from 0 to 1 is normalized to `(x - image_mean) / image_std`.
    pub(super) image_mean: [f32; CHANNELS],
    pub(super) image_std: [f32; CHANNELS],
    /// The smallest image area. Only Qwen3.5's processor uses it.
    pub(super) min_pixels: usize,
    /// The largest image area. Only Qwen3.5's processor uses it.
    pub(super) max_pixels: usize,
}

/// The published models' values, for the keys that a file may leave out.
pub(super) struct TowerDefaults {
    pub merge_size: usize,
    pub rope_theta: f32,
    pub image_mean: [f32; CHANNELS],
    pub image_std: [f32; CHANNELS],
}

impl TowerDefaults {
    pub fn of(kind: VisionTowerKind) -> Self {
        match kind {
            VisionTowerKind::Qwen3_5 => Self {
                merge_size: 2,
                rope_theta: 10_000.0,
                image_mean: [0.5; CHANNELS],
                image_std: [0.5; CHANNELS],
            },
            VisionTowerKind::Gemma4 => Self {
                merge_size: 3,
                rope_theta: 100.0,
                image_mean: [0.0; CHANNELS],
                image_std: [1.0; CHANNELS],
            },
        }
    }
}

impl VisionConfig {
    /// How the processor resizes images, with the largest budget that it allows.
    pub fn sizing(&self) -> ImageSizing {
        let by_area = ImageSizing {
            rule: SizingRule::AtLeast(self.min_pixels),
            cell: self.patch_size * self.merge_size,
            max_pixels: self.max_pixels,
            max_side: usize::MAX,
        };
        match self.kind {
            VisionTowerKind::Qwen3_5 => by_area,
            VisionTowerKind::Gemma4 => ImageSizing {
                rule: SizingRule::Fill,
                max_side: self.positions_per_axis / self.merge_size,
                ..by_area.with_tokens(GEMMA_MAX_IMAGE_TOKENS)
            },
        }
    }

    pub(super) fn head_dim(&self) -> usize {
        self.hidden_size / self.heads
    }

    pub(super) fn patches_per_token(&self) -> usize {
        self.merge_size.pow(2)
    }

    /// Refuses every value that the tower could not run with.
    pub(super) fn validate(&self) -> Result<(), VisionConfigError> {
        check_size("the number of layers", self.layer_count, MAX_LAYERS)?;
        check_size("hidden_size", self.hidden_size, MAX_WIDTH)?;
        check_size("intermediate_size", self.intermediate_size, MAX_WIDTH)?;
        check_size(
            "the number of positions",
            self.positions_per_axis,
            MAX_WIDTH,
        )?;
        check_size("patch_size", self.patch_size, MAX_PATCH_SIZE)?;
        check_size("the merge size", self.merge_size, MAX_MERGE_SIZE)?;
        check_size("the least pixels", self.min_pixels, u32::MAX as usize)?;
        check_size("the most pixels", self.max_pixels, u32::MAX as usize)?;
        check_size("the number of heads", self.heads, MAX_HEAD_SIZE)?;
        // RoPE rotates pairs of dimensions, and the two image axes get equally many pairs.
        if !self.hidden_size.is_multiple_of(4 * self.heads) {
            return Err(VisionConfigError::HeadSize);
        }
        let is_positive = |value: f32| value.is_finite() && value > 0.0;
        let are_constants_valid = is_positive(self.epsilon)
            && is_positive(self.rope_theta)
            && self.image_std.into_iter().all(is_positive)
            && self.image_mean.into_iter().all(f32::is_finite);
        if !are_constants_valid {
            return Err(VisionConfigError::ConstantOutOfRange);
        }
        Ok(())
    }
}
