//! Files that are just past a limit, or that are small on disk and huge once they are expanded.

use std::io::{Cursor, Read, Write};
use std::sync::Arc;

use arrow_array::{ArrayRef, NullArray, RecordBatch, StringArray, StructArray};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{IpcWriteOptions, StreamWriter};
use fulmen_decision::json::MAX_DEPTH;
use parquet::arrow::arrow_writer::{ArrowWriter, ArrowWriterOptions};
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

use super::*;
use crate::files::limits::*;

#[test]
fn a_file_past_the_limit_is_refused_before_it_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert_refused(read(file.path()), "over the limit of 4 GiB");
}

/// Gzip data of `count` MiB of one byte. Such files can be joined, so one MiB is packed only once.
fn packed_mebibytes(byte: u8, count: usize) -> Vec<u8> {
    gzip(vec![byte; 1 << 20]).repeat(count)
}

#[test]
fn gzip_data_past_the_limit_is_refused_for_its_size() {
    let packed = packed_mebibytes(b'\n', (MAX_UNPACKED_BYTES >> 20) as usize + 1);
    assert_refused(read_bytes("a.jsonl.gz", packed), "unpacks to over 2 GiB");
}

#[test]
fn a_line_of_json_past_the_limit_is_a_bad_line() {
    let long = packed_mebibytes(b'a', MAX_RECORD_BYTES >> 20);
    let file = read_bytes("a.jsonl", [long, gzip("a\n{}")].concat()).unwrap();
    assert!(file.lines()[0].starts_with("1 it is over the limit of 112 MiB"));
    assert_eq!(file.lines()[1], "2 {}");
}

#[test]
fn a_table_may_be_as_wide_as_a_spreadsheet() {
    let table = |width: usize| {
        let names: String = (1..width).map(|column| format!(",c{column}")).collect();
        read_bytes("a.csv", format!("text{names}\na{}", ",".repeat(width - 1)))
    };
    let (_, row) = table(MAX_COLUMNS).unwrap().rows.remove(0);
    assert_eq!(row.unwrap().len(), MAX_COLUMNS);
    assert_refused(table(MAX_COLUMNS + 1), "over 16384 columns");
}

/// A compressed Arrow stream with the one column `text`.
fn arrow_stream(column: ArrayRef) -> Vec<u8> {
    let batch = RecordBatch::try_from_iter([("text", column)]).unwrap();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD));
    let writer = StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options.unwrap());
    let mut writer = writer.unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

#[test]
fn an_arrow_file_is_measured_before_it_is_unpacked() {
    let nulls = |count: u64| {
        let bytes = arrow_stream(Arc::new(NullArray::new(count as usize)));
        open_bytes("a", bytes, &FileOptions::default())
    };
    assert!(nulls(MAX_ARROW_CELLS).is_ok());
    assert_refused(nulls(MAX_ARROW_CELLS + 1), "over 50000000 cells");

    // The buffer of this text is the last one, and starts with its unpacked size.
    let length: u64 = 123_456;
    let text = StringArray::from(vec!["a".repeat(length as usize)]);
    let mut bytes = arrow_stream(Arc::new(text));
    let start = bytes
        .array_windows()
        .rposition(|window| *window == length.to_le_bytes());
    bytes[start.unwrap()..][..8].copy_from_slice(&(MAX_BATCH_BYTES + 1).to_le_bytes());
    assert_refused(read_bytes("a", bytes), "write it in smaller batches");
}

#[test]
fn a_column_may_nest_as_deep_as_a_row_of_json() {
    // The row itself is one level.
    let nested = |levels: usize| {
        let mut column: ArrayRef = Arc::new(StringArray::from(vec!["a"]));
        for _ in 1..levels {
            column = Arc::new(StructArray::try_from(vec![("a", column)]).unwrap());
        }
        let batch = RecordBatch::try_from_iter([("text", column)]).unwrap();
        let options = ArrowWriterOptions::new().with_skip_arrow_metadata(true);
        let writer = ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options);
        let mut writer = writer.unwrap();
        writer.write(&batch).unwrap();
        read_bytes("a", writer.into_inner().unwrap())
    };
    assert!(nested(MAX_DEPTH).unwrap().rows[0].1.is_ok());
    assert_refused(nested(MAX_DEPTH + 1), "nests deeper than 64 levels");
}

/// The fixture `dates.ods`, with `rows` added below its own.
fn ods_with(rows: &str) -> Vec<u8> {
    let mut original = ZipArchive::new(fs::File::open(fixture("dates.ods")).unwrap()).unwrap();
    let mut copy = ZipWriter::new(Cursor::new(Vec::new()));
    for name in ["mimetype", "META-INF/manifest.xml", "content.xml"] {
        let mut text = String::new();
        original
            .by_name(name)
            .unwrap()
            .read_to_string(&mut text)
            .unwrap();
        let text = text.replace("</table:table>", &format!("{rows}</table:table>"));
        copy.start_file(name, SimpleFileOptions::default()).unwrap();
        copy.write_all(text.as_bytes()).unwrap();
    }
    copy.finish().unwrap().into_inner()
}

#[test]
fn repeats_in_an_open_document_workbook_count_unless_they_are_trailing_and_empty() {
    let rows = |count: usize, cells: &str| {
        format!(
            r#"<table:table-row table:number-rows-repeated="{count}">{cells}</table:table-row>"#
        )
    };
    let text = |text: &str| format!(r#"<table:table-cell office:string-value="{text}"/>"#);
    let empty_cells = r#"<table:table-cell table:number-columns-repeated="1000"/>"#;
    // LibreOffice ends each sheet that has formatted columns like this.
    let padding = rows(1_000_000, empty_cells);
    assert_eq!(read_bytes("a", ods_with(&padding)).unwrap().rows.len(), 1);

    let stray_cell = padding + &rows(1, &format!("{empty_cells}{}", text("x")));
    assert_refused(
        read_bytes("a", ods_with(&stray_cell)),
        "over 10000000 cells",
    );
    let repeated_text = rows(1_000_000, &text(&"x".repeat(1000)));
    assert_refused(read_bytes("a", ods_with(&repeated_text)), "over 512 MiB");
}
