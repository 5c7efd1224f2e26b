//! A vision tower of any kind on a device, and the tokens that it makes of an image.

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_kernels::Ops;

use super::config::VisionConfig;
use super::gemma4::GemmaTower;
use super::loader::TowerLoader;
use super::patches::Patches;
use super::qwen3_5::QwenTower;
use super::weights::VisionWeights;
use crate::family::VisionTowerKind;

/// An image as the text model takes it: embeddings that stand in for those of tokens.
#[derive(Clone, Debug)]
pub struct SoftTokens {
    /// `[tokens, hidden]`, with the image's tokens row by row.
    pub embeddings: Tensor<2>,
    /// Each token's time, height and width, relative to the position at which the image starts.
    pub offsets: Vec<[usize; 3]>,
    /// How many positions the image takes up. The text after it starts that much further on.
    pub span: usize,
}

#[derive(Debug, Module)]
#[allow(clippy::large_enum_variant, reason = "a model has only one")]
enum Encoder {
    Qwen3_5(QwenTower),
    Gemma4(GemmaTower),
}

/// A vision tower with its projector, on a device.
#[derive(Debug, Module)]
pub struct VisionTower {
    encoder: Encoder,
    #[module(skip)]
    config: VisionConfig,
    #[module(skip)]
    ops: Ops,
}

impl VisionTower {
    /// Builds the tower on a device.
    pub fn load(weights: &VisionWeights, ops: &Ops) -> Self {
        let loader = TowerLoader::new(weights, ops);
        let encoder = match weights.config.kind {
            VisionTowerKind::Qwen3_5 => Encoder::Qwen3_5(QwenTower::load(&loader)),
            VisionTowerKind::Gemma4 => Encoder::Gemma4(GemmaTower::load(&loader)),
        };
        Self {
            encoder,
            config: weights.config.clone(),
            ops: ops.clone(),
        }
    }

    /// Encodes an image that has been resized to exactly `grid`, which is `[rows, columns]` of
    /// tokens. `pixels` are RGB, row by row. `before_block` may run other work between the tower's
    /// blocks, or end this work with an error.
    pub fn encode<E>(
        &self,
        pixels: &[u8],
        grid: [usize; 2],
        before_block: &dyn Fn() -> Result<(), E>,
    ) -> Result<SoftTokens, E> {
        let patches = Patches::new(&self.config, &self.ops, pixels, grid);
        let [rows, columns] = grid;
        let token_count = rows * columns;
        Ok(match &self.encoder {
            // Qwen3.5's tokens share one time, and have their row and column as height and width.
            Encoder::Qwen3_5(tower) => SoftTokens {
                embeddings: tower.forward(&patches, before_block)?,
                offsets: (0..token_count)
                    .map(|token| [0, token / columns, token % columns])
                    .collect(),
                span: rows.max(columns),
            },
            // Gemma 4's tokens have consecutive positions, as text does.
            Encoder::Gemma4(tower) => SoftTokens {
                embeddings: tower.forward(&patches, before_block)?,
                offsets: (0..token_count).map(|token| [token; 3]).collect(),
                span: token_count,
            },
        })
    }
}
