//! Matrix products with sums in `f32`.
//!
//! cuBLASLt multiplies `bf16` operands. The plain kernel here is its twin, and multiplies `f32` operands, which
//! CubeCL's own routines would round to TF32 on NVIDIA's cards.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::buffer::{Buffer, UNITS, cubes, cubes_over, units};

/// cuBLASLt's fast kernels need each row of a matrix to start at a multiple of 16 bytes, which is this many `bf16`.
pub const BF16_ALIGNMENT: usize = 8;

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
fn stage<F: Float>(
    values: &[F],
    layout: &Layout,
    tile: &mut [f32],
    first_row: usize,
    first_step: usize,
    depth: usize,
    #[comptime] height: usize,
) {
    for cell in range_stepped(UNIT_POS as usize, height * TILE_DEPTH, UNITS) {
        let (row, step) = (
            first_row + cell / TILE_DEPTH,
            first_step + cell % TILE_DEPTH,
        );
        let mut value = 0.0f32;
        if row < layout.rows && step < depth {
            value = f32::cast_from(values[row * layout.row_stride + step * layout.depth_stride]);
        }
        tile[cell % TILE_DEPTH * height + cell / TILE_DEPTH] = value;
    }
}

#[cube(launch)]
fn matmul_kernel<F: Float>(
    left: &[F],
    right: &[F],
    output: &mut [f32],
    left_layout: Layout,
    right_layout: Layout,
    depth: usize,
    #[define(F)] _element: ElemType,
) {
    let mut lefts = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_ROWS);
    let mut rights = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_COLUMNS);
    let mut sums = Array::<f32>::new(SIDE * SIDE);
    let (across, lanes) = (
        (right_layout.rows + TILE_COLUMNS - 1) / TILE_COLUMNS,
        comptime!(TILE_COLUMNS / SIDE),
    );
    let (top, first) = (
        CUBE_POS / across * TILE_ROWS,
        CUBE_POS % across * TILE_COLUMNS,
    );
    let (own_row, own_column) = (UNIT_POS as usize / lanes * SIDE, UNIT_POS as usize % lanes);
    #[unroll]
    for cell in 0..SIDE * SIDE {
        sums[cell] = 0.0;
    }
    for start in range_stepped(0, depth, TILE_DEPTH) {
        stage(left, &left_layout, &mut lefts, top, start, depth, TILE_ROWS);
        stage(
            right,
            &right_layout,
            &mut rights,
            first,
            start,
            depth,
            TILE_COLUMNS,
        );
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
        let (row, column) = (
            top + own_row + cell / SIDE,
            first + own_column + cell % SIDE * lanes,
        );
        if row < left_layout.rows && column < right_layout.rows {
            output[row * right_layout.rows + column] = sums[cell];
        }
    }
}

/// `left · rightᵀ` in `f32`, for operands that are both `f32` or both `bf16`. Either may be a transposed view.
pub fn matmul(left: &Buffer, right: &Buffer) -> Buffer {
    let [rows, depth] = left.dims();
    let [columns, _] = right.dims();
    let output = left.blank([rows, columns]);
    #[cfg(feature = "cuda")]
    if left.0.dtype == DType::BF16 && try_cublaslt(left, right, &output) {
        return output;
    }
    let layout = |of: &Buffer| LayoutLaunch::new(of.dims()[0], of.strides()[0], of.strides()[1]);
    matmul_kernel::launch(
        left.client(),
        cubes(rows.div_ceil(TILE_ROWS) * columns.div_ceil(TILE_COLUMNS)),
        units(),
        left.argument(),
        right.argument(),
        output.argument(),
        layout(left),
        layout(right),
        depth,
        left.element(),
    );
    output
}

/// Says whether cuBLASLt has taken the product. If it has not, the plain kernel either computes the same values or
/// passes the failure on to the output, where the next read finds it.
#[cfg(feature = "cuda")]
fn try_cublaslt(left: &Buffer, right: &Buffer, output: &Buffer) -> bool {
    use super::cuda::cublaslt::{self, MatmulError};

    static NOTICE: std::sync::Once = std::sync::Once::new();

    let burn_cubecl::CubeDevice::Cuda(device) = &output.0.device else {
        return false;
    };
    let name = || {
        format!(
            "cuBLASLt {}x{}x{}",
            left.dims()[0],
            right.dims()[0],
            left.dims()[1]
        )
    };
    let launch = || cublaslt::matmul(device.index, left, right, output);
    let outcome = super::kernel_times::time(output.client(), name, launch);
    if let Err(MatmulError::Library(error)) = &outcome {
        NOTICE.call_once(|| {
            eprintln!(
                "notice: {} was declined ({:?}); such products use a much slower kernel",
                name(),
                error.0
            );
        });
    }
    outcome.is_ok()
}

#[cube(launch)]
fn cast_kernel<F: Float>(
    input: &[f32],
    output: &mut [F],
    count: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        output[ABSOLUTE_POS] = F::cast_from(input[ABSOLUTE_POS]);
    }
}

/// A contiguous `f32` matrix as an operand of this type.
pub fn cast(matrix: &Buffer, dtype: DType) -> Buffer {
    if dtype == DType::F32 {
        return matrix.clone();
    }
    let output = matrix.blank_of(matrix.dims(), dtype);
    cast_kernel::launch(
        matrix.client(),
        cubes_over(matrix.count()),
        units(),
        matrix.argument(),
        output.argument(),
        matrix.count(),
        output.element(),
    );
    output
}
