//! The search for the scales of a super-block. Its 256 values are split into groups, and each
//! group's scale is stored as a small integer times the super-block's `f16` scale.

use std::array::from_fn;

use super::bits::UnalignedF16;
use super::block::SUB_BLOCK_LEN;
use super::fit::{
    LANES, LaneCandidates, Lanes, QuantLevels, ScaleOffset, WeightedValues, error_weights,
    fast_max, round_to_byte, signed_extreme,
};

pub const SUB_BLOCKS: usize = 8;
/// The number of values in a super-block.
pub const QK_K: usize = SUB_BLOCKS * SUB_BLOCK_LEN;
/// Q6_K, Q3_K and Q2_K have one scale for this many values, and so two for a sub-block.
pub const SHORT_GROUP_LEN: usize = SUB_BLOCK_LEN / 2;
pub const SHORT_GROUPS: usize = QK_K / SHORT_GROUP_LEN;

/// A super-block's quants before they are packed, one in each byte.
pub type UnpackedQuants = [[u8; SUB_BLOCK_LEN]; SUB_BLOCKS];

/// An unpacked super-block in which `value = d × scale × level`.
pub struct FittedScales<const GROUPS: usize> {
    pub d: UnalignedF16,
    pub scales: [i8; GROUPS],
    pub quants: UnpackedQuants,
}

impl<const GROUPS: usize> FittedScales<GROUPS> {
    /// Fits values on the levels `L`, with scales on the levels `S`.
    #[inline(always)]
    pub fn new<L: QuantLevels, S: QuantLevels>(values: &[f32], importance: Option<&[f32]>) -> Self {
        let group_len = QK_K / GROUPS;

        // First find each group's best scale as a float.
        let weights = error_weights::<QK_K>(values, importance);
        let mut ideals = [0.0; GROUPS];
        for (index, ideal) in ideals.iter_mut().enumerate() {
            *ideal = WeightedValues::of(values, &weights, group_len, index).fit_scale::<L>();
        }
        let d = UnalignedF16::round_away_from_zero(signed_extreme(&ideals) / S::LOWEST);

        // Then quantize those. The lanes try the integers around each exact ratio.
        let mut scales = [0; GROUPS];
        let mut quants: UnpackedQuants = [[0; SUB_BLOCK_LEN]; SUB_BLOCKS];
        for (index, ideal) in ideals.into_iter().enumerate() {
            let first = ideal / d.get() - (LANES - 1) as f32 / 2.0;
            let tried_scales: Lanes = from_fn(|lane| S::nearest(first + lane as f32));
            let candidates =
                LaneCandidates::without_offsets(tried_scales.map(|scale| scale * d.get()));
            let group = WeightedValues::of(values, &weights, group_len, index);
            let best = group.best_candidate::<L>(&candidates);
            scales[index] = round_to_byte(tried_scales[best]) as i8;
            let group_quants = &mut quants.as_flattened_mut()[index * group_len..][..group_len];
            candidates
                .lane(best)
                .fill_quants::<L>(group.values, group_quants);
        }
        Self { d, scales, quants }
    }
}

/// An unpacked super-block in which `value = d × scale × quant - dmin × min`.
pub struct FittedScalesAndMins<const GROUPS: usize> {
    pub d: UnalignedF16,
    pub dmin: UnalignedF16,
    pub scales: [u8; GROUPS],
    pub mins: [u8; GROUPS],
    pub quants: UnpackedQuants,
}

impl<const GROUPS: usize> FittedScalesAndMins<GROUPS> {
    /// Fits values on the levels `L`, with scales and mins on the levels `S`. Both start at 0.
    #[inline(always)]
    pub fn new<L: QuantLevels, S: QuantLevels>(values: &[f32], importance: Option<&[f32]>) -> Self {
        let group_len = QK_K / GROUPS;

        // First find each group's best scale and offset as floats. A min is a negated offset and is
        // unsigned, so an offset must not be above 0.
        let weights = error_weights::<QK_K>(values, importance);
        let mut ideals = [ScaleOffset::default(); GROUPS];
        for (index, ideal) in ideals.iter_mut().enumerate() {
            *ideal =
                WeightedValues::of(values, &weights, group_len, index).fit_scale_offset::<L>(0.0);
        }
        let max_scale = ideals.iter().map(|ideal| ideal.scale).fold(0.0, fast_max);
        let max_min = ideals.iter().map(|ideal| -ideal.offset).fold(0.0, fast_max);
        let d = UnalignedF16::round_away_from_zero(max_scale / S::HIGHEST);
        let dmin = UnalignedF16::round_away_from_zero(max_min / S::HIGHEST);
        let scale_step = d.get();
        let offset_step = -dmin.get();

        // Then quantize those. The nearest integers are often not the best, so the lanes try the
        // 4 × 4 pairs around them.
        let mut scales = [0; GROUPS];
        let mut mins = [0; GROUPS];
        let mut quants: UnpackedQuants = [[0; SUB_BLOCK_LEN]; SUB_BLOCKS];
        for (index, ideal) in ideals.iter().enumerate() {
            let neighbour = |exact: f32, step: usize| S::nearest(exact - 1.5 + step as f32);
            let tried_scales: Lanes = from_fn(|lane| neighbour(ideal.scale / scale_step, lane / 4));
            let tried_mins: Lanes = from_fn(|lane| neighbour(ideal.offset / offset_step, lane % 4));
            let candidates = LaneCandidates {
                scales: tried_scales.map(|scale| scale * scale_step),
                offsets: tried_mins.map(|min| min * offset_step),
            };
            let group = WeightedValues::of(values, &weights, group_len, index);
            let best = group.best_candidate::<L>(&candidates);
            scales[index] = round_to_byte(tried_scales[best]);
            mins[index] = round_to_byte(tried_mins[best]);
            let group_quants = &mut quants.as_flattened_mut()[index * group_len..][..group_len];
            candidates
                .lane(best)
                .fill_quants::<L>(group.values, group_quants);
        }
        Self {
            d,
            dmin,
            scales,
            mins,
            quants,
        }
    }
}
