//! The keys of GGUF files and of `mmproj` files, which hold vision towers.

use fulmen_formats::gguf::Value as GgufValue;

use super::*;

/// The `rope.scaling` keys of a GGUF file, as JSON.
fn scaling_keys(path: &str) -> Value {
    let metadata = Gguf::open(Path::new(path)).unwrap().metadata;
    let mut keys = json!({});
    for (key, value) in &metadata.0 {
        keys[key] = match value {
            _ if !key.contains(".rope.scaling.") => continue,
            GgufValue::String(text) => json!(text),
            GgufValue::F32(number) => json!(number),
            GgufValue::U32(number) => json!(number),
            other => panic!("{key} is {other:?}"),
        };
    }
    keys
}

/// A tiny model with one of the oracle's RoPEs.
struct RopeModel {
    effects: FieldEffects,
    case: Value,
    scratch: Scratch,
    folder: String,
}

impl RopeModel {
    /// Takes the first case that sets the section `key` to an object with all of `rope_keys`.
    fn new(architecture: &str, key: &str, rope_keys: Value) -> Self {
        let effects = FieldEffects::of(architecture);
        let is_wanted = |case: &&Value| {
            case["key"].as_str().unwrap().ends_with(key)
                && case["prompt"] == "text"
                && case["value"].is_object()
                && with(&case["value"], rope_keys.clone()) == case["value"]
        };
        let case = effects.cases.iter().find(is_wanted).unwrap().clone();
        let scratch = Scratch::new();
        let folder = scratch.copy(architecture, "model");
        apply_case(&scratch, &case);
        Self {
            effects,
            case,
            scratch,
            folder,
        }
    }

    #[track_caller]
    fn assert_has_transformers_logits(&self, file: &str) {
        let got = self.effects.read(&self.scratch, file, "text").unwrap();
        let want = numbers(&self.case["logits"]);
        assert_close(&got, &want, 1e-4, &self.case.to_string());
    }
}

#[test]
fn rope_scaling_is_exported_in_the_keys_of_llama_cpp_and_read_back() {
    let linear = json!({"rope_type": "linear"});
    let yarn = json!({"rope_type": "yarn"});
    for (architecture, key, rope_keys) in [
        ("llama", "rope_parameters", linear.clone()),
        ("llama", "rope_parameters", yarn.clone()),
        ("llama", "rope_parameters", json!({"attention_factor": 1.5})),
        ("llama", "rope_parameters", json!({"rope_type": "llama3"})),
        ("qwen3_5", "rope_parameters", linear),
        ("qwen3_5", "rope_parameters", yarn.clone()),
        ("gemma4", "full_attention", yarn),
        (
            "gemma4",
            "full_attention",
            json!({"rope_type": "proportional"}),
        ),
    ] {
        let model = RopeModel::new(architecture, key, rope_keys);
        let file = export(&model.scratch, &model.folder, "F32", &[]);
        if let Some(converters) = model.case.get("gguf_keys") {
            assert_eq!(scaling_keys(&file), *converters);
        }
        model.assert_has_transformers_logits(&file);
    }
}

#[test]
fn a_rope_that_llama_cpp_would_compute_otherwise_is_not_exported() {
    for (architecture, key, rope_keys, cause) in [
        (
            "llama",
            "rope_parameters",
            json!({"beta_fast": 4.0}),
            "beta_fast",
        ),
        (
            "gemma4",
            "sliding_attention",
            json!({"factor": 3.0}),
            "sliding layers",
        ),
        (
            "gemma4",
            "full_attention",
            json!({"attention_factor": 1.5}),
            "attention_factor",
        ),
    ] {
        let model = RopeModel::new(architecture, key, rope_keys);
        let mut command = fulmen(&["export", "--model", &model.folder, "--to", "F32"]);
        command.args(["--out", &model.scratch.path("release")]);
        assert_fails(&mut command, &["cannot be written as GGUF", cause]);
    }
}

#[test]
fn a_factor_without_a_type_is_linear_as_in_llama_cpp() {
    let model = RopeModel::new("llama", "rope_parameters", json!({"factor": 3.0}));
    let source = export(&model.scratch, &model.folder, "F32", &[]);
    for key in ["llama.rope.scaling.factor", "llama.rope.scale_linear"] {
        let file = with_gguf_keys(
            &model.scratch,
            &source,
            &format!("{key}.gguf"),
            |metadata| {
                metadata
                    .0
                    .retain(|name, _| !name.contains(".rope.scaling."));
                metadata.set(key, 3.0f32);
            },
        );
        model.assert_has_transformers_logits(&file);
    }
}

#[test]
fn a_gguf_key_that_changes_the_arithmetic_is_refused_even_with_the_flag() {
    let scratch = Scratch::new();
    for (architecture, key, value) in [
        ("qwen3_5", "prism.hadamard.version", GgufValue::U32(1)),
        ("qwen3_5", "qwen35.attention.causal", false.into()),
        ("llama", "llama.rope.scaling.type", "longrope".into()),
        ("llama", "llama.rope.scaling.yarn_beta_fast", 4f32.into()),
        ("llama", "llama.rope.scaling.yarn_attn_factor", 1f32.into()),
        ("llama", "llama.expert_count", 8u32.into()),
        ("gemma4", "gemma4.expert_count", 128u32.into()),
        ("gemma4", "gemma4.attention.shared_kv_layers", 2u32.into()),
    ] {
        let file = with_gguf_keys(
            &scratch,
            &converted(architecture),
            "model.gguf",
            |metadata| {
                metadata.set(key, value);
            },
        );
        assert_fails(
            &mut fulmen(&["inspect", &file, "--ignore-key", key]),
            &[key],
        );
    }
}

#[test]
fn an_unknown_gguf_key_is_refused_and_a_publishers_keys_are_not() {
    let scratch = Scratch::new();
    let file = with_gguf_keys(&scratch, &converted("llama"), "model.gguf", |metadata| {
        metadata.set("general.quantized_by", "Unsloth");
        metadata.set("general.sampling.temp", 1f32);
        metadata.set("quantize.imatrix.entries_count", 7u32);
        metadata.set("llama.attention.scale", 0.5f32);
    });
    let key = "llama.attention.scale";
    assert_fails(
        &mut fulmen(&["inspect", &file]),
        &["model.gguf", &format!("pass --ignore-key {key}\n")],
    );
    let artifact = export(&scratch, &file, "Q8_0", &["--ignore-key", key]);
    notices_about(&artifact, &[]);
}

#[test]
fn the_keys_of_an_mmproj_file_are_checked_too() {
    let scratch = Scratch::new();
    let source = fixture("images/mmproj-gemma4-llama-cpp.gguf");
    let with_key = |key: &str| {
        let file = with_gguf_keys(&scratch, &source, "mmproj.gguf", |metadata| {
            metadata.set("clip.has_audio_encoder", true);
            metadata.set("clip.audio.projector_type", "gemma4a");
            metadata.set(key, true);
        });
        fulmen(&["inspect", &converted("gemma4"), "--mmproj", &file])
    };
    assert_fails(&mut with_key("clip.use_silu"), &["clip.use_silu is true"]);
    let mut command = with_key("clip.vision.novel");
    assert_fails(&mut command, &["--ignore-key clip.vision.novel\n"]);
    result_of(command.args(["--ignore-key", "clip.vision.novel"]), "");
}
