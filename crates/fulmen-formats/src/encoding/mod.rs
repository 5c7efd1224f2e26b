//! How numbers are stored: one type for each block format, and [`Encoding`] to choose among them.

mod floats;
mod q8_0;

use std::fmt;

use bytemuck::Pod;
use rayon::prelude::*;

use floats::{Bf16, F16, F32};
use q8_0::Q8_0;

/// A fixed number of values in a fixed number of bytes. Blocks have alignment 1, as files promise no more.
trait Block: Pod + Send {
    const VALUES: usize;

    /// Packs exactly `VALUES` values.
    fn encode(values: &[f32]) -> Self;

    /// Unpacks `VALUES` values for each block.
    fn decode(blocks: &[Self], values: &mut [f32]);
}

/// The most values that any block holds.
const LARGEST_BLOCK: usize = Q8_0::VALUES;

/// The storage format of a tensor.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Encoding {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// 32 signed bytes with one `f16` scale.
    Q8_0,
}

/// Evaluates `$body` with `$block` naming the encoding's block type.
macro_rules! with_block {
    ($encoding:expr, $block:ident => $body:expr) => {
        with_block!($encoding, $block => $body; F32: F32, F16: F16, BF16: Bf16, Q8_0: Q8_0)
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
    pub const ALL: [Self; 4] = [Self::F32, Self::F16, Self::BF16, Self::Q8_0];

    /// How many values a block holds. A row's length must be a multiple of it.
    pub fn block_values(self) -> usize {
        with_block!(self, B => B::VALUES)
    }

    /// The size of `values` values, or `None` if they fill no whole number of blocks or overflow.
    #[inline]
    pub fn byte_len(self, values: usize) -> Option<usize> {
        with_block!(self, B => {
            (values / B::VALUES).checked_mul(size_of::<B>()).filter(|_| values.is_multiple_of(B::VALUES))
        })
    }

    /// Packs `values`, which must fill whole blocks.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; self.byte_len(values.len()).expect("values fill whole blocks")];
        with_block!(self, B => {
            let blocks = bytemuck::cast_slice_mut::<u8, B>(&mut bytes).par_iter_mut();
            let pairs = blocks.zip(values.par_chunks_exact(B::VALUES)).with_min_len(4096 / B::VALUES);
            pairs.for_each(|(block, values)| *block = B::encode(values));
        });
        bytes
    }

    /// Fills `values` from `bytes`, starting at value number `start`, which may lie inside a block.
    // Inlined so that a kernel's instruction set applies to the decoding loops too.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], start: usize, values: &mut [f32]) {
        with_block!(self, B => decode_range::<B>(bytemuck::cast_slice(bytes), start, values))
    }
}

#[inline(always)]
fn decode_range<B: Block>(blocks: &[B], mut start: usize, mut values: &mut [f32]) {
    while !values.is_empty() {
        let (block, offset) = (start / B::VALUES, start % B::VALUES);
        let whole = values.len() / B::VALUES;
        let done = if offset == 0 && whole > 0 {
            B::decode(&blocks[block..block + whole], &mut values[..whole * B::VALUES]);
            whole * B::VALUES
        } else {
            let mut all = [0.0; LARGEST_BLOCK];
            B::decode(&blocks[block..=block], &mut all[..B::VALUES]);
            let part = values.len().min(B::VALUES - offset);
            values[..part].copy_from_slice(&all[offset..offset + part]);
            part
        };
        start += done;
        values = &mut values[done..];
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples() -> Vec<f32> {
        (0..256).map(|index| (index as f32 * 0.37).sin()).collect()
    }

    #[test]
    fn each_encoding_keeps_its_error_budget() {
        // Half a unit in the last place below 1; for Q8_0, half a step plus the scale's rounding.
        let budgets = [0.0, 2f32.powi(-12), 2f32.powi(-9), 0.5 / 127.0 + 2f32.powi(-11)];
        for (encoding, budget) in Encoding::ALL.into_iter().zip(budgets) {
            let mut decoded = vec![f32::NAN; 256];
            encoding.decode(&encoding.encode(&samples()), 0, &mut decoded);
            assert!(
                decoded.iter().zip(samples()).all(|(got, want)| (got - want).abs() <= budget),
                "{encoding}"
            );
        }
    }

    #[test]
    fn any_range_decodes_as_part_of_the_whole_even_at_an_odd_address() {
        for encoding in Encoding::ALL {
            let shifted = [vec![0], encoding.encode(&samples())].concat();
            let mut whole = vec![0.0; 256];
            encoding.decode(&encoding.encode(&samples()), 0, &mut whole);
            for range in [0..0, 0..1, 5..9, 16..48, 31..97, 32..64, 200..256] {
                let mut part = vec![f32::NAN; range.len()];
                encoding.decode(&shifted[1..], range.start, &mut part);
                assert_eq!(part, whole[range], "{encoding}");
            }
        }
    }
}
