//! From users' files to a model with new temperatures.

mod applying;
mod fits;
mod imports;
mod reading;
mod rows;
mod scores;
mod simulation;

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

fn lines_of(path: &str) -> Vec<Value> {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn jsonl(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

/// The fixture's reads, each passed through `change`, which may drop it.
fn changed_reads(scratch: &Scratch, change: impl Fn(usize, Value) -> Option<Value>) -> String {
    let mut lines = lines_of(&fixture("reads.jsonl")).into_iter();
    let mut header = lines.next().unwrap();
    let reads: Vec<Value> = lines
        .enumerate()
        .filter_map(|(index, read)| change(index, read))
        .collect();
    header["count"] = json!(reads.len());
    scratch.write("reads.jsonl", jsonl([header].into_iter().chain(reads)))
}

fn calibration_file(scratch: &Scratch, name: &str, causal: Value) -> String {
    scratch.write(
        name,
        json!({"format": "fulmen-calibration", "version": 1, "causal": causal}).to_string(),
    )
}

/// The value under `key` in each entry of a list.
fn column(list: &Value, key: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[key].clone())
        .collect()
}

/// scipy's temperatures for the fixture's reads: choice, noul and score.
fn scipys_temperatures() -> Vec<f64> {
    let temperatures = read_json(&fixture("reads-reference.json"))["temperatures"].take();
    temperatures
        .as_object()
        .unwrap()
        .values()
        .map(|value| value.as_f64().unwrap())
        .collect()
}
