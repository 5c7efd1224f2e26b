//! Labelled rows in CSV, TSV and Parquet, as spreadsheets and other tools save them.

use std::fs;

use serde_json::json;

use crate::support::*;

/// Two rows. The `urgency` of 1.25 is a soft label: 75% for level 1 and 25% for level 2.
const CLEAN_CSV: &str = "\
    id,text,team,angry,urgency\n\
    1,\"Late; \"\"very\"\", café\",ship,true,1.25\n\
    2,\"Two\nlines\",bill,,2\n";

/// The rows of [`CLEAN_CSV`] as a Parquet file.
fn parquet_fixture(compression: &str) -> Vec<u8> {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
    fs::read(format!("{fixtures}/calibration/rows-{compression}.parquet")).unwrap()
}

/// Checks that a file gives the two rows of [`CLEAN_CSV`]. The file's name has no extension, so its
/// format must be detected from its content.
#[track_caller]
fn assert_has_the_clean_rows(table: impl AsRef<[u8]>) {
    let scratch = Scratch::new();
    let questions = scratch.write("questions.json", QUESTIONS);
    let dataset = open(&scratch.write("table", table), Some(&questions)).unwrap();
    let first_answers = json!([[1.0, 0.0], [1.0, 0.0], [0.0, 0.75, 0.25]]);
    let want = json!([
        ["1", null, "Late; \"very\", café", first_answers],
        ["2", null, "Two\nlines", [[0.0, 1.0], [0.0, 0.0, 1.0]]]
    ]);
    assert_eq!(rows_as_json(&dataset), want);
}

#[test]
fn a_clean_csv_file_is_read_plain_or_gzipped() {
    assert_has_the_clean_rows(CLEAN_CSV);
    assert_has_the_clean_rows(gzip(CLEAN_CSV));
}

/// The file has a byte-order mark, a title, empty lines, semicolons, a decimal comma and other
/// casing.
#[test]
fn a_german_spreadsheet_reads_like_the_clean_file() {
    assert_has_the_clean_rows(
        "\u{feff}Tickets, März;;;;\r\n\
         ;;;;\r\n\
         ID;Text;Team;ANGRY;Urgency\r\n\
         1;\"Late; \"\"very\"\", café\";Ship;TRUE;1,25\r\n\
         \r\n\
         ;;;;\r\n\
         2;\"Two\r\nlines\";BILL ;;High\r\n",
    );
}

#[test]
fn utf_16_with_tabs_and_percentages_reads_like_the_clean_file() {
    let text = "\u{feff}id\ttext\tteam\tangry\turgency:1\turgency:2\n\
        1\tLate; \"very\", café\tship\tyes\t75%\t25%\n\
        2\t\"Two\nlines\"\tbill\t\t\t1";
    let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_has_the_clean_rows(bytes);
}

#[test]
fn parquet_reads_like_the_clean_file_with_each_compression() {
    assert_has_the_clean_rows(parquet_fixture("snappy"));
    assert_has_the_clean_rows(parquet_fixture("zstd"));
    assert_has_the_clean_rows(parquet_fixture("gzip"));
}

#[test]
fn damaged_parquet_never_panics_and_any_error_names_the_file() {
    const MAGIC_BYTES: usize = 4;
    let scratch = Scratch::new();
    let questions = scratch.write("questions.json", QUESTIONS);
    let intact = parquet_fixture("snappy");
    for offset in (MAGIC_BYTES..intact.len()).step_by(3) {
        let mut damaged = intact.clone();
        // The mask is arbitrary, and flips every second bit.
        damaged[offset] ^= 0x55;
        if let Err(error) = open(&scratch.write("table", damaged), Some(&questions)) {
            assert!(
                error.to_string().contains("table"),
                "byte {offset}: {error}"
            );
        }
    }
}

#[test]
fn a_table_of_text_and_label_needs_no_file_of_questions() {
    let scratch = Scratch::new();
    let table = scratch.write(
        "laya.csv",
        "Text,Label\nLate.,ship\nFees?,Bill\nFees!,bill\n",
    );
    let dataset = open(&table, None).unwrap();
    let gold_options: Vec<usize> = dataset.rows.iter().map(|row| row.golds[0].option).collect();
    // The inferred options are sorted, `bill` before `ship`, and `Bill` counts as `bill`.
    assert_eq!(gold_options, [1, 0, 0]);
}

