//! Parses a data file into its JSON values or table rows, with their line numbers. The file may be
//! JSON in any layout, delimited text or Parquet, and may be gzipped.

mod appended;
mod cells;
mod delimited;
mod error;
mod json;
mod limits;
mod parquet;
mod table;

use std::io::Read;
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use fulmen_formats::{FormatError, sha256, text};

pub(crate) use appended::AppendedFile;
pub(crate) use cells::{
    find_field, non_null, non_null_text, normalize_name, parse_embedded_json, parse_number,
};
pub use error::{ExpectedColumns, FileSyntaxError};
pub(crate) use error::{LineResults, LineSyntaxError};
pub(crate) use json::JsonFile;
pub(crate) use table::{DataTable, ExpectedHeader};

use limits::{MAX_FILE_BYTES, MAX_UNPACKED_BYTES};

const GZIP_MAGIC: [u8; 2] = [0x1F, 0x8B];

/// A data file that has been read into memory.
pub(crate) struct DataFile {
    /// The hash of the bytes on disk.
    pub sha256: String,
    pub content: FileContent,
}

pub(crate) enum FileContent {
    Json(JsonFile),
    Table(DataTable),
}

impl DataFile {
    /// Reads a file and detects its format. `header` is used only if the file is a table.
    pub fn open(path: &Path, header: &ExpectedHeader) -> Result<Self, FormatError> {
        let invalid = |error: FileSyntaxError| FormatError::invalid(path, error);
        let stored = text::read_bytes(path, MAX_FILE_BYTES)?;
        let sha256 = sha256(&stored);
        let bytes = if stored.starts_with(&GZIP_MAGIC) {
            gunzip(&stored).map_err(invalid)?
        } else {
            stored
        };
        let content = match bytes[..] {
            [b'P', b'A', b'R', b'1', ..] => parquet::read(bytes, header).map(FileContent::Table),
            [b'P', b'K', 3, 4, ..] => Err(FileSyntaxError::ZipArchive),
            // A pickle starts with the PROTO opcode and its protocol version.
            [0x80, 2..=5, ..] => Err(FileSyntaxError::Pickle),
            _ => {
                let text = text::decode(path, &bytes)?;
                drop(bytes);
                if is_json(path, &text) {
                    JsonFile::new(text).map(FileContent::Json)
                } else {
                    delimited::read(&text, header).map(FileContent::Table)
                }
            }
        };
        Ok(Self {
            sha256,
            content: content.map_err(invalid)?,
        })
    }
}

fn gunzip(compressed: &[u8]) -> Result<Vec<u8>, FileSyntaxError> {
    let mut bytes = Vec::new();
    let size = MultiGzDecoder::new(compressed)
        .take(MAX_UNPACKED_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(FileSyntaxError::DamagedGzip)?;
    if size as u64 > MAX_UNPACKED_BYTES {
        return Err(FileSyntaxError::TooLargeUnpacked {
            limit_bytes: MAX_UNPACKED_BYTES,
        });
    }
    Ok(bytes)
}

/// Whether to parse a text file as JSON. A JSON extension decides by itself, so that a broken first
/// line is reported as invalid JSON and not as a missing header.
fn is_json(path: &Path, text: &str) -> bool {
    let file_name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let stem_and_extension = file_name.trim_end_matches(".gz").rsplit_once('.');
    if matches!(stem_and_extension, Some((_, "json" | "jsonl" | "ndjson"))) {
        return true;
    }
    let first_line = text
        .split(['\n', '\r'])
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'));
    let Some(first_line) = first_line else {
        return true;
    };
    // A `[` counts as JSON only if it can open an array of objects.
    match first_line.strip_prefix('[').map(str::trim_start) {
        Some(rest) => rest.is_empty() || rest.starts_with(['{', ']']),
        None => first_line.starts_with('{'),
    }
}
