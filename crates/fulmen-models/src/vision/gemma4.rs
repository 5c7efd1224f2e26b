//! Gemma 4's tower: blocks like its text layers, and then the mean of each token's patches.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::{Matrix, Reorder};
use fulmen_kernels::{Activation, Ops};

use super::loader::TowerLoader;
use super::patches::Patches;
use super::plan::{PATCH_KERNEL, POSITION_EMBEDDING, STD_BIAS, STD_SCALE};
use crate::blocks::{Linear, Mlp, RmsNorm};

/// The order in which the four quarters of each query head and key head are loaded.
///
/// Gemma applies RoPE to each half of a head separately. With the middle quarters swapped, Gemma's
/// pairing becomes the usual pairing over the whole head. Queries and keys are permuted alike, so
/// their dot products do not change.
const QUARTER_ORDER: [usize; 4] = [0, 2, 1, 3];
/// The row of the position table that holds the embeddings of the patches' columns.
const COLUMN_TABLE: usize = 0;
/// The row of the position table that holds the embeddings of the patches' rows.
const ROW_TABLE: usize = 1;

fn norm_with_gains(loader: &TowerLoader, gains: Vec<f32>) -> RmsNorm {
    RmsNorm::new(loader.vector_from(gains), loader.config().epsilon)
}

fn load_norm(loader: &TowerLoader, name: &str) -> RmsNorm {
    norm_with_gains(loader, loader.matrix(&format!("{name}.weight")).to_f32())
}

/// A linear layer, followed by an RMS norm over each head.
#[derive(Debug, Module)]
struct NormedProjection {
    linear: Linear,
    norm: RmsNorm,
}

impl NormedProjection {
    /// Loads the projection of the queries or the keys, with each head in [`QUARTER_ORDER`].
    fn load_for_rope(loader: &TowerLoader, name: &str) -> Self {
        let config = loader.config();
        let quarters =
            (0..config.heads).flat_map(|head| QUARTER_ORDER.map(|quarter| 4 * head + quarter));
        let order = Reorder::new(config.head_dim() / 4, quarters);

        let stored_gains = loader.matrix(&format!("{name}_norm.weight")).to_f32();
        let gains = (0..stored_gains.len())
            .map(|index| stored_gains[order.source(index)])
            .collect();
        let weight = loader
            .matrix(&format!("{name}.weight"))
            .with_row_order(order);
        Self {
            norm: norm_with_gains(loader, gains),
            linear: loader.linear_from(name, weight),
        }
    }

    fn forward(&self, input: Tensor<2>, ops: &Ops) -> Tensor<2> {
        self.norm.forward(self.linear.forward(input, ops), ops)
    }
}

#[derive(Debug, Module)]
struct GemmaVisionBlock {
    input_layernorm: RmsNorm,
    q_proj: NormedProjection,
    k_proj: NormedProjection,
    v_proj: NormedProjection,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
}

impl GemmaVisionBlock {
    fn load(loader: &TowerLoader) -> Self {
        Self {
            input_layernorm: load_norm(loader, "ln1"),
            q_proj: NormedProjection::load_for_rope(loader, "attn_q"),
            k_proj: NormedProjection::load_for_rope(loader, "attn_k"),
            v_proj: NormedProjection {
                linear: loader.linear("attn_v"),
                norm: norm_with_gains(loader, vec![1.0; loader.config().head_dim()]),
            },
            o_proj: loader.linear("attn_out"),
            post_attention_layernorm: load_norm(loader, "attn_post_norm"),
            pre_feedforward_layernorm: load_norm(loader, "ln2"),
            mlp: Mlp {
                gate_proj: loader.linear("ffn_gate"),
                up_proj: loader.linear("ffn_up"),
                down_proj: loader.linear("ffn_down"),
                activation: Activation::GeluTanh,
            },
            post_feedforward_layernorm: load_norm(loader, "ffn_post_norm"),
        }
    }

