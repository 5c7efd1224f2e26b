//! Qwen3.5's tower: a vision transformer with an interpolated position table, and then an MLP that
//! merges each token's patches.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::{Encoding, Matrix, StoredTensor};
use fulmen_kernels::{Activation, Ops};

use super::loader::TowerLoader;
use super::patches::Patches;
use super::plan::{PATCH_KERNEL, POSITION_EMBEDDING, SECOND_FRAME_KERNEL};
use crate::blocks::Linear;

#[derive(Debug, Module)]
struct LinearWithBias {
    linear: Linear,
    bias: Param<Tensor<1>>,
}

impl LinearWithBias {
    fn load(loader: &TowerLoader, name: &str) -> Self {
        Self {
            linear: loader.linear(name),
            bias: loader.vector(&format!("{name}.bias")),
        }
    }

    fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        ops.add_bias(self.linear.forward(input, ops), &self.bias.val())
    }
}

#[derive(Debug, Module)]
struct LayerNorm {
    weight: Param<Tensor<1>>,
    bias: Param<Tensor<1>>,
    epsilon: f32,
}

impl LayerNorm {
    fn load(loader: &TowerLoader, name: &str) -> Self {
        Self {
            weight: loader.vector(&format!("{name}.weight")),
            bias: loader.vector(&format!("{name}.bias")),
            epsilon: loader.config().epsilon,
        }
    }

    fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        ops.layer_norm(input, &self.weight.val(), &self.bias.val(), self.epsilon)
    }
}

#[derive(Debug, Module)]
struct QwenVisionBlock {
    norm1: LayerNorm,
    qkv: LinearWithBias,
    proj: LinearWithBias,
    norm2: LayerNorm,
    linear_fc1: LinearWithBias,
    linear_fc2: LinearWithBias,
}

impl QwenVisionBlock {
    fn load(loader: &TowerLoader) -> Self {
        Self {
            norm1: LayerNorm::load(loader, "ln1"),
            qkv: LinearWithBias::load(loader, "attn_qkv"),
            proj: LinearWithBias::load(loader, "attn_out"),
            norm2: LayerNorm::load(loader, "ln2"),
            linear_fc1: LinearWithBias::load(loader, "ffn_up"),
            linear_fc2: LinearWithBias::load(loader, "ffn_down"),
        }
    }

    /// Takes and returns `[patches, hidden]`.
    fn forward(&self, hidden: Tensor<2>, patches: &Patches) -> Tensor<2> {
        let ops = patches.ops;
        let width = patches.config.hidden_size;
        let scale = (patches.config.head_dim() as f32).sqrt().recip();

        let qkv = self
            .qkv
            .forward(self.norm1.forward(hidden.clone(), ops), ops);
        let query = ops.columns(&qkv, 0..width);
        let key = ops.columns(&qkv, width..2 * width);
        let value = ops.columns(&qkv, 2 * width..3 * width);
        let attended = patches.attend(query, key, value, scale);
        let hidden = ops.add(self.proj.forward(attended, ops), hidden);

        let expanded = self
            .linear_fc1
            .forward(self.norm2.forward(hidden.clone(), ops), ops);
        let activated = ops.activate(Activation::GeluTanh, expanded);
        ops.add(self.linear_fc2.forward(activated, ops), hidden)
    }
}

#[derive(Debug, Module)]
pub(super) struct QwenTower {
    patch_embed: LinearWithBias,
    /// A square grid of position embeddings, `[side * side, hidden]`.
    #[module(skip)]
    pos_embed: Matrix,
    blocks: Vec<QwenVisionBlock>,
    merger_norm: LayerNorm,
    merger_fc1: LinearWithBias,
    merger_fc2: LinearWithBias,
}

impl QwenTower {
    pub fn load(loader: &TowerLoader) -> Self {
        Self {
            patch_embed: LinearWithBias {
                linear: loader.linear_from(PATCH_KERNEL, still_image_kernel(loader)),
                bias: loader.vector("v.patch_embd.bias"),
            },
            pos_embed: loader.matrix(POSITION_EMBEDDING),
            blocks: loader.layers(QwenVisionBlock::load),
            merger_norm: LayerNorm::load(loader, "v.post_ln"),
            merger_fc1: LinearWithBias::load(loader, "mm.0"),
            merger_fc2: LinearWithBias::load(loader, "mm.2"),
        }
    }

    /// Returns `[tokens, text hidden]`.
    pub fn forward<E>(
        &self,
        patches: &Patches,
        before_block: &dyn Fn() -> Result<(), E>,
    ) -> Result<Tensor<2>, E> {
        let ops = patches.ops;
        let embedded = self.patch_embed.forward(patches.values.clone(), ops);
        let mut hidden = ops.add(embedded, self.position_embeddings(patches));
        for block in &self.blocks {
            before_block()?;
            hidden = block.forward(hidden, patches);
        }

        let [patch_count, width] = hidden.dims();
        let per_token = patches.config.patches_per_token();
        let normed = self.merger_norm.forward(hidden, ops);
        let tokens = normed.reshape([patch_count / per_token, per_token * width]);
        let activated = ops.gelu(self.merger_fc1.forward(tokens, ops));
        Ok(self.merger_fc2.forward(activated, ops))
    }

    /// Each patch's position embedding, `[patches, hidden]`. The square table is interpolated
    /// bilinearly, with its corners on the image's corners.
    fn position_embeddings(&self, patches: &Patches) -> Tensor<2> {
        let table = self.pos_embed.to_f32();
        let side = patches.config.positions_per_axis;
        let width = patches.config.hidden_size;
        let patch_count = patches.positions.len();
        let mut values = vec![0.0f32; patch_count * width];
        for (embedding, position) in values.chunks_mut(width).zip(&patches.positions) {
            for (row, row_weight) in interpolation_taps(position.row, patches.rows, side) {
                for (column, column_weight) in
                    interpolation_taps(position.column, patches.columns, side)
                {
                    let entry = &table[(row * side + column) * width..];
                    for (value, &table_value) in embedding.iter_mut().zip(entry) {
                        *value += row_weight * column_weight * table_value;
                    }
                }
            }
        }
        patches.ops.tensor(values, [patch_count, width])
    }
}

/// A still image fills both frames of a patch, so the two frames' kernels can be added up.
fn still_image_kernel(loader: &TowerLoader) -> Matrix {
    let first_frame = loader.matrix(PATCH_KERNEL);
    let second_frame = loader.matrix(SECOND_FRAME_KERNEL);
    let mut sums = first_frame.to_f32();
    for (sum, value) in sums.iter_mut().zip(second_frame.to_f32()) {
        *sum += value;
    }
    Matrix::from(StoredTensor::encode(
        Encoding::F32,
        first_frame.dims().into(),
        &sums,
    ))
}

/// For patch `index` of the `count` along an axis, the two nearest of the table's `side` entries,
/// each with its weight in a linear interpolation.
fn interpolation_taps(index: usize, count: usize, side: usize) -> [(usize, f32); 2] {
    let coordinate = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
    let below = coordinate as usize;
    let above = (below + 1).min(side - 1);
    [
        (below, 1.0 - coordinate.fract()),
        (above, coordinate.fract()),
    ]
}
