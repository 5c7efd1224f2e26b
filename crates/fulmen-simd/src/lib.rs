//! The micro-kernels of the CPU backend: the innermost loops of matrix multiplication (GEMM) and of
//! the gated delta rule. Each is written once, and compiled for each instruction set.
//!
//! A GEMM computes `output += lhs · rhs`, where `depth` is the dimension that is summed over. As in
//! BLIS, the caller packs the right-hand matrix into *panels* of [`PANEL_WIDTH`] columns, and
//! passes up to [`TILE_ROWS`] rows of the left-hand matrix at a time. The operands are `f32`, or
//! 16-bit integers from [`quantize_i16`].
//!
//! The crate has no dependencies, so that its tests build in seconds for another CPU and run under
//! an emulator.
//!
//! Internal to Fulmen; only the `fulmen` crate is a public API.
#![allow(unsafe_code)]

/// Implements the traits of [`vectors`] for an instruction set, with one expression of intrinsics
/// for each method. Each method also gets a `self` parameter, and is always inlined.
///
/// ```text
/// impl[GENERICS] Trait for Type { ASSOCIATED ITEMS } with {
///     fn method(ARGUMENTS) -> Result = EXPRESSION;
/// }
/// ```
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! impl_with_intrinsics {
    ($(
        impl[$($generics:tt)*] $trait:ident$(<$parameter:ty>)? for $type:ty {
            $($items:tt)*
        } with {
            $(fn $name:ident($($argument:ident: $argument_type:ty),*) -> $result:ty = $body:expr;)*
        }
    )*) => {$(
        impl<$($generics)*> $trait$(<$parameter>)? for $type {
            $($items)*
            $(
                #[inline(always)]
                fn $name(self, $($argument: $argument_type),*) -> $result {
                    // SAFETY: a value of this type proves that the CPU has the features, and every
                    // pointer comes from a slice that was cut to a vector's length.
                    unsafe { $body }
                }
            )*
        }
    )*};
}

mod delta_rule;
mod gemm;
mod isa;
#[cfg(target_arch = "aarch64")]
mod neon;
mod operands;
mod portable;
mod quantize;
#[cfg(test)]
mod tests;
mod vectors;
mod wide_rows;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use delta_rule::{DeltaStep, STRIP_WIDTH, StripRow};
pub use gemm::OutputSlot;
pub use isa::Isa;
pub use operands::{Int16Pair, Int16Scales, LhsRows, PANEL_WIDTH, PanelRow, TILE_ROWS};
pub use quantize::{MAX_INT16_DEPTH, quantize_i16};
pub use wide_rows::{WIDE_ROW_COLUMNS, WideGemm, WideRow};

/// Asks for `values` to be brought into the second-level cache, without waiting for them. It does
/// nothing on CPUs other than x86-64.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        const CACHE_LINE_BYTES: usize = 64;

        // An unaligned slice can end in a cache line that the steps do not reach.
        let values_per_line = CACHE_LINE_BYTES / size_of::<T>();
        for value in values.iter().step_by(values_per_line).chain(values.last()) {
            // SAFETY: every x86-64 CPU has SSE, and the address comes from a reference.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(value).cast()) };
        }
    }
}
