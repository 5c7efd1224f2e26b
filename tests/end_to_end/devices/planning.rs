//! What fits in a GPU's memory, as planned from a config alone and when a model is loaded.

use std::process::Command;

use super::*;

const GIB: f64 = (1u64 << 30) as f64;

/// Writes `config.json`: the tiny Gemma 4's config with the 31B's published sizes.
pub fn config_of_the_31b(scratch: &Scratch) -> String {
    let layer_types: Vec<&str> = (1..=60)
        .map(|layer| {
            if layer % 6 == 0 {
                "full_attention"
            } else {
                "sliding_attention"
            }
        })
        .collect();
    let text = json!({
        "vocab_size": 262_144,
        "hidden_size": 5376,
        "intermediate_size": 21_504,
        "num_hidden_layers": 60,
        "layer_types": layer_types,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 1024,
        "max_position_embeddings": 262_144,
    });
    let vision = json!({
        "num_hidden_layers": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 72,
        "position_embedding_size": 10_240,
    });
    let mut config = read_json(&fixture("gemma4/config.json"));
    config["text_config"] = with(&config["text_config"], text);
    config["vision_config"] = with(&config["vision_config"], vision);
    config["dtype"] = json!("bfloat16");
    scratch.write("config.json", config.to_string())
}

/// The `plan` command for the 31B. `flags` are separated by spaces.
fn plan_command(scratch: &Scratch, flags: &str) -> Command {
    let mut command = fulmen(&["plan", "--model", &config_of_the_31b(scratch)]);
    command.args(flags.split(' '));
    command
}

#[track_caller]
fn plan_for_the_31b(flags: &str) -> Value {
    let scratch = Scratch::new();
    let (plan, _) = result_of(&mut plan_command(&scratch, flags), "");
    plan
}

#[track_caller]
fn assert_plan_fails(flags: &str, causes: &[&str]) {
    let scratch = Scratch::new();
    assert_fails(&mut plan_command(&scratch, flags), causes);
}

/// Checks that a plan's weights are within 5% of the size on the model card.
#[track_caller]
fn assert_weights_take(plan: &Value, published_gib: f64) {
    let ratio = plan["weight_bytes"].as_f64().unwrap() / GIB / published_gib;
    assert_close(&[ratio], &[1.0], 0.05, "the weights");
}

/// The setup on H2O's model card: the 31B in FP8 on one 80 GB GPU, with a context of 81,920 tokens.
const FP8_ON_80_GB: &str = "--device-memory 80GB --weights fp8 --context 81920";

#[test]
fn the_31b_in_fp8_has_its_published_size_and_context_on_80_gb() {
    let plan = plan_for_the_31b(FP8_ON_80_GB);
    assert_weights_take(&plan, 32.0);
    assert_eq!(plan["context"], 81_920);
}

#[test]
fn the_31b_in_bf16_has_its_published_size_and_a_shorter_context_on_80_gb() {
    let plan = plan_for_the_31b("--device-memory 80GB");
    assert_weights_take(&plan, 59.0);
    assert!(
        (4096..81_920).contains(&plan["context"].as_u64().unwrap()),
        "{plan}"
    );
}

#[test]
fn a_context_that_does_not_fit_is_refused_with_the_sizes_and_a_remedy() {
    assert_plan_fails(
        "--device-memory 80GB --context 81920",
        &["81920 tokens", "58.3 GiB of weights", "of 74.5 GiB", "fp8"],
    );
}

#[test]
fn with_ample_memory_the_context_is_the_contracts() {
    assert_eq!(
        plan_for_the_31b("--device-memory 900GB")["context"],
        131_072
    );
}

#[test]
fn a_model_that_fits_on_each_device_is_not_spread() {
    assert_eq!(
        plan_for_the_31b("--device-memory 80GB,80GB")["spread"],
        false
    );
}

#[test]
fn layers_are_spread_in_proportion_to_each_devices_memory() {
    let plan = plan_for_the_31b("--device-memory 24GiB,48GiB --weights fp8");
    let on_small = &plan["devices"][0]["layers"];
    let on_large = &plan["devices"][1]["layers"];
    assert_eq!(plan["spread"], true);
    assert_eq!(on_small["start"], 0);
    assert_eq!(on_small["end"], on_large["start"]);
    assert_eq!(on_large["end"], 60);
    assert!(
        (10..20).contains(&on_small["end"].as_u64().unwrap()),
        "{plan}"
    );
}

