//! Reads the JSON objects in which `DataFrame.to_json` writes a whole table. A row's number, from
//! 1, serves as its line number.

use std::borrow::Cow;

use fulmen_decision::json::{Json, JsonStyle};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::files::error::FileSyntaxError;
use crate::files::spool::{SpoolWriter, SpooledTable};
use crate::files::table::ExpectedHeader;

/// An object whose values are not parsed yet.
type RawObject<'a> = IndexMap<Cow<'a, str>, &'a RawValue>;

/// `orient="split"`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SplitFrame<'a> {
    #[serde(borrow)]
    columns: Vec<&'a RawValue>,
    #[serde(rename = "index")]
    _index: Option<&'a RawValue>,
    data: Vec<&'a RawValue>,
}

/// `orient="table"`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SchemaFrame<'a> {
    schema: FrameSchema,
    #[serde(borrow)]
    data: Vec<&'a RawValue>,
}

#[derive(Deserialize)]
struct FrameSchema {
    fields: Vec<FrameField>,
}

#[derive(Deserialize)]
struct FrameField {
    name: String,
}

/// The table in `document`, or `None` if that is some other object, such as a single row.
pub(super) fn to_table(
    document: &str,
    header: &ExpectedHeader,
) -> Result<Option<SpooledTable>, FileSyntaxError> {
    if let Ok(frame) = serde_json::from_str::<SplitFrame>(document) {
        return of_split_frame(&frame, header).map(Some);
    }
    if let Ok(frame) = serde_json::from_str::<SchemaFrame>(document) {
        let fields = frame.schema.fields.into_iter();
        let mut names: Vec<String> = fields.map(|field| field.name).collect();
        // This is the name that pandas gives here to an index that has none.
        if names.first().is_some_and(|name| name == "index") {
            names.remove(0);
        }
        return of_row_objects(&names, frame.data.into_iter(), header).map(Some);
    }

    // What remains is an object of columns, which is the default, or an object of rows.
    let Ok(outer) = serde_json::from_str::<RawObject>(document) else {
        return Ok(None);
    };
    let Some(first) = outer.values().next().and_then(|value| object(value)) else {
        return Ok(None);
    };
    let has_same_keys =
        |value: &&RawValue| object(value).is_some_and(|other| other.keys().eq(first.keys()));
    if first.is_empty() || !outer.values().all(has_same_keys) {
        return Ok(None);
    }
    let outer_keys: Vec<String> = outer.keys().map(ToString::to_string).collect();
    let inner_keys: Vec<String> = first.keys().map(ToString::to_string).collect();
    drop(first);

    // A single row has this shape too, if the keys of its record happen to be its questions' ids.
    let are_columns = |keys: &[String]| !outer.contains_key("questions") && (header.matches)(keys);
    let are_numbers = |keys: &[String]| keys.iter().all(|key| key.parse::<i64>().is_ok());
    if are_numbers(&inner_keys) || are_columns(&outer_keys) {
        of_column_objects(&outer_keys, &outer, inner_keys.len(), header).map(Some)
    } else if are_numbers(&outer_keys) {
        of_row_objects(&inner_keys, outer.values().copied(), header).map(Some)
    } else {
        Ok(None)
    }
}

fn object(value: &RawValue) -> Option<RawObject<'_>> {
    serde_json::from_str(value.get()).ok()
}

fn of_split_frame(
    frame: &SplitFrame,
    header: &ExpectedHeader,
) -> Result<SpooledTable, FileSyntaxError> {
    let name_of = |name: &&RawValue| {
        Json::parse(name.get()).map_or(String::new(), |name| name.to_text(JsonStyle::Compact))
    };
    let names: Vec<String> = frame.columns.iter().map(name_of).collect();
    let mut table = SpoolWriter::new(header.check(&names)?)?;
    for (row, cells) in (1..).zip(&frame.data) {
        let cells: Vec<&RawValue> = serde_json::from_str(cells.get()).unwrap_or_default();
        if cells.len() != names.len() {
            return Err(FileSyntaxError::RaggedFrame { row });
        }
        table.push(row, |position| cells[position].get())?;
    }
    table.finish()
}

fn of_row_objects<'a>(
    names: &[String],
    rows: impl Iterator<Item = &'a RawValue>,
    header: &ExpectedHeader,
) -> Result<SpooledTable, FileSyntaxError> {
    let mut table = SpoolWriter::new(header.check(names)?)?;
    for (row, cells) in (1..).zip(rows) {
        let cells = object(cells).ok_or(FileSyntaxError::RaggedFrame { row })?;
        table.push(row, |position| {
            let cell = cells.get(names[position].as_str());
            cell.map_or("null", |cell| cell.get())
        })?;
    }
    table.finish()
}

/// Each of the `columns` is an object with the same `row_count` keys, in the same order.
fn of_column_objects(
    names: &[String],
    columns: &RawObject,
    row_count: usize,
    header: &ExpectedHeader,
) -> Result<SpooledTable, FileSyntaxError> {
    let mut table = SpoolWriter::new(header.check(names)?)?;
    let cells_by_column: Vec<Vec<&RawValue>> = columns
        .values()
        .map(|column| object(column).unwrap_or_default().into_values().collect())
        .collect();
    for row in 1..=row_count {
        table.push(row, |position| cells_by_column[position][row - 1].get())?;
    }
    table.finish()
}
