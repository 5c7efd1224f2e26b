//! How numbers are stored: one type for each block format, and [`Encoding`] to choose among them.
//!
//! The layouts are ggml's, and so are the blocks' field names: `d` is a scale, `qs` are the quants
//! (the stored integers), and `ql` and `qh` are their low and high bits. The searches for the best
//! scales and quants are in `fit` and `codebook`.

mod bits;
mod block;
mod codebook;
mod fit;
mod floats;
mod fp8;
mod i_quants;
mod iq4_nl;
mod iq4_xs;
mod k_quants;
mod low_k_quants;
mod q4;
mod q5;
mod q8_0;
mod small_block;
mod stochastic;
mod super_block;

use std::fmt;

use rayon::prelude::*;

use block::Block;
pub use fit::largest_magnitude;
use floats::{Bf16, F16, F32};
use fp8::E4M3;
use i_quants::{Iq2S, Iq3S, Iq3Xxs};
use iq4_nl::Iq4Nl;
use iq4_xs::Iq4Xs;
use k_quants::{Q4K, Q5K, Q6K};
use low_k_quants::{Q2K, Q3K};
use q4::{Q4_0, Q4_1};
use q5::{Q5_0, Q5_1};
use q8_0::Q8_0;

/// The values that one parallel task encodes. It is a multiple of every format's block size.
const VALUES_PER_TASK: usize = 4096;

/// The storage format of a tensor.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
#[allow(non_camel_case_types, reason = "these are the names that users know")]
pub enum Encoding {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// One-byte floats, whose scales are in another tensor.
    F8_E4M3,
    /// 32 signed bytes with one scale.
    Q8_0,
    /// 256 values of 6 bits, with a scale for each 16.
    Q6_K,
    /// 32 values of 5 bits, with a scale and an offset.
    Q5_1,
    /// 32 values of 5 bits, with a scale.
    Q5_0,
    /// 256 values of 5 bits, with a scale and an offset for each 32.
    Q5_K,
    /// 256 values of 4 bits, with a scale and an offset for each 32.
    Q4_K,
    /// 32 values of 4 bits on non-linear levels, with a scale.
    IQ4_NL,
    /// 256 values, in groups of 4 from a codebook of 512.
    IQ3_S,
    /// 256 values, in groups of 4 from a codebook of 256.
    IQ3_XXS,
    /// 256 values, in groups of 8 from a codebook of 1,024.
    IQ2_S,
    /// 32 values of 4 bits, with a scale and an offset.
    Q4_1,
    /// 32 values of 4 bits, with a scale.
    Q4_0,
    /// 256 values of 4 bits on non-linear levels, with a scale for each 32.
    IQ4_XS,
    /// 256 values of 3 bits, with a scale for each 16.
    Q3_K,
    /// 256 values of 2 bits, with a scale and an offset for each 16.
    Q2_K,
}

/// Evaluates `$body` with `$block` naming the encoding's block type.
macro_rules! with_block {
    ($encoding:expr, $block:ident => $body:expr) => {
        with_block!($encoding, $block => $body;
            F32: F32, F16: F16, BF16: Bf16, F8_E4M3: E4M3, Q8_0: Q8_0, Q6_K: Q6K,
            Q5_1: Q5_1, Q5_0: Q5_0, Q5_K: Q5K, Q4_K: Q4K, IQ4_NL: Iq4Nl, IQ3_S: Iq3S,
            IQ3_XXS: Iq3Xxs, IQ2_S: Iq2S, Q4_1: Q4_1, Q4_0: Q4_0, IQ4_XS: Iq4Xs, Q3_K: Q3K,
            Q2_K: Q2K)
    };
    ($encoding:expr, $block:ident => $body:expr; $($variant:ident: $type:ty),*) => {
        match $encoding {
            $(Encoding::$variant => {
                type $block = $type;
                $body
            })*
        }
    };
}

