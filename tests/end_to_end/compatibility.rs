//! Files that earlier versions stored must still open, and give the same answers as they did then.
//!
//! `tests/fixtures/compatibility` has a folder for each version. Add folders, and never change one.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Asserts that `found` has every value in `recorded`. `found` may have further fields. `place`
/// names the value in a failure's message.
#[track_caller]
fn assert_matches_recording(found: &Value, recorded: &Value, place: &str) {
    match (found, recorded) {
        (Value::Object(found), Value::Object(recorded)) => {
            for (key, value) in recorded {
                let place = format!("{place}.{key}");
                let Some(found) = found.get(key) else {
                    panic!("{place} is gone")
                };
                assert_matches_recording(found, value, &place);
            }
        }
        (Value::Array(found), Value::Array(recorded)) if found.len() == recorded.len() => {
            for (found, recorded) in found.iter().zip(recorded) {
                assert_matches_recording(found, recorded, place);
            }
        }
        // A recorded "*" stands for a value that depends on the machine or the moment.
        (_, Value::String(any)) if any == "*" => {}
        (Value::Number(found), Value::Number(recorded)) => {
            let recorded = recorded.as_f64().unwrap();
            assert_close(
                &[found.as_f64().unwrap()],
                &[recorded],
                1e-3 * recorded.abs().max(1.0),
                place,
            );
        }
        _ => assert_eq!(found, recorded, "{place}"),
    }
}

/// Reads a version's recording, without the one value that describes no stored file: the size of a
/// GGUF file that is yet to be written, which grows with each new key.
fn read_recording(version_folder: &Path) -> Value {
    let mut recorded = read_json(&format!("{}/recorded.json", version_folder.display()));
    if version_folder.ends_with("0.1.0") {
        let commands = recorded["commands"].as_array_mut().unwrap();
        let forecast = commands
            .iter_mut()
            .find(|entry| entry["line"].as_str().unwrap().starts_with("export "))
            .unwrap();
        forecast["result"]["artifacts"][1]["bytes"] = "*".into();
    }
    recorded
}

/// A copy of a version's stored files, beside a cache with the models that made them.
struct StoredFiles(Scratch);

impl StoredFiles {
    fn copy(version_folder: &Path) -> Self {
        let scratch = Scratch::new();
        let copied = Command::new("cp")
            .arg("-R")
            .arg(version_folder.join("."))
            .arg(scratch.path(""))
            .status();
        assert!(copied.unwrap().success());
        scratch.cache("llama", "example/tiny");
        scratch.cache("qwen3_5", "example/qwen");
        scratch.cache("tokens/qwen3_5", "example/qwen");
        scratch.cache("llama", "example/llama3");
        scratch.cache("tokens/llama3", "example/llama3");
        Self(scratch)
    }

    /// The files of a stock Qwen3.5 and of a Llama 3, whose default tokens have changed since.
    fn with_earlier_tokens() -> Self {
        Self::copy(Path::new(&fixture("compatibility/0.1.0-tokens")))
    }

    fn command(&self, line: &str) -> Command {
        let mut command = fulmen(&line.split(' ').collect::<Vec<_>>());
        command
            .current_dir(self.0.path(""))
            .env("HF_HOME", self.0.path(""));
        command
    }

    /// The tokens of the stored request's prompt, given the flags of `decide`.
    fn token_ids(&self, flags: &str) -> Value {
        let mut command = self.command(&format!("decide request.json {flags}"));
        result_of(&mut command, "").0["debug"]["late"][0]["token_ids"].take()
    }
}

