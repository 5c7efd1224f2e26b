//! Reads CSV and TSV files as spreadsheets save them, with any usual delimiter and with title lines
//! above the header.

use std::io::{self, Read};
use std::mem;

use fulmen_decision::json::{Json, Object};

use super::error::{FileSyntaxError, LineSyntaxError};
use super::file_bytes::BLOCK_BYTES;
use super::limits::{MAX_COLUMNS, MAX_RECORD_BYTES};
use super::records::{self, LineStream};
use super::table::{Columns, ExpectedHeader, Table, tidy_text};
use super::text::{TextFile, TextReader, count_lines};

const DELIMITERS: [u8; 4] = *b",;\t|";

pub(super) struct DelimitedTable {
    text: TextFile,
    delimiter: u8,
    uses_quoting: bool,
    /// The number of non-empty lines above the header.
    pub title_lines: usize,
    header: Vec<String>,
    /// The number of the header's cells, without the unnamed ones at its end.
    width: usize,
    columns: Columns,
}

impl DelimitedTable {
    /// Finds the header. The delimiter is the one that gives the earliest matching header.
    pub fn open(text: TextFile, expected: &ExpectedHeader) -> Result<Self, FileSyntaxError> {
        let (title_lines, delimiter) = find_header(&text, expected)?;
        // Many programs write TSV without any quoting, so that a quotation mark is ordinary text.
        let uses_quoting = text.has_quotation_marks
            && (delimiter != b'\t' || has_tsv_quoting(&text, title_lines)?);
        let header = CsvRows::new(&text, delimiter, uses_quoting)
            .nth(title_lines)
            .transpose()?
            .map(|csv_row| csv_row.cells)
            .unwrap_or_default();
        let last_named = header.iter().rposition(|column| !column.is_empty());
        Ok(Self {
            text,
            delimiter,
            uses_quoting,
            title_lines,
            width: last_named.map_or(0, |last| last + 1),
            columns: Columns::new(&header)?,
            header,
        })
    }

    /// Returns `None` if all cells in named columns are empty.
    fn to_row(&self, csv_row: CsvRow) -> Result<Option<Object>, LineSyntaxError> {
        let mut cells = csv_row.cells;
        if self.uses_quoting && !csv_row.is_well_quoted {
            return Err(LineSyntaxError::BadQuoting);
        }
        if cells == self.header {
            return Err(LineSyntaxError::RepeatedHeader);
        }
        if cells.len() < self.width {
            return Err(LineSyntaxError::TooFewCells {
                found: cells.len(),
                expected: self.width,
            });
        }
        if cells.len() > MAX_COLUMNS || cells[self.width..].iter().any(|cell| !cell.is_empty()) {
            return Err(LineSyntaxError::TooManyCells {
                found: csv_row.cell_count,
                expected: self.width,
                delimiter: char::from(self.delimiter),
            });
        }
        let positions = self.columns.positions().iter();
        let named_cells = positions.map(|&position| Json::String(mem::take(&mut cells[position])));
        Ok(self.columns.row(named_cells))
    }
}

impl Table for DelimitedTable {
    fn columns(&self) -> &Columns {
        &self.columns
    }

    fn rows(&self) -> LineStream<'_, Object> {
        let mut csv_rows = CsvRows::new(&self.text, self.delimiter, self.uses_quoting).enumerate();
        records::stream(move || {
            for (index, csv_row) in &mut csv_rows {
                let csv_row = csv_row?;
                let line = csv_row.line;
                if index > self.title_lines
                    && let Some(row) = self.to_row(csv_row).transpose()
                {
                    return Ok(Some((line, row)));
                }
            }
            Ok(None)
        })
    }
}

/// The header's index among the rows, and its delimiter.
fn find_header(text: &TextFile, expected: &ExpectedHeader) -> Result<(usize, u8), FileSyntaxError> {
    // A wrong delimiter can make any row seem too long or too wide, so that is the error only if
    // no delimiter gives a header.
    let mut failure = None;
    let mut headers = Vec::new();
    for delimiter in DELIMITERS {
        let rows = CsvRows::new(text, delimiter, true).map_while(|csv_row| match csv_row {
            Ok(csv_row) => {
                if csv_row.cell_count > MAX_COLUMNS {
                    failure = Some(FileSyntaxError::TooManyColumns);
                }
                Some(csv_row.cells)
            }
            Err(error) => {
                failure = Some(error);
                None
            }
        });
        headers.extend(expected.find(rows).map(|index| (index, delimiter)));
    }
    headers.into_iter().min().ok_or_else(|| {
        failure.unwrap_or_else(|| FileSyntaxError::NoHeader {
            expected: expected.columns.clone(),
            excerpt: Json::String(text.first_line.start.clone()).excerpt(),
        })
    })
}

