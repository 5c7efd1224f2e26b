//! Gated DeltaNet: a causal convolution over queries, keys and values, and then the gated delta
//! rule, a linear attention whose state has a fixed size.
//!
//! In shapes, `outputs` counts the tokens whose results are wanted. That is every token, except in
//! the model's last layer.

use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::{
    Activations, DeltaNetProjections, DeltaNetWeights, InputFormat, LinearInput, ResidentTensor,
};

use super::linear::Linear;
use super::loader::WeightLoader;
use super::rms_norm::{RmsNorm, VectorWeight};
use crate::cache::LayerCache;
use crate::layer_config::DeltaNetConfig;
use crate::layer_context::LayerContext;

/// The epsilon in the L2 normalization of queries and keys. The architecture fixes this value, and
/// the config has no key for it.
const L2_NORM_EPSILON: f32 = 1e-6;
const CONV_WEIGHT: &str = "linear_attn.conv1d.weight";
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
    /// `conv1d` as `[kernel, channels]`, unless it is being trained.
    #[module(skip)]
    frozen_taps: Option<ResidentTensor<2>>,
    /// Each head's decay rate, `-exp(A_log)`. During full fine-tuning this field holds `A_log`
    /// itself, which is the parameter that is trained and saved.
    decay_rates: VectorWeight,
    /// Whether `decay_rates` holds `A_log`.
    stores_a_log: bool,
    dt_bias: VectorWeight,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    norm: RmsNorm,
    out_proj: Linear,
}

impl GatedDeltaNet {
    pub fn load(loader: &WeightLoader, config: DeltaNetConfig) -> Self {
        let query_scale = (config.key_dim as f32).sqrt().recip();
        let [in_proj_qkv, in_proj_z, in_proj_a, in_proj_b] = loader.joined_linears([
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_z",
            "linear_attn.in_proj_a",
            "linear_attn.in_proj_b",
        ]);
        let decay_rates = if loader.is_trainable() {
            loader.unconverted_parameter(A_LOG)
        } else {
            loader.parameter(A_LOG)
        };
        Self {
            in_proj_qkv,
            in_proj_z,
            in_proj_a,
            in_proj_b,
            conv1d: loader.parameter(CONV_WEIGHT),
            frozen_taps: (!loader.is_trainable()).then(|| load_taps(loader, config.conv_kernel)),
            decay_rates: decay_rates.into(),
            stores_a_log: loader.is_trainable(),
            dt_bias: loader.parameter("linear_attn.dt_bias").into(),
            q_norm: l2_norm(loader, config.key_dim, query_scale),
            k_norm: l2_norm(loader, config.key_dim, 1.0),
            norm: loader.norm("linear_attn.norm"),
            out_proj: loader.linear("linear_attn.out_proj"),
        }
    }

    pub fn input_format(&self) -> InputFormat {
        self.in_proj_qkv.input_format()
            | self.in_proj_z.input_format()
            | self.in_proj_a.input_format()
            | self.in_proj_b.input_format()
    }

    /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
    pub fn forward(&self, input: LinearInput, context: &mut LayerContext) -> Activations {
        let ops = context.ops;
        let past = match context.past_cache.take() {
            Some(LayerCache::DeltaNet(state)) => Some(*state),
            _ => None,
        };
        let layers = [
            (&self.in_proj_qkv, None),
            (&self.in_proj_z, context.outputs()),
            (&self.in_proj_a, None),
            (&self.in_proj_b, None),
        ];
        let [qkv, z, a, b] = Linear::project_all(layers, input, ops);
        let (gated, states) = ops.gated_delta_net(
            DeltaNetProjections { qkv, z, a, b },
            &self.small_weights(),
            past,
            &context.tree_tables,
            context.outputs(),
            self.out_proj.input_format(),
        );
        context.new_caches = states
            .into_iter()
            .map(|state| LayerCache::DeltaNet(Box::new(state)))
            .collect();
        self.out_proj.project(gated, ops)
    }

    fn small_weights(&self) -> DeltaNetWeights {
        let trained_taps = || self.conv1d.val().flatten(1, 2).transpose().into();
        let mut decay_rates = self.decay_rates.val();
        if self.stores_a_log {
            decay_rates = (-decay_rates.tensor().clone().exp()).into();
        }
        DeltaNetWeights {
            conv_weight: self.frozen_taps.clone().unwrap_or_else(trained_taps),
            dt_bias: self.dt_bias.val(),
            decay_rates,
            query_norm: self.q_norm.val(),
            key_norm: self.k_norm.val(),
            output_norm: self.norm.val(),
        }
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

/// The convolution's weight as `[kernel, channels]`.
fn load_taps(loader: &WeightLoader, kernel: usize) -> ResidentTensor<2> {
    let by_channel = loader.values(CONV_WEIGHT);
    let mut by_tap = Vec::with_capacity(by_channel.len());
    for tap in 0..kernel {
        by_tap.extend(by_channel[tap..].iter().step_by(kernel));
    }
    let channels = by_channel.len() / kernel;
    loader.ops.tensor(by_tap, [kernel, channels]).into()
}

/// `scale * x / sqrt(sum(x²) + epsilon)` for each head. That equals an RMS norm whose gain is
/// `scale / sqrt(head_dim)` and whose epsilon is `epsilon / head_dim`.
fn l2_norm(loader: &WeightLoader, head_dim: usize, scale: f32) -> RmsNorm {
    let size = head_dim as f32;
    loader.constant_norm(head_dim, scale / size.sqrt(), L2_NORM_EPSILON / size)
}
