//! The input of one forward pass, and the context that the pass gives to each layer.
//!
//! A pass runs over a tree of tokens: sequences that start alike share those tokens, and the tree's
//! first branch is its *trunk*, from whose end a later pass can continue. Each token is one row of
//! the hidden states.

use std::ops::Range;

use burn::tensor::Tensor;
use fulmen_kernels::{
    Activations, AttentionMask, Ops, ResidentAngles, Residual, RotaryAngles, RowSelection,
    TokenTree, TreeTables,
};
use rayon::prelude::*;

use crate::cache::{LayerCache, ModelCache};
use crate::layer_config::AttentionConfig;
use crate::rope::Rope;

/// Fewer angles are not worth handing to another thread.
const MIN_ANGLES_PER_TASK: usize = 4096;

/// The tokens of one forward pass.
pub struct ForwardInput<'a> {
    /// `[tokens, hidden]`
    pub embeddings: Tensor<2>,
    /// Each token's time, height and width. For text the three are equal. Only multimodal RoPE
    /// reads the last two.
    pub positions: Vec<[usize; 3]>,
    /// The rows of each image, in ascending order. In sliding-window layers, an image's tokens
    /// attend to each other in both directions.
    pub images: &'a [Range<usize>],
    /// How the tokens form sequences.
    pub tree: &'a TokenTree,
    /// The rows whose final hidden state is wanted, in ascending order. There is at least one.
    pub outputs: &'a [usize],
    /// The cache of the tokens that precede the tree. Each layer drops its part after use, so that
    /// the old and the new cache never have to fit in memory together.
    pub cache: Option<ModelCache>,
    /// How many tokens the KV cache will hold once later passes have continued this one. A GPU
    /// reserves that room at once. With 0 it reserves none, but later passes can still continue.
    pub planned_tokens: usize,
    /// Whether the layers of full attention are bidirectional. Every sequence must then be a branch
    /// of its own.
    pub two_way: bool,
}

/// The RoPE tables and the mask, which attention layers with the same config share.
pub(crate) struct RopeAndMask {
    /// For every token.
    pub angles: ResidentAngles,
    /// For the tokens that the layer outputs.
    pub mask: AttentionMask,
}

/// What the current layer needs to know about the pass.
pub(crate) struct LayerContext<'a> {
    /// The ops of the current layer's device.
    pub ops: &'a Ops,
    pub tree: &'a TokenTree,
    /// The tree for the Gated DeltaNet layers on the current device.
    pub tree_tables: TreeTables<'a>,
    /// The current layer's cache from an earlier pass. The layer moves the cache out of this field.
    pub past_cache: Option<LayerCache>,
    /// Where the current layer leaves its cache at the end of each of the tree's saved branches.
    pub new_caches: Vec<LayerCache>,
    /// See [`ForwardInput::planned_tokens`].
    pub planned_tokens: usize,
    positions: &'a [[usize; 3]],
    images: &'a [Range<usize>],
    two_way: bool,
    /// The rows that the current layer outputs, or `None` for all of them.
    outputs: Option<RowSelection<'a>>,
    /// The angles computed so far on the current device.
    angles: Vec<(Rope, ResidentAngles)>,
    /// The masks computed so far, on the current device and for the current outputs, by the layers'
    /// sliding window.
    masks: Vec<(Option<usize>, AttentionMask)>,
}

impl<'a> LayerContext<'a> {
    pub fn new(ops: &'a Ops, input: &'a ForwardInput) -> Self {
        Self {
            ops,
            tree: input.tree,
            tree_tables: TreeTables::new(input.tree),
            past_cache: None,
            new_caches: Vec::new(),
            planned_tokens: input.planned_tokens,
            positions: &input.positions,
            images: input.images,
            two_way: input.two_way,
            outputs: None,
            angles: Vec::new(),
            masks: Vec::new(),
        }
    }

    /// Moves on to a layer that runs on `ops`, and returns `hidden` on that layer's device.
    pub fn enter_layer(&mut self, ops: &'a Ops, hidden: Residual) -> Residual {
        let previous_ops = std::mem::replace(&mut self.ops, ops);
        if ops.shares_device(previous_ops) {
            return hidden;
        }
        self.tree_tables = TreeTables::new(self.tree);
        self.angles.clear();
        self.masks.clear();
        ops.to_device(previous_ops.sum_residual(hidden)).into()
    }

    /// Makes the current layer, which must be the last, compute only these rows. The other rows
    /// still serve as keys and values.
    pub fn restrict_outputs(&mut self, outputs: &'a [usize]) {
        self.outputs = Some(RowSelection::new(outputs));
        self.masks.clear();
    }

    /// The rows that the current layer outputs, or `None` for all of them.
    pub fn outputs(&self) -> Option<&RowSelection<'a>> {
        self.outputs.as_ref()
    }

    /// Takes `[tokens, width]` and returns the rows that the layer outputs, `[outputs, width]`.
    pub fn select_outputs(&self, rows: Activations) -> Activations {
        self.ops.select_rows(rows, self.outputs())
    }

    /// The RoPE tables and the mask for a layer. Each is computed once for all layers that share
    /// it.
    pub fn rope_and_mask(&mut self, config: &AttentionConfig) -> RopeAndMask {
        let known_angles = self
            .angles
            .iter()
            .position(|(rope, _)| *rope == config.rope);
        let angles_index = known_angles.unwrap_or_else(|| {
            let angles = self.rotation(&config.rope).into();
            self.angles.push((config.rope.clone(), angles));
            self.angles.len() - 1
        });
        let window = config.sliding_window;
        let known_mask = self.masks.iter().position(|(known, _)| *known == window);
        let mask_index = known_mask.unwrap_or_else(|| {
            self.masks.push((window, self.mask(window)));
            self.masks.len() - 1
        });
        let (_, angles) = &self.angles[angles_index];
        let (_, mask) = &self.masks[mask_index];
        RopeAndMask {
            angles: angles.clone(),
            mask: mask.clone(),
        }
    }

    /// The sine and cosine of every token's angles, times RoPE's magnitude. Each is
    /// `[tokens, rotated pairs]`.
    fn rotation(&self, rope: &Rope) -> RotaryAngles {
        let frequencies = rope.frequencies();
        let shape = [self.positions.len(), frequencies.len()];
        let (sines, cosines): (Vec<f32>, Vec<f32>) = (0..shape[0] * shape[1])
            .into_par_iter()
            .with_min_len(MIN_ANGLES_PER_TASK)
            .map(|index| {
                let position = self.positions[index / frequencies.len()];
                let pair = index % frequencies.len();
                let (sin, cos) = (position[rope.axis(pair)] as f32 * frequencies[pair]).sin_cos();
                (rope.magnitude * sin, rope.magnitude * cos)
            })
            .unzip();
        RotaryAngles {
            sin: self.ops.tensor(sines, shape),
            cos: self.ops.tensor(cosines, shape),
            partner_offset: rope.dims / 2,
        }
    }

    fn mask(&self, sliding_window: Option<usize>) -> AttentionMask {
        let all_rows: Vec<usize> = (0..self.tree.rows()).collect();
        let queries = self.outputs().map_or(&all_rows[..], RowSelection::rows);
        if sliding_window.is_some() {
            self.ops
                .causal_mask(self.tree, queries, sliding_window, self.images)
        } else if self.two_way {
            self.ops.two_way_mask(self.tree, queries)
        } else {
            self.ops.causal_mask(self.tree, queries, None, &[])
        }
    }
}
