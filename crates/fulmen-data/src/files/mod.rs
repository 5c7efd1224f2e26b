//! Opens a data file of any format, and streams its *records*: the items of a JSON file, or the
//! rows of a table.
//!
//! A table's cells are JSON values, typed as their source types them. A cell of CSV or TSV is
//! always the text as it was written. An empty cell, NaN and a `ClassLabel` of -1 are null.

mod appended;
mod arrow;
mod cells;
mod delimited;
mod error;
mod file_bytes;
mod json;
mod limits;
mod options;
mod panics;
mod python;
mod records;
pub(crate) mod spelling;
mod spool;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod workbook;

use std::path::{Path, PathBuf};

use fulmen_decision::json::Object;
use fulmen_formats::{FormatError, sha256};

pub(crate) use appended::AppendedFile;
pub(crate) use cells::{
    find_field, non_null, non_null_text, normalize_name, parse_embedded_json, parse_number,
};
pub(crate) use error::LineSyntaxError;
pub use error::{ExpectedColumns, FileSyntaxError};
pub(crate) use json::JsonFile;
pub use options::{FileOptions, TextEncoding, UnknownEncoding};
pub(crate) use records::{FileRecord, Line, LineResult};
pub(crate) use table::{ExpectedHeader, OpaqueColumn};

use crate::notice::DataNotice;
use arrow::{ArrowFormat, ArrowTable};
use delimited::DelimitedTable;
use file_bytes::FileBytes;
use table::Table;
use text::TextFile;

/// An open data file. Its records can be streamed any number of times, in bounded memory. Every
/// stream gives the content that was hashed, or else fails.
pub(crate) struct DataFile {
    /// The hash of the bytes on disk. It also covers the choice of a sheet or an encoding, because
    /// the same bytes then give other records.
    pub sha256: String,
    /// What was skipped or chosen while the file was opened.
    pub notices: Vec<DataNotice>,
    path: PathBuf,
    content: FileContent,
}

enum FileContent {
    Json(JsonFile),
    Table(Box<dyn Table>),
}

/// A kind of file, as its first bytes show it.
enum Container {
    Text,
    Arrow(ArrowFormat),
    Zip,
    /// Microsoft's compound file, which holds an `.xls` workbook.
    CompoundFile,
}

impl Container {
    fn of(first_bytes: &[u8]) -> Result<Self, FileSyntaxError> {
        let compressed = |format| Err(FileSyntaxError::OtherCompression { format });
        match first_bytes {
            [b'P', b'A', b'R', b'1', ..] => Ok(Self::Arrow(ArrowFormat::Parquet)),
            [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] => Ok(Self::Arrow(ArrowFormat::IpcFile)),
            [0xFF, 0xFF, 0xFF, 0xFF, ..] => Ok(Self::Arrow(ArrowFormat::IpcStream)),
            [b'P', b'K', 3, 4, ..] => Ok(Self::Zip),
            [0xD0, 0xCF, 0x11, 0xE0, ..] => Ok(Self::CompoundFile),
            // A pickle starts with the PROTO opcode and its protocol version.
            [0x80, 2..=5, ..] => Err(FileSyntaxError::Pickle),
            [0x28, 0xB5, 0x2F, 0xFD, ..] => compressed("zstd"),
            [0xFD, b'7', b'z', b'X', b'Z', ..] => compressed("xz"),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => compressed("bzip2"),
            _ => Ok(Self::Text),
        }
    }
}

impl DataFile {
    /// Opens a file, a pipe, or a folder of Hugging Face `datasets`, and detects its format.
    /// `header` is used only if it is a table.
    pub fn open(
        path: &Path,
        header: &ExpectedHeader,
        options: &FileOptions,
    ) -> Result<Self, FormatError> {
        let invalid = |error: FileSyntaxError| FormatError::invalid(path, error);
        if path.is_dir() {
            let shards = arrow::open_shards(path)?;
            let hashes: String = shards.iter().map(FileBytes::sha256).collect();
            let table = ArrowTable::open(shards, ArrowFormat::IpcStream, header, options);
            return Ok(Self::of_table(
                path,
                sha256(hashes),
                table.map_err(invalid)?,
            ));
        }
        Self::of_bytes(path, FileBytes::open(path)?, header, options).map_err(invalid)
    }

    fn of_bytes(
        path: &Path,
        bytes: FileBytes,
        header: &ExpectedHeader,
        options: &FileOptions,
    ) -> Result<Self, FileSyntaxError> {
        let hash = bytes.sha256().to_owned();
        let sheet_name = options.sheet.as_deref();
        let workbook = match Container::of(&bytes.first_unpacked_bytes()?)? {
            Container::Text => return Self::of_text(path, bytes, header, options.encoding),
            Container::Arrow(format) => {
                let table =
                    ArrowTable::open(vec![bytes.into_unpacked()?], format, header, options)?;
                return Ok(Self::of_table(path, hash, table));
            }
            Container::Zip => workbook::open_zip,
            Container::CompoundFile => workbook::open_xls,
        };
        let bytes = bytes.into_unpacked()?;
        let sheet = panics::catch(|| workbook(&bytes)?.read_sheet(sheet_name, header))
            .unwrap_or(Err(FileSyntaxError::NotUnderstood))?;
        let mut file = Self::of_table(path, sha256(hash + &sheet.name), sheet.table);
        if sheet_name.is_none() && sheet.has_siblings {
            file.add_notice(&format!("reading its sheet {:?}", sheet.name));
        }
        file.add_title_notice(sheet.title_lines);
        Ok(file)
    }

