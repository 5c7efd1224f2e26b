//! The gradients of one side, from scores that are computed again. A cube takes one head of a tile of that side.

use cubecl::prelude::*;

use super::tiles::{SEGMENT_WORDS, TILE_ROWS, TILE_WORDS};
use crate::gpu::buffer::UNITS;

/// Each side has two matrices: queries and the output's gradient, or keys and values. The first ones' products are
/// the scores, and the second ones' the gradients of the weights. `pulls` has each query's output times its gradient.
#[cube(launch)]
pub fn gradient_kernel(
    own_first: &[f32],
    own_second: &[f32],
    other_first: &[f32],
    other_second: &[f32],
    log_totals: &[f32],
    pulls: &[f32],
    tiles: &[u32],
    segments: &[u32],
    visible: &[u32],
    key_rows: &[u32],
    first_gradient: &mut [f32],
    second_gradient: &mut [f32],
    tile_count: usize,
    own_heads: usize,
    other_heads: usize,
    scale: f32,
    #[comptime] head_dim: usize,
    #[comptime] for_keys: bool,
) {
    let parts = comptime!(head_dim.div_ceil(UNITS));
    let mut weights = Shared::<[f32]>::new_slice(TILE_ROWS * UNITS);
    let mut slopes = Shared::<[f32]>::new_slice(TILE_ROWS * UNITS);
    let mut scores = Array::<f32>::new(TILE_ROWS);
    let mut rises = Array::<f32>::new(TILE_ROWS);
    let mut firsts = Array::<f32>::new(TILE_ROWS * parts);
    let mut seconds = Array::<f32>::new(TILE_ROWS * parts);
    #[unroll]
    for at in 0..TILE_ROWS * parts {
        firsts[at] = 0.0;
        seconds[at] = 0.0;
    }

    // A spare cube repeats the last task, and a short tile its last row, since every unit must reach each barrier.
    let (task, unit) = (min(CUBE_POS, tile_count * own_heads - 1), UNIT_POS as usize);
    let (tile, own_head) = (task / own_heads * TILE_WORDS, task % own_heads);
    let (first, last) = (tiles[tile] as usize, tiles[tile + 1] as usize - 1);
    let first_head = own_head * other_heads / own_heads;
    for segment in tiles[tile + 2] as usize..tiles[tile + 3] as usize {
        let words = segment * SEGMENT_WORDS;
        let (end, first_seen) = (segments[words + 1] as usize, segments[words + 2] as usize);
        for other_head in first_head..first_head + (other_heads + own_heads - 1) / own_heads {
            for start in range_stepped(segments[words] as usize, end, UNITS) {
                // Each unit pairs one partner with all rows.
                let partner = min(start + unit, end - 1);
                let other = (partner_row(key_rows, partner, for_keys) * other_heads + other_head)
                    * head_dim;
                #[unroll]
                for row in 0..TILE_ROWS {
                    scores[row] = 0.0;
                    rises[row] = 0.0;
                }
                for dim in 0..head_dim {
                    let (other_one, other_two) =
                        (other_first[other + dim], other_second[other + dim]);
                    #[unroll]
                    for row in 0..TILE_ROWS {
                        let own = (min(first + row, last) * own_heads + own_head) * head_dim + dim;
                        scores[row] += own_first[own] * other_one;
                        rises[row] += own_second[own] * other_two;
                    }
                }
                #[unroll]
                for row in 0..TILE_ROWS {
                    let own = min(first + row, last);
                    let query = if for_keys { partner } else { own };
                    let place = if for_keys {
                        segments[words + 4] as usize + own - first_seen
                    } else {
                        partner
                    };
                    let cell = if for_keys {
                        query * other_heads + other_head
                    } else {
                        query * own_heads + own_head
                    };
                    let mut is_seen = place >= visible[2 * query] as usize
                        && place < visible[2 * query + 1] as usize;
                    if for_keys {
                        is_seen =
                            is_seen && own >= first_seen && own < segments[words + 3] as usize;
                    }
                    let weight = select(
                        is_seen,
                        f32::exp(min(scale * scores[row] - log_totals[cell], 1.0f32)),
                        0.0f32,
                    );
                    weights[row * UNITS + unit] = weight;
                    slopes[row * UNITS + unit] = scale * weight * (rises[row] - pulls[cell]);
                }
                sync_cube();

                // Each unit then sums a few dimensions over all partners.
                for at in 0..min(end - start, UNITS) {
                    let other = (partner_row(key_rows, start + at, for_keys) * other_heads
                        + other_head)
                        * head_dim;
                    #[unroll]
                    for part in 0..parts {
                        let entry = other + min(part * UNITS + unit, head_dim - 1);
                        #[unroll]
                        for row in 0..TILE_ROWS {
                            firsts[row * parts + part] +=
                                slopes[row * UNITS + at] * other_first[entry];
                            if for_keys {
                                seconds[row * parts + part] +=
                                    weights[row * UNITS + at] * other_second[entry];
                            }
                        }
                    }
                }
                sync_cube();
            }
        }
    }
    #[unroll]
    for at in 0..TILE_ROWS * parts {
        let (row, dim) = (first + at / parts, at % parts * UNITS + unit);
        if row <= last && dim < head_dim {
            first_gradient[(row * own_heads + own_head) * head_dim + dim] = firsts[at];
            if for_keys {
                second_gradient[(row * own_heads + own_head) * head_dim + dim] = seconds[at];
            }
        }
    }
}

#[cube]
fn partner_row(key_rows: &[u32], partner: usize, #[comptime] for_keys: bool) -> usize {
    if for_keys {
        partner
    } else {
        key_rows[partner] as usize
    }
}
