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

#[test]
fn every_stored_file_opens_and_every_recorded_answer_holds() {
    let version_folders: Vec<_> = std::fs::read_dir(fixture("compatibility"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!version_folders.is_empty());
    for version_folder in version_folders {
        let scratch = Scratch::new();
        let recorded = read_recording(&version_folder);
        assert!(
            Command::new("cp")
                .arg("-R")
                .arg(version_folder.join("."))
                .arg(scratch.path(""))
                .status()
                .unwrap()
                .success()
        );
        scratch.cache("llama", "example/tiny");
        let command = |line: &Value| {
            let mut command = fulmen(&line.as_str().unwrap().split(' ').collect::<Vec<_>>());
            command
                .current_dir(scratch.path(""))
                .env("HF_HOME", scratch.path(""));
            command
        };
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
