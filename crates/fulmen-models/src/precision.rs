//! The formats that a whole model can be converted to, and how each stores every matrix.
//!
//! A *mix*, such as `Q4_K_M`, is llama.cpp's rule for which quantization type each matrix gets. A
//! matrix's *kind* is its GGUF name without the layer, such as `ffn_down`.

use std::fmt;
use std::str::FromStr;

use fulmen_formats::{Encoding, Scaling, did_you_mean};
use indexmap::{IndexMap, IndexSet};

use crate::config::ModelConfig;
use crate::gguf_mix::{GgufMix, RECURRENT_GATES};
use crate::tensor_spec::TensorSpec;

/// vLLM fuses each of these groups into one matrix, so a group is quantized whole or not at all.
const VLLM_FUSED_GROUPS: [&[&str]; 3] = [
    &["attn_q", "attn_k", "attn_v"],
    &["ffn_gate", "ffn_up"],
    &["attn_qkv", "attn_gate"],
];

/// A way to store a whole model.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Precision {
    /// One of llama.cpp's mixes.
    Gguf(GgufMix),
    /// FP8 for the linear layers. The other tensors stay as they are.
    Fp8(Scaling),
}

/// A way to store one matrix.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum MatrixStorage {
    /// One tensor, whose blocks hold any scales that the encoding has.
    Plain(Encoding),
    /// A tensor of FP8 values, and a separate tensor of scales.
    Fp8(Scaling),
}

/// The storage of some of a model's matrices, by their names within the text model.
pub type Assignment = IndexMap<String, MatrixStorage>;

/// No matrix of a model has a shape that a precision can quantize.
#[derive(Debug, thiserror::Error)]
#[error("{}; use FP8", describe_fallbacks(*precision, fallbacks).unwrap_or_default())]
pub struct NothingToQuantize {
    precision: Precision,
    fallbacks: Vec<Fallback>,
}

/// A name that is not that of a [`Precision`].
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("no such format{}; use {}", did_you_mean(name, known), known.join(", "))]
pub struct UnknownPrecision {
    name: String,
    known: Vec<String>,
}

/// A matrix whose shape a precision's blocks do not divide, and what it gets instead.
#[derive(Debug)]
struct Fallback {
    /// The matrix's name within the text model.
    name: String,
    outcome: FallbackOutcome,
}

#[derive(Debug)]
enum FallbackOutcome {
    OtherEncoding {
        preferred: Encoding,
        actual: Encoding,
    },
    Unquantized,
}

/// A linear layer that FP8 applies to.
struct Fp8Candidate {
    spec: TensorSpec,
    /// Whether the matrix, and every matrix that vLLM fuses with it, fills whole blocks.
    fits: bool,
}

impl MatrixStorage {
    /// The encoding of the values, without regard to any separate scales.
    pub fn encoding(self) -> Encoding {
        match self {
            Self::Plain(encoding) => encoding,
            Self::Fp8(_) => Encoding::F8_E4M3,
        }
    }
}

impl Precision {
    /// Every precision.
    pub fn all() -> impl Iterator<Item = Self> {
        let gguf = GgufMix::ALL.map(Self::Gguf);
        let fp8 = [Self::Fp8(Scaling::Channel), Self::Fp8(Scaling::Block)];
        gguf.into_iter().chain(fp8)
    }

    /// The storage of each matrix that this precision converts. Fails if it converts none.
    pub fn assign(self, config: &ModelConfig) -> Result<Assignment, NothingToQuantize> {
        let mut assignment = Assignment::new();
        match self {
            Self::Gguf(mix) => {
                for choice in mix.choose_encodings(config) {
                    assignment.insert(choice.spec.name, MatrixStorage::Plain(choice.actual));
                }
            }
            Self::Fp8(scaling) => {
                for candidate in fp8_candidates(config, scaling) {
                    if candidate.fits {
                        assignment.insert(candidate.spec.name, MatrixStorage::Fp8(scaling));
                    }
                }
            }
        }
        if assignment.is_empty() {
            return Err(NothingToQuantize {
                precision: self,
                fallbacks: self.fallbacks(config),
            });
        }
        Ok(assignment)
    }

    /// A notice that names the matrices whose shape this precision's blocks do not divide, and says
    /// what they get instead. `None` if there are no such matrices.
    pub fn fallback_notice(self, config: &ModelConfig) -> Option<String> {
        describe_fallbacks(self, &self.fallbacks(config))
    }

