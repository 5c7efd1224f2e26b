//! IQ3_XXS, IQ3_S and IQ2_S: 256 values as signs, and points of a codebook.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::Half;
use super::codebook::{Codebook, Fit, VALUES};
use super::fit::{best_lane, weights};
use super::{Packed, RUN};

const RUNS: usize = VALUES / RUN;

// The points and their levels are ggml's; see NOTICE.
pub static IQ3_XXS: Codebook<4, 256> = Codebook::new(
    include_bytes!("codebooks/iq3_xxs.txt"),
    &[4., 12., 20., 28., 36., 44., 52., 62.],
    [62.0, 30.0],
);
pub static IQ3_S: Codebook<4, 512> = Codebook::new(
    include_bytes!("codebooks/iq3_s.txt"),
    &[1., 3., 5., 7., 9., 11., 13., 15.],
    [15.0, 7.5],
);
pub static IQ2_S: Codebook<8, 1024> = Codebook::new(
    include_bytes!("codebooks/iq2_s.txt"),
    &[8., 25., 43.],
    [52.0, 23.0],
);

/// The magnitudes, and a byte for each eight values whose bits mark the negative ones.
#[inline(always)]
fn split_signs(values: &[f32]) -> ([f32; VALUES], [u8; VALUES / 8]) {
    let signs = |eight: usize| {
        (0..8).fold(0, |bits, at| {
            bits | u8::from(values[8 * eight + at] < 0.0) << at
        })
    };
    (from_fn(|at| values[at].abs()), from_fn(signs))
}

/// Fills eight values.
#[inline(always)]
fn join_signs(values: &mut [f32], scale: f32, magnitudes: &[f32], signs: u8) {
    for at in 0..8 {
        let sign = (u32::from(signs) >> at & 1) << 31;
        values[at] = f32::from_bits((scale * magnitudes[at]).to_bits() ^ sign);
    }
}

#[inline(always)]
fn multiple(scale_code: u8) -> f32 {
    f32::from(2 * (scale_code & 15) + 1)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq3Xxs {
    /// Four times the unit.
    scale: Half,
    points: [[u8; 8]; RUNS],
    /// For each run, seven signs of each eight values and then the scale code. The eighth sign makes
    /// the number of negatives even.
    signs_and_scales: [[u8; 4]; RUNS],
}

const _: () = assert!(size_of::<Iq3Xxs>() == 98);

impl Packed for Iq3Xxs {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let weights = weights::<VALUES>(values, importance);
        let (mut magnitudes, mut signs) = split_signs(values);
        for (eight, signs) in signs
            .iter_mut()
            .enumerate()
            .filter(|(_, signs)| signs.count_ones() % 2 == 1)
        {
            let cheapest = best_lane(&from_fn::<_, 8, _>(|at| {
                weights[8 * eight + at] * magnitudes[8 * eight + at]
            }));
            *signs ^= 1 << cheapest;
            magnitudes[8 * eight + cheapest] *= -1.0;
        }
        let Fit {
            unit,
            scale_codes,
            points,
        } = IQ3_XXS.fit::<8>(&magnitudes, &weights);
        let word = |run: usize| {
            let signs = (0..4).fold(0, |bits, eight| {
                bits | u32::from(signs[4 * run + eight] & 127) << (7 * eight)
            });
            (signs | u32::from(scale_codes[run]) << 28).to_le_bytes()
        };
        Self {
            scale: Half::new(4.0 * unit),
            points: from_fn(|run| from_fn(|at| points[8 * run + at] as u8)),
            signs_and_scales: from_fn(word),
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let word = u32::from_le_bytes(self.signs_and_scales[run]);
        let scale = self.scale.get() * multiple((word >> 28) as u8) / 4.0;
        for (eight, values) in values.chunks_exact_mut(8).enumerate() {
            let codes = &self.points[run][2 * eight..];
            let points = [
                IQ3_XXS.points[usize::from(codes[0])],
                IQ3_XXS.points[usize::from(codes[1])],
            ];
            let seven = (word >> (7 * eight)) as u8 & 127;
            join_signs(
                values,
                scale,
                points.as_flattened(),
                seven | (seven.count_ones() as u8) << 7,
            );
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq3S {
    unit: Half,
    low_bits: [[u8; 8]; RUNS],
    ninth_bits: [u8; RUNS],
    signs: [u8; VALUES / 8],
    /// Two runs in each byte.
    scale_codes: [u8; RUNS / 2],
}

const _: () = assert!(size_of::<Iq3S>() == 110);

impl Packed for Iq3S {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (magnitudes, signs) = split_signs(values);
        let Fit {
            unit,
            scale_codes,
            points,
        } = IQ3_S.fit::<8>(&magnitudes, &weights(values, importance));
        Self {
            unit: Half::new(unit),
            low_bits: from_fn(|run| from_fn(|at| points[8 * run + at] as u8)),
            ninth_bits: from_fn(|run| {
                (0..8).fold(0, |bits, at| {
                    bits | ((points[8 * run + at] >> 8) as u8) << at
                })
            }),
            signs,
            scale_codes: from_fn(|pair| scale_codes[2 * pair] | scale_codes[2 * pair + 1] << 4),
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let scale = self.unit.get() * multiple(self.scale_codes[run / 2] >> (run % 2 * 4));
        let point = |at: usize| {
            IQ3_S.points[usize::from(self.low_bits[run][at])
                | usize::from(self.ninth_bits[run] >> at & 1) << 8]
        };
        for (eight, values) in values.chunks_exact_mut(8).enumerate() {
            let points = [point(2 * eight), point(2 * eight + 1)];
            join_signs(
                values,
                scale,
                points.as_flattened(),
                self.signs[4 * run + eight],
            );
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq2S {
    /// Eight times the unit.
    scale: Half,
    low_bits: [[u8; 4]; RUNS],
    signs: [u8; VALUES / 8],
    /// Two bits for each point of a run.
    high_bits: [u8; RUNS],
    /// One for each half of a run.
    scale_codes: [u8; RUNS],
}

const _: () = assert!(size_of::<Iq2S>() == 82);

impl Packed for Iq2S {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (magnitudes, signs) = split_signs(values);
        let Fit {
            unit,
            scale_codes,
            points,
        } = IQ2_S.fit::<2>(&magnitudes, &weights(values, importance));
        let high_bits = |run: usize| {
            (0..4).fold(0, |bits, at| {
                bits | ((points[4 * run + at] >> 8) as u8) << (2 * at)
            })
        };
        Self {
            scale: Half::new(8.0 * unit),
            low_bits: from_fn(|run| from_fn(|at| points[4 * run + at] as u8)),
            signs,
            high_bits: from_fn(high_bits),
            scale_codes: from_fn(|run| scale_codes[2 * run] | scale_codes[2 * run + 1] << 4),
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let unit = self.scale.get() / 8.0;
        for (eight, values) in values.chunks_exact_mut(8).enumerate() {
            let point = usize::from(self.low_bits[run][eight])
                | usize::from(self.high_bits[run] >> (2 * eight) & 3) << 8;
            let scale = unit * multiple(self.scale_codes[run] >> (eight / 2 * 4));
            join_signs(
                values,
                scale,
                &IQ2_S.points[point],
                self.signs[4 * run + eight],
            );
        }
    }
}
