//! An export says what Fulmen ran, so that another engine runs the same.

use fulmen_formats::{Encoding, StoredTensor};

use super::*;
use crate::weights::{edit_weights, wide_model};

#[test]
fn a_stored_head_is_exported_as_untied() {
    let scratch = Scratch::new();
    let folder = scratch.copy("qwen3_5", "model");
    edit_weights(&folder, |tensors| {
        let values: Vec<f32> = (0..512 * 64).map(|index| (index as f32).sin()).collect();
        let head = StoredTensor::encode(Encoding::BF16, vec![512, 64], &values);
        tensors.push(("lm_head.weight".into(), head));
    });
    let artifact = export(&scratch, &folder, "safetensors", &[]);
    let config = read_json(&format!("{artifact}/config.json"));
    assert_eq!(config["tie_word_embeddings"], false);
    assert_eq!(config["text_config"]["tie_word_embeddings"], false);
}

/// llama.cpp caps Gemma's logits at 30 if the key is absent, and not at all if it is 0.
#[test]
fn a_gemma_without_a_soft_cap_is_exported_with_a_cap_of_zero() {
    let effects = FieldEffects::of("gemma4");
    let key = "/text_config/final_logit_softcapping";
    let is_uncapped = |case: &&Value| case["key"] == key && case["value"].is_null();
    let case = effects.cases.iter().find(is_uncapped).unwrap();
    let scratch = Scratch::new();
    let folder = scratch.copy("gemma4", "model");
    apply_case(&scratch, case);

    let file = export(&scratch, &folder, "F32", &[]);
    let metadata = Gguf::open(Path::new(&file)).unwrap().metadata;
    let cap: f64 = metadata.get("gemma4.final_logit_softcapping").unwrap();
    assert_eq!(cap, 0.0);
    let got = effects.read(&scratch, &file, "text").unwrap();
    assert_close(&got, &numbers(&case["logits"]), 1e-4, "no cap");
}

/// vLLM fuses `q_proj`, `k_proj` and `v_proj`, and raises an error if `ignore` lists only some.
#[test]
fn an_unquantized_layer_without_values_of_its_own_lists_all_three_projections() {
    let scratch = Scratch::new();
    let folder = wide_model(&scratch, "gemma4", |config| {
        config["text_config"]["global_head_dim"] = json!(32);
        config["text_config"]["num_global_key_value_heads"] = json!(1);
    });
    let artifact = export(&scratch, &folder, "FP8_BLOCK", &[]);
    let config = read_json(&format!("{artifact}/config.json"));
    let ignore = config["quantization_config"]["ignore"].as_array().unwrap();
    let layer_types = config["text_config"]["layer_types"].as_array().unwrap();
    for (layer, layer_type) in layer_types.iter().enumerate() {
        for projection in ["q_proj", "k_proj", "v_proj"] {
            let module = format!("model.language_model.layers.{layer}.self_attn.{projection}");
            let is_ignored = ignore.contains(&json!(module));
            assert_eq!(is_ignored, layer_type == "full_attention", "{module}");
        }
    }
}

#[test]
fn a_single_file_beside_shards_is_refused_and_a_stale_index_is_not() {
    let scratch = Scratch::new();
    let folder = scratch.copy("llama", "model");
    let shard = "model-00001-of-00001.safetensors";
    let index = json!({"weight_map": {"lm_head.weight": shard}});
    scratch.write("model/model.safetensors.index.json", index.to_string());
    notices_about(&folder, &[]);

    let weights = fs::read(fixture("llama/model.safetensors")).unwrap();
    scratch.write(&format!("model/{shard}"), weights);
    assert_fails(
        &mut fulmen(&["inspect", &folder]),
        &["two sets of weights", shard],
    );
}
