//! `calibrate --apply`: writing temperatures into releases, GGUF files, configs and checkpoints.
//!
//! A *band* is a range of option counts, such as 3 to 5, that has a temperature of its own. A GGUF
//! file's *decision keys* are the metadata, such as temperatures, with which llama-server answers
//! `/v1/systemone`.

use std::path::Path;

use fulmen_formats::gguf::Gguf;
use fulmen_formats::sha256;

use super::*;

/// The command that fits the fixture's reads and writes the fit into `target`.
pub fn apply_fit(target: &str) -> Command {
    let reads = fixture("reads.jsonl");
    fulmen(&["calibrate", "--reads", &reads, "--apply", target])
}

/// The command that writes a calibration file's values into `target`.
pub fn apply_file(calibration: &str, target: &str) -> Command {
    fulmen(&["calibrate", "--calibration", calibration, "--apply", target])
}

/// The temperature that `model` applies to a choice question.
fn choice_temperature(model: &str) -> f64 {
    // `team` is the choice question of the request that `decide` sends, and 0 is its first read.
    decide(model, &[])["debug"]["team"][0]["temperature"]
        .as_f64()
        .unwrap()
}

/// The command that exports the tiny Llama with `calibration`, as GGUF and as safetensors.
pub fn export_release(calibration: &str, out: &str) -> Command {
    let mut command = fulmen(&["export", "--model", &fixture("llama")]);
    command.args(["--calibration", calibration]);
    command.args(["--to", "Q8_0,safetensors", "--out", out]);
    command
}

/// Applies a fit to the GGUF file of a release that ships a band for choices of 3 to 5 options.
fn check_applying_a_fit_to_one_artifact(scratch: &Scratch, release: &str, gguf: &str) {
    let original_bytes = fs::read(gguf).unwrap();
    let before = Gguf::open(Path::new(&scratch.write("before.gguf", &original_bytes))).unwrap();

    // A dry run lists the new temperature and the band's removal, and writes nothing.
    let dry_run = json_output(apply_fit(gguf).arg("--dry-run"));
    let planned = &dry_run["applied"]["changes"];
    assert_eq!(
        column(planned, "key"),
        json!(["choice", "choice of 3 to 5 options"])
    );
    assert_eq!(planned[1]["after"], Value::Null);
    assert!(fs::read(gguf).unwrap() == original_bytes);

    // The real run changes those two keys, and nothing else in the file: once their shipped values
    // are put back, the metadata is as before.
    let result = json_output(&mut apply_fit(gguf));
    assert_eq!(result["applied"]["changes"], *planned);
    let mut after = Gguf::open(Path::new(gguf)).unwrap();
    for (name, tensor) in before.tensors.iter() {
        assert!(**tensor.bytes() == **after.tensors[name].bytes(), "{name}");
    }
    after
        .metadata
        .set("llama.decision.temperature.choice", 0.7f32);
    after
        .metadata
        .set("llama.decision.temperature.choice.3_5", 0.2f32);
    assert_eq!(after.metadata, before.metadata);
    assert_close(
        &[choice_temperature(gguf)],
        &scipy_temperatures()[..1],
        1e-5,
        "the file",
    );

    // The other artifact keeps its band, and the manifest is still valid.
    assert_eq!(choice_temperature(&format!("{release}/safetensors")), 0.2);
    assert_eq!(run(&["verify", release])["ok"], true);

    // Applying the same fit again changes no file.
    let result = json_output(&mut apply_fit(gguf));
    assert_eq!(result["applied"]["files"], json!([]));
}

/// Applies a calibration file to a whole release: its artifacts, manifest and model card.
fn check_applying_a_file_to_the_release(scratch: &Scratch, release: &str, gguf: &str) {
    let causal = json!({"choice": 3, "noul": 3, "score": 3, "noul_floor": 0.801});
    let calibration = write_calibration(scratch, "threes.json", causal);
    let (_, notices) = result_of(&mut apply_file(&calibration, release), "");
    assert_mentions(
        &notices,
        "Q8_0.gguf: only Fulmen, and not llama-server, applies: noul_floor",
    );

    assert_eq!(choice_temperature(gguf), 3.0);
    assert_eq!(choice_temperature(&format!("{release}/safetensors")), 3.0);
    assert_eq!(run(&["verify", release])["ok"], true);
    let manifest = read_json(&format!("{release}/manifest.json"));
    assert_eq!(manifest["calibration"]["causal"]["noul"], 3.0);
    assert_eq!(
        manifest["artifacts"][0]["calibration"]["causal"]["noul"],
        3.0
    );
    let card = fs::read_to_string(format!("{release}/README.md")).unwrap();
    assert_mentions(&card, "| 3.000 | 3.000 | 3.000 |");
}

