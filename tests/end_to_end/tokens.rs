//! A model is asked in the tokens that it was trained on: its word split, its BOS token and its
//! chat template. `tests/oracles/make_tokens.py` stored each case with transformers' tokens.

use std::fs;
use std::path::Path;

use fulmen_decision::Tokenizer;
use serde_json::{Value, json};

use crate::one_answer::{edited_copy, metadata_of};
use crate::support::*;

fn oracle() -> Value {
    read_json(&fixture("tokens/reference.json"))
}

/// Writes a case's model into the folder `base`, and returns the path of the model or its adapter.
fn write_case(scratch: &Scratch, case: &Value) -> String {
    let write_files = |folder: &str, files: &Value| {
        for (name, text) in files.as_object().unwrap() {
            scratch.write(&format!("{folder}/{name}"), text.as_str().unwrap());
        }
    };
    let weights = case["weights"].as_str().unwrap();
    let tokenizer = format!("tokens/{}", case["tokenizer"].as_str().unwrap());
    scratch.copy(weights, "base");
    let base = scratch.copy(&tokenizer, "base");
    write_files("base", &case["files"]);
    if case["adapter_files"].is_null() {
        return base;
    }
    let adapter = scratch.copy(&format!("{weights}/adapter"), "base/adapter");
    write_files("base/adapter", &case["adapter_files"]);
    if let Some(steps) = case.get("saved_steps") {
        scratch.copy(&tokenizer, "base/adapter");
        scratch.edit("base/adapter/tokenizer.json", |file| {
            *file = with(file, steps.clone());
        });
    }
    adapter
}

/// The read of the oracle's request.
#[track_caller]
fn read(model: &str, flags: &[&str]) -> Value {
    let mut command = fulmen(&["decide", "-", "--model", model]);
    let (mut response, _) = result_of(command.args(flags), &oracle()["request"].to_string());
    response["debug"]["team"][0].take()
}

#[track_caller]
fn assert_has_tokens(read: &Value, case: &Value, name: &str) {
    for key in ["token_ids", "label_ids"] {
        assert_eq!(read[key], case[key], "{name}: {key} of {}", read["prompt"]);
    }
}

#[test]
fn each_kind_of_model_and_its_exports_get_the_tokens_of_transformers() {
    for (name, case) in oracle()["cases"].as_object().unwrap() {
        let scratch = Scratch::new();
        let model = write_case(&scratch, case);
        assert_has_tokens(&read(&model, &[]), case, name);
        let folder = export(&scratch, &model, "safetensors", &[]);
        assert_has_tokens(&read(&folder, &[]), case, name);
        if case["tokenizer"] != "llama2" {
            let file = export(&scratch, &model, "F32", &["--text-only"]);
            assert_has_tokens(&read(&file, &[]), case, name);
        }
    }
}

#[test]
fn an_export_has_a_tokenizer_folder_where_transformers_would_tokenize_it_differently() {
    for (name, case) in oracle()["cases"].as_object().unwrap() {
        let scratch = Scratch::new();
        let folder = export(&scratch, &write_case(&scratch, case), "safetensors", &[]);
        let release = Path::new(&folder).parent().unwrap();
        let card = fs::read_to_string(release.join("README.md")).unwrap();
        let is_needed = case["auto_tokenizer_agrees"] == false;
        let subfolder = format!("{folder}/tokenizer");
        assert_eq!(Path::new(&subfolder).exists(), is_needed, "{name}");
        assert_eq!(card.contains("--tokenizer"), is_needed, "{name}");
        if let Some(template) = case["adapter_files"]["chat_template.jinja"].as_str() {
            let exported = fs::read_to_string(format!("{folder}/chat_template.jinja"));
            assert_eq!(exported.unwrap(), template, "{name}");
        }
        if is_needed {
            let text = fs::read_to_string(format!("{subfolder}/tokenizer.json")).unwrap();
            let prompt = read(&folder, &[])["prompt"].take();
            let tokenizer = Tokenizer::from_json(&text).unwrap();
            let token_ids = tokenizer.encode(prompt.as_str().unwrap()).unwrap();
            assert_eq!(json!(token_ids), case["token_ids"], "{name}");
            let config = read_json(&format!("{subfolder}/tokenizer_config.json"));
            assert_eq!(config["tokenizer_class"], "PreTrainedTokenizerFast");
        }
    }
}

