//! The rows of a CSV, TSV or Parquet file, in a form that does not depend on the format.

use std::collections::HashMap;
use std::path::Path;

use fulmen_decision::json::{Json, Object};

use super::cells::normalize_name;
use super::error::{ExpectedColumns, FileSyntaxError, LineResults};
use crate::notice::DataNotice;

/// Rows as JSON objects that are keyed by column name. An empty cell is null.
pub(crate) struct DataTable {
    pub rows: LineResults<Object>,
    /// The number of non-empty lines above the header.
    pub title_lines: usize,
}

/// How to recognize the header line of a table.
pub(crate) struct ExpectedHeader<'a> {
    /// Whether a line with these cells is the header.
    pub matches: &'a dyn Fn(&[String]) -> bool,
    /// The expected columns, for error messages.
    pub columns: ExpectedColumns,
}

impl DataTable {
    /// Fails if two columns have the same name after [`normalize_name`]. In a column called
    /// `name:option`, the option is compared exactly.
    pub(super) fn check_columns(columns: &[String]) -> Result<(), FileSyntaxError> {
        let mut seen: HashMap<(String, &str), &String> = HashMap::new();
        for column in columns.iter().filter(|column| !column.is_empty()) {
            let (name, option) = column.split_once(':').unwrap_or((column.as_str(), ""));
            if let Some(earlier) = seen.insert((normalize_name(name), option), column) {
                return Err(FileSyntaxError::DuplicateColumn {
                    first: earlier.clone(),
                    second: column.clone(),
                });
            }
        }
        Ok(())
    }

    /// Pairs cells with their columns, and drops those of unnamed columns. Returns `None` if all
    /// remaining cells are empty.
    pub(super) fn row(columns: &[String], cells: impl Iterator<Item = Json>) -> Option<Object> {
        let row: Object = columns
            .iter()
            .cloned()
            .zip(cells)
            .filter(|(column, _)| !column.is_empty())
            .collect();
        row.values().any(|cell| *cell != Json::Null).then_some(row)
    }

    /// A notice for the user, if lines above the header were skipped.
    pub fn title_notice(&self, path: &Path) -> Option<DataNotice> {
        let count = self.title_lines;
        (count > 0).then(|| {
            DataNotice::Text(format!(
                "{}: {count} lines above the header are taken as a title",
                path.display()
            ))
        })
    }
}
