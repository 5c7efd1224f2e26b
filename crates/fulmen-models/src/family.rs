//! [`Family`]: every fact and function that differs between architectures.
//!
//! No field has a default, so a new architecture has to decide each one. Code elsewhere reads these
//! fields, and never matches on the architecture.
//!
//! A layer's *mixer* is the part that moves information between tokens: attention or Gated
//! DeltaNet.

use crate::config_error::{ConfigError, GgufExportError};
use crate::gguf_keys::{GgufKeyReader, GgufKeyWriter};
use crate::json_keys::{HeadDefaults, SharedKeys};
use crate::keys::ConfigSection;
use crate::layer_config::MixerConfig;
use crate::tensor_spec::{Conversion, LayerPlan};

/// The description of one architecture.
pub(crate) struct Family {
    /// `model_type` in `config.json`, without any `_text` at its end.
    pub model_type: &'static str,
    /// Other values of `model_type` that have the same text model, but whose way of reading images
    /// Fulmen does not implement.
    pub text_only_model_types: &'static [&'static str],
    /// `general.architecture` in a GGUF file, which is also the prefix of the model's keys.
    pub gguf_name: &'static str,
    /// What precedes the text model's tensor names in a published checkpoint.
    pub tensor_prefix: &'static str,
    /// The class of transformers that an adapter must name to be loaded with the vision tower.
    /// `None` if `AutoModelForCausalLM` loads the whole model.
    pub peft_base_class: Option<&'static str>,
    /// Whether the head is the embedding if `config.json` has no `tie_word_embeddings`.
    pub ties_embeddings_by_default: bool,
    /// What transformers assumes if `config.json` leaves out the size or number of heads.
    pub head_defaults: HeadDefaults,
    pub embedding_scale: EmbeddingScale,
    /// How a checkpoint's weight of the final norm becomes the gain that is applied.
    pub final_norm_conversion: Conversion,
    /// The sets of matrices that a GGUF file may store as one.
    pub fused_tensors: &'static [FusedTensor],
    /// Whether llama-quantize's rule for Llama 70B applies to this architecture's models of that
    /// shape. The rule gives their value projections more bits.
    pub uses_llama_70b_quantization: bool,
    /// The kind of vision tower that its models may have.
    pub vision_tower: Option<VisionTowerKind>,
    /// Whether its decision models are also trained to read two-way, that is, with bidirectional
    /// attention over the prompt.
    pub reads_two_way: bool,
    pub decision_defaults: DecisionDefaults,
    /// The text of a `config.json` for a tiny model. `fulmen doctor` fills that model with random
    /// weights to check a device.
    pub tiny_config: &'static str,
    /// Reads the text model's part of `config.json`, whose shared keys have been parsed. Any key
    /// that this function does not ask for is refused as [unknown](crate::keys).
    pub read_json: fn(&ConfigSection, &SharedKeys) -> Result<FamilyConfig, ConfigError>,
    /// Reads the same from a GGUF file's keys.
    pub read_gguf: fn(&GgufKeyReader) -> Result<FamilyConfig, ConfigError>,
    /// Writes the GGUF keys that llama.cpp needs beyond those of every architecture.
    pub write_gguf: fn(&GgufExportConfig, &mut GgufKeyWriter) -> Result<(), GgufExportError>,
    /// Lists one layer's tensors, except for the MLP and for attention's `v_proj` and `o_proj`,
    /// which all architectures store alike.
    pub plan_layer: fn(&mut LayerPlan, &MixerConfig),
}

/// How an architecture's models are prompted and served, unless their own files say otherwise.
#[derive(Clone, Copy, Debug)]
pub struct DecisionDefaults {
    /// The name of the built-in contract (prompt format) for a model that has none of its own.
    pub contract: &'static str,
    /// Whether that contract takes its chat format from the model's own chat template.
    pub adopts_chat_template: bool,
    /// The BOS token that llama-server itself puts before a prompt with images. The prompt template
    /// in a GGUF file leaves the token out of such prompts.
    pub template_bos: Option<&'static str>,
    /// Whether a model takes `two_way_window` and `max_total_tokens` from the built-in `one-way`
    /// profile. A record or a request with more tokens than those limits is read with causal
    /// attention.
    pub uses_one_way_routing: bool,
}

/// The factor on the token embeddings.
#[derive(Clone, Copy)]
pub(crate) enum EmbeddingScale {
    One,
    SqrtHiddenSize,
}

impl EmbeddingScale {
    pub fn factor(self, hidden_size: usize) -> f32 {
        match self {
            Self::One => 1.0,
            Self::SqrtHiddenSize => (hidden_size as f32).sqrt(),
        }
    }
}

/// A GGUF tensor that holds the rows of several of a layer's matrices. The names are llama.cpp's,
/// without the layer and without `.weight`.
pub(crate) struct FusedTensor {
    pub name: &'static str,
    /// The matrices, in the order of their rows.
    pub kinds: &'static [&'static str],
}

impl FusedTensor {
    /// What llama.cpp's converter writes on request for each attention layer that has all three.
    pub const QKV: Self = Self {
        name: "attn_qkv",
        kinds: &["attn_q", "attn_k", "attn_v"],
    };
}

/// The vision towers that are implemented in `vision/`. Several architectures may share one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum VisionTowerKind {
    Qwen3_5,
    Gemma4,
}

/// What [`Family::read_json`] and [`Family::read_gguf`] add to the shared keys.
pub(crate) struct FamilyConfig {
    pub layers: Vec<MixerConfig>,
    pub final_logit_softcapping: Option<f32>,
}

/// The part of a model's configuration that [`Family::write_gguf`] is given.
pub(crate) struct GgufExportConfig<'a> {
    pub vocab_size: usize,
    pub layers: &'a [MixerConfig],
    pub final_logit_softcapping: Option<f32>,
}