#[test]
fn the_tokenizer_folder_is_verified_and_replaced_with_its_release() {
    let scratch = Scratch::new();
    let model = write_case(&scratch, &oracle()["cases"]["H2O's Qwen3.5"]);
    let folder = export(&scratch, &model, "safetensors", &[]);
    let release = Path::new(&folder).parent().unwrap().to_str().unwrap();
    run(&["verify", release]);
    let file = format!("{folder}/tokenizer/tokenizer.json");
    fs::write(&file, "{}").unwrap();
    assert_fails(
        &mut fulmen(&["verify", release]),
        &["tokenizer/tokenizer.json"],
    );

    fs::remove_file(scratch.path("base/serve_config.json")).unwrap();
    let mut command = fulmen(&["export", "--model", &model, "--to", "safetensors"]);
    result_of(command.args(["--out", release, "--overwrite"]), "");
    assert!(!Path::new(&file).exists());
    run(&["verify", release]);
}

#[test]
fn a_fully_trained_model_has_a_tokenizer_folder_only_while_it_needs_one() {
    let scratch = Scratch::new();
    let model = write_case(&scratch, &oracle()["cases"]["Llama 2"]);
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let out = scratch.path("trained");
    for (base, is_needed) in [(model, true), (fixture("llama"), false)] {
        let mut command = fulmen(&["train", "--model", &base, "--data", &rows, "--out", &out]);
        result_of(command.args(["--method", "full", "--overwrite"]), "");
        let file = scratch.path("trained/tokenizer/tokenizer.json");
        assert_eq!(Path::new(&file).exists(), is_needed);
    }
}

#[test]
fn h2os_own_adapter_has_h2os_split_on_the_stock_base() {
    let scratch = Scratch::new();
    let cases = oracle()["cases"].take();
    let base = write_case(&scratch, &cases["stock Qwen3.5"]);
    let adapter = scratch.copy("qwen3_5/adapter", "h2o/adapter");
    let flags = ["--base", base.as_str()];
    assert_has_tokens(&read(&adapter, &flags), &cases["stock Qwen3.5"], "alone");
    scratch.write("h2o/serve_config.json", "{}");
    assert_has_tokens(&read(&adapter, &flags), &cases["H2O's Qwen3.5"], "H2O's");
}

#[test]
fn an_adapters_template_also_replaces_the_markup_in_the_contract_of_its_base() {
    let scratch = Scratch::new();
    let case = &oracle()["cases"]["a Llama adapter with a template"];
    let adapter = write_case(&scratch, case);
    let base = export(&scratch, &scratch.path("base"), "F32", &[]);
    assert_has_tokens(&read(&adapter, &["--base", &base]), case, "on a release");

    // llama-server's template has its markup spelled out, so it cannot take another.
    let foreign = edited_copy(&scratch, &base, |metadata| {
        metadata.0.retain(|key, _| !key.starts_with("fulmen."));
    });
    assert_fails(
        &mut fulmen(&["inspect", &adapter, "--base", &foreign]),
        &["chat template of its own", "--contract"],
    );
}

#[test]
fn a_gguf_file_without_decision_keys_is_tokenized_as_its_keys_say() {
    let scratch = Scratch::new();
    let case = &oracle()["cases"]["Llama 3 whose template lacks BOS"];
    let exported = export(&scratch, &write_case(&scratch, case), "F32", &[]);
    let want = numbers(&case["token_ids"]);
    let stock_file = |pre: &str, adds_bos: Option<bool>| {
        edited_copy(&scratch, &exported, |metadata| {
            let keys = &mut metadata.0;
            keys.retain(|key, _| !key.starts_with("fulmen.") && !key.contains(".decision."));
            let exported_flag = keys.shift_remove("tokenizer.ggml.add_bos_token");
            assert_eq!(exported_flag, Some(true.into()));
            metadata.set("tokenizer.ggml.pre", pre);
            if let Some(adds_bos) = adds_bos {
                metadata.set("tokenizer.ggml.add_bos_token", adds_bos);
            }
        })
    };
    let tokens_of = |file: &str| numbers(&read(file, &[])["token_ids"]);
    assert_eq!(tokens_of(&stock_file("llama-bpe", Some(true))), want);
    assert_eq!(tokens_of(&stock_file("llama3", None)), want);
    assert_eq!(tokens_of(&stock_file("llama-bpe", Some(false))), want[1..]);

    // For `smaug-bpe`, llama.cpp adds no BOS token by default, and does not ignore merges.
    scratch.edit("base/tokenizer.json", |file| {
        file["model"]["ignore_merges"] = json!(false);
        file["post_processor"] = Value::Null;
    });
    let by_merges = tokens_of(&scratch.path("base"));
    assert!(by_merges.len() > want.len());
    assert_eq!(tokens_of(&stock_file("smaug-bpe", None)), by_merges);
    let smaug = export(&scratch, &scratch.path("base"), "F32", &[]);
    let pre: String = metadata_of(&smaug).get("tokenizer.ggml.pre").unwrap();
    assert_eq!(pre, "smaug-bpe");

    for pre in ["tekken", "metaspace"] {
        assert_fails(&mut fulmen(&["inspect", &stock_file(pre, None)]), &[pre]);
    }
}

