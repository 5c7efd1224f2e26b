//! The forward pass of attention, with an online softmax as in FlashAttention.
//!
//! A thread block (a CubeCL cube) takes one head of a tile of queries, and goes through their keys
//! in steps of one key per thread (a CubeCL unit). For each query it keeps the largest score `m`,
//! the softmax's denominator `l` and the unnormalized output `O`. Each step computes:
//!
//! ```text
//! S     = scale·Q·Kᵀ
//! m_new = max(m, rowmax(S))
//! P     = exp(S − m_new)
//! l     = exp(m − m_new)·l + rowsum(P)
//! O     = exp(m − m_new)·O + P·V
//! ```
//!
//! A *surplus* block is a thread block past the last task, which exists only because a large launch
//! grid is a rectangle.

use cubecl::prelude::*;

use super::tiles::{TILE_FIELDS, TILE_ROWS};
use crate::gpu::launch::THREADS;

/// The score of a masked key. It is below any real score, and finite, since WGSL has no infinity.
const MASKED: f32 = -1e30;

/// Writes `O / l` to `output`, and `m + ln(l)` to `logsumexp` for the backward pass. `tiles`,
/// `visible` and `key_rows` describe the mask; see `TiledMask`.
///
/// # Shapes
/// - `q`, `output`: `[queries, heads, head_dim]`
/// - `k`, `v`: `[keys, kv_heads, head_dim]`
/// - `logsumexp`: `[queries, heads]`
#[cube(launch)]
pub fn attention_kernel(
    q: &[f32],
    k: &[f32],
    v: &[f32],
    tiles: &[u32],
    visible: &[u32],
    key_rows: &[u32],
    output: &mut [f32],
    logsumexp: &mut [f32],
    tile_count: usize,
    heads: usize,
    kv_heads: usize,
    scale: f32,
    #[comptime] head_dim: usize,
) {
    // A thread accumulates the dimensions `thread`, `thread + THREADS` and so on of each output.
    let dims_per_thread = comptime!(head_dim.div_ceil(THREADS));
    let mut scaled_q = Shared::<[f32]>::new_slice(TILE_ROWS * head_dim);
    // `[TILE_ROWS, THREADS]`. In each step this holds first the scores S, and then P.
    let mut p = Shared::<[f32]>::new_slice(TILE_ROWS * THREADS);
    // For each query: m, and the factor exp(m − m_new).
    let mut row_max = Shared::<[f32]>::new_slice(TILE_ROWS);
    let mut rescale = Shared::<[f32]>::new_slice(TILE_ROWS);
    // Private to each thread: its key's scores, l, and its dimensions of O.
    let mut scores = Array::<f32>::new(TILE_ROWS);
    let mut row_sum = Array::<f32>::new(TILE_ROWS);
    let mut output_acc = Array::<f32>::new(TILE_ROWS * dims_per_thread);

    // A surplus block repeats the last task, and a short tile repeats its last query, since every
    // thread must reach each barrier.
    let task = min(CUBE_POS, tile_count * heads - 1);
    let thread = UNIT_POS as usize;
    let tile = task / heads;
    let head = task % heads;
    let first_query = tiles[TILE_FIELDS * tile] as usize;
    let last_query = tiles[TILE_FIELDS * tile + 1] as usize - 1;
    let kv_column = head * kv_heads / heads * head_dim;
    let kv_width = kv_heads * head_dim;

    for cell in range_stepped(thread, TILE_ROWS * head_dim, THREADS) {
        scaled_q[cell] = scale
            * q[(min(first_query + cell / head_dim, last_query) * heads + head) * head_dim
                + cell % head_dim];
    }
    if thread < TILE_ROWS {
        row_max[thread] = MASKED;
    }
    #[unroll]
    for row in 0..TILE_ROWS {
        row_sum[row] = 0.0;
        #[unroll]
        for part in 0..dims_per_thread {
            output_acc[row * dims_per_thread + part] = 0.0;
        }
    }
    sync_cube();

    // The tile's keys reach from the first key that the first query sees to the last key that the
    // last query sees.
    let keys_end = visible[2 * last_query + 1] as usize;
    for step_start in range_stepped(visible[2 * first_query] as usize, keys_end, THREADS) {
        // S: each thread scores one key against all queries of the tile.
        let key_position = step_start + thread;
        let k_base = key_rows[min(key_position, keys_end - 1)] as usize * kv_width + kv_column;
        #[unroll]
        for row in 0..TILE_ROWS {
            scores[row] = 0.0;
        }
        for dim in 0..head_dim {
            let k_entry = k[k_base + dim];
            #[unroll]
            for row in 0..TILE_ROWS {
                scores[row] += k_entry * scaled_q[row * head_dim + dim];
            }
        }
        #[unroll]
        for row in 0..TILE_ROWS {
            let range_base = 2 * min(first_query + row, last_query);
            if key_position < visible[range_base] as usize
                || key_position >= visible[range_base + 1] as usize
            {
                scores[row] = MASKED;
            }
            p[row * THREADS + thread] = scores[row];
        }
        sync_cube();

        // m_new: one thread for each query.
        if thread < TILE_ROWS {
            let mut new_max = row_max[thread];
            for column in 0..THREADS {
                new_max = max(new_max, p[thread * THREADS + column]);
            }
            // The lower limit keeps the exponential within the normal range of `f32`.
            rescale[thread] = f32::exp(max(row_max[thread] - new_max, -80.0f32));
            row_max[thread] = new_max;
        }
        sync_cube();

        // P, and the rescaling of l and O to the new maximum.
        #[unroll]
        for row in 0..TILE_ROWS {
            p[row * THREADS + thread] = select(
                scores[row] == MASKED,
                0.0f32,
                f32::exp(scores[row] - row_max[row]),
            );
            row_sum[row] *= rescale[row];
            #[unroll]
            for part in 0..dims_per_thread {
                output_acc[row * dims_per_thread + part] *= rescale[row];
            }
        }
        sync_cube();

        // O += P·V and l += rowsum(P): each thread goes through all keys of the step.
        for column in 0..min(keys_end - step_start, THREADS) {
            let v_base = key_rows[step_start + column] as usize * kv_width + kv_column;
            #[unroll]
            for part in 0..dims_per_thread {
                let v_entry = v[v_base + min(part * THREADS + thread, head_dim - 1)];
                #[unroll]
                for row in 0..TILE_ROWS {
                    output_acc[row * dims_per_thread + part] += p[row * THREADS + column] * v_entry;
                }
            }
            #[unroll]
            for row in 0..TILE_ROWS {
                row_sum[row] += p[row * THREADS + column];
            }
        }
        sync_cube();
    }

    #[unroll]
    for row in 0..TILE_ROWS {
        if first_query + row <= last_query && thread == 0 {
            logsumexp[(first_query + row) * heads + head] = row_max[row] + f32::ln(row_sum[row]);
        }
        #[unroll]
        for part in 0..dims_per_thread {
            let dim = part * THREADS + thread;
            if first_query + row <= last_query && dim < head_dim {
                output[((first_query + row) * heads + head) * head_dim + dim] =
                    output_acc[row * dims_per_thread + part] / row_sum[row];
            }
        }
    }
}
