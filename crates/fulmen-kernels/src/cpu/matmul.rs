//! The matrix product behind the linear and attention kernels.
//!
//! The right-hand matrix is decoded to `f32` one cache-sized slab at a time, and each slab meets every
//! row on the left. So weights stay packed, activations are never rounded, and one kernel serves all formats.

use std::cell::RefCell;
use std::ops::Range;

use fulmen_formats::Matrix;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::isa::{Isa, Line, PANEL, TILE_ROWS};
use super::math::row;

/// A slab is this deep and wide at most: 120 KiB, for the second-level cache.
const SLAB_DEPTH: usize = 320;
const SLAB_WIDTH: usize = 6 * PANEL;
/// With fewer rows, a thread would spend more time decoding than multiplying.
const MIN_ROWS_PER_TASK: usize = 4 * TILE_ROWS;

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
        let Scratch { panels, rows: staged } = scratch;
        match self {
            Self::AsIs(rows) => {
                for (line, index) in depth.clone().enumerate() {
                    rows.read(index, columns.start, &mut staged[0][..columns.len()]);
                    let parts = &staged[0].as_chunks::<PANEL>().0[..columns.len().div_ceil(PANEL)];
                    for (panel, part) in parts.iter().enumerate() {
                        panels[panel * depth.len() + line].0 = *part;
                    }
                }
            }
            Self::Transposed(rows) => {
                for (panel, first) in panels.chunks_mut(depth.len()).zip(columns.clone().step_by(PANEL)) {
                    for (staged, index) in staged.iter_mut().zip(first..columns.end) {
                        rows.read(index, depth.start, &mut staged[..depth.len()]);
                    }
                    isa.transpose(staged, panel);
                }
            }
        }
    }
}

struct Scratch {
    panels: Vec<Line>,
    rows: Box<[[f32; SLAB_DEPTH]; PANEL]>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::new(Scratch {
        panels: vec![Line::default(); SLAB_DEPTH * SLAB_WIDTH / PANEL],
        rows: Box::new([[0.0; SLAB_DEPTH]; PANEL]),
    });
}

impl Isa {
    /// `left · right`, on this thread.
    pub(super) fn product(self, left: ArrayView2<f32>, right: Right<impl Rows>) -> Array2<f32> {
        assert_eq!(left.ncols(), right.dims()[0]);
        let mut output = Array2::zeros((left.nrows(), right.dims()[1]));
        for (index, strip) in output.axis_chunks_iter_mut(Axis(1), SLAB_WIDTH).enumerate() {
            self.add_strip(left, &right, index * SLAB_WIDTH, strip);
        }
        output
    }

    /// `left · right`, on all threads.
    pub(super) fn par_product(self, left: ArrayView2<f32>, right: Right<impl Rows>) -> Array2<f32> {
        let mut output = Array2::zeros((left.nrows(), right.dims()[1]));
        self.par_add_product(left, right, &mut output);
        output
    }

    /// `output += left · right`, on all threads. The sums do not depend on how the work is divided.
    pub(super) fn par_add_product(
        self,
        left: ArrayView2<f32>,
        right: Right<impl Rows>,
        output: &mut Array2<f32>,
    ) {
        assert_eq!([left.ncols(), output.ncols()], right.dims());
        assert_eq!(left.nrows(), output.nrows());
        // Rows are divided only when there are too few strips, since each part decodes the strip again.
        let parts = rayon::current_num_threads().div_ceil(output.ncols().div_ceil(SLAB_WIDTH));
        let rows = left.nrows().div_ceil(parts).next_multiple_of(TILE_ROWS).max(MIN_ROWS_PER_TASK);
        let bands = output.axis_chunks_iter_mut(Axis(0), rows).into_par_iter();
        bands.zip(left.axis_chunks_iter(Axis(0), rows)).for_each(|(mut band, left)| {
            let strips = band.axis_chunks_iter_mut(Axis(1), SLAB_WIDTH).into_par_iter().enumerate();
            strips
                .with_max_len(1)
                .for_each(|(index, strip)| self.add_strip(left, &right, index * SLAB_WIDTH, strip));
        });
    }

    /// Adds the columns of the product from `first_column` on to a strip one slab wide.
    fn add_strip(
        self,
        left: ArrayView2<f32>,
        right: &Right<impl Rows>,
        first_column: usize,
        mut strip: ArrayViewMut2<f32>,
    ) {
        let (inner, width) = (left.ncols(), strip.ncols());
        // Slabs of equal depth, starting on block boundaries.
        let step = inner.div_ceil(inner.div_ceil(SLAB_DEPTH)).next_multiple_of(32);
        let mut rows: Vec<&mut [f32]> =
            strip.rows_mut().into_iter().map(|row| row.into_slice().expect("rows are contiguous")).collect();
        SCRATCH.with_borrow_mut(|scratch| {
            for start in (0..inner).step_by(step) {
                let depth = start..inner.min(start + step);
                self.vectorize(
                    #[inline(always)]
                    || right.decode(self, depth.clone(), first_column..first_column + width, scratch),
                );
                let slab = left.slice(s![.., depth.clone()]);
                for (left, rows) in slab.axis_chunks_iter(Axis(0), TILE_ROWS).zip(rows.chunks_mut(TILE_ROWS))
                {
                    for (panel, column) in scratch.panels.chunks(depth.len()).zip((0..width).step_by(PANEL)) {
                        self.add_tile_at(&left, panel, rows, column);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn add_tile_at(self, left: &ArrayView2<f32>, panel: &[Line], rows: &mut [&mut [f32]], column: usize) {
        let count = rows.len();
        // Where fewer than a panel's columns remain, the sums land here first.
        let mut spare = [[0.0; PANEL]; TILE_ROWS];
        let mut tile = spare.each_mut();
        let is_edge = rows[0].len() < column + PANEL;
        for (slot, row) in tile.iter_mut().zip(rows.iter_mut()) {
            if let Some(whole) = row[column..].first_chunk_mut() {
                *slot = whole;
            }
        }
        self.add_tile(left, panel, &mut tile[..count]);
        if is_edge {
            for (row, sums) in rows.iter_mut().zip(spare) {
                row[column..].iter_mut().zip(sums).for_each(|(value, sum)| *value += sum);
            }
        }
    }
}
