//! Filling a matrix on all threads.
//!
//! The thread that fills a part of a new matrix also clears it. Clearing it all beforehand would leave the other
//! threads waiting, and the memory in the wrong core's cache.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use fulmen_simd::{Isa, PANEL, TILE_ROWS};
use ndarray::{Array2, ArrayViewMut2, Axis};
use rayon::prelude::*;

/// Below this many values, handing work to another thread costs more than it saves.
pub const VALUES_PER_TASK: usize = 16_384;
pub const MAX_STRIP_WIDTH: usize = 6 * PANEL;
/// Wider strips read the left-hand matrix less often, but threads need this many each to finish together.
const STRIPS_PER_THREAD: usize = 4;
/// With fewer rows, a thread would spend more time decoding than multiplying.
const MIN_STRIP_HEIGHT: usize = 4 * TILE_ROWS;

#[inline(always)]
fn cleared(slots: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    slots.fill(MaybeUninit::new(0.0));
    // SAFETY: every slot was just written.
    unsafe { slots.assume_init_mut() }
}

/// A new matrix. `fill` gets each row as zeros, under [`Isa::vectorize`].
#[inline(always)]
pub fn map_rows(
    isa: Isa,
    shape: (usize, usize),
    fill: impl Fn(usize, &mut [f32]) + Sync,
) -> Array2<f32> {
    let mut output = Array2::uninit(shape);
    let rows = output
        .as_slice_mut()
        .expect("a new array is contiguous")
        .par_chunks_mut(shape.1);
    rows.enumerate()
        .with_min_len(1 + VALUES_PER_TASK / shape.1)
        .for_each(|(index, row)| {
            isa.vectorize(
                #[inline(always)]
                || fill(index, cleared(row)),
            )
        });
    // SAFETY: the chunks cover the array, and each was cleared.
    unsafe { output.assume_init() }
}

pub fn zeros(shape: (usize, usize)) -> Array2<f32> {
    map_rows(Isa::PORTABLE, shape, |_, _| ())
}

/// A new matrix. `fill` gets each strip as zeros, as [`for_each_strip`] divides them.
pub fn map_strips(
    shape: (usize, usize),
    fill: impl Fn([usize; 2], &mut [&mut [f32]]) + Sync,
) -> Array2<f32> {
    let mut output = Array2::uninit(shape);
    for_each_strip(&mut output, |corner, rows| {
        fill(corner, &mut Vec::from_iter(rows.into_iter().map(cleared)))
    });
    // SAFETY: the strips cover the array, and each was cleared.
    unsafe { output.assume_init() }
}

/// Hands the rows of each strip to some thread, with the strip's first row and column.
pub fn for_each_strip<T: Send + Sync>(
    output: &mut Array2<T>,
    fill: impl Fn([usize; 2], Vec<&mut [T]>) + Sync,
) {
    let enough = STRIPS_PER_THREAD * rayon::current_num_threads();
    let width = if output.ncols() >= enough * MAX_STRIP_WIDTH {
        MAX_STRIP_WIDTH
    } else {
        MAX_STRIP_WIDTH / 2
    };
    // Rows are divided only when there are too few strips, since each part decodes the weights again.
    let parts = rayon::current_num_threads().div_ceil(output.ncols().div_ceil(width));
    let height = output
        .nrows()
        .div_ceil(parts)
        .next_multiple_of(TILE_ROWS)
        .max(MIN_STRIP_HEIGHT);
    output
        .axis_chunks_iter_mut(Axis(0), height)
        .into_par_iter()
        .enumerate()
        .for_each(|(band, mut rows)| {
            let strips = rows
                .axis_chunks_iter_mut(Axis(1), width)
                .into_par_iter()
                .enumerate();
            strips
                .with_max_len(1)
                .for_each(|(index, strip)| fill([band * height, index * width], row_slices(strip)));
        });
}

pub fn row_slices<T>(strip: ArrayViewMut2<'_, T>) -> Vec<&mut [T]> {
    strip
        .into_outer_iter_mut()
        .map(|row| row.into_slice().expect("rows are contiguous"))
        .collect()
}
