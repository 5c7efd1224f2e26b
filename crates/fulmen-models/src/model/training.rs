//! Training a [`TextModel`]: choosing its trainable parameters, computing their gradients, and
//! turning the trained values into a checkpoint.
//!
//! A *row* here is one token's row of the embedding or of the output head.

use std::cell::RefCell;

use burn::module::Module;
use burn::tensor::{Gradients, Tensor};
use fulmen_kernels::{Ops, to_vec};

use super::parameters::{
    GradientAccumulator, MatrixNameCollector, Parameters, ValueCollector, ValueReplacer,
};
use super::text_model::TextModel;
use crate::architectures::DecoderLayer;
use crate::checkpoint::Checkpoint;
use crate::layer_context::{ForwardInput, LayerContext};
use crate::tensor_spec::{EMBEDDING, HEAD};

impl TextModel {
    /// Builds the model for full fine-tuning.
    ///
    /// Of the embedding, only the rows of `token_ids` are trainable, and of the head only the rows
    /// of `label_ids`. No other row would get a gradient.
    pub fn load_trainable(
        checkpoint: &Checkpoint,
        ops: &Ops,
        token_ids: &[u32],
        label_ids: &[u32],
    ) -> Self {
        let names = RefCell::default();
        let mut model = Self::build(checkpoint, ops, Some(&names));
        model.trainable_names = names.into_inner();

        let is_tied = model.lm_head.is_none();
        let mut embedding_ids = token_ids.to_vec();
        if is_tied {
            embedding_ids.extend_from_slice(label_ids);
        }
        let parameter_id = model.embed_tokens.make_rows_trainable(embedding_ids, ops);
        model.trainable_names.insert(parameter_id, EMBEDDING.into());
        if !is_tied {
            model.train_head_rows(label_ids);
        }
        model
    }

    /// Makes these rows of the head trainable. This unties the head from the embedding.
    pub fn train_head_rows(&mut self, label_ids: &[u32]) {
        let ops = self.ops.clone();
        let parameter_id = self
            .untied_head()
            .make_rows_trainable(label_ids.to_vec(), &ops);
        self.trainable_names.insert(parameter_id, HEAD.into());
    }

    /// For each trainable row of the head, its token and what training has added to the row.
    pub fn head_changes(&self) -> Vec<(usize, Vec<f32>)> {
        match &self.lm_head {
            Some(head) => head.trained_deltas(),
            None => Vec::new(),
        }
    }

    /// The current values of the trainable parameters.
    pub fn parameters(&self) -> Parameters {
        let mut collector = ValueCollector {
            names: &self.trainable_names,
            values: Parameters::new(),
        };
        self.visit(&mut collector);
        collector.values
    }

    /// The names of the trainable parameters that are matrices.
    pub fn matrix_names(&self) -> Vec<String> {
        let mut collector = MatrixNameCollector {
            names: &self.trainable_names,
            matrix_names: Vec::new(),
        };
        self.visit(&mut collector);
        collector.matrix_names
    }

    /// The model with new values for all of its [`parameters`](Self::parameters).
    pub fn with_parameters(self, values: &Parameters) -> Self {
        let names = self.trainable_names.clone();
        let ops = self.ops.clone();
        self.map(&mut ValueReplacer {
            names: &names,
            values,
            ops: &ops,
        })
    }

    /// The model with its current values, for passes that need no gradient.
    pub fn frozen(&self) -> Self {
        // Burn's `valid` ("for validation") gives a copy of a module without autodiff.
        self.valid()
    }

    /// `base` with the weights of this model, which came from
    /// [`load_trainable`](Self::load_trainable).
    pub fn to_checkpoint(&self, base: &Checkpoint) -> Checkpoint {
        let trained = self.parameters().into_iter().map(|(name, parameter)| {
            let values = match name.as_str() {
                EMBEDDING => add_row_deltas(base.values(&name), self.embed_tokens.trained_deltas()),
                HEAD => add_row_deltas(base.values(&name), self.head_changes()),
                _ => to_vec(parameter),
            };
            (name, values)
        });
        base.with_trained_values(trained)
    }

