//! The gated delta rule's gradients of `q`, `k`, `g` and `β`, for all chunks in parallel.
//!
//! [`super::chunk`] defines the tables `Γ` and `γ`. [`super::scan`] defines `R`, `V_new` and the
//! states `S` and `S_next` at a chunk's two ends, and has already computed `dR` and `dS_next`,
//! where `dX` is the gradient of `X`. In CubeCL, `CUBE_POS` is the index of the thread block, and
//! `UNIT_POS` is the index of the thread within that block.
//!
//! A *surplus* block is a thread block past the last task, which exists only because a large launch
//! grid is a rectangle.

use cubecl::prelude::*;

use super::chunk::{
    CHUNK, DeltaHeadDims, TABLE_DECAY, TABLE_DECAY_TO_END, TABLE_GAMMA, TABLES_LEN, dot, qk_offset,
    read_chunk, state_offset, v_offset,
};
use crate::gpu::launch::THREADS;
use crate::gpu::sum::block_sum;

/// How many threads divide the dimensions of one token's query and key among them.
const THREADS_PER_TOKEN: usize = THREADS / CHUNK;

/// Each thread block takes one chunk and value head.
///
/// A key has two roles. As `K_β = diag(β)·K` it reads the state to predict its token's value, and
/// as `K_write` it is the address under which `V_new` is written. With `G = log γ`:
///
/// ```text
/// dQK      = Γ ⊙ dO·V_newᵀ                         the gradient of Q·K_writeᵀ
/// dKK      = −strict_lower(Γ ⊙ dR·V_newᵀ)          the gradient of K_β·K_writeᵀ
/// dQ       = diag(γ)·dO·Sᵀ + dQK·K
/// dK_β     = −diag(γ)·dR·Sᵀ + dKK·K
/// dK_write = diag(Γ[last, :])·V_new·dS_nextᵀ + dQKᵀ·Q + dKKᵀ·K_β
/// dK       = diag(β)·dK_β + dK_write
/// dG[i]    = q[i]·dQ[i] + k[i]·(β[i]·dK_β[i] − dK_write[i])
/// dg[i]    = sum(S_next ⊙ dS_next) + dG[i] + … + dG[last]
/// dβ[i]    = k[i]·dK_β[i] + v[i]·dR[i]
/// ```
///
/// # Shapes
/// - `grad_q`, `grad_k`: `[tokens, value_heads, key_dim]`. The caller sums over the value heads
///   that share a key head.
/// - `grad_gates`: `[tokens, 2, value_heads]`, with `dg` and then the first term of `dβ`. The
///   caller adds the second term.
#[cube(launch)]
pub fn delta_gradients_kernel(
    q: &[f32],
    k: &[f32],
    beta: &[f32],
    grad_output: &[f32],
    v_new: &[f32],
    grad_residual: &[f32],
    chunks: &[u32],
    tables: &[f32],
    states: &[f32],
    grad_states: &[f32],
    grad_q: &mut [f32],
    grad_k: &mut [f32],
    grad_gates: &mut [f32],
    chunk_count: usize,
    #[comptime] dims: DeltaHeadDims,
) {
    let mut grad_qk = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let mut grad_kk = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    // Each thread's partial sum of dG and of dβ for its token.
    let mut grad_log_gamma_parts = Shared::<[f32]>::new_slice(THREADS);
    let mut grad_beta_parts = Shared::<[f32]>::new_slice(THREADS);

    // A surplus block repeats the last task, since every thread must reach each barrier.
    let task = min(CUBE_POS, chunk_count * dims.value_heads - 1);
    let thread = UNIT_POS as usize;
    let chunk = read_chunk(chunks, task / dims.value_heads);
    let head = task % dims.value_heads;
    let table_base = task * TABLES_LEN;
    let first_token = chunk.first_token;
    let length = chunk.length;
    let state_base = state_offset(chunk.input_slot, head, dims);
    let next_state_base = state_offset(chunk.output_slot, head, dims);

    // sum(S_next ⊙ dS_next) is the gradient of the whole chunk's log decay. The reduction uses
    // `grad_log_gamma_parts` as scratch space.
    let mut partial_sum = 0.0f32;
    for cell in range_stepped(thread, dims.key_dim * dims.value_dim, THREADS) {
        partial_sum += states[next_state_base + cell] * grad_states[next_state_base + cell];
    }
    let grad_chunk_decay = block_sum(partial_sum, &mut grad_log_gamma_parts);

    // dQK and dKK
    for cell in range_stepped(thread, length * CHUNK, THREADS) {
        let i = cell / CHUNK;
        let j = cell % CHUNK;
        if j <= i {
            let offset_i = v_offset(first_token + i, head, dims);
            let offset_j = v_offset(first_token + j, head, dims);
            let decay = tables[table_base + TABLE_DECAY + cell];
            grad_qk[cell] = decay * dot(grad_output, offset_i, v_new, offset_j, dims.value_dim);
            grad_kk[cell] = select(
                j < i,
                -decay * dot(grad_residual, offset_i, v_new, offset_j, dims.value_dim),
                0.0f32,
            );
        }
    }
    sync_cube();

    // dQ and dK of the chunk's token `i`, and this thread's parts of dG and dβ.
    let i = thread / THREADS_PER_TOKEN;
    let mut grad_log_gamma_part = 0.0f32;
    let mut grad_beta_part = 0.0f32;
    if i < length {
        let token = first_token + i;
        let gamma = tables[table_base + TABLE_GAMMA + i];
        let qk_base = qk_offset(token, head, dims);
        let v_base = v_offset(token, head, dims);
        let beta_i = beta[token * dims.value_heads + head];
        for dim in range_stepped(thread % THREADS_PER_TOKEN, dims.key_dim, THREADS_PER_TOKEN) {
            // The terms that pass through the states.
            let state_row = dim * dims.value_dim;
            let mut dq = gamma
                * dot(
                    states,
                    state_base + state_row,
                    grad_output,
                    v_base,
                    dims.value_dim,
                );
            let mut dk_beta = -gamma
                * dot(
                    states,
                    state_base + state_row,
                    grad_residual,
                    v_base,
                    dims.value_dim,
                );
            let mut dk_write = tables[table_base + TABLE_DECAY_TO_END + i]
                * dot(
                    grad_states,
                    next_state_base + state_row,
                    v_new,
                    v_base,
                    dims.value_dim,
                );
            // The terms that pass through the other tokens of the chunk.
            for earlier in 0..i + 1 {
                let earlier_k = k[qk_offset(first_token + earlier, head, dims) + dim];
                dq += grad_qk[i * CHUNK + earlier] * earlier_k;
                dk_beta += grad_kk[i * CHUNK + earlier] * earlier_k;
            }
            for later in i..length {
                let later_index = qk_offset(first_token + later, head, dims) + dim;
                let cell = later * CHUNK + i;
                dk_write += grad_qk[cell] * q[later_index]
                    + grad_kk[cell]
                        * beta[(first_token + later) * dims.value_heads + head]
                        * k[later_index];
            }
            grad_q[(token * dims.value_heads + head) * dims.key_dim + dim] = dq;
            grad_k[(token * dims.value_heads + head) * dims.key_dim + dim] =
                beta_i * dk_beta + dk_write;
            // γ[i] multiplies q[i] and K_β[i], and divides K_write[i], which gives these signs.
            grad_log_gamma_part +=
                q[qk_base + dim] * dq + k[qk_base + dim] * (beta_i * dk_beta - dk_write);
            grad_beta_part += k[qk_base + dim] * dk_beta;
        }
    }
    grad_log_gamma_parts[thread] = grad_log_gamma_part;
    grad_beta_parts[thread] = grad_beta_part;
    sync_cube();

    // One thread for each token adds up the parts. G is the cumulative sum of g, so dg takes the
    // parts of its own token and of all later tokens.
    if thread < length {
        let mut grad_g = grad_chunk_decay;
        let mut grad_beta = 0.0f32;
        for part in thread * THREADS_PER_TOKEN..THREADS {
            grad_g += grad_log_gamma_parts[part];
        }
        for part in 0..THREADS_PER_TOKEN {
            grad_beta += grad_beta_parts[thread * THREADS_PER_TOKEN + part];
        }
        grad_gates[2 * (first_token + thread) * dims.value_heads + head] = grad_g;
        grad_gates[(2 * (first_token + thread) + 1) * dims.value_heads + head] = grad_beta;
    }
}
