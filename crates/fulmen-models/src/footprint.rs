//! The memory that a model takes on a device, computed from its configuration alone.
//!
//! An *assignment* maps the names of matrices to the types that they are converted to. A layer's
//! *mixer* is the part that moves information between tokens: attention or Gated DeltaNet.

use std::ops::Range;

use fulmen_kernels::MAX_GPU_VALUES;

use crate::config::ModelConfig;
use crate::layer_config::{MixerConfig, attention_layers};
use crate::precision::{Assignment, MatrixStorage};
use crate::tensor_spec::{EMBEDDING, HEAD, TensorSpec};

const F32_BYTES: u64 = size_of::<f32>() as u64;
/// How many activations as large as the widest linear layer's output are alive at once. The count
/// includes their copies in the compute dtype, and what the memory pool wastes.
const LIVE_ACTIVATIONS: u64 = 6;

/// A model's memory needs, in bytes.
#[derive(Clone, Debug)]
pub struct Footprint {
    config: ModelConfig,
    /// The bytes of each layer's weights.
    layer_weights: Vec<u64>,
    /// The bytes of the head, the vision tower and any adapter. An embedding that is not also the
    /// head stays in its file, and is not counted.
    pub outer_weights: u64,
    /// The most output features of any linear layer.
    widest_output: u64,
}

impl Footprint {
    /// `other_bytes` is the size of the vision tower and the adapter. `stored_bytes` gives the size
    /// of each matrix of the text model that `assignment` does not convert.
    pub fn new(
        config: &ModelConfig,
        other_bytes: usize,
        assignment: &Assignment,
        stored_bytes: impl Fn(&TensorSpec) -> usize,
    ) -> Self {
        let head = if config.tie_word_embeddings {
            EMBEDDING
        } else {
            HEAD
        };
        let mut layer_weights: Vec<u64> = vec![0; config.layer_count()];
        let mut outer_weights = other_bytes as u64;
        let mut widest_output: u64 = 0;
        for spec in config.plan() {
            let bytes = if !spec.is_matrix() {
                size_of::<f32>() * spec.shape.iter().product::<usize>()
            } else if let Some(&storage) = assignment.get(&spec.name) {
                converted_bytes(storage, spec.shape[0], spec.shape[1])
            } else {
                stored_bytes(&spec)
            };
            if let Some(layer) = spec.layer() {
                layer_weights[layer] += bytes as u64;
                widest_output = widest_output.max(spec.shape[0] as u64);
            } else if spec.name == head {
                outer_weights += bytes as u64;
            }
        }
        Self {
            config: config.clone(),
            layer_weights,
            outer_weights,
            widest_output,
        }
    }

    /// The number of decoder layers.
    pub fn layer_count(&self) -> usize {
        self.layer_weights.len()
    }

    /// The bytes of these layers' weights.
    pub fn weights(&self, layers: Range<usize>) -> u64 {
        self.layer_weights[layers].iter().sum()
    }

    /// The most tokens that one forward pass on a GPU can have, however much memory the GPU has.
    /// The limit comes from the most values that a tensor on a GPU can hold.
    pub fn most_tokens_in_a_pass(&self) -> usize {
        MAX_GPU_VALUES / self.widest_output as usize
    }

    /// The most tokens that a prompt on a GPU can have, when one-way (causal) prompts are prefilled
    /// in passes of at most `pass_tokens`. A two-way prompt has to fit in one pass.
    pub fn most_tokens_in_a_prompt(&self, pass_tokens: usize) -> usize {
        if self.config.architecture.reads_two_way() {
            return self.most_tokens_in_a_pass();
        }
        // Only the KV cache spans a whole one-way prompt, and one pass's rows are appended to it.
        let widest_kv = attention_layers(&self.config.layers)
            .map(|attention| attention.kv_width())
            .max()
            .unwrap_or(1);
        (MAX_GPU_VALUES / widest_kv).saturating_sub(pass_tokens)
    }

    /// The peak bytes of caches and activations, for these layers and a prompt of `context` tokens.
    pub fn inference_bytes(&self, layers: Range<usize>, context: usize, pass_tokens: usize) -> u64 {
        let cache_values: u64 = self.config.layers[layers]
            .iter()
            .map(|mixer| cached_values(mixer, context, pass_tokens))
            .sum();
        // There are two caches: the cache up to the end of the record is kept, while a long
        // question or a generation continues from a copy of it.
        let one_way =
            2 * F32_BYTES * cache_values + self.activation_bytes(pass_tokens.min(context));
        if !self.config.architecture.reads_two_way() {
            return one_way;
        }
        // A two-way prompt is a single pass, which keeps no cache.
        one_way.max(self.activation_bytes(context))
    }

    fn activation_bytes(&self, tokens: usize) -> u64 {
        LIVE_ACTIVATIONS * F32_BYTES * self.widest_output * tokens as u64
    }
}

/// How many values one layer's cache holds at most.
fn cached_values(mixer: &MixerConfig, context: usize, pass_tokens: usize) -> u64 {
    match mixer {
        MixerConfig::Attention(attention) => {
            let rows = match attention.sliding_window {
                Some(window) => context.min(window + pass_tokens),
                None => context,
            };
            // The factor 2 counts keys and values.
            2 * attention.kv_width() as u64 * rows as u64
        }
        MixerConfig::DeltaNet(delta_net) => (delta_net.value_width() * delta_net.key_dim) as u64,
    }
}

/// The size of a matrix in `storage`, with any scales that are stored apart from it.
fn converted_bytes(storage: MatrixStorage, rows: usize, columns: usize) -> usize {
    let scale_count: usize = match storage {
        MatrixStorage::Fp8(scaling) => scaling.shape([rows, columns]).iter().product(),
        MatrixStorage::Plain(_) => 0,
    };
    let value_bytes = storage.encoding().byte_len(rows * columns).unwrap_or(0);
    value_bytes + scale_count * size_of::<f32>()
}
