//! The gradients of queries, keys and gates, from those of the states. All chunks are taken at once.

use cubecl::prelude::*;

use super::chunk::*;
use crate::gpu::buffer::UNITS;
use crate::gpu::rows::cube_sum;

/// The units that share a token.
const SHARERS: usize = UNITS / CHUNK;

/// One cube for each chunk and head. Queries and keys get a gradient for each value head. A token's `of_gates` are its
/// heads' `log_decay`, and then the part of their `beta` that does not pass through the values.
#[cube(launch)]
pub fn gradients_kernel(
    query: &[f32],
    key: &[f32],
    beta: &[f32],
    upstream: &[f32],
    writes: &[f32],
    of_surprises: &[f32],
    chunks: &[u32],
    tables: &[f32],
    states: &[f32],
    of_states: &[f32],
    of_query: &mut [f32],
    of_key: &mut [f32],
    of_gates: &mut [f32],
    chunk_count: usize,
    #[comptime] sizes: Sizes,
) {
    // The gradients of each pair's two products of vectors, the second before its `beta`.
    let mut of_reading = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let mut of_overlap = Shared::<[f32]>::new_slice(CHUNK * CHUNK);
    let mut of_logs = Shared::<[f32]>::new_slice(UNITS);
    let mut of_betas = Shared::<[f32]>::new_slice(UNITS);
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
    let (before, after) = (
        state_at(chunks[words + 2], head, sizes),
        state_at(chunks[words + 3], head, sizes),
    );

    let mut kept = 0.0f32;
    for cell in range_stepped(unit, sizes.key_dim * sizes.value_dim, UNITS) {
        kept += states[after + cell] * of_states[after + cell];
    }
    let of_whole_decay = cube_sum(kept, &mut of_logs);
    for cell in range_stepped(unit, length * CHUNK, UNITS) {
        let (row, column) = (cell / CHUNK, cell % CHUNK);
        if column <= row {
            let (later, earlier) = (
                value_at(start + row, head, sizes),
                value_at(start + column, head, sizes),
            );
            let decay = tables[own + DECAY + cell];
            of_reading[cell] = decay * dot(upstream, later, writes, earlier, sizes.value_dim);
            of_overlap[cell] = select(
                column < row,
                -decay * dot(of_surprises, later, writes, earlier, sizes.value_dim),
                0.0f32,
            );
        }
    }
    sync_cube();

    // A running sum of log decays scales a token's vectors up where it reads, and down where it is read.
    let row = unit / SHARERS;
    let mut of_log = 0.0f32;
    let mut of_beta = 0.0f32;
    if row < length {
        let (token, fading) = (start + row, tables[own + FADING + row]);
        let (keys, values, own_beta) = (
            key_at(token, head, sizes),
            value_at(token, head, sizes),
            beta[token * sizes.heads + head],
        );
        for dim in range_stepped(unit % SHARERS, sizes.key_dim, SHARERS) {
            let line = dim * sizes.value_dim;
            let mut as_query =
                fading * dot(states, before + line, upstream, values, sizes.value_dim);
            let mut as_reader =
                -fading * dot(states, before + line, of_surprises, values, sizes.value_dim);
            let mut as_writer = tables[own + LASTING + row]
                * dot(of_states, after + line, writes, values, sizes.value_dim);
            for earlier in 0..row + 1 {
                let entry = key[key_at(start + earlier, head, sizes) + dim];
                as_query += of_reading[row * CHUNK + earlier] * entry;
                as_reader += of_overlap[row * CHUNK + earlier] * entry;
            }
            for later in row..length {
                let (other, cell) = (
                    key_at(start + later, head, sizes) + dim,
                    later * CHUNK + row,
                );
                as_writer += of_reading[cell] * query[other]
                    + of_overlap[cell] * beta[(start + later) * sizes.heads + head] * key[other];
            }
            of_query[(token * sizes.heads + head) * sizes.key_dim + dim] = as_query;
            of_key[(token * sizes.heads + head) * sizes.key_dim + dim] =
                own_beta * as_reader + as_writer;
            of_log +=
                query[keys + dim] * as_query + key[keys + dim] * (own_beta * as_reader - as_writer);
            of_beta += key[keys + dim] * as_reader;
        }
    }
    of_logs[unit] = of_log;
    of_betas[unit] = of_beta;
    sync_cube();
    if unit < length {
        let mut of_decay = of_whole_decay;
        let mut of_own_beta = 0.0f32;
        for part in unit * SHARERS..UNITS {
            of_decay += of_logs[part];
        }
        for part in 0..SHARERS {
            of_own_beta += of_betas[unit * SHARERS + part];
        }
        of_gates[2 * (start + unit) * sizes.heads + head] = of_decay;
        of_gates[(2 * (start + unit) + 1) * sizes.heads + head] = of_own_beta;
    }
}
