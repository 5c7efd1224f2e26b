//! Gated DeltaNet: a causal convolution over queries, keys and values, and then the gated delta
//! rule, a linear attention whose state has a fixed size.
//!
//! In shapes, `outputs` counts the tokens whose results are wanted. That is every token, except in
//! the model's last layer.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, DeltaRuleInputs};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::rms_norm::RmsNorm;
use crate::cache::LayerCache;
use crate::layer_config::DeltaNetConfig;
use crate::layer_context::LayerContext;

/// The epsilon in the L2 normalization of queries and keys. The architecture fixes this value, and
/// the config has no key for it.
const L2_NORM_EPSILON: f32 = 1e-6;
const A_LOG: &str = "linear_attn.A_log";

#[derive(Debug, Module)]
pub(crate) struct GatedDeltaNet {
    in_proj_qkv: Linear,
    /// Computes the output gate.
    in_proj_z: Linear,
    /// Computes the input of each head's decay.
    in_proj_a: Linear,
    /// Computes the input of each head's write strength, beta.
    in_proj_b: Linear,
    /// `[channels, 1, kernel]`
    conv1d: Param<Tensor<3>>,
    /// Each head's decay rate, `-exp(A_log)`. During full fine-tuning this field holds `A_log`
    /// itself, which is the parameter that is trained and saved.
    decay_rates: Param<Tensor<1>>,
    /// Whether `decay_rates` holds `A_log`.
    stores_a_log: bool,
    dt_bias: Param<Tensor<1>>,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    norm: RmsNorm,
    out_proj: Linear,
    #[module(skip)]
    config: DeltaNetConfig,
}

impl GatedDeltaNet {
    pub fn load(loader: &WeightLoader, config: DeltaNetConfig) -> Self {
        let query_scale = (config.key_dim as f32).sqrt().recip();
        Self {
            in_proj_qkv: loader.linear("linear_attn.in_proj_qkv"),
            in_proj_z: loader.linear("linear_attn.in_proj_z"),
            in_proj_a: loader.linear("linear_attn.in_proj_a"),
            in_proj_b: loader.linear("linear_attn.in_proj_b"),
            conv1d: loader.parameter("linear_attn.conv1d.weight"),
            decay_rates: if loader.is_trainable() {
                loader.unconverted_parameter(A_LOG)
            } else {
                loader.parameter(A_LOG)
            },
            stores_a_log: loader.is_trainable(),
            dt_bias: loader.parameter("linear_attn.dt_bias"),
            q_norm: l2_norm(loader, config.key_dim, query_scale),
            k_norm: l2_norm(loader, config.key_dim, 1.0),
            norm: loader.norm("linear_attn.norm"),
            out_proj: loader.linear("linear_attn.out_proj"),
            config,
        }
    }

    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, input: Tensor<2>, context: &mut LayerContext) -> Tensor<2> {
        let ops = context.ops;
        let tree = context.tree;
        let (conv_state, recurrent_state) = match context.past_cache.take() {
            Some(LayerCache::DeltaNet {
                conv_state,
                recurrent_state,
            }) => (Some(conv_state), Some(recurrent_state)),
            _ => (None, None),
        };

        let projected = self.in_proj_qkv.forward(input.clone(), ops);
        let conv_weight = self.conv1d.val().flatten(1, 2).transpose();
        let (qkv, conv_state) = ops.causal_conv_silu(projected, &conv_weight, conv_state, tree);

        let a = self.in_proj_a.forward(input.clone(), ops);
        let b = self.in_proj_b.forward(input.clone(), ops);
        let decay_rates = if self.stores_a_log {
            -self.decay_rates.val().exp()
        } else {
            self.decay_rates.val()
        };
        // log_decay = decay_rates * softplus(a + dt_bias), and beta = sigmoid(b).
        let [log_decay, beta] = ops.delta_gates([a, b], [self.dt_bias.val(), decay_rates]);

        let key_width = self.config.key_width();
        let inputs = DeltaRuleInputs {
            query: self
                .q_norm
                .forward(qkv.clone().narrow(1, 0, key_width), ops),
            key: self
                .k_norm
                .forward(qkv.clone().narrow(1, key_width, key_width), ops),
            value: qkv.narrow(1, 2 * key_width, self.config.value_width()),
            log_decay,
            beta,
        };
        let (output, recurrent_state) =
            ops.delta_rule(inputs, self.config.key_dim, recurrent_state, tree);
        context.new_cache = Some(LayerCache::DeltaNet {
            conv_state,
            recurrent_state,
        });

        let gate = self.in_proj_z.forward(context.select_outputs(input), ops);
        let normed = self.norm.forward(context.select_outputs(output), ops);
        let gated = ops.gated(Activation::Silu, gate, normed);
        self.out_proj.forward(gated, ops)
    }

    pub fn linears(&mut self) -> Vec<&mut Linear> {
        vec![
            &mut self.in_proj_qkv,
            &mut self.in_proj_z,
            &mut self.in_proj_a,
            &mut self.in_proj_b,
            &mut self.out_proj,
        ]
    }
}

/// `scale * x / sqrt(sum(x²) + epsilon)` for each head. That equals an RMS norm whose gain is
/// `scale / sqrt(head_dim)` and whose epsilon is `epsilon / head_dim`.
fn l2_norm(loader: &WeightLoader, head_dim: usize, scale: f32) -> RmsNorm {
    let size = head_dim as f32;
    loader.constant_norm(head_dim, scale / size.sqrt(), L2_NORM_EPSILON / size)
}
