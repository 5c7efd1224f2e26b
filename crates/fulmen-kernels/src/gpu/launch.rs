//! The grid and block sizes of kernel launches. CubeCL calls a thread block a cube.

use cubecl::{CubeCount, CubeDim};

/// The number of threads in a block, for every kernel.
pub const THREADS: usize = 128;
/// WebGPU's limit on the number of blocks along one axis of a grid.
const MAX_BLOCKS_PER_AXIS: usize = 65_535;

/// A grid of at least `blocks` thread blocks.
///
/// A large grid is a rectangle, and may then have surplus blocks. A kernel must make sure that
/// those do not change its result.
pub fn grid(blocks: usize) -> CubeCount {
    let rows = blocks.div_ceil(MAX_BLOCKS_PER_AXIS);
    CubeCount::Static(blocks.div_ceil(rows) as u32, rows as u32, 1)
}

/// A grid with at least one thread for each of `elements`.
pub fn elementwise_grid(elements: usize) -> CubeCount {
    grid(elements.div_ceil(THREADS))
}

/// How many adjacent values a thread takes of rows that have `width`. With one value for each
/// thread, too few loads are under way to reach the memory's bandwidth.
pub fn vector_width(width: usize) -> usize {
    if width.is_multiple_of(4) { 4 } else { 1 }
}

/// A one-dimensional block of [`THREADS`] threads.
pub fn block_dim() -> CubeDim {
    CubeDim::new_1d(THREADS as u32)
}
