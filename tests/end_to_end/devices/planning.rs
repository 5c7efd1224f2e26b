//! What fits on a card, from a config alone and when a model is loaded.

use super::*;

const GIB: f64 = (1u64 << 30) as f64;

/// The tiny Gemma 4's config with the 31B's published sizes.
pub fn config_of_the_31b(scratch: &Scratch) -> String {
    let mut config = read_json(&fixture("gemma4/config.json"));
    let layer_types = Vec::from_iter((1..=60).map(|layer| {
        if layer % 6 == 0 {
            "full_attention"
        } else {
            "sliding_attention"
        }
    }));
    let text = json!({
        "vocab_size": 262_144, "hidden_size": 5376, "intermediate_size": 21_504, "num_hidden_layers": 60, "layer_types": layer_types,
        "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "sliding_window": 1024, "max_position_embeddings": 262_144,
    });
    let vision = json!({
        "num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_key_value_heads": 16,
        "head_dim": 72, "position_embedding_size": 10_240,
    });
    (config["text_config"], config["vision_config"]) = (
        with(&config["text_config"], text),
        with(&config["vision_config"], vision),
    );
    scratch.write(
        "config.json",
        with(&config, json!({"dtype": "bfloat16"})).to_string(),
    )
}

#[test]
fn the_31b_has_its_cards_sizes_and_its_context_in_fp8_on_80_gb() {
    let scratch = Scratch::new();
    let model = config_of_the_31b(&scratch);
    let command = |flags: &str| {
        let mut command = fulmen(&["plan", "--model", &model]);
        command.args(flags.split(' '));
        command
    };
    let plan = |flags: &str| result_of(&mut command(flags), "").0;
    let (fp8, bf16) = (
        plan("--device-memory 80GB --weights fp8 --context 81920"),
        plan("--device-memory 80GB"),
    );
    let sizes = [(&fp8, 32.0), (&bf16, 59.0)]
        .map(|(plan, card)| plan["weight_bytes"].as_f64().unwrap() / GIB / card);
    assert_close(&sizes, &[1.0, 1.0], 0.05, "the weights");
    assert_eq!(fp8["context"], 81_920);
    assert!(
        (4096..81_920).contains(&bf16["context"].as_u64().unwrap()),
        "{bf16}"
    );
    assert_fails(
        &mut command("--device-memory 80GB --context 81920"),
        &["81920 tokens", "58.3 GiB of weights", "of 74.5 GiB", "fp8"],
    );

    assert_eq!(
        plan("--device-memory 900GB")["context"],
        131_072,
        "the contract's"
    );
    assert_eq!(plan("--device-memory 80GB,80GB")["spread"], false);
    let unequal = plan("--device-memory 24GiB,48GiB --weights fp8");
    let [small, large] = [0, 1].map(|at| &unequal["devices"][at]["layers"]);
    assert_eq!(
        [
            &unequal["spread"],
            &small["start"],
            &small["end"],
            &large["end"]
        ],
        [&json!(true), &json!(0), &large["start"], &json!(60)]
    );
    assert!(
        (10..20).contains(&small["end"].as_u64().unwrap()),
        "{unequal}"
    );
    assert_fails(
        &mut command("--device-memory 24GiB,24GiB"),
        &["of its layers need"],
    );

    scratch.edit("config.json", |config| {
        config["quantization_config"] = json!({"quant_method": "fp8"})
    });
    assert_eq!(
        plan("--device-memory 80GB")["weight_bytes"],
        fp8["weight_bytes"]
    );
}

#[test]
fn no_plan_allows_a_tensor_past_32_bit_indices() {
    let scratch = Scratch::new();
    let model = config_of_the_31b(&scratch);
    let plan = ["plan", "--model", &model, "--device-memory", "900GB"];
    // Two-way, 200,000 tokens would give the MLP 4.3 billion values.
    assert_fails(
        fulmen(&plan).args(["--context", "200000"]),
        &["32-bit indices", "--context 198948"],
    );
    let (allowed, _) = result_of(fulmen(&plan).args(["--context", "198948"]), "");
    assert_eq!(allowed["context"], 198_948);

    // A context that the user has not fixed is shortened.
    let contract =
        std::fs::read_to_string(repository("configs/contracts/h2o-lightning-31b.toml")).unwrap();
    let contract = scratch.write(
        "long.toml",
        contract.replace("context = 131072", "context = 262144"),
    );
    let (shortened, _) = result_of(fulmen(&plan).args(["--contract", &contract]), "");
    assert_eq!(shortened["context"], 198_948);
}

#[test]
fn a_server_keeps_to_the_context_that_fits() {
    let scratch = Scratch::new();
    let model = scratch.copy("gemma4", "model");
    scratch.edit("model/config.json", |config| {
        config["text_config"]["max_position_embeddings"] = json!(100_000)
    });
    let (memory, adapter) = (
        ["--device", "cpu", "--device-memory", "1960MiB"],
        fixture("gemma4/adapter"),
    );
    let context = run(&["plan", "--model", &model, memory[2], memory[3]])["context"]
        .as_u64()
        .unwrap() as usize;
    assert!((4096..10_000).contains(&context), "{context}");

    let server = Server::spawn(
        fulmen(&[
            "serve",
            "--model",
            &model,
            "--adapter",
            &adapter,
            "--selector",
            "none",
        ])
        .args(memory),
    );
    assert!(
        server
            .log()
            .contains(&format!("allows a context of {context} tokens")),
        "{}",
        server.log()
    );
    for name in ["model", "adapter"] {
        server.assert_refuses(
            &with(&asking(0, context, 1), json!({"model": name})),
            422,
            "context",
        );
    }
    assert_fails(
        fulmen(&[
            "serve",
            "--port",
            "0",
            "--model",
            &model,
            "--context",
            "50000",
        ])
        .args(memory),
        &["does not fit", "50000"],
    );
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let train = [
        "train",
        "--model",
        &model,
        "--data",
        &data,
        "--out",
        &scratch.path("out"),
        "--device-memory",
        "1GB",
    ];
    assert_fails(&mut fulmen(&train), &["does not fit: to train"]);
}
