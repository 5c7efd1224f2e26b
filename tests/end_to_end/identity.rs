//! A model's identity: what it covers, and the pairings that are refused because of it.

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

/// Stored files hold these digests, so a change here would part every model from its calibration.
#[test]
fn the_digests_of_a_model_never_change() {
    let scratch = Scratch::new();
    let adapter = identity(&scratch, &fixture("llama/adapter"), &[]);
    assert_eq!(
        adapter,
        [
            "9cb7bdc0ddd7a5076645c83ab1008e7d3e0f713a5e6ca8addff12b29162fa65a",
            "3bc27fa62b67a3a9914c81bdea88d0329ae7766d2286f5f9f1d41f2d501e45d8",
            "e1f34d22fed0d70b0223e1a8d670aa9c755b18b071c35725ad889e6a5729d171"
        ]
    );
    let gguf = fixture("compatibility/0.1.0/run/release/tiny-Q8_0.gguf");
    assert_eq!(
        identity(&scratch, &gguf, &[])[0],
        "5bce02c27c9141cce534a34e840b01cdb4ccf6a06459dcfb9046cd9910a8d2ae"
    );
}

#[test]
fn the_identity_covers_what_decides_the_logits() {
    let scratch = Scratch::new();
    let original = identity(&scratch, &fixture("llama"), &[]);
    let [tensors, config, tokenizer] =
        ["tensors", "config", "tokenizer"].map(|name| scratch.copy("llama", name));
    change_a_weight(&tensors);
    change_rope_theta(&scratch, "config");
    scratch.edit("tokenizer/tokenizer.json", |file| {
        file["normalizer"] = json!({"type": "NFKC"});
    });
    for model in [tensors, config, tokenizer] {
        assert_ne!(identity(&scratch, &model, &[])[0], original[0], "{model}");
    }

    let flags = ["--contract", "h2o-lightning-4b"];
    let with_contract = identity(&scratch, &fixture("llama"), &flags);
    assert_eq!(with_contract[0], original[0]);
    assert_ne!(with_contract[2], original[2]);

    let adapter = scratch.copy("llama/adapter", "adapter");
    let flags = ["--base", &fixture("llama")];
    let with_adapter = identity(&scratch, &adapter, &flags);
    scratch.edit("adapter/adapter_config.json", |config| {
        config["lora_alpha"] = json!(99);
    });
    assert_ne!(identity(&scratch, &adapter, &flags)[1], with_adapter[1]);
}

#[test]
fn the_identity_leaves_out_names_temperatures_and_layout() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "renamed");
    scratch.edit("renamed/config.json", |config| {
        config["_name_or_path"] = json!("acme/tiny");
        config.as_object_mut().unwrap().sort_keys();
    });
    let single_file = format!("{model}/model.safetensors");
    let tensors = weights_of(&single_file);
    let (first, second) = tensors.split_at(5);
    let mut weight_map = json!({});
    for (file, shard) in [("z.safetensors", first), ("y.safetensors", second)] {
        write_weights(&format!("{model}/{file}"), shard);
        for (name, _) in shard {
            weight_map[name] = json!(file);
        }
    }
    fs::remove_file(single_file).unwrap();
    let index = json!({"weight_map": weight_map}).to_string();
    scratch.write("renamed/model.safetensors.index.json", index);

    let calibration = calibration_of(&scratch, &fixture("llama"), 2.0);
    result_of(&mut applying(&calibration, &model), "");
    scratch.edit("renamed/decision.json", |decision| {
        decision["contract"]["name"] = json!("mine");
    });
    assert_eq!(
        identity(&scratch, &model, &[]),
        identity(&scratch, &fixture("llama"), &[])
    );
}

#[test]
#[cfg(unix)]
fn a_large_file_is_hashed_once_and_again_after_any_change() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    edit_weights(&model, |tensors| {
        let unused = StoredTensor::new(Encoding::F32, vec![1 << 20], vec![0; 4 << 20].into());
        tensors.push(("mtp.fc.weight".into(), unused));
    });
    // The digest of a file that has only just changed is not cached.
    std::thread::sleep(Duration::from_millis(2100));
    let original = identity(&scratch, &model, &[]);

    // A forged entry shows that the digest now comes from the cache.
    for entry in fs::read_dir(format!("{}/cache/digests", home())).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        fs::write(path, text.replace("mtp.fc", "forged")).unwrap();
    }
    let forged = identity(&scratch, &model, &[]);
    assert_ne!(forged, original);

    // Writing the same bytes in place keeps the inode and the size, and the time is set back.
    let file = format!("{model}/model.safetensors");
    let modified = fs::metadata(&file).unwrap().modified().unwrap();
    fs::write(&file, fs::read(&file).unwrap()).unwrap();
    let opened = fs::File::options().write(true).open(&file).unwrap();
    opened.set_modified(modified).unwrap();
    assert_eq!(identity(&scratch, &model, &[]), original);
}

