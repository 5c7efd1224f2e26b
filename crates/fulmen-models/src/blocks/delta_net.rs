use burn::module::{Module, Param};
use burn::tensor::Tensor;
use fulmen_kernels::{Activation, DeltaInputs};

use super::{Linear, Loader, RmsNorm};
use crate::config::DeltaNetConfig;
use crate::pass::{LayerPass, LayerState};

/// Under the root of a query's or key's squared length. It is fixed, and not the config's epsilon.
const LENGTH_EPSILON: f32 = 1e-6;
const RATES: &str = "linear_attn.A_log";

#[derive(Debug, Module)]
pub(crate) struct GatedDeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_a: Linear,
    in_proj_b: Linear,
    /// `[channels, 1, kernel]`
    conv1d: Param<Tensor<3>>,
    /// `-exp(A_log)`, as GGUF stores it, or `A_log` itself while it is trained.
    rates: Param<Tensor<1>>,
    has_log_rates: bool,
    dt_bias: Param<Tensor<1>>,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    norm: RmsNorm,
    out_proj: Linear,
    #[module(skip)]
    config: DeltaNetConfig,
}

impl GatedDeltaNet {
    pub fn load(loader: &Loader, config: DeltaNetConfig) -> Self {
        // Dividing by the length is an RMS norm whose gain and epsilon are scaled by the head's size.
        let size = config.key_dim as f32;
        let to_length = |length: f32| {
            loader.fixed_norm(config.key_dim, length / size.sqrt(), LENGTH_EPSILON / size)
        };
        Self {
            in_proj_qkv: loader.linear("linear_attn.in_proj_qkv"),
            in_proj_z: loader.linear("linear_attn.in_proj_z"),
            in_proj_a: loader.linear("linear_attn.in_proj_a"),
            in_proj_b: loader.linear("linear_attn.in_proj_b"),
            conv1d: loader.parameter("linear_attn.conv1d.weight"),
            rates: match loader.trained {
                Some(_) => loader.parameter_of(
                    RATES,
                    loader
                        .checkpoint
                        .matrix(&format!("{}{RATES}", loader.prefix))
                        .to_f32(),
                ),
                None => loader.parameter(RATES),
            },
            has_log_rates: loader.trained.is_some(),
            dt_bias: loader.parameter("linear_attn.dt_bias"),
            q_norm: to_length(size.sqrt().recip()),
            k_norm: to_length(1.0),
            norm: loader.norm("linear_attn.norm"),
            out_proj: loader.linear("linear_attn.out_proj"),
            config,
        }
    }

    /// # Shapes
    /// - `input`: `[tokens, hidden]`; returns `[outputs, hidden]`
    pub fn forward(&self, input: Tensor<2>, pass: &mut LayerPass) -> Tensor<2> {
        let (ops, keys) = (pass.ops, self.config.key_width());
        let (history, memory) = match pass.carried.take() {
            Some(LayerState::DeltaNet { history, memory }) => (Some(history), Some(memory)),
            _ => (None, None),
        };
        let projected = self.in_proj_qkv.forward(input.clone(), ops);
        let taps = self.conv1d.val().flatten(1, 2).transpose();
        let (mixed, history) = ops.causal_conv_silu(projected, &taps, history, pass.tree);
        let gates =
            [&self.in_proj_a, &self.in_proj_b].map(|linear| linear.forward(input.clone(), ops));
        let rates = if self.has_log_rates {
            -self.rates.val().exp()
        } else {
            self.rates.val()
        };
        let [log_decay, beta] = ops.delta_gates(gates, [self.dt_bias.val(), rates]);
        let inputs = DeltaInputs {
            query: self.q_norm.forward(mixed.clone().narrow(1, 0, keys), ops),
            key: self
                .k_norm
                .forward(mixed.clone().narrow(1, keys, keys), ops),
            value: mixed.narrow(1, 2 * keys, self.config.value_width()),
            log_decay,
            beta,
        };
        let (recalled, memory) = ops.delta_rule(inputs, self.config.key_dim, memory, pass.tree);
        pass.state = Some(LayerState::DeltaNet { history, memory });

        let gate = self.in_proj_z.forward(pass.outputs_of(input), ops);
        let normed = self.norm.forward(pass.outputs_of(recalled), ops);
        self.out_proj
            .forward(ops.gated(Activation::Silu, gate, normed), ops)
    }

    pub fn linears(&mut self) -> impl Iterator<Item = &mut Linear> {
        [
            &mut self.in_proj_qkv,
            &mut self.in_proj_z,
            &mut self.in_proj_a,
            &mut self.in_proj_b,
            &mut self.out_proj,
        ]
        .into_iter()
    }
}
