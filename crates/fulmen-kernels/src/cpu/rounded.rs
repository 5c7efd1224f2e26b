//! The product with a quantized weight, in 16-bit integers.
//!
//! A slab of weights is decoded as for the `f32` product, and then rounded like the activations. That is far finer
//! than the weights' own steps, so one kernel serves every block format, with no scales in its inner loop.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use fulmen_formats::Matrix;
use fulmen_simd::{
    Isa, Left, Line, MAX_ROUNDED_DEPTH, PANEL, Pair, Scales, Slot, TILE_ROWS, prefetch, round,
};
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::math::row;
use super::matmul::slabs;
use super::output::{MAX_STRIP_WIDTH, VALUES_PER_TASK, for_each_strip};

const MAX_PAIRS: usize = MAX_ROUNDED_DEPTH / 2;

/// One slab's depth of every row of the activations.
struct Runs {
    depth: Range<usize>,
    pairs: Vec<Pair>,
    scales: Vec<f32>,
}

/// A slab of weights. In this order, every array starts on a cache line.
#[repr(C)]
struct Slab {
    scales: [Line<f32>; MAX_STRIP_WIDTH / PANEL],
    decoded: [f32; MAX_ROUNDED_DEPTH],
    staged: [[Pair; MAX_PAIRS]; PANEL],
    panels: Vec<Line<Pair>>,
}

thread_local! {
    static SLAB: RefCell<Box<Slab>> = RefCell::new(Box::new(Slab {
        panels: vec![Line::default(); MAX_PAIRS * MAX_STRIP_WIDTH / PANEL],
        scales: Default::default(),
        decoded: [0.0; MAX_ROUNDED_DEPTH],
        staged: [[[0; 2]; MAX_PAIRS]; PANEL],
    }));
}

impl Runs {
    fn new(isa: Isa, input: ArrayView2<f32>, depth: Range<usize>) -> Self {
        let (length, mut scales) = (depth.len() / 2, vec![0.0; input.nrows()]);
        let mut pairs = vec![[0; 2]; input.nrows() * length];
        let rows = pairs
            .par_chunks_mut(length)
            .zip(&mut scales)
            .enumerate()
            .with_min_len(2 * VALUES_PER_TASK / length);
        rows.for_each(|(token, (pairs, scale))| {
            *scale = isa.vectorize(
                #[inline(always)]
                || round(&row(&input, token)[depth.clone()], pairs),
            );
        });
        Self {
            depth,
            pairs,
            scales,
        }
    }
}

impl Slab {
    /// Adds one slab's part of the product to a strip. Meanwhile it fetches the next slab, a few rows for each tile.
    fn multiply(
        &mut self,
        isa: Isa,
        weight: &Matrix,
        (all_runs, index): (&[Runs], usize),
        [first_row, first_column]: [usize; 2],
        rows: &mut [&mut [impl Slot]],
    ) {
        let (runs, next) = (&all_runs[index], (index + 1) % all_runs.len());
        // A thread's next strip is mostly the one beside its last.
        let (width, tiles) = (rows[0].len(), rows.len().div_ceil(TILE_ROWS));
        let mut upcoming = (first_column + if next == 0 { width } else { 0 }..).take(width);
        self.load(isa, weight, first_column..first_column + width, &runs.depth);
        let depth = runs.depth.len() / 2;
        for (row, tile) in (first_row..)
            .step_by(TILE_ROWS)
            .zip(rows.chunks_mut(TILE_ROWS))
        {
            upcoming
                .by_ref()
                .take(width.div_ceil(tiles))
                .for_each(|output| prefetch(weight.bytes_near(output, &all_runs[next].depth)));
            let left = Left {
                values: &runs.pairs[row * depth..],
                depth,
                strides: [depth, 1],
            };
            isa.add_rounded(
                left,
                &self.panels,
                Scales {
                    rows: &runs.scales[row..],
                    columns: &self.scales,
                },
                tile,
            );
        }
    }

    /// Not generic, so that the decoders are compiled once.
    #[inline(never)]
    fn load(&mut self, isa: Isa, weight: &Matrix, outputs: Range<usize>, depth: &Range<usize>) {
        isa.vectorize(
            #[inline(always)]
            || self.fill(isa, weight, outputs, depth),
        );
    }

    /// Lanes past the last output are unspecified.
    #[inline(always)]
    fn fill(&mut self, isa: Isa, weight: &Matrix, outputs: Range<usize>, depth: &Range<usize>) {
        let (decoded, panels) = (
            &mut self.decoded[..depth.len()],
            self.panels.chunks_mut(depth.len() / 2),
        );
        for ((panel, scales), first) in panels
            .zip(&mut self.scales)
            .zip(outputs.clone().step_by(PANEL))
        {
            for ((staged, scale), output) in self
                .staged
                .iter_mut()
                .zip(&mut scales.0)
                .zip(first..outputs.end)
            {
                weight.read(output, depth.start, decoded);
                *scale = round(decoded, staged);
            }
            isa.transpose(&self.staged, panel);
        }
    }
}

/// `input · weightᵀ`, on all threads. A token's result depends on no other token.
pub fn product(isa: Isa, input: ArrayView2<f32>, weight: &Matrix) -> Array2<f32> {
    let [outputs, inputs] = weight.dims();
    assert!(input.ncols() == inputs && inputs.is_multiple_of(2));
    let depths = Vec::from_iter(slabs(inputs, MAX_ROUNDED_DEPTH));
    let all_runs: Vec<Runs> = depths
        .into_par_iter()
        .map(|depth| Runs::new(isa, input, depth))
        .collect();
    let mut output = Array2::uninit((input.nrows(), outputs));
    for_each_strip(&mut output, |corner, mut rows| {
        SLAB.with_borrow_mut(|slab| {
            slab.multiply(isa, weight, (&all_runs, 0), corner, &mut rows);
            // SAFETY: that product wrote every slot.
            let mut rows =
                Vec::from_iter(rows.into_iter().map(|row| unsafe { row.assume_init_mut() }));
            (1..all_runs.len()).for_each(|index| {
                slab.multiply(isa, weight, (&all_runs, index), corner, &mut rows)
            });
        });
    });
    // SAFETY: the strips cover the array, and each was written.
    unsafe { output.assume_init() }
}