#[test]
fn the_config_asks_for_bos_only_where_the_post_processor_says_nothing() {
    let scratch = Scratch::new();
    let case = &oracle()["cases"]["Llama 3 without a template"];
    let model = write_case(&scratch, case);
    let assert_with_config = |adds_bos: bool| {
        scratch.edit("base/tokenizer_config.json", |config| {
            config["add_bos_token"] = json!(adds_bos);
        });
        assert_has_tokens(&read(&model, &[]), case, "add_bos_token");
    };
    assert_with_config(false);
    scratch.edit("base/tokenizer.json", |file| {
        file["post_processor"] = Value::Null;
    });
    assert_with_config(true);
}

#[test]
fn a_chat_template_that_cannot_be_rendered_is_refused() {
    for folder in ["base", "base/adapter"] {
        let scratch = Scratch::new();
        write_case(&scratch, &oracle()["cases"]["a Llama 2 adapter"]);
        scratch.write(&format!("{folder}/chat_template.jinja"), "{% unknown %}");
        let mut command = fulmen(&["inspect", &scratch.path("base/adapter")]);
        assert_fails(&mut command, &["its chat template", "--contract"]);
        let mut command = fulmen(&["inspect", &scratch.path("base/adapter")]);
        result_of(command.args(["--contract", "h2o-lightning-31b"]), "");
    }
}

/// Unsloth renames the end-of-sequence token when it gives a model another chat template.
#[test]
fn an_adapters_tokenizer_is_refused_only_if_it_would_change_a_prompt() {
    let scratch = Scratch::new();
    let case = &oracle()["cases"]["a Llama 2 adapter"];
    let adapter = write_case(&scratch, case);
    let rename = |from: &str, to: &str| {
        let name = "base/adapter/tokenizer.json";
        let text = fs::read_to_string(scratch.path(name)).unwrap();
        scratch.write(name, text.replace(from, to));
    };
    scratch.edit("base/adapter/tokenizer.json", |file| {
        let tokens = file["added_tokens"].as_array_mut().unwrap();
        tokens.push(with(&tokens[0], json!({"id": 386, "content": "<pad>"})));
    });
    assert_has_tokens(&read(&adapter, &[]), case, "with a padding token");
    rename("</s>", "<|im_end|>");
    assert_fails(
        &mut fulmen(&["inspect", &adapter]),
        &["adapter/tokenizer.json", "merge the adapter"],
    );
}

#[test]
fn what_llama_2s_tokenizer_cannot_do_is_refused() {
    let scratch = Scratch::new();
    let model = write_case(&scratch, &oracle()["cases"]["Llama 2"]);
    let out = scratch.path("release");
    let mut to_gguf = fulmen(&["export", "--model", &model, "--to", "F32", "--out", &out]);
    assert_fails(&mut to_gguf, &["export safetensors"]);

    let request = scratch.write("request.json", oracle()["request"].to_string());
    let profile = "reread_below = 0.9\nreread_layout = \"header\"";
    let profile = scratch.write("profile.toml", profile);
    for (flags, cause) in [
        (["--contract", "h2o-lightning-4b"], "`split`"),
        (["--profile", profile.as_str()], "reread_layout"),
    ] {
        let mut command = fulmen(&["decide", &request, "--model", &model]);
        assert_fails(command.args(flags), &[cause]);
    }
}
