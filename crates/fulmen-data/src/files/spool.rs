//! A table that has been copied to a temporary file, because its own format cannot be streamed.
//!
//! Each line of the copy holds a row's line number, a space, and a JSON array of its cells.

use std::io::BufRead;

use fulmen_decision::json::{Json, JsonStyle, Object};

use super::error::{FileSyntaxError, LineSyntaxError};
use super::file_bytes::{FileBytes, TemporaryFile};
use super::limits::{MAX_RECORD_BYTES, check_unpacked_bytes};
use super::records::{self, LineStream};
use super::table::{Columns, Table};

pub(super) struct SpoolWriter {
    columns: Columns,
    file: TemporaryFile,
}

impl SpoolWriter {
    pub fn new(columns: Columns) -> Result<Self, FileSyntaxError> {
        Ok(Self {
            columns,
            file: TemporaryFile::new(check_unpacked_bytes)?,
        })
    }

    /// Adds a row. `cell_at` gives the JSON text of its cell at a position among all columns.
    pub fn push<S: AsRef<str>>(
        &mut self,
        line: usize,
        cell_at: impl Fn(usize) -> S,
    ) -> Result<(), FileSyntaxError> {
        let mut text = format!("{line} [");
        for (index, &position) in self.columns.positions().iter().enumerate() {
            if index > 0 {
                text.push(',');
            }
            // In JSON, a line feed can only be space between values.
            text += &cell_at(position).as_ref().replace('\n', " ");
            if text.len() > MAX_RECORD_BYTES {
                return Err(FileSyntaxError::RecordTooLong { line });
            }
        }
        text += "]\n";
        self.file.append(text.as_bytes())
    }

    pub fn finish(self) -> Result<SpooledTable, FileSyntaxError> {
        Ok(SpooledTable {
            columns: self.columns,
            bytes: self.file.finish()?,
        })
    }
}

pub(super) struct SpooledTable {
    columns: Columns,
    bytes: FileBytes,
}

impl SpooledTable {
    /// Returns `None` for an empty row.
    fn parse_row(&self, text: &str) -> Result<Option<Object>, LineSyntaxError> {
        let Json::Array(cells) = Json::parse(text).map_err(LineSyntaxError::InvalidJson)? else {
            unreachable!("each row was written as an array")
        };
        let is_name = |(cell, name): (&Json, &String)| cell.to_text(JsonStyle::Compact) == *name;
        if cells.iter().zip(self.columns.names()).all(is_name) {
            return Err(LineSyntaxError::RepeatedHeader);
        }
        Ok(self.columns.row(cells.into_iter()))
    }
}

impl Table for SpooledTable {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn rows(&self) -> LineStream<'_, Object> {
        let mut entries = self.bytes.reader_at(0).lines();
        records::stream(move || {
            for entry in &mut entries {
                let entry = entry?;
                let (line, cells) = entry.split_once(' ').expect("a space was written");
                if let Some(row) = self.parse_row(cells).transpose() {
                    return Ok(Some((line.parse().expect("a number was written"), row)));
                }
            }
            Ok(None)
        })
    }
}