impl Encoding {
    /// Every encoding.
    pub const ALL: [Self; 19] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::F8_E4M3,
        Self::Q8_0,
        Self::Q6_K,
        Self::Q5_1,
        Self::Q5_0,
        Self::Q5_K,
        Self::Q4_K,
        Self::IQ4_NL,
        Self::IQ3_S,
        Self::IQ3_XXS,
        Self::IQ2_S,
        Self::Q4_1,
        Self::Q4_0,
        Self::IQ4_XS,
        Self::Q3_K,
        Self::Q2_K,
    ];

    /// The lookup table of a format that has one: the value of each code, or a codebook's grid
    /// points, concatenated. It is empty for the other formats.
    pub fn table(self) -> Vec<f32> {
        match self {
            Self::F8_E4M3 => {
                let mut values = vec![0.0; 256];
                let all_codes: Vec<u8> = (0..=u8::MAX).collect();
                self.decode(&all_codes, 0, &mut values);
                values
            }
            Self::IQ4_NL | Self::IQ4_XS => iq4_nl::LEVELS.into(),
            Self::IQ3_S => i_quants::IQ3_S.points.concat(),
            Self::IQ3_XXS => i_quants::IQ3_XXS.points.concat(),
            Self::IQ2_S => i_quants::IQ2_S.points.concat(),
            _ => Vec::new(),
        }
    }

    /// How many values a block holds. A row's length must be a multiple of it.
    pub fn block_values(self) -> usize {
        with_block!(self, B => B::VALUES)
    }

    /// The size of `values` values, or `None` if they fill no whole number of blocks or overflow.
    #[inline]
    pub fn byte_len(self, values: usize) -> Option<usize> {
        with_block!(self, B => {
            if values.is_multiple_of(B::VALUES) {
                (values / B::VALUES).checked_mul(size_of::<B>())
            } else {
                None
            }
        })
    }

    /// Whether this is one of the floats that unquantized checkpoints hold.
    pub fn is_unquantized(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether the encoder searches for the least error, and so gains from an importance matrix.
    pub fn uses_importance(self) -> bool {
        self.block_values() > 1 && self != Self::Q8_0
    }

    /// The largest magnitude that is certain to be stored without overflow.
    pub fn limit(self) -> f32 {
        match self {
            Self::F32 => f32::MAX,
            Self::BF16 => half::bf16::MAX.to_f32(),
            Self::F8_E4M3 => fp8::LARGEST,
            Self::Q8_0 => 127.0 * half::f16::MAX.to_f32(),
            _ => half::f16::MAX.to_f32(),
        }
    }

    /// Packs `values`, which must fill whole blocks.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        self.encode_weighted(values, None)
    }

    /// Packs whole rows on all threads. `importance` has the cost of an error in each column.
    /// The bytes depend on neither the threads nor the CPU.
    pub fn encode_weighted(self, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
        let mut bytes = vec![
            0;
            self.byte_len(values.len())
                .expect("values fill whole blocks")
        ];
        with_block!(self, B => {
            encode_blocks::<B>(values, importance, bytemuck::cast_slice_mut(&mut bytes))
        });
        bytes
    }

    /// Fills `values` from `bytes`, starting at the value `start`, which may lie inside a block.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], start: usize, values: &mut [f32]) {
        with_block!(self, B => B::decode(bytemuck::cast_slice(bytes), start, values))
    }
}

fn encode_blocks<B: Block>(values: &[f32], importance: Option<&[f32]>, blocks: &mut [B]) {
    let tasks = blocks
        .par_chunks_mut(VALUES_PER_TASK / B::VALUES)
        .zip(values.par_chunks(VALUES_PER_TASK));
    tasks.enumerate().for_each(|(task, (blocks, values))| {
        vectorize(
            #[inline(always)]
            || {
                for (index, (block, values)) in blocks
                    .iter_mut()
                    .zip(values.chunks_exact(B::VALUES))
                    .enumerate()
                {
                    let position = task * VALUES_PER_TASK + index * B::VALUES;
                    // Plain floats have nothing to search for, so they ignore the importance.
                    let importance = importance.filter(|_| B::VALUES > 1);
                    *block = B::encode(
                        values,
                        importance.map(|row| &row[position % row.len()..][..B::VALUES]),
                    );
                }
            },
        )
    });
}

/// Runs `work` compiled for AVX2 and FMA if the CPU has them. This applies only to the code that
/// is inlined into `work`.
#[inline(always)]
pub(crate) fn vectorize<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = pulp::x86::V3::try_new() {
        return avx2.vectorize(work);
    }
    work()
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[cfg(test)]
mod tests;