#[test]
fn a_release_takes_new_temperatures_and_still_verifies() {
    let scratch = Scratch::new();
    let bands = json!([{"type": "choice", "options": [3, 5], "temperature": 0.2}]);
    let causal = json!({"choice": 0.7, "noul": 0.6, "score": 1, "bands": bands});
    let shipped = write_calibration(&scratch, "c.json", causal);
    let release = scratch.path("out");
    json_output(export_release(&shipped, &release).arg("--stock"));
    let gguf = scratch.path("out/llama-Q8_0.gguf");
    let stock_gguf = scratch.path("out/llama-stock-Q8_0.gguf");
    let original_bytes = fs::read(&gguf).unwrap();
    let stock_bytes = fs::read(&stock_gguf).unwrap();

    check_applying_a_fit_to_one_artifact(&scratch, &release, &gguf);
    check_applying_a_file_to_the_release(&scratch, &release, &gguf);

    // `--stock` added a copy without decision keys, for older builds of llama.cpp. That copy has no
    // temperatures, so it is never changed.
    assert!(fs::read(&stock_gguf).unwrap() == stock_bytes);
    assert_fails(&mut apply_fit(&stock_gguf), &["no decision keys"]);

    // When one artifact differs from the manifest, no other artifact is changed either.
    let decision_file = format!("{release}/safetensors/decision.json");
    let decision_bytes = fs::read(&decision_file).unwrap();
    fs::write(&gguf, original_bytes).unwrap();
    let causal = json!({"choice": 4, "noul": 4, "score": 4});
    let calibration = write_calibration(&scratch, "c.json", causal);
    assert_fails(
        &mut apply_file(&calibration, &release),
        &["differs from its manifest"],
    );
    assert!(fs::read(&decision_file).unwrap() == decision_bytes);
}

// GGUF's codes for the types of metadata values.
const GGUF_U8: u32 = 0;
const GGUF_I16: u32 = 3;
const GGUF_U32: u32 = 4;
const GGUF_F32: u32 = 6;
const GGUF_STRING: u32 = 8;
const GGUF_ARRAY: u32 = 9;

fn gguf_string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn gguf_entry(key: &str, value_type: u32, value: &[u8]) -> Vec<u8> {
    let mut bytes = gguf_string(key);
    bytes.extend(value_type.to_le_bytes());
    bytes.extend(value);
    bytes
}

/// A GGUF file with value types, an alignment and a tensor type that Fulmen never writes itself.
/// The file has a temperature of 2 under each of `temperature_keys`.
pub fn unusual_gguf(temperature_keys: &[&str]) -> Vec<u8> {
    const ALIGNMENT: u32 = 64;
    const MXFP4: u32 = 39;
    const MXFP4_BLOCK_BYTES: usize = 17;

    let empty_array = [&GGUF_I16.to_le_bytes()[..], &0u64.to_le_bytes()].concat();
    let mut entries = vec![
        gguf_entry("general.architecture", GGUF_STRING, &gguf_string("x")),
        gguf_entry(
            "x.decision.type",
            GGUF_STRING,
            &gguf_string("h2o-lightning"),
        ),
        gguf_entry("narrow", GGUF_U8, &[7]),
        gguf_entry("empty", GGUF_ARRAY, &empty_array),
        gguf_entry("general.alignment", GGUF_U32, &ALIGNMENT.to_le_bytes()),
    ];
    for key in temperature_keys {
        let key = format!("x.decision.temperature.{key}");
        entries.push(gguf_entry(&key, GGUF_F32, &2f32.to_le_bytes()));
    }

    let mut bytes = b"GGUF".to_vec();
    bytes.extend(3u32.to_le_bytes()); // The version.
    bytes.extend(1u64.to_le_bytes()); // The number of tensors.
    bytes.extend((entries.len() as u64).to_le_bytes());
    bytes.extend(entries.concat());

    bytes.extend(gguf_string("t")); // The tensor's name.
    bytes.extend(1u32.to_le_bytes()); // Its rank.
    bytes.extend(32u64.to_le_bytes()); // Its length, which is one block.
    bytes.extend(MXFP4.to_le_bytes());
    bytes.extend(0u64.to_le_bytes()); // The offset of its data.

    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT as usize), 0);
    bytes.extend([9; MXFP4_BLOCK_BYTES]);
    bytes
}

