//! The state from chunk to chunk, and its gradient back again. A column of either depends on no other, so a cube takes a
//! few columns of one head through all chunks. Each unit reads only the cells of a slot that it wrote itself.

use cubecl::prelude::*;

use super::chunk::*;
use crate::gpu::buffer::UNITS;

pub const COLUMNS: usize = 16;

/// This cube's head, and its first column. There are no spare cubes.
#[cube]
fn own_part(#[comptime] sizes: Sizes) -> (usize, usize) {
    let parts = comptime!(sizes.value_dim.div_ceil(COLUMNS));
    (CUBE_POS / parts, CUBE_POS % parts * COLUMNS)
}

/// Copies the cube's columns of the state at `from` into `tile`. Those past the edge repeat the last.
#[cube]
fn stage(
    states: &mut [f32],
    from: usize,
    tile: &mut [f32],
    first: usize,
    #[comptime] sizes: Sizes,
) {
    for cell in range_stepped(UNIT_POS as usize, sizes.key_dim * COLUMNS, UNITS) {
        tile[cell] = states[from
            + cell / COLUMNS * sizes.value_dim
            + min(first + cell % COLUMNS, sizes.value_dim - 1)];
    }
    sync_cube();
}

/// A query or key times one column of the staged state.
#[cube]
fn recall(keys: &[f32], start: usize, tile: &[f32], lane: usize, #[comptime] sizes: Sizes) -> f32 {
    let mut sum = 0.0f32;
    for dim in 0..sizes.key_dim {
        sum += keys[start + dim] * tile[dim * COLUMNS + lane];
    }
    sum
}

/// Slot 0 of `states` holds the carried state. With `keeps_writes`, the output is what each token wrote.
#[cube(launch)]
pub fn forward_kernel(
    query: &[f32],
    key: &[f32],
    value: &[f32],
    beta: &[f32],
    chunks: &[u32],
    tables: &[f32],
    carried: &[f32],
    states: &mut [f32],
    output: &mut [f32],
    chunk_count: usize,
    #[comptime] sizes: Sizes,
    #[comptime] keeps_writes: bool,
) {
    let mut state = Shared::<[f32]>::new_slice(sizes.key_dim * COLUMNS);
    let mut surprises = Shared::<[f32]>::new_slice(CHUNK * COLUMNS);
    let mut writes = Shared::<[f32]>::new_slice(CHUNK * COLUMNS);
    let (head, first) = own_part(sizes);
    let (unit, lane) = (UNIT_POS as usize, UNIT_POS as usize % COLUMNS);
    let (column, is_inside) = (
        min(first + lane, sizes.value_dim - 1),
        first + lane < sizes.value_dim,
    );
    if is_inside {
        for dim in range_stepped(unit / COLUMNS, sizes.key_dim, UNITS / COLUMNS) {
            let cell = state_at(0u32, head, sizes) + dim * sizes.value_dim + column;
            states[cell] = carried[cell];
        }
    }
    for chunk in 0..chunk_count {
        let (words, own) = (
            chunk * CHUNK_WORDS,
            (chunk * sizes.heads + head) * TABLES_LEN,
        );
        let (start, length) = (
            chunks[words] as usize,
            (chunks[words + 1] - chunks[words]) as usize,
        );
        stage(
            states,
            state_at(chunks[words + 2], head, sizes),
            &mut state,
            first,
            sizes,
        );
        for row in range_stepped(unit / COLUMNS, length, UNITS / COLUMNS) {
            let recalled = tables[own + FADING + row]
                * recall(key, key_at(start + row, head, sizes), &state, lane, sizes);
            surprises[row * COLUMNS + lane] = beta[(start + row) * sizes.heads + head]
                * (value[value_at(start + row, head, sizes) + column] - recalled);
        }
        sync_cube();
        for row in range_stepped(unit / COLUMNS, length, UNITS / COLUMNS) {
            let mut write = 0.0f32;
            for earlier in 0..row + 1 {
                write += tables[own + UNMIXING + row * CHUNK + earlier]
                    * surprises[earlier * COLUMNS + lane];
            }
            writes[row * COLUMNS + lane] = write;
        }
        sync_cube();
        if is_inside {
            for row in range_stepped(unit / COLUMNS, length, UNITS / COLUMNS) {
                let mut result = writes[row * COLUMNS + lane];
                if !keeps_writes {
                    result = tables[own + FADING + row]
                        * recall(query, key_at(start + row, head, sizes), &state, lane, sizes);
                    for earlier in 0..row + 1 {
                        result += tables[own + READING + row * CHUNK + earlier]
                            * writes[earlier * COLUMNS + lane];
                    }
                }
                output[value_at(start + row, head, sizes) + column] = result;
            }
            for dim in range_stepped(unit / COLUMNS, sizes.key_dim, UNITS / COLUMNS) {
                let mut entry = tables[own + FADING + CHUNK - 1] * state[dim * COLUMNS + lane];
                for row in 0..length {
                    entry += tables[own + LASTING + row]
                        * key[key_at(start + row, head, sizes) + dim]
                        * writes[row * COLUMNS + lane];
                }
                states[state_at(chunks[words + 3], head, sizes) + dim * sizes.value_dim + column] =
                    entry;
            }
        }
        sync_cube();
    }
}

