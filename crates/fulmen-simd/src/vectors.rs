//! The SIMD operations that the micro-kernels are written in, and that each instruction set
//! provides.

/// The `f32` vectors of an instruction set. A value of an implementing type proves that the CPU has
/// that instruction set.
pub trait Simd: Copy {
    /// The number of `f32` values in a vector. It divides [`PANEL_WIDTH`](crate::PANEL_WIDTH).
    const LANES: usize;
    type Floats: Copy;

    /// A vector with `value` in every lane.
    fn splat(self, value: f32) -> Self::Floats;
    /// Loads the first `LANES` of `values`.
    fn load(self, values: &[f32]) -> Self::Floats;
    /// Overwrites the first `LANES` of `values`.
    fn store(self, vector: Self::Floats, values: &mut [f32]);
    /// `a · b + c`
    fn multiply_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    /// `a · b`. Adding -0.0 changes no value, whereas adding 0.0 would change a product of -0.0.
    #[inline(always)]
    fn multiply(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
        self.multiply_add(a, b, self.splat(-0.0))
    }
}

/// The inner step of a GEMM whose operands have the element type `T`.
pub trait MultiplyAccumulate<T>: Simd {
    /// A vector of `LANES` elements of type `T`.
    type Operands: Copy;
    /// A vector of `LANES` accumulators.
    type Sums: Copy;

    fn zero(self) -> Self::Sums;
    /// A vector with `value` in every lane.
    fn broadcast(self, value: T) -> Self::Operands;
    /// Loads the first `LANES` of `values`.
    fn load_operands(self, values: &[T]) -> Self::Operands;
    /// `sums + a · b`
    fn add_product(self, sums: Self::Sums, a: Self::Operands, b: Self::Operands) -> Self::Sums;
    fn to_floats(self, sums: Self::Sums) -> Self::Floats;

    /// Called just before a tile's inner loop. It may emit padding that aligns the loop's code.
    #[inline(always)]
    fn align_loop(self) {}
}

impl<V: Simd> MultiplyAccumulate<f32> for V {
    type Operands = V::Floats;
    type Sums = V::Floats;

    #[inline(always)]
    fn zero(self) -> V::Floats {
        self.splat(0.0)
    }

    #[inline(always)]
    fn broadcast(self, value: f32) -> V::Floats {
        self.splat(value)
    }

    #[inline(always)]
    fn load_operands(self, values: &[f32]) -> V::Floats {
        self.load(values)
    }

    #[inline(always)]
    fn add_product(self, sums: V::Floats, a: V::Floats, b: V::Floats) -> V::Floats {
        self.multiply_add(a, b, sums)
    }

    #[inline(always)]
    fn to_floats(self, sums: V::Floats) -> V::Floats {
        sums
    }
}
