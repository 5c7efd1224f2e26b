//! llama.cpp's quantization mixes, such as `Q4_K_M`, and the encoding that each gives to each
//! matrix. The rules give the same encodings as llama-quantize.
//!
//! An *encoding* is a ggml tensor type, such as `Q4_K`, and a *mix* is a rule that chooses one for
//! each matrix. A matrix's *kind* is its GGUF name without the layer, such as `ffn_down`. An
//! *importance matrix* is llama.cpp's statistics of each layer's inputs, which tell a quantizer
//! where errors matter most.

use fulmen_formats::Encoding;

use crate::config::ModelConfig;
use crate::tensor_spec::TensorSpec;

/// Gated DeltaNet's gate projections. They are small, and their errors compound along a sequence.
pub(crate) const RECURRENT_GATES: [&str; 2] = ["ssm_alpha", "ssm_beta"];
/// The matrices that compute a layer's values.
const VALUE_PROJECTIONS: [&str; 2] = ["attn_v", "attn_qkv"];
/// llama.cpp recognizes Llama 70B by this number of layers, together with grouped queries.
const LLAMA_70B_LAYERS: usize = 80;

/// A choice of encodings for the matrices of a GGUF file.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(
    missing_docs,
    non_camel_case_types,
    reason = "these are the names that users know"
)]
pub enum GgufMix {
    F32,
    F16,
    BF16,
    Q8_0,
    Q5_K_M,
    Q4_K_M,
    /// IQ3_XXS, except for the projections that H2O's model card keeps at 6 and 8 bits.
    MixedIq3,
    IQ3_XXS,
}

/// What a mix does with one matrix.
pub(crate) struct EncodingChoice {
    pub spec: TensorSpec,
    /// The encoding that the mix's rules ask for.
    pub preferred: Encoding,
    /// The encoding that is used. This is a fallback if the length of a matrix row is no multiple
    /// of `preferred`'s block size.
    pub actual: Encoding,
}

/// A matrix's position among the model's matrices of its kind.
#[derive(Clone, Copy)]
struct DepthPosition {
    index: usize,
    count: usize,
}

impl DepthPosition {
    /// llama.cpp gives more bits to the first eighth, the last eighth, and every third in between.
    fn gets_more_bits(self) -> bool {
        let Self { index, count } = self;
        index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
    }
}