/// Every chunk has a slot of its own in `of_states`, which starts as zeros.
#[cube(launch)]
pub fn backward_kernel(
    query: &[f32],
    key: &[f32],
    beta: &[f32],
    upstream: &[f32],
    chunks: &[u32],
    tables: &[f32],
    of_states: &mut [f32],
    of_surprises: &mut [f32],
    chunk_count: usize,
    #[comptime] sizes: Sizes,
) {
    let mut of_state = Shared::<[f32]>::new_slice(sizes.key_dim * COLUMNS);
    let mut of_writes = Shared::<[f32]>::new_slice(CHUNK * COLUMNS);
    let mut of_recalled = Shared::<[f32]>::new_slice(CHUNK * COLUMNS);
    let (head, first) = own_part(sizes);
    let unit = UNIT_POS as usize;
    let lane = unit % COLUMNS;
    let (column, is_inside) = (
        min(first + lane, sizes.value_dim - 1),
        first + lane < sizes.value_dim,
    );
    for done in 0..chunk_count {
        let chunk = chunk_count - 1 - done;
        let (words, own) = (
            chunk * CHUNK_WORDS,
            (chunk * sizes.heads + head) * TABLES_LEN,
        );
        let (start, length) = (
            chunks[words] as usize,
            (chunks[words + 1] - chunks[words]) as usize,
        );
        stage(
            of_states,
            state_at(chunks[words + 3], head, sizes),
            &mut of_state,
            first,
            sizes,
        );
        for row in range_stepped(unit / COLUMNS, length, UNITS / COLUMNS) {
            let mut sum = tables[own + LASTING + row]
                * recall(
                    key,
                    key_at(start + row, head, sizes),
                    &of_state,
                    lane,
                    sizes,
                );
            for later in row..length {
                sum += tables[own + READING + later * CHUNK + row]
                    * upstream[value_at(start + later, head, sizes) + column];
            }
            of_writes[row * COLUMNS + lane] = sum;
        }
        sync_cube();
        for row in range_stepped(unit / COLUMNS, length, UNITS / COLUMNS) {
            let mut sum = 0.0f32;
            for later in row..length {
                sum += tables[own + UNMIXING + later * CHUNK + row]
                    * of_writes[later * COLUMNS + lane];
            }
            of_recalled[row * COLUMNS + lane] = -beta[(start + row) * sizes.heads + head] * sum;
            if is_inside {
                of_surprises[value_at(start + row, head, sizes) + column] = sum;
            }
        }
        sync_cube();
        if is_inside {
            for dim in range_stepped(unit / COLUMNS, sizes.key_dim, UNITS / COLUMNS) {
                let mut entry = tables[own + FADING + CHUNK - 1] * of_state[dim * COLUMNS + lane];
                for row in 0..length {
                    let (keys, read) = (
                        key_at(start + row, head, sizes) + dim,
                        upstream[value_at(start + row, head, sizes) + column],
                    );
                    entry += tables[own + FADING + row]
                        * (query[keys] * read + key[keys] * of_recalled[row * COLUMNS + lane]);
                }
                of_states
                    [state_at(chunks[words + 2], head, sizes) + dim * sizes.value_dim + column] +=
                    entry;
            }
        }
        sync_cube();
    }
}
