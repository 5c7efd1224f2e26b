//! The sequential part of the gated delta rule: passing the state `S` from each chunk to the next,
//! and passing its gradient back.
//!
//! `T`, `A`, `Γ` and `γ` are the tables that [`super::chunk`] defines. The columns of `S` are
//! independent of each other, so each thread block (a CubeCL cube) takes [`BLOCK_COLUMNS`] columns
//! of one head through all chunks. A thread (a CubeCL unit) reads only those cells of a state slot
//! that it has written itself, so the slots need no synchronization.
//!
//! A *slot* is room for one state in the `states` buffer. A *surplus* block is a thread block past
//! the last task, which exists only because a large launch grid is a rectangle.

use cubecl::prelude::*;

use super::chunk::{
    CHUNK, DeltaHeadDims, TABLE_A, TABLE_DECAY_TO_END, TABLE_GAMMA, TABLE_T, TABLES_LEN, qk_offset,
    read_chunk, state_offset, v_offset,
};
use crate::gpu::launch::THREADS;

/// How many columns of the state one thread block takes.
pub const BLOCK_COLUMNS: usize = 16;

/// This block's value head, and the first of its columns. The scans have no surplus blocks.
#[cube]
fn head_and_first_column(#[comptime] dims: DeltaHeadDims) -> (usize, usize) {
    let blocks_per_head = comptime!(dims.value_dim.div_ceil(BLOCK_COLUMNS));
    (
        CUBE_POS / blocks_per_head,
        CUBE_POS % blocks_per_head * BLOCK_COLUMNS,
    )
}

/// Copies the block's columns of the state at `offset` into `tile`, which is
/// `[key_dim, BLOCK_COLUMNS]`. Columns past the state's edge repeat its last column.
#[cube]
fn load_state_tile(
    states: &mut [f32],
    offset: usize,
    tile: &mut [f32],
    first_column: usize,
    #[comptime] dims: DeltaHeadDims,
) {
    for cell in range_stepped(UNIT_POS as usize, dims.key_dim * BLOCK_COLUMNS, THREADS) {
        tile[cell] = states[offset
            + cell / BLOCK_COLUMNS * dims.value_dim
            + min(first_column + cell % BLOCK_COLUMNS, dims.value_dim - 1)];
    }
    sync_cube();
}

/// The dot product of the query or key at `offset` with the column `lane` of a state tile.
#[cube]
fn dot_column(
    q_or_k: &[f32],
    offset: usize,
    tile: &[f32],
    lane: usize,
    #[comptime] dims: DeltaHeadDims,
) -> f32 {
    let mut sum = 0.0f32;
    for dim in 0..dims.key_dim {
        sum += q_or_k[offset + dim] * tile[dim * BLOCK_COLUMNS + lane];
    }
    sum
}