#[test]
fn every_stored_file_opens_and_every_recorded_answer_holds() {
    let version_folders: Vec<_> = std::fs::read_dir(fixture("compatibility"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!version_folders.is_empty());
    for version_folder in version_folders {
        let stored = StoredFiles::copy(&version_folder);
        let recorded = read_recording(&version_folder);
        let command = |line: &Value| stored.command(line.as_str().unwrap());
        for entry in recorded["commands"].as_array().unwrap() {
            assert_matches_recording(
                &result_of(&mut command(&entry["line"]), "").0,
                &entry["result"],
                &entry["line"].to_string(),
            );
        }
        let server = Server::spawn(&mut command(&recorded["server"]));
        for call in recorded["calls"].as_array().unwrap() {
            let route = call["route"].as_str().unwrap();
            let body = call.get("body").map(Value::to_string);
            let (status, response) = server.send(route, body.as_ref().map(String::as_bytes));
            assert_eq!(call["status"], status, "{route}");
            assert_matches_recording(&response, &call["response"], route);
        }
    }
}

/// The recording shows that each kind of stored file keeps its tokens. This test shows that those
/// are not the tokens which the models get by themselves.
#[test]
fn earlier_tokens_are_kept_only_for_the_files_that_were_made_with_them() {
    let stored = StoredFiles::with_earlier_tokens();
    for name in ["qwen", "llama3"] {
        let model = format!("--model example/{name}");
        let calibrated = format!("{model} --calibration {name}.json");
        assert_ne!(stored.token_ids(&calibrated), stored.token_ids(&model));
        let mut command = stored.command(&format!("decide request.json {calibrated}"));
        let (_, notices) = result_of(&mut command, "");
        assert!(notices.contains("tokens that Fulmen 0.1.0"), "{notices}");
    }

    // Other weights start afresh, even where an earlier run has left its checkpoint.
    let other = stored.0.copy("qwen3_5", "other");
    crate::weights::edit_tensor(&other, "q_proj", |values| values[0] += 1.0);
    let train = "train --model other --data rows.jsonl --method label-rows --out unfinished";
    result_of(stored.command(train).arg("--overwrite"), "");
    let decision = read_json(&stored.0.path("unfinished/decision.json"));
    assert_eq!(decision["contract"]["split"], Value::Null);
}

#[test]
fn an_earlier_calibration_brings_its_tokens_into_a_folder_and_into_a_release() {
    let stored = StoredFiles::with_earlier_tokens();
    let earlier = stored.token_ids("--model example/qwen --calibration qwen.json");
    stored.0.copy("qwen3_5", "model");
    stored.0.copy("tokens/qwen3_5", "model");
    for line in [
        "export --model model --calibration qwen.json --to F32 --text-only --out release",
        "calibrate --calibration qwen.json --apply model",
    ] {
        result_of(&mut stored.command(line), "");
    }
    assert_eq!(stored.token_ids("--model release"), earlier);
    assert_eq!(stored.token_ids("--model model"), earlier);
}

#[test]
fn a_run_that_was_interrupted_in_training_goes_on_with_its_tokens() {
    let stored = StoredFiles::with_earlier_tokens();
    let scratch = &stored.0;
    std::fs::create_dir(scratch.path("interrupted")).unwrap();
    let checkpoint = scratch.path("interrupted/adapter.training");
    std::fs::rename(scratch.path("unfinished.training"), checkpoint).unwrap();
    let mut command = stored.command("run qwen.toml --out interrupted");
    let (_, notices) = result_of(&mut command, "");
    assert!(!notices.contains("is dropped"), "{notices}");
    assert_eq!(
        stored.token_ids("--model interrupted/release"),
        stored.token_ids("--model example/qwen --calibration qwen.json")
    );
}

#[test]
fn earlier_reads_are_not_merged_with_reads_of_other_tokens() {
    let stored = StoredFiles::with_earlier_tokens();
    for out in ["unfinished.jsonl", "new.jsonl"] {
        let line = format!("read --model example/qwen --data rows.jsonl --out {out}");
        result_of(&mut stored.command(&line), "");
    }
    let mut command = stored.command("eval --reads unfinished.jsonl new.jsonl");
    assert_fails(&mut command, &["contracts"]);
}
