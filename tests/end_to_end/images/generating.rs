//! Generated text, against transformers' greedy decoding: the bounding box that answers a box
//! question, and the analysis that a model writes before it answers with reasoning.

use std::time::Instant;

use fulmen_decision::{Inquiry, Request};
use fulmen_loader::{ModelFiles, ModelOverrides};

use super::*;

/// A request with two images and one box question, whose id is `where`.
fn box_request(fields: Value) -> Value {
    let state = json!({"other": uri("wide.png"), "photo": uri("tall.png")});
    with(
        &about(
            state,
            json!({
                "questions": {"where": {"type": "box", "instructions": "the block in `photo`"}},
            }),
        ),
        fields,
    )
}

/// A box answer's `[left, top, right, bottom]`.
fn edges(answer: &Value) -> [f64; 4] {
    ["left", "top", "right", "bottom"].map(|edge| answer["box"][edge].as_f64().unwrap())
}

/// A copy of a fixture model whose `serve_config.json` has `keys` as its `box` settings.
fn with_box_config(scratch: &Scratch, architecture: &str, keys: Value) -> String {
    let folder = scratch.copy(architecture, "model");
    let contract = fulmen_decision::Contract::open("h2o-lightning-4b").unwrap();
    let config = json!({
        "model": "m",
        "prompt": {"system": contract.strings["system"]},
        "temperature": 1,
        "image": {},
        "box": keys,
    });
    scratch.write("model/serve_config.json", config.to_string());
    folder
}

#[test]
fn a_box_has_transformers_tokens_and_both_kinds_of_confidence() {
    for architecture in VISION_ARCHITECTURES {
        // The oracle's `sureness` is the product of the probabilities of each coordinate's first
        // digit.
        let want = &image_reference(architecture)["box"];
        // The oracle's check 0 asks if the object is present, and check 1 if the box is tight.
        let yes = |index: usize, temperature| {
            softmax(&want["checks"][index]["logits"], 2, temperature)[0]
        };
        let response = answer(
            &fixture(architecture),
            &[SMALL_IMAGES[0], SMALL_IMAGES[1], "--boxes", "on"],
            &box_request(json!({})),
        );
        let found = &response["answers"]["where"];
        assert_eq!(
            response["debug_generations"]["where"]["generated_ids"], want["generated_ids"],
            "{architecture}"
        );
        assert_close(&edges(found), &numbers(&want["edges"]), 1e-9, architecture);
        assert_close(
            &numbers(&json!([found["confidence"], found["present"]])),
            &[want["sureness"].as_f64().unwrap(), yes(0, 1.0)],
            1e-4,
            architecture,
        );
        let tokens =
            want["tokens"].as_u64().unwrap() + want["checks"][0]["tokens"].as_u64().unwrap();
        assert_eq!(found["found"], true);
        assert_eq!(response["usage"]["input_tokens"], tokens);
        assert_eq!(response["usage"]["output_tokens"], 1);

        let scratch = Scratch::new();
        let folder = with_box_config(
            &scratch,
            architecture,
            json!({"enabled": true, "mode": "generate", "temperature": 2}),
        );
        let found = &answer(&folder, &SMALL_IMAGES, &box_request(json!({})))["answers"]["where"];
        assert_close(
            &numbers(&json!([found["confidence"], found["present"]])),
            &[yes(1, 2.0), yes(0, 2.0)],
            1e-4,
            "tightness",
        );
    }
}

#[test]
fn a_config_that_gets_its_boxes_in_another_way_serves_none() {
    let scratch = Scratch::new();
    let config = json!({"enabled": true, "mode": "grid"});
    let folder = with_box_config(&scratch, "qwen3_5", config);
    let server = Server::spawn(&mut fulmen(&["serve", "--model", &folder]));
    server.assert_refuses(&box_request(json!({})), 400, "--boxes on");
}

#[test]
fn boxes_come_last_and_make_only_the_31b_read_one_way() {
    let mut body = box_request(json!({"attention_mode": "two-way"}));
    body["questions"]["again"] = body["questions"]["where"].clone();
    body["questions"]["late"] = json!({"type": "noul"});
    for (architecture, mode) in [("qwen3_5", "bidirectional"), ("gemma4", "causal")] {
        let response = answer(
            &fixture(architecture),
            &[SMALL_IMAGES[0], SMALL_IMAGES[1], "--boxes", "on"],
            &body,
        );
        assert!(
            response["answers"]
                .as_object()
                .unwrap()
                .keys()
                .eq(["late", "where", "again"])
        );
        assert_eq!(response["attention_mode"], mode);
        assert_eq!(response["debug"]["where"][0]["attention_mode"], "causal");
        for id in ["where", "again"] {
            assert_eq!(
                response["debug_generations"][id]["generated_ids"],
                image_reference(architecture)["box"]["generated_ids"]
            );
        }
    }
}

