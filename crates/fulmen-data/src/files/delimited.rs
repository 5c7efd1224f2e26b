//! CSV and TSV as spreadsheets save them.

use fulmen_decision::json::Json;

use super::{Header, Table};

const DELIMITERS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 50;

struct Record<'a> {
    line: usize,
    text: &'a str,
    cells: Vec<String>,
}

/// The delimiter is the one under which some early line is the header.
pub(super) fn read(text: &str, header: &Header) -> Result<Table, String> {
    let header_at = |delimiter| {
        let early = Vec::from_iter(records(text, delimiter, true).take(MAX_TITLE_LINES));
        let filled = |at: usize| {
            early.get(at).map_or(0, |record| {
                record.cells.iter().filter(|cell| !cell.is_empty()).count()
            })
        };
        let fitting =
            (0..early.len()).filter(|&at| filled(at) > 1 && (header.fits)(&early[at].cells));
        // A title may name a column too, but it is narrower than the line below.
        Some((
            fitting.min_by_key(|&at| filled(at) < filled(at + 1))?,
            delimiter,
        ))
    };
    let (title_lines, delimiter) = DELIMITERS
        .into_iter()
        .filter_map(header_at)
        .min()
        .ok_or_else(|| {
            let first =
                Json::String(text.trim_start().lines().next().unwrap_or_default().into()).excerpt();
            format!(
                "it is not JSON, and no line is a header with {}; it starts with {first}",
                header.wanted
            )
        })?;
    // Many programs write TSV without any quoting, so that a quotation mark is only text.
    let is_quoted = delimiter != b'\t' || has_tsv_quoting(text, title_lines);
    let mut records = records(text, delimiter, is_quoted).skip(title_lines);
    let columns = records
        .next()
        .map(|header| header.cells)
        .unwrap_or_default();
    Table::check_columns(&columns)?;
    let width = columns
        .iter()
        .rposition(|column| !column.is_empty())
        .map_or(0, |last| last + 1);

    let rows = records.filter_map(|Record { line, text, cells }| {
        let row = if is_quoted && !is_well_quoted(text, delimiter) {
            Err("a quoted cell does not end at its closing quotation mark; double each mark inside a cell".into())
        } else if cells == columns {
Err("it repeats the header; delete it".into())
} else if cells.len() < width || cells[width..].iter().any(|cell| !cell.is_empty()) {
            let (count, delimiter) = (cells.len(), char::from(delimiter));
            Err(format!("it has {count} cells and the header {width}; quote any cell that holds {delimiter:?}, as a decimal comma may"))
        } else {
            Ok(Table::row(&columns, cells.into_iter().map(|cell| if cell.is_empty() { Json::Null } else { Json::String(cell) }))?)
        };
        Some((line, row))
    });
    Ok(Table {
        rows: rows.collect(),
        title_lines,
    })
}

/// A cell that seems to span lines, each of which is a whole row, comes from two marks that only happen to pair.
fn has_tsv_quoting(text: &str, title_lines: usize) -> bool {
    let widths = Vec::from_iter(
        records(text, b'\t', false)
            .skip(title_lines)
            .map(|record| record.cells.len()),
    );
    let is_regular = widths.iter().all(|&width| width == widths[0]);
    records(text, b'\t', true).all(|record| {
        is_well_quoted(record.text, b'\t')
            && !(is_regular && record.cells.iter().any(|cell| cell.contains('\n')))
    })
}

/// The records that are not empty, with their cells trimmed.
fn records(text: &str, delimiter: u8, is_quoted: bool) -> impl Iterator<Item = Record<'_>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quoting(is_quoted)
        .from_reader(text.as_bytes());
    let (ending, mut cells) = (
        if text.contains('\n') { '\n' } else { '\r' },
        csv::StringRecord::new(),
    );
    let (mut line, mut start) = (1, 0);
    let all = std::iter::from_fn(move || {
        reader
            .read_record(&mut cells)
            .expect("text in memory, with records of any length, reads")
            .then_some(())?;
        let end = reader.position().byte() as usize;
        let whole = &text[std::mem::replace(&mut start, end)..end];
        let own = whole
            .trim_start_matches('\u{feff}')
            .trim_start_matches(['\r', '\n']);
        let first_line = line + whole[..whole.len() - own.len()].matches(ending).count();
        line += whole.matches(ending).count();
        let cells = cells.iter().map(|cell| {
            cell.trim_start_matches('\u{feff}')
                .trim()
                .replace("\r\n", "\n")
        });
        Some(Record {
            line: first_line,
            text: own,
            cells: cells.collect(),
        })
    });
    all.filter(|record| record.cells.iter().any(|cell| !cell.is_empty()))
}

