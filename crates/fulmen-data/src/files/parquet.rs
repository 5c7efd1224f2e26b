//! Reads Parquet tables. A row's number, from 1, serves as its line number.

use std::panic::{self, AssertUnwindSafe};

use fulmen_decision::json::{Json, JsonStyle, MAX_DEPTH};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::error::FileSyntaxError;
use super::limits::{MAX_PARQUET_CELLS, MAX_UNPACKED_BYTES};
use super::table::{DataTable, ExpectedHeader};

/// Parses a Parquet file, whose column names must match `header`.
pub(super) fn read(bytes: Vec<u8>, header: &ExpectedHeader) -> Result<DataTable, FileSyntaxError> {
    // The parquet crate panics on some damaged pages and on types that it does not know. The empty
    // hook keeps such a panic from printing a message.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| read_rows(bytes, header)));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| {
        let cause = ParquetError::General("a page or a column's type is not understood".into());
        Err(FileSyntaxError::UnreadableParquet(cause))
    })
}

fn read_rows(bytes: Vec<u8>, header: &ExpectedHeader) -> Result<DataTable, FileSyntaxError> {
    let reader = SerializedFileReader::new(bytes::Bytes::from(bytes))
        .map_err(FileSyntaxError::UnreadableParquet)?;
    check_limits(reader.metadata())?;

    let schema = reader.metadata().file_metadata().schema_descr();
    let fields = schema.root_schema().get_fields();
    let columns: Vec<String> = fields.iter().map(|field| field.name().to_owned()).collect();
    if !(header.matches)(&columns) {
        return Err(FileSyntaxError::MissingColumns {
            expected: header.columns.clone(),
            found: columns,
        });
    }
    // A nested column has one schema for all rows, so each row would get the options of all other
    // rows as nulls. A null is a valid description, so those could not be told from real options.
    if fields
        .iter()
        .any(|field| field.name() == "questions" && field.is_group())
    {
        return Err(FileSyntaxError::NestedQuestionsColumn);
    }
    DataTable::check_columns(&columns)?;

    let parquet_rows = reader
        .get_row_iter(None)
        .map_err(FileSyntaxError::UnreadableParquet)?;
    let mut rows = Vec::new();
    for (number, parquet_row) in (1..).zip(parquet_rows) {
        let cells = parquet_row
            .map_err(FileSyntaxError::UnreadableParquet)?
            .into_columns()
            .into_iter()
            .map(|(_, cell)| to_json(&cell));
        if let Some(row) = DataTable::row(&columns, cells) {
            rows.push((number, Ok(row)));
        }
    }
    Ok(DataTable {
        rows,
        title_lines: 0,
    })
}

/// Checks the table's size and nesting from the metadata, before any page is decoded.
fn check_limits(metadata: &ParquetMetaData) -> Result<(), FileSyntaxError> {
    let sum_over_chunks = |quantity: fn(&ColumnChunkMetaData) -> i64| {
        metadata
            .row_groups()
            .iter()
            .flat_map(|group| group.columns())
            .map(quantity)
            .fold(0, i64::saturating_add)
    };
    if sum_over_chunks(|chunk| chunk.uncompressed_size()) > MAX_UNPACKED_BYTES as i64 {
        return Err(FileSyntaxError::TooLargeUnpacked {
            limit_bytes: MAX_UNPACKED_BYTES,
        });
    }
    let leaves = metadata.file_metadata().schema_descr().columns();
    let is_too_deep = leaves
        .iter()
        .any(|leaf| leaf.path().parts().len() > MAX_DEPTH);
    if is_too_deep || sum_over_chunks(|chunk| chunk.num_values()) > MAX_PARQUET_CELLS {
        return Err(FileSyntaxError::ParquetTooComplex {
            max_cells: MAX_PARQUET_CELLS,
        });
    }
    Ok(())
}

fn to_json(cell: &Field) -> Json {
    // pandas marks a missing number as NaN.
    let float_or_null = |number: f64| {
        if number.is_nan() {
            Json::Null
        } else {
            Json::Float(number)
        }
    };
    match cell {
        Field::Null => Json::Null,
        Field::Bool(flag) => Json::Bool(*flag),
        Field::Byte(_) | Field::Short(_) | Field::Int(_) | Field::Long(_) => {
            Json::Integer(cell.to_string())
        }
        Field::UByte(_) | Field::UShort(_) | Field::UInt(_) | Field::ULong(_) => {
            Json::Integer(cell.to_string())
        }
        Field::Float16(number) => float_or_null(number.to_f64()),
        Field::Float(number) => float_or_null((*number).into()),
        Field::Double(number) => float_or_null(*number),
        Field::Str(text) => Json::String(text.clone()),
        Field::Bytes(bytes) => Json::String(String::from_utf8_lossy(bytes.data()).into()),
        Field::Group(row) => Json::Object(
            row.get_column_iter()
                .map(|(key, cell)| (key.clone(), to_json(cell)))
                .collect(),
        ),
        Field::ListInternal(list) => Json::Array(list.elements().iter().map(to_json).collect()),
        Field::MapInternal(map) => Json::Object(
            map.entries()
                .iter()
                .map(|(key, cell)| (to_json(key).to_text(JsonStyle::Compact), to_json(cell)))
                .collect(),
        ),
        _ => Json::String(cell.to_string()),
    }
}
