//! Writes predictions as Parquet, one row group at a time.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray};
use arrow_schema::{DataType, Field, Schema};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;

use super::Prediction;
use super::columns::{CellType, Column};

/// Names the writer in the file's footer. A file that pandas has saved again has another name.
const CREATED_BY: &str = "fulmen-predictions version 1";
/// A row group is held in memory, so it has at most this many rows and this many cells.
const GROUP_ROWS: usize = 4096;
const GROUP_CELLS: usize = 1 << 20;

/// Whether [`write`] wrote the file at `path`.
pub(super) fn holds_predictions(path: &Path) -> bool {
    let Ok(file) = File::open(path) else {
        return false;
    };
    SerializedFileReader::new(file)
        .is_ok_and(|reader| reader.metadata().file_metadata().created_by() == Some(CREATED_BY))
}

pub(super) fn write(
    out: &mut dyn Write,
    columns: &[Column],
    predictions: impl Iterator<Item = io::Result<Prediction>>,
) -> io::Result<()> {
    let fields: Vec<Field> = columns
        .iter()
        .map(|column| Field::new(&column.name, data_type(column.cell_type()), true))
        .collect();
    let schema = Arc::new(Schema::new(fields));
    let properties = WriterProperties::builder()
        .set_created_by(CREATED_BY.into())
        .set_compression(Compression::SNAPPY)
        .build();
    // The writer must own its sink, so it gets a buffer that is emptied after each row group.
    let mut writer = ArrowWriter::try_new(Vec::new(), Arc::clone(&schema), Some(properties))?;

    let group_rows = GROUP_ROWS.min(GROUP_CELLS / columns.len());
    let mut predictions = predictions.peekable();
    while predictions.peek().is_some() {
        let mut cells: Vec<Vec<Value>> = vec![Vec::new(); columns.len()];
        for prediction in predictions.by_ref().take(group_rows) {
            let prediction = prediction?;
            for (column, cells) in columns.iter().zip(&mut cells) {
                cells.push(column.cell(&prediction));
            }
        }
        let arrays = columns
            .iter()
            .zip(&cells)
            .map(|(column, cells)| to_array(column.cell_type(), cells));
        let batch = RecordBatch::try_new(Arc::clone(&schema), arrays.collect());
        writer.write(&batch.map_err(io::Error::other)?)?;
        writer.flush()?;
        out.write_all(&std::mem::take(writer.inner_mut()))?;
    }
    out.write_all(&writer.into_inner()?)
}

fn data_type(cell_type: CellType) -> DataType {
    match cell_type {
        CellType::Integer => DataType::Int64,
        CellType::Number => DataType::Float64,
        CellType::Boolean => DataType::Boolean,
        CellType::Text => DataType::Utf8,
    }
}

fn to_array(cell_type: CellType, cells: &[Value]) -> ArrayRef {
    let cells = cells.iter();
    match cell_type {
        CellType::Integer => Arc::new(Int64Array::from_iter(cells.map(Value::as_i64))),
        CellType::Number => Arc::new(Float64Array::from_iter(cells.map(Value::as_f64))),
        CellType::Boolean => Arc::new(BooleanArray::from_iter(cells.map(Value::as_bool))),
        CellType::Text => Arc::new(StringArray::from_iter(cells.map(Value::as_str))),
    }
}
