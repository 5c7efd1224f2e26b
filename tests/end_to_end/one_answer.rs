//! A GGUF file that Fulmen exported answers as its source does, and a release says where
//! llama-server will not.
//!
//! The *decision keys* are the GGUF metadata from which llama-server answers `/v1/systemone`.
//! Fulmen's own keys, which start with `fulmen.`, hold whatever those cannot express.

use std::fs;
use std::path::Path;

use fulmen_formats::gguf::{KeyEditor, Metadata};
use serde_json::{Value, json};

use crate::support::*;

/// Writes a calibration with floors, and with other temperatures for two-way reads.
fn two_way_calibration(scratch: &Scratch) -> String {
    // llama-server has no key for this range of option counts.
    let bands = json!([{"type": "score", "options": [3, 4], "temperature": 5.0}]);
    let calibration = json!({
        "format": "fulmen-calibration",
        "version": 1,
        "causal": {"choice": 2.5, "noul": 20.0, "score": 0.65, "noul_floor": 0.95},
        "bidirectional": {
            "choice": 1.5, "noul": 19.0, "score": 3.0, "noul_floor": 0.99, "bands": bands,
        },
    });
    scratch.write("two-way.json", calibration.to_string())
}

/// A copy of a fixture that is calibrated, is read two-way, and reads choices in both orders.
fn two_way_source(scratch: &Scratch, architecture: &str) -> String {
    let source = scratch.copy(architecture, "source");
    apply(&two_way_calibration(scratch), &source);
    scratch.edit("source/decision.json", |decision| {
        decision["attention_mode"] = json!("bidirectional");
        decision["profile"] = json!({"orders": 2});
    });
    source
}

/// Applies a calibration file to `model`, and returns the notices.
fn apply(calibration: &str, model: &str) -> String {
    let arguments = ["calibrate", "--calibration", calibration, "--apply", model];
    result_of(&mut fulmen(&arguments), "").1
}

pub fn metadata_of(file: &str) -> Metadata {
    KeyEditor::open(Path::new(file)).unwrap().metadata
}

/// Writes a copy of a GGUF file with changed metadata, and returns its path.
pub fn edited_copy(scratch: &Scratch, file: &str, change: impl FnOnce(&mut Metadata)) -> String {
    let editor = KeyEditor::open(Path::new(file)).unwrap();
    let mut metadata = editor.metadata.clone();
    change(&mut metadata);
    let mut bytes = Vec::new();
    editor.write(&metadata, &mut bytes).unwrap();
    scratch.write("edited/model.gguf", bytes)
}

/// A copy of a GGUF file as another tool would have written it, with only the decision keys.
fn without_own_keys(scratch: &Scratch, file: &str) -> String {
    edited_copy(scratch, file, |metadata| {
        metadata.0.retain(|key, _| !key.starts_with("fulmen."));
    })
}

/// Asserts that two `debug` responses have the same prompts, attention mode and answers.
#[track_caller]
fn assert_same_answers(got: &Value, want: &Value) {
    assert_eq!(got["attention_mode"], want["attention_mode"]);
    assert_eq!(got["effort_used"], want["effort_used"]);
    for (id, want_answer) in want["answers"].as_object().unwrap() {
        let got_answer = &got["answers"][id];
        assert_eq!(
            got["debug"][id][0]["token_ids"],
            want["debug"][id][0]["token_ids"]
        );
        assert_close(&shares(got_answer), &shares(want_answer), 1e-4, id);
        if let Some(confidence) = want_answer["confidence"].as_f64() {
            let got_confidence = got_answer["confidence"].as_f64().unwrap();
            assert_close(&[got_confidence], &[confidence], 1e-4, id);
        }
    }
}

#[test]
fn a_gguf_file_has_its_sources_contract_mode_temperatures_floor_and_confidence() {
    for architecture in ["gemma4", "qwen3_5"] {
        let scratch = Scratch::new();
        let source = two_way_source(&scratch, architecture);
        let file = export(&scratch, &source, "F32", &["--text-only"]);

        let two_way = decide(&file, &[]);
        assert_same_answers(&two_way, &decide(&source, &[]));
        assert_eq!(two_way["attention_mode"], "bidirectional");
        assert_eq!(two_way["debug"]["urgency"][0]["temperature"], 5.0);
        assert_eq!(two_way["answers"]["team"]["orders"], 2);
        let floored = top_probability(&two_way["answers"]["late"]);
        assert_close(&[floored], &[0.99], 1e-12, "the floor");

        let one_way = ["--attention-mode", "one-way"];
        assert_same_answers(&decide(&file, &one_way), &decide(&source, &one_way));
    }
}

