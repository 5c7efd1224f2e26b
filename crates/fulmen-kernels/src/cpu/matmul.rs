//! The matrix product behind the linear and attention kernels.
//!
//! The right-hand matrix is decoded to `f32` one cache-sized slab at a time, and each slab meets every
//! row on the left. So weights stay packed, and one kernel serves all formats. Nothing is rounded here.

use std::cell::RefCell;
use std::ops::Range;

use fulmen_formats::Matrix;
use fulmen_simd::{Isa, Left, Line, PANEL, TILE_ROWS};
use ndarray::{Array2, ArrayView2, Axis};

use super::math::row;
use super::output::{MAX_STRIP_WIDTH, for_each_strip, map_strips, row_slices};

/// A slab is this deep at most, and one strip wide: 120 KiB, for the second-level cache.
const SLAB_DEPTH: usize = 320;

/// A matrix that can hand out parts of its rows as `f32`.
pub trait Rows: Sync {
    fn dims(&self) -> [usize; 2];
    fn read(&self, row: usize, column: usize, values: &mut [f32]);
}

impl Rows for Matrix {
    fn dims(&self) -> [usize; 2] {
        self.dims()
    }

    #[inline(always)]
    fn read(&self, row: usize, column: usize, values: &mut [f32]) {
        self.read(row, column, values);
    }
}

impl Rows for ArrayView2<'_, f32> {
    fn dims(&self) -> [usize; 2] {
        self.dim().into()
    }

    #[inline(always)]
    fn read(&self, index: usize, column: usize, values: &mut [f32]) {
        values.copy_from_slice(&row(self, index)[column..][..values.len()]);
    }
}

/// The right-hand side of a product.
pub enum Right<'a, R> {
    AsIs(&'a R),
    Transposed(&'a R),
}

impl<R: Rows> Right<'_, R> {
    fn dims(&self) -> [usize; 2] {
        match self {
            Self::AsIs(rows) => rows.dims(),
            Self::Transposed(rows) => [rows.dims()[1], rows.dims()[0]],
        }
    }

    /// Decodes a slab into panels of `depth.len()` lines. Lanes past the last column are unspecified.
    #[inline(always)]
    fn decode(&self, isa: Isa, depth: Range<usize>, columns: Range<usize>, scratch: &mut Scratch) {
        let Scratch {
            panels,
            rows: staged,
        } = scratch;
        match self {
            Self::AsIs(rows) => {
                // A value is not read back soon after it was staged, which would stall.
                for first in (0..depth.len()).step_by(PANEL) {
                    let lines = first..depth.len().min(first + PANEL);
                    for (staged, line) in staged.iter_mut().zip(lines.clone()) {
                        rows.read(
                            depth.start + line,
                            columns.start,
                            &mut staged[..columns.len()],
                        );
                    }
                    for (index, panel) in panels
                        .chunks_mut(depth.len())
                        .take(columns.len().div_ceil(PANEL))
                        .enumerate()
                    {
                        for (line, staged) in panel[lines.clone()].iter_mut().zip(staged.iter()) {
                            line.0 = staged.as_chunks().0[index];
                        }
                    }
                }
            }
            Self::Transposed(rows) => {
                for (panel, first) in panels
                    .chunks_mut(depth.len())
                    .zip(columns.clone().step_by(PANEL))
                {
                    for (staged, index) in staged.iter_mut().zip(first..columns.end) {
                        rows.read(index, depth.start, &mut staged[..depth.len()]);
                    }
                    isa.transpose(staged, panel);
                }
            }
        }
    }
}

#[repr(C, align(64))]
struct Scratch {
    rows: [[f32; SLAB_DEPTH]; PANEL],
    panels: Vec<Line<f32>>,
}

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(Box::new(Scratch {
        panels: vec![Line::default(); SLAB_DEPTH * MAX_STRIP_WIDTH / PANEL],
        rows: [[0.0; SLAB_DEPTH]; PANEL],
}));
}

/// Products in `f32`. The left-hand matrix is contiguous, or the transpose of one that is.
pub trait Products: Copy {
    /// `output += left · right`, on this thread.
    fn add_product(self, left: ArrayView2<f32>, right: Right<impl Rows>, output: &mut Array2<f32>);

    /// The same on all threads. The sums do not depend on how the work is divided.
    fn par_add_product(
        self,
        left: ArrayView2<f32>,
        right: Right<impl Rows>,
        output: &mut Array2<f32>,
    );

    fn product(self, left: ArrayView2<f32>, right: Right<impl Rows>) -> Array2<f32> {
        let mut output = Array2::zeros((left.nrows(), right.dims()[1]));
        self.add_product(left, right, &mut output);
        output
    }

    fn par_product(self, left: ArrayView2<f32>, right: Right<impl Rows>) -> Array2<f32>;
}

impl Products for Isa {
    fn add_product(self, left: ArrayView2<f32>, right: Right<impl Rows>, output: &mut Array2<f32>) {
        assert!([left.ncols(), output.ncols()] == right.dims() && left.nrows() == output.nrows());
        for (index, strip) in output
            .axis_chunks_iter_mut(Axis(1), MAX_STRIP_WIDTH)
            .enumerate()
        {
            add_strip(
                self,
                left,
                &right,
                [0, index * MAX_STRIP_WIDTH],
                &mut row_slices(strip),
            );
        }
    }

    fn par_add_product(
        self,
        left: ArrayView2<f32>,
        right: Right<impl Rows>,
        output: &mut Array2<f32>,
    ) {
        assert!([left.ncols(), output.ncols()] == right.dims() && left.nrows() == output.nrows());
        for_each_strip(output, |corner, mut rows| {
            add_strip(self, left, &right, corner, &mut rows)
        });
    }

    fn par_product(self, left: ArrayView2<f32>, right: Right<impl Rows>) -> Array2<f32> {
        assert_eq!(left.ncols(), right.dims()[0]);
        map_strips((left.nrows(), right.dims()[1]), |corner, rows| {
            add_strip(self, left, &right, corner, rows)
        })
    }
}

/// Slabs of equal depth, starting on block boundaries.
pub fn slabs(inner: usize, deepest: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let step = inner.div_ceil(inner.div_ceil(deepest)).next_multiple_of(32);
    (0..inner)
        .step_by(step)
        .map(move |start| start..inner.min(start + step))
}

fn add_strip(
    isa: Isa,
    left: ArrayView2<f32>,
    right: &Right<impl Rows>,
    [first_row, first_column]: [usize; 2],
    rows: &mut [&mut [f32]],
) {
    let (values, width) = (
        left.as_slice_memory_order()
            .expect("the matrix is contiguous"),
        rows[0].len(),
    );
    let strides = [0, 1].map(|axis| left.strides()[axis].unsigned_abs());
    SCRATCH.with_borrow_mut(|scratch| {
        for depth in slabs(left.ncols(), SLAB_DEPTH) {
            isa.vectorize(
                #[inline(always)]
                || {
                    right.decode(
                        isa,
                        depth.clone(),
                        first_column..first_column + width,
                        scratch,
                    )
                },
            );
            for (row, tile) in (first_row..)
                .step_by(TILE_ROWS)
                .zip(rows.chunks_mut(TILE_ROWS))
            {
                let values = &values[row * strides[0] + depth.start * strides[1]..];
                isa.add_floats(
                    Left {
                        values,
                        depth: depth.len(),
                        strides,
                    },
                    &scratch.panels,
                    tile,
                );
            }
        }
    });
}