/// The reader forgives a stray mark, and then joins cells or lines without a word.
fn is_well_quoted(record: &str, delimiter: u8) -> bool {
    enum Place {
        Start,
        Plain,
        Quoted,
        AfterMark,
    }

    let end = record
        .trim_end()
        .bytes()
        .try_fold(Place::Start, |place, byte| match (place, byte) {
            (Place::Start | Place::AfterMark, b'"') => Some(Place::Quoted),
            (Place::Quoted, b'"') => Some(Place::AfterMark),
            (Place::Quoted, _) => Some(Place::Quoted),
            _ if byte == delimiter => Some(Place::Start),
            (Place::AfterMark, b' ') => Some(Place::AfterMark),
            (Place::AfterMark, _) => None,
            _ => Some(Place::Plain),
        });
    !matches!(end, None | Some(Place::Quoted))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn table(text: &str) -> Result<Table, String> {
        read(
            text,
            &Header {
                fits: &|columns| columns[0] == "text",
                wanted: String::new(),
            },
        )
    }

    #[test]
    fn lines_are_counted_through_titles_gaps_and_cells_of_several_lines() {
        let table =
            table("Title\r\n\r\ntext;label\r\n\"a\r\nb\";x\r\n;\r\n\r\nc;y;z\r\n\"d;x\r\n\"e;y")
                .unwrap();
        assert_eq!(
            Vec::from_iter(table.rows.iter().map(|(line, row)| (*line, row.is_ok()))),
            [(4, true), (8, false), (9, false)]
        );
        assert_eq!(
            (
                table.title_lines,
                table.rows[0].1.as_ref().unwrap()["text"].as_str()
            ),
            (1, Some("a\nb"))
        );
    }

    #[test]
    fn quotation_marks_are_text_in_a_tsv_that_does_not_quote() {
        let rows = table("text\tlabel\n\"a\tx\n\"b\" c\ty\n").unwrap().rows;
        assert_eq!(
            Vec::from_iter(
                rows.iter()
                    .map(|(_, row)| row.as_ref().unwrap()["text"].as_str().unwrap())
            ),
            ["\"a", "\"b\" c"]
        );
    }

    #[test]
    fn two_stray_marks_in_a_tsv_join_no_rows() {
        assert_eq!(
            table("text\tlabel\n\"oops\tx\nsecond\ty\n5 inch\"\tx\n")
                .unwrap()
                .rows
                .len(),
            3
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn written_cells_read_back(cells in prop::collection::vec(["[aé\"#]([aé\",;\t\n ]{0,4}[a\"])?", "[xy]"], 1..5), at in 0..4usize) {
            let mut writer = csv::WriterBuilder::new().delimiter(DELIMITERS[at]).from_writer(Vec::new());
            writer.write_record(["text", "label"]).unwrap();
            cells.iter().for_each(|row| writer.write_record(row).unwrap());
            let rows = table(&String::from_utf8(writer.into_inner().unwrap()).unwrap()).unwrap().rows;
            let found = rows.into_iter().map(|(_, row)| Vec::from_iter(row.unwrap().into_values()));
            prop_assert!(found.eq(cells.into_iter().map(|row| row.map(Json::String))));
        }

        #[test]
        fn any_text_gives_rows_on_its_own_lines(rest in "[aé\",\r\n\u{feff} ]{0,24}") {
            let text = format!("text,label\n{rest}");
            prop_assert!(table(&text).unwrap().rows.iter().all(|(line, _)| (2..=text.lines().count()).contains(line)));
        }
    }
}