impl GgufMix {
    /// Every mix, from the largest to the smallest.
    pub const ALL: [Self; 8] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q5_K_M,
        Self::Q4_K_M,
        Self::MixedIq3,
        Self::IQ3_XXS,
    ];

    /// The value of `general.file_type`, from llama.cpp's enum `llama_ftype`.
    pub fn file_type(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::BF16 => 32,
            Self::Q8_0 => 7,
            Self::Q5_K_M => 17,
            Self::Q4_K_M => 15,
            Self::MixedIq3 | Self::IQ3_XXS => 23,
        }
    }

    /// Whether llama-quantize refuses to make this mix without an importance matrix.
    pub fn needs_importance(self) -> bool {
        matches!(self, Self::MixedIq3 | Self::IQ3_XXS)
    }

    /// Chooses an encoding for each of the model's matrices.
    pub(crate) fn choose_encodings(self, config: &ModelConfig) -> Vec<EncodingChoice> {
        let mut matrices = config.plan();
        matrices.retain(TensorSpec::is_matrix);
        let mut next_value_position = DepthPosition {
            index: 0,
            count: matrices
                .iter()
                .filter(|spec| is_value_projection(spec))
                .count(),
        };
        let mut choices = Vec::new();
        for spec in matrices {
            let mut value_position = None;
            if is_value_projection(&spec) {
                value_position = Some(next_value_position);
                next_value_position.index += 1;
            }
            let preferred = self.preferred_encoding(config, &spec, value_position);
            let actual = encoding_that_fits(preferred, spec.shape[1]);
            choices.push(EncodingChoice {
                spec,
                preferred,
                actual,
            });
        }
        choices
    }

    /// `value_position` is set if `spec` is a value projection.
    fn preferred_encoding(
        self,
        config: &ModelConfig,
        spec: &TensorSpec,
        value_position: Option<DepthPosition>,
    ) -> Encoding {
        let base = match self {
            Self::F32 => return Encoding::F32,
            Self::F16 => return Encoding::F16,
            Self::BF16 => return Encoding::BF16,
            Self::Q8_0 => return Encoding::Q8_0,
            Self::Q5_K_M => Encoding::Q5_K,
            Self::Q4_K_M => Encoding::Q4_K,
            Self::MixedIq3 | Self::IQ3_XXS => Encoding::IQ3_XXS,
        };
        let kind = spec.kind();
        let is_head = kind == "output" || (kind == "token_embd" && config.tie_word_embeddings);
        if is_head {
            return head_encoding(base, spec.shape[1]);
        }

        let queries_per_key = config
            .first_attention()
            .map_or(1, |attention| attention.heads / attention.kv_heads);
        let encoding = if base == Encoding::IQ3_XXS {
            self.i_quant_encoding(spec, queries_per_key)
        } else {
            k_quant_encoding(base, config, spec, value_position)
        };

        let is_llama_70b = config.architecture.family().uses_llama_70b_quantization
            && config.layer_count() == LLAMA_70B_LAYERS
            && queries_per_key > 1;
        if is_llama_70b && value_position.is_some() && encoding == Encoding::Q4_K {
            return Encoding::Q5_K;
        }
        encoding
    }

    /// The rules of the two IQ3_XXS mixes, for every matrix but the head.
    fn i_quant_encoding(self, spec: &TensorSpec, queries_per_key: usize) -> Encoding {
        let kind = spec.kind();
        if self == Self::MixedIq3 {
            if RECURRENT_GATES.contains(&kind) {
                return Encoding::Q8_0;
            }
            if matches!(kind, "attn_gate" | "ssm_out" | "attn_output") {
                return Encoding::Q6_K;
            }
        }
        match kind {
            "token_embd" | "attn_output" => Encoding::IQ3_S,
            "attn_q" | "attn_k" => Encoding::IQ2_S,
            _ if is_value_projection(spec) && queries_per_key >= 4 => Encoding::Q4_K,
            _ => Encoding::IQ3_XXS,
        }
    }
}

fn is_value_projection(spec: &TensorSpec) -> bool {
    VALUE_PROJECTIONS.contains(&spec.kind())
}

/// The head's encoding in a mix whose usual encoding is `base`.
fn head_encoding(base: Encoding, columns: usize) -> Encoding {
    if !columns.is_multiple_of(base.block_values()) {
        Encoding::Q8_0
    } else if base == Encoding::IQ3_XXS {
        Encoding::Q5_K
    } else {
        Encoding::Q6_K
    }
}

/// The rules of Q4_K_M and Q5_K_M, for every matrix but the head: some layers' `ffn_down` and value
/// projections get Q6_K.
fn k_quant_encoding(
    base: Encoding,
    config: &ModelConfig,
    spec: &TensorSpec,
    value_position: Option<DepthPosition>,
) -> Encoding {
    let position = if spec.kind() == "ffn_down" {
        let count = config.layer_count();
        spec.layer().map(|index| DepthPosition { index, count })
    } else {
        value_position
    };
    if position.is_some_and(DepthPosition::gets_more_bits) {
        Encoding::Q6_K
    } else {
        base
    }
}

/// `preferred` if its blocks fill a row of `columns` values, and otherwise llama.cpp's fallback.
fn encoding_that_fits(preferred: Encoding, columns: usize) -> Encoding {
    if columns.is_multiple_of(preferred.block_values()) {
        return preferred;
    }
    let fallback = match preferred {
        Encoding::Q6_K => Encoding::Q8_0,
        Encoding::Q5_K => Encoding::Q5_1,
        Encoding::Q4_K => Encoding::Q5_0,
        Encoding::IQ3_S | Encoding::IQ3_XXS | Encoding::IQ2_S => Encoding::IQ4_NL,
        other => other,
    };
    if columns.is_multiple_of(fallback.block_values()) {
        fallback
    } else {
        Encoding::F16
    }
}
