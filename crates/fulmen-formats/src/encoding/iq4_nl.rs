//! IQ4_NL: 32 values on 16 non-linear levels. It replaces the I-quants in a matrix whose row
//! length is not a multiple of 256.

use bytemuck::{Pod, Zeroable};

use super::bits::{PackedNibbles, UnalignedF16};
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::fit::{QuantLevels, ScaleOffset, WeightedValues, error_weights};
use super::stochastic::ScalarBlock;

/// ggml's `kvalues_iq4nl`: the level that each 4-bit quant stands for.
pub const LEVELS: [f32; 16] = [
    -127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.,
];

/// The distance between neighbouring levels that the search for a scale assumes.
const LEVEL_SPACING: f32 = 12.0;

struct NonLinearLevels;

impl QuantLevels for NonLinearLevels {
    const LOWEST: f32 = LEVELS[0];
    const HIGHEST: f32 = LEVELS[15];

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
        let weights = error_weights::<SUB_BLOCK_LEN>(values, importance);
        let scale = UnalignedF16::new(
            WeightedValues::of(values, &weights, SUB_BLOCK_LEN, 0)
                .fit_scale::<NonLinearLevels>(LEVEL_SPACING),
        );
        let mapping = ScaleOffset {
            scale: scale.get(),
            offset: 0.0,
        };
        let mut quants = [0; SUB_BLOCK_LEN];
        for (quant, &value) in quants.iter_mut().zip(&values[..SUB_BLOCK_LEN]) {
            let level = mapping.level::<NonLinearLevels>(value);
            // A level's index is the number of levels below it.
            *quant = LEVELS.iter().map(|&other| u8::from(other < level)).sum();
        }
        Self {
            d: scale,
            qs: PackedNibbles::new(&quants),
        }
    }

    #[inline(always)]
    fn dequantize(&self, _: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale = self.d.get();
        for (value, quant) in values.iter_mut().zip(self.qs.get()) {
            *value = scale * LEVELS[usize::from(quant & 0x0F)];
        }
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
