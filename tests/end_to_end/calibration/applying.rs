//! `calibrate --apply`.

use std::path::Path;
use std::process::Command;

use fulmen_formats::gguf::Gguf;
use fulmen_formats::sha256;

use super::*;

fn refit(target: &str) -> Command {
    fulmen(&[
        "calibrate",
        "--reads",
        &fixture("reads.jsonl"),
        "--apply",
        target,
    ])
}

fn write(calibration: &str, target: &str) -> Command {
    fulmen(&["calibrate", "--calibration", calibration, "--apply", target])
}

fn served_choice_temperature(model: &str) -> f64 {
    decide(model, &[])["debug"]["team"][0]["temperature"]
        .as_f64()
        .unwrap()
}

#[test]
fn a_release_gets_the_fit_loses_its_bands_and_still_verifies() {
    let scratch = Scratch::new();
    let bands = json!([{"type": "choice", "options": [3, 5], "temperature": 0.2}]);
    let shipped = calibration_file(
        &scratch,
        "c.json",
        json!({"choice": 0.7, "noul": 0.6, "score": 1, "bands": bands}),
    );
    let (out, file) = (scratch.path("out"), scratch.path("out/llama-Q8_0.gguf"));
    run(&[
        "export",
        "--model",
        &fixture("llama"),
        "--calibration",
        &shipped,
        "--to",
        "Q8_0,safetensors",
        "--stock",
        "--out",
        &out,
    ]);
    let (bytes, stock) = (
        fs::read(&file).unwrap(),
        fs::read(scratch.path("out/llama-stock-Q8_0.gguf")).unwrap(),
    );
    let before = Gguf::open(Path::new(&scratch.write("before.gguf", &bytes))).unwrap();

    let planned = result_of(refit(&file).arg("--dry-run"), "").0["applied"]["changes"].take();
    assert_eq!(
        (column(&planned, "key"), &planned[1]["after"]),
        (json!(["choice", "choice of 3 to 5 options"]), &Value::Null)
    );
    assert!(fs::read(&file).unwrap() == bytes);
    assert_eq!(
        result_of(&mut refit(&file), "").0["applied"]["changes"],
        planned
    );
    let mut after = Gguf::open(Path::new(&file)).unwrap();
    assert!(
        before
            .tensors
            .iter()
            .all(|(name, tensor)| **tensor.bytes() == **after.tensors[name].bytes())
    );
    after
        .metadata
        .set("llama.decision.temperature.choice", 0.7f32);
    after
        .metadata
        .set("llama.decision.temperature.choice.3_5", 0.2f32);
    assert_eq!(after.metadata, before.metadata);
    assert_close(
        &[served_choice_temperature(&file)],
        &scipys_temperatures()[..1],
        1e-5,
        "the file",
    );
    assert_eq!(
        (
            served_choice_temperature(&format!("{out}/safetensors")),
            &run(&["verify", &out])["ok"]
        ),
        (0.2, &json!(true))
    );
    assert_eq!(
        result_of(&mut refit(&file), "").0["applied"]["files"],
        json!([])
    );

    let threes = calibration_file(
        &scratch,
        "threes.json",
        json!({"choice": 3, "noul": 3, "score": 3, "noul_floor": 0.801}),
    );
    assert!(
        result_of(&mut write(&threes, &out), "")
            .1
            .contains("Q8_0.gguf has no place for: noul_floor")
    );
    assert_eq!(
        [&file, &format!("{out}/safetensors")].map(|model| served_choice_temperature(model)),
        [3.0; 2]
    );
    let manifest = read_json(&format!("{out}/manifest.json"));
    assert!(
        run(&["verify", &out])["ok"] == true
            && manifest["calibration"]["causal"]["noul"] == 3.0
            && manifest["artifacts"][0]["calibration"]["causal"]["noul"] == 3.0
    );
    assert!(
        fs::read_to_string(format!("{out}/README.md"))
            .unwrap()
            .contains("| 3.000 | 3.000 | 3.000 |")
    );
    assert!(fs::read(scratch.path("out/llama-stock-Q8_0.gguf")).unwrap() == stock);
    assert_fails(
        &mut refit(&scratch.path("out/llama-stock-Q8_0.gguf")),
        &["no decision keys"],
    );

    let decision = fs::read(format!("{out}/safetensors/decision.json")).unwrap();
    scratch.write("out/llama-Q8_0.gguf", bytes);
    assert_fails(
        &mut write(
            &calibration_file(
                &scratch,
                "c.json",
                json!({"choice": 4, "noul": 4, "score": 4}),
            ),
            &out,
        ),
        &["differs from its manifest"],
    );
    assert!(fs::read(format!("{out}/safetensors/decision.json")).unwrap() == decision);
}

