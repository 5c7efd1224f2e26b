//! Every tensor that a configuration implies, with its name and layout in both formats.

use fulmen_formats::{Importance, Reorder};

use crate::ModelConfig;
use crate::architectures::qwen3_5;
use crate::config::{AttentionConfig, Mixer};

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";

/// What turns a checkpoint's values into those that the forward pass uses, and that GGUF stores.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Conversion {
    #[default]
    None,
    PlusOne,
    NegativeExp,
}

/// One tensor of the text model.
#[derive(Clone, Debug, Default)]
pub struct TensorSpec {
    /// The checkpoint's name, without the text model's prefix.
    pub name: String,
    /// llama.cpp's name.
    pub gguf_name: String,
    /// In the checkpoint.
    pub shape: Vec<usize>,
    /// Takes the checkpoint's rows to GGUF's order.
    pub gguf_rows: Option<Reorder>,
    /// Takes the checkpoint's columns to GGUF's order.
    pub gguf_columns: Option<Reorder>,
    pub(crate) conversion: Conversion,
}

impl TensorSpec {
    /// GGUF drops the convolution's middle dimension.
    pub fn gguf_shape(&self) -> Vec<usize> {
        match self.shape[..] {
            [channels, 1, kernel] => vec![channels, kernel],
            _ => self.shape.clone(),
        }
    }

    /// Whether this is an embedding or a linear layer's weight. All other tensors stay in `f32`.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2
    }

    /// Its name in a checkpoint whose text model has this prefix.
    pub fn full_name(&self, prefix: &str) -> String {
        format!(
            "{}{}",
            if self.name == HEAD { "" } else { prefix },
            self.name
        )
    }

    /// What llama.cpp calls this tensor in any layer, such as `ffn_down`.
    pub fn kind(&self) -> &str {
        self.gguf_name
            .split('.')
            .nth(if self.layer().is_some() { 2 } else { 0 })
            .unwrap_or_default()
    }

    /// The index of its layer, if it is in one.
    pub fn layer(&self) -> Option<usize> {
        self.gguf_name
            .strip_prefix("blk.")?
            .split('.')
            .next()?
            .parse()
            .ok()
    }

    /// Its entry in an importance matrix, which may be that of a matrix that it is fused into.
    pub fn importance<'a>(&self, importance: &'a Importance) -> Option<&'a [f32]> {
        let fused = qwen3_5::FUSED
            .iter()
            .filter(|(_, parts)| parts.contains(&self.kind()));
        let names = fused.map(|(whole, _)| self.gguf_name.replace(self.kind(), whole));
        let mut names = [self.gguf_name.clone()].into_iter().chain(names);
        names
            .find_map(|name| importance.matrices.get(&name))
            .map(|entry| entry.sums.as_slice())
    }
}

/// Collects the tensors of one layer.
pub(crate) struct LayerPlan<'a> {
    pub hidden: usize,
    intermediate: usize,
    index: usize,
    specs: &'a mut Vec<TensorSpec>,
}

impl LayerPlan<'_> {
    /// Adds a tensor by its full names within the layer.
    pub fn tensor(&mut self, name: &str, gguf_name: &str, shape: &[usize]) -> &mut TensorSpec {
        let (name, gguf_name) = (
            format!("layers.{}.{name}", self.index),
            format!("blk.{}.{gguf_name}", self.index),
        );
        self.specs.push_mut(TensorSpec {
            name,
            gguf_name,
            shape: shape.into(),
            ..Default::default()
        })
    }

    /// Adds a tensor whose names both end in `.weight`.
    pub fn weight(&mut self, name: &str, gguf_name: &str, shape: &[usize]) -> &mut TensorSpec {
        self.tensor(
            &format!("{name}.weight"),
            &format!("{gguf_name}.weight"),
            shape,
        )
    }

    /// Adds the value and output projections, which all three architectures store alike.
    fn values_and_output(&mut self, attention: &AttentionConfig) {
        let (hidden, head_dim) = (self.hidden, attention.head_dim);
        if !attention.k_eq_v {
            self.weight(
                "self_attn.v_proj",
                "attn_v",
                &[attention.kv_heads * head_dim, hidden],
            );
        }
        self.weight(
            "self_attn.o_proj",
            "attn_output",
            &[hidden, attention.heads * head_dim],
        );
    }

    fn mlp(&mut self) {
        let (hidden, intermediate) = (self.hidden, self.intermediate);
        self.weight("mlp.gate_proj", "ffn_gate", &[intermediate, hidden]);
        self.weight("mlp.up_proj", "ffn_up", &[intermediate, hidden]);
        self.weight("mlp.down_proj", "ffn_down", &[hidden, intermediate]);
    }
}

impl ModelConfig {
    /// The text model's tensors.
    pub fn plan(&self) -> Vec<TensorSpec> {
        let family = self.architecture.family();
        let whole = |name: &str, gguf_name: &str, shape: &[usize]| TensorSpec {
            name: name.into(),
            gguf_name: gguf_name.into(),
            shape: shape.into(),
            ..Default::default()
        };
        let table = [self.vocab_size, self.hidden_size];
        let mut specs = vec![whole(EMBEDDING, "token_embd.weight", &table)];
        for (index, mixer) in self.layers.iter().enumerate() {
            let mut layer = LayerPlan {
                hidden: self.hidden_size,
                intermediate: self.intermediate_size,
                index,
                specs: &mut specs,
            };
            (family.plan_layer)(&mut layer, mixer);
            if let Mixer::Attention(attention) = mixer {
                layer.values_and_output(attention);
            }
            layer.mlp();
        }
        specs
            .push_mut(whole(
                "norm.weight",
                "output_norm.weight",
                &[self.hidden_size],
            ))
            .conversion = family.norms;
        if !self.tie_word_embeddings {
            specs.push(whole(HEAD, "output.weight", &table));
        }
        specs
    }
}
