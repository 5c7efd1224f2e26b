//! Grouped-query attention with RoPE and a KV cache.
//!
//! In shapes, `outputs` counts the tokens whose results are wanted. That is every token, except in
//! the model's last layer.

use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, Ops};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::rms_norm::RmsNorm;
use crate::cache::LayerCache;
use crate::layer_config::AttentionConfig;
use crate::layer_context::LayerContext;

/// The ways in which attention differs between architectures.
#[derive(Clone, Copy)]
pub(crate) struct AttentionStyle {
    /// Whether each query head and key head goes through an RMS norm before RoPE.
    pub qk_norm: bool,
    /// Whether each value head goes through an RMS norm that has no weight.
    pub v_norm: bool,
    /// Whether the scores are divided by `sqrt(head_dim)`.
    pub scales_scores: bool,
    /// Whether `q_proj` also computes a sigmoid gate for each head's output.
    pub output_gate: bool,
}

#[derive(Debug, Module)]
pub(crate) struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    /// `None` if the values come from `k_proj`.
    v_proj: Option<Linear>,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    v_norm: Option<RmsNorm>,
    /// The factor on the scores.
    scale: f32,
    output_gate: bool,
    #[module(skip)]
    config: AttentionConfig,
}

impl Attention {
    pub fn load(loader: &WeightLoader, config: &AttentionConfig, style: AttentionStyle) -> Self {
        let scale = if style.scales_scores {
            (config.head_dim as f32).sqrt().recip()
        } else {
            1.0
        };
        Self {
            q_proj: loader.linear("self_attn.q_proj"),
            k_proj: loader.linear("self_attn.k_proj"),
            v_proj: (!config.k_eq_v).then(|| loader.linear("self_attn.v_proj")),
            o_proj: loader.linear("self_attn.o_proj"),
            q_norm: style.qk_norm.then(|| loader.norm("self_attn.q_norm")),
            k_norm: style.qk_norm.then(|| loader.norm("self_attn.k_norm")),
            v_norm: style
                .v_norm
                .then(|| loader.constant_norm(config.head_dim, 1.0, loader.rms_norm_eps)),
            scale,
            output_gate: style.output_gate,
            config: config.clone(),
        }
    }

    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, input: Tensor<2>, context: &mut LayerContext) -> Tensor<2> {
        let ops = context.ops;
        let head_dim = self.config.head_dim;
        let tables = context.rope_and_mask(&self.config);

        let key = self.k_proj.forward(input.clone(), ops);
        let value = match &self.v_proj {
            Some(v_proj) => v_proj.forward(input.clone(), ops),
            None => key.clone(),
        };
        let value = apply_optional_norm(&self.v_norm, value, ops);
        let key = apply_optional_norm(&self.k_norm, key, ops);
        let key = ops.rotary(key, head_dim, &tables.key_rotation);
        let (key, value) = self.update_kv_cache(key, value, context);

        let projected = self.q_proj.forward(context.select_outputs(input), ops);
        let (query, gate) = self.split_query_and_gate(projected);
        let query = apply_optional_norm(&self.q_norm, query, ops);
        let query = ops.rotary(query, head_dim, &tables.query_rotation);

        let mut attended = ops.attention([query, key, value], head_dim, self.scale, &tables.mask);
        if let Some(gate) = gate {
            attended = ops.gated(Activation::Sigmoid, gate, attended);
        }
        self.o_proj.forward(attended, ops)
    }

    /// Appends this pass's keys and values to the cached ones, and returns all of them.
    ///
    /// The layer's new cache ends with the trunk (the first branch of the pass's token tree), as a
    /// later pass continues from there.
    fn update_kv_cache(
        &self,
        key: Tensor<2>,
        value: Tensor<2>,
        context: &mut LayerContext,
    ) -> (Tensor<2>, Tensor<2>) {
        let (past_keys, past_values) = match context.past_cache.take() {
            Some(LayerCache::Attention { keys, values }) => (Some(keys), Some(values)),
            _ => (None, None),
        };
        // A sliding-window layer reserves no room. It keeps only its window, so the amount that it
        // copies does not grow with the prompt.
        let capacity = match self.config.sliding_window {
            Some(_) => 0,
            None => context.planned_tokens,
        };
        let keys = context.ops.append_kv(past_keys, key, capacity);
        let values = context.ops.append_kv(past_values, value, capacity);

        let past_rows = keys.tensor().dims()[0] - context.tree.rows();
        let trunk_end = past_rows + context.tree.trunk().rows.end;
        let kept_rows = match self.config.sliding_window {
            Some(window) => trunk_end.min(window),
            None => trunk_end,
        };
        context.new_cache = Some(LayerCache::Attention {
            keys: keys.narrow(trunk_end - kept_rows, kept_rows),
            values: values.narrow(trunk_end - kept_rows, kept_rows),
        });
        (keys.tensor(), values.tensor())
    }

    /// Splits `q_proj`'s output into the query and the gate, each `[outputs, heads * head_dim]`.
    /// With an output gate, each head's query is followed by that head's gate.
    fn split_query_and_gate(&self, projected: Tensor<2>) -> (Tensor<2>, Option<Tensor<2>>) {
        if !self.output_gate {
            return (projected, None);
        }
        let [rows, _] = projected.dims();
        let heads = self.config.heads;
        let head_dim = self.config.head_dim;
        let flat_shape = [rows, heads * head_dim];
        let by_head = projected.reshape([rows, heads, 2 * head_dim]);
        let query = by_head.clone().narrow(2, 0, head_dim).reshape(flat_shape);
        let gate = by_head.narrow(2, head_dim, head_dim).reshape(flat_shape);
        (query, Some(gate))
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        let mut linears = vec![&mut self.q_proj, &mut self.k_proj];
        if let Some(v_proj) = &mut self.v_proj {
            linears.push(v_proj);
        }
        linears.push(&mut self.o_proj);
        linears
    }
}

fn apply_optional_norm(norm: &Option<RmsNorm>, heads: Tensor<2>, ops: &Ops) -> Tensor<2> {
    match norm {
        Some(norm) => norm.forward(heads, ops),
        None => heads,
    }
}
