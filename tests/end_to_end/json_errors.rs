//! Under `--json`, standard output holds one JSON document, also when a command fails.

use serde_json::Value;

use crate::support::*;

/// Runs a command that exits with `code`. Returns its only JSON document and its standard error.
#[track_caller]
fn failure_of(arguments: &[&str], code: i32) -> (Value, String) {
    let output = finish(fulmen(arguments).arg("--json"), "");
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    (serde_json::from_slice(&output.stdout).unwrap(), stderr)
}

#[test]
fn an_error_is_json_with_the_message_of_standard_error() {
    let missing = Scratch::new().path("missing.jsonl");
    let (printed, stderr) = failure_of(&["eval", "--reads", &missing], 1);
    let message = printed["error"]["message"].as_str().unwrap();
    assert!(message.contains("missing.jsonl"), "{message}");
    assert_eq!(stderr, format!("error: {message}\n"));
}

#[test]
fn a_misused_flag_is_json_with_its_suggestion_and_without_the_usage() {
    let (printed, stderr) = failure_of(&["eval", "--modle", "m"], 2);
    let message = printed["error"]["message"].as_str().unwrap();
    assert!(message.starts_with("unexpected argument"), "{message}");
    assert!(message.ends_with("'--model'"), "{message}");
    assert!(stderr.contains("Usage:"), "{stderr}");
}

#[test]
fn a_command_that_fails_after_its_result_prints_only_that() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let release = scratch.path("release");
    let manifest = run(&[
        "export", "--model", &model, "--to", "Q8_0", "--out", &release,
    ]);
    let file = manifest["artifacts"][0]["path"].as_str().unwrap();
    scratch.write(&format!("release/{file}"), "damaged");

    let (printed, stderr) = failure_of(&["verify", &release, "--no-self-check"], 1);
    assert!(printed.get("error").is_none(), "{printed}");
    assert!(stderr.contains("error: "), "{stderr}");
}

#[test]
fn without_the_flag_an_error_leaves_standard_output_empty() {
    let missing = Scratch::new().path("missing.jsonl");
    for flag in ["--reads", "--raeds"] {
        let output = finish(&mut fulmen(&["eval", flag, &missing]), "");
        assert!(!output.status.success());
        assert!(output.stdout.is_empty());
    }
}
