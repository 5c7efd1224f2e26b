//! The commands `read`, `eval`, `calibrate` and `split`: from users' files to new temperatures.
//!
//! A read is one question's label logits with its right answer, which files call `gold`. The
//! fixture `reads.jsonl` has a header and then 300 reads: 100 of choice, 100 of noul (yes/no) and
//! 100 of score, in that order.
//!
//! The yes/no floor in these tests is 0.801, because JevBench counts a yes/no answer only from a
//! confidence of 0.8.

mod answered_question;
mod applying;
mod automation;
mod boards;
mod data_files;
mod endpoints;
mod fits;
mod imports;
mod level_names;
mod pages;
mod questions;
mod reading;
mod reports;
mod rows;
mod scale;
mod scores;
mod several;
mod trained_questions;
mod undoing;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// The JSON result of a command that needs no input and must succeed.
#[track_caller]
fn json_output(command: &mut Command) -> Value {
    let (result, _notices) = result_of(command, "");
    result
}

#[track_caller]
fn assert_mentions(text: &str, phrase: &str) {
    assert!(text.contains(phrase), "expected {phrase:?} in: {text}");
}

/// Checks that two JSON numbers differ by at most `tolerance`.
#[track_caller]
fn assert_number_close(got: &Value, want: &Value, tolerance: f64, case: &str) {
    assert_close(
        &[got.as_f64().unwrap()],
        &[want.as_f64().unwrap()],
        tolerance,
        case,
    );
}

fn read_jsonl(path: &str) -> Vec<Value> {
    fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn to_jsonl(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

/// All logits in a file of reads, concatenated. The first line is the header.
fn stored_logits(path: &str) -> Vec<f64> {
    read_jsonl(path)[1..]
        .iter()
        .flat_map(|read| numbers(&read["logits"]))
        .collect()
}

/// Writes a copy of the fixture's reads, and returns its path. `edit` gets each read with its
/// index, and returns the read to write, or `None` to drop it.
fn write_edited_reads(scratch: &Scratch, edit: impl Fn(usize, Value) -> Option<Value>) -> String {
    let mut lines = read_jsonl(&fixture("reads.jsonl")).into_iter();
    let mut header = lines.next().unwrap();
    let reads: Vec<Value> = lines
        .enumerate()
        .filter_map(|(index, read)| edit(index, read))
        .collect();
    header["count"] = json!(reads.len());
    scratch.write("reads.jsonl", to_jsonl([header].into_iter().chain(reads)))
}

/// Writes a copy of the first `count` of the fixture's reads, and returns its path.
fn write_first_reads(scratch: &Scratch, count: usize) -> String {
    write_edited_reads(scratch, |index, read| (index < count).then_some(read))
}

/// Writes a calibration file with these values for causal attention, and returns its path.
fn write_calibration(scratch: &Scratch, name: &str, causal: Value) -> String {
    let calibration = json!({"format": "fulmen-calibration", "version": 1, "causal": causal});
    scratch.write(name, calibration.to_string())
}

/// The value under `key` in each entry of a list.
fn column(list: &Value, key: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|entry| entry[key].clone())
        .collect()
}

/// The temperature of each fit in a result of `calibrate`.
fn fitted_temperatures(result: &Value) -> Vec<f64> {
    numbers(&column(&result["fits"], "temperature"))
}

/// The temperatures that scipy fitted to the fixture's reads: choice, noul and score.
fn scipy_temperatures() -> Vec<f64> {
    read_json(&fixture("reads-reference.json"))["temperatures"]
        .as_object()
        .unwrap()
        .values()
        .map(|value| value.as_f64().unwrap())
        .collect()
}
