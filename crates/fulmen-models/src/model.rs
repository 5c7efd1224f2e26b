//! The text model: embedding, layers, final norm and head.

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_formats::Matrix;
use fulmen_kernels::Ops;

use crate::architectures::gemma4::GemmaLayer;
use crate::architectures::llama::LlamaLayer;
use crate::architectures::qwen3_5::QwenLayer;
use crate::blocks::{Linear, Loader, RmsNorm};
use crate::config::Mixer;
use crate::pass::LayerPass;
use crate::plan::{EMBEDDING, HEAD};
use crate::{Adapter, Architecture, Checkpoint, Input, State};

#[derive(Debug, Module)]
#[allow(clippy::large_enum_variant, reason = "all layers of a model are of one variant")]
enum Layer {
    Qwen3_5(QwenLayer),
    Gemma4(GemmaLayer),
    Llama(LlamaLayer),
}

/// One forward pass, for training and serving, on any device.
///
/// The embedding and the head stay in their file: a decision reads only a few of their rows.
#[derive(Debug, Module)]
pub struct TextModel {
    #[module(skip)]
    embed_tokens: Matrix,
    embed_scale: f32,
    layers: Vec<Layer>,
    norm: RmsNorm,
    #[module(skip)]
    lm_head: Matrix,
    softcap: Option<f32>,
    #[module(skip)]
    ops: Ops,
}

impl TextModel {
    /// Builds the model on a device.
    pub fn load(checkpoint: &Checkpoint, ops: &Ops) -> Self {
        let config = checkpoint.config();
        let loader = |prefix: String| Loader { checkpoint, ops, prefix };
        let layers = config.layers.iter().enumerate().map(|(index, mixer)| {
            let loader = loader(format!("layers.{index}."));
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
            embed_tokens: checkpoint.matrix(EMBEDDING).clone(),
            embed_scale: if config.architecture == Architecture::Gemma4 {
                (config.hidden_size as f32).sqrt()
            } else {
                1.0
            },
            layers: layers.collect(),
            norm: loader(String::new()).norm("norm"),
            lm_head: checkpoint.matrix(if config.tie_word_embeddings { EMBEDDING } else { HEAD }).clone(),
            softcap: config.final_logit_softcapping,
            ops: ops.clone(),
        }
    }

    /// The ops that the model runs on.
    pub fn ops(&self) -> &Ops {
        &self.ops
    }

    /// Every linear layer, in a fixed order.
    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        self.layers.iter_mut().flat_map(|layer| match layer {
            Layer::Qwen3_5(layer) => layer.linears(),
            Layer::Gemma4(layer) => layer.linears(),
            Layer::Llama(layer) => layer.linears(),
        })
    }

    /// Adds the adapter's side paths, which must have been checked against this model's checkpoint.
    pub fn attach(&mut self, adapter: &Adapter, trainable: bool) {
        let ops = self.ops.clone();
        for linear in self.linears() {
            if let Some(pair) = adapter.pair(linear.name()) {
                linear.attach(pair, adapter.config.scale(), &ops, trainable);
            }
        }
    }

    /// Returns `[tokens, hidden]`.
    pub fn embed(&self, token_ids: &[u32]) -> Tensor<2> {
        self.rows(&self.embed_tokens, token_ids) * self.embed_scale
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

    fn run(&self, input: Input, mut state: Option<&mut State>) -> Tensor<2> {
        let mut pass = LayerPass::new(&self.ops, input.tree, &input.positions, input.two_way);
        let mut hidden = input.embeddings;
        for (index, layer) in self.layers.iter().enumerate() {
            if index + 1 == self.layers.len() {
                pass.narrow_to(input.outputs);
            }
            pass.carried = input.carried.map(|carried| &carried.0[index]);
            hidden = match layer {
                Layer::Qwen3_5(layer) => layer.forward(hidden, &mut pass),
                Layer::Gemma4(layer) => layer.forward(hidden, &mut pass),
                Layer::Llama(layer) => layer.forward(hidden, &mut pass),
            };
            if let Some(state) = &mut state {
                state.0.extend(pass.state.take());
            }
        }
        self.norm.forward(hidden, &self.ops)
    }

    /// The logits of the given tokens alone, after any soft cap.
    ///
    /// # Shapes
    /// - `hidden`: `[outputs, hidden]`; returns `[outputs, token_ids.len()]`
    pub fn logits(&self, hidden: Tensor<2>, token_ids: &[u32]) -> Tensor<2> {
        let logits = hidden.matmul(self.rows(&self.lm_head, token_ids).transpose());
        match self.softcap {
            Some(cap) => (logits / cap).tanh() * cap,
            None => logits,
        }
    }

    fn rows(&self, table: &Matrix, token_ids: &[u32]) -> Tensor<2> {
        self.ops
            .tensor(table.gather(token_ids.iter().map(|&id| id as usize)), [token_ids.len(), table.dims()[1]])
    }
}
