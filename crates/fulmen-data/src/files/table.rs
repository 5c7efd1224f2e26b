//! What the tables of all formats share: a header, and rows that are objects keyed by column.

use std::collections::HashMap;

use fulmen_decision::json::{Json, Object};

use super::cells::normalize_name;
use super::error::{ExpectedColumns, FileSyntaxError};
use super::limits::MAX_COLUMNS;
use super::records::LineStream;

/// The header is searched for in this many rows from the top.
pub(super) const MAX_TITLE_LINES: usize = 50;

/// A table in one of the formats.
pub(super) trait Table: Send + Sync {
    fn columns(&self) -> &Columns;

    /// The columns that the file itself declares to hold images.
    fn image_columns(&self) -> Vec<String> {
        Vec::new()
    }

    /// The columns whose cells cannot be spelled, and are therefore all null.
    fn opaque_columns(&self) -> Vec<OpaqueColumn> {
        Vec::new()
    }

    /// Streams the rows. Empty ones are left out, unless the file was opened to keep them.
    fn rows(&self) -> LineStream<'_, Object>;
}

/// A column of a type that is not read.
pub(crate) struct OpaqueColumn {
    pub name: String,
    pub type_name: String,
}

/// How to recognize the header line of a table.
pub(crate) struct ExpectedHeader<'a> {
    /// Whether a line with these cells is the header.
    pub matches: &'a dyn Fn(&[String]) -> bool,
    /// The expected columns, for error messages.
    pub columns: ExpectedColumns,
}

impl ExpectedHeader<'_> {
    /// The index of the header among a table's `rows`, none of which is empty.
    ///
    /// A title may contain a column's name too, but a title is narrower than the line below it. So
    /// the first match that is not narrower wins, and otherwise the first match.
    pub(super) fn find(&self, rows: impl Iterator<Item = Vec<String>>) -> Option<usize> {
        let filled = |cells: &[String]| cells.iter().filter(|cell| !cell.is_empty()).count();
        // pandas leaves the first cell of the header empty, above its index.
        let width = |cells: &[String]| {
            filled(cells) + cells.iter().take_while(|cell| cell.is_empty()).count()
        };
        let mut rows = rows.take(MAX_TITLE_LINES).enumerate().peekable();
        // Rows without labels may have nothing but their record.
        let least_columns = match self.columns {
            ExpectedColumns::Record(_) => 1,
            _ => 2,
        };
        let mut first_match = None;
        while let Some((index, cells)) = rows.next() {
            if filled(&cells) < least_columns || !(self.matches)(&cells) {
                continue;
            }
            if rows
                .peek()
                .is_none_or(|(_, below)| width(&cells) >= width(below))
            {
                return Some(index);
            }
            first_match = first_match.or(Some(index));
        }
        first_match
    }

    /// The columns of a format that stores their `names` apart from its rows.
    pub(super) fn check(&self, names: &[String]) -> Result<Columns, FileSyntaxError> {
        let columns = Columns::new(names)?;
        if !(self.matches)(columns.names()) {
            return Err(FileSyntaxError::MissingColumns {
                expected: self.columns.clone(),
                found: columns.names,
            });
        }
        Ok(columns)
    }
}

/// The columns that are read, which are those with a name.
pub(super) struct Columns {
    names: Vec<String>,
    /// Where each of them stands among all of the file's columns, in ascending order.
    positions: Vec<usize>,
}

impl Columns {
    /// Fails if two columns have the same name after [`normalize_name`]. In a column called
    /// `name:option`, the option is compared exactly.
    pub fn new(header: &[String]) -> Result<Self, FileSyntaxError> {
        if header.len() > MAX_COLUMNS {
            return Err(FileSyntaxError::TooManyColumns);
        }
        let mut columns = Self {
            names: Vec::new(),
            positions: Vec::new(),
        };
        let mut seen: HashMap<(String, &str), &String> = HashMap::new();
        for (position, column) in header.iter().enumerate() {
            if column.is_empty() || is_pandas_index(column) {
                continue;
            }
            let (name, option) = column.split_once(':').unwrap_or((column.as_str(), ""));
            if let Some(earlier) = seen.insert((normalize_name(name), option), column) {
                return Err(FileSyntaxError::DuplicateColumn {
                    first: earlier.clone(),
                    second: column.clone(),
                });
            }
            columns.names.push(column.clone());
            columns.positions.push(position);
        }
        Ok(columns)
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn positions(&self) -> &[usize] {
        &self.positions
    }

    /// Like [`row_even_if_empty`](Self::row_even_if_empty), but `None` if all cells are empty.
    pub fn row(&self, cells: impl Iterator<Item = Json>) -> Option<Object> {
        let row = self.row_even_if_empty(cells);
        row.values().any(|cell| *cell != Json::Null).then_some(row)
    }

    /// Makes a row from one cell for each of these columns.
    pub fn row_even_if_empty(&self, cells: impl Iterator<Item = Json>) -> Object {
        let cells = cells.map(|cell| match cell {
            Json::String(text) if text.is_empty() => Json::Null,
            other => other,
        });
        self.names.iter().cloned().zip(cells).collect()
    }
}

/// Whether pandas made up this name for an index that had none. It writes `__index_level_0__` to
/// Parquet and Feather, and calls the index of a CSV file `Unnamed: 0` when it reads that again.
fn is_pandas_index(column: &str) -> bool {
    let is_arrow_index = column.starts_with("__index_level_") && column.ends_with("__");
    is_arrow_index || column == "Unnamed: 0" || column.starts_with("Unnamed: 0.")
}

/// A cell as a person would see it: without the space around it, and with plain line feeds.
pub(super) fn tidy_text(cell: &str) -> String {
    cell.trim_start_matches('\u{feff}')
        .trim()
        .replace("\r\n", "\n")
}
