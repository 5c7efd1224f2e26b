//! Writes a table in each format that Fulmen reads.

use std::collections::HashMap;
use std::io::{Cursor, Write};
use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, Float32Array, Int64Array, RecordBatch, StringArray};
use arrow_ipc::writer::{FileWriter, StreamWriter};
use parquet::arrow::ArrowWriter;
use proptest::prelude::*;
use quick_xml::escape::escape;
use serde_json::{Map, Value, json};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::support::gzip;

pub struct Column {
    pub name: &'static str,
    pub cells: Vec<Value>,
    /// The names of its classes, if it is a `ClassLabel`.
    pub classes: Option<Vec<&'static str>>,
}

#[derive(Clone, Copy, Debug)]
enum Encoding {
    Utf8,
    MarkedUtf8,
    MarkedUtf16,
    Windows1252,
}

/// The choices of whoever saves a file.
#[derive(Clone, Debug)]
pub struct Layout {
    encoding: Encoding,
    line_ending: &'static str,
    has_title: bool,
    /// Whether the first column numbers the rows, and has no name.
    has_index: bool,
    is_gzipped: bool,
}

impl Layout {
    pub fn arbitrary() -> impl Strategy<Value = Self> {
        let encodings = vec![
            Encoding::Utf8,
            Encoding::MarkedUtf8,
            Encoding::MarkedUtf16,
            Encoding::Windows1252,
        ];
        let choices = (
            prop::sample::select(encodings),
            prop::sample::select(vec!["\n", "\r\n"]),
            any::<[bool; 3]>(),
        );
        choices.prop_map(
            |(encoding, line_ending, [has_title, has_index, is_gzipped])| Self {
                encoding,
                line_ending,
                has_title,
                has_index,
                is_gzipped,
            },
        )
    }

    /// The encoding that the user has to name.
    pub fn named_encoding(&self) -> &'static str {
        match self.encoding {
            Encoding::Windows1252 => "windows-1252",
            _ => "utf-8",
        }
    }

    fn encode(&self, text: &str) -> Vec<u8> {
        let text = text.replace('\n', self.line_ending);
        let marked = format!("\u{feff}{text}");
        match self.encoding {
            Encoding::Utf8 => text.into_bytes(),
            Encoding::MarkedUtf8 => marked.into_bytes(),
            Encoding::MarkedUtf16 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            Encoding::Windows1252 => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
        }
    }

    /// The rows of a sheet: any title, the header, and the cells.
    fn grid(&self, table: &[Column]) -> Vec<Vec<Value>> {
        let mut grid = vec![
            table
                .iter()
                .map(|column| json!(column.name))
                .collect::<Vec<_>>(),
        ];
        for row in 0..table[0].cells.len() {
            grid.push(
                table
                    .iter()
                    .map(|column| column.cells[row].clone())
                    .collect(),
            );
        }
        if self.has_index {
            for (index, row) in grid.iter_mut().enumerate() {
                row.insert(0, json!(index.checked_sub(1)));
            }
        }
        if self.has_title {
            grid.insert(0, vec![json!("Tickets")]);
        }
        grid
    }
}

/// The name and the content of a file in each format.
pub fn every_file(table: &[Column], layout: &Layout) -> Vec<(&'static str, Vec<u8>)> {
    let grid = layout.grid(table);
    let objects = row_objects(table);
    let lines: String = objects.iter().map(|row| format!("{row}\n")).collect();
    let texts = [
        ("comma.csv", delimited(&grid, b',')),
        ("semicolon.csv", delimited(&grid, b';')),
        ("bar.txt", delimited(&grid, b'|')),
        ("tab.tsv", delimited(&grid, b'\t')),
        ("python.jsonl", lines.replace(":null", ":NaN")),
        ("lines.jsonl", lines),
        ("array.json", format!("{:#}", json!(objects))),
        ("columns.json", pandas_columns(table)),
    ];
    let mut files = vec![("book.xlsx", xlsx(&grid)), ("book.ods", ods(&grid))];
    files.extend(arrow_files(&arrow_batch(table)));
    files.extend(texts.map(|(name, text)| (name, layout.encode(&text))));
    if layout.is_gzipped {
        for (_, content) in &mut files {
            *content = gzip(&content);
        }
    }
    files
}

fn row_objects(table: &[Column]) -> Vec<Value> {
    let object = |row: usize| {
        let cells = table
            .iter()
            .map(|column| (column.name, column.cells[row].clone()));
        cells.collect()
    };
    (0..table[0].cells.len()).map(object).collect()
}

fn pandas_columns(table: &[Column]) -> String {
    let mut frame = Map::new();
    for column in table {
        let index = (0..).map(|row: usize| row.to_string());
        frame.insert(
            column.name.into(),
            index.zip(column.cells.clone()).collect(),
        );
    }
    Value::Object(frame).to_string()
}

fn delimited(grid: &[Vec<Value>], delimiter: u8) -> String {
    let mut writer = csv::WriterBuilder::new()
        .flexible(true)
        .delimiter(delimiter)
        .from_writer(Vec::new());
    for row in grid {
        let cells = row.iter().map(|cell| match cell {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        });
        writer.write_record(cells).unwrap();
    }
    String::from_utf8(writer.into_inner().unwrap()).unwrap()
}

