//! Bad files give one clear message, no panic and no output.

use std::fs;
use std::net::TcpListener;

use fulmen_formats::{Encoding, StoredTensor};
use serde_json::json;

use crate::support::*;
use crate::weights::{weights_of, write_weights};

/// Asserts that `export`, `train` and `read` each fail on `model` with a message that contains all
/// of `causes`, and leave the scratch folder as it was.
#[track_caller]
fn assert_model_is_refused(scratch: &Scratch, model: &str, causes: &[&str]) {
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let out = scratch.path("new/out");
    let before = scratch.entries();
    for arguments in [
        ["export", "--to", "Q8_0"],
        ["train", "--data", &data],
        ["read", "--data", &data],
    ] {
        assert_fails(
            fulmen(&arguments).args(["--model", model, "--out", &out]),
            causes,
        );
        assert_eq!(scratch.entries(), before);
    }
}

/// Writes the first nine tenths of the fixture `source` to `name`, and returns its path.
fn write_cut_off(scratch: &Scratch, source: &str, name: &str) -> String {
    let bytes = fs::read(fixture(source)).unwrap();
    scratch.write(name, &bytes[..bytes.len() * 9 / 10])
}

#[test]
fn a_cut_off_gguf_file_is_refused() {
    let scratch = Scratch::new();
    let gguf = write_cut_off(&scratch, "llama-llama-cpp-Q8_0.gguf", "model.gguf");
    assert_model_is_refused(&scratch, &gguf, &["model.gguf is cut off"]);
}

#[test]
fn a_folder_that_is_no_model_is_refused_with_the_models_inside_it() {
    let scratch = Scratch::new();
    let run = scratch.path("run");
    scratch.write("run/notes.txt", "");
    assert_model_is_refused(&scratch, &run, &["the folder has no config.json"]);

    let adapter = scratch.copy("llama/adapter", "run/adapter");
    let gguf = scratch.write("run/model.gguf", "");
    assert_model_is_refused(&scratch, &run, &[&format!("in it: {adapter}, {gguf}")]);
}

#[test]
fn a_cut_off_file_in_a_model_folder_is_refused() {
    let scratch = Scratch::new();
    let base = scratch.copy("llama", "base");
    let adapter = scratch.copy("llama/adapter", "base/adapter");
    write_cut_off(
        &scratch,
        "llama/adapter/adapter_model.safetensors",
        "base/adapter/adapter_model.safetensors",
    );
    assert_model_is_refused(
        &scratch,
        &adapter,
        &["adapter_model.safetensors is cut off"],
    );
    write_cut_off(&scratch, "llama/tokenizer.json", "base/tokenizer.json");
    assert_model_is_refused(&scratch, &base, &["tokenizer.json", "EOF"]);
    write_cut_off(
        &scratch,
        "llama/model.safetensors",
        "base/model.safetensors",
    );
    assert_model_is_refused(
        &scratch,
        &base,
        &["model.safetensors is cut off", "download or copy it again"],
    );
}

#[test]
fn a_wrong_config_value_is_named() {
    for (architecture, key, value, cause) in [
        (
            "llama",
            "/model_type",
            json!("mamba"),
            "Fulmen runs qwen3_5, gemma4, llama",
        ),
        (
            "llama",
            "/intermediate_size",
            json!(128),
            "model.layers.0.mlp.gate_proj.weight is [96, 64], but should be [128, 64]",
        ),
        (
            "llama",
            "/num_hidden_layers",
            json!(4),
            "model.layers.3.input_layernorm.weight is missing",
        ),
        (
            "llama",
            "/num_hidden_layers",
            json!(2),
            "model.layers.2.input_layernorm.weight is unknown",
        ),
        (
            "llama",
            "/num_hidden_layers",
            json!(1u64 << 60),
            "num_hidden_layers",
        ),
        (
            "llama",
            "/num_attention_heads",
            json!(0),
            "num_attention_heads is 0",
        ),
        (
            "llama",
            "/num_key_value_heads",
            json!(3),
            "must be a multiple",
        ),
        (
            "llama",
            "/hidden_size",
            json!("64"),
            "hidden_size: invalid type",
        ),
        (
            "llama",
            "/hidden_act",
            json!("relu"),
            "hidden_act is \"relu\"",
        ),
        ("llama", "/rope_theta", json!(-1), "rope_theta is -1"),
        (
            "gemma4",
            "/text_config/enable_moe_block",
            json!(true),
            "enable_moe_block",
        ),
        (
            "gemma4",
            "/text_config/layer_types/0",
            json!("chunked"),
            "layer_types has \"chunked\"",
        ),
        (
            "gemma4",
            "/text_config/sliding_window",
            json!(0),
            "sliding_window is 0",
        ),
        (
            "qwen3_5",
            "/text_config/linear_num_key_heads",
            json!(4),
            "linear_num_value_heads",
        ),
        (
            "qwen3_5",
            "/text_config/rope_parameters/partial_rotary_factor",
            json!(9),
            "rotary dimensions",
        ),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.copy(architecture, "model");
        scratch.edit("model/config.json", |config| {
            *config.pointer_mut(key).unwrap() = value
        });
        assert_model_is_refused(&scratch, &folder, &[cause]);
    }
}

