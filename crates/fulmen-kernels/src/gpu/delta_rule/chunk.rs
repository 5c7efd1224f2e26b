//! The per-chunk matrices of the gated delta rule that do not depend on the state `S`.
//!
//! With `i` and `j` counting the tokens of a chunk, `g` the log decay and `β` the write strength:
//!
//! ```text
//! γ[i]    = exp(g[0] + … + g[i])                      decay from the chunk's start to token i
//! Γ[i, j] = γ[i] / γ[j] if j ≤ i, else 0              decay from token j to token i
//! A       = Q·Kᵀ ⊙ Γ                                  causal attention within the chunk
//! T       = (I + strict_lower(diag(β)·K·Kᵀ ⊙ Γ))⁻¹    the UT transform
//! ```
//!
//! One launch computes these tables for all chunks in parallel. In CubeCL, `CUBE_POS` is the index
//! of the thread block, and `UNIT_POS` is the index of the thread within that block.
//!
//! The *UT transform* is the papers' name for the triangular inverse that solves all of a chunk's
//! updates at once. A *surplus* block is a thread block past the last task, which exists only
//! because a large launch grid is a rectangle.

use cubecl::prelude::*;

use crate::gpu::launch::THREADS;

/// The most tokens in one chunk.
pub const CHUNK: usize = 32;
/// The `chunks` buffer describes each chunk by this many `u32`: the fields of [`Chunk`], in order.
pub const CHUNK_FIELDS: usize = 4;

// The `tables` buffer has `TABLES_LEN` values for each chunk and value head. The following
// constants are offsets into those values.
/// The offset of `T`: `[CHUNK, CHUNK]`, lower triangular.
pub const TABLE_T: usize = 0;
/// The offset of `A`: `[CHUNK, CHUNK]`, lower triangular.
pub const TABLE_A: usize = CHUNK * CHUNK;
/// The offset of `Γ`: `[CHUNK, CHUNK]`, lower triangular.
pub const TABLE_DECAY: usize = 2 * CHUNK * CHUNK;
/// The offset of the last row of `Γ`, which is the decay from each token to the chunk's end.
pub const TABLE_DECAY_TO_END: usize = 3 * CHUNK * CHUNK - CHUNK;
/// The offset of `γ`: `[CHUNK]`.
pub const TABLE_GAMMA: usize = 3 * CHUNK * CHUNK;
pub const TABLES_LEN: usize = TABLE_GAMMA + CHUNK;

/// The head counts and head sizes, for which the kernels are compiled.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct DeltaHeadDims {
    pub value_heads: usize,
    /// Consecutive value heads share one head of queries and keys.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// Consecutive tokens of one branch, and the slots of the `states` buffer at their two ends.
#[derive(CubeType)]
pub struct Chunk {
    pub first_token: usize,
    /// The number of tokens, from 1 to [`CHUNK`].
    pub length: usize,
    /// The slot that holds the chunk's initial state.
    pub input_slot: u32,
    /// The slot that receives its final state.
    pub output_slot: u32,
}

/// The chunk at `index` of the `chunks` buffer.
#[cube]
pub fn read_chunk(chunks: &[u32], index: usize) -> Chunk {
    let start = index * CHUNK_FIELDS;
    Chunk {
        first_token: chunks[start] as usize,
        length: chunks[start + 1] as usize,
        input_slot: chunks[start + 2],
        output_slot: chunks[start + 3],
    }
}

/// The offset in `q` or `k` of the vector that the value head `head` uses for `token`.
#[cube]
pub fn qk_offset(token: usize, head: usize, #[comptime] dims: DeltaHeadDims) -> usize {
    (token * dims.key_heads + head * dims.key_heads / dims.value_heads) * dims.key_dim
}

/// The offset of a token's vector for `head` in `v`, or in any buffer with the shape of `v`.
#[cube]
pub fn v_offset(token: usize, head: usize, #[comptime] dims: DeltaHeadDims) -> usize {
    (token * dims.value_heads + head) * dims.value_dim
}

