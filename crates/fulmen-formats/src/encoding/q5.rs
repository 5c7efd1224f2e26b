//! Q5_0 and Q5_1: 32 values of five bits. They stand in for K-quants where rows are no multiple of 256.

use bytemuck::{Pod, Zeroable};

use super::bits::{Half, Nibbles};
use super::fit::{Group, Integers, Line, weights};
use super::{Packed, RUN};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Codes {
    fifth_bits: [u8; 4],
    low_bits: Nibbles,
}

impl Codes {
    #[inline(always)]
    fn new(codes: [u8; RUN]) -> Self {
        let fifth_bits = (0..RUN).fold(0, |bits, at| bits | u32::from(codes[at] >> 4) << at);
        Self {
            fifth_bits: fifth_bits.to_le_bytes(),
            low_bits: Nibbles::new(&codes),
        }
    }

    #[inline(always)]
    fn unpack(&self, values: &mut [f32; RUN], value_of: impl Fn(i32) -> f32) {
        let (fifth_bits, low_bits) = (u32::from_le_bytes(self.fifth_bits), self.low_bits.get());
        for (at, value) in values.iter_mut().enumerate() {
            *value = value_of(i32::from(low_bits[at]) | ((fifth_bits >> at & 1) << 4) as i32);
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_0 {
    scale: Half,
    codes: Codes,
}

const _: () = assert!(size_of::<Q5_0>() == 22);

impl Packed for Q5_0 {
    const RUNS: usize = 1;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        type Signed = Integers<-16, 15>;
        let weights = weights::<RUN>(values, importance);
        let scale = Half::new(Group::of(values, &weights, RUN, 0).fit_scale::<Signed>(1.0));
        Self {
            scale,
            codes: Codes::new(
                Line {
                    scale: scale.get(),
                    offset: 0.0,
                }
                .codes::<Signed, RUN>(values),
            ),
        }
    }

    #[inline(always)]
    fn unpack(&self, _: usize, values: &mut [f32; RUN]) {
        let scale = self.scale.get();
        self.codes.unpack(values, |code| scale * (code - 16) as f32);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Q5_1 {
    scale: Half,
    offset: Half,
    codes: Codes,
}

const _: () = assert!(size_of::<Q5_1>() == 24);

impl Packed for Q5_1 {
    const RUNS: usize = 1;

    #[inline(always)]
    fn pack(values: &[f32], importance: Option<&[f32]>) -> Self {
        type Unsigned = Integers<0, 31>;
        let weights = weights::<RUN>(values, importance);
        let line = Group::of(values, &weights, RUN, 0).fit_line::<Unsigned>(f32::MAX);
        let (scale, offset) = (Half::new(line.scale), Half::new(line.offset));
        let codes = Line {
            scale: scale.get(),
            offset: offset.get(),
        }
        .codes::<Unsigned, RUN>(values);
        Self {
            scale,
            offset,
            codes: Codes::new(codes),
        }
    }

    #[inline(always)]
    fn unpack(&self, _: usize, values: &mut [f32; RUN]) {
        let (scale, offset) = (self.scale.get(), self.offset.get());
        self.codes
            .unpack(values, |code| scale * code as f32 + offset);
    }
}
