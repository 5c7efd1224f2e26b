//! Each architecture and each way of storing it, against transformers and PEFT.

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, Request};
use fulmen_engine::{Engine, load_text_model};
use fulmen_formats::{Encoding, StoredTensor};
use fulmen_kernels::{Isa, Ops};
use fulmen_loader::{ModelFiles, ModelOverrides};
use serde_json::json;

use crate::support::*;
use crate::weights::{values_of, weights_of, write_weights};

#[test]
fn prompts_tokens_and_logits_match_transformers_on_the_cpu_and_reference_backends() {
    for architecture in ARCHITECTURES {
        for device in ["cpu", "cpu-plain"] {
            let response = decide(&fixture(architecture), &["--device", device]);
            for (id, want) in reference(architecture)["questions"].as_object().unwrap() {
                let got = &response["debug"][id][0];
                for key in ["prompt", "token_ids", "label_ids"] {
                    assert_eq!(got[key], want[key], "{architecture} {id} {key}");
                }
                assert!(numbers(&got["token_ids"]).len() > 400);
            }
            assert_close(
                &logits(&response),
                &reference_logits(architecture, "logits"),
                1e-4,
                architecture,
            );
        }
    }
}

#[test]
fn a_peft_adapter_gives_pefts_logits() {
    for architecture in ARCHITECTURES {
        assert_gives_pefts_logits(architecture, &[], 1e-4);
    }
}

#[test]
fn a_prompt_read_without_the_kv_cache_gives_the_same_logits_on_every_instruction_set() {
    let request = Request::parse(&request_with(r#""debug": false"#)).unwrap();
    for architecture in ARCHITECTURES {
        let model_files =
            ModelFiles::open(&fixture(architecture), &ModelOverrides::default()).unwrap();
        assert!(
            model_files.prompter.system_prefix().len() > 100,
            "there must be a system-prompt prefix, which serving would cache"
        );
        for isa in Isa::supported() {
            let engine = Engine::new(
                load_text_model(&model_files, &Ops::cpu(isa)),
                Default::default(),
                Vec::new(),
            );
            let prompts = model_files.prompter.prompts(&request).unwrap();
            let mut got = Vec::new();
            for prompt in &prompts {
                let logits = engine.read(&[prompt], AttentionMode::Causal).unwrap();
                got.extend(logits.concat().into_iter().map(f64::from));
            }
            assert_close(
                &got,
                &reference_logits(architecture, "logits"),
                1e-4,
                isa.name(),
            );
        }
    }
}

#[test]
fn shards_of_mixed_precision_load_and_a_prediction_head_is_set_aside() {
    let scratch = Scratch::new();
    let folder = scratch.copy("qwen3_5", "model");
    let mut tensors = weights_of(&fixture("qwen3_5/model.safetensors"));
    // `mtp.*` is Qwen's multi-token prediction head, which answering does not use.
    tensors.push((
        "mtp.fc.weight".into(),
        StoredTensor::encode(Encoding::F32, vec![1], &[0.0]),
    ));
    std::fs::remove_file(scratch.path("model/model.safetensors")).unwrap();
    let mut weight_map = BTreeMap::new();
    for (shard, encoding) in
        tensors
            .chunks_mut(60)
            .zip([Encoding::F32, Encoding::F16, Encoding::BF16])
    {
        let file = format!("model-{encoding}.safetensors");
        for (name, tensor) in shard.iter_mut() {
            *tensor = StoredTensor::encode(encoding, tensor.shape().into(), &values_of(tensor));
            weight_map.insert(name.clone(), file.clone());
        }
        write_weights(&scratch.path(&format!("model/{file}")), shard);
    }
    scratch.write(
        "model/model.safetensors.index.json",
        json!({"weight_map": weight_map}).to_string(),
    );
    assert_close(
        &logits(&decide(&folder, &[])),
        &reference_logits("qwen3_5", "logits"),
        1e-3,
        "shards",
    );
    let set_aside = |model: &str| {
        run(&["inspect", model])["tensors_set_aside"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(set_aside(&folder), set_aside(&fixture("qwen3_5")) + 1);
}

#[test]
fn gemmas_config_is_read_as_transformers_saves_it_too() {
    let scratch = Scratch::new();
    let folder = scratch.copy("gemma4", "model");
    scratch.edit("model/config.json", |config| {
        let text = config["text_config"].as_object_mut().unwrap();
        // transformers stores these sizes for each full-attention layer, here layers 2 and 5.
        let full = json!({
            "head_dim": text.remove("global_head_dim"),
            "num_key_value_heads": text.remove("num_global_key_value_heads"),
        });
        text.insert("per_layer_config".into(), json!({"2": full, "5": full}));
    });
    assert_close(
        &logits(&decide(&folder, &[])),
        &reference_logits("gemma4", "logits"),
        1e-4,
        "per_layer_config",
    );
}

#[test]
fn a_hub_id_is_found_in_the_standard_cache() {
    let scratch = Scratch::new();
    let commit = "1".repeat(40);
    scratch.cache("llama", "acme/tiny");
    for id in ["acme/tiny".into(), format!("acme/tiny@{commit}")] {
        let mut inspect = fulmen(&["inspect", &id]);
        let (found, _) = result_of(
            inspect
                .env("HF_HOME", scratch.path(""))
                .env_remove("HF_HUB_CACHE"),
            "",
        );
        assert_eq!(found["name"], "acme/tiny");
        assert_eq!(found["architecture"], "llama");
    }
}

#[test]
fn doctor_compares_a_device_with_the_cpu_on_its_built_in_models() {
    assert_eq!(run(&["doctor", "--device", "cpu"])["ok"], true);
    let report = run(&["doctor", "--device", "cpu-plain"]);
    assert_eq!(report["ok"], true);
    // `doctor` compares two tiny models of each architecture, with float and quantized weights.
    let model_count = 2 * fulmen_models::Architecture::ALL.len();
    assert_eq!(report["comparisons"].as_array().unwrap().len(), model_count);
}

#[test]
fn doctor_checks_a_given_model_and_the_kernels() {
    let report = run(&[
        "doctor",
        "--device",
        "cpu",
        "--model",
        &fixture("gemma4/adapter"),
    ]);
    assert_eq!(report["comparisons"][0]["architecture"], "gemma4");
    assert_eq!(report["kernels"].as_array().unwrap().len(), 10);
}

#[test]
fn doctor_fails_when_a_device_exceeds_the_tolerance() {
    assert_fails(
        &mut fulmen(&["doctor", "--device", "cpu-plain", "--tolerance", "0"]),
        &["differs from the CPU"],
    );
}
