//! Matrix products in `f32`. CubeCL's own would round to TF32 on NVIDIA's cards, and be compiled anew for many shapes.

use cubecl::prelude::*;

use super::buffer::{Buffer, UNITS, cubes, units};

/// A unit sums a square of this side.
const SIDE: usize = 4;
const TILE_COLUMNS: usize = 64;
const TILE_ROWS: usize = UNITS * SIDE * SIDE / TILE_COLUMNS;
const TILE_DEPTH: usize = 16;

/// Where an operand's values are.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct Layout {
    rows: usize,
    row_stride: usize,
    depth_stride: usize,
}

/// Fills `tile` with `[TILE_DEPTH, height]` values, and zeros past the edges.
#[cube]
fn stage(
    values: &[f32],
    layout: &Layout,
    tile: &mut [f32],
    first_row: usize,
    first_step: usize,
    depth: usize,
    #[comptime] height: usize,
) {
    for cell in range_stepped(UNIT_POS as usize, height * TILE_DEPTH, UNITS) {
        let (row, step) = (first_row + cell / TILE_DEPTH, first_step + cell % TILE_DEPTH);
        let mut value = 0.0f32;
        if row < layout.rows && step < depth {
            value = values[row * layout.row_stride + step * layout.depth_stride];
        }
        tile[cell % TILE_DEPTH * height + cell / TILE_DEPTH] = value;
    }
}

#[cube(launch)]
fn product_kernel(
    left: &[f32],
    right: &[f32],
    output: &mut [f32],
    left_layout: Layout,
    right_layout: Layout,
    depth: usize,
) {
    let mut lefts = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_ROWS);
    let mut rights = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_COLUMNS);
    let mut sums = Array::<f32>::new(SIDE * SIDE);
    let (across, lanes) =
        ((right_layout.rows + TILE_COLUMNS - 1) / TILE_COLUMNS, comptime!(TILE_COLUMNS / SIDE));
    let (top, first) = (CUBE_POS / across * TILE_ROWS, CUBE_POS % across * TILE_COLUMNS);
    let (own_row, own_column) = (UNIT_POS as usize / lanes * SIDE, UNIT_POS as usize % lanes);
    #[unroll]
    for cell in 0..SIDE * SIDE {
        sums[cell] = 0.0;
    }
    for start in range_stepped(0, depth, TILE_DEPTH) {
        stage(left, &left_layout, &mut lefts, top, start, depth, TILE_ROWS);
        stage(right, &right_layout, &mut rights, first, start, depth, TILE_COLUMNS);
        sync_cube();
        for step in 0..TILE_DEPTH {
            #[unroll]
            for cell in 0..SIDE * SIDE {
                sums[cell] += lefts[step * TILE_ROWS + own_row + cell / SIDE]
                    * rights[step * TILE_COLUMNS + own_column + cell % SIDE * lanes];
            }
        }
        sync_cube();
    }
    #[unroll]
    for cell in 0..SIDE * SIDE {
        let (row, column) = (top + own_row + cell / SIDE, first + own_column + cell % SIDE * lanes);
        if row < left_layout.rows && column < right_layout.rows {
            output[row * right_layout.rows + column] = sums[cell];
        }
    }
}

/// `left · rightᵀ`.
pub fn exact(left: &Buffer, right: &Buffer) -> Buffer {
    let ([rows, depth], [columns, _]) = (left.dims(), right.dims());
    let layout = |of: &Buffer| LayoutLaunch::new(of.dims()[0], of.strides()[0], of.strides()[1]);
    let output = left.blank([rows, columns]);
    product_kernel::launch(
        left.client(),
        cubes(rows.div_ceil(TILE_ROWS) * columns.div_ceil(TILE_COLUMNS)),
        units(),
        left.argument(),
        right.argument(),
        output.argument(),
        layout(left),
        layout(right),
        depth,
    );
    output
}
