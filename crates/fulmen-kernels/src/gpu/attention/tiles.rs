//! An attention mask as the index buffers that the kernels read.
//!
//! The sequences of a batch form a token tree, so the keys that a query sees need not be adjacent
//! rows of `K`. The buffer `key_rows` therefore lists the rows of each branch's keys in sequence
//! order. A key's *position* is its index in that list, and each query sees one range of positions.
//!
//! A *tile* is some adjacent queries or keys, which one thread block takes. Its size depends on the
//! kernel. A *segment* is a range of keys that a tile of queries sees, or of queries that see a
//! tile of keys.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use burn::tensor::Device;

use crate::gpu::buffer::{GpuBuffer, ResidentBuffer};
#[cfg(feature = "cuda")]
use crate::gpu::cuda::{CudaBuffer, CudaQueue};
use crate::op_inputs::QueryBlock;

/// The most queries or keys in a tile of the CubeCL kernels. With a `head_dim` of 512, this many
/// queries and their scores take 20 KiB of shared memory.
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
    pub tiles: ResidentBuffer,
    /// [`SEGMENT_FIELDS`] indices for each segment.
    segment_fields: Vec<usize>,
    /// Only a backward pass reads the segments, so they are uploaded on first use.
    segments: OnceLock<ResidentBuffer>,
    #[cfg(feature = "cuda")]
    counters: OnceLock<CudaBuffer>,
    device: Device,
}

impl MaskTiling {
    fn new(tile_fields: Vec<usize>, segment_fields: Vec<usize>, device: &Device) -> Self {
        Self {
            tiles: GpuBuffer::from_indices(tile_fields, device).into(),
            segment_fields,
            segments: OnceLock::new(),
            #[cfg(feature = "cuda")]
            counters: OnceLock::new(),
            device: device.clone(),
        }
    }

    pub fn tile_count(&self) -> usize {
        self.tiles.buffer.num_elements() / TILE_FIELDS
    }

    /// The most keys that a tile of queries sees.
    #[cfg(feature = "cuda")]
    pub fn longest_segment(&self) -> usize {
        let segments = self.segment_fields.chunks(SEGMENT_FIELDS);
        segments
            .map(|fields| fields[1] - fields[0])
            .max()
            .unwrap_or(0)
    }

    pub fn segments(&self) -> &ResidentBuffer {
        let fields = self.segment_fields.iter().copied();
        self.segments
            .get_or_init(|| GpuBuffer::from_indices(fields, &self.device).into())
    }

    /// A zero for each tile, on which a kernel may count if it leaves them zero again.
    #[cfg(feature = "cuda")]
    pub fn counters(&self, queue: &'static CudaQueue) -> &CudaBuffer {
        self.counters
            .get_or_init(|| queue.upload_indices(vec![0; self.tile_count()]))
    }
}

/// What is cut into tiles, and the most rows in one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum TilingKind {
    Queries { tile_rows: usize },
    Keys { tile_rows: usize, key_count: usize },
}

/// An attention mask on a GPU.
#[derive(Debug)]
pub struct TiledMask {
    /// `[queries, 2]`: the start and end of the key positions that each query sees.
    pub(in crate::gpu) visible: ResidentBuffer,
    /// The row of `K` and `V` at each key position, one branch after another.
    pub(in crate::gpu) key_rows: ResidentBuffer,
    /// How many rows `K` and `V` must have.
    min_key_count: usize,
    /// Each is built when a kernel first asks for it.
    tilings: Mutex<Vec<(TilingKind, Arc<MaskTiling>)>>,
    blocks: Arc<[QueryBlock]>,
    device: Device,
}

impl TiledMask {
    /// The largest `head_dim` for which a tile of queries fits in shared memory.
    pub const MAX_HEAD_DIM: usize = 512;

    pub fn new(blocks: Arc<[QueryBlock]>, device: &Device) -> Self {
        let mut visible: Vec<usize> = Vec::new();
        let mut key_rows: Vec<usize> = Vec::new();
        for branch in blocks.chunk_by(QueryBlock::shares_keys) {
            let branch_start = key_rows.len();
            for range in visible_ranges(branch) {
                visible.extend([branch_start + range.start, branch_start + range.end]);
            }
            key_rows.extend(branch[0].branch_keys.iter());
        }
        Self {
            min_key_count: key_rows.iter().max().map_or(0, |row| row + 1),
            visible: GpuBuffer::from_indices(visible, device).into(),
            key_rows: GpuBuffer::from_indices(key_rows, device).into(),
            tilings: Mutex::default(),
            blocks,
            device: device.clone(),
        }
    }

