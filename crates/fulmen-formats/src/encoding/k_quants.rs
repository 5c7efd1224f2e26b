//! Q4_K, Q5_K and Q6_K: 256 values in groups, whose own scales are small multiples of the block's.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::bits::Half;
use super::fit::{Group, Integers, LANES, Levels, Line, Lines, larger, low_byte, weights};
use super::{Packed, RUN};

const RUNS: usize = 8;
const VALUES: usize = RUNS * RUN;
/// The size of a group in Q6_K.
const HALF_RUN: usize = RUN / 2;

/// The line of each run of Q4_K and Q5_K, as 6-bit multiples of two units.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RunLines {
    scale_unit: Half,
    /// Offsets are stored negated.
    offset_unit: Half,
    /// Four scales, four offsets, then the other runs' low bits. Their high bits top the first eight bytes.
    multiples: [u8; 12],
}

impl RunLines {
    /// The lines for `values`, and each run's codes.
    #[inline(always)]
    fn fit<L: Levels>(values: &[f32], importance: Option<&[f32]>) -> (Self, [[u8; RUN]; RUNS]) {
        type Multiples = Integers<0, 63>;
        let weights = weights::<VALUES>(values, importance);
        let mut ideal = [Line::default(); RUNS];
        for (run, line) in ideal.iter_mut().enumerate() {
            *line = Group::of(values, &weights, RUN, run).fit_line::<L>(0.0);
        }
        let unit = |part: fn(&Line) -> f32| {
            Half::at_least(ideal.iter().map(part).fold(0.0, larger) / 63.0)
        };
        let (scale_unit, offset_unit) = (unit(|line| line.scale), unit(|line| -line.offset));
        let (per_scale, per_offset) = (scale_unit.get(), -offset_unit.get());

        let (mut multiples, mut codes) = ([0; 12], [[0; RUN]; RUNS]);
        for (run, line) in ideal.iter().enumerate() {
            // The nearest multiples are often not the best, so the four by four around them are tried.
            let near = |ideal: f32, index: usize| Multiples::nearest(ideal - 1.5 + index as f32);
            let scales: [f32; LANES] = from_fn(|lane| near(line.scale / per_scale, lane / 4));
            let offsets: [f32; LANES] = from_fn(|lane| near(line.offset / per_offset, lane % 4));
            let lines = Lines {
                scales: scales.map(|count| count * per_scale),
                offsets: offsets.map(|count| count * per_offset),
            };
            let lane = Group::of(values, &weights, RUN, run).choose::<L>(&lines);
            codes[run] = lines.lane(lane).codes::<L, RUN>(&values[run * RUN..]);
            let (scale, offset) = (low_byte(scales[lane]), low_byte(offsets[lane]));
            if run < 4 {
                (multiples[run], multiples[run + 4]) = (scale, offset);
            } else {
                multiples[run + 4] = scale & 15 | offset << 4;
                multiples[run - 4] |= scale >> 4 << 6;
                multiples[run] |= offset >> 4 << 6;
            }
        }
        (
            Self {
                scale_unit,
                offset_unit,
                multiples,
            },
            codes,
        )
    }

    #[inline(always)]
    fn get(&self, run: usize) -> Line {
        let bytes = &self.multiples;
        let (scale, offset) = match run {
            0..4 => (bytes[run] & 63, bytes[run + 4] & 63),
            _ => (
                bytes[run + 4] & 15 | bytes[run - 4] >> 6 << 4,
                bytes[run + 4] >> 4 | bytes[run] >> 6 << 4,
            ),
        };
        Line {
            scale: self.scale_unit.get() * f32::from(scale),
            offset: -(self.offset_unit.get() * f32::from(offset)),
        }
    }
}

