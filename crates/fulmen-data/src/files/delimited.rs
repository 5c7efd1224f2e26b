//! Reads CSV and TSV files as spreadsheets save them, with any usual delimiter and with title lines
//! above the header.

use fulmen_decision::json::Json;

use super::error::{FileSyntaxError, LineSyntaxError};
use super::table::{DataTable, ExpectedHeader};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header is searched for in this many rows from the top.
const MAX_TITLE_LINES: usize = 50;

/// One row of a delimited file, which the csv crate calls a `StringRecord`. Quoted cells can make a
/// row span several lines.
struct CsvRow<'a> {
    /// The number of the row's first line.
    line: usize,
    /// The row's text as the file has it, with its quotation marks.
    text: &'a str,
    cells: Vec<String>,
}

/// Parses delimited text. The delimiter is the one that gives the earliest matching header.
pub(super) fn read(text: &str, header: &ExpectedHeader) -> Result<DataTable, FileSyntaxError> {
    let earliest_header = DELIMITERS
        .into_iter()
        .filter_map(|delimiter| Some((find_header(text, delimiter, header)?, delimiter)))
        .min();
    let Some((title_lines, delimiter)) = earliest_header else {
        let first_line = text.trim_start().lines().next().unwrap_or_default();
        return Err(FileSyntaxError::NoHeader {
            expected: header.columns.clone(),
            excerpt: Json::String(first_line.into()).excerpt(),
        });
    };

    // Many programs write TSV without any quoting, so that a quotation mark is ordinary text.
    let uses_quoting = delimiter != b'\t' || has_tsv_quoting(text, title_lines);
    let mut csv_rows = csv_rows(text, delimiter, uses_quoting).skip(title_lines);
    let columns = csv_rows
        .next()
        .map(|csv_row| csv_row.cells)
        .unwrap_or_default();
    DataTable::check_columns(&columns)?;
    // Unnamed columns at the end of the header do not count.
    let width = columns
        .iter()
        .rposition(|column| !column.is_empty())
        .map_or(0, |last| last + 1);

    let mut rows = Vec::new();
    for CsvRow { line, text, cells } in csv_rows {
        if uses_quoting && !is_well_quoted(text, delimiter) {
            rows.push((line, Err(LineSyntaxError::BadQuoting)));
        } else if cells == columns {
            rows.push((line, Err(LineSyntaxError::RepeatedHeader)));
        } else if cells.len() < width || cells[width..].iter().any(|cell| !cell.is_empty()) {
            let error = LineSyntaxError::WrongCellCount {
                found: cells.len(),
                expected: width,
                delimiter: char::from(delimiter),
            };
            rows.push((line, Err(error)));
        } else if let Some(row) = DataTable::row(&columns, cells.into_iter().map(cell_to_json)) {
            rows.push((line, Ok(row)));
        }
    }
    Ok(DataTable { rows, title_lines })
}

fn cell_to_json(cell: String) -> Json {
    if cell.is_empty() {
        Json::Null
    } else {
        Json::String(cell)
    }
}

/// The index of the header among the rows, if `text` is split at `delimiter`.
fn find_header(text: &str, delimiter: u8, header: &ExpectedHeader) -> Option<usize> {
    let top: Vec<CsvRow> = csv_rows(text, delimiter, true)
        .take(MAX_TITLE_LINES)
        .collect();
    let filled_cells = |index: usize| {
        top.get(index).map_or(0, |csv_row| {
            csv_row.cells.iter().filter(|cell| !cell.is_empty()).count()
        })
    };
    // A title may contain a column's name too, but a title is narrower than the line below it. So
    // the first match that is not narrower wins, and otherwise the first match.
    (0..top.len())
        .filter(|&index| filled_cells(index) > 1 && (header.matches)(&top[index].cells))
        .min_by_key(|&index| filled_cells(index) < filled_cells(index + 1))
}

/// Whether quotation marks in a TSV file quote its cells.
///
/// They do not if any row is badly quoted. Nor do they if a cell seems to span lines although
/// every line is a complete row, because two stray marks have then paired up by chance.
fn has_tsv_quoting(text: &str, title_lines: usize) -> bool {
    let widths: Vec<usize> = csv_rows(text, b'\t', false)
        .skip(title_lines)
        .map(|csv_row| csv_row.cells.len())
        .collect();
    let every_line_is_a_row = widths.iter().all(|&width| width == widths[0]);
    csv_rows(text, b'\t', true).all(|csv_row| {
        let joins_rows =
            every_line_is_a_row && csv_row.cells.iter().any(|cell| cell.contains('\n'));
        is_well_quoted(csv_row.text, b'\t') && !joins_rows
    })
}

/// The rows that are not empty, with their cells trimmed.
fn csv_rows(text: &str, delimiter: u8, uses_quoting: bool) -> impl Iterator<Item = CsvRow<'_>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(uses_quoting)
        .from_reader(text.as_bytes());
    let line_ending = if text.contains('\n') { '\n' } else { '\r' };
    let mut buffer = csv::StringRecord::new();
    let mut line = 1;
    let mut start = 0;
    let all_rows = std::iter::from_fn(move || {
        let has_row = reader
            .read_record(&mut buffer)
            .expect("valid UTF-8 in memory can be read, as rows may have any length");
        if !has_row {
            return None;
        }
        // The consumed text starts with any blank lines that the reader skipped.
        let end = reader.position().byte() as usize;
        let consumed = &text[start..end];
        let row_text = consumed
            .trim_start_matches('\u{feff}')
            .trim_start_matches(['\r', '\n']);
        let skipped = &consumed[..consumed.len() - row_text.len()];
        let first_line = line + skipped.matches(line_ending).count();
        line += consumed.matches(line_ending).count();
        start = end;

        let cells = buffer
            .iter()
            .map(|cell| {
                cell.trim_start_matches('\u{feff}')
                    .trim()
                    .replace("\r\n", "\n")
            })
            .collect();
        Some(CsvRow {
            line: first_line,
            text: row_text,
            cells,
        })
    });
    all_rows.filter(|csv_row| csv_row.cells.iter().any(|cell| !cell.is_empty()))
}

/// Whether every quoted cell of a row ends at its closing quotation mark. The csv crate accepts
/// a stray mark, and then silently joins cells or lines.
fn is_well_quoted(csv_row: &str, delimiter: u8) -> bool {
    enum QuoteState {
        CellStart,
        Unquoted,
        Quoted,
        /// After a mark that either closes the cell or is the first half of an escaped mark.
        AfterQuote,
    }

    let mut state = QuoteState::CellStart;
    for byte in csv_row.trim_end().bytes() {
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
    use crate::files::ExpectedColumns;

    /// Parses a table whose first column is `text`.
    fn parse(text: &str) -> DataTable {
        let header = ExpectedHeader {
            matches: &|columns| columns[0] == "text",
            columns: ExpectedColumns::TextAndLabel,
        };
        read(text, &header).unwrap()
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
        assert_eq!(table.title_lines, 1);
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
