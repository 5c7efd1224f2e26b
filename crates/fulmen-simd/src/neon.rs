//! The implementation for NEON. It has no int16 GEMM of its own, and uses the portable one.

use std::arch::aarch64::*;

use crate::vectors::Simd;

/// Every 64-bit Arm CPU has NEON, so nothing needs to be detected.
#[derive(Clone, Copy, Debug)]
pub struct Neon;

impl_with_intrinsics! {
    impl[] Simd for Neon {
        const LANES: usize = 4;
        type Floats = float32x4_t;
    } with {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn load(values: &[f32]) -> float32x4_t = vld1q_f32(values[..4].as_ptr());
        fn store(vector: float32x4_t, values: &mut [f32]) -> () =
            vst1q_f32(values[..4].as_mut_ptr(), vector);
        fn multiply_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t =
            vfmaq_f32(c, a, b);
    }
}
