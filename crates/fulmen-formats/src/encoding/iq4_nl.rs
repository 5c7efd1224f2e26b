//! IQ4_NL: 32 values on 16 uneven levels. It stands in for I-quants where rows are no multiple of 256.

use bytemuck::{Pod, Zeroable};

use super::bits::{Half, Nibbles};
use super::fit::{Group, Levels, Line, weights};
use super::{Packed, RUN};

pub const LEVELS: [f32; 16] = [
    -127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.,
];

struct Uneven;

impl Levels for Uneven {
    const LOWEST: f32 = LEVELS[0];
    const HIGHEST: f32 = LEVELS[15];

    /// A binary search made of selections alone, so that it vectorizes.
    #[inline(always)]
    fn nearest(value: f32) -> f32 {
        let pick = |upper: usize, low: f32, high: f32| {
            if value > (LEVELS[upper - 1] + LEVELS[upper]) / 2.0 {
                high
            } else {
                low
            }
        };
        let of_two = |first: usize| pick(first + 1, LEVELS[first], LEVELS[first + 1]);
        let of_four = |first: usize| pick(first + 2, of_two(first), of_two(first + 2));
        pick(
            8,
            pick(4, of_four(0), of_four(4)),
            pick(12, of_four(8), of_four(12)),
        )
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Iq4Nl {
    scale: Half,
    codes: Nibbles,
}

const _: () = assert!(size_of::<Iq4Nl>() == 18);

impl Packed for Iq4Nl {
    const RUNS: usize = 1;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        let weights = weights::<RUN>(values, importance);
        let scale = Half::new(Group::of(values, &weights, RUN, 0).fit_scale::<Uneven>(12.0));
        let line = Line {
            scale: scale.get(),
            offset: 0.0,
        };
        let mut codes = [0; RUN];
        for (code, &value) in codes.iter_mut().zip(&values[..RUN]) {
            let level = line.level::<Uneven>(value);
            *code = LEVELS.iter().map(|&other| u8::from(other < level)).sum();
        }
        Self {
            scale,
            codes: Nibbles::new(&codes),
        }
    }

    #[inline(always)]
    fn unpack(&self, _: usize, values: &mut [f32; RUN]) {
        let scale = self.scale.get();
        for (value, code) in values.iter_mut().zip(self.codes.get()) {
            *value = scale * LEVELS[usize::from(code & 15)];
        }
    }
}
