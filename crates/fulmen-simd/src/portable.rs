//! Vectors as plain arrays, for any CPU.

use std::array::from_fn;

use crate::Pair;
use crate::tile::{Products, Vectors};

#[derive(Clone, Copy, Debug)]
pub struct Portable<const N: usize>;

impl<const N: usize> Vectors for Portable<N> {
    const LANES: usize = N;
    type Floats = [f32; N];

    #[inline(always)]
    fn splat(self, value: f32) -> [f32; N] {
        [value; N]
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> [f32; N] {
        *values.first_chunk().expect("a vector's worth")
    }

    #[inline(always)]
    fn store(self, vector: [f32; N], values: &mut [f32]) {
        values[..N].copy_from_slice(&vector);
    }

    #[inline(always)]
    fn multiply_add(self, a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] {
        from_fn(|at| a[at] * b[at] + c[at])
    }
}

impl<const N: usize> Products<Pair> for Portable<N> {
    type Factors = [Pair; N];
    type Sums = [i32; N];

    #[inline(always)]
    fn zero(self) -> [i32; N] {
        [0; N]
    }

    #[inline(always)]
    fn spread(self, value: Pair) -> [Pair; N] {
        [value; N]
    }

    #[inline(always)]
    fn factors(self, values: &[Pair]) -> [Pair; N] {
        *values.first_chunk().expect("a vector's worth")
    }

    #[inline(always)]
    fn add_product(self, sums: [i32; N], a: [Pair; N], b: [Pair; N]) -> [i32; N] {
        let product = |at: usize, half: usize| i32::from(a[at][half]) * i32::from(b[at][half]);
        from_fn(|at| {
            sums[at]
                .wrapping_add(product(at, 0))
                .wrapping_add(product(at, 1))
        })
    }

    #[inline(always)]
    fn to_floats(self, sums: [i32; N]) -> [f32; N] {
        sums.map(|sum| sum as f32)
    }
}
