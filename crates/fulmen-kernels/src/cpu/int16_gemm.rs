//! The int16 GEMM, for linear layers with block-quantized weights.
//!
//! The work is divided into strips, slabs, panels and tiles as in the [`f32` GEMM](super::matmul).
//! A slab of weights is decoded to `f32` in the same way. Each output feature's part of the slab is
//! then quantized to 16-bit integers with one scale, and so is each token's part of the input.
//!
//! Sixteen bits are far finer than the weights' own quantization steps. So one micro-kernel serves
//! every block format, and its inner loop applies no scales.
//!
//! In short, a *strip* is one thread's part of the output, a *tile* is a few rows of a strip, a
//! *slab* is the part of the weights that is decoded at once, and a *panel* is a packed group of a
//! slab's output features. The *depth* is the dimension that is summed over.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use fulmen_formats::Matrix;
use fulmen_simd::{
    Int16Pair, Int16Scales, Isa, LhsRows, MAX_INT16_DEPTH, OutputSlot, PANEL_WIDTH, PanelRow,
    TILE_ROWS, prefetch, quantize_i16,
};
use ndarray::{Array2, ArrayView2};
use rayon::prelude::*;

use super::math::row;
use super::matmul::slab_depths;
use super::output::{MAX_STRIP_WIDTH, StripOrigin, VALUES_PER_TASK, for_each_strip};

/// The greatest depth of a slab, counted in the pairs of integers that the micro-kernel multiplies.
const MAX_PAIRS: usize = MAX_INT16_DEPTH / 2;

/// The columns of the input that one slab multiplies, quantized to 16-bit integers.
struct QuantizedInput {
    /// Which columns of the input these are.
    depth: Range<usize>,
    /// `[tokens, depth.len() / 2]`
    pairs: Vec<Int16Pair>,
    /// `[tokens]`
    scales: Vec<f32>,
}

impl QuantizedInput {
    fn new(isa: Isa, input: ArrayView2<f32>, depth: Range<usize>) -> Self {
        let tokens = input.nrows();
        let pairs_per_token = depth.len() / 2;
        let mut scales = vec![0.0; tokens];
        let mut pairs = vec![[0; 2]; tokens * pairs_per_token];
        pairs
            .par_chunks_mut(pairs_per_token)
            .zip(&mut scales)
            .enumerate()
            .with_min_len(2 * VALUES_PER_TASK / pairs_per_token)
            .for_each(|(token, (token_pairs, scale))| {
                *scale = isa.vectorize(
                    #[inline(always)]
                    || quantize_i16(&row(&input, token)[depth.clone()], token_pairs),
                );
            });
        Self {
            depth,
            pairs,
            scales,
        }
    }
}

/// One thread's memory for a slab of weights. With the fields in this order, every array starts on
/// a cache line.
#[repr(C)]
struct Int16Slab {
    /// The scale of each output feature of the slab.
    scales: [PanelRow<f32>; MAX_STRIP_WIDTH / PANEL_WIDTH],
    /// One output feature's weights, decoded to `f32`.
    decoded: [f32; MAX_INT16_DEPTH],
    /// The quantized weights of one panel, before they are transposed into that panel.
    staging: [[Int16Pair; MAX_PAIRS]; PANEL_WIDTH],
    /// The packed slab, one panel after another.
    panels: Vec<PanelRow<Int16Pair>>,
}

thread_local! {
    static SLAB: RefCell<Box<Int16Slab>> = RefCell::new(Box::new(Int16Slab::new()));
}

impl Int16Slab {
    fn new() -> Self {
        Self {
            scales: Default::default(),
            decoded: [0.0; MAX_INT16_DEPTH],
            staging: [[[0; 2]; MAX_PAIRS]; PANEL_WIDTH],
            panels: vec![PanelRow::default(); MAX_PAIRS * MAX_STRIP_WIDTH / PANEL_WIDTH],
        }
    }

