//! IQ4_NL: 32 values on 16 non-linear levels. It replaces the I-quants in a matrix whose row
//! length is not a multiple of 256.

use bytemuck::{Pod, Zeroable};

use super::bits::{PackedNibbles, UnalignedF16};
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::QuantLevels;
use super::small_block::FittedScale;
use super::stochastic::ScalarBlock;

/// ggml's `kvalues_iq4nl`: the level that each 4-bit quant stands for.
pub const LEVELS: [f32; 16] = [
    -127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.,
];

/// The levels as signed bytes, four to a word, from its highest byte down.
const LEVEL_WORDS: [i32; 4] = {
    let mut words = [0; 4];
    let mut quant = 0;
    while quant < LEVELS.len() {
        words[quant / 4] = (words[quant / 4] << 8) | (LEVELS[quant] as i32 & 0xFF);
        quant += 1;
    }
    words
};

pub struct NonLinearLevels;

impl NonLinearLevels {
    /// `LEVELS[quant]`. Choosing and shifting a word vectorizes, and indexing an array does not.
    #[inline(always)]
    pub fn level(quant: i32) -> f32 {
        let select = |bit: i32, low: i32, high: i32| if quant & bit == 0 { low } else { high };
        let word = select(
            8,
            select(4, LEVEL_WORDS[0], LEVEL_WORDS[1]),
            select(4, LEVEL_WORDS[2], LEVEL_WORDS[3]),
        );
        ((word << ((quant & 3) * 8)) >> 24) as f32
    }
}

impl QuantLevels for NonLinearLevels {
    const LOWEST: f32 = LEVELS[0];
    const HIGHEST: f32 = LEVELS[15];
    const SPACING: f32 = 12.0;

    /// A binary search without branches, so that it vectorizes.
    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        // Chooses `high` if the value lies above the midpoint between level `upper` and the level
        // below it.
        let select = |upper: usize, low: f32, high: f32| {
            if value > (LEVELS[upper - 1] + LEVELS[upper]) / 2.0 {
                high
            } else {
                low
            }
        };
        let nearest_of_two = |first: usize| select(first + 1, LEVELS[first], LEVELS[first + 1]);
        let nearest_of_four =
            |first: usize| select(first + 2, nearest_of_two(first), nearest_of_two(first + 2));
        select(
            8,
            select(4, nearest_of_four(0), nearest_of_four(4)),
            select(12, nearest_of_four(8), nearest_of_four(12)),
        )
    }

    #[inline(always)]
    fn quant(level: f32) -> u8 {
        LEVELS.iter().map(|&other| u8::from(other < level)).sum()
    }
}

/// ggml's `block_iq4_nl`: `value = d × LEVELS[quant]`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq4Nl {
    d: UnalignedF16,
    qs: PackedNibbles,
}

const _: () = assert!(size_of::<Iq4Nl>() == 18);

impl QuantizedBlock for Iq4Nl {
    const SUB_BLOCKS: usize = 1;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let fitted = FittedScale::new::<NonLinearLevels>(values, importance);
        Self {
            d: fitted.d,
            qs: PackedNibbles::new(&fitted.quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        self.qs
            .dequantize(values, |quant| scale * NonLinearLevels::level(quant));
    }
}

impl ScalarBlock for Iq4Nl {
    const HIGHEST_QUANT: u8 = 15;

    fn with_quants(self, quants: &[u8]) -> Self {
        let qs = PackedNibbles::new(&std::array::from_fn(|i| quants[i]));
        Self { qs, ..self }
    }

    /// Interpolates between the two levels around the value.
    fn fractional_quant(share: f64) -> f64 {
        let levels = LEVELS.map(f64::from);
        let level = levels[0] + share * (levels[15] - levels[0]);
        let below = levels[1..15].partition_point(|&other| other <= level);
        below as f64 + (level - levels[below]) / (levels[below + 1] - levels[below])
    }
}
