//! One token of the delta rule, on a strip of a head's state that stays in the first-level cache.

use crate::tile::Vectors;

/// The columns of a strip.
pub const STRIP: usize = 32;

/// One row of a strip.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, align(64))]
pub struct StripRow(pub [f32; STRIP]);

/// `S ← decay·S`, then `S ← S + key·(beta·(value − Sᵀkey))ᵀ`. The query and the key have a value for each row.
#[allow(missing_docs)]
pub struct DeltaStep<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: StripRow,
    pub decay: f32,
    pub beta: f32,
}

impl DeltaStep<'_> {
    /// Returns `Sᵀquery`.
    #[inline(always)]
    pub(crate) fn run<V: Vectors, const ACROSS: usize>(
        &self,
        vectors: V,
        state: &mut [StripRow],
    ) -> StripRow {
        const { assert!(ACROSS * V::LANES == STRIP) };
        let (zeros, decay) = ([vectors.splat(0.0); ACROSS], vectors.splat(self.decay));
        let (mut writes, mut reads, mut output) = (zeros, zeros, StripRow::default());
        for (row, &key) in state.iter().zip(self.key) {
            for (at, recalled) in writes.iter_mut().enumerate() {
                *recalled = vectors.multiply_add(
                    vectors.load(&row.0[at * V::LANES..]),
                    vectors.splat(key),
                    *recalled,
                );
            }
        }
        for (at, write) in writes.iter_mut().enumerate() {
            let surprise = vectors.multiply_add(
                *write,
                vectors.splat(-self.decay),
                vectors.load(&self.value.0[at * V::LANES..]),
            );
            *write = vectors.multiply(surprise, vectors.splat(self.beta));
        }
        for ((row, &key), &query) in state.iter_mut().zip(self.key).zip(self.query) {
            for at in 0..ACROSS {
                let cells = &mut row.0[at * V::LANES..];
                let cell = vectors.multiply_add(
                    vectors.splat(key),
                    writes[at],
                    vectors.multiply(vectors.load(cells), decay),
                );
                vectors.store(cell, cells);
                reads[at] = vectors.multiply_add(cell, vectors.splat(query), reads[at]);
            }
        }
        for (at, read) in reads.into_iter().enumerate() {
            vectors.store(read, &mut output.0[at * V::LANES..]);
        }
        output
    }
}