    fn of_text(
        path: &Path,
        bytes: FileBytes,
        header: &ExpectedHeader,
        encoding: TextEncoding,
    ) -> Result<Self, FileSyntaxError> {
        let mut hash = bytes.sha256().to_owned();
        if encoding != TextEncoding::default() {
            hash = sha256(format!("{hash}{encoding}"));
        }
        let text = TextFile::open(bytes, encoding)?;
        if !json::is_json(path, &text) {
            let table = DelimitedTable::open(text, header)?;
            let title_lines = table.title_lines;
            let mut file = Self::of_table(path, hash, table);
            file.add_title_notice(title_lines);
            return Ok(file);
        }
        let json = JsonFile::new(path, text);
        if let Some(table) = json.to_pandas_table(header)? {
            return Ok(Self::of_table(path, hash, table));
        }
        Ok(Self::new(path, hash, FileContent::Json(json)))
    }

    fn of_table(path: &Path, sha256: String, table: impl Table + 'static) -> Self {
        Self::new(path, sha256, FileContent::Table(Box::new(table)))
    }

    fn new(path: &Path, sha256: String, content: FileContent) -> Self {
        Self {
            sha256,
            notices: Vec::new(),
            path: path.into(),
            content,
        }
    }

    fn add_notice(&mut self, text: &str) {
        let notice = format!("{}: {text}", self.path.display());
        self.notices.push(DataNotice::Text(notice));
    }

    fn add_title_notice(&mut self, count: usize) {
        if count > 0 {
            self.add_notice(&format!(
                "{count} lines above the header are taken as a title"
            ));
        }
    }

    /// Whether the records are the rows of a table.
    pub fn is_table(&self) -> bool {
        self.columns().is_some()
    }

    /// The columns, if the file is a table. Each of its records has these keys, in this order.
    pub fn columns(&self) -> Option<&[String]> {
        match &self.content {
            FileContent::Json(_) => None,
            FileContent::Table(table) => Some(table.columns().names()),
        }
    }

    /// The columns that the file itself declares to hold images, as data URIs or paths.
    pub fn image_columns(&self) -> Vec<String> {
        match &self.content {
            FileContent::Json(_) => Vec::new(),
            FileContent::Table(table) => table.image_columns(),
        }
    }

    /// The columns whose cells cannot be spelled, and are therefore all null.
    pub fn opaque_columns(&self) -> Vec<OpaqueColumn> {
        match &self.content {
            FileContent::Json(_) => Vec::new(),
            FileContent::Table(table) => table.opaque_columns(),
        }
    }

    /// The file's items as text, if it is not a table.
    pub fn as_json(&self) -> Option<&JsonFile> {
        match &self.content {
            FileContent::Json(json) => Some(json),
            FileContent::Table(_) => None,
        }
    }

    /// Streams the records from the start. A bad line is an `Ok` item that holds its error, and the
    /// stream goes on. An `Err` item means that the rest of the file cannot be read. It is the last
    /// item, and must never be skipped like a bad line.
    pub fn records(&self) -> impl Iterator<Item = Result<Line, FormatError>> + Send + '_ {
        let lines = match &self.content {
            FileContent::Json(json) => records::map_values(json.lines(), FileRecord::Json),
            FileContent::Table(table) => records::map_values(table.rows(), FileRecord::Cells),
        };
        records::until_failure(&self.path, lines)
    }

    /// Like [`records`](Self::records), in chunks of a few megabytes that suit parallel work.
    pub fn chunks(&self) -> impl Iterator<Item = Result<Vec<Line>, FormatError>> + Send + '_ {
        records::chunks(self.records(), FileRecord::size)
    }

    /// Streams the records that are valid objects, and passes over the bad lines.
    pub fn valid_objects(&self) -> impl Iterator<Item = Result<Object, FormatError>> + '_ {
        self.records().filter_map(|line| match line {
            Ok((_, record)) => record.and_then(FileRecord::into_object).ok().map(Ok),
            Err(error) => Some(Err(error)),
        })
    }

    /// Streams what `convert` makes of the line number and the fields of each record, in parallel.
    pub fn par_map<T: Send, E: Send + From<LineSyntaxError>>(
        &self,
        convert: impl Fn(usize, Object) -> Result<T, E> + Sync,
    ) -> impl Iterator<Item = LineResult<T, E>> {
        records::par_map(self.chunks(), move |line, record| {
            convert(line, record.into_object()?)
        })
    }
}