    fn fallbacks(self, config: &ModelConfig) -> Vec<Fallback> {
        match self {
            Self::Gguf(mix) => mix
                .choose_encodings(config)
                .into_iter()
                .filter(|choice| choice.actual != choice.preferred)
                .map(|choice| Fallback {
                    name: choice.spec.name,
                    outcome: FallbackOutcome::OtherEncoding {
                        preferred: choice.preferred,
                        actual: choice.actual,
                    },
                })
                .collect(),
            Self::Fp8(scaling) => fp8_candidates(config, scaling)
                .into_iter()
                .filter(|candidate| !candidate.fits)
                .map(|candidate| Fallback {
                    name: candidate.spec.name,
                    outcome: FallbackOutcome::Unquantized,
                })
                .collect(),
        }
    }
}

fn fp8_candidates(config: &ModelConfig, scaling: Scaling) -> Vec<Fp8Candidate> {
    let mut linears = config.plan();
    linears.retain(|spec| {
        spec.is_matrix() && spec.layer().is_some() && !RECURRENT_GATES.contains(&spec.kind())
    });
    let mut unfit_groups = Vec::new();
    if scaling == Scaling::Block {
        for spec in &linears {
            if !spec
                .shape
                .iter()
                .all(|size| size.is_multiple_of(Scaling::BLOCK))
            {
                unfit_groups.push(vllm_group(spec));
            }
        }
    }
    linears
        .into_iter()
        .map(|spec| {
            let fits = !unfit_groups.contains(&vllm_group(&spec));
            Fp8Candidate { spec, fits }
        })
        .collect()
}

/// Identifies the matrix that `spec` is part of in vLLM, by its layer and the kind of its first
/// part.
fn vllm_group(spec: &TensorSpec) -> (Option<usize>, String) {
    let kind = spec.kind();
    let first_kind = match VLLM_FUSED_GROUPS.iter().find(|group| group.contains(&kind)) {
        Some(group) => group[0],
        None => kind,
    };
    (spec.layer(), first_kind.to_owned())
}

/// One sentence, with a clause for each distinct outcome. `None` if there are no fallbacks.
fn describe_fallbacks(precision: Precision, fallbacks: &[Fallback]) -> Option<String> {
    if fallbacks.is_empty() {
        return None;
    }
    let mut modules_by_outcome: IndexMap<String, Vec<&str>> = IndexMap::new();
    for fallback in fallbacks {
        // The module of `layers.0.mlp.up_proj.weight` is `up_proj`.
        let module = fallback.name.rsplit('.').nth(1).unwrap_or_default();
        let outcome = fallback.outcome.to_string();
        modules_by_outcome.entry(outcome).or_default().push(module);
    }
    let mut clauses = Vec::new();
    for (outcome, modules) in modules_by_outcome {
        let count = modules.len();
        let distinct: IndexSet<&str> = modules.into_iter().collect();
        let names = distinct.into_iter().collect::<Vec<_>>().join(", ");
        clauses.push(format!("{count} matrices ({names}) {outcome}"));
    }
    Some(format!("in {precision}, {}", clauses.join("; ")))
}

impl fmt::Display for FallbackOutcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OtherEncoding { preferred, actual } => write!(
                formatter,
                "get {actual}, as their rows are no multiple of {preferred}'s {}",
                preferred.block_values()
            ),
            Self::Unquantized => write!(
                formatter,
                "stay unquantized, as they or those fused with them fill no whole blocks of {}",
                Scaling::BLOCK
            ),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Gguf(GgufMix::MixedIq3) => formatter.write_str("mixed-IQ3_XXS"),
            Self::Gguf(mix) => write!(formatter, "{mix:?}"),
            Self::Fp8(Scaling::Channel) => formatter.write_str("FP8"),
            Self::Fp8(Scaling::Block) => formatter.write_str("FP8_BLOCK"),
        }
    }
}

impl FromStr for Precision {
    type Err = UnknownPrecision;

    fn from_str(name: &str) -> Result<Self, UnknownPrecision> {
        let mut known = Vec::new();
        for precision in Self::all() {
            let candidate = precision.to_string();
            if candidate.eq_ignore_ascii_case(name.trim()) {
                return Ok(precision);
            }
            known.push(candidate);
        }
        Err(UnknownPrecision {
            name: name.into(),
            known,
        })
    }
}
