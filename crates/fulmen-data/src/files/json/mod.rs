//! Splits a JSON file into its *items*, which are its top-level values or its array's elements. The
//! file may be JSON Lines, one array, or a sequence of pretty-printed objects.

mod document;
mod pandas;
mod tokens;

use std::io::{BufRead, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use fulmen_decision::Request;
use fulmen_decision::json::{Json, Object};
use fulmen_formats::FormatError;

use super::error::{FileSyntaxError, LineSyntaxError};
use super::limits::MAX_RECORD_BYTES;
use super::records::{self, Line, LineResult, LineStream};
use super::spool::SpooledTable;
use super::table::ExpectedHeader;
use super::text::TextFile;
use document::DocumentReader;
use tokens::replace_python_numbers;

/// Whether to parse a text file as JSON. A JSON extension decides by itself, so that a broken first
/// line is reported as invalid JSON and not as a missing header.
pub(super) fn is_json(path: &Path, text: &TextFile) -> bool {
    let file_name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase();
    let stem_and_extension = file_name.trim_end_matches(".gz").rsplit_once('.');
    if matches!(stem_and_extension, Some((_, "json" | "jsonl" | "ndjson"))) {
        return true;
    }
    let first_line = &text.first_line.start;
    // A `[` counts as JSON only if it can open an array of objects.
    match first_line.strip_prefix('[').map(str::trim_start) {
        Some(rest) => rest.is_empty() || rest.starts_with(['{', ']']),
        None => first_line.is_empty() || first_line.starts_with('{'),
    }
}

/// A JSON file whose items can be streamed as text.
pub(crate) struct JsonFile {
    path: PathBuf,
    text: TextFile,
}

impl JsonFile {
    pub(super) fn new(path: &Path, text: TextFile) -> Self {
        Self {
            path: path.into(),
            text,
        }
    }

    /// The same file as UTF-8. That is for the files that Fulmen wrote, to which the encoding of
    /// the user's other files does not apply.
    pub fn with_default_encoding(&self) -> Result<Self, FormatError> {
        match self.text.with_default_encoding() {
            Ok(text) => Ok(Self::new(&self.path, text)),
            Err(error) => Err(FormatError::invalid(&self.path, error)),
        }
    }

    /// Whether the last line has a line ending.
    pub fn is_terminated(&self) -> bool {
        self.text.is_terminated
    }

    /// Streams the text of each item, as [`DataFile::records`](super::DataFile::records) does.
    pub fn items(&self) -> impl Iterator<Item = Result<Line<String>, FormatError>> + Send + '_ {
        records::until_failure(&self.path, self.lines())
    }

    /// Streams what `convert` makes of the line number and the text of each item, in parallel.
    pub fn par_map<T: Send, E: Send + From<LineSyntaxError>>(
        &self,
        convert: impl Fn(usize, &str) -> Result<T, E> + Sync,
    ) -> impl Iterator<Item = LineResult<T, E>> {
        self.par_map_range(0..usize::MAX, convert)
    }

    /// Like [`par_map`](Self::par_map), for the items whose index is in `range`.
    pub fn par_map_range<T: Send, E: Send + From<LineSyntaxError>>(
        &self,
        range: Range<usize>,
        convert: impl Fn(usize, &str) -> Result<T, E> + Sync,
    ) -> impl Iterator<Item = LineResult<T, E>> {
        let items = self.items().take(range.end).enumerate();
        let items = items
            .filter(move |(index, item)| *index >= range.start || item.is_err())
            .map(|(_, item)| item);
        let chunks = records::chunks(items, String::len);
        records::par_map(chunks, move |line, text| convert(line, &text))
    }

    /// Parses one item, which must be an object.
    pub fn parse_object(text: &str) -> Result<Object, LineSyntaxError> {
        Request::check_size(text).map_err(LineSyntaxError::TooLarge)?;
        match Json::parse(text).map_err(LineSyntaxError::InvalidJson)? {
            Json::Object(fields) => Ok(fields),
            other => Err(LineSyntaxError::NotAnObject {
                excerpt: other.excerpt(),
            }),
        }
    }

    /// The table, if the whole file is one object that pandas wrote for a `DataFrame`.
    pub(super) fn to_pandas_table(
        &self,
        header: &ExpectedHeader,
    ) -> Result<Option<SpooledTable>, FileSyntaxError> {
        if !self.text.first_line.start.starts_with('{') {
            return Ok(None);
        }
        let mut lines = self.lines();
        match (lines.next().transpose()?, lines.next()) {
            (Some((_, Ok(document))), None) => pandas::to_table(&document, header),
            _ => Ok(None),
        }
    }

    pub(super) fn lines(&self) -> LineStream<'_, String> {
        // The items of an array or of pretty-printed objects may span lines.
        let first_line = &self.text.first_line.start;
        if first_line.starts_with('[') || first_line == "{" {
            let mut document = DocumentReader::new(&self.text);
            return records::stream(move || document.next_item());
        }
        self.json_lines()
    }

    /// Streams each line that is not empty and does not start with `#`.
    fn json_lines(&self) -> LineStream<'_, String> {
        let mut reader = self.text.reader();
        let line_ending = self.text.line_ending;
        let mut number = 0;
        let mut bytes = Vec::new();
        records::stream(move || {
            loop {
                bytes.clear();
                let length = (&mut reader)
                    .take(MAX_RECORD_BYTES as u64 + 1)
                    .read_until(line_ending, &mut bytes)?;
                if length == 0 {
                    return Ok(None);
                }
                number += 1;
                if length > MAX_RECORD_BYTES && !bytes.ends_with(&[line_ending]) {
                    reader.skip_until(line_ending)?;
                    return Ok(Some((number, Err(LineSyntaxError::TooLong))));
                }
                let line = str::from_utf8(&bytes).expect("the reader gives UTF-8");
                // Concatenating files leaves their byte-order marks at the starts of lines.
                let item = line.trim_start_matches('\u{feff}').trim();
                if !item.is_empty() && !item.starts_with('#') {
                    return Ok(Some((number, Ok(replace_python_numbers(item)))));
                }
            }
        })
    }
}