#[test]
fn keys_of_types_that_fulmen_does_not_write_keep_their_bytes() {
    let scratch = Scratch::new();
    let text = |text: &str| [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat();
    let key = |name: &str, kind: u32, value: &[u8]| {
        [&text(name), &kind.to_le_bytes()[..], value].concat()
    };
    let keys = [
        key("general.architecture", 8, &text("x")),
        key("x.decision.type", 8, &text("h2o-lightning")),
        key("narrow", 0, &[7]),
        key("empty", 9, &[3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        key("general.alignment", 4, &64u32.to_le_bytes()),
    ]
    .concat();
    // One Q4_0 tensor of 32 values.
    let tensor = [
        &text("t"),
        &1u32.to_le_bytes()[..],
        &32u64.to_le_bytes(),
        &2u32.to_le_bytes(),
        &[0; 8],
    ]
    .concat();
    let file = |count: u64, more: &[u8]| {
        let mut bytes = [
            b"GGUF\x03\0\0\0",
            &1u64.to_le_bytes()[..],
            &count.to_le_bytes(),
            &keys,
            more,
            &tensor,
        ]
        .concat();
        bytes.resize(bytes.len().next_multiple_of(64), 0);
        [bytes, vec![9; 18]].concat()
    };
    let temperature = |name: &str| {
        key(
            &format!("x.decision.temperature.{name}"),
            6,
            &2f32.to_le_bytes(),
        )
    };
    let path = scratch.write("x.gguf", file(6, &temperature("noul.2")));
    result_of(
        &mut write(
            &calibration_file(
                &scratch,
                "c.json",
                json!({"choice": 2, "noul": 2, "score": 2}),
            ),
            &path,
        ),
        "",
    );
    assert_eq!(
        fs::read(&path).unwrap(),
        file(8, &["choice", "noul", "score"].map(temperature).concat())
    );
}

#[test]
fn h2os_configs_change_only_where_a_value_does() {
    let scratch = Scratch::new();
    let calibration = calibration_file(
        &scratch,
        "c.json",
        json!({"choice": 0.5, "noul": 0.8, "score": 0.8, "image": 2}),
    );
    let config = "{\r\n\t\"model\" : \"m\\u00e9\", \"x\": 1.50e0,\r\n\t\"temperature\": 0.80,\r\n\t\"two_way\": {\"default\": \"causal\"}\r\n}";
    let path = scratch.write("4b/serve_config.json", config);
    let listing = |config: &str| {
        format!(
            r#"{{"models": {{}}, "source_files": {{"serve_config.json":  "{}"}}}}"#,
            sha256(config)
        )
    };
    let manifest = scratch.write("4b/artifact_manifest.json", listing(config));
    assert!(
        result_of(&mut write(&calibration, &path), "")
            .1
            .contains("no place for: image")
    );
    let pinned = r#""causal","temperature": {"choice":0.8,"noul":0.8,"score":0.8}}"#;
    let want = config
        .replace("0.80", r#"{"choice":0.5,"noul":0.8,"score":0.8}"#)
        .replace("\"causal\"}", pinned);
    assert_eq!(
        [&path, &manifest].map(|file| fs::read_to_string(file).unwrap()),
        [want.clone(), listing(&want)]
    );

    let config = |noul: &str, image: &str| {
        format!(
            r#"{{"model": "m", "temperature": {{"choice": 0.70, "score": 0.70, "noul": {noul}}}, "noul_floor": 0.801, "image": {{"temperature": {image}}}}}"#
        )
    };
    let files = ["31b/serve_config.json", "31b/serve_config_two_way.json"]
        .map(|name| scratch.write(name, config("1", "1")));
    result_of(
        &mut write(
            &repository("calibration/h2o-lightning-31b.json"),
            &scratch.path("31b"),
        ),
        "",
    );
    assert_eq!(
        files.map(|file| fs::read_to_string(file).unwrap()),
        [config("0.6", "0.59"), config("0.5", "0.54")]
    );
}

#[test]
fn a_plain_checkpoint_becomes_calibrated_but_never_in_the_hubs_cache() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    result_of(&mut refit(&model), "");
    assert_close(
        &[served_choice_temperature(&model)],
        &scipys_temperatures()[..1],
        1e-5,
        "decision.json",
    );

    let (snapshot, elsewhere) = (
        scratch.copy("llama", "hub/models--a--b/snapshots/1"),
        scratch.copy("llama", "cache/other"),
    );
    for target in [&snapshot, &elsewhere, "owner/name"] {
        assert_fails(
            refit(target).env("HF_HUB_CACHE", scratch.path("cache")),
            &["never edits the hub's cache"],
        );
        assert!(!Path::new(target).join("decision.json").exists());
    }
}

#[test]
fn a_refit_of_a_release_leaves_each_artifacts_other_values() {
    let (scratch, published) = (
        Scratch::new(),
        repository("calibration/h2o-lightning-31b.json"),
    );
    let out = scratch.path("out");
    run(&[
        "export",
        "--model",
        &fixture("llama"),
        "--calibration",
        &published,
        "--to",
        "Q8_0,safetensors",
        "--out",
        &out,
    ]);
    let choices = changed_reads(&scratch, |index, read| (index < 100).then_some(read));
    let changes =
        run(&["calibrate", "--reads", &choices, "--apply", &out])["applied"]["changes"].take();
    assert_eq!(column(&changes, "key"), json!(["choice", "choice"]));
}