    pub(in crate::gpu) fn query_count(&self) -> usize {
        self.visible.buffer.num_elements() / 2
    }

    /// Panics unless the mask is for this many queries, and refers to no key past `key_count`.
    pub(in crate::gpu) fn assert_fits(&self, query_count: usize, key_count: usize) {
        assert_eq!(query_count, self.query_count());
        assert!(key_count >= self.min_key_count);
    }

    /// Tiles of up to `tile_rows` queries, each within one branch.
    pub(in crate::gpu) fn query_tiles(&self, tile_rows: usize) -> Arc<MaskTiling> {
        self.tiling(TilingKind::Queries { tile_rows })
    }

    /// Tiles of up to `tile_rows` keys, where `K` has `key_count` rows.
    pub(in crate::gpu) fn key_tiles(&self, tile_rows: usize, key_count: usize) -> Arc<MaskTiling> {
        self.tiling(TilingKind::Keys {
            tile_rows,
            key_count,
        })
    }

    fn tiling(&self, kind: TilingKind) -> Arc<MaskTiling> {
        let mut tilings = self.tilings.lock().expect("nothing panics under this lock");
        if let Some((_, tiling)) = tilings.iter().find(|(known, _)| *known == kind) {
            return Arc::clone(tiling);
        }
        let tiling = Arc::new(match kind {
            TilingKind::Queries { tile_rows } => self.build_query_tiles(tile_rows),
            TilingKind::Keys {
                tile_rows,
                key_count,
            } => self.build_key_tiles(tile_rows, key_count),
        });
        tilings.push((kind, Arc::clone(&tiling)));
        tiling
    }

    fn build_query_tiles(&self, tile_rows: usize) -> MaskTiling {
        let mut tiles: Vec<usize> = Vec::new();
        let mut segments: Vec<usize> = Vec::new();
        let mut first_query = 0;
        // The position of the branch's first key.
        let mut branch_start = 0;
        for branch in self.blocks.chunk_by(QueryBlock::shares_keys) {
            for ranges in visible_ranges(branch).chunks(tile_rows) {
                let segment = segments.len() / SEGMENT_FIELDS;
                tiles.extend([
                    first_query,
                    first_query + ranges.len(),
                    segment,
                    segment + 1,
                ]);
                // Both ends of the ranges grow with the query, so one segment covers the tile.
                let keys_start = branch_start + ranges[0].start;
                let keys_end = branch_start + ranges[ranges.len() - 1].end;
                segments.extend([keys_start, keys_end, 0, 0, 0]);
                first_query += ranges.len();
            }
            branch_start += branch[0].branch_keys.len();
        }
        MaskTiling::new(tiles, segments, &self.device)
    }

    fn build_key_tiles(&self, tile_rows: usize, key_count: usize) -> MaskTiling {
        let mut tiles: Vec<usize> = Vec::new();
        let mut segments: Vec<usize> = Vec::new();
        let segments_by_tile = segments_by_key_tile(&self.blocks, tile_rows, key_count);
        for (tile, tile_segments) in segments_by_tile.iter().enumerate() {
            let first_row = tile * tile_rows;
            let first_segment = segments.len() / SEGMENT_FIELDS;
            tiles.extend([
                first_row,
                key_count.min(first_row + tile_rows),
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
        MaskTiling::new(tiles, segments, &self.device)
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
fn segments_by_key_tile(
    blocks: &[QueryBlock],
    tile_rows: usize,
    key_count: usize,
) -> Vec<Vec<KeyTileSegment>> {
    let mut segments_by_tile: Vec<Vec<KeyTileSegment>> =
        vec![Vec::new(); key_count.div_ceil(tile_rows)];
    let is_next_in_tile = |&row: &usize, &next: &usize| next == row + 1 && next % tile_rows > 0;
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
                segments_by_tile[rows[0] / tile_rows].push(KeyTileSegment {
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