#[test]
fn an_adapter_is_refused_on_another_base() {
    let scratch = Scratch::new();
    let [base, other] = two_models(&scratch);
    let adapter = train(&scratch, &base, "adapter");
    let mut serve = fulmen(&["serve", "--port", "0", "--model", &other]);
    assert_fails(serve.args(["--adapter", &adapter]), &[OTHER_BASE, ALLOW]);
    let mut on_other = deciding(&scratch, &adapter, &["--base", &other]);
    assert_fails(&mut on_other, &[OTHER_BASE]);
    let (_, notices) = result_of(on_other.arg(ALLOW), "");
    assert!(notices.contains("trained on another model"), "{notices}");

    change_rope_theta(&scratch, "a/model");
    assert_fails(&mut deciding(&scratch, &adapter, &[]), &[OTHER_BASE]);
    temperature(&scratch, &adapter, &["--base", &fixture("llama")]);
}

#[test]
fn an_adapter_runs_on_its_bases_releases_but_not_on_a_merged_or_trained_model() {
    let scratch = Scratch::new();
    let base = fixture("llama");
    let adapter = train(&scratch, &base, "adapter");
    let calibration = calibration_of(&scratch, &adapter, 2.0);
    let fp8 = export_quickly(&scratch, &base, "FP8", &[]);
    // This file is an export of an export, and is then parted from its manifest.
    let gguf = export_quickly(&scratch, &fp8, "Q8_0", &[]);
    let gguf = scratch.write("alone.gguf", fs::read(gguf).unwrap());
    for release in [&fp8, &gguf] {
        let flags = ["--base", release, "--calibration", &calibration];
        assert_eq!(temperature(&scratch, &adapter, &flags), 2.0);
    }
    let trained_on_gguf = train(&scratch, &gguf, "trained-on-gguf");
    temperature(&scratch, &trained_on_gguf, &["--base", &base]);

    let merged = export_quickly(&scratch, &adapter, "F32", &[]);
    let trained = scratch.path("trained");
    let mut command = fulmen(&["train", "--model", &base, "--method", "full"]);
    command.args(["--data", &scratch.path("rows.jsonl"), "--out", &trained]);
    result_of(&mut command, "");
    let edited = export_quickly(&scratch, &base, "safetensors", &[]);
    change_a_weight(&edited);
    for other in [&merged, &trained, &edited] {
        let mut command = deciding(&scratch, &adapter, &["--base", other]);
        assert_fails(&mut command, &[OTHER_BASE]);
    }
}

#[test]
fn another_models_calibration_is_refused_unless_it_is_allowed() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let calibration = calibration_of(&scratch, &model, 2.0);
    let adapter = train(&scratch, &model, "adapter");
    let flags = ["--calibration", &calibration];
    let out = scratch.path("out");
    for wrong in [&other, &adapter] {
        let reads = read(&scratch, wrong, &[]);
        let export = ["export", "--model", wrong, "--to", "F32", "--out", &out];
        for mut command in [
            deciding(&scratch, wrong, &flags),
            fulmen(&[&export[..], &flags].concat()),
            fulmen(&["eval", "--reads", &reads, "--calibration", &calibration]),
            applying(&calibration, wrong),
        ] {
            assert_fails(&mut command, &[OTHER_MODEL, ALLOW]);
        }
    }
    assert!(!Path::new(&out).exists());
    assert_eq!(temperature(&scratch, &other, &[]), 1.0);

    // What was written with the flag then opens without it.
    let flags = ["--calibration", &calibration, ALLOW];
    let exported = export_quickly(&scratch, &other, "safetensors", &flags);
    assert_eq!(temperature(&scratch, &exported, &[]), 2.0);
    result_of(applying(&calibration, &other).arg(ALLOW), "");
    assert_eq!(temperature(&scratch, &other, &[]), 2.0);
}

