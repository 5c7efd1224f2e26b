//! Every field of transformers' config classes and image processors moves Fulmen's logits as it
//! moves theirs, or is refused.

use fulmen_formats::{Encoding, StoredTensor};

use super::*;
use crate::weights::edit_weights;

/// The limit on the difference from transformers, for the `text` or the `image` prompt.
fn limit(prompt: &str) -> f64 {
    if prompt == "image" { 1e-3 } else { 1e-4 }
}

/// Describes how Fulmen's result for a case is wrong, if it is.
fn fault(effects: &FieldEffects, case: &Value, got: Result<Vec<f64>, String>) -> Option<String> {
    let prompt = case["prompt"].as_str().unwrap();
    let got = match got {
        Ok(logits) => logits,
        Err(_) if case["logits"] == "fails" => return None,
        Err(reason) => {
            let key = case["key"].as_str().unwrap();
            let (section, name) = key.rsplit_once('/').unwrap();
            // Leaving a key out may make another key of its section unusable.
            let section = section.rsplit('/').next().unwrap();
            let is_named =
                reason.contains(name) || (name == "rope_type" && reason.contains(section));
            return (case["may_refuse"] != true || !is_named).then_some(reason);
        }
    };
    // Where transformers fails, Fulmen may still run the model that the tensors describe.
    let want = match &case["logits"] {
        moved @ Value::Array(_) => numbers(moved),
        _ => effects.unchanged(prompt),
    };
    let is_close = got.len() == want.len()
        && got.iter().all(|logit| logit.is_finite())
        && largest_gap(&got, &want) <= limit(prompt);
    (!is_close).then(|| format!("{got:?} is not {want:?}"))
}

/// Checks every case of the model in the folder `model` of `scratch`.
fn walk(effects: &FieldEffects, scratch: &Scratch) {
    let folder = scratch.path("model");
    assert!(effects.cases.len() > 50);
    let mut faults = Vec::new();
    for case in &effects.cases {
        let file = format!("model/{}", case["file"].as_str().unwrap());
        let original = fs::read(scratch.path(&file)).unwrap();
        apply_case(scratch, case);
        let got = effects.read(scratch, &folder, case["prompt"].as_str().unwrap());
        if let Some(fault) = fault(effects, case, got) {
            faults.push(format!("{case}: {fault}"));
        }
        scratch.write(&file, original);
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    scratch.write(
        "model/config.json",
        effects.header["whole_config"].to_string(),
    );
    for prompt in effects.header["logits"].as_object().unwrap().keys() {
        let got = effects.read(scratch, &folder, prompt).unwrap();
        assert_close(&got, &effects.unchanged(prompt), limit(prompt), prompt);
    }
}

fn walk_fixture(architecture: &str) {
    let scratch = Scratch::new();
    scratch.copy(architecture, "model");
    walk(&FieldEffects::of(architecture), &scratch);
}

#[test]
fn every_field_of_llama_is_applied_or_refused() {
    walk_fixture("llama");
}

#[test]
fn every_field_of_qwen_is_applied_or_refused() {
    walk_fixture("qwen3_5");
}

#[test]
fn every_field_of_gemma_is_applied_or_refused() {
    walk_fixture("gemma4");
}

/// Writes the tiny Gemma 4 as transformers saves a model of the 12B's kind.
fn unified_model(effects: &FieldEffects, scratch: &Scratch) -> String {
    let folder = scratch.copy("gemma4", "model");
    scratch.write("model/config.json", effects.header["config"].to_string());
    edit_weights(&folder, |tensors| {
        tensors.retain(|(name, _)| name.contains("language_model"));
        for (name, shape) in effects.header["other_tensors"].as_object().unwrap() {
            let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
            let zeros = vec![0.0; shape.iter().product()];
            let tensor = StoredTensor::encode(Encoding::F32, shape, &zeros);
            tensors.push((name.clone(), tensor));
        }
    });
    folder
}

#[test]
fn every_field_of_gemma_12b_is_applied_or_refused() {
    let effects = FieldEffects::of("gemma4_unified");
    let scratch = Scratch::new();
    unified_model(&effects, &scratch);
    walk(&effects, &scratch);
}

#[test]
fn gemma_12b_refuses_images_and_is_exported_as_text() {
    let effects = FieldEffects::of("gemma4_unified");
    let scratch = Scratch::new();
    let folder = unified_model(&effects, &scratch);
    let reason = effects.read(&scratch, &folder, "image").unwrap_err();
    assert!(reason.contains("no vision tower"), "{reason}");
    for target in ["F32", "safetensors"] {
        let artifact = export(&scratch, &folder, target, &[]);
        let got = effects.read(&scratch, &artifact, "text").unwrap();
        assert_close(&got, &effects.unchanged("text"), 1e-4, target);
    }
}

#[test]
fn a_processor_section_wins_over_the_older_file() {
    let effects = FieldEffects::of("qwen3_5");
    let scratch = Scratch::new();
    let folder = scratch.copy("qwen3_5", "model");
    let keys = read_json(&scratch.path("model/preprocessor_config.json"));
    let file = json!({"image_processor": keys, "video_processor": {"fps": 2}});
    scratch.write("model/processor_config.json", file.to_string());
    scratch.edit("model/preprocessor_config.json", |stale| {
        stale["image_mean"] = json!([0.1, 0.1, 0.1]);
    });
    let got = effects.read(&scratch, &folder, "image").unwrap();
    assert_close(&got, &effects.unchanged("image"), 1e-3, "both files");
}
