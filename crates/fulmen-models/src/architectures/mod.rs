//! The architectures that Fulmen runs, one file for each.
//!
//! To add an architecture, write its file with `llama.rs` as the example, and add a line to the
//! `architectures!` list below. The file must define three items:
//!
//! - `FAMILY`, a [`Family`] with the architecture's facts, config keys and tensor names;
//! - `Layer`, a Burn module with the methods `forward` and `linears`;
//! - `load_layer`, which builds one `Layer` from a checkpoint.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet. In shapes, `outputs` counts the tokens whose results are wanted. That is every token,
//! except in the model's last layer.

use std::fmt;

use burn::module::Module;
use fulmen_kernels::Residual;

use crate::blocks::{Linear, WeightLoader};
use crate::config_error::ConfigError;
use crate::family::{DecisionDefaults, Family};
use crate::layer_config::MixerConfig;
use crate::layer_context::LayerContext;

/// Declares each architecture's module, its variant of [`Architecture`] and its variant of
/// [`DecoderLayer`]. This macro has the only `match` expressions on the architecture.
macro_rules! architectures {
    ($($variant:ident => $file:ident: $description:literal,)+) => {
        $(mod $file;)+

        /// A family of models.
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum Architecture {
            $(#[doc = $description] $variant,)+
        }

        const ARCHITECTURE_COUNT: usize = [$(Architecture::$variant),+].len();

        impl Architecture {
            /// Every architecture.
            pub const ALL: [Self; ARCHITECTURE_COUNT] = [$(Self::$variant),+];

            pub(crate) fn family(self) -> &'static Family {
                match self {
                    $(Self::$variant => &$file::FAMILY,)+
                }
            }
        }

        /// One layer of a model of any architecture.
        #[derive(Debug, Module)]
        #[allow(clippy::large_enum_variant, reason = "all layers of a model are of one variant")]
        pub(crate) enum DecoderLayer {
            $($variant($file::Layer),)+
        }

        impl DecoderLayer {
            pub fn load(
                architecture: Architecture,
                loader: &WeightLoader,
                mixer: &MixerConfig,
            ) -> Self {
                match architecture {
                    $(Architecture::$variant => Self::$variant($file::load_layer(loader, mixer)),)+
                }
            }

            /// Takes `[tokens, hidden]` and returns `[outputs, hidden]`.
            pub fn forward(&self, hidden: Residual, context: &mut LayerContext) -> Residual {
                match self {
                    $(Self::$variant(layer) => layer.forward(hidden, context),)+
                }
            }

            /// The layer's linear layers, in a fixed order.
            pub fn linears(&mut self) -> Vec<&mut Linear> {
                match self {
                    $(Self::$variant(layer) => layer.linears(),)+
                }
            }
        }
    };
}

architectures! {
    Qwen3_5 => qwen3_5: "Gated DeltaNet and gated attention, as in H2O-Lightning-4B.",
    Gemma4 => gemma4: "Sliding-window and full attention, as in H2O-Lightning-31B.",
    Llama => llama: "Full attention in every layer, as in SmolLM2.",
}

impl Architecture {
    /// The value of `general.architecture`, which is also the prefix of the model's GGUF keys.
    pub fn gguf_name(self) -> &'static str {
        self.family().gguf_name
    }

    /// What precedes the text model's tensor names in a published checkpoint.
    pub fn prefix(self) -> &'static str {
        self.family().tensor_prefix
    }

    /// Whether decision models of this family are also trained to read two-way, that is, with
    /// bidirectional attention over the prompt.
    pub fn reads_two_way(self) -> bool {
        self.family().reads_two_way
    }

    /// Whether models of this family may have a vision tower.
    pub fn has_vision_tower(self) -> bool {
        self.family().vision_tower.is_some()
    }

    /// How models of this family are prompted and served, unless their own files say otherwise.
    pub fn decision_defaults(self) -> DecisionDefaults {
        self.family().decision_defaults
    }

    /// Finds the architecture of a `config.json`.
    pub(crate) fn of_model_type(model_type: &str) -> Result<Self, ConfigError> {
        let mut names = Vec::new();
        for architecture in Self::ALL {
            names.push((architecture.family().model_type, architecture));
        }
        for architecture in Self::ALL {
            for &name in architecture.family().text_only_model_types {
                names.push((name, architecture));
            }
        }
        Self::find("model_type", model_type.trim_end_matches("_text"), &names)
    }

    /// Finds the architecture of a GGUF file, whose `key` holds `name`.
    pub(crate) fn of_gguf_name(key: &'static str, name: &str) -> Result<Self, ConfigError> {
        let names = Self::ALL.map(|architecture| (architecture.gguf_name(), architecture));
        Self::find(key, name, &names)
    }

    fn find(
        key: &'static str,
        name: &str,
        names: &[(&'static str, Self)],
    ) -> Result<Self, ConfigError> {
        match names.iter().find(|(known, _)| *known == name) {
            Some(&(_, architecture)) => Ok(architecture),
            None => Err(ConfigError::UnknownArchitecture {
                key,
                found: name.into(),
                known: names.iter().map(|&(known, _)| known).collect(),
            }),
        }
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.family().model_type)
    }
}
