//! NEON, which every 64-bit Arm CPU has.

use std::arch::aarch64::*;

use crate::tile::Vectors;

#[derive(Clone, Copy, Debug)]
pub struct Neon;

methods! {
    impl[] Vectors for Neon {
        const LANES: usize = 4;
        type Floats = float32x4_t;
    } with {
        fn splat(value: f32) -> float32x4_t = vdupq_n_f32(value);
        fn load(values: &[f32]) -> float32x4_t = vld1q_f32(values[..4].as_ptr());
        fn store(vector: float32x4_t, values: &mut [f32]) -> () = vst1q_f32(values[..4].as_mut_ptr(), vector);
        fn multiply_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t = vfmaq_f32(c, a, b);
    }
}
