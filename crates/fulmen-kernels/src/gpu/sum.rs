//! Sums in a fixed order: of all of a tensor's values, of its rows, and within a thread block (a
//! CubeCL cube).
//!
//! Burn's `sum` adds atomically. The sum then depends on the order in which the blocks happen to
//! run. CubeCL also does not see an atomic addition as a write, so the sum of a buffer whose work
//! has failed would be reported as zero.
//!
//! A *surplus* block is a thread block past the last task, which exists only because a large launch
//! grid is a rectangle.

use burn::tensor::Tensor;
use cubecl::prelude::*;

use super::autodiff::with_backward;
use super::buffer::GpuBuffer;
use super::launch::{THREADS, block_dim, elementwise_grid, grid};

/// How many values one thread block adds up.
const VALUES_PER_BLOCK: usize = 32 * THREADS;
/// How many rows one thread adds up in a sum over many rows. The other rows go to other threads,
/// since one thread for each column would leave most of a GPU idle.
pub const ROWS_PER_THREAD: usize = 32;

/// Returns the sum of `value` over this thread's group of `group_size` consecutive threads, by a
/// tree reduction. That size is a power of two. Every thread of the block must call this function.
/// `scratch` is shared memory for `THREADS` values.
#[cube]
pub fn group_sum(value: f32, scratch: &mut [f32], #[comptime] group_size: usize) -> f32 {
    let thread = UNIT_POS as usize;
    let member = thread % group_size;
    scratch[thread] = value;
    sync_cube();
    #[unroll]
    for level in 1..comptime!(group_size.ilog2() as usize + 1) {
        let half = group_size >> level;
        if member < half {
            let other = scratch[thread + half];
            scratch[thread] += other;
        }
        sync_cube();
    }
    let total = scratch[thread - member];
    // Every thread must have read the total before the caller reuses `scratch`.
    sync_cube();
    total
}

/// [`group_sum`] over all threads of the block.
#[cube]
pub fn block_sum(value: f32, scratch: &mut [f32]) -> f32 {
    group_sum(value, scratch, THREADS)
}

/// The sum of a vector's values.
#[cube]
pub fn lane_sum<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..N::value() {
        sum += values.extract(lane);
    }
    sum
}

/// Each thread block writes one sum of up to `VALUES_PER_BLOCK` consecutive values.
#[cube(launch)]
fn sum_kernel(input: &[f32], sums: &mut [f32], count: usize, block_count: usize) {
    let mut scratch = Shared::<[f32]>::new_slice(THREADS);
    // A surplus block repeats the last block's work, since every thread must reach each barrier.
    let block = min(CUBE_POS, block_count - 1);
    let mut partial_sum = 0.0f32;
    for i in range_stepped(
        block * VALUES_PER_BLOCK + UNIT_POS as usize,
        min((block + 1) * VALUES_PER_BLOCK, count),
        THREADS,
    ) {
        partial_sum += input[i];
    }
    let total = block_sum(partial_sum, &mut scratch);
    if UNIT_POS == 0 {
        sums[block] = total;
    }
}

/// Sums all values of `input`, in a fixed order. Returns `[1, 1]`.
pub fn sum(input: Tensor<2>) -> Tensor<2> {
    let shape = input.dims();
    let mut values = GpuBuffer::from_tensor(&input);
    // Each launch sums the results of the previous launch, until one value is left.
    loop {
        let block_count = values.num_elements().div_ceil(VALUES_PER_BLOCK);
        let sums = values.new_empty([block_count, 1]);
        sum_kernel::launch(
            values.client(),
            grid(block_count),
            block_dim(),
            values.as_arg(),
            sums.as_arg(),
            values.num_elements(),
            block_count,
        );
        if block_count == 1 {
            return with_backward([input], sums, move |grad_sum| {
                let grad_input = grad_sum.to_tensor::<2>().expand::<2, _>(shape);
                [GpuBuffer::from_tensor(&grad_input)]
            });
        }
        values = sums;
    }
}

/// Each thread computes one of the `count` values of `output`: the sum of one column over up to
/// `group_size` consecutive rows, divided by `divisor`.
#[cube(launch)]
fn sum_row_groups_kernel(
    input: &[f32],
    output: &mut [f32],
    count: usize,
    rows: usize,
    width: usize,
    group_size: usize,
    divisor: f32,
) {
    if ABSOLUTE_POS < count {
        let column = ABSOLUTE_POS % width;
        let first_row = ABSOLUTE_POS / width * group_size;
        let end_row = min(first_row + group_size, rows);
        let mut total = 0.0f32;
        for row in first_row..end_row {
            total += input[row * width + column];
        }
        output[ABSOLUTE_POS] = total / divisor;
    }
}

fn sum_row_groups(input: &GpuBuffer, group_size: usize, divisor: f32) -> GpuBuffer {
    let [rows, width] = input.dims();
    let output = input.new_empty([rows.div_ceil(group_size), width]);
    sum_row_groups_kernel::launch(
        input.client(),
        elementwise_grid(output.num_elements()),
        block_dim(),
        input.as_arg(),
        output.as_arg(),
        output.num_elements(),
        rows,
        width,
        group_size,
        divisor,
    );
    output
}

/// Adds up the rows of a matrix, in a fixed order. Returns `[1, width]`.
pub fn sum_rows(mut matrix: GpuBuffer) -> GpuBuffer {
    while matrix.dims()[0] > 1 {
        matrix = sum_row_groups(&matrix, ROWS_PER_THREAD, 1.0);
    }
    matrix
}

/// The mean of each `group_size` consecutive rows, for inference.
pub fn mean_pool(input: &Tensor<2>, group_size: usize) -> Tensor<2> {
    let input = GpuBuffer::from_tensor(input);
    sum_row_groups(&input, group_size, group_size as f32).to_tensor()
}
