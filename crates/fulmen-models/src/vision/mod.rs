//! The vision towers, which turn an image into tokens for the text model. They are never trained.

mod config;
mod gemma4;
mod patches;
mod plan;
mod qwen3_5;
mod weights;

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::Ops;

pub use config::VisionConfig;
pub use weights::VisionWeights;

use crate::Architecture;
use crate::blocks::Linear;
use gemma4::GemmaTower;
use patches::Patches;
use qwen3_5::QwenTower;

/// An image as the text model takes it.
#[derive(Clone, Debug)]
pub struct SoftTokens {
    /// `[tokens, hidden]`, row by row.
    pub embeddings: Tensor<2>,
    /// Each token's time, height and width, from the position at which the image starts.
    pub offsets: Vec<[usize; 3]>,
    /// How far the text after it is from that position.
    pub span: usize,
}

#[derive(Debug, Module)]
#[allow(clippy::large_enum_variant, reason = "a model has one")]
enum Family {
    Qwen3_5(QwenTower),
    Gemma4(GemmaTower),
}

/// Either family's tower, on a device.
#[derive(Debug, Module)]
pub struct VisionTower {
    family: Family,
    #[module(skip)]
    config: VisionConfig,
    #[module(skip)]
    ops: Ops,
}

impl VisionTower {
    /// Builds the tower on a device.
    pub fn load(weights: &VisionWeights, ops: &Ops) -> Self {
        let loader = Loader {
            weights,
            ops,
            prefix: String::new(),
        };
        let family = match weights.config.architecture {
            Architecture::Gemma4 => Family::Gemma4(GemmaTower::load(&loader)),
            _ => Family::Qwen3_5(QwenTower::load(&loader)),
        };
        Self {
            family,
            config: weights.config.clone(),
            ops: ops.clone(),
        }
    }

    /// `pixels` are RGB, row by row, and fill the `[rows, columns]` of tokens in `grid`.
    pub fn encode(&self, pixels: &[u8], grid: [usize; 2]) -> SoftTokens {
        let (patches, [rows, columns]) =
            (Patches::new(&self.config, &self.ops, pixels, grid), grid);
        let tokens = 0..rows * columns;
        match &self.family {
            Family::Qwen3_5(tower) => SoftTokens {
                embeddings: tower.forward(&patches),
                offsets: tokens.map(|at| [0, at / columns, at % columns]).collect(),
                span: rows.max(columns),
            },
            Family::Gemma4(tower) => SoftTokens {
                embeddings: tower.forward(&patches),
                span: tokens.end,
                offsets: tokens.map(|at| [at; 3]).collect(),
            },
        }
    }
}

/// Fetches the tensors under one prefix of an `mmproj` file's names.
struct Loader<'a> {
    weights: &'a VisionWeights,
    ops: &'a Ops,
    prefix: String,
}

impl Loader<'_> {
    fn layers<T>(&self, load: impl Fn(&Loader) -> T) -> Vec<T> {
        (0..self.weights.config.layers)
            .map(|layer| {
                load(&Loader {
                    prefix: format!("v.blk.{layer}."),
                    ..*self
                })
            })
            .collect()
    }

    fn matrix(&self, name: &str) -> Matrix {
        self.weights
            .matrix(&format!("{}{name}", self.prefix))
            .clone()
    }

    fn parameter(&self, values: Vec<f32>) -> Param<Tensor<1>> {
        let shape = [values.len()];
        Param::from_tensor(self.ops.tensor(values, shape))
    }

    fn vector(&self, name: &str) -> Param<Tensor<1>> {
        self.parameter(self.matrix(name).to_f32())
    }

    fn linear_of(&self, name: &str, matrix: Matrix) -> Linear {
        Linear::new(format!("{}{name}", self.prefix), matrix, None, self.ops)
    }

    fn linear(&self, name: &str) -> Linear {
        self.linear_of(name, self.matrix(&format!("{name}.weight")))
    }
}
