//! Allocating a kernel's output matrix, and filling it on all threads.
//!
//! A new matrix starts uninitialized, and the thread that fills a part of it zeroes that part.
//! Zeroing the whole matrix beforehand would leave the other threads waiting, and the memory in the
//! wrong core's cache.
//!
//! Element-wise kernels divide their output by rows. Matmuls divide theirs into strips: a strip is
//! a tall, narrow rectangle of the output, at most [`MAX_STRIP_WIDTH`] columns wide.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use fulmen_simd::{Isa, PANEL_WIDTH, TILE_ROWS};
use ndarray::{Array2, ArrayViewMut2, Axis};
use rayon::prelude::*;

/// Below this many values, handing work to another thread costs more than it saves.
pub const VALUES_PER_TASK: usize = 16_384;
/// The most columns in a strip. A *panel* is the group of columns that the micro-kernel reads
/// together. Depending on the instruction set, the micro-kernel computes one or three panels at a
/// time, and both numbers divide six.
pub const MAX_STRIP_WIDTH: usize = 6 * PANEL_WIDTH;
/// Wider strips read the left-hand matrix less often, but each thread needs this many strips for
/// all threads to finish at about the same time.
const STRIPS_PER_THREAD: usize = 4;
/// With fewer rows in a strip, a thread would spend more time decoding weights than multiplying.
const MIN_STRIP_HEIGHT: usize = 4 * TILE_ROWS;

/// The position of a strip's top left element in the output matrix.
#[derive(Clone, Copy)]
pub struct StripOrigin {
    pub row: usize,
    pub column: usize,
}

#[inline(always)]
fn init_to_zero(values: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    values.fill(MaybeUninit::new(0.0));
    // SAFETY: every element was just written.
    unsafe { values.assume_init_mut() }
}

/// Builds a matrix row by row, in parallel.
///
/// `fill` gets a row's index and its zeroed values, and runs under [`Isa::vectorize`].
#[inline(always)]
pub fn build_by_rows(
    isa: Isa,
    shape: (usize, usize),
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Array2<f32> {
    let (_, width) = shape;
    let mut output = Array2::uninit(shape);
    output
        .as_slice_mut()
        .expect("a new array is contiguous")
        .par_chunks_mut(width)
        .enumerate()
        .with_min_len(1 + VALUES_PER_TASK / width)
        .for_each(|(index, row)| {
            isa.vectorize(
                #[inline(always)]
                || fill(index, init_to_zero(row)),
            )
        });
    // SAFETY: the rows cover the array, and each row was zeroed.
    unsafe { output.assume_init() }
}

/// A matrix of zeros, which are written in parallel.
pub fn zeros(shape: (usize, usize)) -> Array2<f32> {
    build_by_rows(Isa::PORTABLE, shape, |_, _| ())
}

/// Builds a matrix strip by strip, in parallel. `fill` gets a strip's origin and its zeroed rows.
pub fn build_by_strips(
    shape: (usize, usize),
    fill: impl Fn(StripOrigin, &mut [&mut [f32]]) + Sync,
) -> Array2<f32> {
    let mut output = Array2::uninit(shape);
    for_each_strip(&mut output, |origin, rows| {
        let mut rows: Vec<&mut [f32]> = rows.into_iter().map(init_to_zero).collect();
        fill(origin, &mut rows)
    });
    // SAFETY: the strips cover the array, and each strip was zeroed.
    unsafe { output.assume_init() }
}

/// Divides `output` into strips, and calls `fill` in parallel with each strip's origin and rows.
pub fn for_each_strip<T: Send + Sync>(
    output: &mut Array2<T>,
    fill: impl Fn(StripOrigin, Vec<&mut [T]>) + Sync,
) {
    let threads = rayon::current_num_threads();
    let width = if output.ncols() >= STRIPS_PER_THREAD * threads * MAX_STRIP_WIDTH {
        MAX_STRIP_WIDTH
    } else {
        MAX_STRIP_WIDTH / 2
    };
    // The rows are divided into bands (horizontal slices of the output) only when the columns give
    // too few strips for the threads, because each band decodes the same weights again.
    let strips_per_band = output.ncols().div_ceil(width);
    let bands = threads.div_ceil(strips_per_band);
    let height = output
        .nrows()
        .div_ceil(bands)
        .next_multiple_of(TILE_ROWS)
        .max(MIN_STRIP_HEIGHT);
    output
        .axis_chunks_iter_mut(Axis(0), height)
        .into_par_iter()
        .enumerate()
        .for_each(|(band_index, mut band)| {
            band.axis_chunks_iter_mut(Axis(1), width)
                .into_par_iter()
                .enumerate()
                .with_max_len(1)
                .for_each(|(strip_index, strip)| {
                    let origin = StripOrigin {
                        row: band_index * height,
                        column: strip_index * width,
                    };
                    fill(origin, row_slices(strip))
                });
        });
}

/// The rows of a strip, as separate slices.
pub fn row_slices<T>(strip: ArrayViewMut2<'_, T>) -> Vec<&mut [T]> {
    strip
        .into_outer_iter_mut()
        .map(|row| row.into_slice().expect("rows are contiguous"))
        .collect()
}