#[test]
fn another_tools_file_is_read_as_llama_server_reads_it_and_so_is_its_export() {
    let scratch = Scratch::new();
    let source = two_way_source(&scratch, "gemma4");
    let ours = export(&scratch, &source, "F32", &["--text-only"]);
    let theirs = without_own_keys(&scratch, &ours);

    let response = decide(&theirs, &[]);
    assert_eq!(response["attention_mode"], "causal");
    assert_eq!(
        response["debug"]["late"][0]["label_options"],
        json!(["true", "false"])
    );
    assert!(top_probability(&response["answers"]["late"]) < 0.95);
    let score = &response["answers"]["urgency"];
    assert_ne!(score["confidence"], top_probability(score));

    assert_same_answers(&decide(&ours, &["--as-llama-server"]), &response);
    let exported = export(&scratch, &theirs, "F32", &[]);
    assert_same_answers(&decide(&exported, &[]), &response);
    let card = fs::read_to_string(Path::new(&exported).with_file_name("README.md")).unwrap();
    assert!(!card.contains("In llama-server"), "{card}");

    assert_fails(
        fulmen(&["decide", &fixture("request.json"), "--model", &source]).arg("--as-llama-server"),
        &["not a GGUF file with decision keys"],
    );
}

#[test]
fn applying_a_calibration_to_a_gguf_file_changes_only_the_calibrations_keys() {
    let scratch = Scratch::new();
    let source = scratch.copy("qwen3_5", "source");
    let causal = json!({"choice": 2, "noul": 2, "score": 2});
    let plain = json!({"format": "fulmen-calibration", "version": 1, "causal": causal});
    let plain = scratch.write("plain.json", plain.to_string());
    let flags = ["--text-only", "--calibration", &plain];
    let file = export(&scratch, &source, "F32", &flags);
    let card = || fs::read_to_string(Path::new(&file).with_file_name("README.md")).unwrap();
    let exported_bytes = fs::read(&file).unwrap();
    let before = metadata_of(&file);
    assert!(!card().contains("no yes/no floor"));

    let calibration = two_way_calibration(&scratch);
    let notices = apply(&calibration, &file);
    assert!(
        notices.contains("not llama-server, applies: noul_floor, two-way choice"),
        "{notices}"
    );
    assert!(card().contains("no yes/no floor"));
    for (key, value) in &metadata_of(&file).0 {
        let is_calibration = key == "fulmen.calibration" || key.contains(".temperature.");
        assert!(is_calibration || before.0[key] == *value, "{key}");
    }
    apply(&calibration, &source);
    for mode in ["one-way", "two-way"] {
        let flags = ["--attention-mode", mode];
        assert_same_answers(&decide(&file, &flags), &decide(&source, &flags));
    }

    // No value of an earlier calibration stays behind.
    scratch.edit("two-way.json", |file| file["causal"]["image"] = json!(3));
    apply(&calibration, &file);
    apply(&plain, &file);
    assert!(fs::read(&file).unwrap() == exported_bytes);
    assert!(!card().contains("no yes/no floor"));
}

#[test]
fn the_gate_and_the_card_show_llama_servers_reading_where_it_differs() {
    let scratch = Scratch::new();
    let source = two_way_source(&scratch, "gemma4");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    let limits = "export.gates.default = { max_mean_change = 1e-4 }";
    let recipe = scratch.write("recipe.toml", limits);
    let out = scratch.path("out");
    let mut command = fulmen(&["export", "--model", &source, "--recipe", &recipe]);
    command.args(["--to", "F32,safetensors", "--text-only"]);
    let output = finish(command.args(["--data", &rows, "--out", &out]), "");
    assert!(output.status.success(), "{output:?}");
    let table = String::from_utf8(output.stdout).unwrap();
    assert!(table.contains("F32 as llama-server"), "{table}");

    let manifest = read_json(&format!("{out}/manifest.json"));
    let artifact = &manifest["artifacts"][0];
    assert_eq!(artifact["gate"]["same_answers"], 1.0);
    assert_eq!(manifest["artifacts"][1]["gate"].get("llama_server"), None);

    // The figures are those of a file that has nothing but llama-server's keys.
    let measured = &artifact["gate"]["llama_server"];
    let file = format!("{out}/{}", artifact["path"].as_str().unwrap());
    let theirs = without_own_keys(&scratch, &file);
    let scores = &run(&["eval", "--model", &theirs, "--data", &rows])["overall"];
    assert_eq!(measured["accuracy"], scores["accuracy"]);
    assert_eq!(measured["ece"], scores["ece"]);
    assert_ne!(measured["ece"], artifact["gate"]["ece"]);
    // The source's floor is 0.99, and at a temperature of 20 llama-server stays near 0.5.
    let mean_change = measured["mean_change"].as_f64().unwrap();
    assert!(mean_change > 0.4, "{measured}");

    let card = fs::read_to_string(format!("{out}/README.md")).unwrap();
    for text in [
        "## In llama-server",
        "- reading is one-way",
        "- there is no yes/no floor",
        "- a JSON state is spelled compactly",
        "- a score's confidence is its spread",
        "serving settings (orders) do not apply",
        &format!("| {mean_change:.4}, "),
    ] {
        assert!(card.contains(text), "expected {text:?} in: {card}");
    }
}