/// Checks that opening `table` fails with `cause` in the message.
#[track_caller]
fn assert_refused(table: &str, questions: Option<&str>, cause: &str) {
    let scratch = Scratch::new();
    let table = scratch.write("table.csv", table);
    let questions = questions.map(|text| scratch.write("questions.json", text));
    let error = open(&table, questions.as_deref()).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_number_that_could_be_a_level_or_an_index_is_refused() {
    let digits = r#"{"stars": {"type": "score", "criteria": ["1", "2", "3"]}}"#;
    let numbered = r#"{"stars": {"type": "score", "criteria": ["1. bad", "2-ok", "3"]}}"#;
    assert_refused(
        "text,stars\na,1\n",
        Some(numbered),
        "line 2: question \"stars\": \"1\" could be an index, or count as the level \"1. bad\"",
    );
    assert_refused("text,stars\na,0\n", Some(digits), "could be an index");
    assert_refused("text,stars\na,1.5\n", Some(numbered), "could be an index");
    assert_refused(
        "text,stars:1,stars:2\na,1,1\n",
        Some(digits),
        "could be an index",
    );
}

#[test]
fn a_question_without_a_column_is_named() {
    assert_refused(
        "text,team:ship,angry,urgncy\na,1,no,1\n",
        Some(QUESTIONS),
        "no \"urgency\"",
    );
    assert_refused("text,team\na,ship\n", Some(QUESTIONS), "no \"angry\"");
}

#[test]
fn a_repeated_header_is_refused() {
    assert_refused(
        "text,label\na,x\ntext,label\nb,y\n",
        None,
        "line 3: it repeats the header",
    );
}

#[test]
fn a_column_with_a_question_for_each_row_is_refused() {
    assert_refused(
        "text,question,label\na,b,x\na,c,y\n",
        None,
        "its own question",
    );
}

#[test]
fn a_misspelt_key_in_the_file_of_questions_is_named() {
    let questions = "questions: {q: {type: NOUL}}\nanswers: {q: {colum: q}}";
    assert_refused("text,q\na,yes\n", Some(questions), "\"colum\"");
}

const OPTIONS_DIFFERING_IN_CASE: &str = r#"{"kind": {"criteria": {"US": null, "us": null}}}"#;

#[test]
fn a_label_that_matches_two_options_is_refused() {
    assert_refused(
        "text,kind\na,Us\n",
        Some(OPTIONS_DIFFERING_IN_CASE),
        "could be \"US\" or \"us\"",
    );
}

#[test]
fn columns_whose_names_differ_only_in_case_are_refused() {
    assert_refused(
        "text,kind,Kind\na,us,us\n",
        Some(OPTIONS_DIFFERING_IN_CASE),
        "have the same name",
    );
}

#[test]
fn several_columns_that_could_be_the_record_are_refused() {
    assert_refused(
        "subject,body,kind\na,b,us\n",
        Some(OPTIONS_DIFFERING_IN_CASE),
        "name the record's columns",
    );
}

#[test]
fn a_column_called_state_does_not_displace_the_text() {
    let cause = "both the columns state and text";
    assert_refused("text,state,label\na,CA,x\nb,NY,y\n", None, cause);
    let keyed = r#"{"text": "a", "state": "CA", "labels": {"angry": true}}"#;
    assert_refused(keyed, Some(QUESTIONS), cause);

    let scratch = Scratch::new();
    let table = scratch.write("table.csv", "text,state,q\na,CA,yes\n");
    for questions in [
        "state: text\nquestions: {q: {type: noul}}",
        "state: {criteria: {CA: null, NY: null}}",
    ] {
        let questions = scratch.write("questions.yaml", questions);
        let dataset = open(&table, Some(&questions)).unwrap();
        assert_eq!(dataset.rows[0].request.state.as_str(), Some("a"));
    }
}

/// Opens the table that `tests/oracles/make_periods.py` wrote, with these `settings`.
fn open_periods(settings: &str) -> Result<serde_json::Value, String> {
    let scratch = Scratch::new();
    let questions = format!("{settings}\nquestions: {{late: {{type: noul}}}}");
    let questions = scratch.write("questions.yaml", questions);
    let dataset = open(&saved_table("../periods/periods.parquet"), Some(&questions));
    let rows = dataset.map_err(|error| error.to_string())?.rows;
    Ok(rows.iter().map(|row| json!(row.request.state)).collect())
}

#[test]
fn a_period_is_written_as_pandas_prints_it() {
    let printed = fs::read(saved_table("../periods/printed.json")).unwrap();
    let printed: serde_json::Value = serde_json::from_slice(&printed).unwrap();
    let columns: Vec<&String> = printed[0].as_object().unwrap().keys().collect();
    let settings = format!("state: {}", json!(columns));
    assert_eq!(open_periods(&settings).unwrap(), printed);
}

#[test]
fn a_type_that_cannot_be_spelled_is_refused_only_where_it_is_used() {
    assert_eq!(open_periods("").unwrap(), json!(["a", "b", "c"]));
    for settings in ["state: [text, odd]", "state: '{odd}'", "group: odd"] {
        let error = open_periods(settings).unwrap_err();
        assert!(error.contains("has the type pandas.period"), "{error}");
    }
}

#[test]
fn a_line_with_more_cells_than_the_header_is_refused() {
    // `1,25` is a number with a decimal comma, which splits it into two cells.
    assert_refused(
        "text,team,angry,urgency\na,ship,no,1,25\n",
        Some(QUESTIONS),
        "line 2: it has 5 cells and the header 4",
    );
}

#[test]
fn a_table_whose_questions_are_unknown_is_refused() {
    assert_refused("body,team\na,ship\n", None, "the columns text and label");
}

/// A file that `tests/oracles/make_tables.py` wrote.
fn saved_table(name: &str) -> std::path::PathBuf {
    let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures");
    format!("{fixtures}/tables/{name}").into()
}

#[test]
fn whole_rows_in_a_frame_of_pandas_keep_their_own_questions() {
    for name in ["whole.csv", "whole.json", "whole.parquet", "whole.xlsx"] {
        let dataset = open(&saved_table(name), None).unwrap();
        let mut answers = Vec::new();
        for row in &dataset.rows {
            for (question, gold) in row.request.questions.iter().zip(&row.golds) {
                answers.push(json!([question.id, question.options[gold.option].key]));
            }
        }
        assert_eq!(
            json!(answers),
            json!([["late", "true"], ["team", "bill"]]),
            "{name}"
        );
    }
}

#[test]
fn a_nested_column_that_mixes_the_options_of_its_rows_is_refused() {
    let error = open(&saved_table("mixed-options.parquet"), None).unwrap_err();
    let cause = "lines 1-2: column \"questions\": a nested column cannot tell an option";
    assert!(error.to_string().contains(cause), "{error}");
}

#[test]
fn a_class_label_counts_by_its_name_and_not_by_its_index() {
    let scratch = Scratch::new();
    let questions = scratch.write("questions.yaml", "late: {type: noul}");
    // The classes are `yes` and `no`, and the rows hold 0, 1 and -1.
    let dataset = open(&saved_table("saved"), Some(&questions)).unwrap();
    let want = json!([
        ["line-1", null, "a", [[1.0, 0.0]]],
        ["line-2", null, "b", [[0.0, 1.0]]]
    ]);
    assert_eq!(rows_as_json(&dataset), want);
}

#[test]
fn json_lines_of_text_and_label_need_no_file_of_questions() {
    let scratch = Scratch::new();
    let lines = "{\"text\":\"a\",\"label\":\"y\"}\n{\"text\":\"b\",\"label\":\"x\"}\n";
    let dataset = open(&scratch.write("rows.jsonl", lines), None).unwrap();
    let gold_options: Vec<usize> = dataset.rows.iter().map(|row| row.golds[0].option).collect();
    assert_eq!(gold_options, [1, 0]);
}

#[test]
fn a_column_of_the_type_image_needs_no_mention_unless_the_record_is_named() {
    let scratch = Scratch::new();
    let image_counts = |questions: &str| -> Vec<usize> {
        let questions = scratch.write("questions.yaml", questions);
        let dataset = open(&saved_table("classes.parquet"), Some(&questions)).unwrap();
        dataset
            .rows
            .iter()
            .map(|row| row.request.images.len())
            .collect()
    };
    assert_eq!(image_counts("late: {type: noul}"), [1, 0]);
    assert_eq!(
        image_counts("state: text\nquestions: {late: {type: noul}}"),
        [0, 0]
    );
}
