//! Labelled rows in JSON, in the formats of other tools. Each format is recognized without a flag.
//!
//! Each test is named after the tool or benchmark whose format it uses; docs/formats/rows.md shows
//! them all. A *gold distribution* is a question's right answer as a probability for each option.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::*;

fn questions() -> Value {
    serde_json::from_str(QUESTIONS).unwrap()
}

/// The questions, each with its answer stored inside it under `key`.
fn questions_with_answers(key: &str) -> Value {
    let mut questions = questions();
    questions["team"][key] = json!("bill");
    questions["angry"][key] = json!(false);
    questions["urgency"][key] = json!(2);
    questions
}

/// The gold distributions of the answers "bill", no, and level 2.
fn one_hot_answers() -> Value {
    json!([[0.0, 1.0], [0.0, 1.0], [0.0, 0.0, 1.0]])
}

/// Checks that a row with `fields` is recognized as `format` and is read as `want`, which is
/// `[id, group, record, distributions]`. The row is tried as JSON Lines, in an array and alone,
/// each plain and gzipped.
#[track_caller]
fn assert_recognized(format: &str, fields: Value, want: Value) {
    let scratch = Scratch::new();
    let mut row = json!({"state": "Late.", "questions": questions()});
    for (key, value) in fields.as_object().unwrap() {
        row[key] = value.clone();
    }
    let layouts = [
        format!("# A comment\n{row}\n"),
        format!("{:#}", json!([row])),
        format!("{row:#}"),
    ];
    for text in layouts {
        for bytes in [text.as_bytes().to_vec(), gzip(&text)] {
            let dataset = open(&scratch.write("rows", bytes), None).unwrap();
            assert_eq!(rows_as_json(&dataset), json!([want]), "{format}");
            let summary = dataset.summary();
            assert!(summary.contains(format), "{summary}");
        }
    }
}

#[test]
fn mlx_decision_rows_are_recognized() {
    let fields = json!({"id": "a", "labels": {"team": "bill", "angry": "false", "urgency": "2"}});
    let want = json!(["a", null, "Late.", one_hot_answers()]);
    assert_recognized("mlx-decision", fields, want);
}

#[test]
fn kev_rows_are_recognized() {
    let mut questions = questions_with_answers("label");
    questions["team"]["target"] = json!({"ship": 1, "bill": 3});
    let fields = json!({"questions": questions, "_meta": {"id": "a", "group_id": "g"}});
    let want = json!([
        "a",
        "g",
        "Late.",
        [[0.25, 0.75], [0.0, 1.0], [0.0, 0.0, 1.0]]
    ]);
    assert_recognized("kev", fields, want);
}

#[test]
fn decider_rows_are_recognized() {
    let by_id = questions_with_answers("answer");
    let list = json!([by_id["team"], by_id["angry"], by_id["urgency"]]);
    let fields = json!({"questions": list, "id": "a"});
    let want = json!(["a", null, "Late.", one_hot_answers()]);
    assert_recognized("decider", fields, want);
}

#[test]
fn decisionformer_rows_with_hard_labels_are_recognized() {
    let gold = json!({"team": "bill", "angry": false, "urgency": 2});
    let fields = json!({"id": "a", "family": "g", "gold": gold});
    let want = json!(["a", "g", "Late.", one_hot_answers()]);
    assert_recognized("decisionformer", fields, want);
}

#[test]
fn decisionformer_rows_with_soft_targets_are_recognized() {
    let fields = json!({
        "id": "a",
        "answers": {"team": "bill"},
        "targets": {"urgency": [1, 1, 2]},
        "teachers": {"team": [1, 1], "angry": 0.25},
    });
    // A teacher is a model whose answers serve as labels. It counts for `angry`, but not for
    // `team`, which has an answer.
    let want = json!([
        "a",
        null,
        "Late.",
        [[0.0, 1.0], [0.25, 0.75], [0.25, 0.25, 0.5]]
    ]);
    assert_recognized("decisionformer", fields, want);
}

#[test]
fn laya_rows_are_recognized() {
    let fields = json!({
        "id": "a",
        "expected": {"angry": "yes", "urgency": 1.25},
        "gold": {"angry": {"probabilities": {"false": 0.75, "true": 0.25}}},
    });
    // `team` has no answer, and is left out. For `angry`, `gold` wins over `expected`.
    let want = json!(["a", null, "Late.", [[0.25, 0.75], [0.0, 0.75, 0.25]]]);
    assert_recognized("laya", fields, want);
}

