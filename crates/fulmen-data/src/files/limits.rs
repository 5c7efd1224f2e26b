//! Size limits that keep a damaged or hostile file from exhausting memory.

/// The largest file that is read.
pub(super) const MAX_FILE_BYTES: u64 = 4 << 30;
/// The largest decompressed size of a gzip or Parquet file, which can far exceed its size on disk.
pub(super) const MAX_UNPACKED_BYTES: u64 = 2 << 30;
/// The most cells of a Parquet file. Runs of equal values take almost no room even when they are
/// decompressed, so the limit on bytes does not bound their number.
pub(super) const MAX_PARQUET_CELLS: i64 = 50_000_000;
