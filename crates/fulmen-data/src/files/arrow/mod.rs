//! Reads tables through Arrow: Parquet, Feather, and the files and folders of Hugging Face
//! `datasets`. A row's number, from 1, serves as its line number.

mod cells;
mod extensions;
mod folder;
mod ipc;
mod metadata;
mod padding;
mod parquet;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{DataType, SchemaRef};
use fulmen_decision::json::{Json, MAX_DEPTH, Object};

pub(super) use folder::open_shards;

use super::error::{FileSyntaxError, LineSyntaxError};
use super::file_bytes::FileBytes;
use super::options::FileOptions;
use super::panics;
use super::records::{self, Line, LineStream};
use super::table::{Columns, ExpectedHeader, OpaqueColumn, Table};
use cells::CellReader;
use metadata::{Feature, RangeIndex};

type Batches = Box<dyn RecordBatchReader + Send>;

#[derive(Clone, Copy)]
pub(super) enum ArrowFormat {
    Parquet,
    /// Arrow's format with a footer, which is also version 2 of Feather.
    IpcFile,
    /// Arrow's format without a footer, in which `datasets` saves its shards.
    IpcStream,
}

impl ArrowFormat {
    /// Checks the file's size from its metadata, before any row is decoded.
    fn check_limits(self, bytes: &FileBytes) -> Result<(), FileSyntaxError> {
        without_panic(|| match self {
            Self::Parquet => parquet::check_limits(bytes),
            Self::IpcFile => ipc::check_file_limits(bytes),
            Self::IpcStream => ipc::check_stream_limits(bytes),
        })
    }

    fn batches(self, bytes: &FileBytes) -> Result<Batches, FileSyntaxError> {
        without_panic(|| match self {
            Self::Parquet => parquet::batches(bytes),
            Self::IpcFile => ipc::file_batches(bytes),
            Self::IpcStream => ipc::stream_batches(bytes),
        })
    }
}

fn without_panic<T>(
    parse: impl FnOnce() -> Result<T, FileSyntaxError>,
) -> Result<T, FileSyntaxError> {
    panics::catch(parse).unwrap_or(Err(FileSyntaxError::NotUnderstood))
}

pub(super) struct ArrowTable {
    /// The files that hold the rows, in order. All have the same schema.
    shards: Vec<FileBytes>,
    format: ArrowFormat,
    /// The feature of each of the schema's fields.
    features: Vec<Feature>,
    /// A further column after those of the schema.
    range_index: Option<RangeIndex>,
    columns: Columns,
    keeps_empty_rows: bool,
}

impl ArrowTable {
    /// Opens one or more files, whose column names must match `header`.
    pub fn open(
        shards: Vec<FileBytes>,
        format: ArrowFormat,
        header: &ExpectedHeader,
        options: &FileOptions,
    ) -> Result<Self, FileSyntaxError> {
        let mut schema: Option<SchemaRef> = None;
        for shard in &shards {
            format.check_limits(shard)?;
            let own = format.batches(shard)?.schema();
            if *schema.get_or_insert_with(|| own.clone()) != own {
                return Err(FileSyntaxError::DifferentShards);
            }
        }
        let schema = schema.ok_or(FileSyntaxError::NotADatasetFolder)?;
        let fields = schema.fields();
        if fields
            .iter()
            .any(|field| depth(field.data_type()) >= MAX_DEPTH)
        {
            return Err(FileSyntaxError::TooDeep);
        }
        let range_index = RangeIndex::of(&schema);
        let mut names: Vec<String> = fields.iter().map(|field| field.name().clone()).collect();
        names.extend(range_index.as_ref().map(|index| index.name.clone()));
        Ok(Self {
            shards,
            format,
            features: Feature::of_fields(&schema),
            range_index,
            columns: header.check(&names)?,
            keeps_empty_rows: options.keeps_empty_rows,
        })
    }

