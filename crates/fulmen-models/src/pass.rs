//! What one forward pass takes, and what its layers share.

use std::ops::Range;

use burn::tensor::Tensor;
use fulmen_kernels::{KvRows, Mask, Ops, Rotation, TokenTree};
use rayon::prelude::*;

use crate::config::AttentionConfig;

/// The tokens of one forward pass.
pub struct Input<'a> {
    /// `[tokens, hidden]`
    pub embeddings: Tensor<2>,
    /// Each token's time, height and width. Text has all three equal, and only Qwen3.5 reads the last two.
    pub positions: Vec<[usize; 3]>,
    /// The rows of each image, in ascending order. In sliding layers, an image's tokens see each other both ways.
    pub images: &'a [Range<usize>],
    /// How the tokens form sequences.
    pub tree: &'a TokenTree,
    /// The rows whose final hidden state is wanted, in ascending order; at least one.
    pub outputs: &'a [usize],
    /// The state of the tokens that the tree continues. Each layer drops its part, so that two whole states need not fit.
    pub carried: Option<State>,
    /// How many tokens the KV cache will hold once later passes have continued this one, or 0 if none will. A GPU
    /// reserves that room at once.
    pub planned_tokens: usize,
    /// Whether full-attention layers see each whole sequence. Every sequence must then be a branch of its own.
    pub two_way: bool,
}

/// What the layers remember of a sequence, so that a later pass can continue it.
#[derive(Clone, Debug)]
pub struct State(pub(crate) Vec<LayerState>);

#[derive(Clone, Debug)]
pub(crate) enum LayerState {
    Attention {
        keys: KvRows,
        values: KvRows,
    },
    DeltaNet {
        history: Tensor<2>,
        memory: Tensor<3>,
    },
}

impl State {
    /// The size of its values.
    pub fn byte_len(&self) -> usize {
        let values = self.0.iter().map(|layer| match layer {
            LayerState::Attention { keys, values } => {
                keys.tensor().shape().num_elements() + values.tensor().shape().num_elements()
            }
            LayerState::DeltaNet { history, memory } => {
                history.shape().num_elements() + memory.shape().num_elements()
            }
        });
        values.sum::<usize>() * size_of::<f32>()
    }

    /// A copy that keeps nothing else alive. A pass's own keys are views of those of all its rows.
    pub fn detached(&self, ops: &Ops) -> Self {
        let layers = self
            .0
            .par_iter()
            .enumerate()
            .map(|(index, layer)| match layer {
                LayerState::Attention { keys, values } => {
                    let copy = |rows: &KvRows| {
                        let every_row = Vec::from_iter(0..rows.tensor().dims()[0]);
                        KvRows::from(ops.of_layer(index).select(rows.tensor(), &every_row))
                    };
                    LayerState::Attention {
                        keys: copy(keys),
                        values: copy(values),
                    }
                }
                recurrent => recurrent.clone(),
            });
        Self(layers.collect())
    }
}

/// The angles and the mask for the attention layers of one kind.
#[derive(Clone)]
pub(crate) struct Geometry {
    pub key_rotation: Rotation,
    pub query_rotation: Rotation,
    pub mask: Mask,
}

/// The pass as the current layer sees it.
pub(crate) struct LayerPass<'a> {
    pub ops: &'a Ops,
    pub tree: &'a TokenTree,
    /// The current layer's state from an earlier pass.
    pub carried: Option<LayerState>,
    /// Where the current layer leaves its state.
    pub state: Option<LayerState>,
    pub planned_tokens: usize,
    positions: &'a [[usize; 3]],
    images: &'a [Range<usize>],
    two_way: bool,
    outputs: Option<&'a [usize]>,
    geometries: Vec<(AttentionConfig, Geometry)>,
}

impl<'a> LayerPass<'a> {
    pub fn new(ops: &'a Ops, input: &'a Input) -> Self {
        Self {
            ops,
            tree: input.tree,
            carried: None,
            state: None,
            planned_tokens: input.planned_tokens,
            positions: &input.positions,
            images: input.images,
            two_way: input.two_way,
            outputs: None,
            geometries: Vec::new(),
        }
    }

    /// Goes on to the layer that runs on `ops`, and returns `hidden` on its device.
    pub fn enter(&mut self, ops: &'a Ops, hidden: Tensor<2>) -> Tensor<2> {
        if !ops.shares_device(self.ops) {
            self.geometries.clear();
        }
        self.ops = ops;
        ops.hold(hidden)
    }

    /// From now on only these rows leave a layer. The others still serve as keys.
    pub fn narrow_to(&mut self, outputs: &'a [usize]) {
        self.outputs = Some(outputs);
        self.geometries.clear();
    }

    /// The rows of a `[tokens, _]` tensor that leave the current layer.
    pub fn outputs_of(&self, rows: Tensor<2>) -> Tensor<2> {
        match self.outputs {
            Some(outputs) => self.ops.select(rows, outputs),
            None => rows,
        }
    }

    pub fn geometry(&mut self, config: &AttentionConfig) -> Geometry {
        if let Some((_, geometry)) = self.geometries.iter().find(|(known, _)| known == config) {
            return geometry.clone();
        }
        let (rope, frequencies) = (&config.rope, config.rope.frequencies());
        let angles = |position: &[usize; 3]| {
            let position = *position;
            frequencies
                .iter()
                .enumerate()
                .map(move |(pair, frequency)| position[rope.axis(pair)] as f32 * frequency)
        };
        let (sin, cos) = self
            .positions
            .iter()
            .flat_map(angles)
            .map(f32::sin_cos)
            .unzip();
        let [sin, cos] = [sin, cos].map(|values| {
            self.ops
                .tensor(values, [self.positions.len(), frequencies.len()])
        });
        let partner_offset = rope.dims / 2;
        let every_row: Vec<usize> = (0..self.tree.rows()).collect();
        let queries = self.outputs.unwrap_or(&every_row);
        let geometry = Geometry {
            query_rotation: Rotation {
                cos: self.outputs_of(cos.clone()),
                sin: self.outputs_of(sin.clone()),
                partner_offset,
            },
            key_rotation: Rotation {
                cos,
                sin,
                partner_offset,
            },
            mask: match config.sliding_window {
                None if self.two_way => self.ops.two_way_mask(self.tree, queries),
                None => self.ops.causal_mask(self.tree, queries, None, &[]),
                window => self
                    .ops
                    .causal_mask(self.tree, queries, window, self.images),
            },
        };
        self.geometries.push((config.clone(), geometry.clone()));
        geometry
    }
}
