//! What differs between the three families: config keys, GGUF keys, tensor names and the layer.

pub(crate) mod gemma4;
mod keys;
pub(crate) mod llama;
pub(crate) mod qwen3_5;

use std::fmt;

use fulmen_formats::gguf::{Gguf, Metadata};
use serde_json::Value;

use crate::ModelConfig;
use crate::config::Mixer;
use crate::plan::{Conversion, LayerPlan};
pub(crate) use keys::require_values;
use keys::{GgufKeys, GgufKeysOut, SharedKeys};

/// A family of models.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Architecture {
    /// Gated DeltaNet and gated attention; H2O-Lightning-4B.
    Qwen3_5,
    /// Sliding and full attention; H2O-Lightning-31B.
    Gemma4,
    /// Full attention; SmolLM2.
    Llama,
}

/// One family's facts and readers. A reader gets the shared keys, and fills in the layers.
pub(crate) struct Family {
    model_type: &'static str,
    gguf_name: &'static str,
    prefix: &'static str,
    /// How the checkpoint stores the final norm.
    pub norms: Conversion,
    read_json: fn(&Value, &SharedKeys, &mut ModelConfig) -> Result<(), String>,
    read_gguf: fn(&GgufKeys, &mut ModelConfig) -> Result<(), String>,
    write_gguf: fn(&ModelConfig, &mut GgufKeysOut) -> Result<(), String>,
    /// Adds a layer's tensors, other than the MLP and attention's value and output projections.
    pub plan_layer: fn(&mut LayerPlan, &Mixer),
}

impl Architecture {
    /// Every architecture.
    pub const ALL: [Self; 3] = [Self::Qwen3_5, Self::Gemma4, Self::Llama];

    pub(crate) fn family(self) -> &'static Family {
        match self {
            Self::Qwen3_5 => &qwen3_5::FAMILY,
            Self::Gemma4 => &gemma4::FAMILY,
            Self::Llama => &llama::FAMILY,
        }
    }

    /// The value of `general.architecture`, and the prefix of the model's GGUF keys.
    pub fn gguf_name(self) -> &'static str {
        self.family().gguf_name
    }

    /// What precedes the text model's tensor names in a published checkpoint.
    pub fn prefix(self) -> &'static str {
        self.family().prefix
    }

    /// Whether decision models of this family are trained to read two-way too.
    pub fn reads_two_way(self) -> bool {
        self != Self::Llama
    }

    fn find(key: &str, found: &str, name_of: fn(&Family) -> &'static str) -> Result<Self, String> {
        Self::ALL
            .into_iter()
            .find(|architecture| name_of(architecture.family()) == found)
            .ok_or_else(|| {
                let known = Self::ALL
                    .map(|architecture| name_of(architecture.family()))
                    .join(", ");
                format!("{key} is {found:?}; Fulmen runs {known}")
            })
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.family().model_type)
    }
}

impl ModelConfig {
    /// Reads the content of a `config.json`.
    pub(crate) fn from_json(config: &Value) -> Result<Self, String> {
        let model_type = config["model_type"]
            .as_str()
            .ok_or("model_type is missing; this is not a model's config")?;
        let architecture =
            Architecture::find("model_type", model_type.trim_end_matches("_text"), |f| {
                f.model_type
            })?;

        let text = config.get("text_config").unwrap_or(config);
        let shared = SharedKeys::read(text)?;
        let mut model = shared.model_config(architecture, config["tie_word_embeddings"].as_bool());
        (architecture.family().read_json)(text, &shared, &mut model)?;
        model.validated()
    }

    /// Reads a GGUF file's keys.
    pub(crate) fn from_gguf(gguf: &Gguf) -> Result<Self, String> {
        let name: String = gguf.metadata.get("general.architecture")?;
        let architecture =
            Architecture::find("general.architecture", &name, |family| family.gguf_name)?;
        let keys = GgufKeys { gguf, architecture };
        let mut model = keys.model_config()?;
        (architecture.family().read_gguf)(&keys, &mut model)?;
        model.validated()
    }

    /// Adds the keys that llama.cpp builds this model from. Fails for a model that it cannot run.
    pub fn write_gguf_keys(&self, metadata: &mut Metadata) -> Result<(), String> {
        let mut keys = GgufKeysOut {
            metadata,
            architecture: self.architecture,
        };
        keys.set_shared(self);
        (self.architecture.family().write_gguf)(self, &mut keys)
    }

    /// The name and values of the extra GGUF tensor that scales rotary frequencies, if the model needs it.
    pub fn gguf_rope_divisors(&self) -> Option<(&'static str, &[f32])> {
        let scaled = self.attention(|attention| !attention.rope.divisors.is_empty())?;
        Some((ROPE_DIVISORS, &scaled.rope.divisors))
    }
}

pub(crate) const ROPE_DIVISORS: &str = "rope_freqs.weight";
