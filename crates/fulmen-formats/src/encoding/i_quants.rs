//! The I-quants IQ3_XXS, IQ3_S and IQ2_S, whose levels come from the points of a codebook (ggml's
//! grid): `value = sign × base scale × (2 × scale code + 1) × level`.
//!
//! An *octet* is eight consecutive values, whose signs share a byte.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::UnalignedF16;
use super::block::{QuantizedBlock, SUB_BLOCK_LEN};
use super::codebook::{Codebook, QK_K, ScaleEstimate};
use super::fit::{argmin, error_weights};

const SUB_BLOCKS: usize = QK_K / SUB_BLOCK_LEN;

// The points and their levels are ggml's; see NOTICE.
pub static IQ3_XXS: Codebook<4, 256> = Codebook::new(
    include_bytes!("codebooks/iq3_xxs.txt"),
    &[4., 12., 20., 28., 36., 44., 52., 62.],
    ScaleEstimate {
        max_level: 62.0,
        rms_level: 30.0,
    },
);
pub static IQ3_S: Codebook<4, 512> = Codebook::new(
    include_bytes!("codebooks/iq3_s.txt"),
    &[1., 3., 5., 7., 9., 11., 13., 15.],
    ScaleEstimate {
        max_level: 15.0,
        rms_level: 7.5,
    },
);
pub static IQ2_S: Codebook<8, 1024> = Codebook::new(
    include_bytes!("codebooks/iq2_s.txt"),
    &[8., 25., 43.],
    ScaleEstimate {
        max_level: 52.0,
        rms_level: 23.0,
    },
);

/// Returns the magnitudes, and one byte for each octet in which a set bit marks a negative value.
#[inline(always)]
fn split_signs(values: &[f32]) -> ([f32; QK_K], [u8; QK_K / 8]) {
    let signs = |octet: usize| {
        (0..8).fold(0, |bits, i| {
            bits | (u8::from(values[8 * octet + i] < 0.0) << i)
        })
    };
    (from_fn(|i| values[i].abs()), from_fn(signs))
}

/// Sets eight `values` to `scale × magnitudes`, negated where the bit in `signs` is set.
#[inline(always)]
fn write_signed_octet(values: &mut [f32], scale: f32, magnitudes: &[f32], signs: u8) {
    for i in 0..8 {
        let sign = ((u32::from(signs) >> i) & 1) << 31;
        values[i] = f32::from_bits((scale * magnitudes[i]).to_bits() ^ sign);
    }
}

/// The multiple of the base scale that the low four bits of `scale_code` stand for.
#[inline(always)]
fn odd_multiple(scale_code: u8) -> f32 {
    f32::from(2 * (scale_code & 0x0F) + 1)
}

/// ggml's `block_iq3_xxs`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq3Xxs {
    /// Four times the base scale.
    d: UnalignedF16,
    /// The grid indices, each for four values.
    qs: [[u8; 8]; SUB_BLOCKS],
    /// For each sub-block, a little-endian word with seven sign bits for each octet, and the scale
    /// code in the top four bits. An octet's eighth sign makes its number of negative values even.
    scales_and_signs: [[u8; 4]; SUB_BLOCKS],
}

const _: () = assert!(size_of::<Iq3Xxs>() == 98);

impl QuantizedBlock for Iq3Xxs {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let weights = error_weights::<QK_K>(values, importance);
        let (mut magnitudes, mut signs) = split_signs(values);
        // An odd number of negative values cannot be stored, so the sign that matters least flips.
        for (octet, octet_signs) in signs.iter_mut().enumerate() {
            if octet_signs.count_ones() % 2 == 1 {
                let start = 8 * octet;
                let costs: [f32; 8] = from_fn(|i| weights[start + i] * magnitudes[start + i]);
                let cheapest = argmin(&costs);
                *octet_signs ^= 1 << cheapest;
                magnitudes[start + cheapest] *= -1.0;
            }
        }
        let fit = IQ3_XXS.fit::<8>(&magnitudes, &weights);
        let scale_and_signs = |sub_block: usize| {
            let mut word = u32::from(fit.scale_codes[sub_block]) << 28;
            for octet in 0..4 {
                word |= u32::from(signs[4 * sub_block + octet] & 0x7F) << (7 * octet);
            }
            word.to_le_bytes()
        };
        Self {
            d: UnalignedF16::new(4.0 * fit.base_scale),
            qs: from_fn(|sub_block| from_fn(|i| fit.grid_indices[8 * sub_block + i] as u8)),
            scales_and_signs: from_fn(scale_and_signs),
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let word = u32::from_le_bytes(self.scales_and_signs[sub_block]);
        let scale = self.d.get() * odd_multiple((word >> 28) as u8) / 4.0;
        for (octet, values) in values.chunks_exact_mut(8).enumerate() {
            let indices = &self.qs[sub_block][2 * octet..];
            let points = [
                IQ3_XXS.points[usize::from(indices[0])],
                IQ3_XXS.points[usize::from(indices[1])],
            ];
            let stored_signs = (word >> (7 * octet)) as u8 & 0x7F;
            // The shift keeps only the count's lowest bit, which is its parity.
            let eighth_sign = (stored_signs.count_ones() as u8) << 7;
            write_signed_octet(
                values,
                scale,
                points.as_flattened(),
                stored_signs | eighth_sign,
            );
        }
    }
}

