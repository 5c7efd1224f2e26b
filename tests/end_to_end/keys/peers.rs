//! A model that carries another tool's prompt or head is asked only in a contract that the user
//! names.

use super::*;

const CONTRACT: [&str; 2] = ["--contract", "h2o-lightning-4b"];

/// Asserts that `model` is refused because of `cause`, and opens with a contract.
#[track_caller]
fn assert_needs_a_contract(model: &str, cause: &str) {
    assert_fails(&mut fulmen(&["inspect", model]), &[cause, "--contract"]);
    notices_about(model, &CONTRACT);
}

#[test]
fn another_tools_file_is_refused_in_a_checkpoint_an_adapter_or_its_base() {
    for (file, model) in [
        ("decider_config.json", "model"),
        ("decision_config.json", "model"),
        ("readout.safetensors", "model"),
        ("adapter/head.pt", "model/adapter"),
        ("decider_config.json", "model/adapter"),
        ("decider_config.json", "model/model.gguf"),
    ] {
        let scratch = Scratch::new();
        scratch.copy("qwen3_5", "model");
        scratch.copy("qwen3_5/adapter", "model/adapter");
        scratch.write("model/model.gguf", fs::read(converted("qwen3_5")).unwrap());
        scratch.write(&format!("model/{file}"), "{}");
        assert_needs_a_contract(&scratch.path(model), file);
    }
}

#[test]
fn another_tools_decision_keys_are_refused() {
    let scratch = Scratch::new();
    let file = with_gguf_keys(&scratch, &converted("qwen3_5"), "model.gguf", |metadata| {
        metadata.set("qwen35.decision.type", "openjev");
    });
    assert_needs_a_contract(&file, "openjev");
}

#[test]
fn the_contract_stays_with_an_export_and_with_applied_temperatures() {
    let scratch = Scratch::new();
    let folder = scratch.copy("llama", "model");
    scratch.write("model/decider_config.json", "{}");
    let contract = scratch.write("bare.toml", BARE_CONTRACT);
    let artifact = export(&scratch, &folder, "safetensors", &["--contract", &contract]);
    assert_eq!(run(&["inspect", &artifact])["contract"]["name"], "bare");

    let calibration = repository("calibration/h2o-lightning-4b.json");
    let mut apply = fulmen(&["calibrate", "--calibration", &calibration]);
    apply.args(["--apply", &folder, "--contract", &contract]);
    result_of(&mut apply, "");
    assert_eq!(run(&["inspect", &folder])["contract"]["name"], "bare");
}
