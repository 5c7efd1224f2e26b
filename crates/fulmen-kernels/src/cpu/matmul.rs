//! The `f32` GEMM behind the linear, attention and delta rule kernels.
//!
//! The work is blocked as in a BLAS library. "Depth" is the inner dimension, the `k` of a GEMM.
//!
//! - A *strip* is the part of the output that one thread computes, at most [`MAX_STRIP_WIDTH`]
//!   columns wide.
//! - A *slab* is the part of the right-hand matrix for one strip and one range of the depth. It is
//!   decoded to `f32`, and packed into *panels* of [`PANEL_WIDTH`] columns.
//! - A *tile* is [`TILE_ROWS`] rows of a strip. The micro-kernel in `fulmen-simd` adds the product
//!   of those rows of the left-hand matrix and the slab to a tile.
//!
//! Only one slab is decoded at a time, so weights stay in the checkpoint's encoding, and one
//! micro-kernel serves every encoding.

use std::cell::RefCell;
use std::ops::Range;

use fulmen_formats::Matrix;
use fulmen_simd::{Isa, LhsRows, PANEL_WIDTH, PanelRow, TILE_ROWS, prefetch};
use ndarray::{Array2, ArrayView2, Axis};

use super::math::row;
use super::output::{MAX_STRIP_WIDTH, StripOrigin, build_by_strips, for_each_strip, row_slices};

/// The greatest depth of a slab. A full slab then takes 120 KiB, which fits the L2 cache.
const SLAB_DEPTH: usize = 320;
/// Slabs start at multiples of this depth, because quantized weights are decoded 32 at a time.
const SLAB_ALIGNMENT: usize = 32;

/// A left-hand matrix of up to this many values stays in the L2 cache.
const CACHED_VALUES: usize = 1 << 16;

/// A matrix whose rows can be read as `f32`, a part at a time.
pub trait RowReader: Sync {
    /// `[rows, columns]`
    fn dims(&self) -> [usize; 2];

    /// Fills `values` with the elements of one row, from `column` on.
    fn read(&self, row_index: usize, column: usize, values: &mut [f32]);
}

impl RowReader for Matrix {
    fn dims(&self) -> [usize; 2] {
        Matrix::dims(self)
    }

    #[inline(always)]
    fn read(&self, row_index: usize, column: usize, values: &mut [f32]) {
        Matrix::read(self, row_index, column, values);
    }
}

impl RowReader for ArrayView2<'_, f32> {
    fn dims(&self) -> [usize; 2] {
        self.dim().into()
    }

    #[inline(always)]
    fn read(&self, row_index: usize, column: usize, values: &mut [f32]) {
        values.copy_from_slice(&row(self, row_index)[column..][..values.len()]);
    }
}

/// The right-hand operand of a matmul: a matrix, or its transpose.
pub enum RightOperand<'a, R> {
    AsIs(&'a R),
    Transposed(&'a R),
}

impl<R: RowReader> RightOperand<'_, R> {
    /// `[depth, output columns]`
    fn dims(&self) -> [usize; 2] {
        match self {
            Self::AsIs(matrix) => matrix.dims(),
            Self::Transposed(matrix) => {
                let [rows, columns] = matrix.dims();
                [columns, rows]
            }
        }
    }

    /// Decodes one slab into `buffers.panels`. Each panel takes `depth.len()` *lines*, where a line
    /// is one [`PanelRow`]. In the last panel, the lanes past the last column are unspecified.
    #[inline(always)]
    fn pack_slab(
        &self,
        isa: Isa,
        depth: Range<usize>,
        columns: Range<usize>,
        buffers: &mut SlabBuffers,
    ) {
        let SlabBuffers { staging, panels } = buffers;
        match self {
            Self::AsIs(matrix) => {
                let panel_count = columns.len().div_ceil(PANEL_WIDTH);
                // Several rows are staged before any is copied into the panels, because a load of
                // a value that was only just stored would stall.
                for first_line in (0..depth.len()).step_by(PANEL_WIDTH) {
                    let lines = first_line..depth.len().min(first_line + PANEL_WIDTH);
                    for (staged, line) in staging.iter_mut().zip(lines.clone()) {
                        let staged = &mut staged[..columns.len()];
                        matrix.read(depth.start + line, columns.start, staged);
                    }
                    let used_panels = panels.chunks_mut(depth.len()).take(panel_count);
                    for (panel_index, panel) in used_panels.enumerate() {
                        for (line, staged) in panel[lines.clone()].iter_mut().zip(staging.iter()) {
                            let (staged_lines, _) = staged.as_chunks::<PANEL_WIDTH>();
                            line.0 = staged_lines[panel_index];
                        }
                    }
                }
            }
            // Each column of the operand is a stored row. So the stored rows for one panel are
            // staged, and then transposed into that panel.
            Self::Transposed(matrix) => {
                let first_columns = columns.clone().step_by(PANEL_WIDTH);
                for (panel, first_column) in panels.chunks_mut(depth.len()).zip(first_columns) {
                    for (staged, column) in staging.iter_mut().zip(first_column..columns.end) {
                        matrix.read(column, depth.start, &mut staged[..depth.len()]);
                    }
                    isa.transpose(staging, panel);
                }
            }
        }
    }
}

/// One thread's memory for a slab. It is aligned to a cache line, which is 64 bytes.
#[repr(C, align(64))]
struct SlabBuffers {
    /// Rows that have been decoded, and are not yet packed.
    staging: [[f32; SLAB_DEPTH]; PANEL_WIDTH],
    /// The packed slab, one panel after another.
    panels: Vec<PanelRow<f32>>,
}

