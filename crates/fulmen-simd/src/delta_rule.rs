//! One token of the gated delta rule, on a strip of columns of one head's state.
//!
//! The columns of the state are independent of each other, and a strip is small enough to stay in
//! the first-level cache from one token to the next.

use crate::vectors::Simd;

/// The number of columns in a strip.
pub const STRIP_WIDTH: usize = 32;

/// One row of a strip of the state, or the matching columns of a value or an output. It is aligned
/// to a cache line, which is 64 bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct StripRow(pub [f32; STRIP_WIDTH]);

/// One token's inputs to the gated delta rule, where `S` is a `[key_dim, STRIP_WIDTH]` strip:
///
/// ```text
/// v_new  = beta·(value − decay·Sᵀ·key)
/// S      ← decay·S + key·v_newᵀ
/// output = Sᵀ·query
/// ```
pub struct DeltaStep<'a> {
    /// `[key_dim]`
    pub query: &'a [f32],
    /// `[key_dim]`
    pub key: &'a [f32],
    /// The strip's columns of the token's value.
    pub value: StripRow,
    /// The factor by which the state decays, `exp(g)`.
    pub decay: f32,
    /// The write strength.
    pub beta: f32,
}

impl DeltaStep<'_> {
    /// Updates `state` and returns the output. `VECTORS` vectors must make one row of the strip.
    #[inline(always)]
    pub(crate) fn run<V: Simd, const VECTORS: usize>(
        &self,
        simd: V,
        state: &mut [StripRow],
    ) -> StripRow {
        const { assert!(VECTORS * V::LANES == STRIP_WIDTH) };
        let zeros = [simd.splat(0.0); VECTORS];
        let decay = simd.splat(self.decay);

        // `v_new` first accumulates Sᵀ·key, and is then turned into its final value in place.
        let mut v_new = zeros;
        for (row, &key) in state.iter().zip(self.key) {
            for (i, sum) in v_new.iter_mut().enumerate() {
                *sum = simd.multiply_add(simd.load(&row.0[i * V::LANES..]), simd.splat(key), *sum);
            }
        }
        for (i, vector) in v_new.iter_mut().enumerate() {
            let residual = simd.multiply_add(
                *vector,
                simd.splat(-self.decay),
                simd.load(&self.value.0[i * V::LANES..]),
            );
            *vector = simd.multiply(residual, simd.splat(self.beta));
        }

        // One pass over the strip both updates the state and accumulates the output.
        let mut output_sums = zeros;
        for ((row, &key), &query) in state.iter_mut().zip(self.key).zip(self.query) {
            for i in 0..VECTORS {
                let columns = &mut row.0[i * V::LANES..];
                let updated = simd.multiply_add(
                    simd.splat(key),
                    v_new[i],
                    simd.multiply(simd.load(columns), decay),
                );
                simd.store(updated, columns);
                output_sums[i] = simd.multiply_add(updated, simd.splat(query), output_sums[i]);
            }
        }

        let mut output = StripRow::default();
        for (i, sum) in output_sums.into_iter().enumerate() {
            simd.store(sum, &mut output.0[i * V::LANES..]);
        }
        output
    }
}