/// The forward scan. For each chunk in order, with `S` the chunk's initial state:
///
/// ```text
/// R      = diag(β)·(V − diag(γ)·K·S)     the residual that S leaves of each value
/// V_new  = T·R                           the values that are written to the state
/// O      = diag(γ)·Q·S + A·V_new
/// S_next = γ[last]·S + (diag(Γ[last, :])·K)ᵀ·V_new
/// ```
///
/// The WY form of the papers is `V_new = U − W·S`, with `U = T·diag(β)·V` and
/// `W = T·diag(β·γ)·K`. Applying `T` last gives the same result without storing `U` or `W`.
///
/// `initial_state` is copied into slot 0 of `states`. `output` receives `O`, or `V_new` if
/// `outputs_v_new` is set.
#[cube(launch)]
pub fn delta_scan_kernel(
    q: &[f32],
    k: &[f32],
    v: &[f32],
    beta: &[f32],
    chunks: &[u32],
    tables: &[f32],
    initial_state: &[f32],
    states: &mut [f32],
    output: &mut [f32],
    chunk_count: usize,
    #[comptime] dims: DeltaHeadDims,
    #[comptime] outputs_v_new: bool,
) {
    // This block's columns of S, R and V_new.
    let mut state = Shared::<[f32]>::new_slice(dims.key_dim * BLOCK_COLUMNS);
    let mut residual = Shared::<[f32]>::new_slice(CHUNK * BLOCK_COLUMNS);
    let mut v_new = Shared::<[f32]>::new_slice(CHUNK * BLOCK_COLUMNS);

    let (head, first_column) = head_and_first_column(dims);
    let thread = UNIT_POS as usize;
    // The threads with the same `lane` share one column, and take its rows in turn.
    let lane = UNIT_POS as usize % BLOCK_COLUMNS;
    let column = min(first_column + lane, dims.value_dim - 1);
    let is_in_bounds = first_column + lane < dims.value_dim;

    if is_in_bounds {
        for dim in range_stepped(
            thread / BLOCK_COLUMNS,
            dims.key_dim,
            THREADS / BLOCK_COLUMNS,
        ) {
            let cell = state_offset(0u32, head, dims) + dim * dims.value_dim + column;
            states[cell] = initial_state[cell];
        }
    }
    for index in 0..chunk_count {
        let chunk = read_chunk(chunks, index);
        let table_base = (index * dims.value_heads + head) * TABLES_LEN;
        let first_token = chunk.first_token;
        let length = chunk.length;
        load_state_tile(
            states,
            state_offset(chunk.input_slot, head, dims),
            &mut state,
            first_column,
            dims,
        );

        // R = diag(β)·(V − diag(γ)·K·S)
        for i in range_stepped(thread / BLOCK_COLUMNS, length, THREADS / BLOCK_COLUMNS) {
            let predicted = tables[table_base + TABLE_GAMMA + i]
                * dot_column(
                    k,
                    qk_offset(first_token + i, head, dims),
                    &state,
                    lane,
                    dims,
                );
            residual[i * BLOCK_COLUMNS + lane] = beta[(first_token + i) * dims.value_heads + head]
                * (v[v_offset(first_token + i, head, dims) + column] - predicted);
        }
        sync_cube();

        // V_new = T·R
        for i in range_stepped(thread / BLOCK_COLUMNS, length, THREADS / BLOCK_COLUMNS) {
            let mut sum = 0.0f32;
            for j in 0..i + 1 {
                sum += tables[table_base + TABLE_T + i * CHUNK + j]
                    * residual[j * BLOCK_COLUMNS + lane];
            }
            v_new[i * BLOCK_COLUMNS + lane] = sum;
        }
        sync_cube();

        if is_in_bounds {
            for i in range_stepped(thread / BLOCK_COLUMNS, length, THREADS / BLOCK_COLUMNS) {
                let mut result = v_new[i * BLOCK_COLUMNS + lane];
                if !outputs_v_new {
                    // O = diag(γ)·Q·S + A·V_new
                    result = tables[table_base + TABLE_GAMMA + i]
                        * dot_column(
                            q,
                            qk_offset(first_token + i, head, dims),
                            &state,
                            lane,
                            dims,
                        );
                    for j in 0..i + 1 {
                        result += tables[table_base + TABLE_A + i * CHUNK + j]
                            * v_new[j * BLOCK_COLUMNS + lane];
                    }
                }
                output[v_offset(first_token + i, head, dims) + column] = result;
            }
            // S_next = γ[last]·S + (diag(Γ[last, :])·K)ᵀ·V_new
            for dim in range_stepped(
                thread / BLOCK_COLUMNS,
                dims.key_dim,
                THREADS / BLOCK_COLUMNS,
            ) {
                let mut entry = tables[table_base + TABLE_GAMMA + CHUNK - 1]
                    * state[dim * BLOCK_COLUMNS + lane];
                for i in 0..length {
                    entry += tables[table_base + TABLE_DECAY_TO_END + i]
                        * k[qk_offset(first_token + i, head, dims) + dim]
                        * v_new[i * BLOCK_COLUMNS + lane];
                }
                states
                    [state_offset(chunk.output_slot, head, dims) + dim * dims.value_dim + column] =
                    entry;
            }
        }
        sync_cube();
    }
}

