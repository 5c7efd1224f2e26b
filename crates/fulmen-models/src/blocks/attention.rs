use burn::module::Module;
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, Ops};

use super::{Linear, Loader, RmsNorm};
use crate::config::AttentionConfig;
use crate::pass::{LayerPass, LayerState};

/// Where a family's attention departs from Llama's.
#[derive(Clone, Copy, Default)]
pub(crate) struct AttentionStyle {
    pub normed_queries_and_keys: bool,
    /// By a norm without a weight.
    pub normed_values: bool,
    /// Scores are not divided by the root of the head size.
    pub unscaled: bool,
    /// `q_proj` gives each head's query and then a gate for that head's output.
    pub gated: bool,
}

#[derive(Debug, Module)]
pub(crate) struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Option<Linear>,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    v_norm: Option<RmsNorm>,
    scale: f32,
    gated: bool,
    #[module(skip)]
    config: AttentionConfig,
}

fn normed(norm: &Option<RmsNorm>, heads: Tensor<2>, ops: &Ops) -> Tensor<2> {
    match norm {
        Some(norm) => norm.forward(heads, ops),
        None => heads,
    }
}

impl Attention {
    pub fn load(loader: &Loader, config: &AttentionConfig, style: AttentionStyle) -> Self {
        let epsilon = loader.checkpoint.config().rms_norm_eps;
        Self {
            q_proj: loader.linear("self_attn.q_proj"),
            k_proj: loader.linear("self_attn.k_proj"),
            v_proj: (!config.k_eq_v).then(|| loader.linear("self_attn.v_proj")),
            o_proj: loader.linear("self_attn.o_proj"),
            q_norm: style
                .normed_queries_and_keys
                .then(|| loader.norm("self_attn.q_norm")),
            k_norm: style
                .normed_queries_and_keys
                .then(|| loader.norm("self_attn.k_norm")),
            v_norm: style
                .normed_values
                .then(|| loader.fixed_norm(config.head_dim, 1.0, epsilon)),
            scale: if style.unscaled {
                1.0
            } else {
                (config.head_dim as f32).sqrt().recip()
            },
            gated: style.gated,
            config: config.clone(),
        }
    }

    /// # Shapes
    /// - `input`: `[tokens, hidden]`; returns `[outputs, hidden]`
    pub fn forward(&self, input: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        let (ops, head_dim) = (pass.ops, self.config.head_dim);
        let geometry = pass.geometry(&self.config);

        let projected = self.k_proj.forward(input.clone(), ops);
        let value = self.v_proj.as_ref().map_or(projected.clone(), |v_proj| {
            v_proj.forward(input.clone(), ops)
        });
        let value = normed(&self.v_norm, value, ops);
        let key = ops.rotary(
            normed(&self.k_norm, projected, ops),
            head_dim,
            &geometry.key_rotation,
        );
        let [key, value] = self.extend_cache(key, value, pass);

        let (query, gate) = self.query_and_gate(self.q_proj.forward(pass.outputs_of(input), ops));
        let query = ops.rotary(
            normed(&self.q_norm, query, ops),
            head_dim,
            &geometry.query_rotation,
        );
        let mut attended = ops.attention([query, key, value], head_dim, self.scale, &geometry.mask);
        if let Some(gate) = gate {
            attended = ops.gated(Activation::Sigmoid, gate, attended);
        }
        self.o_proj.forward(attended, ops)
    }

    /// Returns the carried keys and values with this pass's after them, and leaves the trunk's as the layer's state.
    fn extend_cache(
        &self,
        key: Tensor<2>,
        value: Tensor<2>,
        pass: &mut LayerPass,
    ) -> [Tensor<2>; 2] {
        let (carried_keys, carried_values) = match pass.carried.take() {
            Some(LayerState::Attention { keys, values }) => (Some(keys), Some(values)),
            _ => (None, None),
        };
        // A sliding layer keeps only its window, so what it copies does not grow with the prompt.
        let capacity = if self.config.sliding_window.is_some() {
            0
        } else {
            pass.planned_tokens
        };
        let keys = pass.ops.append(carried_keys, key, capacity);
        let values = pass.ops.append(carried_values, value, capacity);

        let trunk_end = keys.tensor().dims()[0] - pass.tree.rows() + pass.tree.trunk().rows.end;
        let kept = trunk_end.min(self.config.sliding_window.unwrap_or(trunk_end));
        pass.state = Some(LayerState::Attention {
            keys: keys.narrow(trunk_end - kept, kept),
            values: values.narrow(trunk_end - kept, kept),
        });
        [keys.tensor(), values.tensor()]
    }

    fn query_and_gate(&self, projected: Tensor<2>) -> (Tensor<2>, Option<Tensor<2>>) {
        if !self.gated {
            return (projected, None);
        }
        let (
            [rows, _],
            AttentionConfig {
                heads, head_dim, ..
            },
        ) = (projected.dims(), &self.config);
        let by_head = projected.reshape([rows, *heads, 2 * head_dim]);
        let half = |start: usize| {
            by_head
                .clone()
                .narrow(2, start, *head_dim)
                .reshape([rows, heads * head_dim])
        };
        (half(0), Some(half(*head_dim)))
    }

    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        [&mut self.q_proj, &mut self.k_proj]
            .into_iter()
            .chain(&mut self.v_proj)
            .chain([&mut self.o_proj])
    }
}