#[test]
fn a_model_that_is_too_large_for_all_devices_together_is_refused() {
    assert_plan_fails("--device-memory 24GiB,24GiB", &["of its layers need"]);
}

#[test]
fn a_config_that_declares_fp8_is_planned_in_fp8() {
    let scratch = Scratch::new();
    let mut command = plan_command(&scratch, "--device-memory 80GB");
    scratch.edit("config.json", |config| {
        config["quantization_config"] = json!({"quant_method": "fp8"});
    });
    let (plan, _) = result_of(&mut command, "");
    assert_eq!(
        plan["weight_bytes"],
        plan_for_the_31b(FP8_ON_80_GB)["weight_bytes"]
    );
}

#[test]
fn a_context_past_32_bit_indices_is_refused_with_the_largest_allowed() {
    // In a two-way read, 200,000 tokens would give the MLP 4.3 billion activations, more than a
    // 32-bit index reaches. 198,948 tokens is the longest context that the planner allows.
    assert_plan_fails(
        "--device-memory 900GB --context 200000",
        &["32-bit indices", "--context 198948"],
    );
    let plan = plan_for_the_31b("--device-memory 900GB --context 198948");
    assert_eq!(plan["context"], 198_948);
}

#[test]
fn a_contracts_context_past_32_bit_indices_is_shortened() {
    let scratch = Scratch::new();
    let contract = repository("configs/contracts/h2o-lightning-31b.toml");
    let contract = std::fs::read_to_string(contract).unwrap();
    let contract = scratch.write(
        "long.toml",
        contract.replace("context = 131072", "context = 262144"),
    );
    let mut command = plan_command(&scratch, "--device-memory 900GB");
    let (plan, _) = result_of(command.args(["--contract", &contract]), "");
    assert_eq!(plan["context"], 198_948);
}

/// A copy of the tiny Gemma 4 whose config allows more tokens than fit in [`SMALL_MEMORY`].
fn long_context_model(scratch: &Scratch) -> String {
    let model = scratch.copy("gemma4", "model");
    scratch.edit("model/config.json", |config| {
        config["text_config"]["max_position_embeddings"] = json!(100_000);
    });
    model
}

/// Enough memory for the tiny Gemma 4 with a context of between 4,096 and 10,000 tokens.
const SMALL_MEMORY: [&str; 2] = ["--device-memory", "1960MiB"];

#[test]
fn a_server_keeps_to_the_context_that_fits() {
    let scratch = Scratch::new();
    let model = long_context_model(&scratch);
    let (plan, _) = result_of(fulmen(&["plan", "--model", &model]).args(SMALL_MEMORY), "");
    let context = plan["context"].as_u64().unwrap() as usize;
    assert!((4096..10_000).contains(&context), "{context}");

    let server = Server::spawn(
        fulmen(&["serve", "--model", &model])
            .args(["--adapter", &fixture("gemma4/adapter")])
            .args(["--selector", "none", "--device", "cpu"])
            .args(SMALL_MEMORY),
    );
    let log = server.log();
    assert!(
        log.contains(&format!("allows a context of {context} tokens")),
        "{log}"
    );
    for name in ["model", "adapter"] {
        let too_long = with(&sized_request(0, context, 1), json!({"model": name}));
        server.assert_refuses(&too_long, 422, "context");
    }
}

#[test]
fn a_server_does_not_start_with_a_context_that_does_not_fit() {
    let scratch = Scratch::new();
    let model = long_context_model(&scratch);
    let mut command = fulmen(&["serve", "--port", "0", "--model", &model]);
    command.args(["--context", "50000", "--device", "cpu"]);
    assert_fails(command.args(SMALL_MEMORY), &["does not fit", "50000"]);
}

#[test]
fn training_that_does_not_fit_is_refused() {
    let scratch = Scratch::new();
    let model = long_context_model(&scratch);
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let mut command = fulmen(&["train", "--model", &model, "--data", &data]);
    command.args(["--out", &scratch.path("out"), "--device-memory", "1GB"]);
    assert_fails(&mut command, &["does not fit: to train"]);
}
