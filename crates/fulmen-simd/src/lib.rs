//! The innermost loops of matrix products and of the delta rule, written once and compiled for each instruction set.
//!
//! It has no dependency, so that its tests build in seconds for another CPU and run under an emulator.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.
#![allow(unsafe_code)]

/// Implements traits of vectors, each method by one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! methods {
    ($(impl[$($generics:tt)*] $trait:ident$(<$parameter:ty>)? for $type:ty { $($items:tt)* } with {
        $(fn $name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*
    })*) => {$(
        impl<$($generics)*> $trait$(<$parameter>)? for $type {
            $($items)*
            $(
                #[inline(always)]
                fn $name(self, $($argument: $kind),*) -> $result {
                    // SAFETY: holding `self` proves the features, and every pointer is to a slice that was cut to a vector's length.
                    unsafe { $body }
                }
            )*
        }
    )*};
}

mod check;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod recurrence;
mod rounding;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use isa::Isa;
pub use recurrence::{DeltaStep, STRIP, StripRow};
pub use rounding::{MAX_ROUNDED_DEPTH, round};
pub use tile::Slot;

/// The width of a panel of the right-hand matrix.
pub const PANEL: usize = 16;
/// The most rows of the left-hand matrix in one tile. With [`PANEL`], this fills AVX2's registers.
pub const TILE_ROWS: usize = 6;

/// Two rounded values of one sum.
pub type Pair = [i16; 2];

/// One row of a panel: a cache line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct Line<T>(pub [T; PANEL]);

/// Some rows of the left-hand matrix.
#[derive(Clone, Copy)]
pub struct Left<'a, T> {
    /// From the first value of the first row on.
    pub values: &'a [T],
    /// How many values each row has.
    pub depth: usize,
    /// The distance between rows, and between the values of a row.
    pub strides: [usize; 2],
}

/// What sums of rounded values are multiplied by.
#[derive(Clone, Copy)]
pub struct Scales<'a> {
    /// One for each row.
    pub rows: &'a [f32],
    /// One line for each panel.
    pub columns: &'a [Line<f32>],
}

/// Asks for `bytes` to be brought into the second-level cache, without waiting for them.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(bytes: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    for byte in bytes.iter().step_by(64).chain(bytes.last()) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 CPU has SSE, and the address is a reference's.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast()) };
    }
}
