//! A tensor's name, shape and layout in both formats: a transformers checkpoint and a GGUF file.
//!
//! The list of all the specs that a configuration implies is called the model's plan.

use fulmen_formats::{ImportanceMatrix, Reorder};

use crate::layer_config::AttentionConfig;

pub(crate) const EMBEDDING: &str = "embed_tokens.weight";
pub(crate) const HEAD: &str = "lm_head.weight";
pub(crate) const GGUF_EMBEDDING: &str = "token_embd.weight";
pub(crate) const GGUF_HEAD: &str = "output.weight";

/// How a checkpoint's value `x` becomes the value that the forward pass uses. GGUF files store the
/// converted value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Conversion {
    /// `x`
    #[default]
    None,
    /// `x + 1`, for norms whose gain is stored as an offset from one.
    PlusOne,
    /// `-exp(x)`, for Gated DeltaNet's `A_log`.
    NegativeExp,
}

/// One tensor of a model.
#[derive(Clone, Debug, Default)]
pub struct TensorSpec {
    /// The name in a checkpoint, without the text model's prefix.
    pub name: String,
    /// The name in a GGUF file.
    pub gguf_name: String,
    /// The shape in a checkpoint.
    pub shape: Vec<usize>,
    /// The permutation from the checkpoint's rows to GGUF's, if the two differ.
    pub gguf_rows: Option<Reorder>,
    /// The permutation from the checkpoint's columns to GGUF's, if the two differ.
    pub gguf_columns: Option<Reorder>,
    pub(crate) conversion: Conversion,
    /// The [`kind`](Self::kind) of the tensor that a GGUF file may fuse this one into.
    pub(crate) fused_kind: Option<&'static str>,
}

impl TensorSpec {
    /// A tensor that has the same values and layout in both formats.
    pub(crate) fn new(name: &str, gguf_name: &str, shape: &[usize]) -> Self {
        Self {
            name: name.into(),
            gguf_name: gguf_name.into(),
            shape: shape.into(),
            ..Default::default()
        }
    }

    /// The shape in a GGUF file, which drops a depthwise convolution's middle dimension.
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

    /// The name in a checkpoint whose text model has this prefix. The head has no prefix.
    pub fn full_name(&self, prefix: &str) -> String {
        if self.name == HEAD {
            return self.name.clone();
        }
        format!("{prefix}{}", self.name)
    }

    /// The GGUF name without its layer and suffix, such as `ffn_down` for `blk.3.ffn_down.weight`.
    pub fn kind(&self) -> &str {
        let position = if self.layer().is_some() { 2 } else { 0 };
        self.gguf_name.split('.').nth(position).unwrap_or_default()
    }

    /// The index of the tensor's layer, if it is in one.
    pub fn layer(&self) -> Option<usize> {
        gguf_block_index(&self.gguf_name)
    }

    /// The tensor's column weights in an importance matrix. Fused matrices have the same input, so
    /// the fused tensor's entry serves if this tensor has none.
    pub fn importance<'a>(&self, importance: &'a ImportanceMatrix) -> Option<&'a [f32]> {
        if let Some(entry) = importance.matrices.get(&self.gguf_name) {
            return Some(entry.sums.as_slice());
        }
        let fused_name = self.gguf_name.replace(self.kind(), self.fused_kind?);
        let entry = importance.matrices.get(&fused_name)?;
        Some(entry.sums.as_slice())
    }
}

/// The `N` of a GGUF tensor name that starts with `blk.N.`.
pub(crate) fn gguf_block_index(gguf_name: &str) -> Option<usize> {
    let rest = gguf_name.strip_prefix("blk.")?;
    rest.split('.').next()?.parse().ok()
}

/// Adds the tensors of one layer to a plan.
pub(crate) struct LayerPlan<'a> {
    pub hidden_size: usize,
    index: usize,
    specs: &'a mut Vec<TensorSpec>,
}

impl<'a> LayerPlan<'a> {
    pub fn new(index: usize, hidden_size: usize, specs: &'a mut Vec<TensorSpec>) -> Self {
        Self {
            hidden_size,
            index,
            specs,
        }
    }

    /// Adds a tensor by its whole names within the layer.
    pub fn tensor(&mut self, name: &str, gguf_name: &str, shape: &[usize]) -> &mut TensorSpec {
        let name = format!("layers.{}.{name}", self.index);
        let gguf_name = format!("blk.{}.{gguf_name}", self.index);
        self.specs
            .push_mut(TensorSpec::new(&name, &gguf_name, shape))
    }

    /// Adds a tensor, and appends `.weight` to both of its names.
    pub fn weight(&mut self, name: &str, gguf_name: &str, shape: &[usize]) -> &mut TensorSpec {
        self.tensor(
            &format!("{name}.weight"),
            &format!("{gguf_name}.weight"),
            shape,
        )
    }

    pub fn value_and_output_projections(&mut self, attention: &AttentionConfig) {
        let hidden = self.hidden_size;
        if !attention.k_eq_v {
            self.weight(
                "self_attn.v_proj",
                "attn_v",
                &[attention.kv_width(), hidden],
            );
        }
        self.weight(
            "self_attn.o_proj",
            "attn_output",
            &[hidden, attention.query_width()],
        );
    }

    pub fn mlp(&mut self, intermediate: usize) {
        let hidden = self.hidden_size;
        self.weight("mlp.gate_proj", "ffn_gate", &[intermediate, hidden]);
        self.weight("mlp.up_proj", "ffn_up", &[intermediate, hidden]);
        self.weight("mlp.down_proj", "ffn_down", &[hidden, intermediate]);
    }
}