/// Whether quotation marks in a TSV file quote its cells.
///
/// They do not if any row is badly quoted. Nor do they if a cell seems to span lines although
/// every line is a complete row, because two stray marks have then paired up by chance.
fn has_tsv_quoting(text: &TextFile, title_lines: usize) -> Result<bool, FileSyntaxError> {
    let mut spans_lines = false;
    for csv_row in CsvRows::new(text, b'\t', true) {
        match csv_row {
            Ok(csv_row) if csv_row.is_well_quoted => {
                spans_lines |= csv_row.cells.iter().any(|cell| cell.contains('\n'));
            }
            Ok(_) | Err(FileSyntaxError::RecordTooLong { .. }) => return Ok(false),
            Err(error) => return Err(error),
        }
    }
    if !spans_lines {
        return Ok(true);
    }
    let mut header_width = None;
    for csv_row in CsvRows::new(text, b'\t', false).skip(title_lines) {
        let width = csv_row?.cell_count;
        if *header_width.get_or_insert(width) != width {
            return Ok(true);
        }
    }
    // With a single column, any line at all is a complete row.
    Ok(header_width == Some(1))
}

/// One row of a delimited file, which the csv crate calls a `StringRecord`. Quoted cells can make a
/// row span several lines.
struct CsvRow {
    /// The number of the row's first line.
    line: usize,
    is_well_quoted: bool,
    /// The trimmed cells, up to one more than a table may have.
    cells: Vec<String>,
    cell_count: usize,
}

/// Iterates over the rows that are not empty.
struct CsvRows {
    reader: csv::Reader<RecordingReader>,
    buffer: csv::StringRecord,
    delimiter: u8,
    line_ending: u8,
    /// The line and the byte at which the last row ended.
    line: usize,
    offset: u64,
}

impl CsvRows {
    fn new(text: &TextFile, delimiter: u8, uses_quoting: bool) -> Self {
        let source = RecordingReader {
            source: text.reader(),
            recorded: Vec::new(),
            taken: 0,
            is_cut: false,
        };
        let reader = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .quoting(uses_quoting)
            .buffer_capacity(BLOCK_BYTES)
            .from_reader(source);
        Self {
            reader,
            buffer: csv::StringRecord::new(),
            delimiter,
            line_ending: text.line_ending,
            line: 1,
            offset: 0,
        }
    }

    fn read_row(&mut self) -> Result<Option<CsvRow>, FileSyntaxError> {
        let has_row = self.reader.read_record(&mut self.buffer);
        // The check comes first, because the text was cut at any byte, or among blank lines.
        if self.reader.get_ref().is_cut {
            return Err(FileSyntaxError::RecordTooLong { line: self.line });
        }
        if !has_row.map_err(io::Error::from)? {
            return Ok(None);
        }
        let end = self.reader.position().byte();
        let consumed = self
            .reader
            .get_mut()
            .take_text((end - self.offset) as usize);
        self.offset = end;

        // The consumed text starts with any blank lines that the reader skipped.
        let after_mark = consumed.strip_prefix("\u{feff}".as_bytes());
        let unmarked = after_mark.unwrap_or(consumed);
        let blank_bytes = unmarked.iter().take_while(|byte| b"\r\n".contains(byte));
        let (blank_lines, row_text) = unmarked.split_at(blank_bytes.count());
        let line = self.line + count_lines(blank_lines, self.line_ending);
        self.line = line + count_lines(row_text, self.line_ending);
        if consumed.len() > MAX_RECORD_BYTES {
            return Err(FileSyntaxError::RecordTooLong { line });
        }
        let cells = self.buffer.iter().take(MAX_COLUMNS + 1).map(tidy_text);
        Ok(Some(CsvRow {
            line,
            is_well_quoted: is_well_quoted(row_text, self.delimiter),
            cells: cells.collect(),
            cell_count: self.buffer.len(),
        }))
    }
}

impl Iterator for CsvRows {
    type Item = Result<CsvRow, FileSyntaxError>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            match self.read_row() {
                Ok(Some(csv_row)) if csv_row.cells.iter().all(String::is_empty) => {}
                outcome => return outcome.transpose(),
            }
        }
    }
}

/// Keeps the text that it passes to the csv crate, which does not give a row's own text.
struct RecordingReader {
    source: TextReader,
    recorded: Vec<u8>,
    /// How much of `recorded` belongs to earlier rows.
    taken: usize,
    /// Whether the text was ended early, because a row is too long.
    is_cut: bool,
}

impl RecordingReader {
    fn take_text(&mut self, length: usize) -> &[u8] {
        self.taken += length;
        &self.recorded[self.taken - length..self.taken]
    }
}

