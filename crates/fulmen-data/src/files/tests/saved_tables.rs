//! Tables that pandas, `datasets` and spreadsheet libraries saved, against what those read back.

use super::*;
use crate::files::parse_embedded_json;
use crate::files::python::parse_literal;

fn json_fixture(name: &str) -> Json {
    Json::parse(&fs::read_to_string(fixture(name)).unwrap()).unwrap()
}

/// The rows as text, so that the order of their keys and the types of their numbers count too.
fn spelled(file: ReadFile) -> String {
    let rows = file.rows.into_iter();
    let rows = rows.map(|(_, row)| Json::Object(row.unwrap()));
    Json::Array(rows.collect()).spell(JsonStyle::Inline)
}

#[test]
fn every_file_gives_the_cells_that_python_reads() {
    let cells = json_fixture("cells.json");
    for (name, rows) in cells.as_object().unwrap() {
        let expected = rows.spell(JsonStyle::Inline);
        let file = open(&fixture(name), &FileOptions::default()).unwrap();
        for pass in 1..=2 {
            let found = spelled(read_all(&file).unwrap());
            assert_eq!(found, expected, "{name}, pass {pass}");
        }
        if let Ok(bytes) = fs::read(fixture(name)) {
            let found = spelled(read_bytes("unnamed", gzip(bytes)).unwrap());
            assert_eq!(found, expected, "{name}, gzipped");
        }
    }
}

#[test]
fn a_nested_cell_of_a_csv_file_is_parsed_as_python_parses_it() {
    let (_, row) = read(&fixture("nested.csv")).unwrap().rows.remove(0);
    let cell = parse_embedded_json(row.unwrap()["nested"].clone());
    assert_eq!(cell, json_fixture("nested-cell.json"));
}

#[test]
fn the_values_of_numpy_are_parsed_and_other_text_is_not() {
    let literal = "{'p': np.float64(0.5), 'y': np.True_, 'a': array([1., nan], dtype=float32)}";
    let expected = Json::parse(r#"{"p": 0.5, "y": true, "a": [1.0, null]}"#).unwrap();
    assert_eq!(parse_literal(literal), Some(expected));
    let too_deep = "[".repeat(100_000);
    for text in [
        "[urgent] late",
        "[1 2]",
        "{'a'}",
        "['a'] b",
        "['a",
        "[,]",
        &too_deep,
    ] {
        assert_eq!(parse_literal(text), None);
    }
}

#[test]
fn a_class_that_has_no_name_is_a_bad_line() {
    let lines = read(&fixture("unknown-class.parquet")).unwrap().lines();
    assert!(lines[1].starts_with("2 column \"label\": 2 is none of its 2 classes"));
    assert_eq!(lines[2], r#"3 {"text":"c","label":"no"}"#);
}

#[test]
fn a_folder_must_hold_exactly_one_dataset() {
    assert_refused(read(&fixture("splits")), r#"splits ["train", "test"]"#);
    assert_refused(read(&fixture("")), "name a file in it");
}

#[test]
fn the_only_visible_sheet_with_a_header_is_read_and_named() {
    let file = read(&fixture("laid-out.xlsx")).unwrap();
    // The title, an empty row and the header are above the row.
    assert_eq!(file.rows[0].0, 4);
    assert!(file.notices[0].ends_with("reading its sheet \"Tickets\""));
}

#[test]
fn one_of_several_sheets_must_be_named_and_decides_the_hash() {
    let path = fixture("two-sheets.xlsx");
    let open_sheet = |name: &str| {
        let options = FileOptions {
            sheet: Some(name.to_owned()),
            ..Default::default()
        };
        open(&path, &options)
    };
    assert_refused(read(&path), r#"sheets ["Train", "Test"]"#);
    assert_refused(open_sheet("Tst"), "no sheet \"Tst\"");
    let test = open_sheet("test").unwrap();
    let lines = read_all(&test).unwrap().lines();
    assert_eq!(lines[0], r#"2 {"text":"Test","label":"a"}"#);
    assert_ne!(test.sha256, open_sheet("Train").unwrap().sha256);
}

#[test]
fn a_single_row_is_not_taken_for_a_table_of_pandas() {
    let row = r#"{"text":{"q":"a"},"questions":{"q":{"type":"noul"}},"labels":{"q":true}}"#;
    assert_eq!(
        read_bytes("a.json", row).unwrap().lines(),
        [format!("1 {row}")]
    );
}
