//! A cube takes one head of a few queries, and their keys a tile at a time under a running softmax.

use cubecl::prelude::*;

use super::tiles::{TILE_ROWS, TILE_WORDS};
use crate::gpu::buffer::UNITS;

/// Below any score, and finite, since WGSL has no infinity.
const MASKED: f32 = -1e30;

/// `log_totals` gets the logarithm of each softmax's denominator, for the backward pass.
#[cube(launch)]
pub fn attention_kernel(
    query: &[f32],
    key: &[f32],
    value: &[f32],
    tiles: &[u32],
    visible: &[u32],
    key_rows: &[u32],
    output: &mut [f32],
    log_totals: &mut [f32],
    tile_count: usize,
    heads: usize,
    kv_heads: usize,
    scale: f32,
    #[comptime] head_dim: usize,
) {
    let parts = comptime!(head_dim.div_ceil(UNITS));
    let mut queries = Shared::<[f32]>::new_slice(TILE_ROWS * head_dim);
    let mut weights = Shared::<[f32]>::new_slice(TILE_ROWS * UNITS);
    // For each query: the largest score so far, and the factor by which this tile lessens what came before.
    let mut peaks = Shared::<[f32]>::new_slice(TILE_ROWS);
    let mut fadings = Shared::<[f32]>::new_slice(TILE_ROWS);
    let mut scores = Array::<f32>::new(TILE_ROWS);
    let mut totals = Array::<f32>::new(TILE_ROWS);
    let mut mixed = Array::<f32>::new(TILE_ROWS * parts);

    // A spare cube repeats the last task, and a short tile its last query, since every unit must reach each barrier.
    let (task, unit) = (min(CUBE_POS, tile_count * heads - 1), UNIT_POS as usize);
    let (tile, head) = (task / heads, task % heads);
    let (first, last) = (
        tiles[TILE_WORDS * tile] as usize,
        tiles[TILE_WORDS * tile + 1] as usize - 1,
    );
    let (kv_column, kv_width) = (head * kv_heads / heads * head_dim, kv_heads * head_dim);
    for at in range_stepped(unit, TILE_ROWS * head_dim, UNITS) {
        queries[at] = scale
            * query[(min(first + at / head_dim, last) * heads + head) * head_dim + at % head_dim];
    }
    if unit < TILE_ROWS {
        peaks[unit] = MASKED;
    }
    #[unroll]
    for row in 0..TILE_ROWS {
        totals[row] = 0.0;
        #[unroll]
        for part in 0..parts {
            mixed[row * parts + part] = 0.0;
        }
    }
    sync_cube();

    let end = visible[2 * last + 1] as usize;
    for start in range_stepped(visible[2 * first] as usize, end, UNITS) {
        // Each unit scores one key against all queries.
        let place = start + unit;
        let own_key = key_rows[min(place, end - 1)] as usize * kv_width + kv_column;
        #[unroll]
        for row in 0..TILE_ROWS {
            scores[row] = 0.0;
        }
        for dim in 0..head_dim {
            let entry = key[own_key + dim];
            #[unroll]
            for row in 0..TILE_ROWS {
                scores[row] += entry * queries[row * head_dim + dim];
            }
        }
        #[unroll]
        for row in 0..TILE_ROWS {
            let seen = 2 * min(first + row, last);
            if place < visible[seen] as usize || place >= visible[seen + 1] as usize {
                scores[row] = MASKED;
            }
            weights[row * UNITS + unit] = scores[row];
        }
        sync_cube();
        if unit < TILE_ROWS {
            let mut peak = peaks[unit];
            for at in 0..UNITS {
                peak = max(peak, weights[unit * UNITS + at]);
            }
            fadings[unit] = f32::exp(max(peaks[unit] - peak, -80.0f32));
            peaks[unit] = peak;
        }
        sync_cube();
        #[unroll]
        for row in 0..TILE_ROWS {
            weights[row * UNITS + unit] = select(
                scores[row] == MASKED,
                0.0f32,
                f32::exp(scores[row] - peaks[row]),
            );
            totals[row] *= fadings[row];
            #[unroll]
            for part in 0..parts {
                mixed[row * parts + part] *= fadings[row];
            }
        }
        sync_cube();

        // Each unit then mixes a few dimensions of all values.
        for at in 0..min(end - start, UNITS) {
            let own_value = key_rows[start + at] as usize * kv_width + kv_column;
            #[unroll]
            for part in 0..parts {
                let entry = value[own_value + min(part * UNITS + unit, head_dim - 1)];
                #[unroll]
                for row in 0..TILE_ROWS {
                    mixed[row * parts + part] += weights[row * UNITS + at] * entry;
                }
            }
            #[unroll]
            for row in 0..TILE_ROWS {
                totals[row] += weights[row * UNITS + at];
            }
        }
        sync_cube();
    }
    #[unroll]
    for row in 0..TILE_ROWS {
        if first + row <= last && unit == 0 {
            log_totals[(first + row) * heads + head] = peaks[row] + f32::ln(totals[row]);
        }
        #[unroll]
        for part in 0..parts {
            let dim = part * UNITS + unit;
            if first + row <= last && dim < head_dim {
                output[((first + row) * heads + head) * head_dim + dim] =
                    mixed[row * parts + part] / totals[row];
            }
        }
    }
}
