//! A mask as the kernels walk it: by tiles of queries, and for the backward pass also by tiles of keys.

use std::sync::{Arc, OnceLock};

use burn::tensor::Device;

use crate::gpu::Buffer;
use crate::ops::QueryBlock;

/// With heads of 512, this many queries and their scores take 20 KiB of shared memory.
pub const TILE_ROWS: usize = 8;
/// A tile is its first row, its end, its first segment and the end of those.
pub const TILE_WORDS: usize = 4;
/// A segment is the first of the tile's partners and their end. For keys, it goes on with the first row that they may
/// see, the end of those, and the place of that first row in `key_rows`.
pub const SEGMENT_WORDS: usize = 5;

/// Tiles of one side, with the runs of the other side that each meets.
#[derive(Debug)]
pub struct Walk {
    pub tiles: Buffer,
    pub segments: Buffer,
}

impl Walk {
    pub fn tile_count(&self) -> usize {
        self.tiles.count() / TILE_WORDS
    }
}

/// A mask on the device.
#[derive(Debug)]
pub struct Tiles {
    /// For each query, where the keys that it sees start and end in `key_rows`.
    pub(super) visible: Buffer,
    /// Each branch's keys in turn.
    pub(super) key_rows: Buffer,
    /// Partners are places in `key_rows`.
    pub(super) by_queries: Walk,
    /// Partners are queries.
    by_keys: OnceLock<Walk>,
    blocks: Arc<[QueryBlock]>,
    device: Device,
}

/// For each of a branch's queries, its part of the branch's keys.
fn seen_by(branch: &[QueryBlock]) -> Vec<[usize; 2]> {
    let own = |block: &QueryBlock, at: usize| {
        [block.visible[at].start, block.visible[at].end].map(|place| block.span.start + place)
    };
    branch
        .iter()
        .flat_map(|block| (0..block.visible.len()).map(move |at| own(block, at)))
        .collect()
}

impl Tiles {
    /// The largest head whose queries fit in shared memory.
    pub const MAX_HEAD_DIM: usize = 512;

    pub fn new(blocks: Arc<[QueryBlock]>, device: &Device) -> Self {
        let (mut tiles, mut segments, mut visible, mut key_rows) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for branch in blocks.chunk_by(QueryBlock::shares_keys) {
            for tile in seen_by(branch).chunks(TILE_ROWS) {
                let (first, segment) = (visible.len() / 2, segments.len() / SEGMENT_WORDS);
                tiles.extend([first, first + tile.len(), segment, segment + 1]);
                visible.extend(
                    tile.as_flattened()
                        .iter()
                        .map(|place| key_rows.len() + place),
                );
                segments.extend([visible[2 * first], visible[visible.len() - 1], 0, 0, 0]);
            }
            key_rows.extend(branch[0].branch_keys.iter());
        }
        let [tiles, segments, visible, key_rows] =
            [tiles, segments, visible, key_rows].map(|indices| Buffer::of_indices(indices, device));
        Self {
            visible,
            key_rows,
            by_queries: Walk { tiles, segments },
            by_keys: OnceLock::new(),
            blocks,
            device: device.clone(),
        }
    }

    pub(super) fn by_keys(&self, keys: usize) -> &Walk {
        self.by_keys.get_or_init(|| {
            let (mut by_tile, mut earlier_places) = (vec![Vec::new(); keys.div_ceil(TILE_ROWS)], 0);
            for branch in self.blocks.chunk_by(QueryBlock::shares_keys) {
                let (seen, first_query, mut place) = (seen_by(branch), branch[0].queries.start, 0);
                for run in branch[0]
                    .branch_keys
                    .chunk_by(|&row, &next| next == row + 1 && next % TILE_ROWS > 0)
                {
                    let start = first_query + seen.partition_point(|&[_, end]| end <= place);
                    let end =
                        first_query + seen.partition_point(|&[start, _]| start < place + run.len());
                    if start < end {
                        by_tile[run[0] / TILE_ROWS].push([
                            start,
                            end,
                            run[0],
                            run[0] + run.len(),
                            earlier_places + place,
                        ]);
                    }
                    place += run.len();
                }
                earlier_places += place;
            }
            let mut end = 0;
            let tiles = (0..keys)
                .step_by(TILE_ROWS)
                .zip(&by_tile)
                .flat_map(|(first, segments)| {
                    end += segments.len();
                    [
                        first,
                        keys.min(first + TILE_ROWS),
                        end - segments.len(),
                        end,
                    ]
                });
            let tiles = Buffer::of_indices(tiles, &self.device);
            Walk {
                tiles,
                segments: Buffer::of_indices(by_tile.into_iter().flatten().flatten(), &self.device),
            }
        })
    }
}