/// The offset of one head's `[key_dim, value_dim]` state in a slot of the `states` buffer.
#[cube]
pub fn state_offset(slot: u32, head: usize, #[comptime] dims: DeltaHeadDims) -> usize {
    (slot as usize * dims.value_heads + head) * dims.key_dim * dims.value_dim
}

/// The dot product of `length` consecutive values of `left` and of `right`.
#[cube]
pub fn dot(
    left: &[f32],
    left_start: usize,
    right: &[f32],
    right_start: usize,
    #[comptime] length: usize,
) -> f32 {
    let mut sum = 0.0f32;
    for i in 0..length {
        sum += left[left_start + i] * right[right_start + i];
    }
    sum
}

/// Fills `tables` with `T`, `A`, `Γ` and `γ`. Each thread block takes one chunk and value head.
///
/// A short chunk is padded with tokens whose `g` and `β` are zero, which leave the state unchanged.
#[cube(launch)]
pub fn delta_tables_kernel(
    q: &[f32],
    k: &[f32],
    g: &[f32],
    beta: &[f32],
    chunks: &[u32],
    tables: &mut [f32],
    chunk_count: usize,
    #[comptime] dims: DeltaHeadDims,
) {
    let mut chunk_g = Shared::<[f32]>::new_slice(CHUNK);
    // diag(β)·K·Kᵀ ⊙ Γ
    let mut decayed_kk = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let mut t = Shared::<[f32]>::new_slice(CHUNK * CHUNK);

    // A surplus block repeats the last task, since every thread must reach each barrier.
    let task = min(CUBE_POS, chunk_count * dims.value_heads - 1);
    let thread = UNIT_POS as usize;
    let chunk = read_chunk(chunks, task / dims.value_heads);
    let head = task % dims.value_heads;
    let table_base = task * TABLES_LEN;
    let first_token = chunk.first_token;
    let length = chunk.length;

    if thread < CHUNK {
        chunk_g[thread] = select(
            thread < length,
            g[(first_token + min(thread, length - 1)) * dims.value_heads + head],
            0.0f32,
        );
    }
    sync_cube();

    for cell in range_stepped(thread, CHUNK * CHUNK, THREADS) {
        let i = cell / CHUNK;
        let j = cell % CHUNK;
        // log Γ[i, j] is summed anew for each pair. A difference of two cumulative sums would lose
        // precision after one steep decay.
        let mut log_decay = 0.0f32;
        for m in j + 1..i + 1 {
            log_decay += chunk_g[m];
        }
        let decay = select(j <= i, f32::exp(log_decay), 0.0f32);
        let mut qk = 0.0f32;
        let mut beta_kk = 0.0f32;
        if j <= i && i < length {
            let offset_i = qk_offset(first_token + i, head, dims);
            let offset_j = qk_offset(first_token + j, head, dims);
            qk = dot(q, offset_i, k, offset_j, dims.key_dim);
            beta_kk = beta[(first_token + i) * dims.value_heads + head]
                * dot(k, offset_i, k, offset_j, dims.key_dim);
        }
        tables[table_base + TABLE_A + cell] = decay * qk;
        tables[table_base + TABLE_DECAY + cell] = decay;
        decayed_kk[cell] = decay * beta_kk;
        if j == 0 {
            tables[table_base + TABLE_GAMMA + i] = f32::exp(log_decay + chunk_g[0]);
        }
    }
    sync_cube();

    // Each of the first `CHUNK` threads solves for one column of T by forward substitution.
    if thread < CHUNK {
        for i in 0..CHUNK {
            let mut entry = select(i == thread, 1.0f32, 0.0f32);
            for m in thread..i {
                entry -= decayed_kk[i * CHUNK + m] * t[m * CHUNK + thread];
            }
            t[i * CHUNK + thread] = entry;
            tables[table_base + TABLE_T + i * CHUNK + thread] = entry;
        }
    }
}
