//! An adapter's or a release's folder holds no fingerprint of a training row, no server's URL and
//! no absolute path, in any byte of any file.

use std::fs;
use std::path::Path;

use fulmen_formats::ImportanceMatrix;
use serde_json::json;

use crate::held_out::trained_count;
use crate::support::*;

/// Asserts that no file under `path` contains any of `secrets`.
fn assert_reveals_none(path: &Path, secrets: &[String]) {
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            assert_reveals_none(&entry.unwrap().path(), secrets);
        }
        return;
    }
    let bytes = fs::read(path).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    for secret in secrets {
        assert!(!text.contains(secret), "{} has {secret}", path.display());
    }
}

/// The fingerprints of the questions in `rows`, and the name of the scratch folder, which any path
/// into that folder contains.
fn secrets_of(scratch: &Scratch, rows: &str) -> Vec<String> {
    let dataset = fulmen_data::Dataset::open(rows.as_ref(), &Default::default()).unwrap();
    let folder = scratch.path("");
    let mut secrets = vec![
        Path::new(&folder)
            .file_name()
            .unwrap()
            .display()
            .to_string(),
    ];
    for row in &dataset.rows {
        let read = row.read(0, fulmen_decision::AttentionMode::Causal, Vec::new());
        secrets.push(read.fingerprint.unwrap());
    }
    secrets
}

fn train(model: &str, rows: &str, out: &str, flags: &[&str]) {
    let mut command = fulmen(&["train", "--model", model, "--data", rows, "--out", out]);
    result_of(command.args(flags), "");
}

#[test]
fn nothing_that_is_trained_calibrated_or_exported_reveals_rows_paths_or_servers() {
    let scratch = Scratch::new();
    let base = scratch.copy("llama", "base");
    scratch.edit("base/config.json", |config| {
        config["_name_or_path"] = json!(base);
    });
    scratch.edit("base/tokenizer_config.json", |config| {
        config["cache_dir"] = json!(format!("{base}/cache"));
        config["tokenizer_file"] = json!(format!("{base}/tokenizer.json"));
    });
    let rows = scratch.write("rows.jsonl", learnable_rows(0..48));
    let held_out = scratch.write("held-out.jsonl", learnable_rows(48..96));
    let adapter = scratch.path("shared/adapter");
    let flags = ["--method", "label-rows", "--learning-rate", "0.01"];
    train(
        &base,
        &rows,
        &adapter,
        &[&flags[..], &["--epochs", "20"]].concat(),
    );
    let few = scratch.write("few.jsonl", learnable_rows(0..2));
    let flags = ["--method", "full", "--validation", &few];
    train(&base, &few, &scratch.path("shared/full"), &flags);

    let server = Server::start(&["serve", "--model", &adapter]);
    let mut command = fulmen(&["calibrate", "--endpoint", &server.url, "--data", &held_out]);
    let calibration = scratch.path("shared/calibration.json");
    command.args(["--always-refit", "--apply", &adapter, "--out", &calibration]);
    result_of(&mut command, "");

    // Fulmen 0.1.0 wrote the URL into a calibration, and llama-imatrix writes its text's path.
    let mut with_url = read_json(&calibration);
    with_url["made_from"]["endpoint"] = json!(server.url);
    with_url["causal"]["noul"] = json!(1.25);
    let with_url = scratch.write("with-url.json", with_url.to_string());
    let file = export(&scratch, &base, "Q4_K_M", &["--calibration-data", &few]);
    let collected = Path::new(&file).with_file_name("imatrix.gguf");
    let mut importance = ImportanceMatrix::open(&collected).unwrap();
    importance.datasets = vec![few.clone()];
    let imatrix = scratch.path("imatrix.gguf");
    importance.save(imatrix.as_ref()).unwrap();

    let gate = scratch.write("gate.jsonl", learnable_rows(46..50));
    let mut command = fulmen(&["export", "--model", &adapter, "--calibration", &with_url]);
    command.args(["--to", "Q4_K_M,FP8,safetensors", "--stock", "--data", &gate]);
    command.args([
        "--imatrix",
        &imatrix,
        "--out",
        &scratch.path("shared/release"),
    ]);
    result_of(&mut command, "");
    assert!(Path::new(&scratch.path("shared/release/imatrix.gguf")).exists());
    let applied = scratch.path("shared/applied");
    run(&[
        "export", "--model", &adapter, "--to", "F32,FP8", "--out", &applied,
    ]);
    for target in [&applied, &adapter] {
        run(&["calibrate", "--calibration", &with_url, "--apply", target]);
    }

    let mut secrets = secrets_of(&scratch, &rows);
    secrets.push(server.url.trim_start_matches("http://").into());
    assert_reveals_none(scratch.path("shared").as_ref(), &secrets);
}

#[test]
fn an_adapter_finds_its_local_base_without_holding_its_path() {
    let scratch = Scratch::new();
    let base = scratch.copy("llama", "models/base");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let adapter = scratch.path("adapter");
    train(&base, &rows, &adapter, &[]);
    let config = read_json(&format!("{adapter}/adapter_config.json"));
    assert_eq!(config["base_model_name_or_path"], "base");
    let expected = logits(&decide(&adapter, &[]));

    // The same training on a copy of the base, which is then deleted, takes nothing away.
    let copy = scratch.copy("llama", "copy/base");
    train(&copy, &rows, &scratch.path("copy/adapter"), &[]);
    fs::remove_dir_all(copy).unwrap();
    let moved = scratch.path("copy/moved");
    fs::rename(&adapter, &moved).unwrap();
    assert_eq!(logits(&decide(&moved, &[])), expected);

    let inspect_elsewhere = || {
        let mut command = fulmen(&["inspect", &moved]);
        command.env("FULMEN_HOME", scratch.path("other-machine"));
        command
    };
    assert_fails(&mut inspect_elsewhere(), &["base model", "--base"]);
    scratch.copy("llama", "copy/base");
    result_of(&mut inspect_elsewhere(), "");
}

#[test]
fn an_adapter_that_holds_its_own_list_works_and_does_not_pass_the_list_on() {
    let scratch = Scratch::new();
    let adapter = scratch.copy("compatibility/0.1.0/run/adapter", "adapter");
    scratch.edit("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!(fixture("llama"));
    });
    let rows = fixture("compatibility/0.1.0/rows.jsonl");
    let listed = read_json(&format!("{adapter}/trained_on.json"))["fingerprints"].take();
    let mut secrets: Vec<String> = serde_json::from_value(listed).unwrap();
    secrets.push(fixture("llama"));

    let release = scratch.path("release");
    run(&[
        "export",
        "--model",
        &adapter,
        "--to",
        "F32,safetensors",
        "--out",
        &release,
    ]);
    let few = scratch.write("few.jsonl", learnable_rows(0..2));
    let continued = scratch.path("continued");
    train(&adapter, &few, &continued, &[]);
    for model in [&release, &continued] {
        assert_reveals_none(model.as_ref(), &secrets);
        assert_eq!(trained_count(&["--model", model], &rows), 72, "{model}");
    }

    train(&fixture("llama"), &few, &adapter, &["--overwrite"]);
    assert_reveals_none(adapter.as_ref(), &secrets);
}

#[test]
fn training_is_refused_if_its_record_cannot_be_kept() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let mut command = fulmen(&["train", "--model", &fixture("llama"), "--data", &rows]);
    command.args(["--out", &scratch.path("adapter")]);
    // No folder can be made inside a file.
    assert_fails(command.env("FULMEN_HOME", &rows), &["set FULMEN_HOME"]);
}