    /// Converts row `index` of `batch`, which has `earlier_rows` above it in the whole table.
    /// Returns `None` for an empty row that is left out.
    fn row(
        &self,
        batch: &RecordBatch,
        index: usize,
        earlier_rows: usize,
    ) -> Result<Option<Object>, LineSyntaxError> {
        let mut reader = CellReader::default();
        let mut cells = Vec::with_capacity(self.columns.names().len());
        for (column, &position) in self.columns.names().iter().zip(self.columns.positions()) {
            let Some(array) = batch.columns().get(position) else {
                let range_index = self.range_index.as_ref();
                cells.push(range_index.map_or(Json::Null, |range| range.value(earlier_rows)));
                continue;
            };
            let in_column = |cause| LineSyntaxError::Cell {
                column: column.clone(),
                cause,
            };
            let mut cell = reader
                .read(array, index, &self.features[position])
                .map_err(in_column)?;
            padding::remove(column, &mut cell, array.data_type()).map_err(in_column)?;
            cells.push(cell);
        }
        if self.keeps_empty_rows {
            return Ok(Some(self.columns.row_even_if_empty(cells.into_iter())));
        }
        Ok(self.columns.row(cells.into_iter()))
    }
}

impl Table for ArrowTable {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn image_columns(&self) -> Vec<String> {
        let columns = self.columns.names().iter().zip(self.columns.positions());
        columns
            .filter(|&(_, &position)| matches!(self.features.get(position), Some(Feature::Image)))
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn opaque_columns(&self) -> Vec<OpaqueColumn> {
        let mut opaque = Vec::new();
        for (name, &position) in self.columns.names().iter().zip(self.columns.positions()) {
            if let Some(Feature::Opaque(type_name)) = self.features.get(position) {
                opaque.push(OpaqueColumn {
                    name: name.clone(),
                    type_name: type_name.clone(),
                });
            }
        }
        opaque
    }

    fn rows(&self) -> LineStream<'_, Object> {
        let mut cursor = RowCursor {
            table: self,
            shards: self.shards.iter(),
            batches: None,
            batch: None,
            index: 0,
            line: 0,
        };
        records::stream(move || without_panic(|| cursor.next_row()))
    }
}

/// A place in a table's rows.
struct RowCursor<'a> {
    table: &'a ArrowTable,
    shards: std::slice::Iter<'a, FileBytes>,
    /// The rest of the current shard.
    batches: Option<Batches>,
    batch: Option<RecordBatch>,
    /// The next row of `batch`.
    index: usize,
    /// The number of the last row.
    line: usize,
}

impl RowCursor<'_> {
    fn next_row(&mut self) -> Result<Option<Line<Object>>, FileSyntaxError> {
        loop {
            if let Some(batch) = &self.batch
                && self.index < batch.num_rows()
            {
                let row = self.table.row(batch, self.index, self.line);
                self.index += 1;
                self.line += 1;
                if let Some(row) = row.transpose() {
                    return Ok(Some((self.line, row)));
                }
            } else if !self.load_batch()? {
                return Ok(None);
            }
        }
    }

    /// Returns false if no batch is left.
    fn load_batch(&mut self) -> Result<bool, FileSyntaxError> {
        // A batch may be large, so the last one is freed first.
        self.batch = None;
        self.index = 0;
        loop {
            if let Some(batch) = self.batches.as_mut().and_then(Iterator::next) {
                self.batch = Some(batch.map_err(FileSyntaxError::damaged)?);
                return Ok(true);
            }
            let Some(shard) = self.shards.next() else {
                return Ok(false);
            };
            self.batches = Some(self.table.format.batches(shard)?);
        }
    }
}

/// The type of a list's items, if `data_type` is a list.
fn item_type(data_type: &DataType) -> Option<&DataType> {
    match data_type {
        DataType::List(item)
        | DataType::LargeList(item)
        | DataType::ListView(item)
        | DataType::LargeListView(item)
        | DataType::FixedSizeList(item, _) => Some(item.data_type()),
        _ => None,
    }
}

/// How many arrays and objects lie inside each other in a cell of this type.
fn depth(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => {
            let depths = fields.iter().map(|field| depth(field.data_type()));
            1 + depths.max().unwrap_or(0)
        }
        DataType::Map(entries, _) => depth(entries.data_type()),
        DataType::Dictionary(_, values) => depth(values),
        other => item_type(other).map_or(0, |item| 1 + depth(item)),
    }
}
