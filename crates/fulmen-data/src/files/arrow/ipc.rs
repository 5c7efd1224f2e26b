//! Streams Arrow's own files, which it calls IPC. They are a series of *messages*, each with
//! metadata and a body, and the reader unpacks a whole batch of rows from one message.

use std::io::{self, Read};

use arrow_ipc::reader::{FileReader, StreamReader, read_footer_length};
use arrow_schema::ArrowError;

use super::Batches;
use crate::files::error::FileSyntaxError;
use crate::files::file_bytes::FileBytes;
use crate::files::limits::{MAX_BATCH_BYTES, MAX_RECORD_BYTES, check_arrow_cells};

/// The four bytes before the length of a message's metadata.
const CONTINUATION_MARKER: [u8; 4] = [0xFF; 4];
/// A file ends with the length of its footer and `ARROW1`.
const TRAILER_BYTES: usize = 10;

pub(super) fn file_batches(bytes: &FileBytes) -> Result<Batches, FileSyntaxError> {
    let reader = FileReader::try_new(bytes.reader_at(0), None);
    Ok(Box::new(reader.map_err(FileSyntaxError::damaged)?))
}

pub(super) fn stream_batches(bytes: &FileBytes) -> Result<Batches, FileSyntaxError> {
    let reader = StreamReader::try_new(bytes.reader_at(0), None);
    Ok(Box::new(reader.map_err(FileSyntaxError::damaged)?))
}

/// Checks the sizes in the messages that the footer lists.
pub(super) fn check_file_limits(bytes: &FileBytes) -> Result<(), FileSyntaxError> {
    let footer_end = bytes.size().saturating_sub(TRAILER_BYTES as u64);
    let footer_length = read_footer_length(read_array(bytes, footer_end)?);
    let footer_length = footer_length.map_err(FileSyntaxError::damaged)?;
    let footer_start = footer_end.saturating_sub(footer_length as u64);
    let footer = read_metadata(bytes, footer_start, footer_length)?;
    let footer = arrow_ipc::root_as_footer(&footer).map_err(invalid_metadata)?;

    let mut totals = MessageTotals::default();
    let lists = [footer.dictionaries(), footer.recordBatches()];
    for block in lists.into_iter().flatten().flatten() {
        // The reader allocates this length, and not the one in the message.
        let length = i64::from(block.metaDataLength()).saturating_add(block.bodyLength());
        if length.unsigned_abs() > bytes.size() {
            return Err(cut_off());
        }
        totals.add_message(bytes, block.offset().unsigned_abs())?;
    }
    Ok(())
}

/// Checks the sizes in all messages, which follow each other.
pub(super) fn check_stream_limits(bytes: &FileBytes) -> Result<(), FileSyntaxError> {
    let mut totals = MessageTotals::default();
    let mut start = Some(0);
    while let Some(position) = start.filter(|&position| position < bytes.size()) {
        start = totals.add_message(bytes, position)?;
    }
    Ok(())
}

#[derive(Default)]
struct MessageTotals {
    cells: u64,
    /// The dictionaries stay in memory beside every batch.
    dictionary_bytes: u64,
    largest_batch_bytes: u64,
}

impl MessageTotals {
    /// Adds the message at `start`. Returns where it ends, or `None` if it marks the stream's end.
    fn add_message(
        &mut self,
        bytes: &FileBytes,
        mut start: u64,
    ) -> Result<Option<u64>, FileSyntaxError> {
        if read_array(bytes, start)? == CONTINUATION_MARKER {
            start += 4;
        }
        let length = u32::from_le_bytes(read_array(bytes, start)?);
        if length == 0 {
            return Ok(None);
        }
        let metadata = read_metadata(bytes, start + 4, length as usize)?;
        let message = arrow_ipc::root_as_message(&metadata).map_err(invalid_metadata)?;
        let body_start = start + 4 + u64::from(length);
        let body_bytes = message.bodyLength().unsigned_abs();
        if body_bytes > bytes.size() - body_start {
            return Err(cut_off());
        }

        let dictionary = message.header_as_dictionary_batch();
        if let Some(batch) = dictionary.and_then(|dictionary| dictionary.data()) {
            let size = unpacked_size(bytes, body_start, batch)?.max(body_bytes);
            self.dictionary_bytes = self.dictionary_bytes.saturating_add(size);
        } else if let Some(batch) = message.header_as_record_batch() {
            let size = unpacked_size(bytes, body_start, batch)?.max(body_bytes);
            self.largest_batch_bytes = self.largest_batch_bytes.max(size);
            for node in batch.nodes().into_iter().flatten() {
                self.cells = self.cells.saturating_add(node.length().unsigned_abs());
            }
        }
        check_arrow_cells(self.cells)?;
        if self
            .dictionary_bytes
            .saturating_add(self.largest_batch_bytes)
            > MAX_BATCH_BYTES
        {
            return Err(FileSyntaxError::BatchTooLarge);
        }
        Ok(Some(body_start + body_bytes))
    }
}

/// The total size of a batch's compressed buffers once they are unpacked.
fn unpacked_size(
    bytes: &FileBytes,
    body_start: u64,
    batch: arrow_ipc::RecordBatch,
) -> Result<u64, FileSyntaxError> {
    let mut size: u64 = 0;
    let buffers = batch.compression().and(batch.buffers());
    for buffer in buffers.into_iter().flatten() {
        if buffer.length() > 0 {
            // A buffer starts with its unpacked size, or with -1 if it is not compressed after all.
            let start = body_start + buffer.offset().unsigned_abs();
            let declared = i64::from_le_bytes(read_array(bytes, start)?);
            size = size.saturating_add(declared.max(buffer.length()).unsigned_abs());
        }
    }
    Ok(size)
}

fn read_array<const N: usize>(bytes: &FileBytes, start: u64) -> Result<[u8; N], FileSyntaxError> {
    let array = read_metadata(bytes, start, N)?;
    Ok(array.try_into().expect("the length was asked for"))
}

fn read_metadata(bytes: &FileBytes, start: u64, length: usize) -> Result<Vec<u8>, FileSyntaxError> {
    if length > MAX_RECORD_BYTES || length as u64 > bytes.size().saturating_sub(start) {
        return Err(cut_off());
    }
    let mut metadata = vec![0; length];
    bytes.reader_at(start).read_exact(&mut metadata)?;
    Ok(metadata)
}

fn cut_off() -> FileSyntaxError {
    FileSyntaxError::damaged(io::Error::from(io::ErrorKind::UnexpectedEof))
}

fn invalid_metadata(cause: impl ToString) -> FileSyntaxError {
    let message = cause.to_string();
    let first_line = message.lines().next().unwrap_or_default();
    FileSyntaxError::damaged(ArrowError::IpcError(first_line.to_owned()))
}
