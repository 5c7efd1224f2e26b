//! Qwen3.5's tower: a ViT with a resampled position table, and an MLP that merges each token's patches.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use burn::tensor::activation::gelu;
use fulmen_formats::{Encoding, Matrix, StoredTensor};
use fulmen_kernels::Activation;

use super::plan::{PATCHES, POSITIONS, SECOND_FRAME};
use super::{Loader, Patches};
use crate::blocks::Linear;

#[derive(Debug, Module)]
struct Biased {
    linear: Linear,
    bias: Param<Tensor<1>>,
}

impl Biased {
    fn load(loader: &Loader, name: &str) -> Self {
        Self {
            linear: loader.linear(name),
            bias: loader.vector(&format!("{name}.bias")),
        }
    }

    fn forward(&self, input: Tensor<2>, patches: &Patches) -> Tensor<2> {
        self.linear.forward(input, patches.ops) + self.bias.val().unsqueeze()
    }
}

#[derive(Debug, Module)]
struct LayerNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
}

impl LayerNorm {
    fn load(loader: &Loader, name: &str) -> Self {
        let [weight, bias] =
            ["weight", "bias"].map(|part| loader.vector(&format!("{name}.{part}")));
        Self { weight, bias }
    }

    fn forward(&self, input: Tensor<2>, patches: &Patches) -> Tensor<2> {
        let mean = input.clone().mean_dim(1);
        patches
            .ops
            .rms_norm(input - mean, &self.weight.val(), patches.config.epsilon)
            + self.bias.val().unsqueeze()
    }
}

#[derive(Debug, Module)]
struct Block {
    norm1: LayerNorm,
    qkv: Biased,
    proj: Biased,
    norm2: LayerNorm,
    linear_fc1: Biased,
    linear_fc2: Biased,
}

impl Block {
    fn load(loader: &Loader) -> Self {
        let [norm1, norm2] = ["ln1", "ln2"].map(|name| LayerNorm::load(loader, name));
        let [qkv, proj, linear_fc1, linear_fc2] =
            ["attn_qkv", "attn_out", "ffn_up", "ffn_down"].map(|name| Biased::load(loader, name));
        Self {
            norm1,
            qkv,
            proj,
            norm2,
            linear_fc1,
            linear_fc2,
        }
    }

    fn forward(&self, hidden: Tensor<2>, patches: &Patches) -> Tensor<2> {
        let (width, scale) = (
            patches.config.width,
            (patches.config.head_dim() as f32).sqrt().recip(),
        );
        let fused = self
            .qkv
            .forward(self.norm1.forward(hidden.clone(), patches), patches);
        let attended = patches.attend(
            [0, 1, 2].map(|part| fused.clone().narrow(1, part * width, width)),
            scale,
        );
        let hidden = self.proj.forward(attended, patches) + hidden;
        let wide = self
            .linear_fc1
            .forward(self.norm2.forward(hidden.clone(), patches), patches);
        self.linear_fc2
            .forward(patches.ops.activate(Activation::GeluTanh, wide), patches)
            + hidden
    }
}

#[derive(Debug, Module)]
pub struct QwenTower {
    patch_embed: Biased,
    #[module(skip)]
    pos_embed: Matrix,
    blocks: Vec<Block>,
    norm: LayerNorm,
    linear_fc1: Biased,
    linear_fc2: Biased,
}

impl QwenTower {
    pub(super) fn load(loader: &Loader) -> Self {
        let [first, second] = [PATCHES, SECOND_FRAME].map(|name| loader.matrix(name));
        let sums = Vec::from_iter(
            first
                .to_f32()
                .iter()
                .zip(second.to_f32())
                .map(|(first, second)| first + second),
        );
        let kernel = StoredTensor::encode(Encoding::F32, first.dims().into(), &sums);
        Self {
            patch_embed: Biased {
                linear: loader.linear_of(PATCHES, kernel.into()),
                bias: loader.vector("v.patch_embd.bias"),
            },
            pos_embed: loader.matrix(POSITIONS),
            blocks: loader.layers(Block::load),
            norm: LayerNorm::load(loader, "v.post_ln"),
            linear_fc1: Biased::load(loader, "mm.0"),
            linear_fc2: Biased::load(loader, "mm.2"),
        }
    }

    /// Returns `[tokens, hidden]`.
    pub(super) fn forward(&self, patches: &Patches) -> Tensor<2> {
        let embedded =
            self.patch_embed.forward(patches.values.clone(), patches) + self.positions(patches);
        let hidden = self
            .blocks
            .iter()
            .fold(embedded, |hidden, block| block.forward(hidden, patches));
        let ([count, width], merged) = (hidden.dims(), patches.config.merge.pow(2));
        let tokens = self
            .norm
            .forward(hidden, patches)
            .reshape([count / merged, merged * width]);
        self.linear_fc2
            .forward(gelu(self.linear_fc1.forward(tokens, patches)), patches)
    }

    /// The square table, stretched bilinearly so that its corners lie on the image's.
    fn positions(&self, patches: &Patches) -> Tensor<2> {
        let (table, side, width) = (
            self.pos_embed.to_f32(),
            patches.config.positions,
            patches.config.width,
        );
        let neighbours = |at: usize, count: usize| {
            let source = (at * (side - 1)) as f32 / (count - 1).max(1) as f32;
            [
                (source as usize, 1.0 - source.fract()),
                ((source as usize + 1).min(side - 1), source.fract()),
            ]
        };
        let mut values = vec![0.0; patches.places.len() * width];
        for (values, &[row, column]) in values.chunks_mut(width).zip(&patches.places) {
            for (row, vertical) in neighbours(row, patches.grid[0]) {
                for (column, horizontal) in neighbours(column, patches.grid[1]) {
                    let entries = &table[(row * side + column) * width..];
                    values
                        .iter_mut()
                        .zip(entries)
                        .for_each(|(value, entry)| *value += vertical * horizontal * entry);
                }
            }
        }
        patches.ops.tensor(values, [patches.places.len(), width])
    }
}
