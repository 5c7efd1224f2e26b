//! `fulmen predict`, and the way to it from a user's table: `init --data`, the questions that
//! travel with a model, and its card.

mod answers;
mod cards;
mod from_table;
mod resuming;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// One question of each type.
fn questions() -> Value {
    json!({
        "team": {"instructions": "Which team?", "criteria": {"shipping": null, "billing": null}},
        "angry": {"type": "noul", "instructions": "Is the writer angry?"},
        "urgency": {"type": "score", "criteria": ["low", "medium", "high"]},
    })
}

/// Requests of different lengths as JSON Lines, with the ids `r0`, `r1` and so on.
fn request_lines(count: usize) -> String {
    let line = |index: usize| {
        let state = format!("Parcel {index} is {}late.", "very ".repeat(index % 5));
        let row = json!({"id": format!("r{index}"), "state": state, "questions": questions()});
        format!("{row}\n")
    };
    (0..count).map(line).collect()
}

fn predict(model: &str, data: &str, out: &str) -> Command {
    fulmen(&["predict", "--model", model, "--data", data, "--out", out])
}

/// Runs a command with `--json`, which is then among its arguments.
#[track_caller]
fn succeed(command: &mut Command) -> Value {
    result_of(command, "").0
}

fn read_lines(path: &str) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
    lines.collect()
}

/// The rows of a CSV file, each as an object of texts. The csv crate drops the byte-order mark.
fn read_csv(path: &str) -> Vec<Value> {
    let mut reader = csv::Reader::from_path(path).unwrap();
    let header = reader.headers().unwrap().clone();
    let rows = reader.records().map(|record| {
        let record = record.unwrap();
        header.iter().zip(&record).collect::<Value>()
    });
    rows.collect()
}

fn number_in(cell: &Value) -> f64 {
    cell.as_str().unwrap().parse().unwrap()
}

/// Asserts that `answers` are those that a server gave in `response`.
#[track_caller]
fn assert_same_answers(answers: &Value, response: &Value) {
    let served = response["answers"].as_object().unwrap();
    assert!(
        answers.as_object().unwrap().keys().eq(served.keys()),
        "{answers}"
    );
    for (id, answer) in served {
        assert_close(&shares(&answers[id]), &shares(answer), 1e-6, id);
        for key in ["type", "choice", "orders", "legend", "decision"] {
            assert_eq!(answers[id][key], answer[key], "{id}: {key}");
        }
    }
}

#[track_caller]
fn assert_mentions(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "expected {phrase:?} in: {text}");
}
