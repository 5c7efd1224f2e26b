//! An attention mask as the index buffers that the kernels read.
//!
//! The sequences of a batch form a token tree, so the keys that a query sees need not be adjacent
//! rows of `K`. The buffer `key_rows` therefore lists the rows of each branch's keys in sequence
//! order. A key's *position* is its index in that list, and each query sees one range of positions.
//!
//! A *tile* is up to [`TILE_ROWS`] adjacent queries or keys, which one thread block takes. A
//! *segment* is a range of keys that a tile of queries sees, or of queries that see a tile of keys.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::Device;

use crate::gpu::buffer::GpuBuffer;
use crate::op_inputs::QueryBlock;

/// The most queries or keys in a tile. With a `head_dim` of 512, this many queries and their scores
/// take 20 KiB of shared memory.
pub const TILE_ROWS: usize = 8;
/// Each tile has this many `u32` fields:
///
/// - 0 and 1: the start and end of its rows
/// - 2 and 3: the start and end of its segments
pub const TILE_FIELDS: usize = 4;
/// Each segment has this many `u32` fields. A tile of queries uses only the first two.
///
/// - 0 and 1: the start and end of the key positions (for a tile of queries), or of the queries
///   (for a tile of keys)
/// - 2 and 3: the start and end of the tile's key rows that those queries may see
/// - 4: the position of the first of those key rows
pub const SEGMENT_FIELDS: usize = 5;

/// The tiles of either the queries or the keys, with their segments.
#[derive(Debug)]
pub struct MaskTiling {
    /// [`TILE_FIELDS`] indices for each tile.
    pub tiles: GpuBuffer,
    /// [`SEGMENT_FIELDS`] indices for each segment.
    pub segments: GpuBuffer,
}

impl MaskTiling {
    pub fn tile_count(&self) -> usize {
        self.tiles.num_elements() / TILE_FIELDS
    }
}

/// An attention mask on a GPU.
#[derive(Debug)]
pub struct TiledMask {
    /// `[queries, 2]`: the start and end of the key positions that each query sees.
    pub(super) visible: GpuBuffer,
    /// The row of `K` and `V` at each key position, one branch after another.
    pub(super) key_rows: GpuBuffer,
    pub(super) query_tiles: MaskTiling,
    /// Only the backward pass needs these, so they are built on first use.
    key_tiles: OnceLock<MaskTiling>,
    blocks: Arc<[QueryBlock]>,
    device: Device,
}

impl TiledMask {
    /// The largest `head_dim` for which a tile of queries fits in shared memory.
    pub const MAX_HEAD_DIM: usize = 512;

    pub fn new(blocks: Arc<[QueryBlock]>, device: &Device) -> Self {
        let mut tiles: Vec<usize> = Vec::new();
        let mut segments: Vec<usize> = Vec::new();
        let mut visible: Vec<usize> = Vec::new();
        let mut key_rows: Vec<usize> = Vec::new();
        for branch in blocks.chunk_by(QueryBlock::shares_keys) {
            let branch_start = key_rows.len();
            for ranges in visible_ranges(branch).chunks(TILE_ROWS) {
                let first_query = visible.len() / 2;
                let segment = segments.len() / SEGMENT_FIELDS;
                tiles.extend([
                    first_query,
                    first_query + ranges.len(),
                    segment,
                    segment + 1,
                ]);
                for range in ranges {
                    visible.extend([branch_start + range.start, branch_start + range.end]);
                }
                // Both ends of the ranges grow with the query, so one segment covers the tile.
                let keys_start = branch_start + ranges[0].start;
                let keys_end = branch_start + ranges[ranges.len() - 1].end;
                segments.extend([keys_start, keys_end, 0, 0, 0]);
            }
            key_rows.extend(branch[0].branch_keys.iter());
        }
        Self {
            query_tiles: MaskTiling {
                tiles: GpuBuffer::from_indices(tiles, device),
                segments: GpuBuffer::from_indices(segments, device),
            },
            visible: GpuBuffer::from_indices(visible, device),
            key_rows: GpuBuffer::from_indices(key_rows, device),
            key_tiles: OnceLock::new(),
            blocks,
            device: device.clone(),
        }
    }

    /// The tiles of the keys, where `K` has `key_count` rows.
    pub(super) fn key_tiles(&self, key_count: usize) -> &MaskTiling {
        self.key_tiles
            .get_or_init(|| self.build_key_tiles(key_count))
    }

    fn build_key_tiles(&self, key_count: usize) -> MaskTiling {
        let mut tiles: Vec<usize> = Vec::new();
        let mut segments: Vec<usize> = Vec::new();
        let segments_by_tile = segments_by_key_tile(&self.blocks, key_count);
        for (tile, tile_segments) in segments_by_tile.iter().enumerate() {
            let first_row = tile * TILE_ROWS;
            let first_segment = segments.len() / SEGMENT_FIELDS;
            tiles.extend([
                first_row,
                key_count.min(first_row + TILE_ROWS),
                first_segment,
                first_segment + tile_segments.len(),
            ]);
            for segment in tile_segments {
                segments.extend([
                    segment.queries.start,
                    segment.queries.end,
                    segment.key_rows.start,
                    segment.key_rows.end,
                    segment.first_key_position,
                ]);
            }
        }
        MaskTiling {
            tiles: GpuBuffer::from_indices(tiles, &self.device),
            segments: GpuBuffer::from_indices(segments, &self.device),
        }
    }
}

/// The queries of one branch that see any of some adjacent keys within one tile.
#[derive(Clone)]
struct KeyTileSegment {
    queries: Range<usize>,
    key_rows: Range<usize>,
    first_key_position: usize,
}

/// The segments of each tile of keys.
fn segments_by_key_tile(blocks: &[QueryBlock], key_count: usize) -> Vec<Vec<KeyTileSegment>> {
    let mut segments_by_tile: Vec<Vec<KeyTileSegment>> =
        vec![Vec::new(); key_count.div_ceil(TILE_ROWS)];
    let is_next_in_tile = |&row: &usize, &next: &usize| next == row + 1 && next % TILE_ROWS > 0;
    // The position of the branch's first key.
    let mut branch_start = 0;
    for branch in blocks.chunk_by(QueryBlock::shares_keys) {
        let ranges = visible_ranges(branch);
        let first_query = branch[0].queries.start;
        // The index of `rows[0]` among the branch's keys.
        let mut offset = 0;
        for rows in branch[0].branch_keys.chunk_by(is_next_in_tile) {
            // Both ends of the ranges grow with the query, so the queries that see any of `rows`
            // are consecutive.
            let start = ranges.partition_point(|range| range.end <= offset);
            let end = ranges.partition_point(|range| range.start < offset + rows.len());
            if start < end {
                segments_by_tile[rows[0] / TILE_ROWS].push(KeyTileSegment {
                    queries: first_query + start..first_query + end,
                    key_rows: rows[0]..rows[0] + rows.len(),
                    first_key_position: branch_start + offset,
                });
            }
            offset += rows.len();
        }
        branch_start += offset;
    }
    segments_by_tile
}

/// For each query of a branch, the range of the branch's keys that the query sees.
fn visible_ranges(branch: &[QueryBlock]) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for block in branch {
        for range in &block.visible {
            ranges.push(block.span.start + range.start..block.span.start + range.end);
        }
    }
    ranges
}
