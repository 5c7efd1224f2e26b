//! An image cut into patches, and the attention among patches that all towers share.

use burn::tensor::Tensor;
use fulmen_kernels::{AttentionMask, Ops, RotaryAngles, TokenTree};

use super::config::{CHANNELS, VisionConfig};
use crate::family::VisionTowerKind;

/// A patch's place in the image, counted in patches.
#[derive(Clone, Copy)]
pub(super) struct PatchPosition {
    pub row: usize,
    pub column: usize,
}

/// One image's patches. The patches of each token are consecutive, so merging them is a reshape.
pub(super) struct Patches<'a> {
    pub config: &'a VisionConfig,
    pub ops: &'a Ops,
    /// The pixels as the patch embedder takes them, `[patches, channels * y * x]`.
    pub values: Tensor<2>,
    /// The image's height, in patches.
    pub rows: usize,
    /// The image's width, in patches.
    pub columns: usize,
    pub positions: Vec<PatchPosition>,
    rotation: RotaryAngles,
    mask: AttentionMask,
}

impl<'a> Patches<'a> {
    /// `pixels` are RGB, row by row, and fill the given rows and columns of tokens.
    pub fn new(
        config: &'a VisionConfig,
        ops: &'a Ops,
        pixels: &[u8],
        [token_rows, token_columns]: [usize; 2],
    ) -> Self {
        let columns = token_columns * config.merge_size;
        let positions = positions_by_token(token_rows, token_columns, config.merge_size);
        let count = positions.len();
        let mut values = normalized_pixels(config, pixels, &positions, columns);
        if config.kind == VisionTowerKind::Gemma4 {
            // Gemma 4's patch embedder takes pixel values from -1 to 1.
            for value in &mut values {
                *value = *value * 2.0 - 1.0;
            }
        }
        let rotation = rotation_2d(config, &positions, ops);

        // The patches form a single sequence, with bidirectional attention.
        let mut tree = TokenTree::new(0);
        tree.push(None, count);
        let all_patches: Vec<usize> = (0..count).collect();
        Self {
            config,
            ops,
            values: ops.tensor(values, [count, CHANNELS * config.patch_size.pow(2)]),
            rows: token_rows * config.merge_size,
            columns,
            positions,
            rotation,
            mask: ops.two_way_mask(&tree, &all_patches),
        }
    }

    /// Applies RoPE, and lets every patch attend to every patch. All tensors are
    /// `[patches, hidden]`, and `scale` is the factor on the scores.
    pub fn attend(
        &self,
        query: Tensor<2>,
        key: Tensor<2>,
        value: Tensor<2>,
        scale: f32,
    ) -> Tensor<2> {
        let head_dim = self.config.head_dim();
        let query = self.ops.rotary(query, head_dim, &self.rotation);
        let key = self.ops.rotary(key, head_dim, &self.rotation);
        self.ops
            .attention([query, key, value], head_dim, scale, &self.mask)
    }
}

/// Every patch's position: token by token, and row by row within each token's square.
fn positions_by_token(
    token_rows: usize,
    token_columns: usize,
    merge_size: usize,
) -> Vec<PatchPosition> {
    let mut positions = Vec::new();
    for token in 0..token_rows * token_columns {
        let top = token / token_columns * merge_size;
        let left = token % token_columns * merge_size;
        for row in top..top + merge_size {
            for column in left..left + merge_size {
                positions.push(PatchPosition { row, column });
            }
        }
    }
    positions
}

/// Each patch's pixels as `[channels, y, x]`, for an image that is `columns` patches wide.
fn normalized_pixels(
    config: &VisionConfig,
    pixels: &[u8],
    positions: &[PatchPosition],
    columns: usize,
) -> Vec<f32> {
    let patch_size = config.patch_size;
    let patch_line_bytes = CHANNELS * patch_size;
    let mut values = Vec::with_capacity(pixels.len());
    for position in positions {
        for channel in 0..CHANNELS {
            let mean = config.image_mean[channel];
            let deviation = config.image_std[channel];
            for y in 0..patch_size {
                let image_row = position.row * patch_size + y;
                let start = (image_row * columns + position.column) * patch_line_bytes;
                let line = &pixels[start..start + patch_line_bytes];
                for &byte in line[channel..].iter().step_by(CHANNELS) {
                    values.push((f32::from(byte) / 255.0 - mean) / deviation);
                }
            }
        }
    }
    values
}

/// Two-dimensional RoPE: half of a head's pairs rotate with one image axis, and half with the
/// other.
fn rotation_2d(config: &VisionConfig, positions: &[PatchPosition], ops: &Ops) -> RotaryAngles {
    let pairs_per_axis = config.head_dim() / 4;
    let frequencies: Vec<f32> = (0..pairs_per_axis)
        .map(|pair| {
            config
                .rope_theta
                .powf(pair as f32 / pairs_per_axis as f32)
                .recip()
        })
        .collect();
    let mut sines = Vec::new();
    let mut cosines = Vec::new();
    for position in positions {
        let coordinates = match config.kind {
            VisionTowerKind::Qwen3_5 => [position.row, position.column],
            VisionTowerKind::Gemma4 => [position.column, position.row],
        };
        for coordinate in coordinates {
            for &frequency in &frequencies {
                let (sin, cos) = (coordinate as f32 * frequency).sin_cos();
                sines.push(sin);
                cosines.push(cos);
            }
        }
    }
    let pairs = 2 * pairs_per_axis;
    RotaryAngles {
        sin: ops.tensor(sines, [positions.len(), pairs]),
        cos: ops.tensor(cosines, [positions.len(), pairs]),
        partner_offset: pairs,
    }
}