#[test]
fn an_adapter_that_does_not_fit_its_base_is_refused() {
    let scratch = Scratch::new();
    let adapter = scratch.copy("llama/adapter", "adapter");
    for (key, value, cause) in [
        ("base_model_name_or_path", json!("/no/such/model"), "--base"),
        (
            "base_model_name_or_path",
            json!(fixture("gemma4")),
            "do not fit the base model",
        ),
        ("use_dora", json!(true), "use_dora is not supported"),
        ("init_lora_weights", json!("pissa_niter_4"), "plain LoRA"),
        (
            "target_modules",
            json!(["q_proj"]),
            "is left out by target_modules",
        ),
    ] {
        scratch.copy("llama/adapter", "adapter");
        scratch.edit("adapter/adapter_config.json", |config| {
            config["base_model_name_or_path"] = json!(fixture("llama"))
        });
        scratch.edit("adapter/adapter_config.json", |config| config[key] = value);
        assert_model_is_refused(&scratch, &adapter, &[cause]);
    }
}

#[test]
fn weights_that_are_not_finite_are_refused() {
    let scratch = Scratch::new();
    let folder = scratch.copy("llama", "model");
    let mut tensors = weights_of(&fixture("llama/model.safetensors"));
    let (_, tensor) = tensors
        .iter_mut()
        .find(|(name, _)| name.contains("layers.1.mlp.up_proj"))
        .unwrap();
    *tensor = StoredTensor::encode(Encoding::F32, vec![96, 64], &[f32::NAN; 96 * 64]);
    write_weights(&scratch.path("model/model.safetensors"), &tensors);
    assert_model_is_refused(&scratch, &folder, &["damaged"]);
}

#[test]
fn malformed_rows_are_each_named_by_file_and_line() {
    let scratch = Scratch::new();
    let good = learnable_rows(0..1);
    // Each record of `learnable_rows` starts with "it's". This record exceeds the context.
    let long = good.replace("it's", &"word ".repeat(2000));
    for (rows, causes) in [
        (
            // `good` ends with a newline, so line 2 is blank. Line 3 is cut off, line 4 is good,
            // and line 5 has the label 7.
            format!(
                "{good}\n{{\"state\": \n{good}{}",
                good.replace(":false}", ":7}")
            ),
            [
                "rows.jsonl, line 3: not valid JSON",
                "rows.jsonl, line 5: question \"q\"",
            ],
        ),
        (
            format!("{good}{long}"),
            ["rows.jsonl, line 2: ", "maximum context length"],
        ),
        (String::new(), ["rows.jsonl", "no labelled question"]),
    ] {
        let data = scratch.write("rows.jsonl", rows);
        for command in ["train", "read", "calibrate"] {
            assert_fails(
                &mut fulmen(&[
                    command,
                    "--model",
                    &fixture("llama"),
                    "--data",
                    &data,
                    "--out",
                    &scratch.path("out"),
                ]),
                &causes,
            );
            // Only the file of rows is there.
            assert_eq!(scratch.entries().len(), 1);
        }
    }
}

#[test]
fn a_reads_file_that_is_cut_off_newer_or_out_of_range_is_refused() {
    let scratch = Scratch::new();
    let reads = fs::read_to_string(fixture("reads.jsonl")).unwrap();
    for (text, cause) in [
        (
            // The header and eight reads.
            reads.split_inclusive('\n').take(9).collect::<String>(),
            "it holds 8 reads and its first line says 300",
        ),
        (
            reads.replace("\"version\": 1", "\"version\": 2"),
            "upgrade Fulmen",
        ),
        (
            reads
                // `gold` is the index of the right option. These edits put the first out of range.
                .replacen("\"gold\": ", "\"gold\": 9", 1)
                .replace(" 90", " 9"),
            "line 2: \"gold\"",
        ),
        (learnable_rows(0..2), "fulmen-reads"),
    ] {
        assert_fails(
            &mut fulmen(&["eval", "--reads", &scratch.write("reads.jsonl", text)]),
            &[cause],
        );
    }
}

#[test]
fn a_calibration_file_with_a_bad_value_or_key_is_refused() {
    let scratch = Scratch::new();
    let shipped = fs::read_to_string(repository("calibration/h2o-lightning-31b.json")).unwrap();
    for (from, to, cause) in [
        // In the shipped file, 0.6 is a yes/no temperature and 0.801 is the yes/no floor.
        ("0.6,", "0,", "noul temperature is 0"),
        ("0.801", "0.3", "noul_floor is 0.3"),
        ("\"score", "\"scor", "scor"),
    ] {
        let calibration = scratch.write("calibration.json", shipped.replace(from, to));
        assert_fails(
            &mut fulmen(&["inspect", &fixture("llama"), "--calibration", &calibration]),
            &["calibration.json", cause],
        );
    }
}