/// The box answer if the model generated `text`. The logits are made up: each token of `text` has
/// probability 0.8, and each other candidate, such as the nine other digits, has 0.2 / 9.
fn answer_for_generated_text(model_files: &ModelFiles, text: &str) -> Value {
    let policy = model_files.serving.policy();
    let prompter = &model_files.prompter;
    let request = Request::parse(&box_request(json!({})).to_string()).unwrap();
    let mut inquiry = Inquiry::new(
        request,
        prompter,
        &policy,
        &Default::default(),
        Instant::now(),
        &|| true,
    )
    .unwrap();
    for id in prompter.tokenizer().encode(text).unwrap() {
        let generation = inquiry.generations().remove(0);
        let mut logits = Vec::new();
        for candidate in generation.candidates().unwrap() {
            let probability: f32 = if candidate == id { 0.8 } else { 0.2 / 9.0 };
            logits.push(probability.ln());
        }
        generation.choose(&logits);
    }
    inquiry.finish_generation(prompter).unwrap();
    json!(inquiry.respond(&policy).answers["where"])
}

/// V7 is a worked example of H2O's: with these calibration values, four coordinates that each have
/// probability 0.8 give a confidence of 0.807889.
#[test]
fn a_box_has_the_confidence_of_published_vector_v7_unless_it_has_no_area() {
    let scratch = Scratch::new();
    let keys = json!({
        "confidence": "generation",
        "generation_calibration": {"a": 0.7088, "b": 1.6955},
        "presence": false,
    });
    let model_files = ModelFiles::open(
        &with_box_config(&scratch, "qwen3_5", keys),
        &ModelOverrides::default(),
    )
    .unwrap();
    // The model writes coordinates in thousandths of the image's width and height.
    for (coordinates, want, confidence) in [
        ("100, 200, 600, 800", [0.1, 0.2, 0.6, 0.8], 0.807889),
        // Swapped edges are put in order.
        ("1000, 800, 100, 0", [0.1, 0.0, 1.0, 0.8], 0.807889),
        ("0, 0, 1, 1", [0.0, 0.0, 1.0, 1.0], 0.807889),
        // A box without area counts as not found, which is answered with the whole image.
        ("300, 200, 300, 800", [0.0, 0.0, 1.0, 1.0], 0.0),
    ] {
        let found =
            answer_for_generated_text(&model_files, &format!(r#"{{"bbox_2d": [{coordinates}]}}"#));
        assert_close(&edges(&found), &want, 1e-12, coordinates);
        assert_eq!(found["confidence"], json!(confidence));
        assert_eq!(found["present"], json!(confidence));
        assert_eq!(found["found"], json!(confidence > 0.0));
    }
}

#[test]
fn an_analysis_has_transformers_tokens_and_the_answer_is_read_after_it() {
    let body = about(
        json!("The parcel is a green block."),
        json!({"kwargs": {"reasoning": {"max_tokens": 48}}}),
    );
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let want = image_reference(architecture)["reasoned"].take();
        for model in [
            fixture(architecture),
            export(&scratch, &fixture(architecture), "F32", &[]),
        ] {
            let response = answer(&model, &[], &body);
            let mut written = 0;
            for (id, want) in want.as_object().unwrap() {
                assert_eq!(
                    response["debug_generations"][id]["generated_ids"], want["generated_ids"],
                    "{model}"
                );
                assert_eq!(response["analysis"][id], want["analysis"], "{model}");
                written += want["generated_ids"].as_array().unwrap().len();
            }
            assert_eq!(response["usage"]["reasoning_tokens"], written);
            // Each of the two questions also counts one token for its answer.
            assert_eq!(response["usage"]["output_tokens"], written + 2);
        }
        assert_reads(
            &answer(&fixture(architecture), &[], &body),
            0,
            &want,
            1e-3,
            architecture,
        );
    }
}

#[test]
fn a_long_record_leaves_room_for_its_analysis() {
    let body = about(
        json!("The parcel is late. ".repeat(200)),
        json!({"reasoning": true}),
    );
    let response = answer(
        &fixture("llama"),
        &["--context", "1000", "--selector", "headtail"],
        &body,
    );
    let length = |ids: &Value| ids.as_array().unwrap().len();
    let written = &response["debug_generations"]["colour"];
    // An analysis has up to 256 tokens.
    assert!(length(&written["token_ids"]) + 256 <= 1000);
    assert!(length(&response["debug"]["colour"][0]["token_ids"]) <= 1000);
    assert!(
        response["debug"]["colour"][0]["prompt"]
            .as_str()
            .unwrap()
            .contains(response["analysis"]["colour"].as_str().unwrap())
    );
}
