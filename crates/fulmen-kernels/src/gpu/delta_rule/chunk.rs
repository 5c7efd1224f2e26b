//! What a chunk's tokens do to each other, whatever the state. All chunks are prepared at once.

use cubecl::prelude::*;

use crate::gpu::buffer::UNITS;

pub const CHUNK: usize = 32;
/// A chunk is its first row, its end, the slot of the state that it starts from, and the slot that it leaves its own in.
pub const CHUNK_WORDS: usize = 4;

// Each chunk and head has these tables, at these offsets. The first three are `[CHUNK, CHUNK]` and lower triangular.
/// From surprises to writes.
pub const UNMIXING: usize = 0;
/// From writes to outputs.
pub const READING: usize = CHUNK * CHUNK;
/// What is left at a token of what an earlier one wrote.
pub const DECAY: usize = 2 * CHUNK * CHUNK;
/// Its last row: what is left at the chunk's end.
pub const LASTING: usize = 3 * CHUNK * CHUNK - CHUNK;
/// What is left at each token of the starting state.
pub const FADING: usize = 3 * CHUNK * CHUNK;
pub const TABLES_LEN: usize = FADING + CHUNK;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Sizes {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

/// Where a token's query or key for a value head starts.
#[cube]
pub fn key_at(token: usize, head: usize, #[comptime] sizes: Sizes) -> usize {
    (token * sizes.key_heads + head * sizes.key_heads / sizes.heads) * sizes.key_dim
}

#[cube]
pub fn value_at(token: usize, head: usize, #[comptime] sizes: Sizes) -> usize {
    (token * sizes.heads + head) * sizes.value_dim
}

#[cube]
pub fn state_at(slot: u32, head: usize, #[comptime] sizes: Sizes) -> usize {
    (slot as usize * sizes.heads + head) * sizes.key_dim * sizes.value_dim
}

#[cube]
pub fn dot(
    left: &[f32],
    left_start: usize,
    right: &[f32],
    right_start: usize,
    #[comptime] length: usize,
) -> f32 {
    let mut sum = 0.0f32;
    for at in 0..length {
        sum += left[left_start + at] * right[right_start + at];
    }
    sum
}

/// One cube for each chunk and head. Past its end, a short chunk acts as if its tokens neither wrote nor decayed.
#[cube(launch)]
pub fn prepare_kernel(
    query: &[f32],
    key: &[f32],
    log_decay: &[f32],
    beta: &[f32],
    chunks: &[u32],
    tables: &mut [f32],
    chunk_count: usize,
    #[comptime] sizes: Sizes,
) {
    let mut logs = Shared::<[f32]>::new_slice(CHUNK);
    let mut interference = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let mut inverse = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let (task, unit) = (
        min(CUBE_POS, chunk_count * sizes.heads - 1),
        UNIT_POS as usize,
    );
    let (words, head, own) = (
        task / sizes.heads * CHUNK_WORDS,
        task % sizes.heads,
        task * TABLES_LEN,
    );
    let (start, length) = (
        chunks[words] as usize,
        (chunks[words + 1] - chunks[words]) as usize,
    );
    if unit < CHUNK {
        logs[unit] = select(
            unit < length,
            log_decay[(start + min(unit, length - 1)) * sizes.heads + head],
            0.0f32,
        );
    }
    sync_cube();
    for cell in range_stepped(unit, CHUNK * CHUNK, UNITS) {
        let (row, column) = (cell / CHUNK, cell % CHUNK);
        // Summed for each pair, as a difference of running sums would lose digits after one steep decay.
        let mut log = 0.0f32;
        for between in column + 1..row + 1 {
            log += logs[between];
        }
        let decay = select(column <= row, f32::exp(log), 0.0f32);
        let mut reading = 0.0f32;
        let mut overlap = 0.0f32;
        if column <= row && row < length {
            let (later, earlier) = (
                key_at(start + row, head, sizes),
                key_at(start + column, head, sizes),
            );
            reading = dot(query, later, key, earlier, sizes.key_dim);
            overlap = beta[(start + row) * sizes.heads + head]
                * dot(key, later, key, earlier, sizes.key_dim);
        }
        tables[own + READING + cell] = decay * reading;
        tables[own + DECAY + cell] = decay;
        interference[cell] = decay * overlap;
        if column == 0 {
            tables[own + FADING + row] = f32::exp(log + logs[0]);
        }
    }
    sync_cube();
    // One column of the inverse of the identity plus the interference below the diagonal.
    if unit < CHUNK {
        for row in 0..CHUNK {
            let mut entry = select(row == unit, 1.0f32, 0.0f32);
            for between in unit..row {
                entry -= interference[row * CHUNK + between] * inverse[between * CHUNK + unit];
            }
            inverse[row * CHUNK + unit] = entry;
            tables[own + UNMIXING + row * CHUNK + unit] = entry;
        }
    }
}
