//! Nothing of the user's is lost: not to a kill, to a second writer, or to an overwrite.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod kills;
mod runs;
mod targets;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod tracer;
mod users_files;

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// A scratch folder with the tiny Llama as `model`, rows as `rows.jsonl`, and reads as `reads`.
fn project() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("llama", "model");
    scratch.write("rows.jsonl", learnable_rows(0..2));
    scratch.write("reads", fs::read(fixture("reads.jsonl")).unwrap());
    scratch
}

/// The command with the arguments in `line`, whose paths are relative to `scratch`.
fn command_in(scratch: &Scratch, line: &str) -> Command {
    let mut command = fulmen(&line.split(' ').collect::<Vec<_>>());
    command.current_dir(scratch.path(""));
    command
}

/// Asserts that a command succeeds, and returns its notices.
#[track_caller]
fn succeed(scratch: &Scratch, line: &str) -> String {
    result_of(&mut command_in(scratch, line), "").1
}

/// Writes a calibration whose temperature for yes/no questions is `noul`.
fn write_calibration(scratch: &Scratch, name: &str, noul: f64) {
    let calibration: Value = json!({
        "format": "fulmen-calibration",
        "version": 1,
        "causal": {"choice": 0.75, "noul": noul, "score": 0.65},
    });
    scratch.write(name, calibration.to_string());
}

/// Writes `recipe.toml`, which trains on `rows.jsonl` and ends with `more`.
fn write_recipe(scratch: &Scratch, more: &str) {
    let recipe = format!("model = 'model'\n[data]\ntrain = 'rows.jsonl'\n{more}\n");
    scratch.write("recipe.toml", recipe);
}
