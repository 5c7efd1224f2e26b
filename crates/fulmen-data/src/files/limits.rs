//! Size limits that keep a large or damaged file from exhausting memory, disk or patience.

use fulmen_decision::MAX_BODY_BYTES;

use super::error::FileSyntaxError;

/// The largest file that is read.
pub(super) const MAX_FILE_BYTES: u64 = 4 << 30;
/// The largest decompressed size of a gzip or Parquet file, which can far exceed its size on disk.
pub(super) const MAX_UNPACKED_BYTES: u64 = 2 << 30;
/// The longest record. No request is longer, even with its images.
pub(super) const MAX_RECORD_BYTES: usize = MAX_BODY_BYTES;
/// The most columns of a table, which is also Excel's limit.
pub(super) const MAX_COLUMNS: usize = 16_384;
/// The most cells of a Parquet or Arrow file. Runs of equal values take almost no room even when
/// they are decompressed, so a limit on bytes does not bound their number.
pub(super) const MAX_ARROW_CELLS: u64 = 50_000_000;
/// The largest decompressed size of a batch of an Arrow file, which is held in memory whole.
pub(super) const MAX_BATCH_BYTES: u64 = 1 << 30;
/// The largest decompressed size of a workbook, whose texts are held in memory while it is opened.
pub(super) const MAX_WORKBOOK_BYTES: u64 = 512 << 20;
/// The most cells of an `.ods` or `.xls` workbook, counting the empty ones between the others.
/// calamine holds all of them in memory.
pub(super) const MAX_WORKBOOK_CELLS: u64 = 10_000_000;

pub(super) fn check_file_bytes(bytes: u64) -> Result<(), FileSyntaxError> {
    if bytes > MAX_FILE_BYTES {
        return Err(FileSyntaxError::TooLarge);
    }
    Ok(())
}

pub(super) fn check_unpacked_bytes(bytes: u64) -> Result<(), FileSyntaxError> {
    if bytes > MAX_UNPACKED_BYTES {
        return Err(FileSyntaxError::TooLargeUnpacked);
    }
    Ok(())
}

pub(super) fn check_arrow_cells(cells: u64) -> Result<(), FileSyntaxError> {
    if cells > MAX_ARROW_CELLS {
        return Err(FileSyntaxError::TooManyCells);
    }
    Ok(())
}

pub(super) fn check_workbook_bytes(bytes: u64) -> Result<(), FileSyntaxError> {
    if bytes > MAX_WORKBOOK_BYTES {
        return Err(FileSyntaxError::WorkbookTooLarge);
    }
    Ok(())
}
