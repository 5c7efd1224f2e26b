//! The memory that a model takes on a device, from its sizes alone.

use std::ops::Range;

use fulmen_kernels::MAX_GPU_VALUES;

use crate::config::Mixer;
use crate::plan::{EMBEDDING, HEAD};
use crate::{Assignment, ModelConfig, Storage, TensorSpec};

const FLOAT: u64 = size_of::<f32>() as u64;
/// Of the widest linear layer's results, this many are alive at once, counting their rounded copies and the pool's waste.
const LIVE_RESULTS: u64 = 6;

/// A model's needs, in bytes.
#[derive(Clone, Debug)]
pub struct Footprint {
    config: ModelConfig,
    layer_weights: Vec<u64>,
    /// The head, the vision tower and any adapter. An embedding that is not the head stays in its file.
    pub outer_weights: u64,
    widest: u64,
}

fn converted_bytes(storage: Storage, dims: [usize; 2]) -> usize {
    let scales = match storage {
        Storage::Fp8(scaling) => scaling.shape(dims).iter().product(),
        Storage::Plain(_) => 0,
    };
    storage.encoding().byte_len(dims[0] * dims[1]).unwrap_or(0) + scales * size_of::<f32>()
}

impl Footprint {
    /// `stored` gives the size of each matrix of the text model that is not to be converted as assigned.
    pub fn new(
        config: &ModelConfig,
        other_bytes: usize,
        assignment: &Assignment,
        stored: impl Fn(&TensorSpec) -> usize,
    ) -> Self {
        let (mut layer_weights, mut outer_weights, mut widest) =
            (vec![0; config.layer_count()], other_bytes as u64, 0);
        let head = if config.tie_word_embeddings {
            EMBEDDING
        } else {
            HEAD
        };
        for spec in config.plan() {
            let bytes = match (assignment.get(&spec.name), &spec.shape[..]) {
                (Some(&storage), &[rows, columns]) => converted_bytes(storage, [rows, columns]),
                (_, [_, _]) => stored(&spec),
                (_, shape) => size_of::<f32>() * shape.iter().product::<usize>(),
            } as u64;
            match spec.layer() {
                Some(layer) => {
                    (layer_weights[layer], widest) = (
                        layer_weights[layer] + bytes,
                        widest.max(spec.shape[0] as u64),
                    )
                }
                None if spec.name == head => outer_weights += bytes,
                None => {}
            }
        }
        Self {
            config: config.clone(),
            layer_weights,
            outer_weights,
            widest,
        }
    }

    /// How many layers there are.
    pub fn layer_count(&self) -> usize {
        self.layer_weights.len()
    }

    /// These layers' weights.
    pub fn weights(&self, layers: Range<usize>) -> u64 {
        self.layer_weights[layers].iter().sum()
    }

    /// The most tokens that a pass on a GPU can have, whatever its memory.
    pub fn most_tokens_in_a_pass(&self) -> usize {
        MAX_GPU_VALUES / self.widest as usize
    }

    /// The most tokens that a prompt on a GPU can have, when one-way passes have at most `pass_tokens`.
    pub fn most_tokens_in_a_prompt(&self, pass_tokens: usize) -> usize {
        if self.config.architecture.reads_two_way() {
            return self.most_tokens_in_a_pass();
        }
        // Only the KV cache spans a one-way prompt, with one pass's rows after it.
        let kv_width = |mixer: &Mixer| match mixer {
            Mixer::Attention(attention) => attention.kv_heads * attention.head_dim,
            Mixer::DeltaNet(_) => 1,
        };
        let widest = self.config.layers.iter().map(kv_width).max().unwrap_or(1);
        (MAX_GPU_VALUES / widest).saturating_sub(pass_tokens)
    }

    /// The most that reading takes besides the weights, for these layers and a prompt of `context` tokens.
    pub fn reading(&self, layers: Range<usize>, context: usize, pass_tokens: usize) -> u64 {
        let state = |mixer: &Mixer| match mixer {
            Mixer::Attention(attention) => {
                let rows = attention
                    .sliding_window
                    .map_or(context, |window| context.min(window + pass_tokens));
                2 * (attention.kv_heads * attention.head_dim) as u64 * rows as u64
            }
            Mixer::DeltaNet(delta) => (delta.value_width() * delta.key_dim) as u64,
        };
        let working = |tokens: usize| LIVE_RESULTS * FLOAT * self.widest * tokens as u64;
        // The record's state is kept while a long question or a generation goes on from a copy.
        let one_way = 2 * FLOAT * self.config.layers[layers].iter().map(state).sum::<u64>()
            + working(pass_tokens.min(context));
        // A two-way prompt is one pass, which keeps no state.
        one_way.max(if self.config.architecture.reads_two_way() {
            working(context)
        } else {
            0
        })
    }
}