/// The low four bits of two runs' codes, side by side in the same bytes.
#[inline(always)]
fn share_bytes(low: &[u8; RUN], high: &[u8; RUN]) -> [u8; RUN] {
    from_fn(|at| low[at] & 15 | high[at] << 4)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q4K {
    lines: RunLines,
    codes: [[u8; RUN]; 4],
}

const _: () = assert!(size_of::<Q4K>() == 144);

impl Packed for Q4K {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (lines, codes) = RunLines::fit::<Integers<0, 15>>(values, importance);
        Self {
            lines,
            codes: from_fn(|pair| share_bytes(&codes[2 * pair], &codes[2 * pair + 1])),
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let Line { scale, offset } = self.lines.get(run);
        for (value, &byte) in values.iter_mut().zip(&self.codes[run / 2]) {
            *value = scale * (i32::from(byte) >> (run % 2 * 4) & 15) as f32 + offset;
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5K {
    lines: RunLines,
    /// Bit `r` belongs to run `r`.
    fifth_bits: [u8; RUN],
    low_bits: [[u8; RUN]; 4],
}

const _: () = assert!(size_of::<Q5K>() == 176);

impl Packed for Q5K {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let (lines, codes) = RunLines::fit::<Integers<0, 31>>(values, importance);
        Self {
            lines,
            fifth_bits: from_fn(|at| {
                (0..RUNS).fold(0, |bits, run| bits | codes[run][at] >> 4 << run)
            }),
            low_bits: from_fn(|pair| share_bytes(&codes[2 * pair], &codes[2 * pair + 1])),
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let Line { scale, offset } = self.lines.get(run);
        for ((value, &low), &fifth) in values
            .iter_mut()
            .zip(&self.low_bits[run / 2])
            .zip(&self.fifth_bits)
        {
            let code = i32::from(low) >> (run % 2 * 4) & 15 | (i32::from(fifth) >> run & 1) << 4;
            *value = scale * code as f32 + offset;
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q6K {
    /// In each half of the block, runs 0 and 2 share bytes, and so do 1 and 3.
    low_bits: [[u8; RUN]; 4],
    /// Two bits for each run of a half.
    high_bits: [[u8; RUN]; 2],
    multiples: [i8; VALUES / HALF_RUN],
    unit: Half,
}

const _: () = assert!(size_of::<Q6K>() == 210);

impl Packed for Q6K {
    const RUNS: usize = RUNS;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        type Signed = Integers<-32, 31>;
        let weights = weights::<VALUES>(values, importance);
        let mut ideal = [0.0; VALUES / HALF_RUN];
        for (index, scale) in ideal.iter_mut().enumerate() {
            *scale = Group::of(values, &weights, HALF_RUN, index).fit_scale::<Signed>(1.0);
        }
        let extreme = ideal.iter().fold(
            0f32,
            |far, &scale| if scale.abs() > far.abs() { scale } else { far },
        );
        let unit = Half::at_least(extreme / -128.0);

        let (mut multiples, mut codes) = ([0; VALUES / HALF_RUN], [[0; RUN]; RUNS]);
        let groups = codes.as_flattened_mut().as_chunks_mut::<HALF_RUN>().0;
        for (index, (codes, ideal)) in groups.iter_mut().zip(ideal).enumerate() {
            let first = ideal / unit.get() - (LANES - 1) as f32 / 2.0;
            let counts: [f32; LANES] =
                from_fn(|lane| Integers::<-128, 127>::nearest(first + lane as f32));
            let lines = Lines::through_zero(counts.map(|count| count * unit.get()));
            let group = Group::of(values, &weights, HALF_RUN, index);
            let lane = group.choose::<Signed>(&lines);
            multiples[index] = low_byte(counts[lane]) as i8;
            *codes = lines.lane(lane).codes::<Signed, HALF_RUN>(group.values);
        }
        let high_bits = |half: usize, at: usize| {
            (0..4).fold(0, |bits, run| {
                bits | codes[4 * half + run][at] >> 4 << (2 * run)
            })
        };
        Self {
            low_bits: [0, 1, 4, 5].map(|run| share_bytes(&codes[run], &codes[run + 2])),
            high_bits: from_fn(|half| from_fn(|at| high_bits(half, at))),
            multiples,
            unit,
        }
    }

    #[inline(always)]
    fn unpack(&self, run: usize, values: &mut [f32; RUN]) {
        let (half, within) = (run / 4, run % 4);
        let (low, high) = (&self.low_bits[2 * half + within % 2], &self.high_bits[half]);
        let (unit, multiples) = (self.unit.get(), &self.multiples[2 * run..]);
        let scales = [
            unit * f32::from(multiples[0]),
            unit * f32::from(multiples[1]),
        ];
        for (at, value) in values.iter_mut().enumerate() {
            let code = i32::from(low[at]) >> (within / 2 * 4) & 15
                | (i32::from(high[at]) >> (2 * within) & 3) << 4;
            *value = scales[at / HALF_RUN] * (code - 32) as f32;
        }
    }
}