#[test]
fn a_release_takes_the_calibration_of_its_source_or_of_one_of_its_artifacts() {
    let scratch = Scratch::new();
    let adapter = fixture("llama/adapter");
    let of_source = calibration_of(&scratch, &adapter, 2.0);
    let gguf = export_quickly(&scratch, &adapter, "F32,safetensors", &[]);
    let release = Path::new(&gguf).parent().unwrap().to_str().unwrap();
    let folder = format!("{release}/safetensors");
    let reads = read(&scratch, &gguf, &[]);
    run(&["eval", "--reads", &reads, "--calibration", &of_source]);

    let of_gguf = calibration_of(&scratch, &gguf, 3.0);
    for (calibration, want) in [(&of_source, 2.0), (&of_gguf, 3.0)] {
        result_of(&mut applying(calibration, release), "");
        assert_eq!(temperature(&scratch, &gguf, &[]), want);
        assert_eq!(temperature(&scratch, &folder, &[]), want);
    }
    let of_base = calibration_of(&scratch, &fixture("llama"), 4.0);
    assert_fails(&mut applying(&of_base, release), &[OTHER_MODEL]);
    let mut on_source = deciding(&scratch, &adapter, &["--calibration", &of_gguf]);
    assert_fails(&mut on_source, &[OTHER_MODEL]);
}

#[test]
fn a_model_that_changed_after_its_calibration_is_refused_until_it_is_calibrated_again() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let calibrate = || {
        let calibration = calibration_of(&scratch, &model, 2.0);
        result_of(&mut applying(&calibration, &model), "");
    };
    calibrate();
    change_rope_theta(&scratch, "model");
    assert_fails(&mut deciding(&scratch, &model, &[]), &[OTHER_MODEL]);
    calibrate();
    assert_eq!(temperature(&scratch, &model, &[]), 2.0);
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

#[test]
fn a_stored_calibration_fits_no_other_adapter_or_contract_in_any_format() {
    let scratch = Scratch::new();
    let base = fixture("llama");
    let adapter = fixture("llama/adapter");
    let unnamed = unnamed_calibration(&scratch);
    for calibration in [&calibration_of(&scratch, &base, 2.0), &unnamed] {
        let flags = ["--calibration", calibration];
        let gguf = export_quickly(&scratch, &base, "F32,safetensors", &flags);
        let folder = format!("{}/safetensors", release_of(&gguf));
        for stored in [&gguf, &folder] {
            for (model, flags, part) in [
                (&adapter, ["--base", stored], "in its adapter"),
                (
                    stored,
                    ["--contract", "h2o-lightning-4b"],
                    "in its contract",
                ),
            ] {
                let mut command = deciding(&scratch, model, &flags);
                assert_fails(&mut command, &[OTHER_MODEL, part, ALLOW]);
                assert_fails(&mut exporting(&scratch, model, "F32", &flags), &[part]);
                let (_, notices) = result_of(command.arg(ALLOW), "");
                assert!(notices.contains(part), "{notices}");
                read(&scratch, model, &flags);
            }
        }
        let flags = ["--base", &gguf, "--calibration", &unnamed];
        assert_eq!(temperature(&scratch, &adapter, &flags), 2.0);
        let trained = train(&scratch, &gguf, &scratch.entries().len().to_string());
        assert_eq!(temperature(&scratch, &trained, &[]), 1.0);
    }
}

#[test]
fn h2os_temperatures_serve_its_own_adapter_and_a_corrected_contract() {
    let scratch = Scratch::new();
    let model = scratch.copy("qwen3_5", "model");
    let adapter = scratch.copy("qwen3_5/adapter", "model/adapter");
    let config = r#"{"model": "acme/tiny", "temperature": 2}"#;
    scratch.write("model/serve_config.json", config);
    let contract = ["--contract", "h2o-lightning-4b"];
    // This file stores that contract, so naming it again changes nothing.
    let gguf = export_quickly(&scratch, &model, "F32", &contract);
    for base in [&model, &gguf] {
        assert_eq!(temperature(&scratch, &adapter, &["--base", base]), 2.0);
        assert_eq!(temperature(&scratch, base, &contract), 2.0);
    }

    let gemma = scratch.copy("gemma4", "gemma");
    scratch.write("gemma/serve_config.json", config);
    let guessed = fs::read_to_string(repository("configs/contracts/h2o-lightning-31b.toml"));
    let corrected = guessed.unwrap().replace("You are", "You must be");
    let flags = ["--contract", &scratch.write("corrected.toml", corrected)];
    assert_ne!(
        identity(&scratch, &gemma, &flags),
        identity(&scratch, &gemma, &[])
    );
    assert_eq!(temperature(&scratch, &gemma, &flags), 2.0);
}

