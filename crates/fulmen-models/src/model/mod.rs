//! The text model: embedding, layers, final norm and head.

mod training;

use std::cell::RefCell;

use burn::module::Module;
use burn::tensor::Tensor;

use fulmen_kernels::Ops;

use crate::architectures::gemma4::GemmaLayer;
use crate::architectures::llama::LlamaLayer;
use crate::architectures::qwen3_5::QwenLayer;
use crate::blocks::{Linear, Loader, RmsNorm, Table};
use crate::config::Mixer;
use crate::pass::LayerPass;
use crate::plan::{EMBEDDING, HEAD};
use crate::{Adapter, Architecture, Checkpoint, Input, State};
pub(crate) use training::Names;
pub use training::Parameters;

#[derive(Debug, Module)]
#[allow(
    clippy::large_enum_variant,
    reason = "all layers of a model are of one variant"
)]
enum Layer {
    Qwen3_5(QwenLayer),
    Gemma4(GemmaLayer),
    Llama(LlamaLayer),
}

impl Layer {
    fn linears(&mut self) -> Vec<&mut Linear> {
        match self {
            Self::Qwen3_5(layer) => layer.linears(),
            Self::Gemma4(layer) => layer.linears(),
            Self::Llama(layer) => layer.linears(),
        }
    }

    fn forward(&self, hidden: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        match self {
            Self::Qwen3_5(layer) => layer.forward(hidden, pass),
            Self::Gemma4(layer) => layer.forward(hidden, pass),
            Self::Llama(layer) => layer.forward(hidden, pass),
        }
    }
}

/// One forward pass, for training and serving, on any device.
#[derive(Debug, Module)]
pub struct TextModel {
    embed_tokens: Table,
    embed_scale: f32,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// `None` if it is tied to the embedding.
    lm_head: Option<Table>,
    softcap: Option<f32>,
    #[module(skip)]
    ops: Ops,
    /// Of the parameters that are being trained.
    #[module(skip)]
    names: Names,
}

impl TextModel {
    /// Builds the model on a device.
    pub fn load(checkpoint: &Checkpoint, ops: &Ops) -> Self {
        Self::build(checkpoint, ops, None)
    }

    fn build(checkpoint: &Checkpoint, ops: &Ops, trained: Option<&RefCell<Names>>) -> Self {
        let config = checkpoint.config();
        let loader = |prefix: String, ops| Loader {
            checkpoint,
            ops,
            prefix,
            trained,
        };
        let layers = config.layers.iter().enumerate().map(|(index, mixer)| {
            let loader = loader(format!("layers.{index}."), ops.of_layer(index));
            match (config.architecture, mixer) {
                (Architecture::Gemma4, Mixer::Attention(config)) => {
                    Layer::Gemma4(GemmaLayer::load(&loader, config))
                }
                (Architecture::Llama, Mixer::Attention(config)) => {
                    Layer::Llama(LlamaLayer::load(&loader, config))
                }
                (Architecture::Qwen3_5, _) | (_, Mixer::DeltaNet(_)) => {
                    Layer::Qwen3_5(QwenLayer::load(&loader, mixer))
                }
            }
        });
        Self {
            embed_tokens: Table::new(checkpoint.matrix(EMBEDDING)),
            embed_scale: if config.architecture == Architecture::Gemma4 {
                (config.hidden_size as f32).sqrt()
            } else {
                1.0
            },
            layers: layers.collect(),
            norm: loader(String::new(), ops).norm("norm"),
            lm_head: (!config.tie_word_embeddings).then(|| Table::new(checkpoint.matrix(HEAD))),
            softcap: config.final_logit_softcapping,
            ops: ops.clone(),
            names: Names::new(),
        }
    }

    /// The ops that the model runs on.
    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    /// Every linear layer, in a fixed order.
    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        self.layers.iter_mut().flat_map(Layer::linears)
    }

    /// Adds the adapter's side paths, which must have been checked against this model's checkpoint. The head's is never trained.
    pub fn attach(&mut self, adapter: &Adapter, trainable: bool) {
        let (scale, mut names, layers) = (
            adapter.config.scale(),
            Vec::new(),
            self.layers.iter_mut().enumerate(),
        );
        for (index, linear) in layers.flat_map(|(index, layer)| {
            layer
                .linears()
                .into_iter()
                .map(move |linear| (index, linear))
        }) {
            if let Some(pair) = adapter.pair(linear.name()) {
                linear.attach(pair, scale, self.ops.of_layer(index), trainable);
                let halves = linear
                    .lora_parameters()
                    .into_iter()
                    .flatten()
                    .zip(["lora_A", "lora_B"]);
                names.extend(halves.map(|(parameter, half)| {
                    (parameter.id, format!("{}.{half}.weight", linear.name()))
                }));
            }
        }
        self.names.extend(names.into_iter().filter(|_| trainable));
        adapter
            .pair(Adapter::HEAD)
            .into_iter()
            .for_each(|pair| self.own_head().attach(pair, scale));
    }

    fn own_head(&mut self) -> &mut Table {
        self.lm_head
            .get_or_insert_with(|| self.embed_tokens.clone())
    }

    /// Returns `[tokens, hidden]`.
    pub fn embed(&self, token_ids: &[u32]) -> Tensor<2> {
        self.ops.scale(
            self.embed_tokens.rows(token_ids, &self.ops),
            self.embed_scale,
        )
    }

    /// The final hidden states of `input.outputs`: `[outputs, hidden]`.
    pub fn forward(&self, input: Input) -> Tensor<2> {
        self.run(input, None)
    }

    /// As [`forward`](Self::forward), and also the state from which later passes can continue the tree's trunk.
    pub fn remember(&self, input: Input) -> (Tensor<2>, State) {
        let mut state = State(Vec::new());
        (self.run(input, Some(&mut state)), state)
    }

    fn run(&self, mut input: Input, mut state: Option<&mut State>) -> Tensor<2> {
        let mut carried = input
            .carried
            .take()
            .into_iter()
            .flat_map(|carried| carried.0);
        let mut pass = LayerPass::new(&self.ops, &input);
        let mut hidden = input.embeddings.clone();
        for (index, layer) in self.layers.iter().enumerate() {
            if index + 1 == self.layers.len() {
                pass.narrow_to(input.outputs);
            }
            pass.carried = carried.next();
            hidden = layer.forward(pass.enter(self.ops.of_layer(index), hidden), &mut pass);
            if let Some(state) = &mut state {
                state.0.extend(pass.state.take());
            }
        }
        self.norm.forward(self.ops.hold(hidden), &self.ops)
    }

    /// The logits of the given tokens alone, after any soft cap.
    ///
    /// # Shapes
    /// - `hidden`: `[outputs, hidden]`; returns `[outputs, token_ids.len()]`
    pub fn logits(&self, hidden: Tensor<2>, token_ids: &[u32]) -> Tensor<2> {
        self.capped(
            self.ops
                .exact_product(hidden, self.head().rows(token_ids, &self.ops)),
        )
    }

    /// The same for every token of the vocabulary.
    pub fn all_logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        self.capped(self.head().project(hidden, &self.ops))
    }

    fn head(&self) -> &Table {
        self.lm_head.as_ref().unwrap_or(&self.embed_tokens)
    }

    fn capped(&self, logits: Tensor<2>) -> Tensor<2> {
        match self.softcap {
            Some(cap) => self.ops.soft_cap(logits, cap),
            None => logits,
        }
    }
}