    /// Multiplies `inputs[slab_index]` by its slab of `weight`. The result is added to `strip`, or
    /// written to it if its elements are uninitialized.
    ///
    /// Meanwhile the weights of the next slab are prefetched, a few rows before each tile. So is
    /// the next tile's output, whose rows lie too far apart for the CPU to foresee.
    fn multiply(
        &mut self,
        isa: Isa,
        weight: &Matrix,
        inputs: &[QuantizedInput],
        slab_index: usize,
        origin: StripOrigin,
        strip: &mut [&mut [impl OutputSlot]],
    ) {
        let input = &inputs[slab_index];
        let width = strip[0].len();
        let features = origin.column..origin.column + width;

        // After a strip's last slab, a thread mostly goes on to the first slab of the strip to the
        // right.
        let (next_input, next_first_feature) = match inputs.get(slab_index + 1) {
            Some(next_input) => (next_input, features.start),
            None => (&inputs[0], features.end),
        };
        let mut features_to_prefetch = next_first_feature..next_first_feature + width;
        let prefetches_per_tile = width.div_ceil(strip.len().div_ceil(TILE_ROWS));

        self.load(isa, weight, features, &input.depth);
        let pairs_per_token = input.depth.len() / 2;
        let first_tokens = (origin.row..).step_by(TILE_ROWS);
        let mut tiles = first_tokens.zip(strip.chunks_mut(TILE_ROWS)).peekable();
        while let Some((first_token, tile)) = tiles.next() {
            if let Some((_, next_tile)) = tiles.peek() {
                for output_row in next_tile.iter() {
                    prefetch(output_row);
                }
            }
            for feature in features_to_prefetch.by_ref().take(prefetches_per_tile) {
                prefetch(weight.bytes_near(feature, &next_input.depth));
            }
            let left = LhsRows {
                values: &input.pairs[first_token * pairs_per_token..],
                depth: pairs_per_token,
                strides: [pairs_per_token, 1],
            };
            let scales = Int16Scales {
                rows: &input.scales[first_token..],
                columns: &self.scales,
            };
            isa.gemm_i16(left, &self.panels, scales, tile);
        }
    }

    /// Runs [`pack`](Self::pack) with the features of the instruction set. This function is neither
    /// generic nor inlined, so that the decoders of all encodings are compiled only once.
    #[inline(never)]
    fn load(&mut self, isa: Isa, weight: &Matrix, features: Range<usize>, depth: &Range<usize>) {
        isa.vectorize(
            #[inline(always)]
            || self.pack(isa, weight, features, depth),
        );
    }

    /// Decodes, quantizes and packs the rows `features` and the columns `depth` of `weight`. In the
    /// last panel, the lanes past the last feature are unspecified.
    #[inline(always)]
    fn pack(&mut self, isa: Isa, weight: &Matrix, features: Range<usize>, depth: &Range<usize>) {
        let decoded = &mut self.decoded[..depth.len()];
        let panels = self.panels.chunks_mut(depth.len() / 2);
        let first_features = features.clone().step_by(PANEL_WIDTH);
        for ((panel, scales), first_feature) in panels.zip(&mut self.scales).zip(first_features) {
            let lanes = self.staging.iter_mut().zip(&mut scales.0);
            for ((staged, scale), feature) in lanes.zip(first_feature..features.end) {
                weight.read(feature, depth.start, decoded);
                *scale = quantize_i16(decoded, staged);
            }
            isa.transpose(&self.staging, panel);
        }
    }
}

/// A whole input in 16-bit integers, which several weights can share.
pub struct Int16Input {
    tokens: usize,
    in_features: usize,
    slabs: Vec<QuantizedInput>,
}

impl Int16Input {
    /// Quantizes `[tokens, in_features]`, on all threads.
    pub fn new(isa: Isa, input: ArrayView2<f32>) -> Self {
        let (tokens, in_features) = input.dim();
        assert!(in_features.is_multiple_of(2));
        let depths: Vec<Range<usize>> = slab_depths(in_features, MAX_INT16_DEPTH).collect();
        let slabs = depths
            .into_par_iter()
            .map(|depth| QuantizedInput::new(isa, input, depth))
            .collect();
        Self {
            tokens,
            in_features,
            slabs,
        }
    }
}

/// `input · weightᵀ`, on all threads. A token's result does not depend on the other tokens.
///
/// # Shapes
/// - `weight`: `[out_features, in_features]`; returns `[tokens, out_features]`
pub fn linear(isa: Isa, input: &Int16Input, weight: &Matrix) -> Array2<f32> {
    let [out_features, in_features] = weight.dims();
    assert_eq!(input.in_features, in_features);
    let inputs = &input.slabs;

    let mut output = Array2::<f32>::uninit((input.tokens, out_features));
    for_each_strip(&mut output, |origin, mut strip| {
        SLAB.with_borrow_mut(|slab| {
            // The first slab initializes the strip, and the later slabs add to it.
            slab.multiply(isa, weight, inputs, 0, origin, &mut strip);
            let mut strip: Vec<&mut [f32]> = strip
                .into_iter()
                .map(|strip_row| {
                    // SAFETY: the first slab's multiplication wrote every element of the strip.
                    unsafe { strip_row.assume_init_mut() }
                })
                .collect();
            for slab_index in 1..inputs.len() {
                slab.multiply(isa, weight, inputs, slab_index, origin, &mut strip);
            }
        });
    });
    // SAFETY: the strips cover the array, and each strip was written.
    unsafe { output.assume_init() }
}