fn arrow_batch(table: &[Column]) -> RecordBatch {
    let columns = table
        .iter()
        .map(|column| (column.name, arrow_array(column)));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut features = Map::new();
    for column in table.iter().filter(|column| column.classes.is_some()) {
        let feature = json!({"_type": "ClassLabel", "names": column.classes});
        features.insert(column.name.into(), feature);
    }
    let info = json!({"info": {"features": features}}).to_string();
    let metadata = HashMap::from([("huggingface".to_owned(), info)]);
    let schema = batch.schema().as_ref().clone().with_metadata(metadata);
    batch.with_schema(Arc::new(schema)).unwrap()
}

fn arrow_array(column: &Column) -> ArrayRef {
    let cells = || column.cells.iter();
    if let Some(classes) = &column.classes {
        let class_of = |cell: &Value| classes.iter().position(|class| cell == class);
        let indices = cells().map(|cell| class_of(cell).map_or(-1, |class| class as i64));
        Arc::new(Int64Array::from_iter_values(indices))
    } else if cells().any(Value::is_boolean) {
        Arc::new(BooleanArray::from_iter(cells().map(Value::as_bool)))
    } else if cells().any(Value::is_f64) {
        let numbers = cells().map(|cell| cell.as_f64().unwrap_or(f64::NAN) as f32);
        Arc::new(Float32Array::from_iter_values(numbers))
    } else if cells().any(Value::is_i64) {
        Arc::new(Int64Array::from_iter(cells().map(Value::as_i64)))
    } else {
        Arc::new(StringArray::from_iter(cells().map(Value::as_str)))
    }
}

fn arrow_files(batch: &RecordBatch) -> [(&'static str, Vec<u8>); 3] {
    let mut parquet = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    parquet.write(batch).unwrap();
    let mut feather = FileWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    feather.write(batch).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    stream.write(batch).unwrap();
    [
        ("table.parquet", parquet.into_inner().unwrap()),
        ("table.feather", feather.into_inner().unwrap()),
        ("table.arrow", stream.into_inner().unwrap()),
    ]
}

/// The XML of a sheet's rows, each in an element called `row_name`.
fn xml_rows(grid: &[Vec<Value>], row_name: &str, cell: fn(&Value) -> String) -> String {
    let row = |cells: &Vec<Value>| {
        let cells: String = cells.iter().map(cell).collect();
        format!("<{row_name}>{cells}</{row_name}>")
    };
    grid.iter().map(row).collect()
}

fn xlsx(grid: &[Vec<Value>]) -> Vec<u8> {
    let rows = xml_rows(grid, "row", |cell| match cell {
        Value::Null => "<c/>".to_owned(),
        Value::Bool(flag) => format!(r#"<c t="b"><v>{}</v></c>"#, u8::from(*flag)),
        Value::String(text) => format!(r#"<c t="inlineStr"><is><t>{}</t></is></c>"#, escape(text)),
        number => format!("<c><v>{number}</v></c>"),
    });
    let link = |kind: &str, target: &str| {
        let kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
        let link = format!(r#"<Relationship Id="a" Type="{kinds}/{kind}" Target="{target}"/>"#);
        format!("<Relationships>{link}</Relationships>")
    };
    let sheets = r#"<workbook><sheets><sheet name="Rows" r:id="a"/></sheets></workbook>"#;
    let sheet = format!("<worksheet><sheetData>{rows}</sheetData></worksheet>");
    zip_archive(&[
        ("[Content_Types].xml", "<Types/>"),
        ("_rels/.rels", &link("officeDocument", "xl/workbook.xml")),
        (
            "xl/_rels/workbook.xml.rels",
            &link("worksheet", "worksheets/a.xml"),
        ),
        ("xl/workbook.xml", sheets),
        ("xl/worksheets/a.xml", &sheet),
    ])
}

fn ods(grid: &[Vec<Value>]) -> Vec<u8> {
    let rows = xml_rows(grid, "table:table-row", |cell| match cell {
        Value::Null => "<table:table-cell/>".to_owned(),
        Value::Bool(flag) => format!(r#"<table:table-cell office:boolean-value="{flag}"/>"#),
        Value::String(text) => {
            let paragraph = format!("<text:p>{}</text:p>", escape(text));
            let start = r#"<table:table-cell office:value-type="string">"#;
            format!("{start}{paragraph}</table:table-cell>")
        }
        number => format!(r#"<table:table-cell office:value="{number}"/>"#),
    });
    let content = format!(r#"<table:table table:name="Rows">{rows}</table:table>"#);
    zip_archive(&[
        ("mimetype", "application/vnd.oasis.opendocument.spreadsheet"),
        ("META-INF/manifest.xml", "<manifest:manifest/>"),
        ("content.xml", &content),
    ])
}

fn zip_archive(entries: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in entries {
        archive
            .start_file(*name, SimpleFileOptions::default())
            .unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}
