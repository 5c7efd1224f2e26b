//! Streams a Parquet file as Arrow's batches.

use std::io::{self, Read};

use arrow_array::RecordBatchIterator;
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::{ChunkReader, Length};

use super::Batches;
use crate::files::error::FileSyntaxError;
use crate::files::file_bytes::{BytesReader, FileBytes};
use crate::files::limits::{check_arrow_cells, check_unpacked_bytes};

/// A batch has at most this many rows. That is few, because a single row may hold large images.
const MAX_BATCH_ROWS: u64 = 64;
/// A batch has fewer rows if they would take more than about this much.
const BATCH_BYTES: u64 = 8 << 20;

impl Length for FileBytes {
    fn len(&self) -> u64 {
        self.size()
    }
}

impl ChunkReader for FileBytes {
    type T = BytesReader;

    fn get_read(&self, start: u64) -> Result<BytesReader, ParquetError> {
        Ok(self.reader_at(start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        // A damaged length must not be allocated.
        if length as u64 > self.size().saturating_sub(start) {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.reader_at(start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

fn open(bytes: &FileBytes) -> Result<ParquetRecordBatchReaderBuilder<FileBytes>, FileSyntaxError> {
    ParquetRecordBatchReaderBuilder::try_new(bytes.clone()).map_err(FileSyntaxError::damaged)
}

pub(super) fn check_limits(bytes: &FileBytes) -> Result<(), FileSyntaxError> {
    let builder = open(bytes)?;
    let groups = builder.metadata().row_groups();
    let chunks = || groups.iter().flat_map(|group| group.columns());
    check_unpacked_bytes(sum(chunks().map(ColumnChunkMetaData::uncompressed_size)))?;
    check_arrow_cells(sum(chunks().map(ColumnChunkMetaData::num_values)))
}

pub(super) fn batches(bytes: &FileBytes) -> Result<Batches, FileSyntaxError> {
    let builder = open(bytes)?;
    let rows = (BATCH_BYTES / row_bytes(builder.metadata())).clamp(1, MAX_BATCH_ROWS);
    // The reader's own schema lacks the metadata, which has the names of classes.
    let schema = builder.schema().clone();
    let reader = builder.with_batch_size(rows as usize).build();
    let reader = reader.map_err(FileSyntaxError::damaged)?;
    Ok(Box::new(RecordBatchIterator::new(reader, schema)))
}

/// The mean size of a decoded row, in the row group where that is largest.
fn row_bytes(metadata: &ParquetMetaData) -> u64 {
    // A dictionary stores a repeated text once, and newer writers record the size without it.
    let decoded_size = |chunk: &ColumnChunkMetaData| {
        let unencoded = chunk.unencoded_byte_array_data_bytes();
        unencoded.unwrap_or(0).max(chunk.uncompressed_size())
    };
    let means = metadata.row_groups().iter().map(|group| {
        sum(group.columns().iter().map(decoded_size)) / group.num_rows().unsigned_abs().max(1)
    });
    means.fold(1, u64::max)
}

fn sum(quantities: impl Iterator<Item = i64>) -> u64 {
    quantities
        .map(i64::unsigned_abs)
        .fold(0, u64::saturating_add)
}