#[test]
fn decision_index_rows_are_recognized() {
    let fields = json!({
        "id": "c",
        "expected": {"team": "bill", "angry": "no", "urgency": null},
        "_evaluation": {"run_id": "d:c", "catalog_id": 4, "group_id": "c"},
    });
    // The id is the `run_id`, and the group joins the `catalog_id` and the `group_id`.
    let want = json!(["d:c", "4:c", "Late.", [[0.0, 1.0], [0.0, 1.0]]]);
    assert_recognized("Decision Index", fields, want);
}

#[test]
fn jevbench_items_are_recognized() {
    let fields = json!({
        "id": "a",
        "group": "g",
        "questions": null,
        "question": questions()["team"],
        "labels": ["bill", "ship"],
        "expected": "bill",
        "provenance": {"gold_probs": [0.75, 0.25]},
    });
    // `gold_probs` is in the order of `labels`, which is the reverse of the question's options.
    let want = json!(["a", "g", "Late.", [[0.25, 0.75]]]);
    assert_recognized("JevBench", fields, want);
}

#[test]
fn laya_rows_take_their_questions_from_a_task_file() {
    // The option `no` must stay a name, although some YAML parsers read it as `false`.
    const TASK: &str = "\
fields: {body: {}, name: {}}
state: {mail: '{name}: {body}'}
questions:
  team:
    type: choice
    instructions: Who helps {name}?
    options: {ship: {criteria: parcels, signals: x}, no: nobody}
  urgency: {type: score, instructions: When?, levels: {low: later, high: now}}
";
    let scratch = Scratch::new();
    let task = scratch.write("task.yaml", TASK);
    let row = json!({
        "fields": {"body": "Late.", "name": "A"},
        "answers": {"team": "no", "urgency": "high"},
    });
    let dataset = open(&scratch.write("laya.jsonl", row.to_string()), Some(&task)).unwrap();

    assert_eq!(
        rows_as_json(&dataset),
        json!([["line-1", null, {"mail": "A: Late."}, [[0.0, 1.0], [0.0, 1.0]]]])
    );
    let body = dataset.rows[0].request.to_body().unwrap();
    let team = r#""Who helps A?","criteria":{"ship":"parcels","no":"nobody"}"#;
    assert!(body.contains(team), "{body}");
    assert!(body.contains(r#"["later","now"]"#), "{body}");
}

/// Writes three rows beside a `dataset.json`, which maps queue 7 to the team "bill" and leaves out
/// queue 9. Returns the path of the rows.
fn write_rows_beside_dataset_file(scratch: &Scratch, second_queue: &str) -> PathBuf {
    let answers = json!({"team": {"column": "queue", "map": {"7": "bill"}, "left_out": ["9"]}});
    let dataset_file = json!({"format": 1, "questions": questions(), "answers": answers});
    scratch.write("dataset.json", dataset_file.to_string());
    let rows = [
        json!({"state": "x", "values": {"queue": "7"}}),
        json!({"state": "x", "values": {"queue": second_queue}}),
        json!({"state": "x", "labels": {"angry": true}}),
    ];
    scratch.write("train.jsonl", rows.map(|row| row.to_string()).join("\n"))
}

#[test]
fn rows_take_their_questions_from_the_dataset_file_beside_them() {
    let scratch = Scratch::new();
    let rows = write_rows_beside_dataset_file(&scratch, "9");
    assert_eq!(
        rows_as_json(&open(&rows, None).unwrap()),
        json!([
            ["line-1", null, "x", [[0.0, 1.0]]],
            ["line-3", null, "x", [[1.0, 0.0]]]
        ])
    );
}

#[test]
fn a_value_that_the_dataset_file_does_not_list_is_refused() {
    let scratch = Scratch::new();
    let rows = write_rows_beside_dataset_file(&scratch, "8");
    let error = open(&rows, None).unwrap_err().to_string();
    assert!(error.contains("line 2"), "{error}");
    assert!(
        error.contains("neither its map nor its left_out"),
        "{error}"
    );
}
