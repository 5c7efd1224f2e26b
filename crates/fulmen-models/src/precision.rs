//! Which type each tensor gets: llama.cpp's mixes for GGUF, and the usual practice for FP8.

use std::fmt;
use std::str::FromStr;

use fulmen_formats::{Encoding, Scaling};
use indexmap::IndexMap;

use crate::{Architecture, ModelConfig, TensorSpec};

/// vLLM joins each of these into one matrix, so they are quantized together or not at all.
const FUSED: [&[&str]; 3] = [
    &["attn_q", "attn_k", "attn_v"],
    &["ffn_gate", "ffn_up"],
    &["attn_qkv", "attn_gate"],
];
/// Small, and errors in them compound along the sequence.
const RECURRENT_GATES: [&str; 2] = ["ssm_alpha", "ssm_beta"];

/// The types of a GGUF file's matrices.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(
    missing_docs,
    non_camel_case_types,
    reason = "these are the names that users know"
)]
pub enum Mix {
    F32,
    F16,
    BF16,
    Q8_0,
    Q5_K_M,
    Q4_K_M,
    /// IQ3_XXS with the projections that H2O's card keeps at 6 and 8 bits.
    MixedIq3,
    IQ3_XXS,
}

/// A way to store a whole model.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum Precision {
    Gguf(Mix),
    Fp8(Scaling),
}

/// A way to store one matrix.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[allow(missing_docs)]
pub enum Storage {
    Plain(Encoding),
    Fp8(Scaling),
}

/// The storage of some of a model's matrices, by their names within the text model.
pub type Assignment = IndexMap<String, Storage>;

impl Storage {
    /// The type of the values, leaving any scales aside.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Plain(encoding) => encoding,
            Self::Fp8(_) => Encoding::F8_E4M3,
        }
    }
}

impl Mix {
    /// Largest first.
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

    /// The value of `general.file_type`.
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

    /// Whether llama-quantize refuses to make it without an importance matrix.
    pub fn needs_importance(self) -> bool {
        matches!(self, Self::MixedIq3 | Self::IQ3_XXS)
    }

    /// Each matrix with the type that it would get if its rows filled whole blocks.
    fn wishes(self, config: &ModelConfig) -> Vec<(TensorSpec, Encoding)> {
        let matrices = Vec::from_iter(config.plan().into_iter().filter(TensorSpec::is_matrix));
        let is_value = |spec: &&TensorSpec| ["attn_v", "attn_qkv"].contains(&spec.kind());
        let values = Vec::from_iter(
            matrices
                .iter()
                .filter(is_value)
                .map(|spec| spec.name.clone()),
        );
        let wish = |spec: TensorSpec| {
            let value = values
                .iter()
                .position(|name| *name == spec.name)
                .map(|at| (at, values.len()));
            let encoding = self.wish(config, &spec, value);
            (spec, encoding)
        };
        matrices.into_iter().map(wish).collect()
    }

    /// `value` is a value projection's place among all of them, and their count.
    fn wish(
        self,
        config: &ModelConfig,
        spec: &TensorSpec,
        value: Option<(usize, usize)>,
    ) -> Encoding {
        use Encoding::*;

        let usual = match self {
            Self::F32 => return F32,
            Self::F16 => return F16,
            Self::BF16 => return BF16,
            Self::Q8_0 => return Q8_0,
            Self::Q5_K_M => Q5_K,
            Self::Q4_K_M => Q4_K,
            Self::MixedIq3 | Self::IQ3_XXS => IQ3_XXS,
        };
        let (layers, kind) = (config.layer_count(), spec.kind());
        let heads_per_key = config
            .attention(|_| true)
            .map_or(1, |layer| layer.heads / layer.kv_heads);
        let is_llama_70b =
            config.architecture == Architecture::Llama && layers == 80 && heads_per_key > 1;
        let deserves_more = |(at, count): (usize, usize)| {
            at < count / 8 || at >= 7 * count / 8 || (at - count / 8) % 3 == 2
        };
        let is_head = kind == "output" || (kind == "token_embd" && config.tie_word_embeddings);
        let is_i_quant = usual == IQ3_XXS;
        let wish = match kind {
            _ if is_head && !spec.shape[1].is_multiple_of(usual.block_values()) => Q8_0,
            _ if is_head && is_i_quant => Q5_K,
            _ if is_head => Q6_K,
            _ if self == Self::MixedIq3 && RECURRENT_GATES.contains(&kind) => Q8_0,
            "attn_gate" | "ssm_out" | "attn_output" if self == Self::MixedIq3 => Q6_K,
            "token_embd" | "attn_output" if is_i_quant => IQ3_S,
            "attn_q" | "attn_k" if is_i_quant => IQ2_S,
            _ if is_i_quant && value.is_some() && heads_per_key >= 4 => Q4_K,
            _ if is_i_quant => usual,
            "ffn_down"
                if spec
                    .layer()
                    .is_some_and(|layer| deserves_more((layer, layers))) =>
            {
                Q6_K
            }
            _ if value.is_some_and(deserves_more) => Q6_K,
            _ => usual,
        };
        if is_llama_70b && value.is_some() && wish == Q4_K {
            Q5_K
        } else {
            wish
        }
    }
}

