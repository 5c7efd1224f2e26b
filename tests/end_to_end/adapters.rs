//! PEFT's adapters run as in PEFT or are refused by name, and Fulmen's are laid out for PEFT.
//!
//! `tests/oracles/make_adapters.py` recorded the cases, and `check_peft.py` has PEFT itself load
//! what Fulmen writes.

use std::collections::BTreeSet;
use std::fs;

use fulmen_formats::{Encoding, StoredTensor};
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{values_of, weights_of, write_weights};

const TOLERANCE: f64 = 1e-4;
const WEIGHTS: &str = "adapter_model.safetensors";
const CONFIG: &str = "adapter_config.json";

/// The content of `tests/fixtures/adapters`, and a folder for the adapters that are built from it.
struct Oracle {
    header: Value,
    cases: Vec<Value>,
    scratch: Scratch,
}

impl Oracle {
    fn open() -> Self {
        let text = fs::read_to_string(fixture("adapters/cases.jsonl")).unwrap();
        let mut lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
        Self {
            header: lines.next().unwrap(),
            cases: lines.collect(),
            scratch: Scratch::new(),
        }
    }

    fn case(&self, name: &str) -> &Value {
        self.cases.iter().find(|case| case["name"] == name).unwrap()
    }

    /// Writes the files that PEFT loaded for `case` into a new folder, and returns its path.
    fn build(&self, case: &Value) -> String {
        let name = format!("adapter-{}", self.scratch.entries().len());
        let base = base_of(case);
        let plain = with(
            &self.header["plain"],
            json!({"base_model_name_or_path": base}),
        );
        let config = with(&plain, case["changes"].clone());
        self.scratch
            .write(&format!("{name}/{CONFIG}"), config.to_string());

        let mut tensors = Vec::new();
        let prefix = format!("{}/", case["tensors"]);
        for (key, tensor) in weights_of(&fixture("adapters/tensors.safetensors")) {
            if let Some(key) = key.strip_prefix(&prefix) {
                tensors.push((key.to_owned(), tensor));
            }
        }
        for (key, factor) in case["factors"].as_object().unwrap() {
            let source = base_matrix(&base, key.contains("lm_head"));
            let factor = factor.as_f64().unwrap() as f32;
            let values: Vec<f32> = values_of(&source).iter().map(|v| v * factor).collect();
            let tensor = StoredTensor::encode(Encoding::F32, source.shape().into(), &values);
            tensors.push((key.clone(), tensor));
        }
        let folder = self.scratch.path(&name);
        write_weights(&format!("{folder}/{WEIGHTS}"), &tensors);
        folder
    }

    fn request(&self) -> Value {
        with(&self.header["request"], json!({"debug": true}))
    }

    #[track_caller]
    fn logits(&self, model: &str, flags: &[&str]) -> Vec<f64> {
        let mut command = fulmen(&["decide", "-", "--model", model]);
        logits(&result_of(command.args(flags), &self.request().to_string()).0)
    }

    /// Trains `model` on two rows into a new folder, and returns its path.
    #[track_caller]
    fn train(&self, model: &str, flags: &[&str]) -> String {
        let rows = self.scratch.write("rows.jsonl", learnable_rows(0..2));
        let name = format!("trained-{}", self.scratch.entries().len());
        let out = self.scratch.path(&name);
        let mut command = fulmen(&["train", "--model", model, "--data", &rows, "--out", &out]);
        result_of(command.args(flags), "");
        out
    }
}

fn base_of(case: &Value) -> String {
    fixture(case["model"].as_str().unwrap())
}

/// The head or the embedding of the checkpoint in `folder`. A tied head is the embedding.
fn base_matrix(folder: &str, is_head: bool) -> StoredTensor {
    let tensors = weights_of(&format!("{folder}/model.safetensors"));
    let find = |ending: &str| tensors.iter().find(|(name, _)| name.ends_with(ending));
    let head = find("lm_head.weight").filter(|_| is_head);
    head.or(find("embed_tokens.weight")).unwrap().1.clone()
}

#[track_caller]
fn assert_as_in_peft(got: &[f64], case: &Value) {
    let name = case["name"].as_str().unwrap();
    assert_close(got, &numbers(&case["logits"]), TOLERANCE, name);
}

