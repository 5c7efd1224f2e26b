//! A model's identity: what it covers, and the pairings that are refused because of it.

mod digests;
mod exports;
mod pairings;
mod resuming;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use fulmen_formats::{Encoding, StoredTensor};
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_tensor, edit_weights, weights_of, write_weights};

const OTHER_BASE: &str = "not the weights that the adapter was trained on";
const OTHER_MODEL: &str = "the calibration was fitted on another model";
const ALLOW: &str = "--allow-other-model";
const RELOAD: &str = "/v1/calibration/reload";

/// Changes one weight of the checkpoint in `folder`.
fn change_a_weight(folder: &str) {
    edit_tensor(folder, "q_proj", |values| values[0] += 1.0);
}

/// Two copies of the tiny Llama with the same name, which differ in one weight.
fn two_models(scratch: &Scratch) -> [String; 2] {
    let models = ["a/model", "b/model"].map(|name| scratch.copy("llama", name));
    change_a_weight(&models[1]);
    models
}

fn change_rope_theta(scratch: &Scratch, folder: &str) {
    scratch.edit(&format!("{folder}/config.json"), |config| {
        config["rope_theta"] = json!(12345.0);
    });
}

/// Reads two rows with `model`, and returns the path of the reads.
fn read(scratch: &Scratch, model: &str, flags: &[&str]) -> String {
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let out = scratch.path(&format!("reads-{}", scratch.entries().len()));
    let mut command = fulmen(&["read", "--model", model, "--data", &rows, "--out", &out]);
    result_of(command.args(flags), "");
    out
}

fn made_from(reads: &str) -> Value {
    let text = fs::read_to_string(reads).unwrap();
    let header: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    header["made_from"].clone()
}

/// The digests of the base model, the adapter and the contract.
fn identity(scratch: &Scratch, model: &str, flags: &[&str]) -> [Value; 3] {
    let made_from = made_from(&read(scratch, model, flags));
    ["base_identity", "adapter_identity", "contract_identity"].map(|key| made_from[key].clone())
}

/// Writes a calibration with the yes/no temperature `noul`, as if it was fitted on `model`.
fn calibration_of(scratch: &Scratch, model: &str, noul: f64) -> String {
    calibration_from(scratch, &read(scratch, model, &[]), noul)
}

/// Writes such a calibration, as if it was fitted on the file `reads`.
fn calibration_from(scratch: &Scratch, reads: &str, noul: f64) -> String {
    let calibration = json!({
        "format": "fulmen-calibration",
        "version": 1,
        "causal": {"choice": 1, "noul": noul, "score": 1},
        "made_from": made_from(reads),
    });
    let name = format!("calibration-{}.json", scratch.entries().len());
    scratch.write(&name, calibration.to_string())
}

fn train(scratch: &Scratch, model: &str, name: &str) -> String {
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let out = scratch.path(name);
    run(&["train", "--model", model, "--data", &rows, "--out", &out]);
    out
}

/// Exports without a self-check, and returns the first artifact's path.
fn export_quickly(scratch: &Scratch, model: &str, target: &str, flags: &[&str]) -> String {
    export(
        scratch,
        model,
        target,
        &[&["--no-self-check"], flags].concat(),
    )
}

/// The command that answers one yes/no question.
fn deciding(scratch: &Scratch, model: &str, flags: &[&str]) -> Command {
    let request = json!({"state": "x", "questions": {"q": {"type": "noul"}}, "debug": true});
    let request = scratch.write("request.json", request.to_string());
    fulmen(&[&["decide", &request, "--model", model], flags].concat())
}

#[track_caller]
fn temperature(scratch: &Scratch, model: &str, flags: &[&str]) -> Value {
    let (response, _) = result_of(&mut deciding(scratch, model, flags), "");
    response["debug"]["q"][0]["temperature"].clone()
}

fn applying(calibration: &str, model: &str) -> Command {
    fulmen(&["calibrate", "--calibration", calibration, "--apply", model])
}

/// Copies the files that version 0.1.0 stored, and returns a maker of commands that run among them.
fn among_old_files(scratch: &Scratch) -> impl Fn(&str) -> Command {
    for folder in [
        "",
        "/run",
        "/run/adapter",
        "/run/release",
        "/unfinished.training",
    ] {
        scratch.copy(
            &format!("compatibility/0.1.0{folder}"),
            &format!(".{folder}"),
        );
    }
    scratch.cache("llama", "example/tiny");
    let folder = scratch.path("");
    move |line| {
        let mut command = fulmen(&line.split(' ').collect::<Vec<_>>());
        command.current_dir(&folder).env("HF_HOME", &folder);
        command
    }
}

/// Writes a calibration with the yes/no temperature 2, which names no model.
fn unnamed_calibration(scratch: &Scratch) -> String {
    let calibration = json!({
        "format": "fulmen-calibration",
        "version": 1,
        "causal": {"choice": 1, "noul": 2, "score": 1},
    });
    scratch.write("unnamed.json", calibration.to_string())
}

fn release_of(artifact: &str) -> &str {
    artifact.rsplit_once('/').unwrap().0
}

fn exporting(scratch: &Scratch, model: &str, target: &str, flags: &[&str]) -> Command {
    let out = scratch.path(&format!("out-{}", scratch.entries().len()));
    let mut command = fulmen(&["export", "--model", model, "--to", target, "--out", &out]);
    command.arg("--no-self-check").args(flags);
    command
}
