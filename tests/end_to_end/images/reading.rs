//! The logits of requests with images, against transformers: from folders and from GGUF files, at
//! several image sizes, and in batches.
//!
//! A response's `effort_used` says how the request was read, and lists any second reads. An mmproj
//! file is llama.cpp's separate GGUF file for a vision tower.

use super::*;

/// The id of `<|image_pad|>` in the tiny Qwen's vocabulary.
const QWEN_IMAGE_TOKEN: u32 = 293;

fn one_image_request() -> Value {
    about(json!({"photo": uri("wide.png")}), json!({}))
}

#[test]
fn one_image_and_several_give_transformers_logits_in_both_modes() {
    let three = about(
        json!([uri("wide.png"), uri("tall.png")]),
        json!({"images": [uri("tall.png")]}),
    );
    for architecture in VISION_ARCHITECTURES {
        for (device, mode) in [
            ("cpu", "causal"),
            ("cpu", "bidirectional"),
            ("cpu-plain", "causal"),
        ] {
            for (name, body, count) in [("one", &one_image_request(), 1), ("three", &three, 3)] {
                let response = answer(
                    &fixture(architecture),
                    &[
                        &SMALL_IMAGES[..],
                        &["--device", device, "--attention-mode", mode],
                    ]
                    .concat(),
                    body,
                );
                let want = &image_reference(architecture)[format!("{name}/{mode}")];
                assert_reads(
                    &response,
                    0,
                    want,
                    1e-3,
                    &format!("{architecture} {device} {name} {mode}"),
                );
                assert_eq!(response["usage"]["images"], count);
            }
        }
    }
}

/// The numbers are tokens for each image. With `--image-reread-below 1`, every answer is unsure.
#[test]
fn the_31b_reads_at_560_tokens_and_again_at_1120_if_it_is_unsure() {
    let flags = [
        "--image-reread-tokens",
        "1120",
        "--image-reread-below",
        "1",
        "--image-temperature",
        "3",
    ];
    let response = answer(&fixture("gemma4"), &flags, &one_image_request());
    let want = image_reference("gemma4");
    assert_reads(&response, 0, &want["560"], 1e-3, "560");
    // This prompt is read in several chunks, and a chunk's boundary falls inside the image.
    assert_read(
        &response["debug"]["colour"][1],
        &want["1120"]["colour"],
        1e-3,
        "1120",
    );
    let first = softmax(&want["560"]["colour"]["logits"], 3, 3.0);
    let second = softmax(&want["1120"]["colour"]["logits"], 3, 3.0);
    let mean: Vec<_> = first
        .iter()
        .zip(second)
        .map(|(first, second)| (first + second) / 2.0)
        .collect();
    assert_close(
        &shares(&response["answers"]["colour"]),
        &mean,
        1e-3,
        "the mean",
    );
    assert_eq!(
        response["effort_used"]["image_reread"]["questions"],
        json!(["colour"])
    );
}

#[test]
fn h2os_config_sets_the_image_temperature_and_limits() {
    let scratch = Scratch::new();
    let folder = scratch.copy("qwen3_5", "model");
    let serve_with_image_config = |image: Value| {
        let config = json!({"model": "m", "temperature": 0.5, "image": image});
        scratch.write("model/serve_config.json", config.to_string());
        Server::start(&["serve", "--model", &folder])
    };
    let server =
        serve_with_image_config(json!({"max_images": 1, "max_pixels": 2048, "temperature": 2.0}));
    let response = server.ask(&one_image_request());
    let read = &response["debug"]["colour"][0];
    assert_close(
        &shares(&response["answers"]["colour"]),
        &softmax(&read["logits"], 3, 2.0),
        1e-6,
        "tempered",
    );
    let token_ids = read["token_ids"].as_array().unwrap();
    let image_tokens = token_ids.iter().filter(|id| **id == QWEN_IMAGE_TOKEN);
    // Each of Qwen's image tokens covers 32 x 32 pixels, so 2,048 pixels are two tokens.
    assert_eq!(image_tokens.count(), 2);
    assert_eq!(
        server.ask(&about(json!("text"), json!({})))["debug"]["colour"][0]["temperature"],
        0.5
    );
    assert_eq!(server.health()["images"]["max_pixels"], 2048);
    server.assert_refuses(
        &with(&one_image_request(), json!({"image": uri("tall.png")})),
        422,
        "at most 1",
    );
    serve_with_image_config(Value::Null).assert_refuses(
        &one_image_request(),
        422,
        "no image block",
    );
}

#[test]
fn requests_in_one_batch_and_in_the_cache_keep_their_own_images() {
    for architecture in VISION_ARCHITECTURES {
        let server = Server::start(&[
            "serve",
            "--model",
            &fixture(architecture),
            SMALL_IMAGES[0],
            SMALL_IMAGES[1],
            "--batch-tokens",
            "9000",
        ]);
        // These images have the same size, so their prompts have the same token ids.
        let bodies = ["colour.png", "grey.png", "alpha.png"].map(|name| {
            about(
                json!("A long record. ".repeat(9)),
                json!({"image": uri(name)}),
            )
        });
        let alone = bodies
            .each_ref()
            .map(|body| logits(&answer(&fixture(architecture), &SMALL_IMAGES, body)));
        assert_ne!(alone[0], alone[1]);
        std::thread::scope(|scope| {
            for (body, want) in bodies.iter().zip(&alone).cycle().take(9) {
                scope.spawn(|| assert_close(&logits(&server.ask(body)), want, 1e-4, architecture));
            }
        });
    }
}

