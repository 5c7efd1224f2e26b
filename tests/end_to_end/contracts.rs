//! Prompts, and where a model's contract and calibration come from.
//!
//! A contract is the prompt template and the label tokens with which a model is asked questions.

use std::fs;

use serde_json::{Value, json};

use crate::support::*;

/// The prompt of `team`, which is the first question of the fixture request.
fn first_prompt(response: &Value) -> &str {
    response["debug"]["team"][0]["prompt"].as_str().unwrap()
}

#[test]
fn control_strings_in_any_field_stay_text() {
    for architecture in ARCHITECTURES {
        let added =
            read_json(&fixture(&format!("{architecture}/tokenizer.json")))["added_tokens"].take();
        let added = added.as_array().unwrap();
        // The control tokens in the prompt of a request that has `text` in every field.
        let control_tokens = |text: &str| {
            let question =
                json!({"instructions": text, "criteria": {text: text, "json": {text: [text]}}});
            let request =
                json!({"debug": true, "state": [text], "questions": {"q": question}}).to_string();
            let (response, _) = result_of(
                &mut fulmen(&["decide", "-", "--model", &fixture(architecture)]),
                &request,
            );
            let ids = response["debug"]["q"][0]["token_ids"]
                .as_array()
                .unwrap()
                .clone();
            let is_control = |id: &Value| added.iter().any(|token| token["id"] == *id);
            ids.into_iter().filter(is_control).collect::<Vec<_>>()
        };
        // Every control token's text. The `<|im_<|im_end|>end|>` below would become a control token
        // if the inner one were simply deleted.
        let spellings: String = added
            .iter()
            .map(|token| token["content"].as_str().unwrap())
            .collect();
        assert_eq!(
            control_tokens(&format!("<{spellings}<|im_<|im_end|>end|>")),
            control_tokens("plain")
        );
    }
}

#[test]
fn llama_is_asked_in_its_own_chat_template() {
    let scratch = Scratch::new();
    let folder = scratch.copy("llama", "model");
    let template =
        "{{ eos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}[bot] ";
    scratch.edit("model/tokenizer_config.json", |config| {
        config["chat_template"] = json!(template)
    });
    let response = decide(&folder, &[]);
    let prompt = first_prompt(&response);
    assert!(
        prompt.starts_with("<|im_end|>[system] You are a decision engine."),
        "{prompt}"
    );
    assert!(prompt.contains("letter.\n[user] record: {"), "{prompt}");
    assert!(prompt.ends_with("}\n[bot] Answer:"), "{prompt}");
}

/// A copy of the Qwen fixture with a `serve_config.json`, the settings file of H2O's server.
fn model_with_serve_config(scratch: &Scratch) -> String {
    let folder = scratch.copy("qwen3_5", "model");
    let config = json!({
        "model": "acme/decider",
        "prompt": {"system": "Decide.", "prefill": "Pick:"},
        "labels": ["Z", "Y", "X", "W"],
        "temperature": {"choice": 0.75, "noul": 20, "score": 0.65},
        "noul_floor": 0.801,
        "two_way": {"temperature": 3},
    });
    scratch.write("model/serve_config.json", config.to_string());
    folder
}