#[test]
fn applying_ties_any_calibration_to_a_folders_weights() {
    let scratch = Scratch::new();
    let gguf = export_quickly(&scratch, &fixture("llama/adapter"), "F32,safetensors", &[]);
    let folder = format!("{}/safetensors", release_of(&gguf));
    let weights = format!("{folder}/model.safetensors");
    let own_weights = fs::read(&weights).unwrap();
    let other_weights = fs::read(fixture("llama/model.safetensors")).unwrap();
    for (calibration, want) in [
        (calibration_of(&scratch, &gguf, 3.0), 3.0),
        (unnamed_calibration(&scratch), 2.0),
        (
            calibration_of(&scratch, &fixture("llama/adapter"), 4.0),
            4.0,
        ),
    ] {
        result_of(&mut applying(&calibration, release_of(&gguf)), "");
        assert_eq!(temperature(&scratch, &folder, &[]), want);
        fs::write(&weights, &other_weights).unwrap();
        let mut command = deciding(&scratch, &folder, &[]);
        assert_fails(&mut command, &[OTHER_MODEL, "in its weights"]);
        fs::write(&weights, &own_weights).unwrap();
    }
}

#[test]
fn an_adapter_and_its_calibration_move_between_the_artifacts_of_a_fine_tune() {
    let scratch = Scratch::new();
    let tuned = fixture("llama/adapter");
    let gguf = export_quickly(&scratch, &tuned, "Q8_0,safetensors", &[]);
    let folder = format!("{}/safetensors", release_of(&gguf));
    let adapter = train(&scratch, &gguf, "adapter");
    let flags = ["--calibration", &calibration_of(&scratch, &adapter, 2.0)];
    let on_folder = [flags, ["--base", &folder]].concat();
    assert_eq!(temperature(&scratch, &adapter, &on_folder), 2.0);
    let mut on_untuned = deciding(&scratch, &adapter, &["--base", &fixture("llama")]);
    assert_fails(&mut on_untuned, &[OTHER_BASE]);

    let flags = ["--calibration", &calibration_of(&scratch, &tuned, 2.0)];
    assert_fails(
        &mut deciding(&scratch, &adapter, &flags),
        &["in its adapter"],
    );
    let mut to_folder = exporting(&scratch, release_of(&gguf), "FP8", &[]);
    assert_fails(&mut to_folder, &[&folder]);
}

#[test]
fn an_adapter_takes_a_calibration_that_was_fitted_on_a_release_of_its_base() {
    let scratch = Scratch::new();
    let adapter = train(&scratch, &fixture("llama"), "adapter");
    let gguf = export_quickly(&scratch, &fixture("llama"), "Q8_0", &[]);
    let named = format!("t={adapter}");
    let server = Server::start(&["serve", "--model", &gguf, "--adapter", &named]);
    let rows = scratch.write("held-out.jsonl", learnable_rows(2..4));
    let reads = scratch.path("reads");
    let mut command = fulmen(&["read", "--endpoint", &server.url, "--endpoint-model", "t"]);
    result_of(command.args(["--data", &rows, "--out", &reads]), "");
    let calibration = calibration_from(&scratch, &reads, 2.0);
    result_of(&mut applying(&calibration, &adapter), "");
    assert_eq!(temperature(&scratch, &adapter, &[]), 2.0);
}

