//! The backward pass of attention, which recomputes the scores as FlashAttention does.
//!
//! With `L` the logsumexp that the forward pass saved, and `dX` the gradient of `X`:
//!
//! ```text
//! D  = rowsum(dO ⊙ O)
//! P  = exp(scale·Q·Kᵀ − L)
//! dP = dO·Vᵀ
//! dS = scale·P ⊙ (dP − D)
//! dQ = dS·K
//! dK = dSᵀ·Q
//! dV = Pᵀ·dO
//! ```
//!
//! One kernel is launched twice: over tiles of queries for `dQ`, and over tiles of keys for `dK`
//! and `dV`. A thread block (a CubeCL cube) takes one head of one tile and is the only writer of
//! those gradients, so no atomic additions are needed.
//!
//! A *surplus* block is a thread block past the last task, which exists only because a large launch
//! grid is a rectangle.

use cubecl::prelude::*;

use super::tiles::{SEGMENT_FIELDS, TILE_FIELDS, TILE_ROWS};
use crate::gpu::launch::THREADS;

/// Each block holds a tile of the outer side, and loops over the rows of the inner side that the
/// mask pairs with that tile.
///
/// | `for_keys` | outer side | inner side | results |
/// | --- | --- | --- | --- |
/// | `false` | `Q` and `dO` | `K` and `V` | `dQ` |
/// | `true` | `K` and `V` | `Q` and `dO` | `dK` and `dV` |
///
/// `tiles`, `segments`, `visible` and `key_rows` describe the mask; see `TiledMask`.
///
/// # Shapes
/// - the outer side and the results: `[outer rows, outer_heads, head_dim]`
/// - the inner side: `[inner rows, inner_heads, head_dim]`
/// - `logsumexp` (`L`) and `d` (`D`): `[queries, query heads]`
#[cube(launch)]
pub fn attention_backward_kernel(
    outer_q_or_k: &[f32],
    outer_do_or_v: &[f32],
    inner_k_or_q: &[f32],
    inner_v_or_do: &[f32],
    logsumexp: &[f32],
    d: &[f32],
    tiles: &[u32],
    segments: &[u32],
    visible: &[u32],
    key_rows: &[u32],
    grad_q_or_k: &mut [f32],
    grad_v: &mut [f32],
    tile_count: usize,
    outer_heads: usize,
    inner_heads: usize,
    scale: f32,
    #[comptime] head_dim: usize,
    #[comptime] for_keys: bool,
) {
    // A thread accumulates the dimensions `thread`, `thread + THREADS` and so on of each gradient.
    let dims_per_thread = comptime!(head_dim.div_ceil(THREADS));
    // P and dS of one step: `[TILE_ROWS, THREADS]`, with a column for each inner row.
    let mut p = Shared::<[f32]>::new_slice(TILE_ROWS * THREADS);
    let mut ds = Shared::<[f32]>::new_slice(TILE_ROWS * THREADS);
    // Private to each thread: its column of Q·Kᵀ and of dP, and its dimensions of the results.
    let mut qk = Array::<f32>::new(TILE_ROWS);
    let mut dp = Array::<f32>::new(TILE_ROWS);
    let mut grad_q_or_k_acc = Array::<f32>::new(TILE_ROWS * dims_per_thread);
    let mut grad_v_acc = Array::<f32>::new(TILE_ROWS * dims_per_thread);
    #[unroll]
    for cell in 0..TILE_ROWS * dims_per_thread {
        grad_q_or_k_acc[cell] = 0.0;
        grad_v_acc[cell] = 0.0;
    }

    // A surplus block repeats the last task, and a short tile repeats its last row, since every
    // thread must reach each barrier.
    let task = min(CUBE_POS, tile_count * outer_heads - 1);
    let thread = UNIT_POS as usize;
    let tile_base = task / outer_heads * TILE_FIELDS;
    let outer_head = task % outer_heads;
    let first_row = tiles[tile_base] as usize;
    let last_row = tiles[tile_base + 1] as usize - 1;
    let first_inner_head = outer_head * inner_heads / outer_heads;

    // Fields 2 and 3 of a tile are the range of its segments.
    for segment in tiles[tile_base + 2] as usize..tiles[tile_base + 3] as usize {
        // `SEGMENT_FIELDS` lists a segment's fields. Those from 2 on matter only for tiles of keys.
        let segment_base = segment * SEGMENT_FIELDS;
        let inner_end = segments[segment_base + 1] as usize;
        let first_key_row = segments[segment_base + 2] as usize;
        // A query head has one KV head, and a KV head has a group of query heads.
        for inner_head in
            first_inner_head..first_inner_head + (inner_heads + outer_heads - 1) / outer_heads
        {
            for step_start in range_stepped(segments[segment_base] as usize, inner_end, THREADS) {
                // Q·Kᵀ and dP: each thread pairs one inner row with all rows of the tile.
                let inner_position = min(step_start + thread, inner_end - 1);
                let inner_base = (inner_row(key_rows, inner_position, for_keys) * inner_heads
                    + inner_head)
                    * head_dim;
                #[unroll]
                for row in 0..TILE_ROWS {
                    qk[row] = 0.0;
                    dp[row] = 0.0;
                }
                for dim in 0..head_dim {
                    let k_or_q_entry = inner_k_or_q[inner_base + dim];
                    let v_or_do_entry = inner_v_or_do[inner_base + dim];
                    #[unroll]
                    for row in 0..TILE_ROWS {
                        let outer_index =
                            (min(first_row + row, last_row) * outer_heads + outer_head) * head_dim
                                + dim;
                        qk[row] += outer_q_or_k[outer_index] * k_or_q_entry;
                        dp[row] += outer_do_or_v[outer_index] * v_or_do_entry;
                    }
                }

                // P and dS, which are zero where the mask hides the key from the query.
                #[unroll]
                for row in 0..TILE_ROWS {
                    let outer_row = min(first_row + row, last_row);
                    let query = if for_keys { inner_position } else { outer_row };
                    // The key's index in `key_rows`. Field 4 is that index for `first_key_row`.
                    let key_position = if for_keys {
                        segments[segment_base + 4] as usize + outer_row - first_key_row
                    } else {
                        inner_position
                    };
                    // The index of the query and its head in L and D.
                    let stats_index = if for_keys {
                        query * inner_heads + inner_head
                    } else {
                        query * outer_heads + outer_head
                    };
                    let mut is_visible = key_position >= visible[2 * query] as usize
                        && key_position < visible[2 * query + 1] as usize;
                    if for_keys {
                        // The segment covers only the tile's keys from field 2 up to field 3.
                        is_visible = is_visible
                            && outer_row >= first_key_row
                            && outer_row < segments[segment_base + 3] as usize;
                    }
                    // `select` also evaluates masked pairs, whose exponential could overflow. A
                    // visible pair's exponent is at most 0, so the cap of 1 never changes it.
                    let probability = select(
                        is_visible,
                        f32::exp(min(scale * qk[row] - logsumexp[stats_index], 1.0f32)),
                        0.0f32,
                    );
                    p[row * THREADS + thread] = probability;
                    ds[row * THREADS + thread] = scale * probability * (dp[row] - d[stats_index]);
                }
                sync_cube();

                // dQ += dS·K, or dK += dSᵀ·Q and dV += Pᵀ·dO: each thread goes through all inner
                // rows of the step.
                for column in 0..min(inner_end - step_start, THREADS) {
                    let inner_base = (inner_row(key_rows, step_start + column, for_keys)
                        * inner_heads
                        + inner_head)
                        * head_dim;
                    #[unroll]
                    for part in 0..dims_per_thread {
                        let inner_index = inner_base + min(part * THREADS + thread, head_dim - 1);
                        #[unroll]
                        for row in 0..TILE_ROWS {
                            grad_q_or_k_acc[row * dims_per_thread + part] +=
                                ds[row * THREADS + column] * inner_k_or_q[inner_index];
                            if for_keys {
                                grad_v_acc[row * dims_per_thread + part] +=
                                    p[row * THREADS + column] * inner_v_or_do[inner_index];
                            }
                        }
                    }
                }
                sync_cube();
            }
        }
    }

    #[unroll]
    for cell in 0..TILE_ROWS * dims_per_thread {
        let row = first_row + cell / dims_per_thread;
        let dim = cell % dims_per_thread * THREADS + thread;
        if row <= last_row && dim < head_dim {
            grad_q_or_k[(row * outer_heads + outer_head) * head_dim + dim] = grad_q_or_k_acc[cell];
            if for_keys {
                grad_v[(row * outer_heads + outer_head) * head_dim + dim] = grad_v_acc[cell];
            }
        }
    }
}

/// The row of the inner side's tensors for a position in a segment. Queries are addressed directly,
/// and keys through `key_rows`.
#[cube]
fn inner_row(key_rows: &[u32], position: usize, #[comptime] for_keys: bool) -> usize {
    if for_keys {
        position
    } else {
        key_rows[position] as usize
    }
}
