//! The text model: embedding, decoder layers, final norm and head.
//!
//! In shapes, `outputs` counts the tokens whose results are wanted, and a *row* is one token's row
//! of a tensor. A *token tree* packs sequences into one forward pass, with each shared prefix
//! stored once. Its *trunk* is its first branch, from whose end a later pass can continue.

use std::cell::RefCell;
use std::convert::Infallible;

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_kernels::{Ops, Residual};

use crate::adapter::Adapter;
use crate::architectures::DecoderLayer;
use crate::blocks::{EmbeddingTable, Linear, ParameterNames, RmsNorm, WeightLoader};
use crate::cache::ModelCache;
use crate::checkpoint::Checkpoint;
use crate::layer_context::{ForwardInput, LayerContext};
use crate::tensor_spec::{EMBEDDING, HEAD};

/// A decoder-only language model. Training and serving use the same forward pass, on any device.
#[derive(Debug, Module)]
pub struct TextModel {
    pub(super) embed_tokens: EmbeddingTable,
    embed_scale: f32,
    pub(super) layers: Vec<DecoderLayer>,
    pub(super) norm: RmsNorm,
    /// `None` if the head is tied to the embedding.
    pub(super) lm_head: Option<EmbeddingTable>,
    softcap: Option<f32>,
    #[module(skip)]
    pub(super) ops: Ops,
    #[module(skip)]
    pub(super) trainable_names: ParameterNames,
}

impl TextModel {
    /// Builds the model on a device, with frozen weights.
    pub fn load(checkpoint: &Checkpoint, ops: &Ops) -> Self {
        Self::build(checkpoint, ops, None)
    }

    /// With `trainable_names`, the layers' and the final norm's weights are trainable, and their
    /// names are added to that map.
    pub(super) fn build(
        checkpoint: &Checkpoint,
        ops: &Ops,
        trainable_names: Option<&RefCell<ParameterNames>>,
    ) -> Self {
        let config = checkpoint.config();
        let tensors = checkpoint.store();
        let root_loader = WeightLoader {
            tensors,
            ops,
            prefix: String::new(),
            rms_norm_eps: config.rms_norm_eps,
            trainable_names,
        };
        let mut layers = Vec::with_capacity(config.layers.len());
        for (index, mixer) in config.layers.iter().enumerate() {
            let loader = WeightLoader {
                ops: ops.for_layer(index),
                prefix: format!("layers.{index}."),
                ..root_loader
            };
            layers.push(DecoderLayer::load(config.architecture, &loader, mixer));
        }
        let family = config.architecture.family();
        Self {
            embed_tokens: EmbeddingTable::new(tensors.matrix(EMBEDDING)),
            embed_scale: family.embedding_scale.factor(config.hidden_size),
            layers,
            norm: root_loader.norm("norm"),
            lm_head: (!config.tie_word_embeddings)
                .then(|| EmbeddingTable::new(tensors.matrix(HEAD))),
            softcap: config.final_logit_softcapping,
            ops: ops.clone(),
            trainable_names: ParameterNames::new(),
        }
    }

