//! The memory that a model takes on a device, computed from its configuration alone.
//!
//! An *assignment* maps the names of matrices to the types that they are converted to. A layer's
//! *mixer* is the part that moves information between tokens: attention or Gated DeltaNet.

mod fused_pass;
mod weights;

use std::ops::Range;

use fulmen_kernels::MAX_GPU_VALUES;

pub use weights::{DeviceArithmetic, MatrixSize, WeightSizes};

use crate::config::ModelConfig;
use crate::layer_config::{MixerConfig, attention_layers};
use crate::precision::Assignment;
use crate::tensor_spec::{EMBEDDING, HEAD, TensorSpec};

const F32_BYTES: u64 = size_of::<f32>() as u64;
const BF16_BYTES: u64 = 2;
/// Without the fused kernels, how many activations as large as the widest linear layer's output are
/// alive at once. The count includes their copies in the compute dtype, and what the memory pool
/// wastes.
const LIVE_ACTIVATIONS: u64 = 6;

/// The part of a model that one device holds.
#[derive(Clone, Debug)]
pub struct ModelPart {
    /// The indices of its layers.
    pub layers: Range<usize>,
    /// Whether it has the weights outside the layers: the head, the vision tower and any adapter.
    pub has_outer_weights: bool,
}

/// A model's memory needs, in bytes.
#[derive(Clone, Debug)]
pub struct Footprint {
    config: ModelConfig,
    /// Each layer's weights.
    layer_weights: Vec<WeightSizes>,
    /// The head, the vision tower and any adapter. An embedding that is not also the head stays in
    /// its file, and is not counted.
    outer_weights: WeightSizes,
    /// The most output features of any linear layer.
    widest_output: u64,
    /// The activations of one token in a pass of the fused kernels.
    fused_bytes_per_token: u64,
}

impl Footprint {
    /// `tower_and_adapter` has the weights that are not the text model's. `stored_size` measures
    /// each matrix of the text model that `assignment` does not convert.
    pub fn new(
        config: &ModelConfig,
        tower_and_adapter: WeightSizes,
        assignment: &Assignment,
        stored_size: impl Fn(&TensorSpec) -> MatrixSize,
    ) -> Self {
        let head = if config.tie_word_embeddings {
            EMBEDDING
        } else {
            HEAD
        };
        let matrix_size = |spec: &TensorSpec| match assignment.get(&spec.name) {
            Some(&storage) => MatrixSize::new(storage, [spec.shape[0], spec.shape[1]]),
            None => stored_size(spec),
        };
        let mut layer_weights = vec![WeightSizes::default(); config.layer_count()];
        let mut outer_weights = tower_and_adapter;
        let mut widest_output: u64 = 0;
        for spec in config.plan() {
            if let Some(layer) = spec.layer() {
                let weights = &mut layer_weights[layer];
                if spec.is_matrix() {
                    weights.linears.push(matrix_size(&spec));
                } else {
                    weights.other_bytes += F32_BYTES * spec.shape.iter().product::<usize>() as u64;
                }
                widest_output = widest_output.max(spec.shape[0] as u64);
            } else if spec.name == head {
                // Only generation multiplies by the whole head, so it is never unpacked at load.
                outer_weights.other_bytes += matrix_size(&spec).bytes;
            }
        }
        Self {
            config: config.clone(),
            layer_weights,
            outer_weights,
            widest_output,
            fused_bytes_per_token: fused_pass::bytes_per_token(config, false),
        }
    }

    /// The same model with an adapter that is not merged into the weights of its layers, and whose
    /// LoRA branches therefore have activations of their own.
    pub fn with_unmerged_adapter(self) -> Self {
        Self {
            fused_bytes_per_token: fused_pass::bytes_per_token(&self.config, true),
            ..self
        }
    }

    /// The number of decoder layers.
    pub fn layer_count(&self) -> usize {
        self.layer_weights.len()
    }

    /// The whole model, as one part.
    pub fn whole(&self) -> ModelPart {
        ModelPart {
            layers: 0..self.layer_count(),
            has_outer_weights: true,
        }
    }

    /// The bytes of a part's weights, as they are stored.
    pub fn stored_bytes(&self, part: &ModelPart) -> u64 {
        self.weights(part).map(WeightSizes::stored_bytes).sum()
    }

    /// The bytes of a part's weights if a device unpacks them at load, or `None` if the device has
    /// none to unpack. Weights that are stored in `f32` shrink.
    pub fn unpacked_bytes(&self, part: &ModelPart, arithmetic: &DeviceArithmetic) -> Option<u64> {
        let needs_unpacking = self
            .weights(part)
            .any(|weights| weights.needs_unpacking(arithmetic));
        let bytes = self
            .weights(part)
            .map(|weights| weights.unpacked_bytes(arithmetic))
            .sum();
        needs_unpacking.then_some(bytes)
    }

    fn weights(&self, part: &ModelPart) -> impl Iterator<Item = &WeightSizes> {
        let outer_weights = part.has_outer_weights.then_some(&self.outer_weights);
        self.layer_weights[part.layers.clone()]
            .iter()
            .chain(outer_weights)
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
    pub fn inference_bytes(
        &self,
        layers: Range<usize>,
        context: usize,
        pass_tokens: usize,
        arithmetic: &DeviceArithmetic,
    ) -> u64 {
        // There are two caches: the cache up to the end of the record is kept, while a long
        // question or a generation continues from a copy of it.
        let one_way = 2 * self.cache_bytes(layers, context, pass_tokens, arithmetic)
            + self.activation_bytes(pass_tokens.min(context), arithmetic);
        if !self.config.architecture.reads_two_way() {
            return one_way;
        }
        // A two-way prompt is a single pass, which keeps no cache.
        one_way.max(self.activation_bytes(context, arithmetic))
    }

    /// The bytes of the activations and these layers' caches, for one pass of `tokens`.
    pub fn pass_bytes(
        &self,
        layers: Range<usize>,
        tokens: usize,
        arithmetic: &DeviceArithmetic,
    ) -> u64 {
        let cache_bytes = self.cache_bytes(layers, tokens, tokens, arithmetic);
        fused_pass::with_fragmentation(cache_bytes) + self.activation_bytes(tokens, arithmetic)
    }

    fn activation_bytes(&self, tokens: usize, arithmetic: &DeviceArithmetic) -> u64 {
        let bytes_per_token = if arithmetic.runs_fused_kernels {
            self.fused_bytes_per_token
        } else {
            LIVE_ACTIVATIONS * F32_BYTES * self.widest_output
        };
        bytes_per_token * tokens as u64
    }

    /// The most that these layers' caches hold, for one prompt of `context` tokens.
    fn cache_bytes(
        &self,
        layers: Range<usize>,
        context: usize,
        pass_tokens: usize,
        arithmetic: &DeviceArithmetic,
    ) -> u64 {
        let kv_value_bytes = if arithmetic.runs_fused_kernels {
            BF16_BYTES
        } else {
            F32_BYTES
        };
        let layer_bytes = |mixer: &MixerConfig| match mixer {
            MixerConfig::Attention(attention) => {
                let rows = match attention.sliding_window {
                    Some(window) => context.min(window + pass_tokens),
                    None => context,
                };
                // The factor 2 counts keys and values.
                2 * kv_value_bytes * attention.kv_width() as u64 * rows as u64
            }
            MixerConfig::DeltaNet(delta_net) => {
                F32_BYTES * (delta_net.value_width() * delta_net.key_dim) as u64
            }
        };
        self.config.layers[layers].iter().map(layer_bytes).sum()
    }
}
