//! Tests of the records that each format gives, before they are taken as rows or reads.

mod damage;
mod limits;
mod saved_tables;
mod text_files;

use std::fs;
use std::path::{Path, PathBuf};

use fulmen_decision::json::{Json, JsonStyle, Object};
use fulmen_formats::FormatError;
use tempfile::TempDir;

use super::{DataFile, ExpectedColumns, ExpectedHeader, FileOptions, Line};

/// All that a file gave.
#[derive(Debug)]
pub(super) struct ReadFile {
    pub rows: Vec<Line<Object>>,
    pub notices: Vec<String>,
}

impl ReadFile {
    /// Each line's number, and then its compact JSON or its error.
    fn lines(&self) -> Vec<String> {
        let describe = |(line, row): &(usize, Result<Object, _>)| match row {
            Ok(row) => format!(
                "{line} {}",
                Json::Object(row.clone()).spell(JsonStyle::Compact)
            ),
            Err(error) => format!("{line} {error}"),
        };
        self.rows.iter().map(describe).collect()
    }
}

/// A file that `tests/oracles/make_tables.py` wrote.
fn fixture(name: &str) -> PathBuf {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/tables");
    Path::new(folder).join(name)
}

/// Opens a file, whose header has the column `text` if it is a table.
fn open(path: &Path, options: &FileOptions) -> Result<DataFile, FormatError> {
    let header = ExpectedHeader {
        matches: &|columns| columns.iter().any(|column| column == "text"),
        columns: ExpectedColumns::TextAndLabel,
    };
    DataFile::open(path, &header, options)
}

fn read_all(file: &DataFile) -> Result<ReadFile, FormatError> {
    Ok(ReadFile {
        rows: file
            .par_map(|_, fields| Ok(fields))
            .collect::<Result<_, _>>()?,
        notices: file.notices.iter().map(ToString::to_string).collect(),
    })
}

fn read(path: &Path) -> Result<ReadFile, FormatError> {
    read_all(&open(path, &FileOptions::default())?)
}

/// Opens a file called `name` with this content.
fn open_bytes(
    name: &str,
    content: impl AsRef<[u8]>,
    options: &FileOptions,
) -> Result<DataFile, FormatError> {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join(name);
    fs::write(&path, content).unwrap();
    open(&path, options)
}

pub(super) fn read_bytes(name: &str, content: impl AsRef<[u8]>) -> Result<ReadFile, FormatError> {
    read_all(&open_bytes(name, content, &FileOptions::default())?)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, FormatError>, cause: &str) {
    let Err(error) = outcome else {
        panic!("expected a refusal with {cause:?}");
    };
    assert!(error.to_string().contains(cause), "{error}");
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut encoder, content.as_ref()).unwrap();
    encoder.finish().unwrap()
}
