//! `calibrate --undo` and the history of refits. The oracle is the target's own earlier bytes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fulmen_formats::sha256;
use fulmen_formats::time::Timestamp;

use super::applying::{apply_file, apply_fit, export_release, unusual_gguf};
use super::*;

const HISTORY: &str = "calibration-history.json";

/// The hash of every file under `path`.
fn hashes_under(path: impl AsRef<Path>) -> BTreeMap<PathBuf, String> {
    let path = path.as_ref();
    match fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| hashes_under(entry.unwrap().path()))
            .collect(),
        Err(_) => BTreeMap::from([(path.into(), sha256(fs::read(path).unwrap()))]),
    }
}

/// Applies `temperature` for every type, and a floor, which a GGUF file keeps in a further key.
fn apply(temperature: f64, target: &str) {
    let scratch = Scratch::new();
    let causal = json!({
        "choice": temperature, "noul": temperature, "score": temperature, "noul_floor": 0.9,
    });
    let calibration = write_calibration(&scratch, "c.json", causal);
    json_output(&mut apply_file(&calibration, target));
}

fn undo(target: &str) -> Command {
    fulmen(&["calibrate", "--undo", target])
}

/// Applies a refit to each of `targets`, and undoes them. Each undo must bring back every file
/// under `folder` as it was before its refit, with the history, and leave no other.
#[track_caller]
fn assert_undone_in_turn(folder: &str, targets: &[&str]) {
    let mut states = Vec::new();
    for (index, target) in targets.iter().enumerate() {
        states.push(hashes_under(folder));
        apply(2.5 + index as f64, target);
        assert_ne!(states[index], hashes_under(folder), "{target}");
    }
    for target in targets.iter().rev() {
        let applied = hashes_under(folder);
        let planned = json_output(undo(target).arg("--dry-run"));
        assert_eq!(hashes_under(folder), applied, "{target}");
        let done = json_output(&mut undo(target));
        assert_eq!(planned, done, "{target}");
        assert_eq!(Some(hashes_under(folder)), states.pop(), "{target}");
    }
    assert_fails(&mut undo(targets[0]), &["no refit to undo"]);
}

/// Exports a release with a GGUF file and a folder, whose calibration has a band.
fn release_in(scratch: &Scratch) -> String {
    let bands = json!([{"type": "choice", "options": [3, 5], "temperature": 0.2}]);
    let causal = json!({"choice": 0.7, "noul": 0.6, "score": 1, "bands": bands});
    let shipped = write_calibration(scratch, "shipped.json", causal);
    let release = scratch.path("out");
    json_output(export_release(&shipped, &release).arg("--no-self-check"));
    release
}

#[test]
fn a_gguf_file_gets_its_bytes_back() {
    let scratch = Scratch::new();
    // The refit removes the key of the band, changes one key, and adds others.
    let mut bytes = unusual_gguf(&["noul.2", "score"]);
    // The last byte of the header's padding comes before the tensor's 17.
    let padding = bytes.len() - 18;
    bytes[padding] = 0xFF;
    let gguf = scratch.write("x.gguf", bytes);
    assert_undone_in_turn(&scratch.path(""), &[&gguf, &gguf]);
}

#[test]
fn h2os_folder_gets_its_bytes_back() {
    let scratch = Scratch::new();
    let config = "\u{feff}{\r\n\t\"model\" : \"m\", \"temperature\": 0.80, \"key\": \"s3cret\"}";
    let hash = sha256(config).to_uppercase();
    let listed = json!({"serve_config.json": hash, "serve_config_two_way.json": hash});
    let manifest = json!({"models": {}, "source_files": listed});
    let main = scratch.write("h2o/serve_config.json", config);
    scratch.write("h2o/serve_config_two_way.json", config);
    scratch.write("h2o/artifact_manifest.json", manifest.to_string());
    let folder = scratch.path("h2o");
    assert_undone_in_turn(&folder, &[&folder, &main]);

    apply(2.0, &folder);
    let history = fs::read_to_string(format!("{folder}/{HISTORY}")).unwrap();
    assert!(!history.contains("s3cret"), "{history}");
}

