//! An image cut into patches, with the attention among them that both towers share.

use burn::tensor::Tensor;
use fulmen_kernels::{Mask, Ops, Rotation, TokenTree};

use super::VisionConfig;
use crate::Architecture;

/// The patches of each token lie together, so that merging them is a reshape.
pub struct Patches<'a> {
    pub config: &'a VisionConfig,
    pub ops: &'a Ops,
    /// `[patches, colours × y × x]`, normalized.
    pub values: Tensor<2>,
    /// How many rows and columns of patches there are.
    pub grid: [usize; 2],
    /// Each patch's row and column.
    pub places: Vec<[usize; 2]>,
    rotation: Rotation,
    mask: Mask,
}

impl<'a> Patches<'a> {
    pub fn new(config: &'a VisionConfig, ops: &'a Ops, pixels: &[u8], tokens: [usize; 2]) -> Self {
        let VisionConfig {
            patch,
            merge,
            mean,
            deviation,
            ..
        } = *config;
        let grid = tokens.map(|count| count * merge);
        let places = Vec::from_iter((0..grid[0] * grid[1]).map(|at| {
            let (token, within) = (at / merge.pow(2), at % merge.pow(2));
            [
                token / tokens[1] * merge + within / merge,
                token % tokens[1] * merge + within % merge,
            ]
        }));
        let mut values = Vec::with_capacity(pixels.len());
        for [row, column] in &places {
            for (colour, y) in (0..3).flat_map(|colour| (0..patch).map(move |y| (colour, y))) {
                let line =
                    &pixels[3 * patch * ((row * patch + y) * grid[1] + column)..][..3 * patch];
                let shades = line[colour..].iter().step_by(3);
                values.extend(
                    shades.map(|&shade| {
                        (f32::from(shade) / 255.0 - mean[colour]) / deviation[colour]
                    }),
                );
            }
        }

        // Half of the rotary pairs follow one axis, and half the other.
        let (pairs, count) = (config.head_dim() / 4, places.len());
        let axes = if config.architecture == Architecture::Gemma4 {
            [1, 0]
        } else {
            [0, 1]
        };
        let frequencies = Vec::from_iter(
            (0..pairs).map(|pair| config.rope_theta.powf(pair as f32 / pairs as f32).recip()),
        );
        let steps = places
            .iter()
            .flat_map(|place| axes.map(|axis| place[axis] as f32));
        let (sin, cos) = steps
            .flat_map(|steps| {
                frequencies
                    .iter()
                    .map(move |frequency| (steps * frequency).sin_cos())
            })
            .unzip();
        let [sin, cos] = [sin, cos].map(|values| ops.tensor(values, [count, 2 * pairs]));
        let mut tree = TokenTree::new(0);
        tree.push(None, count);
        Self {
            values: ops.tensor(values, [count, 3 * patch * patch]),
            rotation: Rotation {
                cos,
                sin,
                partner_offset: 2 * pairs,
            },
            mask: ops.two_way_mask(&tree, &Vec::from_iter(0..count)),
            config,
            ops,
            grid,
            places,
        }
    }

    /// Every patch attends to every other, with rotary positions. All are `[patches, width]`.
    pub fn attend(&self, [query, key, value]: [Tensor<2>; 3], scale: f32) -> Tensor<2> {
        let head_dim = self.config.head_dim();
        let [query, key] =
            [query, key].map(|heads| self.ops.rotary(heads, head_dim, &self.rotation));
        self.ops
            .attention([query, key, value], head_dim, scale, &self.mask)
    }
}
