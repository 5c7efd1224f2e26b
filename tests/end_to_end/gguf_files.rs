//! GGUF files that llama.cpp writes and Fulmen only reads: with other block types, split into
//! parts, or with fused tensors. `tests/oracles/make_gguf_files.py` made the fixtures.

use std::fs;
use std::path::Path;

use fulmen_formats::gguf::{self, Gguf};
use fulmen_formats::{StoredTensor, TensorHeader, sha256};
use fulmen_loader::ModelFiles;
use fulmen_models::Checkpoint;
use serde_json::json;

use crate::support::*;
use crate::weights::wide_model;

/// The file that the parts in `gguf/parts` were split from.
const UNSPLIT: &str = "llama-llama-cpp-Q8_0.gguf";

/// A Llama of one layer, whose matrices are in Q4_0, Q4_1, IQ4_XS, Q3_K and Q2_K.
pub fn block_types_file() -> String {
    fixture("gguf/block-types.gguf")
}

/// transformers' logits for the fixture request, on that file as gguf-py dequantizes it.
pub fn block_types_logits() -> Vec<f64> {
    numbers(&read_json(&fixture("gguf/reference.json"))["block_types_logits"])
}

fn open(file: &str) -> Gguf {
    Gguf::open(Path::new(file)).unwrap()
}

fn write(file: &str, content: &Gguf) {
    let header = |(name, tensor): (&String, &StoredTensor)| TensorHeader {
        name: name.clone(),
        encoding: tensor.encoding(),
        shape: tensor.shape().into(),
    };
    let headers: Vec<TensorHeader> = content.tensors.iter().map(header).collect();
    gguf::write(
        Path::new(file),
        &content.metadata,
        &headers,
        |index, out| out.write_all(content.tensors[index].bytes()),
    )
    .unwrap();
}

fn edit(file: &str, change: impl FnOnce(&mut Gguf)) {
    let mut content = open(file);
    change(&mut content);
    write(file, &content);
}

fn part(folder: &str, number: usize) -> String {
    format!("{folder}/llama-{number:05}-of-00003.gguf")
}

fn base_identity(model: &str) -> String {
    let model = ModelFiles::open_path(Path::new(model)).unwrap();
    model
        .lineage()
        .unwrap()
        .model
        .base_identity
        .clone()
        .unwrap()
}

#[track_caller]
fn assert_is_refused(model: &str, causes: &[&str]) {
    assert_fails(&mut fulmen(&["inspect", model]), causes);
}

#[test]
fn five_block_types_give_transformers_logits() {
    let model = block_types_file();
    let types = &run(&["inspect", &model])["tensors"];
    for name in ["Q4_0", "Q4_1", "IQ4_XS", "Q3_K", "Q2_K"] {
        assert!(types.get(name).is_some(), "{types}");
    }
    for (device, limit) in [("cpu-exact", 1e-4), ("cpu-plain", 1e-4), ("cpu", 0.02)] {
        let got = logits(&decide(&model, &["--device", device]));
        assert_close(&got, &block_types_logits(), limit, device);
    }
}

#[test]
fn a_split_model_is_the_model_that_it_was_split_from() {
    let folder = fixture("gguf/parts");
    let want = logits(&decide(&fixture(UNSPLIT), &[]));
    for model in [part(&folder, 1), folder] {
        let response = decide(&model, &[]);
        assert_eq!(logits(&response), want);
        assert_eq!(response["model"], "llama");
        assert_eq!(base_identity(&model), base_identity(&fixture(UNSPLIT)));
    }
}

#[test]
fn an_adapter_finds_its_split_base_and_is_exported_as_one_file() {
    let scratch = Scratch::new();
    let folder = scratch.copy("gguf/parts", "parts");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let adapter = scratch.path("adapter");
    run(&[
        "train", "--model", &folder, "--data", &rows, "--out", &adapter,
    ]);
    let merged = export(&scratch, &adapter, "F32", &["--no-self-check"]);
    let want = logits(&decide(&adapter, &["--device", "cpu-exact"]));
    assert_close(&logits(&decide(&merged, &[])), &want, 1e-4, "merged");
}