/// The backward scan. For each chunk in reverse order, with `dX` the gradient of `X`, and
/// `P = diag(γ)·K·S` the values that the state predicts:
///
/// ```text
/// dV_new = diag(Γ[last, :])·K·dS_next + Aᵀ·dO
/// dR     = Tᵀ·dV_new
/// dP     = −diag(β)·dR
/// dS    += γ[last]·dS_next + (diag(γ)·Q)ᵀ·dO + (diag(γ)·K)ᵀ·dP
/// ```
///
/// `grad_states` must start as zeros, and have a separate slot for each chunk. `dS` is accumulated
/// because several branches of the token tree can continue one state. `grad_residual` receives
/// `dR`.
#[cube(launch)]
pub fn delta_scan_backward_kernel(
    q: &[f32],
    k: &[f32],
    beta: &[f32],
    grad_output: &[f32],
    chunks: &[u32],
    tables: &[f32],
    grad_states: &mut [f32],
    grad_residual: &mut [f32],
    chunk_count: usize,
    #[comptime] dims: DeltaHeadDims,
) {
    // This block's columns of dS_next, dV_new and dP.
    let mut grad_next_state = Shared::<[f32]>::new_slice(dims.key_dim * BLOCK_COLUMNS);
    let mut grad_v_new = Shared::<[f32]>::new_slice(CHUNK * BLOCK_COLUMNS);
    let mut grad_predicted = Shared::<[f32]>::new_slice(CHUNK * BLOCK_COLUMNS);

    let (head, first_column) = head_and_first_column(dims);
    let thread = UNIT_POS as usize;
    // The threads with the same `lane` share one column, and take its rows in turn.
    let lane = thread % BLOCK_COLUMNS;
    let column = min(first_column + lane, dims.value_dim - 1);
    let is_in_bounds = first_column + lane < dims.value_dim;

    for chunks_done in 0..chunk_count {
        let index = chunk_count - 1 - chunks_done;
        let chunk = read_chunk(chunks, index);
        let table_base = (index * dims.value_heads + head) * TABLES_LEN;
        let first_token = chunk.first_token;
        let length = chunk.length;
        load_state_tile(
            grad_states,
            state_offset(chunk.output_slot, head, dims),
            &mut grad_next_state,
            first_column,
            dims,
        );

        // dV_new = diag(Γ[last, :])·K·dS_next + Aᵀ·dO
        for j in range_stepped(thread / BLOCK_COLUMNS, length, THREADS / BLOCK_COLUMNS) {
            let mut sum = tables[table_base + TABLE_DECAY_TO_END + j]
                * dot_column(
                    k,
                    qk_offset(first_token + j, head, dims),
                    &grad_next_state,
                    lane,
                    dims,
                );
            for i in j..length {
                sum += tables[table_base + TABLE_A + i * CHUNK + j]
                    * grad_output[v_offset(first_token + i, head, dims) + column];
            }
            grad_v_new[j * BLOCK_COLUMNS + lane] = sum;
        }
        sync_cube();

        // dR = Tᵀ·dV_new, and dP = −diag(β)·dR
        for j in range_stepped(thread / BLOCK_COLUMNS, length, THREADS / BLOCK_COLUMNS) {
            let mut sum = 0.0f32;
            for i in j..length {
                sum += tables[table_base + TABLE_T + i * CHUNK + j]
                    * grad_v_new[i * BLOCK_COLUMNS + lane];
            }
            grad_predicted[j * BLOCK_COLUMNS + lane] =
                -beta[(first_token + j) * dims.value_heads + head] * sum;
            if is_in_bounds {
                grad_residual[v_offset(first_token + j, head, dims) + column] = sum;
            }
        }
        sync_cube();

        // dS += γ[last]·dS_next + (diag(γ)·Q)ᵀ·dO + (diag(γ)·K)ᵀ·dP
        if is_in_bounds {
            for dim in range_stepped(
                thread / BLOCK_COLUMNS,
                dims.key_dim,
                THREADS / BLOCK_COLUMNS,
            ) {
                let mut entry = tables[table_base + TABLE_GAMMA + CHUNK - 1]
                    * grad_next_state[dim * BLOCK_COLUMNS + lane];
                for i in 0..length {
                    let qk_index = qk_offset(first_token + i, head, dims) + dim;
                    let grad_o = grad_output[v_offset(first_token + i, head, dims) + column];
                    entry += tables[table_base + TABLE_GAMMA + i]
                        * (q[qk_index] * grad_o
                            + k[qk_index] * grad_predicted[i * BLOCK_COLUMNS + lane]);
                }
                grad_states
                    [state_offset(chunk.input_slot, head, dims) + dim * dims.value_dim + column] +=
                    entry;
            }
        }
        sync_cube();
    }
}
