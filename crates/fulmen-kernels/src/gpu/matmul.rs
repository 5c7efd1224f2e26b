//! Matrix multiplication with `f32` accumulation.
//!
//! cuBLASLt multiplies `bf16` operands. The tiled kernel here multiplies `f32` operands, which
//! CubeCL's own matmul would round to TF32 on NVIDIA's GPUs.
//!
//! `depth` is the dimension that is summed over, `K` in BLAS. In CubeCL, `CUBE_POS` is the index of
//! the thread block, and `UNIT_POS` is the index of the thread within that block.

use burn::tensor::DType;
use cubecl::prelude::*;

use super::buffer::GpuBuffer;
use super::launch::{THREADS, block_dim, elementwise_grid, grid};

/// cuBLASLt's fast kernels need each row of a matrix to start at a multiple of 16 bytes, which is
/// this many `bf16` values.
pub const BF16_ALIGNMENT: usize = 8;

/// Each thread accumulates `THREAD_TILE × THREAD_TILE` values of the output.
const THREAD_TILE: usize = 4;
/// Each thread block computes `TILE_ROWS × TILE_COLUMNS` values of the output.
const TILE_COLUMNS: usize = 64;
const TILE_ROWS: usize = THREADS * THREAD_TILE * THREAD_TILE / TILE_COLUMNS;
/// How much of the depth a block loads into shared memory at a time.
const TILE_DEPTH: usize = 16;

/// The height and the strides of a `[rows, depth]` operand.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
struct OperandLayout {
    rows: usize,
    row_stride: usize,
    depth_stride: usize,
}

/// Loads `height` rows of an operand, from the depth `first_k` on, transposed into `tile`, which is
/// `[TILE_DEPTH, height]`. Positions past the operand's edges become zero.
#[cube]
fn load_tile(
    values: &[f32],
    layout: &OperandLayout,
    tile: &mut [f32],
    first_row: usize,
    first_k: usize,
    depth: usize,
    #[comptime] height: usize,
) {
    for cell in range_stepped(UNIT_POS as usize, height * TILE_DEPTH, THREADS) {
        let row = first_row + cell / TILE_DEPTH;
        let k = first_k + cell % TILE_DEPTH;
        let mut value = 0.0f32;
        if row < layout.rows && k < depth {
            value = values[row * layout.row_stride + k * layout.depth_stride];
        }
        tile[cell % TILE_DEPTH * height + cell / TILE_DEPTH] = value;
    }
}

/// `output = left · rightᵀ`. Each thread block computes one tile of the output.
#[cube(launch)]
fn matmul_kernel(
    left: &[f32],
    right: &[f32],
    output: &mut [f32],
    left_layout: OperandLayout,
    right_layout: OperandLayout,
    depth: usize,
) {
    let mut left_tile = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_ROWS);
    let mut right_tile = Shared::<[f32]>::new_slice(TILE_DEPTH * TILE_COLUMNS);
    let mut sums = Array::<f32>::new(THREAD_TILE * THREAD_TILE);

    let tiles_across = (right_layout.rows + TILE_COLUMNS - 1) / TILE_COLUMNS;
    let threads_across = comptime!(TILE_COLUMNS / THREAD_TILE);
    let first_row = CUBE_POS / tiles_across * TILE_ROWS;
    let first_column = CUBE_POS % tiles_across * TILE_COLUMNS;
    // A thread's rows are adjacent, and its columns are `threads_across` apart.
    let thread_row = UNIT_POS as usize / threads_across * THREAD_TILE;
    let thread_column = UNIT_POS as usize % threads_across;

    #[unroll]
    for cell in 0..THREAD_TILE * THREAD_TILE {
        sums[cell] = 0.0;
    }
    for first_k in range_stepped(0, depth, TILE_DEPTH) {
        load_tile(
            left,
            &left_layout,
            &mut left_tile,
            first_row,
            first_k,
            depth,
            TILE_ROWS,
        );
        load_tile(
            right,
            &right_layout,
            &mut right_tile,
            first_column,
            first_k,
            depth,
            TILE_COLUMNS,
        );
        sync_cube();
        for k in 0..TILE_DEPTH {
            #[unroll]
            for cell in 0..THREAD_TILE * THREAD_TILE {
                sums[cell] += left_tile[k * TILE_ROWS + thread_row + cell / THREAD_TILE]
                    * right_tile
                        [k * TILE_COLUMNS + thread_column + cell % THREAD_TILE * threads_across];
            }
        }
        sync_cube();
    }
    #[unroll]
    for cell in 0..THREAD_TILE * THREAD_TILE {
        let row = first_row + thread_row + cell / THREAD_TILE;
        let column = first_column + thread_column + cell % THREAD_TILE * threads_across;
        if row < left_layout.rows && column < right_layout.rows {
            output[row * right_layout.rows + column] = sums[cell];
        }
    }
}

/// `left · rightᵀ`, for operands that are both `f32` or both `bf16`. Either may be a transposed
/// view.
///
/// # Shapes
/// - `left`: `[rows, depth]`
/// - `right`: `[columns, depth]`
/// - returns `[rows, columns]`, in `f32`
pub fn matmul(left: &GpuBuffer, right: &GpuBuffer) -> GpuBuffer {
    #[cfg(feature = "cuda")]
    if left.0.dtype == DType::BF16 {
        return super::cuda::launchers::tensor_matmul(left, right);
    }
    let [rows, depth] = left.dims();
    let [columns, _] = right.dims();
    let output = left.new_empty([rows, columns]);
    let layout_arg = |operand: &GpuBuffer| {
        let [row_stride, depth_stride] = operand.strides();
        OperandLayoutLaunch::new(operand.dims()[0], row_stride, depth_stride)
    };
    matmul_kernel::launch(
        left.client(),
        grid(rows.div_ceil(TILE_ROWS) * columns.div_ceil(TILE_COLUMNS)),
        block_dim(),
        left.as_arg(),
        right.as_arg(),
        output.as_arg(),
        layout_arg(left),
        layout_arg(right),
        depth,
    );
    output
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

/// Converts a contiguous `f32` matrix to `dtype`. For `f32`, the result shares the matrix's memory.
pub fn cast(matrix: &GpuBuffer, dtype: DType) -> GpuBuffer {
    if dtype == DType::F32 {
        return matrix.clone();
    }
    let output = matrix.new_empty_with_dtype(matrix.dims(), dtype);
    cast_kernel::launch(
        matrix.client(),
        elementwise_grid(matrix.num_elements()),
        block_dim(),
        matrix.as_arg(),
        output.as_arg(),
        matrix.num_elements(),
        output.elem_type(),
    );
    output
}