#[cfg(unix)]
#[test]
fn a_change_to_any_part_is_seen_by_the_identity_and_by_a_server() {
    for number in [2, 3] {
        let scratch = Scratch::new();
        let folder = scratch.copy("gguf/parts", "parts");
        let before = base_identity(&folder);
        let server = Server::start(&["serve", "--model", &folder]);
        let request = json!({"state": "7", "questions": {"q": {"type": "noul"}}});
        server.ask(&request);

        crate::changed_files::negate_last_weights(&part(&folder, number));
        server.assert_refuses(&request, 503, "changed while it was in use");
        assert_ne!(base_identity(&folder), before);
    }
}

#[test]
fn a_part_that_is_missing_damaged_or_of_another_model_is_refused_by_name() {
    fn cut_off(file: &str) {
        fs::write(file, &fs::read(file).unwrap()[..2000]).unwrap();
    }
    fn replace_by_second(file: &str) {
        fs::copy(file.replace("00003-of", "00002-of"), file).unwrap();
    }
    fn change_tensor_count(file: &str) {
        edit(file, |part| part.metadata.set("split.tensors.count", 99));
    }
    fn repeat_a_tensor(file: &str) {
        let second = open(&file.replace("00003-of", "00002-of"));
        edit(file, |part| part.tensors.extend(second.tensors));
    }
    type Damage = fn(&str);
    let cases: [(Damage, &str); 5] = [
        (|file| fs::remove_file(file).unwrap(), "is missing"),
        (cut_off, "is cut off"),
        (replace_by_second, "not part 3 of this model's 3"),
        (change_tensor_count, "not part 3 of this model's 3"),
        (repeat_a_tensor, "is in an earlier part too"),
    ];
    for (damage, cause) in cases {
        let scratch = Scratch::new();
        let folder = scratch.copy("gguf/parts", "parts");
        damage(&part(&folder, 3));
        assert_is_refused(&folder, &[&part(&folder, 3), cause]);
    }
}

#[test]
fn parts_that_do_not_make_one_whole_model_are_refused() {
    let scratch = Scratch::new();
    let folder = scratch.copy("gguf/parts", "parts");
    let first_name = "llama-00001-of-00003.gguf";
    assert_is_refused(&part(&folder, 2), &["name the first part", first_name]);

    edit(&part(&folder, 3), |part| {
        part.tensors.pop();
    });
    assert_is_refused(&folder, &["hold 29 tensors, but should hold 30"]);

    let renamed = format!("{folder}/renamed.gguf");
    fs::rename(part(&folder, 1), &renamed).unwrap();
    assert_is_refused(&renamed, &["end its name with -00001-of-00003.gguf"]);
    let causes = ["several GGUF models", first_name, "renamed.gguf"];
    assert_is_refused(&folder, &causes);
}

#[test]
fn a_file_that_was_joined_from_parts_is_whole() {
    let scratch = Scratch::new();
    let joined = scratch.write("joined.gguf", fs::read(fixture(UNSPLIT)).unwrap());
    // llama-gguf-split keeps the first part's keys, and sets the count to 0.
    edit(&joined, |file| {
        file.metadata = open(&part(&fixture("gguf/parts"), 1)).metadata;
        file.metadata.set("split.count", 0);
    });
    assert_eq!(base_identity(&joined), base_identity(&fixture(UNSPLIT)));
}

#[test]
fn a_calibration_is_applied_to_the_first_part_alone() {
    let scratch = Scratch::new();
    let folder = scratch.copy("gguf/parts", "parts");
    // An export has the decision keys, which the converter's file lacks.
    let exported = open(&export(&scratch, &folder, "Q8_0", &["--no-self-check"]));
    edit(&part(&folder, 1), |first| {
        first.metadata.0.extend(exported.metadata.0);
    });
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let reads = scratch.path("reads.jsonl");
    run(&["read", "--model", &folder, "--data", &rows, "--out", &reads]);
    let text = fs::read_to_string(&reads).unwrap();
    let header: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let apply = |target: &str, temperature: f64| {
        let calibration = json!({
            "format": "fulmen-calibration",
            "version": 1,
            "causal": {"choice": temperature, "noul": 1, "score": 1},
            "made_from": header["made_from"],
        });
        let file = scratch.write("calibration.json", calibration.to_string());
        fulmen(&["calibrate", "--calibration", &file, "--apply", target])
    };

    let first_part = fs::read(part(&folder, 1)).unwrap();
    for (target, temperature) in [(&folder, 2.0), (&part(&folder, 1), 3.0)] {
        result_of(&mut apply(target, temperature), "");
        let read = &decide(&folder, &[])["debug"]["team"][0];
        assert_eq!(read["temperature"], temperature);
    }
    assert_fails(&mut apply(&part(&folder, 2), 4.0), &["name the first part"]);

    assert_eq!(
        run(&["inspect", &folder])["history"][1]["changes"][0]["after"],
        3.0
    );
    for target in [&folder, &part(&folder, 1)] {
        run(&["calibrate", "--undo", target]);
    }
    assert!(fs::read(part(&folder, 1)).unwrap() == first_part);
    let original = fixture("gguf/parts");
    assert_eq!(names_in(&folder), names_in(&original));
    for number in [2, 3] {
        let bytes = fs::read(part(&folder, number)).unwrap();
        assert!(bytes == fs::read(part(&original, number)).unwrap());
    }
}

