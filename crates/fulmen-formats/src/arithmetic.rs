//! The arithmetic that a model's answers were computed in, as reads and manifests record it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::stored::MadeFrom;

/// What the inputs of a model's linear layers are rounded to.
///
/// The variants are ordered from the finest to the coarsest. Results that mix several are described
/// by the coarsest of them.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Arithmetic {
    /// The inputs are not rounded.
    F32,
    /// 16-bit integers, in which a CPU multiplies by block-quantized weights.
    Int16,
    /// `bf16`, in which a GPU's tensor cores multiply.
    Bf16,
    /// FP8, which only the inputs of FP8 weights are rounded to.
    Fp8,
}

impl Arithmetic {
    /// The key under which a provenance (`made_from`) and a server's `/health` give the arithmetic.
    pub const KEY: &str = "arithmetic";

    const ALL: [Self; 4] = [Self::F32, Self::Int16, Self::Bf16, Self::Fp8];

    /// The name that files and reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Int16 => "int16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
        }
    }

    /// The arithmetic with this [`name`](Self::name), if there is one.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|arithmetic| arithmetic.name() == name)
    }

    /// The arithmetic that a provenance records. Older files and other tools' files record none.
    pub fn recorded_in(made_from: &MadeFrom) -> Option<Self> {
        Self::from_name(made_from.get(Self::KEY)?)
    }

    /// Records this arithmetic in a provenance, unless that already records a coarser one.
    pub fn record_in(self, made_from: &mut MadeFrom) {
        let coarsest = Self::recorded_in(made_from).map_or(self, |recorded| recorded.max(self));
        made_from.insert(Self::KEY.into(), coarsest.name().into());
    }
}

impl fmt::Display for Arithmetic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
