//! Unknown keys are refused unless the user ignores them, and the keys of ordinary files are known.

use super::*;

#[test]
fn an_unknown_key_is_refused_wherever_it_is_and_the_flag_ignores_it() {
    for (architecture, section, name) in [
        ("llama", "", "novel"),
        ("qwen3_5", "", "novel"),
        ("qwen3_5", "/text_config", "text_config.novel"),
        (
            "gemma4",
            "/text_config/rope_parameters/full_attention",
            "text_config.rope_parameters.full_attention.novel",
        ),
        ("llama", "/quantization_config", "quantization_config.novel"),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.copy(architecture, "model");
        scratch.edit("model/config.json", |config| {
            config["quantization_config"] = json!({"quant_method": "fp8"});
            config.pointer_mut(section).unwrap()["novel"] = json!(2);
        });
        let remedy = format!("pass --ignore-key {name}");
        assert_fails(
            &mut fulmen(&["inspect", &folder, "--ignore-key", "other"]),
            &["config.json", &remedy],
        );
        assert!(notices_about(&folder, &["--ignore-key", name]).contains(name));
        assert!(Model::open_with(&folder, &ModelOptions::default().ignore_key(name)).is_ok());
    }
}

#[test]
fn a_config_without_weights_is_checked_too() {
    let scratch = Scratch::new();
    let keys = with(
        &read_json(&fixture("llama/config.json")),
        json!({"novel": 2}),
    );
    let config = scratch.write("tiny.config.json", keys.to_string());
    for arguments in [
        ["plan", "--device-memory", "8GB"].as_slice(),
        &["export", "--to", "Q8_0", "--dry-run"],
    ] {
        let mut command = fulmen(arguments);
        assert_fails(command.args(["--model", &config]), &["--ignore-key novel"]);
        result_of(command.args(["--ignore-key", "novel"]), "");
    }
}

#[test]
fn a_key_that_changes_the_arithmetic_is_refused_even_with_the_flag() {
    for (architecture, key, value, cause) in [
        (
            "qwen3_5",
            "is_causal",
            json!(false),
            "--attention-mode two-way",
        ),
        (
            "qwen3_5",
            "output_gate_type",
            json!("sigmoid"),
            "only \"silu\"",
        ),
        ("gemma4", "enable_moe_block", json!(true), "26B-A4B"),
        ("gemma4", "hidden_size_per_layer_input", json!(256), "E4B"),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.copy(architecture, "model");
        scratch.edit("model/config.json", |config| {
            config["text_config"][key] = value;
        });
        let name = format!("text_config.{key}");
        assert_fails(
            &mut fulmen(&["inspect", &folder, "--ignore-key", &name]),
            &[&name, cause],
        );
    }
}

#[test]
fn an_ignored_key_is_left_out_of_an_export() {
    let scratch = Scratch::new();
    let folder = scratch.copy("qwen3_5", "model");
    scratch.edit("model/config.json", |config| {
        config["text_config"]["novel"] = json!(1);
        config["vision_config"]["novel"] = json!(2);
    });
    scratch.edit("model/preprocessor_config.json", |config| {
        config["novel"] = json!(3);
    });
    // A tower's unknown keys cost only the images.
    let tower_keys = "vision_config.novel,image_processor.novel";
    let notices = notices_about(&folder, &["--ignore-key", "text_config.novel"]);
    assert!(notices.contains("images are refused"), "{notices}");
    assert!(
        notices.contains(&format!("--ignore-key {tower_keys}")),
        "{notices}"
    );

    // `head_dim` is applied, so naming it must not remove it.
    let keys = format!("text_config.novel,{tower_keys},text_config.head_dim");
    let artifact = export(&scratch, &folder, "safetensors", &["--ignore-key", &keys]);
    for file in ["config.json", "preprocessor_config.json"] {
        let original = read_json(&fixture(&format!("qwen3_5/{file}")));
        assert_eq!(read_json(&format!("{artifact}/{file}")), original);
    }
}

