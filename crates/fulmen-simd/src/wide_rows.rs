//! A GEMM whose right-hand matrix and output are both [`WideRow`]s, so that one product's output is
//! the next one's operand without being packed. Attention keeps a query in each column.

use crate::operands::LhsRows;
use crate::vectors::Simd;

/// The columns of a [`WideRow`], which are three vectors of AVX-512.
pub const WIDE_ROW_COLUMNS: usize = 48;

/// One row of a matrix with [`WIDE_ROW_COLUMNS`] columns, aligned to a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct WideRow(pub [f32; WIDE_ROW_COLUMNS]);

impl WideRow {
    /// A row with `value` in every column.
    pub const fn splat(value: f32) -> Self {
        Self([value; WIDE_ROW_COLUMNS])
    }
}

/// The arguments of `output = output · output_scales + lhs · rhs`. Each column is computed by
/// itself, and its sum runs through the depth in order.
pub struct WideGemm<'a> {
    /// As many rows as `output` has.
    pub lhs: LhsRows<'a, f32>,
    /// `lhs.depth` rows.
    pub rhs: &'a [WideRow],
    /// How many leading columns matter. The others are unspecified afterwards.
    pub columns: usize,
    /// A factor for each column of `output`. With `None`, the output is overwritten.
    pub output_scales: Option<&'a WideRow>,
    /// The result.
    pub output: &'a mut [WideRow],
}

impl WideGemm<'_> {
    /// Covers the output with tiles of `ROWS` rows and up to `MAX_VECTORS` vectors, which is 2 or 3.
    #[inline(always)]
    pub(crate) fn run<V: Simd, const ROWS: usize, const MAX_VECTORS: usize>(mut self, simd: V) {
        for first_column in (0..self.columns).step_by(MAX_VECTORS * V::LANES) {
            let vectors = (self.columns - first_column).div_ceil(V::LANES);
            match vectors.min(MAX_VECTORS) {
                1 => self.all_rows::<V, ROWS, 1>(simd, first_column),
                2 => self.all_rows::<V, ROWS, 2>(simd, first_column),
                _ => self.all_rows::<V, ROWS, 3>(simd, first_column),
            }
        }
    }

    #[inline(always)]
    fn all_rows<V: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: V,
        first_column: usize,
    ) {
        let whole_tiles_end = self.output.len() / ROWS * ROWS;
        for first_row in (0..whole_tiles_end).step_by(ROWS) {
            self.tile::<V, ROWS, VECTORS>(simd, first_row, first_column);
        }
        // A tile of one row waits for each of its sums, so the rest is taken four at a time first.
        let mut next_row = whole_tiles_end;
        if ROWS > 4 && self.output.len() - next_row >= 4 {
            self.tile::<V, 4, VECTORS>(simd, next_row, first_column);
            next_row += 4;
        }
        for row in next_row..self.output.len() {
            self.tile::<V, 1, VECTORS>(simd, row, first_column);
        }
    }

    #[inline(always)]
    fn tile<V: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: V,
        first_row: usize,
        first_column: usize,
    ) {
        let LhsRows {
            values,
            depth,
            strides: [row_stride, depth_stride],
        } = self.lhs;
        let values = &values[first_row * row_stride..];
        // This bounds check covers the unchecked reads in the inner loop.
        let last_index = (ROWS - 1)
            .saturating_mul(row_stride)
            .saturating_add(depth.saturating_sub(1).saturating_mul(depth_stride));
        assert!(last_index < values.len());
        assert!(first_column <= WIDE_ROW_COLUMNS - VECTORS * V::LANES);

        let mut sums = [[simd.splat(0.0); VECTORS]; ROWS];
        for (k, rhs_row) in self.rhs[..depth].iter().enumerate() {
            // The initial value is a placeholder, which the next loop overwrites.
            let mut rhs = [simd.splat(0.0); VECTORS];
            for (v, vector) in rhs.iter_mut().enumerate() {
                *vector = simd.load(&rhs_row.0[first_column + v * V::LANES..]);
            }
            for (row, row_sums) in sums.iter_mut().enumerate() {
                // SAFETY: the index is at most `last_index`, which was checked.
                let lhs = unsafe { *values.get_unchecked(row * row_stride + k * depth_stride) };
                for v in 0..VECTORS {
                    row_sums[v] = simd.multiply_add(simd.splat(lhs), rhs[v], row_sums[v]);
                }
            }
        }

        let output_rows = &mut self.output[first_row..][..ROWS];
        for row in 0..ROWS {
            for (v, mut result) in sums[row].into_iter().enumerate() {
                let column = first_column + v * V::LANES;
                let output = &mut output_rows[row].0[column..];
                if let Some(scales) = self.output_scales {
                    let scales = simd.load(&scales.0[column..]);
                    result = simd.multiply_add(simd.load(output), scales, result);
                }
                simd.store(result, output);
            }
        }
    }
}
