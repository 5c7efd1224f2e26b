//! Writes predictions as CSV that a spreadsheet opens safely.

use std::io::{self, Write};

use serde_json::Value;

use super::Prediction;
use super::columns::Column;

/// Excel needs this at the start of a file to read it as UTF-8.
const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Puts an apostrophe before text that starts like a formula, which a spreadsheet would run.
pub fn escape_formula(cell: &str) -> String {
    let is_formula =
        cell.starts_with(['\t', '\r']) || cell.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula {
        format!("'{cell}")
    } else {
        cell.into()
    }
}

pub(super) fn write(
    out: &mut dyn Write,
    columns: &[Column],
    predictions: impl Iterator<Item = io::Result<Prediction>>,
) -> io::Result<()> {
    out.write_all(BYTE_ORDER_MARK.as_bytes())?;
    write_line(
        out,
        columns.iter().map(|column| column.name.as_str().into()),
    )?;
    for prediction in predictions {
        let prediction = prediction?;
        write_line(out, columns.iter().map(|column| column.cell(&prediction)))?;
    }
    Ok(())
}

/// All text is quoted, and nothing else is. The csv crate decides that by a cell's content, and
/// would leave an id such as `007` looking like a number.
fn write_line(out: &mut dyn Write, cells: impl Iterator<Item = Value>) -> io::Result<()> {
    let cells: Vec<String> = cells
        .map(|cell| match cell {
            Value::Null => String::new(),
            Value::String(text) => format!("\"{}\"", escape_formula(&text).replace('"', "\"\"")),
            other => other.to_string(),
        })
        .collect();
    writeln!(out, "{}", cells.join(","))
}
