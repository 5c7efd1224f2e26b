//! The GEMM micro-kernel: a tile of the output stays in registers while the whole depth is summed.
//!
//! A *panel* is a group of adjacent columns of the right-hand matrix, packed together in memory.
//! The *depth* is the dimension that is summed over. A *tile* is the few rows and columns of the
//! output that are computed together.

use std::hint::black_box;
use std::mem::MaybeUninit;

use crate::operands::{Int16Scales, LhsRows, PANEL_WIDTH, PanelRow, TILE_ROWS};
use crate::vectors::{MultiplyAccumulate, Simd};

/// An element of a GEMM's output. A result is added to an `f32`, and is written to a
/// `MaybeUninit<f32>` without reading it.
pub trait OutputSlot: Sized {
    /// The values that results are added to, padded with zeros.
    fn initial_values(slots: &[Self]) -> [f32; PANEL_WIDTH];
    /// Overwrites the slots with `values`, which has the same length.
    fn set(slots: &mut [Self], values: &[f32]);
}

impl OutputSlot for f32 {
    #[inline(always)]
    fn initial_values(slots: &[f32]) -> [f32; PANEL_WIDTH] {
        let mut values = [0.0; PANEL_WIDTH];
        values[..slots.len()].copy_from_slice(slots);
        values
    }

    #[inline(always)]
    fn set(slots: &mut [f32], values: &[f32]) {
        slots.copy_from_slice(values);
    }
}

impl OutputSlot for MaybeUninit<f32> {
    #[inline(always)]
    fn initial_values(_: &[Self]) -> [f32; PANEL_WIDTH] {
        [0.0; PANEL_WIDTH]
    }

    #[inline(always)]
    fn set(slots: &mut [Self], values: &[f32]) {
        slots.write_copy_of_slice(values);
    }
}

/// The arguments of `output += lhs · panels`, for up to [`TILE_ROWS`] rows.
pub struct MicroGemm<'a, 'b, T, S> {
    pub lhs: LhsRows<'a, T>,
    /// Panels of `lhs.depth` rows each, as many as cover the output's width.
    pub panels: &'a [PanelRow<T>],
    /// `None` for `f32` operands.
    pub scales: Option<Int16Scales<'a>>,
    /// The rows of the output, which all have the same length.
    pub output: &'a mut [&'b mut [S]],
}

impl<T: Copy, S: OutputSlot> MicroGemm<'_, '_, T, S> {
    /// Covers the output with tiles that are `WIDE` vectors wide. Any panels that remain get tiles
    /// of `NARROW` vectors, which must make exactly one panel.
    #[inline(always)]
    pub fn run<V: MultiplyAccumulate<T>, const WIDE: usize, const NARROW: usize>(
        mut self,
        simd: V,
    ) {
        const { assert!(NARROW * V::LANES == PANEL_WIDTH && WIDE.is_multiple_of(NARROW)) };
        let panel_count = self.output[0].len().div_ceil(PANEL_WIDTH);
        let panels_per_wide_tile = WIDE / NARROW;
        let mut next_panel = 0;
        while WIDE > NARROW && next_panel + panels_per_wide_tile <= panel_count {
            self.tile_of_any_height::<V, WIDE>(simd, next_panel);
            next_panel += panels_per_wide_tile;
        }
        for panel in next_panel..panel_count {
            self.tile_of_any_height::<V, NARROW>(simd, panel);
        }
    }

    /// Turns the number of rows into a constant, so that the tile's loops are unrolled.
    #[inline(always)]
    fn tile_of_any_height<V: MultiplyAccumulate<T>, const VECTORS: usize>(
        &mut self,
        simd: V,
        first_panel: usize,
    ) {
        match self.output.len() {
            1 => self.tile::<V, 1, VECTORS>(simd, first_panel),
            2 => self.tile::<V, 2, VECTORS>(simd, first_panel),
            3 => self.tile::<V, 3, VECTORS>(simd, first_panel),
            4 => self.tile::<V, 4, VECTORS>(simd, first_panel),
            5 => self.tile::<V, 5, VECTORS>(simd, first_panel),
            _ => self.tile::<V, TILE_ROWS, VECTORS>(simd, first_panel),
        }
    }