#[test]
fn read_never_replaces_its_input() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    assert_fails(
        &mut fulmen(&[
            "read",
            "--model",
            &fixture("llama"),
            "--data",
            &data,
            "--out",
            &data,
        ]),
        &["is not a fulmen-reads file"],
    );
}

#[test]
fn run_never_writes_into_a_folder_of_other_files() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..2));
    let recipe = scratch.write("recipe.toml", format!("model = '{}'", fixture("llama")));
    assert_fails(
        &mut fulmen(&["run", &recipe, "--out", &scratch.path("")]),
        &["not from a run"],
    );
}

#[test]
fn an_unreachable_hub_gives_an_error_and_leaves_no_files() {
    let scratch = Scratch::new();
    let cache = Scratch::new();
    // Our own loopback listener, which hangs up on every caller.
    let hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", hub.local_addr().unwrap());
    std::thread::spawn(move || hub.incoming().for_each(drop));

    let mut export = fulmen(&[
        "export",
        "--model",
        "acme/tiny",
        "--to",
        "Q8_0",
        "--out",
        &scratch.path("out"),
    ]);
    export
        .env("HF_HUB_CACHE", cache.path(""))
        .env("HF_ENDPOINT", endpoint)
        .env("NO_PROXY", "127.0.0.1");
    assert_fails(&mut export, &["acme/tiny", "HF_HUB_OFFLINE"]);
    assert_fails(
        export.env_remove("HF_HUB_OFFLINE"),
        &["acme/tiny", "cannot be reached", "HF_ENDPOINT"],
    );

    // This listener never answers.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    export
        .env(
            "HF_ENDPOINT",
            format!("http://{}", silent.local_addr().unwrap()),
        )
        .env("HF_HUB_ETAG_TIMEOUT", "1");
    assert_fails(&mut export, &["no answer in 1 s"]);
    assert!(scratch.entries().is_empty());
    assert!(cache.entries().is_empty());
}

#[test]
fn a_request_file_that_is_not_json_is_refused_with_the_position() {
    let scratch = Scratch::new();
    let request = scratch.write("request.json", "{\"state\": 1,}");
    let message =
        "error: the request is not valid JSON: key must be a string at line 1 column 13\n";
    assert_fails(
        &mut fulmen(&["decide", &request, "--model", &fixture("llama")]),
        &[message],
    );
}

#[test]
fn an_adapter_that_lost_a_layer_is_refused() {
    let scratch = Scratch::new();
    scratch.copy("llama", "base");
    let adapter = scratch.copy("llama/adapter", "base/adapter");
    let mut tensors = weights_of(&fixture("llama/adapter/adapter_model.safetensors"));
    tensors.retain(|(name, _)| !name.contains(".layers.1."));
    write_weights(&format!("{adapter}/adapter_model.safetensors"), &tensors);
    assert_model_is_refused(
        &scratch,
        &adapter,
        &["layers.1.self_attn.q_proj.lora_A.weight is missing"],
    );
}

#[test]
fn an_adapters_base_is_never_overwritten_and_must_not_change() {
    let scratch = Scratch::new();
    let base = scratch.copy("llama", "out/base");
    let adapter = scratch.path("adapter");
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let train = |out: &str| {
        fulmen(&[
            "train",
            "--model",
            &base,
            "--data",
            &data,
            "--out",
            out,
            "--overwrite",
        ])
    };
    result_of(&mut train(&adapter), "");
    assert_fails(&mut train(&base), &["holds the model"]);
    let mut export = fulmen(&[
        "export",
        "--model",
        &adapter,
        "--to",
        "F16",
        "--overwrite",
        "--out",
    ]);
    assert_fails(export.arg(scratch.path("out")), &["holds the model"]);

    let mut weights = fs::read(format!("{base}/model.safetensors")).unwrap();
    // One flipped bit changes the hash of the base's weights.
    *weights.last_mut().unwrap() ^= 1;
    scratch.write("out/base/model.safetensors", weights);
    assert_model_is_refused(
        &scratch,
        &adapter,
        &["not the weights that the adapter was trained on"],
    );
    assert_eq!(
        run(&[
            "eval",
            "--model",
            &adapter,
            "--allow-other-model",
            "--data",
            &data
        ])["overall"]["count"],
        2
    );

    scratch.edit("adapter/decision.json", |decision| {
        decision["contract"]["probability_floor"] = json!(0.9)
    });
    assert_model_is_refused(&scratch, &adapter, &["probability_floor"]);
}

#[test]
fn a_tokenizer_whose_merges_are_impossible_is_refused() {
    let scratch = Scratch::new();
    for (key, value, cause) in [
        (
            "continuing_subword_prefix",
            json!("##"),
            "continuing_subword_prefix",
        ),
        // `Ġ` is a byte-level tokenizer's space. This merge's result is not a token.
        ("merges", json!([["Ġthe", "Ġthe"]]), "not in the vocabulary"),
    ] {
        let folder = scratch.copy("llama", "model");
        scratch.edit("model/tokenizer.json", |tokenizer| {
            tokenizer["model"][key] = value
        });
        assert_model_is_refused(&scratch, &folder, &[cause]);
    }
}