impl Read for RecordingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.recorded.drain(..mem::take(&mut self.taken));
        // The csv crate has no limit on a row, and asks for more only in the middle of one.
        if self.recorded.len() > MAX_RECORD_BYTES {
            self.is_cut = true;
            return Ok(0);
        }
        let count = self.source.read(buffer)?;
        self.recorded.extend_from_slice(&buffer[..count]);
        Ok(count)
    }
}

/// Whether every quoted cell of a row ends at its closing quotation mark. The csv crate accepts
/// a stray mark, and then silently joins cells or lines.
fn is_well_quoted(csv_row: &[u8], delimiter: u8) -> bool {
    enum QuoteState {
        CellStart,
        Unquoted,
        Quoted,
        /// After a mark that either closes the cell or is the first half of an escaped mark.
        AfterQuote,
    }

    if !csv_row.contains(&b'"') {
        return true;
    }
    let mut state = QuoteState::CellStart;
    for &byte in csv_row.trim_ascii_end() {
        state = match (state, byte) {
            (QuoteState::CellStart | QuoteState::AfterQuote, b'"') => QuoteState::Quoted,
            (QuoteState::Quoted, b'"') => QuoteState::AfterQuote,
            (QuoteState::Quoted, _) => QuoteState::Quoted,
            _ if byte == delimiter => QuoteState::CellStart,
            (QuoteState::AfterQuote, b' ') => QuoteState::AfterQuote,
            (QuoteState::AfterQuote, _) => return false,
            _ => QuoteState::Unquoted,
        };
    }
    !matches!(state, QuoteState::Quoted)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::files::tests::{ReadFile, read_bytes};

    /// Parses a table that has the column `text`.
    fn parse(text: &str) -> ReadFile {
        read_bytes("table.csv", text).unwrap()
    }

    #[test]
    fn line_numbers_count_titles_blank_lines_and_multiline_cells() {
        let table =
            parse("Title\r\n\r\ntext;label\r\n\"a\r\nb\";x\r\n;\r\n\r\nc;y;z\r\n\"d;x\r\n\"e;y");
        let validity_by_line: Vec<_> = table
            .rows
            .iter()
            .map(|(line, row)| (*line, row.is_ok()))
            .collect();
        // Line 3 is the header, and lines 4 and 5 are one row. Lines 6 and 7 are empty. Line 8 has
        // a cell too many, and line 9 opens a quoted cell that ends badly on line 10.
        assert_eq!(validity_by_line, [(4, true), (8, false), (9, false)]);
        assert!(table.notices[0].ends_with("1 lines above the header are taken as a title"));
        let (_, first_row) = &table.rows[0];
        assert_eq!(first_row.as_ref().unwrap()["text"].as_str(), Some("a\nb"));
    }

    #[test]
    fn quotation_marks_are_text_in_a_tsv_that_does_not_quote() {
        let rows = parse("text\tlabel\n\"a\tx\n\"b\" c\ty\n").rows;
        let texts: Vec<&str> = rows
            .iter()
            .map(|(_, row)| row.as_ref().unwrap()["text"].as_str().unwrap())
            .collect();
        assert_eq!(texts, ["\"a", "\"b\" c"]);
    }

    #[test]
    fn two_stray_marks_in_a_tsv_join_no_rows() {
        let table = parse("text\tlabel\n\"oops\tx\nsecond\ty\n5 inch\"\tx\n");
        assert_eq!(table.rows.len(), 3);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn written_cells_read_back(
            written in prop::collection::vec(["[aé\"#]([aé\",;\t\n ]{0,4}[a\"])?", "[xy]"], 1..5),
            delimiter_index in 0..4usize
        ) {
            let mut writer = csv::WriterBuilder::new()
                .delimiter(DELIMITERS[delimiter_index])
                .from_writer(Vec::new());
            writer.write_record(["text", "label"]).unwrap();
            for row in &written {
                writer.write_record(row).unwrap();
            }
            let text = String::from_utf8(writer.into_inner().unwrap()).unwrap();

            let found: Vec<Vec<Json>> = parse(&text)
                .rows
                .into_iter()
                .map(|(_, row)| row.unwrap().into_values().collect())
                .collect();
            let expected: Vec<Vec<Json>> = written
                .into_iter()
                .map(|row| row.into_iter().map(Json::String).collect())
                .collect();
            prop_assert_eq!(found, expected);
        }

        #[test]
        fn line_numbers_lie_inside_the_text(body in "[aé\",\r\n\u{feff} ]{0,24}") {
            let text = format!("text,label\n{body}");
            for (line, _) in parse(&text).rows {
                prop_assert!((2..=text.lines().count()).contains(&line));
            }
        }
    }
}