#[test]
fn a_gguf_release_reads_images_with_its_own_mmproj_until_that_is_damaged() {
    for architecture in VISION_ARCHITECTURES {
        let scratch = Scratch::new();
        let model = export(&scratch, &fixture(architecture), "F32", &[]);
        // A GGUF file's contract formats JSON records differently, so this record is not JSON.
        let body = about(json!(uri("wide.png")), json!({}));
        // The request has five options. A contract may read several tokens for each option's
        // letter, and only the first of them is compared.
        let letter_logits = |response: Value| {
            let all = logits(&response);
            let step = all.len() / 5;
            all.into_iter().step_by(step).collect::<Vec<_>>()
        };
        let source = letter_logits(answer(&fixture(architecture), &SMALL_IMAGES, &body));
        assert_close(
            &letter_logits(answer(&model, &SMALL_IMAGES, &body)),
            &source,
            1e-4,
            architecture,
        );

        // `export` has written the release to the folder `0`.
        let mmproj = scratch.path(&format!("0/mmproj-{architecture}-F32.gguf"));
        fs::write(&mmproj, &fs::read(&mmproj).unwrap()[..5000]).unwrap();
        let (_, notices) = result_of(&mut fulmen(&["inspect", &model]), "");
        assert!(notices.contains("images are refused"), "{notices}");
        assert_fails(&mut fulmen(&["verify", &scratch.path("0")]), &[]);

        let mut command = fulmen(&["export", "--model", &model, "--to", "F32"]);
        command.args(["--out", &scratch.path("again"), "--no-self-check"]);
        assert_fails(&mut command, &["would lose the vision tower", "cut off"]);
        result_of(command.arg("--text-only"), "");
    }
}

#[test]
fn an_exported_model_does_not_read_images_with_another_models_mmproj() {
    let scratch = Scratch::new();
    let model = export(&scratch, &fixture("qwen3_5"), "F32", &["--no-self-check"]);
    let other = fixture("images/mmproj-qwen3_5-llama-cpp.gguf");
    let copy = scratch.write("moved/mmproj-other.gguf", fs::read(other).unwrap());
    let moved = scratch.write("moved/model.gguf", fs::read(model).unwrap());

    let body = about(json!(uri("wide.png")), json!({}));
    let request = scratch.write("request.json", body.to_string());
    let mut command = fulmen(&["decide", &request, "--model", &moved]);
    command.args(SMALL_IMAGES);
    assert_fails(&mut command, &["not exported with this model", "--mmproj"]);
    result_of(command.args(["--mmproj", &copy]), "");
}

#[test]
fn a_server_without_a_cache_keeps_no_images() {
    let body = about(json!(uri("wide.png")), json!({}));
    let text_body = json!({"state": "", "questions": {"q": {"type": "noul"}}});
    for (cache_mib, keeps_images) in [("64", true), ("0", false)] {
        let mut command = fulmen(&["serve", "--model", &fixture("qwen3_5")]);
        let server = Server::spawn(command.args(["--cache-mib", cache_mib]));
        server.ask(&body);
        // The cache is tidied after a reply, and before the next request is read.
        server.ask(&text_body);
        let images = server.health()["cache"]["images"].as_u64().unwrap();
        assert_eq!(images > 0, keeps_images, "{cache_mib}");
    }
}

#[test]
fn llama_cpps_mmproj_file_works_with_its_own_model_only() {
    for architecture in VISION_ARCHITECTURES {
        let want = image_reference(architecture);
        // llama.cpp's file stores no limits on an image's size, and the tiny Qwen's limits differ
        // from the real model's. `--image-tokens` therefore sets the size that the oracle used.
        let llama_cpp_mmproj = fixture(&format!("images/mmproj-{architecture}-llama-cpp.gguf"));
        let flags = [
            "--mmproj",
            &llama_cpp_mmproj,
            "--image-tokens",
            if architecture == "gemma4" { "70" } else { "8" },
        ];
        let body = with(
            &one_image_request(),
            json!({
                "state": {"photo": uri("tall.png")},
                "questions": {"q": {"type": "box", "instructions": "the block in `photo`"}},
            }),
        );
        let response = answer(
            &fixture(architecture),
            &[&flags[..], &["--boxes", "on"]].concat(),
            &body,
        );
        assert_read(
            &response["debug"]["q"][0],
            &want["box"]["checks"][0],
            1e-3,
            architecture,
        );

        let other = fixture(if architecture == "gemma4" {
            "qwen3_5"
        } else {
            "gemma4"
        });
        assert_fails(
            &mut fulmen(&["inspect", &other, "--mmproj", &llama_cpp_mmproj]),
            &["is not the mmproj file of"],
        );
    }
}
