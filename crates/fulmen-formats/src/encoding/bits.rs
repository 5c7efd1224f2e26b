//! The small fields that blocks are made of.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::RUN;

/// A little-endian `f16` with alignment 1.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Half([u8; 2]);

impl Half {
    /// The nearest finite value.
    #[inline(always)]
    pub fn new(value: f32) -> Self {
        let largest = f16::MAX.to_f32_const();
        Self(f16::from_f32_const(value.clamp(-largest, largest)).to_le_bytes())
    }

    /// The nearest value that is no smaller in magnitude. A tiny step must not round to one that cannot
    /// reach its block's values.
    #[inline(always)]
    pub fn at_least(value: f32) -> Self {
        let nearest = Self::new(value);
        let is_short = nearest.get().abs() < value.abs().min(f16::MAX.to_f32_const());
        Self((u16::from_le_bytes(nearest.0) + u16::from(is_short)).to_le_bytes())
    }

    #[inline(always)]
    pub fn get(self) -> f32 {
        // The `const` conversion inlines; the other one detects CPU features on each call.
        f16::from_le_bytes(self.0).to_f32_const()
    }
}

/// The low four bits of 32 codes: the first 16 in the low halves of the bytes, and the rest in the high.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Nibbles([u8; RUN / 2]);

impl Nibbles {
    #[inline(always)]
    pub fn new(codes: &[u8; RUN]) -> Self {
        Self(std::array::from_fn(|at| {
            codes[at] & 15 | codes[at + RUN / 2] << 4
        }))
    }

    #[inline(always)]
    pub fn get(&self) -> [u8; RUN] {
        let mut codes = [0; RUN];
        for (at, byte) in self.0.iter().enumerate() {
            (codes[at], codes[at + RUN / 2]) = (byte & 15, byte >> 4);
        }
        codes
    }
}