#[test]
fn a_reference_must_be_the_model_before_its_quantization() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let gguf = export_quickly(&scratch, &model, "Q8_0,safetensors", &[]);
    let rows = scratch.write("gate.jsonl", learnable_rows(0..2));
    let gating = |model: &str, reference: &str| {
        let flags = ["--data", &rows, "--reference", reference];
        exporting(&scratch, model, "Q8_0", &flags)
    };
    let other_rope = scratch.copy("llama", "rope");
    change_rope_theta(&scratch, "rope");
    for (model, reference, fault) in [
        (
            &model,
            &fixture("qwen3_5"),
            "another architecture or config",
        ),
        (&model, &other_rope, "another architecture or config"),
        (&model, &gguf, "more coarsely quantized"),
        (&gguf, &other, "not among the model's sources"),
    ] {
        assert_fails(&mut gating(model, reference), &[fault, ALLOW]);
    }
    let sibling = format!("{}/safetensors", release_of(&gguf));
    result_of(&mut gating(&gguf, &sibling), "");
    result_of(gating(&gguf, &other).arg(ALLOW), "");

    // This file lists no source, like another tool's.
    let old = fs::read(fixture("compatibility/0.1.0/run/release/tiny-Q8_0.gguf")).unwrap();
    let flags = ["--data", &rows, "--reference", &model];
    let gated = export_quickly(&scratch, &scratch.write("old.gguf", old), "Q8_0", &flags);
    let card = fs::read_to_string(format!("{}/README.md", release_of(&gated))).unwrap();
    assert!(card.contains("The reference is model, whose"), "{card}");
    assert!(!card.contains("source's accuracy"), "{card}");
}

#[test]
fn an_importance_matrix_of_the_gates_rows_is_refused() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..4));
    let gguf = export_quickly(&scratch, &model, "Q4_K_M", &["--data", &rows]);
    let imatrix = format!("{}/imatrix.gguf", release_of(&gguf));
    let mut command = exporting(&scratch, &model, "Q4_K_M", &["--imatrix", &imatrix]);
    assert_fails(command.args(["--data", &rows]), &["on the gate's rows"]);
    let others = scratch.write("others.jsonl", learnable_rows(4..6));
    let flags = ["--imatrix", &imatrix, "--data", &others];
    export_quickly(&scratch, &model, "Q4_K_M", &flags);
}

#[test]
fn a_release_that_lost_its_tower_answers_text_and_is_exported_only_as_text() {
    let scratch = Scratch::new();
    let gguf = export(&scratch, &fixture("qwen3_5"), "Q8_0", &[]);
    let release = release_of(&gguf);
    let tower = "mmproj-qwen3_5-F16.gguf";
    fs::remove_file(format!("{release}/{tower}")).unwrap();
    let (_, notices) = result_of(&mut deciding(&scratch, release, &[]), "");
    assert!(notices.contains("images are refused"), "{notices}");
    let mut command = exporting(&scratch, release, "Q8_0", &[]);
    assert_fails(&mut command, &[tower, "missing", "--text-only"]);
    let (_, notices) = result_of(command.arg("--text-only"), "");
    assert!(!notices.contains(tower), "{notices}");
    assert_eq!(run(&["verify", release, "--partial"])["ok"], true);
}

#[test]
fn a_reload_takes_applied_temperatures_but_not_those_of_another_model() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let gguf = export_quickly(&scratch, &model, "Q8_0", &[]);
    let log = scratch.path("log.jsonl");
    let serve = || Server::start(&["serve", "--model", &gguf, "--log-reads", &log]);
    let in_force = |server: &Server| server.send("/health", None).1["temperature_by_type"].take();

    let server = serve();
    let calibration = calibration_of(&scratch, &model, 2.0);
    result_of(&mut applying(&calibration, &gguf), "");
    assert_eq!(server.send(RELOAD, Some(b"")).0, 200);
    assert_eq!(in_force(&server)["noul"], 2.0);
    drop(server);

    // The file has other bytes now, and the server still continues its log.
    let server = serve();
    let of_other = calibration_of(&scratch, &other, 3.0);
    let replacement = export_quickly(&scratch, &other, "Q8_0", &["--calibration", &of_other]);
    fs::rename(replacement, &gguf).unwrap();
    let (status, body) = server.send(RELOAD, Some(b""));
    assert_eq!(status, 422);
    assert!(body.to_string().contains("now another model"), "{body}");
    assert_eq!(in_force(&server)["noul"], 2.0);

    let server = Server::start(&["serve", "--model", &model, "--calibration", &calibration]);
    fs::rename(of_other, &calibration).unwrap();
    assert_eq!(server.send(RELOAD, Some(b"")).0, 422);
    assert_eq!(in_force(&server)["noul"], 2.0);
}

