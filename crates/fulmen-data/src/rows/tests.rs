//! Tests of how rows, labels and soft targets are parsed.

use std::path::Path;

use fulmen_decision::json::Json;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::error::RowError;
use super::*;
use crate::files::JsonFile;

fn parse(text: &str) -> Result<Row, RowError> {
    let mut fields = JsonFile::parse_object(text)?;
    let dialect = dialects::translate(&mut fields)?;
    Row::new(1, fields, dialect, Path::new(""), None, true)
}

/// A row with the choice `c`, the yes/no question `n` and the score `s`, followed by `answers`.
fn row_text(answers: &str) -> String {
    let questions = concat!(
        r#"{"c": {"criteria": {"x": null, "2": null}}, "n": {"type": "noul"}, "#,
        r#""s": {"type": "score", "criteria": ["lo", "mid", "hi"]}}"#,
    );
    format!(r#"{{"state": "é", "questions": {questions}, {answers}}}"#)
}

fn parse_golds(answers: &str) -> Result<Vec<Gold>, RowError> {
    parse(&row_text(answers)).map(|row| row.golds)
}

#[test]
fn labels_are_read_in_their_usual_spellings() {
    for labels in [
        r#"{"c": "2", "n": false, "s": 2}"#,
        r#"{"s": "2", "n": "No", "c": 2}"#,
        r#"{"c": 2.0, "n": 0, "s": 2.0}"#,
        r#"{"c": " 2", "n": "FALSE", "s": "Hi"}"#,
    ] {
        let golds = parse_golds(&format!(r#""labels": {labels}"#)).unwrap();
        let options: Vec<usize> = golds.iter().map(|gold| gold.option).collect();
        // `2` is the name of the second option of `c`, and no is the second option of `n`.
        assert_eq!(options, [1, 1, 2]);
    }
}

#[test]
fn targets_are_matched_by_key_and_normalized() {
    let golds = parse_golds(
        r#""labels": {"c": null}, "targets": {"n": {"false": 3, "true": 1}, "s": {"2": 5}}"#,
    );
    let expected = [
        Gold {
            target: Some(vec![0.25, 0.75]),
            ..Gold::hard(1)
        },
        Gold {
            target: Some(vec![0.0, 0.0, 1.0]),
            ..Gold::hard(2)
        },
    ];
    assert_eq!(golds.unwrap(), expected);
}

#[test]
fn bad_answers_name_their_cause() {
    for (answers, cause) in [
        (
            r#""labels": {"c": "y"}"#,
            r#"one of its options, ["x","2"]"#,
        ),
        (r#""labels": {"s": 3}"#, "from 0 to 2"),
        (r#""labels": {"s": 1.5}"#, "from 0 to 2"),
        (r#""labels": {"n": "maybe"}"#, "true or false"),
        (
            r#""labels": {"typo": true}"#,
            "not one of the row's questions",
        ),
        (r#""targets": {"n": {"true": -1}}"#, "a number from 0"),
        (r#""targets": {"n": {"true": 0, "false": 0}}"#, "all zeros"),
        (r#""label": {"n": true}"#, "\"labels\" is missing"),
    ] {
        let message = parse_golds(answers).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn files_are_read_as_windows_tools_save_them() {
    let row = row_text(r#""labels": {"n": true}"#);
    let text = format!("\u{feff}{row}\r\n\r\n{row}");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), utf16] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let data = Dataset::open(file.path(), &RowOptions::default()).unwrap();

        let lines: Vec<usize> = data.rows.iter().map(|row| row.line).collect();
        assert_eq!(lines, [1, 3]);
        assert_eq!(data.rows[0].request.state, Json::String("é".into()));
        // Only `n` has a label, and `c` and `s` have none.
        assert_eq!(data.rows[0].unlabelled, 2);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 1024,
        ..Default::default()
    })]

    #[test]
    fn a_damaged_row_is_an_error_or_a_consistent_row(
        position in 0..200usize,
        replacement in r#"[0-9a-z"{}\[\],:.-]?"#
    ) {
        let intact = row_text(r#""labels": {"c": "x", "s": 1}, "targets": {"n": {"true": 0.5}}"#);
        let mut characters: Vec<char> = intact.chars().collect();
        characters.splice(position..=position, replacement.chars());
        let damaged: String = characters.into_iter().collect();

        if let Ok(row) = parse(&damaged) {
            prop_assert_eq!(row.golds.len(), row.request.questions.len());
            for (gold, question) in row.golds.iter().zip(&row.request.questions) {
                let total: f64 = gold.distribution(question.options.len()).iter().sum();
                prop_assert!((total - 1.0).abs() < 1e-9);
            }
        }
    }
}