/// ggml's `block_iq3_s`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq3S {
    /// The base scale.
    d: UnalignedF16,
    /// The low eight bits of the grid indices, each for four values.
    qs: [[u8; 8]; SUB_BLOCKS],
    /// The ninth bits of each sub-block's eight grid indices.
    qh: [u8; SUB_BLOCKS],
    signs: [u8; QK_K / 8],
    /// The scale codes, of two sub-blocks in each byte.
    scales: [u8; SUB_BLOCKS / 2],
}

const _: () = assert!(size_of::<Iq3S>() == 110);

impl QuantizedBlock for Iq3S {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (magnitudes, signs) = split_signs(values);
        let fit = IQ3_S.fit::<8>(&magnitudes, &error_weights(values, importance));
        let high_bits = |sub_block: usize| {
            let mut bits = 0u8;
            for i in 0..8 {
                bits |= ((fit.grid_indices[8 * sub_block + i] >> 8) as u8) << i;
            }
            bits
        };
        Self {
            d: UnalignedF16::new(fit.base_scale),
            qs: from_fn(|sub_block| from_fn(|i| fit.grid_indices[8 * sub_block + i] as u8)),
            qh: from_fn(high_bits),
            signs,
            scales: pack_scale_codes(&fit.scale_codes),
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let scale_code = self.scales[sub_block / 2] >> (sub_block % 2 * 4);
        let scale = self.d.get() * odd_multiple(scale_code);
        let point = |i: usize| {
            let low_bits = usize::from(self.qs[sub_block][i]);
            let ninth_bit = usize::from((self.qh[sub_block] >> i) & 1);
            IQ3_S.points[low_bits | (ninth_bit << 8)]
        };
        for (octet, values) in values.chunks_exact_mut(8).enumerate() {
            let points = [point(2 * octet), point(2 * octet + 1)];
            let signs = self.signs[4 * sub_block + octet];
            write_signed_octet(values, scale, points.as_flattened(), signs);
        }
    }
}

/// ggml's `block_iq2_s`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq2S {
    /// Eight times the base scale.
    d: UnalignedF16,
    /// The low eight bits of the grid indices, each for one octet.
    qs: [[u8; 4]; SUB_BLOCKS],
    signs: [u8; QK_K / 8],
    /// The high two bits of each sub-block's four grid indices.
    qh: [u8; SUB_BLOCKS],
    /// The scale codes of the two halves of each sub-block.
    scales: [u8; SUB_BLOCKS],
}

const _: () = assert!(size_of::<Iq2S>() == 82);

impl QuantizedBlock for Iq2S {
    const SUB_BLOCKS: usize = SUB_BLOCKS;

    #[inline(always)]
    fn quantize(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (magnitudes, signs) = split_signs(values);
        let fit = IQ2_S.fit::<2>(&magnitudes, &error_weights(values, importance));
        let high_bits = |sub_block: usize| {
            let mut bits = 0u8;
            for i in 0..4 {
                bits |= ((fit.grid_indices[4 * sub_block + i] >> 8) as u8) << (2 * i);
            }
            bits
        };
        Self {
            d: UnalignedF16::new(8.0 * fit.base_scale),
            qs: from_fn(|sub_block| from_fn(|i| fit.grid_indices[4 * sub_block + i] as u8)),
            signs,
            qh: from_fn(high_bits),
            scales: pack_scale_codes(&fit.scale_codes),
        }
    }

    #[inline(always)]
    fn dequantize(&self, sub_block: usize, values: &mut [f32; SUB_BLOCK_LEN]) {
        let base_scale = self.d.get() / 8.0;
        for (octet, values) in values.chunks_exact_mut(8).enumerate() {
            let low_bits = usize::from(self.qs[sub_block][octet]);
            let high_bits = usize::from((self.qh[sub_block] >> (2 * octet)) & 3);
            let point = &IQ2_S.points[low_bits | (high_bits << 8)];
            let scale = base_scale * odd_multiple(self.scales[sub_block] >> (octet / 2 * 4));
            write_signed_octet(values, scale, point, self.signs[4 * sub_block + octet]);
        }
    }
}

/// Packs 4-bit scale codes, two in each byte with the first in the low nibble.
#[inline(always)]
fn pack_scale_codes<const BYTES: usize>(codes: &[u8; 16]) -> [u8; BYTES] {
    from_fn(|i| codes[2 * i] | (codes[2 * i + 1] << 4))
}
