//! Files that an earlier version stored, and what it answered. Add to `tests/fixtures/compatibility`, and never change it.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

/// Everything that was recorded must still be there; new fields may have joined it.
#[track_caller]
fn assert_holds(found: &Value, recorded: &Value, place: &str) {
    match (found, recorded) {
        (Value::Object(found), Value::Object(recorded)) => {
            for (key, value) in recorded {
                assert_holds(
                    found
                        .get(key)
                        .unwrap_or_else(|| panic!("{place}.{key} is gone")),
                    value,
                    &format!("{place}.{key}"),
                );
            }
        }
        (Value::Array(found), Value::Array(recorded)) if found.len() == recorded.len() => {
            found
                .iter()
                .zip(recorded)
                .for_each(|(found, recorded)| assert_holds(found, recorded, place));
        }
        // It stands for a value that depends on the machine or the moment.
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

#[test]
fn every_stored_file_opens_and_every_recorded_answer_holds() {
    let sets = Vec::from_iter(
        std::fs::read_dir(fixture("compatibility"))
            .unwrap()
            .map(|entry| entry.unwrap().path()),
    );
    assert!(!sets.is_empty());
    for set in sets {
        let (scratch, recorded) = (
            Scratch::new(),
            read_json(&format!("{}/recorded.json", set.display())),
        );
        assert!(
            Command::new("cp")
                .arg("-R")
                .arg(set.join("."))
                .arg(scratch.path(""))
                .status()
                .unwrap()
                .success()
        );
        scratch.cache("llama", "example/tiny");
        let command = |line: &Value| {
            let mut command = fulmen(&Vec::from_iter(line.as_str().unwrap().split(' ')));
            command
                .current_dir(scratch.path(""))
                .env("HF_HOME", scratch.path(""));
            command
        };
        for entry in recorded["commands"].as_array().unwrap() {
            assert_holds(
                &result_of(&mut command(&entry["line"]), "").0,
                &entry["result"],
                &entry["line"].to_string(),
            );
        }
        let server = Server::spawn(&mut command(&recorded["server"]));
        for call in recorded["calls"].as_array().unwrap() {
            let (route, body) = (
                call["route"].as_str().unwrap(),
                call.get("body").map(Value::to_string),
            );
            let (status, response) = server.send(route, body.as_ref().map(String::as_bytes));
            assert_eq!(call["status"], status, "{route}");
            assert_holds(&response, &call["response"], route);
        }
    }
}
