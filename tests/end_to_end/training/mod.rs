//! The `train` command.

pub mod against_pytorch;
mod head_start;
mod methods;
mod resuming;
mod steps;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// The command that trains a fixture model on the rows in `data`, into the folder `out`.
fn train_command(model: &str, data: &str, out: &str) -> Command {
    let mut command = fulmen(&["train", "--model", &fixture(model)]);
    command.args(["--data", data, "--out", out]);
    command
}

/// Runs [`train_command`] with further flags, and returns the summary and the notices.
#[track_caller]
fn train(model: &str, data: &str, out: &str, flags: &[&str]) -> (Value, String) {
    result_of(train_command(model, data, out).args(flags), "")
}

/// The events of one kind in the `metrics.jsonl` of a run's folder.
fn logged_events(folder: &str, kind: &str) -> Vec<Value> {
    fs::read_to_string(format!("{folder}/metrics.jsonl"))
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|event| event["event"] == kind)
        .collect()
}

/// The number at a JSON pointer in each event.
fn column(events: &[Value], pointer: &str) -> Vec<f64> {
    events
        .iter()
        .map(|event| event.pointer(pointer).unwrap().as_f64().unwrap())
        .collect()
}

/// The overall negative log-likelihood in a report of scores.
fn overall_nll(scores: &Value) -> f64 {
    scores["overall"]["nll"].as_f64().unwrap()
}

/// The negative log-likelihood of an untrained fixture model on the rows in `data`.
fn untrained_nll(model: &str, data: &str) -> f64 {
    overall_nll(&run(&["eval", "--model", &fixture(model), "--data", data]))
}
