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
fn the_31b_in_fp8_fits_its_131072_tokens_on_80_gb() {
    let plan = plan_for_the_31b("--device-memory 80GB --weights fp8");
    assert_eq!(plan["context"], 131_072);
    assert_eq!(plan["unpacking"], "not_needed");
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
fn a_config_that_declares_block_scales_is_planned_with_unpacking() {
    let group = json!({"weights": {"type": "float", "num_bits": 8, "block_structure": [128, 128]}});
    for quantization in [
        json!({"quant_method": "fp8", "weight_block_size": [128, 128]}),
        json!({"quant_method": "compressed-tensors", "config_groups": {"all": group}}),
    ] {
        let scratch = Scratch::new();
        let mut command = plan_command(&scratch, "--device-memory 900GB");
        scratch.edit("config.json", |config| {
            config["quantization_config"] = quantization;
        });
        let (plan, _) = result_of(&mut command, "");
        assert_eq!(plan["unpacking"], "at_load");
    }
}

/// The number in the field `name` of a plan's first device.
fn device_bytes(plan: &Value, name: &str) -> u64 {
    plan["devices"][0][name].as_u64().unwrap()
}

#[test]
fn gguf_weights_but_not_the_head_are_unpacked_where_there_is_room() {
    let plan = plan_for_the_31b("--device-memory 141GB --weights q8_0");
    assert_eq!(plan["unpacking"], "at_load");
    assert_eq!(plan["context"], 131_072);
    // Q8_0 stores 32 values in 34 bytes, where `bf16` takes 64.
    let saved_on_the_head = 262_144 * 5376 / 32 * (64 - 34);
    let in_bf16 = plan_for_the_31b("--device-memory 141GB");
    assert_eq!(
        device_bytes(&plan, "unpacked_weight_bytes"),
        device_bytes(&in_bf16, "weight_bytes") - saved_on_the_head
    );
}

#[test]
fn unpacking_costs_no_context_no_pass_size_and_no_replica() {
    let roomy = plan_for_the_31b("--device-memory 900GB --weights q8_0");
    let enough = device_bytes(&roomy, "unpacked_weight_bytes") + device_bytes(&roomy, "work_bytes");
    let unpacking = |flags: &str| {
        let plan = plan_for_the_31b(&format!("--weights q8_0 --device-memory {flags}"));
        assert_eq!(plan["spread"], false, "{flags}");
        plan["unpacking"].clone()
    };
    assert_eq!(unpacking(&enough.to_string()), "at_load");
    // Unpacked, the weights would leave room for smaller passes, for a shorter context, and for
    // only one copy on both devices.
    assert_eq!(unpacking(&(enough - 1).to_string()), "per_matmul");
    assert_eq!(unpacking("80GB"), "per_matmul");
    assert_eq!(unpacking("48GB,48GB --context 4096"), "per_matmul");
}

#[test]
fn f32_weights_that_fit_only_as_bf16_are_unpacked() {
    let scratch = Scratch::new();
    let mut command = plan_command(&scratch, "--device-memory 80GB");
    scratch.edit("config.json", |config| config["dtype"] = json!("float32"));
    let (plan, _) = result_of(&mut command, "");
    assert!(device_bytes(&plan, "weight_bytes") > 120_000_000_000);
    assert_eq!(plan["unpacking"], "at_load");
}

#[test]
fn the_table_says_when_weights_are_unpacked() {
    for (memory, words) in [("141GB", "at load"), ("80GB", "for each matmul")] {
        let scratch = Scratch::new();
        let flags = format!("--weights q8_0 --device-memory {memory}");
        let output = finish(&mut plan_command(&scratch, &flags), "");
        let table = String::from_utf8(output.stdout).unwrap();
        assert!(table.contains(words), "{table}");
    }
}

#[test]
fn a_servers_reserve_holds_a_pass_and_its_cache_and_a_long_prompt_comes_on_top() {
    let plan = plan_for_the_31b("--device-memory 900GB");
    let reserved = device_bytes(&plan, "reserved_bytes");
    // A token's keys and values in `bf16`, in 50 sliding-window layers and 10 of full attention.
    let kv_bytes = 2 * 2 * (50 * 16 * 256 + 10 * 4 * 512);
    // The rest of the reserve, beside a third more for the KV cache, is for the activations.
    let activation_bytes = (reserved - (384 << 20) - 2048 * kv_bytes * 4 / 3) / 2048;
    // The MLP alone has three `bf16` values for each of its features.
    let mlp_bytes = 3 * 2 * 21_504;
    assert!((mlp_bytes..3 * mlp_bytes).contains(&activation_bytes));
    let overhead = 3 << 29;
    assert_eq!(
        device_bytes(&plan, "work_bytes"),
        overhead + reserved + 131_072 * activation_bytes
    );
}

/// The memory to work in, in the plan for a tiny model.
fn work_bytes(model: &str, flags: &[&str]) -> u64 {
    let mut command = fulmen(&["plan", "--model", &fixture(model)]);
    command.args(["--device-memory", "80GB"]).args(flags);
    let (plan, _) = result_of(&mut command, "");
    device_bytes(&plan, "work_bytes")
}

#[test]
fn a_one_way_prompt_is_planned_with_two_caches_in_bf16() {
    // The tiny Llama has 3 layers, each with 2 key heads of 16 values.
    let values_per_token = 3 * 2 * 16;
    let longer = work_bytes("llama", &["--context", "4000"]);
    let shorter = work_bytes("llama", &["--context", "3000"]);
    // Two caches have keys and values of two bytes each.
    assert_eq!(longer - shorter, 1000 * 2 * 2 * 2 * values_per_token);
}

#[test]
fn an_adapter_needs_room_for_its_products_unless_it_is_merged() {
    let without_adapter = work_bytes("gemma4", &["--context", "4096"]);
    let unmerged = work_bytes("gemma4/adapter", &["--context", "4096"]);
    let merged = work_bytes("gemma4/adapter", &["--context", "4096", "--weights", "fp8"]);
    assert!(unmerged > without_adapter);
    assert_eq!(merged, without_adapter);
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
pub fn long_context_model(scratch: &Scratch) -> String {
    let model = scratch.copy("gemma4", "model");
    scratch.edit("model/config.json", |config| {
        config["text_config"]["max_position_embeddings"] = json!(100_000);
    });
    model
}

/// Enough memory for the tiny Gemma 4 on the CPU to have a context of 4,096 to 10,000 tokens.
pub const SMALL_MEMORY: [&str; 2] = ["--device-memory", "1960MiB"];

#[test]
fn a_server_keeps_to_the_context_that_fits() {
    let scratch = Scratch::new();
    let model = long_context_model(&scratch);
    let server = Server::spawn(
        fulmen(&["serve", "--model", &model])
            .args(["--adapter", &fixture("gemma4/adapter")])
            .args(["--selector", "none", "--device", "cpu"])
            .args(SMALL_MEMORY),
    );
    let context = server.health()["context"].as_u64().unwrap() as usize;
    assert!((4096..10_000).contains(&context), "{context}");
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