#[test]
fn files_that_share_h2os_manifest_are_undone_in_any_order() {
    let scratch = Scratch::new();
    let bytes = unusual_gguf(&["noul"]);
    let entry = json!({"sha256": sha256(&bytes), "bytes": bytes.len()});
    let manifest = json!({"models": {"a.gguf": entry, "b.gguf": entry}});
    scratch.write("h2o/artifact_manifest.json", format!("{manifest:#}"));
    let files = ["h2o/a.gguf", "h2o/b.gguf"].map(|name| scratch.write(name, &bytes));
    let before = hashes_under(scratch.path(""));
    for file in &files {
        apply(3.0, file);
    }
    for file in &files {
        json_output(&mut undo(file));
    }
    assert_eq!(hashes_under(scratch.path("")), before);
}

#[test]
fn a_model_or_adapter_folder_gets_its_bytes_back() {
    let scratch = Scratch::new();
    // Neither has a `decision.json`, so the first refit creates that file.
    let model = scratch.copy("llama", "model");
    let adapter = scratch.copy("llama/adapter", "adapter");
    scratch.edit("adapter/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!(model);
    });
    for folder in [&adapter, &model] {
        assert_undone_in_turn(&scratch.path(""), &[folder, folder]);
    }
}

#[test]
fn a_release_gets_its_bytes_back_and_verifies_throughout() {
    let scratch = Scratch::new();
    let release = release_in(&scratch);
    let gguf = scratch.path("out/llama-Q8_0.gguf");
    let folder = scratch.path("out/safetensors");
    assert_undone_in_turn(&release, &[&release, &gguf, &folder, &release]);

    apply(2.0, &folder);
    apply(3.0, &gguf);
    assert_eq!(run(&["verify", &release])["ok"], true);
    assert_fails(&mut undo(&folder), &["llama-Q8_0.gguf; undo that one"]);
    // The release's own name stands for whatever its latest refit was applied to.
    let undone = json_output(&mut undo(&release));
    assert_eq!(undone["refit"]["artifact"], "llama-Q8_0.gguf");
    assert_eq!(run(&["verify", &release])["ok"], true);

    // The history goes with the release that it describes.
    let shipped = scratch.path("shipped.json");
    json_output(export_release(&shipped, &release).args(["--no-self-check", "--overwrite"]));
    assert!(!Path::new(&release).join(HISTORY).exists());
}

#[test]
fn inspect_shows_each_refit_with_its_time_and_evidence_wherever_the_model_is_moved() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    apply(2.0, &model);
    let started = Timestamp::now();
    let fitted = json_output(apply_fit(&model).arg("--always-refit"));
    let moved = scratch.path("moved");
    fs::rename(&model, &moved).unwrap();

    let history = run(&["inspect", &moved])["history"].take();
    assert_eq!(history.as_array().unwrap().len(), 2);
    let refit = &history[1];
    let time: Timestamp = refit["time"].as_str().unwrap().parse().unwrap();
    assert!(started <= time && time <= Timestamp::now());
    assert_eq!(refit["applied"]["fits"], fitted["fits"]);
    assert_eq!(refit["replaced"]["causal"]["choice"], 2.0);
    assert_eq!(refit["changes"][0]["file"], "decision.json");
    let text = String::from_utf8(finish(&mut fulmen(&["inspect", &moved]), "").stdout).unwrap();
    assert_mentions(&text, &format!("Refit of {time}"));
    assert_mentions(&text, "on 100 questions");

    // Another machine needs nothing but the folder.
    let undone = json_output(undo(&moved).env("FULMEN_HOME", scratch.path("elsewhere")));
    assert_eq!(undone["undone"]["changes"][0]["after"], 2.0);
    assert_eq!(run(&["inspect", &moved])["history"], json!([history[0]]));
}

