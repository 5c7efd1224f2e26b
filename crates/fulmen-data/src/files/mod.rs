//! From a file's bytes to numbered records: JSON in any layout, delimited text or Parquet, gzipped or not.

mod appended;
mod cells;
mod delimited;
mod json;
mod parquet;

use std::io::Read;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::{FormatError, sha256, text};

pub(crate) use appended::AppendedFile;
pub(crate) use cells::{field, folded, name, number, unpacked};
pub(crate) use json::JsonFile;

const MAX_FILE_BYTES: u64 = 4 << 30;
/// For gzip and Parquet, which can hold far more than their size.
const MAX_UNPACKED_BYTES: u64 = 2 << 30;

/// Each record with its line, or why it is bad.
pub(crate) type Numbered<T> = Vec<(usize, Result<T, String>)>;

pub(crate) struct DataFile {
    pub sha256: String,
    pub content: Content,
}

pub(crate) enum Content {
    Json(JsonFile),
    Table(Table),
}

/// Rows under named columns. An empty cell is null.
pub(crate) struct Table {
    pub rows: Numbered<Object>,
    /// How many lines that are not empty stand above the header.
    pub title_lines: usize,
}

/// How to know a table's header.
pub(crate) struct Header<'a> {
    pub fits: &'a dyn Fn(&[String]) -> bool,
    /// Completes "no line is a header with …".
    pub wanted: String,
}

impl DataFile {
    pub fn open(path: &Path, header: &Header) -> Result<Self, FormatError> {
        let invalid = |reason: String| FormatError::invalid(path, reason);
        let stored = text::read_bytes(path, MAX_FILE_BYTES)?;
        let sha256 = sha256(&stored);
        let bytes = if stored.starts_with(&[0x1F, 0x8B]) {
            gunzip(&stored).map_err(invalid)?
        } else {
            stored
        };
        let content = match bytes[..] {
            [b'P', b'A', b'R', b'1', ..] => parquet::read(bytes, header).map(Content::Table),
            [b'P', b'K', 3, 4, ..] => {
                Err("it is a workbook or a zip archive; save it as CSV".into())
            }
            [0x80, 2..=5, ..] => {
                Err("it is a Python pickle, which is never loaded; write its rows as JSON".into())
            }
            _ => {
                let text = text::decode(path, &bytes)?;
                drop(bytes);
                match is_json(path, &text) {
                    true => JsonFile::new(text).map(Content::Json),
                    false => delimited::read(&text, header).map(Content::Table),
                }
            }
        };
        Ok(Self {
            sha256,
            content: content.map_err(invalid)?,
        })
    }
}

impl Table {
    /// Fails on two columns that differ only in case or punctuation.
    fn check_columns(columns: &[String]) -> Result<(), String> {
        let mut seen = std::collections::HashMap::new();
        let mut named = columns.iter().filter(|column| !column.is_empty());
        match named.find_map(|column| {
            Some((
                seen.insert(
                    column
                        .split_once(':')
                        .map_or((folded(column), ""), |(name, option)| {
                            (folded(name), option)
                        }),
                    column,
                )?,
                column,
            ))
        }) {
            Some((first, second)) => Err(format!(
                "the columns {first:?} and {second:?} have the same name; rename one"
            )),
            None => Ok(()),
        }
    }

    /// `None` for a row of empty cells.
    fn row(columns: &[String], cells: impl Iterator<Item = Json>) -> Option<Object> {
        let row = Object::from_iter(
            columns
                .iter()
                .cloned()
                .zip(cells)
                .filter(|(column, _)| !column.is_empty()),
        );
        row.values().any(|cell| *cell != Json::Null).then_some(row)
    }

    pub fn notice(&self, path: &Path) -> Option<String> {
        let count = self.title_lines;
        (count > 0).then(|| {
            format!(
                "{}: {count} lines above the header are taken as a title",
                path.display()
            )
        })
    }
}

fn gunzip(packed: &[u8]) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    match MultiGzDecoder::new(packed)
        .take(MAX_UNPACKED_BYTES + 1)
        .read_to_end(&mut bytes)
    {
        Ok(size) if size as u64 > MAX_UNPACKED_BYTES => Err(too_large_unpacked()),
        Ok(_) => Ok(bytes),
        Err(error) => Err(format!(
            "the gzip data is damaged or cut off ({error}); copy the file again"
        )),
    }
}

fn too_large_unpacked() -> String {
    format!(
        "it unpacks to over {} GiB; divide it into several files",
        MAX_UNPACKED_BYTES >> 30
    )
}

/// A name that says JSON wins, so that a bad first line is reported as one.
fn is_json(path: &Path, text: &str) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let mut lines = text
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'));
    match name
        .trim_end_matches(".gz")
        .rsplit_once('.')
        .map(|(_, extension)| extension)
    {
        Some("json" | "jsonl" | "ndjson") => true,
        _ => lines.next().is_none_or(|first| {
            let after_bracket = first.strip_prefix('[').map(str::trim_start);
            first.starts_with('{')
                || after_bracket.is_some_and(|rest| rest.is_empty() || rest.starts_with(['{', ']']))
        }),
    }
}