    /// The ops that the model runs on.
    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    /// Every linear layer, in a fixed order.
    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        self.layers.iter_mut().flat_map(DecoderLayer::linears)
    }

    /// Takes the embedding and the head from another checkpoint of the same shape.
    pub fn load_token_matrices(&mut self, checkpoint: &Checkpoint) {
        let table = |name| EmbeddingTable::new(checkpoint.store().matrix(name));
        self.embed_tokens = table(EMBEDDING);
        self.lm_head = (!checkpoint.config().tie_word_embeddings).then(|| table(HEAD));
    }

    /// Adds the LoRA branches of an adapter that has been checked against this model's checkpoint.
    /// A branch on the head is never trainable.
    pub fn attach(&mut self, adapter: &Adapter, trainable: bool) {
        for (index, layer) in self.layers.iter_mut().enumerate() {
            for linear in layer.linears() {
                let Some((pair, scale)) = adapter.scaled_pair(linear.name()) else {
                    continue;
                };
                linear.attach_lora(pair, scale, self.ops.for_layer(index), trainable);
                if trainable {
                    self.trainable_names.extend(linear.lora_parameter_names());
                }
            }
        }
        if let Some((pair, scale)) = adapter.scaled_pair(Adapter::HEAD) {
            self.untied_head().attach_lora(pair, scale);
        }
    }

    /// The head, for changing it. A tied head first becomes a copy of the embedding.
    pub(super) fn untied_head(&mut self) -> &mut EmbeddingTable {
        self.lm_head
            .get_or_insert_with(|| self.embed_tokens.clone())
    }

    /// Looks up the tokens' embeddings. Returns `[tokens, hidden]`.
    pub fn embed(&self, token_ids: &[u32]) -> Tensor<2> {
        let rows = self.embed_tokens.rows(token_ids, &self.ops);
        if self.embed_scale == 1.0 {
            return rows;
        }
        self.ops.scale(rows, self.embed_scale)
    }

    /// Returns the final hidden states of the rows `input.outputs`, `[outputs, hidden]`.
    pub fn forward(&self, input: ForwardInput) -> Tensor<2> {
        let Ok(hidden) = self.run_layers::<Infallible>(input, &mut [], &mut |_| Ok(()));
        hidden
    }

    /// Like [`forward`](Self::forward), but a layer at a time. `before_layer` gets each layer's
    /// index, and may run other passes, or end this one with an error.
    pub fn forward_in_steps<E>(
        &self,
        input: ForwardInput,
        before_layer: &mut dyn FnMut(usize) -> Result<(), E>,
    ) -> Result<Tensor<2>, E> {
        self.run_layers(input, &mut [], before_layer)
    }

    /// Like [`forward_in_steps`](Self::forward_in_steps), but also returns the caches from which
    /// later passes can continue each of the token tree's saved branches.
    pub fn prefill<E>(
        &self,
        input: ForwardInput,
        before_layer: &mut dyn FnMut(usize) -> Result<(), E>,
    ) -> Result<(Tensor<2>, Vec<ModelCache>), E> {
        let empty_cache = ModelCache { layers: Vec::new() };
        let mut caches = vec![empty_cache; input.tree.saved_branches().count()];
        let hidden = self.run_layers(input, &mut caches, before_layer)?;
        Ok((hidden, caches))
    }

    /// How many decoder layers the model has.
    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    fn run_layers<E>(
        &self,
        mut input: ForwardInput,
        new_caches: &mut [ModelCache],
        before_layer: &mut dyn FnMut(usize) -> Result<(), E>,
    ) -> Result<Tensor<2>, E> {
        let mut past_caches = match input.cache.take() {
            Some(cache) => cache.layers.into_iter(),
            None => Vec::new().into_iter(),
        };
        let mut context = LayerContext::new(&self.ops, &input);
        let mut hidden = Residual::from(input.embeddings.clone());
        for (index, layer) in self.layers.iter().enumerate() {
            before_layer(index)?;
            // Nothing attends to the last layer's output, so only the wanted rows are computed.
            if index + 1 == self.layers.len() {
                context.restrict_outputs(input.outputs);
            }
            context.past_cache = past_caches.next();
            hidden = context.enter_layer(self.ops.for_layer(index), hidden);
            hidden = layer.forward(hidden, &mut context);
            for (cache, layer_cache) in new_caches.iter_mut().zip(context.new_caches.drain(..)) {
                cache.layers.push(layer_cache);
            }
        }
        let hidden = context.ops.sum_residual(hidden);
        Ok(self.norm.forward(self.ops.to_device(hidden), &self.ops))
    }

    /// The logits of the given tokens alone, after any soft cap (Gemma's `cap · tanh(logit /
    /// cap)`). Takes `[outputs, hidden]` and returns `[outputs, token_ids.len()]`.
    pub fn logits(&self, hidden: Tensor<2>, token_ids: &[u32]) -> Tensor<2> {
        let head_rows = self.head().rows(token_ids, &self.ops);
        self.apply_softcap(self.ops.linear_f32(hidden, head_rows))
    }

    /// The logits of every token, after any soft cap. Takes `[outputs, hidden]` and returns
    /// `[outputs, vocabulary]`.
    pub fn all_logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        self.apply_softcap(self.head().project(hidden, &self.ops))
    }

    fn head(&self) -> &EmbeddingTable {
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens)
    }

    fn apply_softcap(&self, logits: Tensor<2>) -> Tensor<2> {
        match self.softcap {
            Some(cap) => self.ops.soft_cap(logits, cap),
            None => logits,
        }
    }
}
