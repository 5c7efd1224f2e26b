//! Encodings, the layouts of JSON, and files that change while they are streamed.

use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;
use crate::files::file_bytes::BLOCK_BYTES;

fn with_encoding(name: &str) -> FileOptions {
    FileOptions {
        encoding: name.parse().unwrap(),
        ..Default::default()
    }
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn another_encoding_is_refused_until_it_is_named() {
    // Python gives these bytes for "é’" in cp1252.
    let content = b"text,label\na,x\n\xE9\x92,y\n";
    assert_refused(read_bytes("a.csv", content), "line 3 is not UTF-8 text");
    let file = open_bytes("a.csv", content, &with_encoding("windows-1252")).unwrap();
    let lines = read_all(&file).unwrap().lines();
    assert_eq!(lines[1], r#"3 {"text":"é’","label":"y"}"#);
    let other = open_bytes("a.csv", content, &with_encoding("windows-1251")).unwrap();
    assert_ne!(file.sha256, other.sha256);
}

#[test]
fn a_byte_order_mark_overrides_the_named_encoding() {
    let text = "\u{feff}text,label\né,x";
    for content in [text.as_bytes(), &utf16(text)] {
        let file = open_bytes("a.csv", content, &with_encoding("windows-1252")).unwrap();
        let lines = read_all(&file).unwrap().lines();
        assert_eq!(lines, [r#"2 {"text":"é","label":"x"}"#]);
    }
}

#[test]
fn invalid_text_is_never_replaced() {
    let lone_surrogate = [utf16("\u{feff}text,label\n"), vec![0, 0xD8], utf16(",x")].concat();
    assert_refused(
        read_bytes("a.csv", lone_surrogate),
        "line 2 is not UTF-16LE",
    );
    assert_refused(
        read_bytes("a.csv", utf16("text,label")),
        "line 1 is not UTF-8",
    );
    let cut_character = b"text,label\na,\x82";
    let outcome = open_bytes("a.csv", cut_character, &with_encoding("shift_jis"));
    assert_refused(outcome, "line 2 is not Shift_JIS");
}

#[test]
fn the_numbers_that_only_python_writes_are_read_outside_strings() {
    let file = read_bytes(
        "a.jsonl",
        r#"{"a": NaN, "b": " NaN \" NaN", "c": [-Infinity]}"#,
    );
    let expected = r#"1 {"a":null,"b":" NaN \" NaN","c":[-Infinity]}"#;
    assert_eq!(file.unwrap().lines(), [expected]);
}

#[test]
fn wrong_syntax_in_an_array_fails_the_file_at_its_line() {
    for (text, cause) in [
        ("# note\n[{},\n{\"a\":\n x}]", "line 4 is not valid JSON"),
        ("[{}\n{}]", "line 2 is not valid JSON: expected `,` or `]`"),
        ("[{},\n]", "line 2 is not valid JSON: expected a value"),
        ("[{},\n{}", "line 2 is not valid JSON: expected `,` or `]`"),
        ("[{}]\n[{}]", "line 2 is not valid JSON: expected nothing"),
        ("[\n{\"a\": \"b},\n{}]", "line 2 is not valid JSON"),
    ] {
        assert_refused(read_bytes("a.json", text), cause);
    }
}

#[test]
fn a_pipe_can_be_streamed_twice_and_has_the_hash_of_its_content() {
    let content = "text,label\na,x\n";
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("pipe");
    let made = std::process::Command::new("mkfifo").arg(&path).status();
    assert!(made.unwrap().success());
    let file = std::thread::scope(|scope| {
        scope.spawn(|| fs::write(&path, content).unwrap());
        open(&path, &FileOptions::default()).unwrap()
    });
    assert_eq!(file.sha256, fulmen_formats::sha256(content));
    assert_eq!(file.records().count() + file.records().count(), 2);
}

#[test]
fn appended_lines_are_not_seen_and_overwritten_ones_end_the_stream() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("a.jsonl");
    fs::write(&path, "{}\n{}\n").unwrap();
    let file = open(&path, &FileOptions::default()).unwrap();

    let mut log = fs::File::options().append(true).open(&path).unwrap();
    log.write_all(b"{}\n").unwrap();
    assert_eq!(read_all(&file).unwrap().rows.len(), 2);

    fs::write(&path, "{}\n[]\n").unwrap();
    assert_refused(read_all(&file), "changed while it was in use");
    assert_eq!(file.records().count(), 1);
}

#[test]
fn rows_that_cross_blocks_and_chunks_keep_their_cells_and_lines() {
    let count = 3 * BLOCK_BYTES / 30;
    let rows = (0..count).map(|row| format!("\"é\r\n{row}\",ééééééé{row}\r\n"));
    let text = format!("\u{feff}text,label\r\n{}", rows.collect::<String>());
    let expected: Vec<String> = (0..count)
        .map(|row| {
            format!(
                r#"{} {{"text":"é\n{row}","label":"ééééééé{row}"}}"#,
                2 + 2 * row
            )
        })
        .collect();
    assert_eq!(read_bytes("a.csv", &text).unwrap().lines(), expected);
    assert_eq!(read_bytes("a.csv", utf16(&text)).unwrap().lines(), expected);
}

#[test]
fn a_row_that_names_a_column_is_not_taken_for_the_header_above_an_index() {
    let lines = read_bytes("a.csv", ",text,label\n0,a,text\n")
        .unwrap()
        .lines();
    assert_eq!(lines, [r#"2 {"text":"a","label":"text"}"#]);
}

#[test]
fn a_line_that_lacks_cells_is_a_bad_line() {
    let lines = read_bytes("a.csv", "text,label\nTotal\n").unwrap().lines();
    assert!(lines[0].starts_with("2 it has only 1 of the header's 2 cells"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn every_layout_of_json_gives_the_same_items(
        texts in prop::collection::vec(r#"([\[\]{}",\\é\n]|NaN){0,6}"#, 0..4)
    ) {
        let items: Vec<_> = texts.iter().map(|text| json!({text: [text, {"n": 1}]})).collect();
        let lines: Vec<String> = items.iter().map(ToString::to_string).collect();
        let pretty: Vec<String> = items.iter().map(|item| format!("{item:#}")).collect();
        let array = json!(items);
        let layouts = [
            lines.join("\n"),
            pretty.join("\n"),
            format!("{array}"),
            format!("{array:#}"),
        ];
        for layout in layouts {
            let rows = read_bytes("a.json", layout).unwrap().rows.into_iter();
            let found: Vec<_> = rows.map(|(_, row)| json!(row.unwrap())).collect();
            prop_assert_eq!(&found, &items);
        }
    }

    #[test]
    fn an_array_is_accepted_only_if_serde_json_accepts_it(rest in r#"[\[\]{}",:1\\ \n]{0,7}\]"#) {
        let text = format!("[{rest}");
        let reference = serde_json::from_str::<Vec<serde_json::Value>>(&text);
        let found = read_bytes("a.json", &text).map(|file| file.rows.len());
        prop_assert_eq!(found.ok(), reference.map(|items| items.len()).ok());
    }
}