impl SlabBuffers {
    fn new() -> Self {
        Self {
            staging: [[0.0; SLAB_DEPTH]; PANEL_WIDTH],
            panels: vec![PanelRow::default(); SLAB_DEPTH * MAX_STRIP_WIDTH / PANEL_WIDTH],
        }
    }
}

thread_local! {
    static SLAB_BUFFERS: RefCell<Box<SlabBuffers>> = RefCell::new(Box::new(SlabBuffers::new()));
}

/// Matmuls in `f32`, as methods of an instruction set. The left-hand matrix must be contiguous, or
/// the transpose of a contiguous matrix.
pub trait Gemm: Copy {
    /// `left · right`, on this thread.
    fn matmul(self, left: ArrayView2<f32>, right: RightOperand<impl RowReader>) -> Array2<f32>;

    /// `output += left · right`, on this thread.
    fn matmul_add(
        self,
        left: ArrayView2<f32>,
        right: RightOperand<impl RowReader>,
        output: &mut Array2<f32>,
    );

    /// `left · right`, on all threads. The result does not depend on how the work is divided.
    fn par_matmul(self, left: ArrayView2<f32>, right: RightOperand<impl RowReader>) -> Array2<f32>;

    /// `output += left · right`, on all threads. The result does not depend on how the work is
    /// divided.
    fn par_matmul_add(
        self,
        left: ArrayView2<f32>,
        right: RightOperand<impl RowReader>,
        output: &mut Array2<f32>,
    );
}

impl Gemm for Isa {
    fn matmul(self, left: ArrayView2<f32>, right: RightOperand<impl RowReader>) -> Array2<f32> {
        let [_, columns] = right.dims();
        let mut output = Array2::zeros((left.nrows(), columns));
        self.matmul_add(left, right, &mut output);
        output
    }

    fn matmul_add(
        self,
        left: ArrayView2<f32>,
        right: RightOperand<impl RowReader>,
        output: &mut Array2<f32>,
    ) {
        assert_eq!(right.dims(), [left.ncols(), output.ncols()]);
        assert_eq!(left.nrows(), output.nrows());
        let strips = output.axis_chunks_iter_mut(Axis(1), MAX_STRIP_WIDTH);
        for (index, strip) in strips.enumerate() {
            let origin = StripOrigin {
                row: 0,
                column: index * MAX_STRIP_WIDTH,
            };
            add_to_strip(self, left, &right, origin, &mut row_slices(strip));
        }
    }

    fn par_matmul(self, left: ArrayView2<f32>, right: RightOperand<impl RowReader>) -> Array2<f32> {
        let [depth, columns] = right.dims();
        assert_eq!(left.ncols(), depth);
        build_by_strips((left.nrows(), columns), |origin, strip| {
            add_to_strip(self, left, &right, origin, strip)
        })
    }

    fn par_matmul_add(
        self,
        left: ArrayView2<f32>,
        right: RightOperand<impl RowReader>,
        output: &mut Array2<f32>,
    ) {
        assert_eq!(right.dims(), [left.ncols(), output.ncols()]);
        assert_eq!(left.nrows(), output.nrows());
        for_each_strip(output, |origin, mut strip| {
            add_to_strip(self, left, &right, origin, &mut strip)
        });
    }
}

/// Divides the inner dimension into ranges of about equal length, none longer than `max_depth`.
pub fn slab_depths(
    inner_dim: usize,
    max_depth: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    let slab_count = inner_dim.div_ceil(max_depth);
    let step = inner_dim
        .div_ceil(slab_count)
        .next_multiple_of(SLAB_ALIGNMENT);
    (0..inner_dim)
        .step_by(step)
        .map(move |start| start..inner_dim.min(start + step))
}

/// Adds one strip of `left · right` to `strip`, which holds the rows of the output at `origin`.
fn add_to_strip(
    isa: Isa,
    left: ArrayView2<f32>,
    right: &RightOperand<impl RowReader>,
    origin: StripOrigin,
    strip: &mut [&mut [f32]],
) {
    let left_values = left
        .as_slice_memory_order()
        .expect("the matrix is contiguous");
    let row_stride = left.strides()[0].unsigned_abs();
    let depth_stride = left.strides()[1].unsigned_abs();
    let columns = origin.column..origin.column + strip[0].len();
    let is_large = depth_stride == 1 && left_values.len() > CACHED_VALUES;
    SLAB_BUFFERS.with_borrow_mut(|buffers| {
        for depth in slab_depths(left.ncols(), SLAB_DEPTH) {
            isa.vectorize(
                #[inline(always)]
                || right.pack_slab(isa, depth.clone(), columns.clone(), buffers),
            );
            let first_rows = (origin.row..).step_by(TILE_ROWS);
            let mut tiles = first_rows.zip(strip.chunks_mut(TILE_ROWS)).peekable();
            while let Some((first_row, tile)) = tiles.next() {
                // The rows of a large matrix lie pages apart, so the CPU does not foresee them.
                if is_large && let Some((next_row, next_tile)) = tiles.peek() {
                    for (row, output_row) in (*next_row..).zip(next_tile.iter()) {
                        prefetch(&left_values[row * row_stride..][depth.clone()]);
                        prefetch(output_row);
                    }
                }
                let left_tile = LhsRows {
                    values: &left_values[first_row * row_stride + depth.start * depth_stride..],
                    depth: depth.len(),
                    strides: [row_stride, depth_stride],
                };
                isa.gemm_f32(left_tile, &buffers.panels, tile);
            }
        }
    });
}
