//! The arguments of ops that every backend's kernels take in the same form.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;

/// An element-wise activation function.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Activation {
    /// `x · sigmoid(x)`
    Silu,
    /// GELU's tanh approximation.
    GeluTanh,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
}

impl Activation {
    /// The tanh GELU is computed as `x · sigmoid(GELU_LINEAR · x + GELU_CUBIC · x³)`. That equals
    /// the usual formula, because `(1 + tanh u) / 2 = sigmoid(2u)`.
    pub(crate) const GELU_LINEAR: f32 = FRAC_2_SQRT_PI * SQRT_2;
    /// 0.044715 is the coefficient of `x³` in the usual formula.
    pub(crate) const GELU_CUBIC: f32 = Self::GELU_LINEAR * 0.044715;
}

/// The angles of the rotary position embedding (RoPE), for each token.
///
/// Within a head, each dimension `i < pairs` is rotated together with dimension
/// `i + partner_offset`. Any other dimensions pass through unchanged.
#[derive(Clone, Debug)]
pub struct RotaryAngles {
    /// `[tokens, pairs]`
    pub cos: Tensor<2>,
    /// `[tokens, pairs]`
    pub sin: Tensor<2>,
    /// The distance between the two dimensions of a pair: at least `pairs`, and at most half of
    /// `head_dim`.
    pub partner_offset: usize,
}

/// The inputs of the gated delta rule. Consecutive value heads share a key head.
#[derive(Clone, Debug)]
pub struct DeltaRuleInputs {
    /// `[tokens, key_heads × key_dim]`
    pub query: Tensor<2>,
    /// `[tokens, key_heads × key_dim]`
    pub key: Tensor<2>,
    /// `[tokens, value_heads × value_dim]`
    pub value: Tensor<2>,
    /// `g`, the logarithm of the state's decay at each token, so at most 0: `[tokens, value_heads]`
    pub log_decay: Tensor<2>,
    /// `β`, how strongly each token updates the state: `[tokens, value_heads]`
    pub beta: Tensor<2>,
}

/// A part of an attention mask: consecutive queries of one branch of the token tree, and the keys
/// that any of those queries attends to.
#[derive(Debug)]
pub(crate) struct QueryBlock {
    /// The block's rows of the query tensor.
    pub queries: Range<usize>,
    /// For each query, the part of [`keys`](Self::keys) that the query attends to.
    pub visible: Vec<Range<usize>>,
    /// The rows of the key tensor that the whole branch attends to, in sequence order. All blocks
    /// of a branch share one list, or a mask would grow with the square of the sequence's length.
    pub branch_keys: Arc<[usize]>,
    /// The part of `branch_keys` that this block attends to.
    pub span: Range<usize>,
}

impl QueryBlock {
    /// Whether two blocks belong to the same branch, and so have the same `branch_keys`.
    #[cfg(feature = "gpu")]
    pub fn shares_keys(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.branch_keys, &other.branch_keys)
    }

    /// The rows of the key tensor that this block attends to, in sequence order.
    pub fn keys(&self) -> &[usize] {
        &self.branch_keys[self.span.clone()]
    }
}
