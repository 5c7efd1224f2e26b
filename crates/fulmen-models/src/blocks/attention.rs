//! Grouped-query attention with RoPE and a KV cache.
//!
//! In shapes, `outputs` counts the tokens whose results are wanted. That is every token, except in
//! the model's last layer.

use burn::module::Module;
use fulmen_kernels::{Activations, InputFormat, KvCache, LinearInput, Ops, SelfAttention};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::rms_norm::RmsNorm;
use crate::cache::LayerCache;
use crate::layer_config::AttentionConfig;
use crate::layer_context::LayerContext;

const Q_PROJ: &str = "self_attn.q_proj";
const K_PROJ: &str = "self_attn.k_proj";
const V_PROJ: &str = "self_attn.v_proj";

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
        let (q_proj, k_proj, v_proj) = if config.k_eq_v {
            let [q_proj, k_proj] = loader.joined_linears([Q_PROJ, K_PROJ]);
            (q_proj, k_proj, None)
        } else {
            let [q_proj, k_proj, v_proj] = loader.joined_linears([Q_PROJ, K_PROJ, V_PROJ]);
            (q_proj, k_proj, Some(v_proj))
        };
        Self {
            q_proj,
            k_proj,
            v_proj,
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

    pub fn input_format(&self) -> InputFormat {
        let value_format = self.v_proj.as_ref().map(Linear::input_format);
        self.q_proj.input_format() | self.k_proj.input_format() | value_format.unwrap_or_default()
    }

    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, input: LinearInput, context: &mut LayerContext) -> Activations {
        let ops = context.ops;
        let tables = context.rope_and_mask(&self.config);
        let past = match context.past_cache.take() {
            Some(LayerCache::Attention(cache)) => Some(cache),
            _ => None,
        };
        let layer = SelfAttention {
            head_dim: self.config.head_dim,
            scale: self.scale,
            query_norm: self.q_norm.as_ref().map(RmsNorm::val),
            key_norm: self.k_norm.as_ref().map(RmsNorm::val),
            value_norm: self.v_norm.as_ref().map(RmsNorm::val),
            has_output_gate: self.output_gate,
            angles: &tables.angles,
            mask: &tables.mask,
            query_rows: context.outputs(),
            // A sliding-window layer reserves no room. It keeps only its window, so the amount that
            // it copies does not grow with the prompt.
            cache_capacity: match self.config.sliding_window {
                Some(_) => 0,
                None => context.planned_tokens,
            },
        };
        let projections = self.project(input, &layer, ops);
        let (attended, cache) =
            ops.self_attention(projections, &layer, past, self.o_proj.input_format());
        context.new_caches = context
            .tree
            .saved_branches()
            .map(|branch| LayerCache::Attention(self.kept_part(&cache, branch, context)))
            .collect();
        self.o_proj.project(attended, ops)
    }

    /// The queries, the keys and the values.
    fn project(&self, input: LinearInput, layer: &SelfAttention, ops: &Ops) -> [Activations; 3] {
        let q_proj = (&self.q_proj, layer.query_rows);
        let k_proj = (&self.k_proj, None);
        match &self.v_proj {
            Some(v_proj) => Linear::project_all([q_proj, k_proj, (v_proj, None)], input, ops),
            None => {
                let [query, key] = Linear::project_all([q_proj, k_proj], input, ops);
                [query, key.clone(), key]
            }
        }
    }

    /// What a later pass needs of the cache, to continue from the end of the tree's branch at this
    /// index. That pass sees no further back than the window.
    fn kept_part(&self, cache: &KvCache, branch: usize, context: &LayerContext) -> KvCache {
        let past_rows = cache.tokens() - context.tree.rows();
        let window = self.config.sliding_window.unwrap_or(usize::MAX);
        // The trunk's rows follow the past ones directly, so they need no copy.
        if branch == 0 {
            let trunk_end = past_rows + context.tree.trunk().rows.end;
            let kept_rows = trunk_end.min(window);
            return cache.narrow(trunk_end - kept_rows, kept_rows);
        }
        let own_rows = context.tree.sequence_rows(branch);
        let rows: Vec<usize> = (0..past_rows)
            .chain(own_rows.into_iter().map(|row| past_rows + row))
            .collect();
        cache.select(&rows[rows.len().saturating_sub(window)..], context.ops)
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
