//! Gemma 4's tower: blocks like its text layers, then the mean of each token's patches.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_formats::{Matrix, Reorder};
use fulmen_kernels::Activation;

use super::plan::{PATCHES, POSITIONS, STANDARD_BIAS};
use super::{Loader, Patches};
use crate::blocks::{Linear, Mlp, RmsNorm};

/// Gemma turns each half of a head by itself. With the middle quarters of the queries and keys swapped, that is the
/// usual pairing over the whole head, and their products are the same.
const QUARTERS: [usize; 4] = [0, 2, 1, 3];

fn norm(loader: &Loader, gains: Vec<f32>) -> RmsNorm {
    RmsNorm::new(loader.parameter(gains), loader.weights.config.epsilon)
}

#[derive(Debug, Module)]
struct Projection {
    linear: Linear,
    norm: RmsNorm,
}

impl Projection {
    fn turning(loader: &Loader, name: &str) -> Self {
        let (heads, quarter) = (
            loader.weights.config.heads,
            loader.weights.config.head_dim() / 4,
        );
        let order = Reorder::new(
            quarter,
            (0..heads).flat_map(|head| QUARTERS.map(|at| 4 * head + at)),
        );
        let gains = loader.matrix(&format!("{name}_norm.weight")).to_f32();
        Self {
            norm: norm(
                loader,
                (0..gains.len()).map(|at| gains[order.source(at)]).collect(),
            ),
            linear: loader.linear_of(
                name,
                loader
                    .matrix(&format!("{name}.weight"))
                    .with_row_order(order),
            ),
        }
    }
}

#[derive(Debug, Module)]
struct Block {
    input_layernorm: RmsNorm,
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
}

impl Block {
    fn load(loader: &Loader) -> Self {
        let stored = |name: &str| norm(loader, loader.matrix(&format!("{name}.weight")).to_f32());
        Self {
            input_layernorm: stored("ln1"),
            q_proj: Projection::turning(loader, "attn_q"),
            k_proj: Projection::turning(loader, "attn_k"),
            v_proj: Projection {
                linear: loader.linear("attn_v"),
                norm: norm(loader, vec![1.0; loader.weights.config.head_dim()]),
            },
            o_proj: loader.linear("attn_out"),
            post_attention_layernorm: stored("attn_post_norm"),
            pre_feedforward_layernorm: stored("ln2"),
            mlp: Mlp::new(
                ["ffn_gate", "ffn_up", "ffn_down"].map(|name| loader.linear(name)),
                Activation::GeluTanh,
            ),
            post_feedforward_layernorm: stored("ffn_post_norm"),
        }
    }

    fn forward(&self, hidden: Tensor<2>, patches: &Patches) -> Tensor<2> {
        let ops = patches.ops;
        let normed = self.input_layernorm.forward(hidden.clone(), ops);
        let heads = [&self.q_proj, &self.k_proj, &self.v_proj].map(|part| {
            part.norm
                .forward(part.linear.forward(normed.clone(), ops), ops)
        });
        let hidden = self
            .post_attention_layernorm
            .forward(self.o_proj.forward(patches.attend(heads, 1.0), ops), ops)
            + hidden;
        let fed = self.mlp.forward(
            self.pre_feedforward_layernorm.forward(hidden.clone(), ops),
            ops,
        );
        self.post_feedforward_layernorm.forward(fed, ops) + hidden
    }
}

#[derive(Debug, Module)]
pub struct GemmaTower {
    input_proj: Linear,
    /// One row for the columns' entries, and one for the rows'.
    #[module(skip)]
    position_embedding_table: Matrix,
    layers: Vec<Block>,
    std_bias: Option<Param<Tensor<1>>>,
    std_scale: Option<Param<Tensor<1>>>,
    norm: RmsNorm,
    embedding_projection: Linear,
}

impl GemmaTower {
    pub(super) fn load(loader: &Loader) -> Self {
        let config = &loader.weights.config;
        let [std_bias, std_scale] = [STANDARD_BIAS, "v.std_scale"]
            .map(|name| config.is_standardized.then(|| loader.vector(name)));
        Self {
            input_proj: loader.linear_of(PATCHES, loader.matrix(PATCHES)),
            position_embedding_table: loader.matrix(POSITIONS),
            layers: loader.layers(Block::load),
            std_bias,
            std_scale,
            norm: norm(loader, vec![1.0; config.width]),
            embedding_projection: loader.linear("mm.input_projection"),
        }
    }

    /// Returns `[tokens, hidden]`.
    pub(super) fn forward(&self, patches: &Patches) -> Tensor<2> {
        let (ops, count, width, merged) = (
            patches.ops,
            patches.places.len(),
            patches.config.width,
            patches.config.merge.pow(2),
        );
        let positions = |axis: usize| {
            let mut entries = vec![0.0; patches.grid[axis] * width];
            self.position_embedding_table
                .read(1 - axis, 0, &mut entries);
            ops.select(
                ops.tensor(entries, [patches.grid[axis], width]),
                &Vec::from_iter(patches.places.iter().map(|place| place[axis])),
            )
        };
        let embedded = self
            .input_proj
            .forward(patches.values.clone() * 2.0 - 1.0, ops)
            + positions(0)
            + positions(1);
        let hidden = self
            .layers
            .iter()
            .fold(embedded, |hidden, block| block.forward(hidden, patches));
        let mut pooled = hidden
            .reshape([count / merged, merged, width])
            .mean_dim(1)
            .reshape([count / merged, width])
            * (width as f32).sqrt();
        if let (Some(bias), Some(scale)) = (&self.std_bias, &self.std_scale) {
            pooled = (pooled - bias.val().unsqueeze()) * scale.val().unsqueeze();
        }
        self.embedding_projection
            .forward(self.norm.forward(pooled, ops), ops)
    }
}
