//! Parquet tables. A row's number stands for its line.

use std::panic::{self, AssertUnwindSafe};

use fulmen_decision::json::{Json, JsonStyle, MAX_DEPTH};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::{Header, MAX_UNPACKED_BYTES, Table, too_large_unpacked};

/// Runs of equal values take almost no room, so the unpacked size alone bounds nothing.
const MAX_CELLS: i64 = 50_000_000;

pub(super) fn read(bytes: Vec<u8>, header: &Header) -> Result<Table, String> {
    // The crate panics on some damaged pages and on types that it does not know.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| read_rows(bytes, header)));
    panic::set_hook(hook);
    outcome.unwrap_or_else(|_| {
        Err(unreadable(ParquetError::General(
            "a page or a column's type is not understood".into(),
        )))
    })
}

fn unreadable(error: ParquetError) -> String {
    format!("it cannot be read ({error}); copy it again, or save it as CSV or JSON Lines")
}

fn read_rows(bytes: Vec<u8>, header: &Header) -> Result<Table, String> {
    let reader = SerializedFileReader::new(bytes::Bytes::from(bytes)).map_err(unreadable)?;
    let (schema, groups) = (
        reader.metadata().file_metadata().schema_descr(),
        reader.metadata().row_groups(),
    );
    let total = |of: fn(&parquet::file::metadata::ColumnChunkMetaData) -> i64| {
        groups
            .iter()
            .flat_map(|group| group.columns())
            .map(of)
            .fold(0, i64::saturating_add)
    };
    if total(|chunk| chunk.uncompressed_size()) > MAX_UNPACKED_BYTES as i64 {
        return Err(too_large_unpacked());
    }
    if total(|chunk| chunk.num_values()) > MAX_CELLS
        || schema
            .columns()
            .iter()
            .any(|leaf| leaf.path().parts().len() > MAX_DEPTH)
    {
        return Err(format!(
            "it has over {MAX_CELLS} cells, or nests deeper than {MAX_DEPTH} levels; divide or flatten it"
        ));
    }
    let columns = Vec::from_iter(
        schema
            .root_schema()
            .get_fields()
            .iter()
            .map(|column| column.name().to_owned()),
    );
    if !(header.fits)(&columns) {
        return Err(format!(
            "it lacks {}; its columns are {columns:?}",
            header.wanted
        ));
    }
    // Such a column gives every row the options of all rows, as nulls, which are also valid descriptions.
    if schema
        .root_schema()
        .get_fields()
        .iter()
        .any(|column| column.name() == "questions" && column.is_group())
    {
        return Err(
            "its column \"questions\" is nested, which loses each row's own options; store it as JSON text"
                .into(),
        );
    }
    Table::check_columns(&columns)?;
    let mut rows = Vec::new();
    for (number, row) in (1..).zip(reader.get_row_iter(None).map_err(unreadable)?) {
        let cells = row
            .map_err(unreadable)?
            .into_columns()
            .into_iter()
            .map(|(_, cell)| to_json(&cell));
        rows.extend(Table::row(&columns, cells).map(|row| (number, Ok(row))));
    }
    Ok(Table {
        rows,
        title_lines: 0,
    })
}

fn to_json(cell: &Field) -> Json {
    // pandas marks a missing number as NaN.
    let float = |number: f64| {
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
        Field::Float16(number) => float(number.to_f64()),
        Field::Float(number) => float((*number).into()),
        Field::Double(number) => float(*number),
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