#[test]
fn a_recipe_ignores_a_key_in_every_stage_and_its_adapter_names_the_key() {
    let scratch = Scratch::new();
    scratch.copy("llama", "model");
    scratch.edit("model/config.json", |config| config["novel"] = json!(1));
    scratch.write("train.jsonl", learnable_rows(0..2));
    scratch.write("test.jsonl", learnable_rows(2..4));
    let recipe = scratch.write(
        "recipe.toml",
        "model = 'model'\nignore_keys = ['novel']\n\
         [data]\ntrain = 'train.jsonl'\ntest = 'test.jsonl'\n\
         [export]\nto = ['F32']\n",
    );
    run(&["run", &recipe, "--out", &scratch.path("run")]);
    notices_about(&scratch.path("run/release"), &[]);
    assert_fails(
        &mut fulmen(&["inspect", &scratch.path("run/adapter")]),
        &["model/config.json", "--ignore-key novel"],
    );
}

/// The keys are those of SmolLM2, of Qwen's and H2O's checkpoints, and of models that Unsloth and
/// llm-compressor have saved.
#[test]
fn the_keys_of_published_checkpoints_are_known() {
    let smollm = json!({
        "is_llama_config": true,
        "pretraining_tp": 1,
        "rope_interleaved": false,
        "rope_scaling": null,
        "torch_dtype": "bfloat16",
        "transformers.js_config": {"kv_cache_dtype": {"fp16": "float16"}},
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {
                "targets": ["Linear"],
                "format": "float-quantized",
                "input_activations": {"dynamic": true, "num_bits": 8, "type": "float"},
                "output_activations": null,
                "weights": {
                    "actorder": null, "block_structure": null, "dynamic": false,
                    "group_size": null, "num_bits": 8, "observer": "minmax", "observer_kwargs": {},
                    "scale_dtype": null, "strategy": "channel", "symmetric": true, "type": "float",
                    "zp_dtype": null,
                },
            }},
            "global_compression_ratio": null,
            "ignore": ["lm_head"],
            "kv_cache_scheme": null,
            "sparsity_config": {},
            "transform_config": {},
            "version": "0.21.0",
        },
    });
    let qwen = json!({
        "head_dtype": "float32",
        "language_model_only": false,
        "model_name": "unsloth/Qwen3.5-4B",
        "unsloth_fixed": true,
        "unsloth_version": "2026.3.3",
        "quantization_config": {
            "quant_method": "fp8", "activation_scheme": "dynamic", "weight_per_tensor": false,
            "act_per_tensor": false, "weight_block_size": [128, 128], "modules_to_not_convert": [],
        },
    });
    let qwen_text = json!({
        "head_dtype": "float32",
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": false,
        "output_gate_type": "swish",
        "partial_rotary_factor": 0.25,
    });
    let scratch = Scratch::new();
    let llama_folder = scratch.copy("llama", "llama");
    scratch.edit("llama/config.json", |config| *config = with(config, smollm));
    let qwen_folder = scratch.copy("qwen3_5", "qwen");
    scratch.edit("qwen/config.json", |config| {
        *config = with(config, qwen);
        config["text_config"] = with(&config["text_config"], qwen_text);
    });
    for folder in [llama_folder, qwen_folder] {
        assert!(!notices_about(&folder, &[]).contains("does not know"));
    }
}

#[test]
fn a_key_of_h2os_serve_config_that_is_not_used_gets_a_notice() {
    let config = json!({
        "model": "acme/tiny",
        "base_model": "acme/base",
        "temperature": 0.7,
        "temperature_noul": 0.6,
        "prompt": {"system": "Decide.", "selector": "v2"},
        "box": {"mode": "generate", "confidence": "generation", "novel": 1},
    });
    // Only the 4B's prompt is documented, so the system text is not applied to a Gemma.
    for (architecture, unused) in [
        ("qwen3_5", "use temperature_noul, box.novel, so"),
        (
            "gemma4",
            "use temperature_noul, prompt.system, box.novel, so",
        ),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.copy(architecture, "model");
        scratch.write("model/serve_config.json", config.to_string());
        let notices = notices_about(&folder, &[]);
        assert!(notices.contains(unused), "{notices}");
    }
}