    /// Takes and returns `[patches, hidden]`.
    fn forward(&self, hidden: Tensor<2>, patches: &Patches) -> Tensor<2> {
        let ops = patches.ops;
        let normed = self.input_layernorm.forward(hidden.clone(), ops);
        let query = self.q_proj.forward(normed.clone(), ops);
        let key = self.k_proj.forward(normed.clone(), ops);
        let value = self.v_proj.forward(normed, ops);
        // Gemma 4 does not scale the scores.
        let attended = self
            .o_proj
            .forward(patches.attend(query, key, value, 1.0), ops);
        let hidden = ops.add(self.post_attention_layernorm.forward(attended, ops), hidden);

        let normed = self.pre_feedforward_layernorm.forward(hidden.clone(), ops);
        let mlp_output = self.mlp.forward(normed.into(), ops).into_tensor();
        let update = self.post_feedforward_layernorm.forward(mlp_output, ops);
        ops.add(update, hidden)
    }
}

#[derive(Debug, Module)]
pub(super) struct GemmaTower {
    input_proj: Linear,
    /// `[2, positions * hidden]`: see [`COLUMN_TABLE`] and [`ROW_TABLE`].
    #[module(skip)]
    position_embedding_table: Matrix,
    layers: Vec<GemmaVisionBlock>,
    std_bias: Option<Param<Tensor<1>>>,
    std_scale: Option<Param<Tensor<1>>>,
    norm: RmsNorm,
    embedding_projection: Linear,
}

impl GemmaTower {
    pub fn load(loader: &TowerLoader) -> Self {
        let config = loader.config();
        Self {
            input_proj: loader.linear_from(PATCH_KERNEL, loader.matrix(PATCH_KERNEL)),
            position_embedding_table: loader.matrix(POSITION_EMBEDDING),
            layers: loader.layers(GemmaVisionBlock::load),
            std_bias: config.is_standardized.then(|| loader.vector(STD_BIAS)),
            std_scale: config.is_standardized.then(|| loader.vector(STD_SCALE)),
            norm: norm_with_gains(loader, vec![1.0; config.hidden_size]),
            embedding_projection: loader.linear("mm.input_projection"),
        }
    }

    /// Returns `[tokens, text hidden]`.
    pub fn forward<E>(
        &self,
        patches: &Patches,
        before_block: &dyn Fn() -> Result<(), E>,
    ) -> Result<Tensor<2>, E> {
        let ops = patches.ops;
        let rows: Vec<usize> = patches.positions.iter().map(|patch| patch.row).collect();
        let columns: Vec<usize> = patches.positions.iter().map(|patch| patch.column).collect();
        let row_table = self.position_table(ROW_TABLE, patches.rows, patches);
        let column_table = self.position_table(COLUMN_TABLE, patches.columns, patches);
        let mut hidden = self.input_proj.forward(patches.values.clone(), ops);
        hidden = ops.add(hidden, ops.select(row_table, &rows));
        hidden = ops.add(hidden, ops.select(column_table, &columns));
        for block in &self.layers {
            before_block()?;
            hidden = block.forward(hidden, patches);
        }

        let means = ops.mean_pool(hidden, patches.config.patches_per_token());
        // Gemma 4 scales the pooled tokens by the square root of their width, as it does its text
        // embeddings.
        let mut pooled = ops.scale(means, (patches.config.hidden_size as f32).sqrt());
        if let (Some(bias), Some(scale)) = (&self.std_bias, &self.std_scale) {
            pooled = ops.standardize(pooled, &bias.val(), &scale.val());
        }
        let normed = self.norm.forward(pooled, ops);
        Ok(self.embedding_projection.forward(normed, ops))
    }

    /// The first `count` position embeddings of one axis's `table`, `[count, hidden]`.
    fn position_table(&self, table: usize, count: usize, patches: &Patches) -> Tensor<2> {
        let width = patches.config.hidden_size;
        let mut embeddings = vec![0.0; count * width];
        self.position_embedding_table
            .read(table, 0, &mut embeddings);
        patches.ops.tensor(embeddings, [count, width])
    }
}
