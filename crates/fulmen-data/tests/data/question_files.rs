//! Files of questions: the keys that they may have, and the columns that they name.

use fulmen_data::Dataset;
use serde_json::json;

use crate::support::*;

const TABLE: &str = "Ticket,Group,Customer,text,late\n7,gold,a,x,yes\n8,gold,b,y,no\n";

fn open_with(table: &str, questions: &str) -> Result<Dataset, String> {
    let scratch = Scratch::new();
    let questions = scratch.write("questions.yaml", questions);
    open(&scratch.write("table", table), Some(&questions)).map_err(|error| error.to_string())
}

#[test]
fn a_key_that_would_be_ignored_is_refused_with_a_suggestion() {
    let late = "questions: {late: {type: noul}}\n";
    for (text, cause) in [
        (
            "late: {type: noul, instruction: x}",
            "did you mean instructions?",
        ),
        (
            "late: {type: noul, prompt: x}",
            "did you mean instructions?",
        ),
        ("late: {typ: noul}", "did you mean type?"),
        ("late: {options: [yes, no]}", "did you mean criteria?"),
        (
            "late: {type: noul, criteria: {ture: x}}",
            "did you mean true?",
        ),
        ("question: {late: {type: noul}}", "did you mean questions?"),
        (&format!("{late}answer: {{}}"), "did you mean answers?"),
        (&format!("{late}gruop: a"), "did you mean group?"),
        (
            &format!("{late}answers: {{lat: {{}}}}"),
            "did you mean late?",
        ),
        (
            &format!("{late}answers: {{late: {{leftout: [x]}}}}"),
            "did you mean left_out?",
        ),
        (
            &format!("{late}answers: {{late: checked}}"),
            "answers.late must be an object",
        ),
        (
            &format!("{late}answers: {{late: {{map: [a]}}}}"),
            "an object under map",
        ),
        (
            &format!("{late}answers: {{late: {{map: {{a: maybe}}}}}}"),
            "in answers.late.map",
        ),
        (
            r#"{"late": {"type": "noul", "type": "score"}}"#,
            r#"a key twice: "type""#,
        ),
    ] {
        let error = open_with(TABLE, text).unwrap_err();
        assert!(error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn keys_may_be_in_upper_case() {
    let questions = "State: text\nQuestions: {late: {Type: NOUL, Instructions: Late?}}";
    let dataset = open_with(TABLE, questions).unwrap();
    assert!(dataset.rows[0].request.to_body().unwrap().contains("Late?"));
}

fn ids_groups_and_notices(settings: &str) -> (serde_json::Value, String) {
    let dataset = open_with(
        TABLE,
        &format!("{settings}\nquestions: {{late: {{type: noul}}}}"),
    );
    let dataset = dataset.unwrap();
    let rows = dataset.rows.iter().map(|row| json!([row.id, row.group]));
    (rows.collect(), json!(dataset.notices).to_string())
}

#[test]
fn a_column_that_is_taken_by_its_name_alone_is_announced() {
    let (rows, notices) = ids_groups_and_notices("");
    assert_eq!(rows, json!([["line-2", "gold"], ["line-3", "gold"]]));
    let announcement = "is taken as each row's group, and has 1 different values in 2 rows";
    assert!(notices.contains(announcement), "{notices}");

    let line = json!({"Group": "gold", "text": "x", "late": true});
    let dataset = open_with(&format!("{line}\n{line}\n"), "late: {type: noul}").unwrap();
    assert!(json!(dataset.notices).to_string().contains(announcement));
}

#[test]
fn the_file_may_name_the_columns_of_ids_and_groups() {
    let named = ids_groups_and_notices("id: ticket\ngroup: customer");
    assert_eq!(named, (json!([["7", "a"], ["8", "b"]]), "[]".into()));
    let without = ids_groups_and_notices("group: false");
    assert_eq!(
        without,
        (json!([["line-2", null], ["line-3", null]]), "[]".into())
    );

    let error = open_with(TABLE, "group: client\nquestions: {late: {type: noul}}").unwrap_err();
    assert!(error.contains(r#"no "client""#), "{error}");
}

#[test]
fn a_map_keeps_codes_apart_and_its_numbers_are_indices() {
    let questions = "\
questions:
  code: {criteria: {01: null, 1: null}}
  stars: {type: score, criteria: [1, 2, 3]}
answers:
  code: {map: {007: 01, 7: 1}, left_out: [07]}
  stars: {map: {1: 0, 2: 1, 3: 2}}
";
    let dataset = open_with("text,code,stars\nx,007,1\ny,7,2\nz,07,3.0\n", questions).unwrap();
    let want = json!([
        ["line-2", null, "x", [[1.0, 0.0], [1.0, 0.0, 0.0]]],
        ["line-3", null, "y", [[0.0, 1.0], [0.0, 1.0, 0.0]]],
        ["line-4", null, "z", [[0.0, 0.0, 1.0]]],
    ]);
    assert_eq!(rows_as_json(&dataset), want);
}

#[test]
fn the_shares_of_values_that_map_to_one_option_add_up() {
    let questions = "\
questions: {late: {type: noul}}
answers: {late: {map: {hours: true, days: true, none: false}}}
";
    let dataset = open_with("text,late:hours,late:days,late:none\nx,1,2,1\n", questions).unwrap();
    assert_eq!(dataset.rows[0].golds[0].distribution(2), [0.75, 0.25]);
}
