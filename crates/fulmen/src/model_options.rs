//! The typed settings with which a model is opened.

use fulmen_kernels::ActivationFormat;

/// How the inputs of linear layers with FP8 weights are rounded. Other layers are not affected.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub enum Activations {
    /// To FP8 on a GPU that multiplies in FP8, and otherwise as for any other weight.
    #[default]
    Auto,
    /// As for any other weight: to `bf16` on a GPU's tensor cores, and elsewhere not at all.
    Bf16,
    /// To FP8, on any device. A model without FP8 weights is then refused.
    Fp8,
}

/// The settings of [`Model::open_with`](crate::Model::open_with).
#[derive(Clone, Debug, Default)]
pub struct ModelOptions {
    pub(crate) activations: ActivationFormat,
    pub(crate) allows_other_model: bool,
    pub(crate) contract: Option<String>,
    pub(crate) ignored_keys: Vec<String>,
}

impl ModelOptions {
    /// Sets how the inputs of FP8 weights are rounded. The default is [`Activations::Auto`].
    #[must_use]
    pub fn activations(mut self, activations: Activations) -> Self {
        self.activations = match activations {
            Activations::Auto => ActivationFormat::Auto,
            Activations::Bf16 => ActivationFormat::Bf16,
            Activations::Fp8 => ActivationFormat::Fp8,
        };
        self
    }

    /// Sets whether an adapter may run on another base than it was trained on, and a model with
    /// another model's calibration. By default, both are refused.
    #[must_use]
    pub fn allow_other_model(mut self, is_allowed: bool) -> Self {
        self.allows_other_model = is_allowed;
        self
    }

    /// Sets how the model is prompted, in place of its own way: the path of a contract file, or the
    /// name of a built-in contract. Another tool's decision model is refused without one.
    #[must_use]
    pub fn contract(mut self, contract: impl Into<String>) -> Self {
        self.contract = Some(contract.into());
        self
    }

    /// Lets the model open although it has this config key or GGUF key, which Fulmen does not know.
    /// `key` is the name that the error gives, such as `text_config.trained_by`.
    #[must_use]
    pub fn ignore_key(mut self, key: impl Into<String>) -> Self {
        self.ignored_keys.push(key.into());
        self
    }
}
