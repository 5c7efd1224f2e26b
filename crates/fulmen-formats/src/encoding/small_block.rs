//! Fits a block of 32 values that has an `f16` scale of its own.

use super::bits::UnalignedF16;
use super::block::SUB_BLOCK_LEN;
use super::fit::{QuantLevels, ScaleOffset, WeightedValues, error_weights};

/// An unpacked block in which `value = d × level`.
pub struct FittedScale {
    pub d: UnalignedF16,
    pub quants: [u8; SUB_BLOCK_LEN],
}

impl FittedScale {
    /// Fits values on the levels `L`.
    #[inline(always)]
    pub fn new<L: QuantLevels>(values: &[f32], importance: Option<&[f32]>) -> Self {
        let weights = error_weights::<SUB_BLOCK_LEN>(values, importance);
        let group = WeightedValues::of(values, &weights, SUB_BLOCK_LEN, 0);
        let d = UnalignedF16::new(group.fit_scale::<L>());
        let mapping = ScaleOffset {
            scale: d.get(),
            offset: 0.0,
        };
        let mut quants = [0; SUB_BLOCK_LEN];
        mapping.fill_quants::<L>(group.values, &mut quants);
        Self { d, quants }
    }
}

/// An unpacked block in which `value = d × quant + m`.
pub struct FittedScaleAndOffset {
    pub d: UnalignedF16,
    pub m: UnalignedF16,
    pub quants: [u8; SUB_BLOCK_LEN],
}

impl FittedScaleAndOffset {
    /// Fits values on the levels `L`, which start at 0.
    #[inline(always)]
    pub fn new<L: QuantLevels>(values: &[f32], importance: Option<&[f32]>) -> Self {
        let weights = error_weights::<SUB_BLOCK_LEN>(values, importance);
        let group = WeightedValues::of(values, &weights, SUB_BLOCK_LEN, 0);
        let ideal = group.fit_scale_offset::<L>(f32::MAX);
        let d = UnalignedF16::new(ideal.scale);
        let m = UnalignedF16::new(ideal.offset);
        let mapping = ScaleOffset {
            scale: d.get(),
            offset: m.get(),
        };
        let mut quants = [0; SUB_BLOCK_LEN];
        mapping.fill_quants::<L>(group.values, &mut quants);
        Self { d, m, quants }
    }
}