#[test]
fn an_undo_loses_no_later_edit() {
    let scratch = Scratch::new();
    let release = release_in(&scratch);
    let manifest = format!("{release}/manifest.json");
    let exported = fs::read(&manifest).unwrap();
    apply(2.0, &release);
    let card = scratch.write("out/README.md", "mine");

    let decision = fs::read_to_string(scratch.path("out/safetensors/decision.json")).unwrap();
    scratch.write("out/safetensors/decision.json", format!("{decision}\n"));
    let edited = hashes_under(&release);
    assert_fails(&mut undo(&release), &["decision.json: it has changed"]);
    assert_eq!(hashes_under(&release), edited);

    scratch.write("out/safetensors/decision.json", decision);
    let (_, notices) = result_of(&mut undo(&release), "");
    assert_mentions(&notices, "README.md has been edited");
    assert_eq!(fs::read_to_string(card).unwrap(), "mine");
    assert!(fs::read(manifest).unwrap() == exported);
}

/// A kill between the history and the files leaves this state, in `--apply` and in `--undo`.
#[test]
fn an_entry_whose_files_are_as_before_it_counts_for_nothing() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    apply(2.0, &model);
    let first = hashes_under(&model);
    let decision = fs::read(scratch.path("model/decision.json")).unwrap();
    let refit_count = || {
        let history = run(&["inspect", &model])["history"].take();
        history.as_array().unwrap().len()
    };
    let interrupt_a_refit = || {
        apply(3.0, &model);
        scratch.write("model/decision.json", &decision);
    };

    // The undo stops there, and does not go on to the refit before.
    interrupt_a_refit();
    assert_eq!(refit_count(), 1);
    let (_, notices) = result_of(&mut undo(&model), "");
    assert_mentions(&notices, "already as they were");
    assert_eq!(hashes_under(&model), first);

    interrupt_a_refit();
    apply(4.0, &model);
    assert_eq!(refit_count(), 2);
    json_output(&mut undo(&model));
    assert_eq!(hashes_under(&model), first);
}

#[test]
fn a_damaged_history_changes_nothing() {
    let scratch = Scratch::new();
    let config = scratch.write(
        "h2o/serve_config.json",
        r#"{"model": "m", "temperature": 0.8}"#,
    );
    let folder = scratch.path("h2o");
    apply(2.0, &folder);
    fs::copy(config, scratch.path("neighbour.json")).unwrap();
    let name = format!("h2o/{HISTORY}");
    let intact = read_json(&scratch.path(&name));

    for (pointer, value, cause) in [
        ("splices/0/text", json!("0.9"), "is damaged"),
        ("splices/0/at", json!(u64::MAX), "is damaged"),
        ("file", json!("../neighbour.json"), "it has changed"),
    ] {
        let mut history = intact.clone();
        let pointer = format!("/refits/0/files/0/{pointer}");
        *history.pointer_mut(&pointer).unwrap() = value;
        scratch.write(&name, history.to_string());
        let before = hashes_under(scratch.path(""));
        assert_fails(&mut undo(&folder), &[cause]);
        assert_eq!(hashes_under(scratch.path("")), before);
    }
}

#[test]
fn a_replaced_url_is_restored_but_never_shared() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    apply(2.0, &model);
    let history = scratch.path(&format!("model/{HISTORY}"));
    fs::remove_file(&history).unwrap();
    // Fulmen 0.1.0 wrote a server's URL into a calibration.
    scratch.edit("model/decision.json", |decision| {
        decision["calibration"]["made_from"] = json!({"endpoint": "http://inside.example"});
    });
    let before = hashes_under(&model);

    apply(3.0, &model);
    for file in [history, scratch.path("model/decision.json")] {
        let text = fs::read_to_string(file).unwrap();
        assert!(!text.contains("inside.example"), "{text}");
    }
    let elsewhere = scratch.path("elsewhere");
    assert_fails(
        undo(&model).env("FULMEN_HOME", elsewhere),
        &["only on the machine"],
    );
    json_output(&mut undo(&model));
    assert_eq!(hashes_under(&model), before);
}
