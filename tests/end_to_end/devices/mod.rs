//! GPUs, several devices, and memory plans.

#[cfg(feature = "cuda")]
mod cuda;
mod kernel_sources;
mod planning;
mod several;
#[cfg(feature = "wgpu")]
mod vulkan;

use serde_json::{Value, json};

use crate::support::*;

/// A request with `debug`, whose record has about `tokens` tokens and differs for each `seed`.
fn sized_request(seed: usize, tokens: usize, question_count: usize) -> Value {
    let mut questions = json!({});
    for index in 0..question_count {
        questions[format!("q{index}")] = json!({
            "instructions": "~".repeat(index),
            "criteria": {"a": null, "b": null},
        });
    }
    // In the tiny vocabularies, each `#` is one token.
    let record = format!("{seed}{}", "#".repeat(tokens));
    json!({"state": record, "questions": questions, "debug": true})
}

/// Trains an adapter on 16 rows, and returns its weights. `flags` are separated by spaces.
fn train_adapter(scratch: &Scratch, architecture: &str, flags: &str) -> Vec<f64> {
    let data = scratch.write("rows.jsonl", learnable_rows(0..16));
    let out = scratch.path(&format!("{architecture} {flags}"));
    let mut command = fulmen(&["train", "--model", &fixture(architecture)]);
    command.args(["--data", &data, "--out", &out]);
    result_of(command.args(flags.split(' ')), "");
    trained_weights(&out)
}