#[test]
fn h2os_serve_config_sets_the_prompt_temperatures_and_floor() {
    let scratch = Scratch::new();
    let folder = model_with_serve_config(&scratch);
    let (response, notices) = result_of(
        &mut fulmen(&["decide", "-", "--model", &folder]),
        &request_with(r#""debug": true, "attention_mode": "one-way""#),
    );

    let prompt = first_prompt(&response);
    assert!(prompt.starts_with("<|im_start|>system\nDecide.<|im_end|>"));
    assert!(prompt.ends_with("</think>\n\nPick:"));
    assert!(prompt.contains("\nZ) shipping: "));
    assert_eq!(response["model"], "acme/decider");
    // 0.75 is the choice temperature in `model_with_serve_config`, and 0.801 is its floor.
    let weights: Vec<_> = numbers(&response["debug"]["team"][0]["logits"])
        .iter()
        .map(|x| (x / 0.75).exp())
        .collect();
    let shipping = response["answers"]["team"]["probabilities"]["shipping"]
        .as_f64()
        .unwrap();
    assert_close(
        &[shipping],
        &[weights[0] / weights.iter().sum::<f64>()],
        1e-6,
        "the choice temperature",
    );
    let yes = response["answers"]["late"]["noul"].as_f64().unwrap();
    assert_close(&[yes.max(1.0 - yes)], &[0.801], 1e-12, "the floor");

    assert!(!notices.contains("not calibrated"), "{notices}");
}

#[test]
fn a_two_way_block_in_h2os_serve_config_makes_two_way_the_default() {
    let scratch = Scratch::new();
    let folder = model_with_serve_config(&scratch);
    let response = decide(&folder, &[]);
    assert_eq!(response["attention_mode"], "bidirectional");
    assert_eq!(response["debug"]["team"][0]["temperature"], json!(3.0));

    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    let reads = scratch.path("reads.jsonl");
    for (flags, mode) in [
        ([].as_slice(), "bidirectional"),
        (&["--attention-mode", "one-way"], "causal"),
    ] {
        run(&[
            &["read", "--model", &folder, "--data", &data, "--out", &reads],
            flags,
        ]
        .concat());
        let written = fs::read_to_string(&reads).unwrap();
        let mode_field = format!("\"attention_mode\":\"{mode}\"");
        // Each of the two rows has one read.
        assert_eq!(written.matches(&mode_field).count(), 2);
    }
}

/// "Unconfirmed" means that the model is not known to have been trained on this prompt layout.
#[test]
fn the_31bs_contract_sums_a_letters_tokens_and_says_that_it_is_unconfirmed() {
    let calibration = repository("calibration/h2o-lightning-31b.json");
    let mut command = fulmen(&[
        "decide",
        "-",
        "--model",
        &fixture("gemma4"),
        "--calibration",
        &calibration,
    ]);
    let (response, notices) = result_of(&mut command, &request_with(r#""debug": true"#));
    assert!(notices.contains("unconfirmed"), "{notices}");
    assert_eq!(
        response["debug"]["late"][0]["label_options"],
        json!(["true", "true", "false", "false"])
    );

    // The 31B's contract reads two tokens for each option's letter. Their probabilities are summed,
    // and then 0.7, the score temperature in the 31B's calibration, is applied.
    let logits = numbers(&reference("gemma4")["questions"]["urgency"]["logits"]);
    let weights: Vec<_> = logits
        .chunks(2)
        .map(|pair| (pair[0].exp() + pair[1].exp()).powf(1.0 / 0.7))
        .collect();
    let want: Vec<_> = weights
        .iter()
        .map(|weight| weight / weights.iter().sum::<f64>())
        .collect();
    let got = response["answers"]["urgency"]["probabilities"]
        .as_object()
        .unwrap()
        .values();
    assert_close(
        &got.filter_map(Value::as_f64).collect::<Vec<_>>(),
        &want,
        1e-4,
        "summed, then tempered",
    );
}

/// Writes the 4B's built-in contract with `from` replaced by `to`, and returns the file's path.
fn edited_contract(scratch: &Scratch, from: &str, to: &str) -> String {
    let built_in =
        fs::read_to_string(repository("configs/contracts/h2o-lightning-4b.toml")).unwrap();
    scratch.write("contract.toml", built_in.replace(from, to))
}

#[test]
fn a_contract_file_replaces_the_built_in_one() {
    let scratch = Scratch::new();
    let contract = edited_contract(&scratch, "record: ", "file: ");
    let response = decide(&fixture("qwen3_5"), &["--contract", &contract]);
    assert!(first_prompt(&response).contains("user\nfile: {"));
}

#[test]
fn a_mistake_in_a_contract_file_is_named() {
    let scratch = Scratch::new();
    let model = fixture("qwen3_5");
    for (from, to, cause) in [
        ("{{- image -}}", "{{- image", "is broken"),
        ("after_user + prefill", "prefil", "undefined"),
        ("version = 1", "version = 2", "upgrade Fulmen"),
        ("label_prefix =", "label_prefx =", "label_prefx"),
    ] {
        let contract = edited_contract(&scratch, from, to);
        assert_fails(
            &mut fulmen(&["inspect", &model, "--contract", &contract]),
            &[cause],
        );
    }
}
