//! An estimate of the memory that activations take, which decides when to recompute them.
//!
//! To *recompute* is to keep only each layer's input, and run the layer again in the backward pass.
//! PyTorch calls that gradient checkpointing. A *micro-batch* is the part of a step's batch that
//! goes through the model at once.

use fulmen_models::Checkpoint;

use crate::settings::TrainingSettings;

/// On any device, a micro-batch may keep activations of this size by default.
const ALWAYS_KEPT_BYTES: usize = 2 << 30;
/// Larger activations are kept if a GPU has this many times their estimate to spare. The estimate
/// leaves out the saved inputs of norms and of the delta rule, and the gaps between buffers.
const SAFETY_FACTOR: usize = 2;

/// Parameters, gradients and activations are `f32` in training.
pub const BYTES_PER_VALUE: usize = size_of::<f32>();

/// Totals over the linear layers of a model's decoder layers.
pub struct LinearLayerTotals {
    layer_count: usize,
    pub hidden_size: usize,
    pub weight_count: usize,
    /// The size of the weights in their stored, possibly quantized, format.
    pub stored_bytes: usize,
    /// The sum of `in_features + out_features`. The backward pass needs about this many saved
    /// activations for each token.
    pub feature_count: usize,
}

impl LinearLayerTotals {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let mut totals = Self {
            layer_count: 1,
            hidden_size: checkpoint.config().hidden_size,
            weight_count: 0,
            stored_bytes: 0,
            feature_count: 0,
        };
        for (spec, matrix) in checkpoint.tensors().filter(|(spec, _)| spec.is_matrix()) {
            let Some(layer) = spec.layer() else {
                continue;
            };
            let [out_features, in_features] = matrix.dims();
            totals.layer_count = totals.layer_count.max(layer + 1);
            totals.weight_count += out_features * in_features;
            totals.stored_bytes += matrix.byte_len();
            totals.feature_count += out_features + in_features;
        }
        totals
    }

    /// Whether a micro-batch of `tokens` tokens recomputes its activations in the backward pass
    /// (PyTorch's gradient checkpointing). `spare_bytes` is the memory that the plan leaves unused
    /// on each GPU, so a plan itself is made with 0.
    pub fn should_recompute(
        &self,
        settings: &TrainingSettings,
        tokens: usize,
        spare_bytes: usize,
    ) -> bool {
        let kept_bytes = BYTES_PER_VALUE * tokens * self.feature_count;
        let limit = ALWAYS_KEPT_BYTES.max(spare_bytes / SAFETY_FACTOR);
        settings.recompute.unwrap_or(kept_bytes > limit)
    }

    /// The peak activation memory of a forward and backward pass over `tokens` tokens.
    pub fn training_activation_bytes(&self, tokens: usize, recompute: bool) -> usize {
        let one_layer = self.feature_count / self.layer_count;
        let kept = if recompute {
            // Every layer's input, and the activations of the layer that is being recomputed.
            self.layer_count * self.hidden_size + one_layer
        } else {
            self.feature_count
        };
        // The gradients of one layer's activations come on top of what is kept.
        BYTES_PER_VALUE * tokens * (kept + one_layer)
    }

    /// The peak activation memory of a forward pass alone, which holds one layer's at a time.
    pub fn inference_activation_bytes(&self, tokens: usize) -> usize {
        BYTES_PER_VALUE * tokens * self.feature_count / self.layer_count
    }
}