#[test]
fn every_field_of_lora_config_has_pefts_effect_or_is_refused() {
    let oracle = Oracle::open();
    let mut changed_fields = BTreeSet::new();
    for case in &oracle.cases {
        changed_fields.extend(case["changes"].as_object().unwrap().keys().cloned());
        let adapter = oracle.build(case);
        let base = base_of(case);
        let flags = ["--base", &base];
        match case["refusal"].as_str() {
            Some(cause) => assert_fails(fulmen(&["inspect", &adapter]).args(flags), &[cause]),
            None => assert_as_in_peft(&oracle.logits(&adapter, &flags), case),
        }
    }
    let fields: BTreeSet<String> = serde_json::from_value(oracle.header["fields"].clone()).unwrap();
    assert_eq!(changed_fields, fields);
}

#[test]
fn an_unknown_option_is_refused_if_it_is_in_use_and_not_ignored() {
    let oracle = Oracle::open();
    let plain = oracle.case("plain");
    let build = |value: Value| oracle.build(&with(plain, json!({"changes": {"use_new": value}})));
    assert_as_in_peft(&oracle.logits(&build(json!(false)), &[]), plain);
    let adapter = build(json!(true));
    let causes = [CONFIG, "--ignore-key use_new"];
    assert_fails(&mut fulmen(&["inspect", &adapter]), &causes);
    let ignoring = ["--ignore-key", "use_new"];
    assert_as_in_peft(&oracle.logits(&adapter, &ignoring), plain);
}

#[test]
fn a_resized_vocabulary_is_refused_as_such() {
    let oracle = Oracle::open();
    let adapter = oracle.build(oracle.case("llama copied head"));
    let file = format!("{adapter}/{WEIGHTS}");
    let mut tensors = weights_of(&file);
    let (_, head) = tensors.last_mut().unwrap();
    *head = head.narrow(0, 500);
    write_weights(&file, &tensors);
    let cause = "lm_head.weight has 500 tokens, but the base model has 512";
    assert_fails(&mut fulmen(&["inspect", &adapter]), &[cause]);
}

/// One case for each way in which an adapter can go beyond one rank and one alpha on the layers.
const EXTENDED_CASES: [&str; 7] = [
    "patterns",
    "patterns with rslora",
    "tied copies",
    "llama both copied",
    "qwen3_5 head",
    "qwen3_5 head on changed weights",
    "qwen3_5 copied embedding",
];

#[test]
fn patterns_and_whole_matrices_are_merged_into_an_export() {
    let oracle = Oracle::open();
    for name in EXTENDED_CASES {
        let case = oracle.case(name);
        let merged = export(&oracle.scratch, &oracle.build(case), "F32", &[]);
        assert_as_in_peft(&oracle.logits(&merged, &[]), case);
    }

    let adapter = oracle.build(oracle.case("qwen3_5 copied head"));
    let merged = export(&oracle.scratch, &adapter, "safetensors", &[]);
    let saved = stored(&format!("{adapter}/{WEIGHTS}"));
    let head = values_of(&base_matrix(&merged, true));
    assert!(head == saved["base_model.model.lm_head.weight"]);
    let embedding = values_of(&base_matrix(&merged, false));
    assert!(embedding == values_of(&base_matrix(&fixture("qwen3_5"), false)));
}

#[test]
fn patterns_and_whole_matrices_survive_further_training() {
    let oracle = Oracle::open();
    for name in EXTENDED_CASES {
        let case = oracle.case(name);
        // The learning rate is too small to change anything.
        let continued = oracle.train(&oracle.build(case), &["--learning-rate", "1e-12"]);
        assert_as_in_peft(&oracle.logits(&continued, &[]), case);
    }
}

#[test]
fn adapters_that_share_a_base_keep_their_own_matrices() {
    let oracle = Oracle::open();
    let names = [
        "qwen3_5 both overwritten",
        "qwen3_5 head beside a copy",
        "patterns with rslora",
    ];
    let mut command = fulmen(&["serve", "--model", &fixture("qwen3_5")]);
    for (index, name) in names.iter().enumerate() {
        let adapter = oracle.build(oracle.case(name));
        command.args(["--adapter", &format!("adapter{index}={adapter}")]);
    }
    let server = Server::spawn(&mut command);
    for (index, name) in names.iter().enumerate() {
        let model = json!({"model": format!("adapter{index}")});
        let response = server.ask(&with(&oracle.request(), model));
        assert_as_in_peft(&logits(&response), oracle.case(name));
    }
}