/// llama.cpp's stand-in for a type whose blocks do not fill a row.
fn fitting(wish: Encoding, columns: usize) -> Encoding {
    let stand_in = match wish {
        Encoding::Q6_K => Encoding::Q8_0,
        Encoding::Q5_K => Encoding::Q5_1,
        Encoding::Q4_K => Encoding::Q5_0,
        Encoding::IQ3_S | Encoding::IQ3_XXS | Encoding::IQ2_S => Encoding::IQ4_NL,
        other => other,
    };
    let fits = |encoding: &Encoding| columns.is_multiple_of(encoding.block_values());
    [wish, stand_in]
        .into_iter()
        .find(fits)
        .unwrap_or(Encoding::F16)
}

/// The linear layers that FP8 applies to, and whether each fills whole tiles.
fn fp8_candidates(config: &ModelConfig, scaling: Scaling) -> Vec<(TensorSpec, bool)> {
    let mut linears = config.plan();
    linears.retain(|spec| {
        spec.is_matrix() && spec.layer().is_some() && !RECURRENT_GATES.contains(&spec.kind())
    });
    let is_ragged = |spec: &&TensorSpec| {
        scaling == Scaling::Block
            && !spec
                .shape
                .iter()
                .all(|size| size.is_multiple_of(Scaling::BLOCK))
    };
    let group = |spec: &TensorSpec| {
        (
            spec.layer(),
            FUSED
                .iter()
                .find(|kinds| kinds.contains(&spec.kind()))
                .map_or(spec.kind(), |kinds| kinds[0])
                .to_owned(),
        )
    };
    let ragged = Vec::from_iter(linears.iter().filter(is_ragged).map(group));
    linears
        .into_iter()
        .map(|spec| (ragged.contains(&group(&spec)), spec))
        .map(|(is_ragged, spec)| (spec, !is_ragged))
        .collect()
}

impl Precision {
    /// Every precision.
    pub fn all() -> impl Iterator<Item = Self> {
        Mix::ALL
            .into_iter()
            .map(Self::Gguf)
            .chain([Scaling::Channel, Scaling::Block].map(Self::Fp8))
    }

    /// The matrices that this precision converts. It fails if there are none.
    pub fn assign(self, config: &ModelConfig) -> Result<Assignment, String> {
        let assignment: Assignment = match self {
            Self::Gguf(mix) => (mix.wishes(config).into_iter())
                .map(|(spec, wish)| (spec.name, Storage::Plain(fitting(wish, spec.shape[1]))))
                .collect(),
            Self::Fp8(scaling) => (fp8_candidates(config, scaling).into_iter())
                .filter_map(|(spec, fits)| fits.then_some((spec.name, Storage::Fp8(scaling))))
                .collect(),
        };
        if assignment.is_empty() {
            Err(self.misfits(config).unwrap_or_default() + "; use FP8")
        } else {
            Ok(assignment)
        }
    }

    /// Names the matrices whose shape this precision's blocks do not divide, and says what becomes of them.
    pub fn misfits(self, config: &ModelConfig) -> Option<String> {
        let mut misfits: IndexMap<String, Vec<TensorSpec>> = IndexMap::new();
        match self {
            Self::Gguf(mix) => {
                for (spec, wish) in mix.wishes(config) {
                    let encoding = fitting(wish, spec.shape[1]);
                    if encoding != wish {
                        let fate = format!(
                            "get {encoding}, as their rows are no multiple of {wish}'s {}",
                            wish.block_values()
                        );
                        misfits.entry(fate).or_default().push(spec);
                    }
                }
            }
            Self::Fp8(scaling) => {
                for (spec, _) in fp8_candidates(config, scaling)
                    .into_iter()
                    .filter(|(_, fits)| !fits)
                {
                    let fate = format!(
                        "stay unquantized, as they or those fused with them fill no whole blocks of {}",
                        Scaling::BLOCK
                    );
                    misfits.entry(fate).or_default().push(spec);
                }
            }
        }
        let clauses = misfits.iter().map(|(fate, specs)| {
            let module =
                |spec: &TensorSpec| spec.name.rsplit('.').nth(1).unwrap_or_default().to_owned();
            let modules = indexmap::IndexSet::<_>::from_iter(specs.iter().map(module));
            format!(
                "{} matrices ({}) {fate}",
                specs.len(),
                Vec::from_iter(modules).join(", ")
            )
        });
        (!misfits.is_empty()).then(|| format!("in {self}, {}", Vec::from_iter(clauses).join("; ")))
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gguf(Mix::MixedIq3) => formatter.write_str("mixed-IQ3_XXS"),
            Self::Gguf(mix) => write!(formatter, "{mix:?}"),
            Self::Fp8(Scaling::Channel) => formatter.write_str("FP8"),
            Self::Fp8(Scaling::Block) => formatter.write_str("FP8_BLOCK"),
        }
    }
}

impl FromStr for Precision {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::all()
            .find(|known| known.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                let known = Vec::from_iter(Self::all().map(|known| known.to_string()));
                format!(
                    "no such format{}; use {}",
                    fulmen_formats::did_you_mean(name, &known),
                    known.join(", ")
                )
            })
    }
}
