//! The usual decoder layer, which Llama and Qwen share.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet. In shapes, `outputs` counts the tokens whose results are wanted. That is every token,
//! except in the model's last layer.

use burn::module::Module;
use fulmen_kernels::{Activation, Residual};

use super::attention::{Attention, AttentionStyle};
use super::delta_net::GatedDeltaNet;
use super::linear::Linear;
use super::loader::WeightLoader;
use super::mlp::Mlp;
use super::rms_norm::RmsNorm;
use crate::layer_config::MixerConfig;
use crate::layer_context::LayerContext;

#[derive(Debug, Module)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one per layer, and Burn has no boxed module"
)]
enum TokenMixer {
    SelfAttn(Attention),
    LinearAttn(GatedDeltaNet),
}

/// A token mixer and then a SwiGLU MLP, each with a norm before it and a residual connection.
#[derive(Debug, Module)]
pub(crate) struct PreNormLayer {
    input_layernorm: RmsNorm,
    mixer: TokenMixer,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

impl PreNormLayer {
    /// `style` applies if the layer's mixer is attention.
    pub fn load(loader: &WeightLoader, mixer: &MixerConfig, style: AttentionStyle) -> Self {
        Self {
            input_layernorm: loader.norm("input_layernorm"),
            mixer: match mixer {
                MixerConfig::Attention(config) => {
                    TokenMixer::SelfAttn(Attention::load(loader, config, style))
                }
                MixerConfig::DeltaNet(config) => {
                    TokenMixer::LinearAttn(GatedDeltaNet::load(loader, *config))
                }
            },
            post_attention_layernorm: loader.norm("post_attention_layernorm"),
            mlp: Mlp::load(loader, Activation::Silu),
        }
    }

    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, hidden: Residual, context: &mut LayerContext) -> Residual {
        let ops = context.ops;
        let format = match &self.mixer {
            TokenMixer::SelfAttn(attention) => attention.input_format(),
            TokenMixer::LinearAttn(delta_net) => delta_net.input_format(),
        };
        let (hidden, normed) = ops.add_and_norm(hidden, &self.input_layernorm.val(), format);
        let mixed = match &self.mixer {
            TokenMixer::SelfAttn(attention) => attention.forward(normed, context),
            TokenMixer::LinearAttn(delta_net) => delta_net.forward(normed, context),
        };
        let hidden = Residual::new(context.select_outputs(hidden), mixed);

        let norm = self.post_attention_layernorm.val();
        let (hidden, normed) = ops.add_and_norm(hidden, &norm, self.mlp.input_format());
        Residual::new(hidden, self.mlp.forward(normed, ops))
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        let mut linears = match &mut self.mixer {
            TokenMixer::SelfAttn(attention) => attention.linears(),
            TokenMixer::LinearAttn(delta_net) => delta_net.linears(),
        };
        linears.extend(self.mlp.linears());
        linears
    }
}
