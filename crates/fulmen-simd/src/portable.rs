//! The portable implementation, whose vectors are plain arrays. It runs on any CPU.

use std::array::from_fn;

use crate::operands::Int16Pair;
use crate::vectors::{MultiplyAccumulate, Simd};

/// Arrays of `N` lanes in place of SIMD registers.
#[derive(Clone, Copy, Debug)]
pub struct Portable<const N: usize>;

impl<const N: usize> Simd for Portable<N> {
    const LANES: usize = N;
    type Floats = [f32; N];

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> [f32; N] {
        *values
            .first_chunk()
            .expect("the slice holds a whole vector")
    }

    #[inline(always)]
    fn store(self, vector: [f32; N], values: &mut [f32]) {
        values[..N].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn multiply_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|lane| a[lane] * b[lane] + c[lane])
    }
}

impl<const N: usize> MultiplyAccumulate<Int16Pair> for Portable<N> {
    type Operands = [Int16Pair; N];
    type Sums = [i32; N];

    #[inline(always)]
    fn zero(self) -> [i32; N] {
        [0; N]
    }

    #[inline(always)]
    fn broadcast(self, value: Int16Pair) -> [Int16Pair; N] {
        [value; N]
    }

    #[inline(always)]
    fn load_operands(self, values: &[Int16Pair]) -> [Int16Pair; N] {
        *values
            .first_chunk()
            .expect("the slice holds a whole vector")
    }

    #[inline(always)]
    fn add_product(self, sums: [i32; N], a: [Int16Pair; N], b: [Int16Pair; N]) -> [i32; N] {
        let product =
            |lane: usize, half: usize| i32::from(a[lane][half]) * i32::from(b[lane][half]);
        from_fn(|lane| {
            sums[lane]
                .wrapping_add(product(lane, 0))
                .wrapping_add(product(lane, 1))
        })
    }

    #[inline(always)]
    fn to_floats(self, sums: [i32; N]) -> [f32; N] {
        sums.map(|sum| sum as f32)
    }
}
