use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::files::JsonFile;

fn parse(text: &str) -> Result<Row, String> {
    let mut fields = JsonFile::parse(text)?;
    let dialect = dialects::translate(&mut fields)?;
    Row::new(1, fields, dialect, std::path::Path::new(""))
}

fn row(answers: &str) -> String {
    let questions = r#"{"c": {"criteria": {"x": null, "2": null}}, "n": {"type": "noul"}, "s": {"type": "score", "criteria": ["lo", "mid", "hi"]}}"#;
    format!(r#"{{"state": "é", "questions": {questions}, {answers}}}"#)
}

fn golds(answers: &str) -> Result<Vec<Gold>, String> {
    parse(&row(answers)).map(|row| row.golds)
}

#[test]
fn labels_are_read_in_their_usual_spellings() {
    for labels in [
        r#"{"c": "2", "n": false, "s": 2}"#,
        r#"{"s": "2", "n": "No", "c": 2}"#,
        r#"{"c": 2.0, "n": 0, "s": 2.0}"#,
        r#"{"c": " 2", "n": "FALSE", "s": "Hi"}"#,
    ] {
        let options: Vec<_> = golds(&format!(r#""labels": {labels}"#))
            .unwrap()
            .iter()
            .map(|g| g.option)
            .collect();
        assert_eq!(options, [1, 1, 2]);
    }
}

#[test]
fn targets_follow_their_keys_and_sum_to_one() {
    let golds = golds(
        r#""labels": {"c": null}, "targets": {"n": {"false": 3, "true": 1}, "s": {"2": 0.5}}"#,
    );
    let expected = [(1, vec![0.25, 0.75]), (2, vec![0.0, 0.0, 1.0])];
    assert_eq!(
        golds.unwrap(),
        expected.map(|(option, target)| Gold {
            option,
            target: Some(target)
        })
    );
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
        (r#""targets": {"n": {"true": 0}}"#, "all zeros"),
        (r#""label": {"n": true}"#, "\"labels\" is missing"),
    ] {
        let error = golds(answers).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn files_are_read_as_windows_tools_save_them() {
    let good = row(r#""labels": {"n": true}"#);
    let text = format!("\u{feff}{good}\r\n\r\n{good}");
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), utf16] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let data = Dataset::open(file.path(), &RowOptions::default()).unwrap();
        assert_eq!(
            data.rows.iter().map(|row| row.line).collect::<Vec<_>>(),
            [1, 3]
        );
        assert_eq!(
            (&data.rows[0].request.state, data.rows[0].unlabelled),
            (&Json::String("é".into()), 2)
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1024, ..Default::default() })]

    #[test]
    fn a_damaged_row_is_an_error_or_a_consistent_row(at in 0..200usize, patch in r#"[0-9a-z"{}\[\],:.-]?"#) {
        let mut text: Vec<char> = row(r#""labels": {"c": "x", "s": 1}, "targets": {"n": {"true": 0.5}}"#).chars().collect();
        text.splice(at..=at, patch.chars());
        if let Ok(row) = parse(&String::from_iter(text)) {
            prop_assert_eq!(row.golds.len(), row.request.questions.len());
            for (gold, question) in row.golds.iter().zip(&row.request.questions) {
                let total: f64 = gold.distribution(question.options.len()).iter().sum();
                prop_assert!((total - 1.0).abs() < 1e-9);
            }
        }
    }
}