#[test]
fn each_option_that_moves_the_logits_is_in_the_identity() {
    let oracle = Oracle::open();
    let identity_with = |name: &str, changes: Value| {
        let case = oracle.case(name);
        let changes = with(&case["changes"], changes);
        let adapter = oracle.build(&with(case, json!({"changes": changes})));
        let files = fulmen_loader::ModelFiles::open_path(adapter.as_ref()).unwrap();
        files.lineage().unwrap().model.adapter_identity.clone()
    };
    let identities = [
        identity_with("plain", json!({})),
        identity_with("plain", json!({"alpha_pattern": {"o_proj": 1, ".*": 2}})),
        identity_with("plain", json!({"alpha_pattern": {".*": 2, "o_proj": 1}})),
        identity_with("qwen3_5 both overwritten", json!({})),
        identity_with(
            "qwen3_5 both overwritten",
            json!({"modules_to_save": ["lm_head"]}),
        ),
    ];
    assert_eq!(BTreeSet::from_iter(&identities).len(), identities.len());
    let harmless = identity_with("plain", json!({"lora_dropout": 0.5}));
    assert_eq!(harmless, identities[0]);
}

#[test]
fn label_rows_keeps_a_tied_embedding_out_of_pefts_merge() {
    let oracle = Oracle::open();
    let flags = ["--method", "label-rows", "--epochs", "1"];

    let tied = oracle.train(&fixture("qwen3_5"), &flags);
    let config = read_json(&format!("{tied}/{CONFIG}"));
    assert_eq!(config["modules_to_save"], json!(["embed_tokens"]));
    assert_eq!(config["task_type"], Value::Null);
    let class = &config["auto_mapping"]["base_model_class"];
    assert_eq!(class, "Qwen3_5ForConditionalGeneration");
    let saved = stored(&format!("{tied}/{WEIGHTS}"));
    let copy = &saved["base_model.model.model.language_model.embed_tokens.weight"];
    assert!(*copy == values_of(&base_matrix(&fixture("qwen3_5"), false)));

    let untied = oracle.train(&fixture("llama"), &flags);
    let config = read_json(&format!("{untied}/{CONFIG}"));
    assert_eq!(config["modules_to_save"], Value::Null);
    assert_eq!(config["task_type"], "CAUSAL_LM");
    assert_eq!(stored(&format!("{untied}/{WEIGHTS}")).len(), 2);
}

#[test]
fn the_rounded_copy_of_a_quantized_embedding_changes_nothing() {
    let oracle = Oracle::open();
    let base = fixture("qwen3_5-llama-cpp-Q8_0.gguf");
    let flags = ["--method", "label-rows", "--learning-rate", "1e-12"];
    let adapter = oracle.train(&base, &flags);
    let exact = ["--device", "cpu-exact"];
    let expected = oracle.logits(&base, &exact);
    assert_close(&oracle.logits(&adapter, &exact), &expected, 1e-6, "Q8_0");
}

#[test]
fn a_base_inside_the_current_folder_is_named_by_its_path_from_there() {
    let scratch = Scratch::new();
    scratch.copy("llama", "work/models/base");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let adapter = scratch.path("adapter");
    let mut command = fulmen(&["train", "--model", "models/base", "--data", &rows]);
    command.args(["--out", &adapter]);
    result_of(command.current_dir(scratch.path("work")), "");
    let config = read_json(&format!("{adapter}/{CONFIG}"));
    assert_eq!(config["base_model_name_or_path"], "./models/base");
    // The training record finds the base from any other folder.
    run(&["inspect", &adapter]);

    let inspect_elsewhere = || {
        let mut command = fulmen(&["inspect", &adapter]);
        command.env("FULMEN_HOME", scratch.path("other-machine"));
        command
    };
    assert_fails(&mut inspect_elsewhere(), &["base model", "--base"]);
    result_of(inspect_elsewhere().current_dir(scratch.path("work")), "");
    scratch.copy("llama", "base");
    result_of(&mut inspect_elsewhere(), "");
}