    /// Runs the backward pass of `loss`, and adds the parameters' gradients to `sums`.
    pub fn add_gradients(&self, loss: Tensor<1>, sums: &mut Parameters) {
        self.accumulate(loss.backward(), sums);
    }

    /// Runs the forward and backward pass with gradient checkpointing, and adds the parameters'
    /// gradients to `sums`. `loss` takes the final hidden states.
    ///
    /// The forward pass keeps only each layer's input, and the backward pass runs each layer again.
    /// Each autodiff graph thus covers one layer, and never spans two devices.
    pub fn add_gradients_by_layer(
        &self,
        input: ForwardInput,
        loss: impl FnOnce(Tensor<2>) -> Tensor<1>,
        sums: &mut Parameters,
    ) {
        let frozen_layers = self.layers.valid();
        let mut layer_inputs = Vec::with_capacity(frozen_layers.len());
        let mut hidden = input.embeddings.clone().without_autodiff();
        for (index, layer) in frozen_layers.iter().enumerate() {
            let layer_input = self.ops.for_layer(index).to_device(hidden);
            hidden = self.run_one_layer(layer, index, layer_input.clone(), &input);
            layer_inputs.push(layer_input);
        }

        let last_hidden = self.ops.to_device(hidden).autodiff().require_grad();
        let loss = loss(self.norm.forward(last_hidden.clone(), &self.ops));
        let mut grad_hidden = self.backward_to_leaf(loss, last_hidden, sums);

        for (index, layer_input) in layer_inputs.into_iter().enumerate().rev() {
            let ops = self.ops.for_layer(index);
            let layer_input = layer_input.autodiff().require_grad();
            let grad_output = ops.to_device(grad_hidden);
            let output =
                self.run_one_layer(&self.layers[index], index, layer_input.clone(), &input);
            // `sum(output * grad_output)` has the same gradients as the loss has through `output`.
            let surrogate_loss = ops.sum(output * grad_output);
            grad_hidden = self.backward_to_leaf(surrogate_loss, layer_input, sums);
        }

        if input.embeddings.is_autodiff() {
            let surrogate_loss = self
                .ops
                .sum(input.embeddings * self.ops.to_device(grad_hidden));
            self.add_gradients(surrogate_loss, sums);
        }
    }

    /// Runs `layer` as the model's layer number `index`, on `hidden`, which must be on that layer's
    /// device.
    fn run_one_layer(
        &self,
        layer: &DecoderLayer,
        index: usize,
        hidden: Tensor<2>,
        input: &ForwardInput,
    ) -> Tensor<2> {
        let mut context = LayerContext::new(self.ops.for_layer(index), input);
        if index + 1 == self.layers.len() {
            context.restrict_outputs(input.outputs);
        }
        context.past_cache = input
            .cache
            .as_ref()
            .map(|cache| cache.layers[index].clone());
        let output = layer.forward(hidden.into(), &mut context);
        context.ops.sum_residual(output)
    }

    /// Like [`add_gradients`](Self::add_gradients), but also returns the gradient of `leaf`.
    fn backward_to_leaf(
        &self,
        loss: Tensor<1>,
        leaf: Tensor<2>,
        sums: &mut Parameters,
    ) -> Tensor<2> {
        let mut gradients = loss.backward();
        let grad_leaf = leaf
            .grad_remove(&mut gradients)
            .expect("the loss depends on the leaf");
        self.accumulate(gradients, sums);
        grad_leaf
    }

    fn accumulate(&self, gradients: Gradients, sums: &mut Parameters) {
        self.visit(&mut GradientAccumulator {
            names: &self.trainable_names,
            gradients,
            sums,
        });
    }
}

/// Adds each delta to its row of the flattened matrix `values`.
fn add_row_deltas(mut values: Vec<f32>, deltas: Vec<(usize, Vec<f32>)>) -> Vec<f32> {
    for (row, row_delta) in deltas {
        let row_start = row * row_delta.len();
        for (value, delta) in values[row_start..].iter_mut().zip(row_delta) {
            *value += delta;
        }
    }
    values
}