/// Joins the queries, keys and values of each layer that has all three into one tensor. Returns
/// the hash of each such tensor, by its name.
fn fuse_qkv(file: &mut Gguf) -> serde_json::Value {
    let mut hashes = json!({});
    let names: Vec<String> = file.tensors.keys().cloned().collect();
    for layer in names
        .iter()
        .filter_map(|name| name.strip_suffix("attn_v.weight"))
    {
        let matrices = ["attn_q", "attn_k", "attn_v"].map(|kind| {
            let name = format!("{layer}{kind}.weight");
            file.tensors.shift_remove(&name).unwrap()
        });
        let bytes = matrices.each_ref().map(|matrix| &**matrix.bytes()).concat();
        let rows = matrices.iter().map(|matrix| matrix.shape()[0]).sum();
        let shape = vec![rows, matrices[0].shape()[1]];
        let name = format!("{layer}attn_qkv.weight");
        hashes[&name] = sha256(&bytes).into();
        let fused = StoredTensor::new(matrices[0].encoding(), shape, bytes.into());
        file.tensors.insert(name, fused);
    }
    hashes
}

/// Asserts that `file` holds the same model once it is fused. Returns the fused tensors' hashes.
#[track_caller]
fn assert_loads_when_fused(scratch: &Scratch, file: &str) -> serde_json::Value {
    let mut content = open(file);
    let hashes = fuse_qkv(&mut content);
    let fused_file = scratch.path("fused.gguf");
    write(&fused_file, &content);

    let fused = Checkpoint::open_gguf(Path::new(&fused_file)).unwrap();
    let plain = Checkpoint::open_gguf(Path::new(file)).unwrap();
    assert_eq!(fused.config(), plain.config());
    for (spec, _) in plain.tensors() {
        let name = &spec.name;
        assert!(fused.values(name) == plain.values(name), "{name}");
    }
    hashes
}

#[test]
fn the_converters_fused_queries_keys_and_values_load_as_separate_ones() {
    let reference = read_json(&fixture("gguf/reference.json"));
    for architecture in ARCHITECTURES {
        let file = fixture(&format!("{architecture}-llama-cpp-Q8_0.gguf"));
        let hashes = assert_loads_when_fused(&Scratch::new(), &file);
        assert_eq!(hashes, reference["fused_sha256"][architecture]);
    }
}

#[test]
fn gemmas_full_attention_keeps_values_of_its_own_when_they_are_fused() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "gemma4", |config| {
        let text = &mut config["text_config"];
        text["attention_k_eq_v"] = false.into();
        text["num_hidden_layers"] = 2.into();
        text["layer_types"] = json!(["sliding_attention", "full_attention"]);
    });
    let file = export(&scratch, &model, "F16", &["--text-only", "--no-self-check"]);
    let hashes = assert_loads_when_fused(&scratch, &file);
    assert!(hashes.get("blk.1.attn_qkv.weight").is_some());
}

#[test]
fn a_matrix_that_is_stored_both_fused_and_alone_is_refused() {
    let scratch = Scratch::new();
    let mut content = open(&fixture(UNSPLIT));
    let separate = content.tensors.clone();
    fuse_qkv(&mut content);
    content.tensors.extend(separate);
    let file = scratch.path("both.gguf");
    write(&file, &content);
    assert_is_refused(&file, &["blk.0.attn_qkv.weight is unknown"]);
}
