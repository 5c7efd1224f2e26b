//! Each architecture and each way of storing it, against transformers and PEFT.

use std::collections::BTreeMap;

use fulmen_decision::{AttentionMode, Request};
use fulmen_engine::{Engine, Overrides, Package};
use fulmen_formats::{Encoding, Matrix, StoredTensor};
use fulmen_kernels::{Isa, Ops};
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{weights_of, write_weights};

#[test]
fn prompts_tokens_and_logits_match_transformers_on_the_tuned_and_plain_paths() {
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
fn a_prompt_read_alone_and_from_its_start_gives_the_same_logits_on_every_instruction_set() {
    let request = Request::parse(&request_with(r#""debug": false"#)).unwrap();
    for architecture in ARCHITECTURES {
        let package = Package::open(&fixture(architecture), &Overrides::default()).unwrap();
        assert!(
            package.prompter.opening().len() > 100,
            "the system text's state is what serving keeps"
        );
        for isa in Isa::supported() {
            let engine = Engine::new(
                package.load(&Ops::tuned(isa)),
                Default::default(),
                Vec::new(),
            );
            let prompts = package.prompter.prompts(&request).unwrap();
            let alone = prompts
                .iter()
                .flat_map(|prompt| {
                    engine
                        .read(&[prompt], AttentionMode::Causal)
                        .unwrap()
                        .concat()
                })
                .map(f64::from);
            assert_close(
                &Vec::from_iter(alone),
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
            *tensor = StoredTensor::encode(
                encoding,
                tensor.shape().into(),
                &Matrix::from(tensor.clone()).to_f32(),
            );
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
        let full = json!({"head_dim": text.remove("global_head_dim"), "num_key_value_heads": text.remove("num_global_key_value_heads")});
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
    let (scratch, commit) = (Scratch::new(), "1".repeat(40));
    scratch.cache("llama", "acme/tiny");
    for id in ["acme/tiny".into(), format!("acme/tiny@{commit}")] {
        let mut inspect = fulmen(&["inspect", &id]);
        let (found, _) = result_of(
            inspect
                .env("HF_HOME", scratch.path(""))
                .env_remove("HF_HUB_CACHE"),
            "",
        );
        assert_eq!(
            (&found["name"], &found["architecture"]),
            (&json!("acme/tiny"), &json!("llama"))
        );
    }
}

#[test]
fn doctor_compares_two_devices_and_can_fail() {
    let report = run(&["doctor", "--device", "cpu-plain"]);
    assert_eq!(
        (
            &report["ok"],
            report["comparisons"].as_array().unwrap().len()
        ),
        (&Value::Bool(true), 6)
    );
    let own = run(&[
        "doctor",
        "--device",
        "cpu",
        "--model",
        &fixture("gemma4/adapter"),
    ]);
    assert_eq!(
        (
            &own["comparisons"][0]["architecture"],
            own["kernels"].as_array().unwrap().len()
        ),
        (&json!("gemma4"), 11)
    );
    assert_fails(
        &mut fulmen(&["doctor", "--device", "cpu-plain", "--tolerance", "0"]),
        &["differs from the CPU"],
    );
}
