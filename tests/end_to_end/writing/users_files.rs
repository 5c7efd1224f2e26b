//! No command replaces or deletes its own input, or a file that Fulmen did not write.

use std::fs;

use fulmen_formats::sha256;
use serde_json::json;

use super::{command_in, project, succeed, write_calibration, write_recipe};
use crate::support::*;

const EXPORT: &str = "export --model model --no-self-check --overwrite --out out --to";
const SPLIT: &str = "split --overwrite --out out --data";
const TRAIN: &str = "train --model model --data rows.jsonl --overwrite --out out";

/// Asserts that the command `line` fails with `cause`, and leaves `file` as it is.
#[track_caller]
fn assert_spares(scratch: &Scratch, line: &str, file: &str, cause: &str) {
    let before = fs::read(scratch.path(file)).unwrap();
    assert_fails(&mut command_in(scratch, line), &[cause]);
    assert_eq!(fs::read(scratch.path(file)).unwrap(), before, "{line}");
}

#[test]
fn a_users_file_with_an_outputs_name_is_not_replaced() {
    for (line, file) in [
        (&*format!("{EXPORT} Q8_0"), "out/model-Q8_0.gguf"),
        (&format!("{SPLIT} rows.jsonl --shares a=1"), "out/a.jsonl"),
        (TRAIN, "out/adapter_model.safetensors"),
        (TRAIN, "out/metrics.jsonl"),
        (TRAIN, "out.training/metrics.jsonl"),
        (TRAIN, "out.training/state.json"),
        (TRAIN, "out.training/step-1.safetensors"),
    ] {
        let scratch = project();
        scratch.write(file, "{\"mine\": 1}\n");
        assert_spares(&scratch, line, file, "would be lost");
    }
}

#[test]
fn a_users_file_beside_a_release_or_in_a_run_is_not_replaced() {
    let scratch = project();
    succeed(&scratch, &format!("{EXPORT} F16"));
    let file = "out/model-Q8_0.gguf";
    scratch.write(file, "mine");
    assert_spares(&scratch, &format!("{EXPORT} Q8_0"), file, "would be lost");

    write_recipe(&scratch, "calibration = 'rows.jsonl'");
    let ledger = json!({"format": "fulmen-run", "version": 1, "stages": {}});
    scratch.write("run/run.json", ledger.to_string());
    let file = "run/calibration.html";
    scratch.write(file, "mine");
    assert_spares(&scratch, "run recipe.toml --out run", file, "not replaced");
}

#[test]
fn an_input_is_not_replaced() {
    let scratch = project();
    write_calibration(&scratch, "fit.json", 0.8);
    let is_input = "an input of this command";
    assert_spares(
        &scratch,
        "read --reads reads --out ./reads",
        "reads",
        is_input,
    );
    let line = "calibrate --reads reads --calibration fit.json --out fit.json";
    assert_spares(&scratch, line, "fit.json", is_input);

    succeed(&scratch, &format!("{EXPORT} F16"));
    let file = "out/model-F16.gguf";
    let line = format!("{EXPORT} Q8_0 --data rows.jsonl --reference {file}");
    assert_spares(&scratch, &line, file, "holds the model");

    fs::remove_dir_all(scratch.path("out")).unwrap();
    succeed(&scratch, &format!("{SPLIT} rows.jsonl --shares all=1"));
    let line = format!("{SPLIT} out/all.jsonl --shares a=1,b=1");
    assert_spares(&scratch, &line, "out/all.jsonl", is_input);
}

#[test]
fn a_split_replaces_all_of_an_earlier_one_unless_that_was_edited() {
    let scratch = project();
    let part = learnable_rows(0..1);
    // This is version 1 of the listing.
    let listing = json!({
        "format": "fulmen-split",
        "version": 1,
        "parts": {"validation.jsonl": sha256(&part)},
        "images": {"photos/a.png": sha256("image")},
    });
    scratch.write("out/split.json", listing.to_string());
    scratch.write("out/validation.jsonl", part);
    scratch.write("out/photos/a.png", "image");
    scratch.write("out/mine.jsonl", "mine");
    succeed(&scratch, &format!("{SPLIT} rows.jsonl --shares a=1,b=1"));
    let names = || names_in(&scratch.path("out"));
    assert_eq!(names(), ["a.jsonl", "b.jsonl", "mine.jsonl", "split.json"]);
    succeed(&scratch, &format!("{SPLIT} rows.jsonl --shares c=1"));
    assert_eq!(names(), ["c.jsonl", "mine.jsonl", "split.json"]);

    scratch.write("out/c.jsonl", learnable_rows(5..6));
    let line = format!("{SPLIT} rows.jsonl --shares d=1");
    assert_spares(&scratch, &line, "out/c.jsonl", "would be lost");
}