    /// Computes `ROWS` rows and `VECTORS` vectors of the output, from `first_panel` on.
    ///
    /// A tile can span several panels. Its vector `v` starts at the tile's column `v * V::LANES`,
    /// which is column `v * V::LANES % PANEL_WIDTH` of the tile's panel
    /// `v * V::LANES / PANEL_WIDTH`.
    #[inline(always)]
    fn tile<V: MultiplyAccumulate<T>, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: V,
        first_panel: usize,
    ) {
        let LhsRows {
            values,
            depth,
            strides: [row_stride, depth_stride],
        } = self.lhs;
        // These bounds checks cover the unchecked reads in the inner loop.
        let panels =
            &self.panels[first_panel * depth..][..VECTORS * V::LANES / PANEL_WIDTH * depth];
        let last_index = (ROWS - 1)
            .saturating_mul(row_stride)
            .saturating_add(depth.saturating_sub(1).saturating_mul(depth_stride));
        assert!(self.output.len() == ROWS && last_index < values.len());

        // The pointers are hidden from the compiler. It would otherwise derive each row's address
        // from the previous row's, at the cost of an addition in the inner loop.
        let lhs_rows: [_; ROWS] = black_box(std::array::from_fn(|row| {
            values[row * row_stride..].as_ptr()
        }));
        simd.align_loop();
        let mut sums = [[simd.zero(); VECTORS]; ROWS];
        for k in 0..depth {
            // The initial value is a placeholder, which the next loop overwrites.
            let mut rhs = [simd.broadcast(values[0]); VECTORS];
            for (v, rhs_vector) in rhs.iter_mut().enumerate() {
                // SAFETY: `panels` was cut to `depth` rows for each panel that the vectors span.
                let panel_row =
                    unsafe { panels.get_unchecked(v * V::LANES / PANEL_WIDTH * depth + k) };
                *rhs_vector = simd.load_operands(&panel_row.0[v * V::LANES % PANEL_WIDTH..]);
            }
            for (lhs_row, row_sums) in lhs_rows.iter().zip(&mut sums) {
                // SAFETY: this reads `values` at an index of at most `last_index`, which was
                // checked.
                let lhs = simd.broadcast(unsafe { *lhs_row.add(k * depth_stride) });
                for v in 0..VECTORS {
                    row_sums[v] = simd.add_product(row_sums[v], lhs, rhs[v]);
                }
            }
        }

        let first_column = first_panel * PANEL_WIDTH;
        let tile_width = VECTORS * V::LANES;
        let mut column_scales = [simd.splat(1.0); VECTORS];
        let mut row_scales = [1.0; ROWS];
        if let Some(Int16Scales { rows, columns }) = self.scales {
            row_scales.copy_from_slice(&rows[..ROWS]);
            for (v, scales) in column_scales.iter_mut().enumerate() {
                let panel_scales = &columns[first_panel + v * V::LANES / PANEL_WIDTH];
                *scales = simd.load(&panel_scales.0[v * V::LANES % PANEL_WIDTH..]);
            }
        }

        // output += sums · column scale · row scale
        for row in 0..ROWS {
            let row_scale = simd.splat(row_scales[row]);
            // This initial value is also a placeholder.
            let mut results = column_scales;
            for v in 0..VECTORS {
                results[v] = simd.multiply(simd.to_floats(sums[row][v]), column_scales[v]);
            }
            match self.output[row].get_mut(first_column..first_column + tile_width) {
                Some(output) => {
                    for (v, result) in results.into_iter().enumerate() {
                        add_vector(
                            simd,
                            result,
                            row_scale,
                            &mut output[v * V::LANES..][..V::LANES],
                        );
                    }
                }
                // The tile reaches past the output's right edge.
                None => {
                    let mut spilled = [[0.0; PANEL_WIDTH]; VECTORS];
                    for (v, result) in results.into_iter().enumerate() {
                        simd.store(result, &mut spilled.as_flattened_mut()[v * V::LANES..]);
                    }
                    add_at_edge(
                        spilled.as_flattened(),
                        row_scales[row],
                        &mut self.output[row][first_column..],
                    );
                }
            }
        }
    }
}

/// `slots += result · scale`, for one whole vector.
#[inline(always)]
fn add_vector<V: Simd, S: OutputSlot>(
    simd: V,
    result: V::Floats,
    scale: V::Floats,
    slots: &mut [S],
) {
    let mut values = S::initial_values(slots);
    simd.store(
        simd.multiply_add(result, scale, simd.load(&values)),
        &mut values,
    );
    S::set(slots, &values[..V::LANES]);
}

/// `output += results · scale`, one value at a time, up to the end of `output`. It is not inlined,
/// which keeps the tile's final loop short enough to be unrolled.
#[cold]
#[inline(never)]
fn add_at_edge<S: OutputSlot>(results: &[f32], scale: f32, output: &mut [S]) {
    for (slot, result) in output.chunks_mut(1).zip(results) {
        S::set(slot, &[S::initial_values(slot)[0] + result * scale]);
    }
}