#[test]
fn a_release_that_lost_a_listed_file_is_refused() {
    let scratch = Scratch::new();
    let gguf = export_quickly(&scratch, &fixture("llama"), "Q8_0,FP8", &["--stock"]);
    let release = Path::new(&gguf).parent().unwrap().to_str().unwrap();
    fs::remove_file(&gguf).unwrap();
    fs::remove_file(format!("{release}/FP8/decision.json")).unwrap();
    let mut command = deciding(&scratch, release, &[]);
    assert_fails(&mut command, &["decision.json", "missing"]);

    // Only the stock copy is left, which has no temperatures.
    fs::remove_dir_all(format!("{release}/FP8")).unwrap();
    assert_fails(&mut command, &["llama-Q8_0.gguf", "missing"]);
}

#[test]
fn a_changed_config_makes_a_run_start_over() {
    let scratch = Scratch::new();
    scratch.copy("llama", "model");
    scratch.write("rows.jsonl", learnable_rows(0..2));
    let recipe = "model = \"model\"\n[data]\ntrain = \"rows.jsonl\"\n\
                  [export]\nto = [\"F32\"]\nself_check = false\n";
    let recipe = scratch.write("recipe.toml", recipe);
    let skipped_stages = || {
        let mut command = fulmen(&["run", &recipe, "--out", &scratch.path("run")]);
        result_of(&mut command, "").1.matches("up to date").count()
    };
    assert_eq!(skipped_stages(), 0);
    assert_eq!(skipped_stages(), 2);
    change_rope_theta(&scratch, "model");
    assert_eq!(skipped_stages(), 0);
}

#[test]
fn reads_do_not_resume_or_merge_across_a_changed_config() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let first_shard = read(&scratch, &model, &["--shard", "1/2"]);
    // A journal with no rows yet. Its rows are lines 1 and 2.
    let lines = [1u64.to_le_bytes(), 2u64.to_le_bytes()].concat();
    let journal = json!({
        "format": "fulmen-read-journal",
        "version": 1,
        "made_from": made_from(&read(&scratch, &model, &[])),
        "attention_mode": "causal",
        "lines_sha256": fulmen_formats::sha256(lines),
    });
    scratch.write("out.partial", format!("{journal}\n"));
    let resuming = |model: &str| {
        let mut command = fulmen(&["read", "--model", model, "--out", &scratch.path("out")]);
        command.args(["--data", &scratch.path("rows.jsonl")]);
        command
    };

    change_rope_theta(&scratch, "model");
    assert_fails(&mut resuming(&model), &["unfinished read of another model"]);
    let second_shard = read(&scratch, &model, &["--shard", "2/2"]);
    let mut merge = fulmen(&["eval", "--reads", &first_shard, &second_shard]);
    assert_fails(&mut merge, &["different weights, configs or tokenizers"]);
    // The first model resumes under any name.
    result_of(&mut resuming(&fixture("llama")), "");
}

#[test]
fn old_files_are_checked_by_their_hashes() {
    let scratch = Scratch::new();
    let command = among_old_files(&scratch);
    let [_, other] = two_models(&scratch);
    let decide = |flags: &str| command(&format!("decide request.json {flags}"));
    let on_other = ["--base", &other];
    assert_fails(decide("--model run/adapter").args(on_other), &[OTHER_BASE]);
    let flags = "--model example/tiny --calibration run/calibration.json";
    assert_fails(&mut decide(flags), &[OTHER_MODEL, "adapter"]);

    for line in [
        "export --model example/tiny --to Q8_0 --no-self-check --out base",
        "export --model run/adapter --to F32 --no-self-check --out tuned",
        "decide request.json --model run/adapter --base base",
        "decide request.json --model tuned --calibration run/calibration.json",
        "decide request.json --model run/release --calibration run/calibration.json",
        "eval --reads run/test-reads-after.jsonl --calibration run/calibration.json",
    ] {
        result_of(&mut command(line), "");
    }
}

#[test]
fn an_old_log_is_continued_after_its_file_gets_new_temperatures() {
    let scratch = Scratch::new();
    let command = among_old_files(&scratch);
    let published = repository("calibration/h2o-lightning-4b.json");
    result_of(&mut applying(&published, &scratch.path("run/release")), "");
    let mut serve = command("serve --model run/release --log-reads log.jsonl");
    let server = Server::spawn(&mut serve);
    let (_, health) = server.send("/health", None);
    assert_eq!(health["temperature_by_type"]["noul"], 0.8);
}