#[test]
fn a_refit_of_a_two_way_gguf_file_fits_llama_servers_temperatures_too() {
    let scratch = Scratch::new();
    let source = two_way_source(&scratch, "qwen3_5");
    // No temperature can be fitted to a model that is no better than chance.
    let adapter = scratch.path("adapter");
    let train = scratch.write("train.jsonl", learnable_rows(0..96));
    let rows = scratch.write("rows.jsonl", learnable_rows(96..144));
    let mut command = fulmen(&["train", "--model", &source, "--data", &train]);
    command.args(["--two-way", "0.5"]);
    command.args([
        "--learning-rate",
        "5e-3",
        "--epochs",
        "2",
        "--out",
        &adapter,
    ]);
    result_of(&mut command, "");
    let flags = ["--text-only", "--calibration-data", &rows, "--refit"];
    let file = export(&scratch, &adapter, "F32", &flags);

    for mode in ["one-way", "two-way"] {
        let mut command = fulmen(&["calibrate", "--model", &file, "--data", &rows]);
        command.args(["--attention-mode", mode, "--out", &scratch.path("c.json")]);
        let fit = result_of(&mut command, "").0["fits"][0].take();
        let fitted = fit["temperature"].as_f64().unwrap();
        assert_ne!(fitted, 1.0);
        assert_close(&[fit["previous"].as_f64().unwrap()], &[fitted], 1e-4, mode);
    }
}

#[test]
fn damaged_or_newer_keys_are_refused_and_never_passed_over() {
    let scratch = Scratch::new();
    let flags = ["--calibration", &two_way_calibration(&scratch)];
    let file = export(&scratch, &fixture("llama"), "Q8_0", &flags);
    for (key, from, to, cause) in [
        ("fulmen.contract", ":2,", ":3,", "upgrade Fulmen"),
        ("fulmen.contract", "{", "[", "key fulmen.contract: "),
        ("fulmen.calibration", "0.95", "0.2", "noul_floor is 0.2"),
    ] {
        let damaged = edited_copy(&scratch, &file, |metadata| {
            let text: String = metadata.get(key).unwrap();
            metadata.set(key, text.replacen(from, to, 1));
        });
        assert_fails(&mut fulmen(&["inspect", &damaged]), &[cause]);
    }
}

/// llama-server's keys cannot express Gemma's contract, and a tiny model needs all of it.
#[test]
fn a_fine_tuned_gemma_keeps_its_gain_as_a_q8_0_file() {
    let scratch = Scratch::new();
    scratch.copy("gemma4", "base");
    scratch.write("train.jsonl", learnable_rows(0..160));
    scratch.write("calibration.jsonl", learnable_rows(160..192));
    let test = scratch.write("test.jsonl", learnable_rows(208..224));
    let settings = "\
model = 'base'
data = { train = 'train.jsonl', calibration = 'calibration.jsonl', test = 'test.jsonl' }
train = { learning_rate = 5e-3, batch = 8, epochs = 2 }
export = { to = ['Q8_0'] }
";
    let recipe = scratch.write("recipe.toml", settings);
    let report = run(&["run", &recipe, "--out", &scratch.path("out")]);
    let accuracy = |scores: &Value| scores["overall"]["accuracy"].as_f64().unwrap();
    assert!(accuracy(&report["before"]) < 0.7, "{report}");

    let release = scratch.path("out/release");
    let scores = run(&["eval", "--model", &release, "--data", &test]);
    assert!(accuracy(&scores) > 0.8, "{scores}");
}