#[test]
fn gguf_entries_of_types_that_fulmen_does_not_write_keep_their_bytes() {
    let scratch = Scratch::new();
    // `noul.2` is the key of a band. Applying the calibration replaces it by one key for each type.
    let gguf = scratch.write("x.gguf", unusual_gguf(&["noul.2"]));
    let causal = json!({"choice": 2, "noul": 2, "score": 2});
    let calibration = write_calibration(&scratch, "c.json", causal);
    json_output(&mut apply_file(&calibration, &gguf));
    assert_eq!(
        fs::read(&gguf).unwrap(),
        unusual_gguf(&["choice", "noul", "score"])
    );
}

#[test]
fn h2os_4b_config_keeps_its_formatting_and_its_manifest_gets_the_new_hash() {
    let scratch = Scratch::new();
    // A JSON writer would change the line endings, the spacing, the escape and the numbers' digits.
    let config = "{\r\n\
        \t\"model\" : \"m\\u00e9\", \"x\": 1.50e0,\r\n\
        \t\"temperature\": 0.80,\r\n\
        \t\"two_way\": {\"default\": \"causal\"}\r\n\
        }";
    let manifest_for = |config: &str| {
        let hash = sha256(config);
        format!(r#"{{"models": {{}}, "source_files": {{"serve_config.json":  "{hash}"}}}}"#)
    };
    let config_path = scratch.write("4b/serve_config.json", config);
    let manifest_path = scratch.write("4b/artifact_manifest.json", manifest_for(config));

    let causal = json!({"choice": 0.5, "noul": 0.8, "score": 0.8, "image": 2});
    let calibration = write_calibration(&scratch, "c.json", causal);
    let (_, notices) = result_of(&mut apply_file(&calibration, &config_path), "");
    assert_mentions(&notices, "no place for: image");

    // Two-way reads inherited the old temperature, so it is now written out for them.
    let two_way = r#""causal","temperature": {"choice":0.8,"noul":0.8,"score":0.8}}"#;
    let want = config
        .replace("0.80", r#"{"choice":0.5,"noul":0.8,"score":0.8}"#)
        .replace("\"causal\"}", two_way);
    assert_eq!(fs::read_to_string(config_path).unwrap(), want);
    assert_eq!(
        fs::read_to_string(manifest_path).unwrap(),
        manifest_for(&want)
    );
}

#[test]
fn h2os_31b_configs_change_only_where_a_value_does() {
    let scratch = Scratch::new();
    let config = |noul: &str, image: &str| {
        let template = concat!(
            r#"{"model": "m", "temperature": {"choice": 0.70, "score": 0.70, "noul": NOUL}, "#,
            r#""noul_floor": 0.801, "image": {"temperature": IMAGE}}"#,
        );
        template.replace("NOUL", noul).replace("IMAGE", image)
    };
    let one_way = scratch.write("31b/serve_config.json", config("1", "1"));
    let two_way = scratch.write("31b/serve_config_two_way.json", config("1", "1"));

    let published = repository("calibration/h2o-lightning-31b.json");
    json_output(&mut apply_file(&published, &scratch.path("31b")));
    // The published file differs from the configs only in its noul and image temperatures.
    assert_eq!(fs::read_to_string(one_way).unwrap(), config("0.6", "0.59"));
    assert_eq!(fs::read_to_string(two_way).unwrap(), config("0.5", "0.54"));
}

#[test]
fn a_plain_checkpoint_becomes_calibrated() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    json_output(&mut apply_fit(&model));
    assert_close(
        &[choice_temperature(&model)],
        &scipy_temperatures()[..1],
        1e-5,
        "decision.json",
    );
}

#[test]
fn a_model_in_the_hubs_cache_is_never_edited() {
    let scratch = Scratch::new();
    // The cache is recognized by its folder names, by `HF_HUB_CACHE`, or by a repository's id.
    let snapshot = scratch.copy("llama", "hub/models--a--b/snapshots/1");
    let in_configured_cache = scratch.copy("llama", "cache/other");
    for target in [&snapshot, &in_configured_cache, "owner/name"] {
        assert_fails(
            apply_fit(target).env("HF_HUB_CACHE", scratch.path("cache")),
            &["never edits the hub's cache"],
        );
        assert!(!Path::new(target).join("decision.json").exists());
    }
}

#[test]
fn a_refit_of_one_type_changes_only_that_type_in_each_artifact() {
    let scratch = Scratch::new();
    let published = repository("calibration/h2o-lightning-31b.json");
    let release = scratch.path("out");
    json_output(&mut export_release(&published, &release));

    // The fixture's first 100 reads are its choice questions.
    let choice_reads = write_first_reads(&scratch, 100);
    let result = run(&["calibrate", "--reads", &choice_reads, "--apply", &release]);
    assert_eq!(
        column(&result["applied"]["changes"], "key"),
        json!(["choice", "choice"])
    );
}
