//! The records of a data file, and the streams that carry them.

use std::path::Path;

use fulmen_decision::json::{Json, Object};
use fulmen_formats::FormatError;
use rayon::prelude::*;

use super::error::{FileSyntaxError, LineSyntaxError};
use super::json::JsonFile;

/// A chunk ends once it has this many records or this many bytes.
const CHUNK_RECORDS: usize = 2048;
const CHUNK_BYTES: usize = 4 << 20;

/// The number of a record's first line, from 1, and the record or why it is bad.
pub(crate) type Line<T = FileRecord> = (usize, Result<T, LineSyntaxError>);

/// A line's number with what was made of it, or else why the rest of the file cannot be read.
pub(crate) type LineResult<T, E> = Result<(usize, Result<T, E>), FormatError>;

/// The lines of one format. Nothing may be taken from the stream after an `Err`.
pub(super) type LineStream<'a, T> =
    Box<dyn Iterator<Item = Result<Line<T>, FileSyntaxError>> + Send + 'a>;

/// An item of a JSON file, or a row of a table.
#[derive(Clone, Debug)]
pub(crate) enum FileRecord {
    /// The item's text, which is not parsed yet so that items can be parsed in parallel.
    Json(String),
    /// The row's cells by column.
    Cells(Object),
}

impl FileRecord {
    /// The record's fields.
    pub fn into_object(self) -> Result<Object, LineSyntaxError> {
        match self {
            Self::Json(text) => JsonFile::parse_object(&text),
            Self::Cells(cells) => Ok(cells),
        }
    }

    /// Roughly the bytes that the record takes in memory.
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Json(text) => text.len(),
            Self::Cells(cells) => object_size(cells),
        }
    }
}

fn object_size(fields: &Object) -> usize {
    fields
        .iter()
        .map(|(key, value)| key.len() + value_size(value))
        .sum()
}

fn value_size(value: &Json) -> usize {
    let content_size = match value {
        Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(value_size).sum(),
        Json::Object(fields) => object_size(fields),
        _ => 0,
    };
    size_of::<Json>() + content_size
}

/// A stream that calls `next` for each line, until that gives `None`.
pub(super) fn stream<'a, T>(
    mut next: impl FnMut() -> Result<Option<Line<T>>, FileSyntaxError> + Send + 'a,
) -> LineStream<'a, T> {
    Box::new(std::iter::from_fn(move || next().transpose()))
}

/// Applies `convert` to the value of each good line.
pub(super) fn map_values<'a, T: 'a, U: 'a>(
    lines: LineStream<'a, T>,
    convert: fn(T) -> U,
) -> LineStream<'a, U> {
    Box::new(lines.map(move |line| line.map(|(number, value)| (number, value.map(convert)))))
}

/// Ends a stream with its first failure, and names the file in that.
pub(super) fn until_failure<'a, T: 'a>(
    path: &'a Path,
    mut lines: LineStream<'a, T>,
) -> impl Iterator<Item = Result<Line<T>, FormatError>> + Send + 'a {
    let mut has_ended = false;
    std::iter::from_fn(move || {
        if has_ended {
            return None;
        }
        let line = lines.next();
        has_ended = !matches!(line, Some(Ok(_)));
        Some(line?.map_err(|error| FormatError::invalid(path, error)))
    })
}

/// Gathers lines into chunks. `size` gives the bytes of a line's value.
pub(super) fn chunks<T>(
    mut lines: impl Iterator<Item = Result<Line<T>, FormatError>> + Send,
    size: fn(&T) -> usize,
) -> impl Iterator<Item = Result<Vec<Line<T>>, FormatError>> + Send {
    std::iter::from_fn(move || {
        let mut chunk = Vec::new();
        let mut bytes = 0;
        while chunk.len() < CHUNK_RECORDS && bytes < CHUNK_BYTES {
            match lines.next() {
                Some(Ok(line)) => {
                    bytes += line.1.as_ref().map_or(0, size);
                    chunk.push(line);
                }
                Some(Err(error)) => return Some(Err(error)),
                None => break,
            }
        }
        (!chunk.is_empty()).then_some(Ok(chunk))
    })
}

/// Calls `convert` with the number and the value of each good line, a chunk at a time in parallel.
pub(super) fn par_map<T: Send, U: Send, E: Send + From<LineSyntaxError>>(
    chunks: impl Iterator<Item = Result<Vec<Line<T>>, FormatError>>,
    convert: impl Fn(usize, T) -> Result<U, E> + Sync,
) -> impl Iterator<Item = LineResult<U, E>> {
    chunks.flat_map(move |chunk| match chunk {
        Ok(lines) => lines
            .into_par_iter()
            .map(|(line, value)| match value {
                Ok(value) => Ok((line, convert(line, value))),
                Err(error) => Ok((line, Err(error.into()))),
            })
            .collect(),
        Err(error) => vec![Err(error)],
    })
}
