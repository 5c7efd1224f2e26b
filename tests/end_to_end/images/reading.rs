//! Reads of images against transformers, and what is done with them.

use super::*;

fn one() -> Value {
    about(json!({"photo": uri("wide.png")}), json!({}))
}

#[test]
fn one_image_and_several_give_transformers_logits_in_both_modes() {
    let three = about(
        json!([uri("wide.png"), uri("tall.png")]),
        json!({"images": [uri("tall.png")]}),
    );
    for architecture in SIGHTED {
        for (device, mode) in [
            ("cpu", "causal"),
            ("cpu", "bidirectional"),
            ("cpu-plain", "causal"),
        ] {
            for (name, body, count) in [("one", &one(), 1), ("three", &three, 3)] {
                let response = answer(
                    &fixture(architecture),
                    &[&SMALL[..], &["--device", device, "--attention-mode", mode]].concat(),
                    body,
                );
                let want = &sightings(architecture)[format!("{name}/{mode}")];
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
    let (response, want) = (
        answer(&fixture("gemma4"), &flags, &one()),
        sightings("gemma4"),
    );
    assert_reads(&response, 0, &want["560"], 1e-3, "560");
    // This prompt is longer than a pass, whose end falls inside the image.
    assert_read(
        &response["debug"]["colour"][1],
        &want["1120"]["colour"],
        1e-3,
        "1120",
    );
    let [first, second] =
        ["560", "1120"].map(|size| softmax(&want[size]["colour"]["logits"], 3, 3.0));
    let mean = Vec::from_iter(
        first
            .iter()
            .zip(second)
            .map(|(first, second)| (first + second) / 2.0),
    );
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
    let config = |image: Value| {
        let config = json!({"model": "m", "temperature": 0.5, "image": image});
        scratch.write("model/serve_config.json", config.to_string());
        Server::start(&["serve", "--model", &folder])
    };
    let server = config(json!({"max_images": 1, "max_pixels": 2048, "temperature": 2.0}));
    let response = server.ask(&one());
    let read = &response["debug"]["colour"][0];
    assert_close(
        &shares(&response["answers"]["colour"]),
        &softmax(&read["logits"], 3, 2.0),
        1e-6,
        "tempered",
    );
    assert_eq!(
        read["token_ids"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|id| **id == 293)
            .count(),
        2
    );
    assert_eq!(
        server.ask(&about(json!("text"), json!({})))["debug"]["colour"][0]["temperature"],
        0.5
    );
    assert_eq!(server.health()["images"]["max_pixels"], 2048);
    server.assert_refuses(
        &with(&one(), json!({"image": uri("tall.png")})),
        422,
        "at most 1",
    );
    config(Value::Null).assert_refuses(&one(), 422, "no image block");
}

#[test]
fn requests_in_one_batch_and_in_the_cache_keep_their_own_images() {
    for architecture in SIGHTED {
        let server = Server::start(&[
            "serve",
            "--model",
            &fixture(architecture),
            SMALL[0],
            SMALL[1],
            "--batch-tokens",
            "9000",
        ]);
        // Of one size, so that their prompts have the same tokens.
        let bodies = ["colour.png", "grey.png", "alpha.png"].map(|name| {
            about(
                json!("A long record. ".repeat(9)),
                json!({"image": uri(name)}),
            )
        });
        let alone = bodies
            .each_ref()
            .map(|body| logits(&answer(&fixture(architecture), &SMALL, body)));
        assert!(alone[0] != alone[1]);
        std::thread::scope(|scope| {
            for (body, want) in bodies.iter().zip(&alone).cycle().take(9) {
                scope.spawn(|| assert_close(&logits(&server.ask(body)), want, 1e-4, architecture));
            }
        });
    }
}

#[test]
fn a_gguf_release_reads_images_with_its_mmproj_and_with_llama_cpps() {
    for architecture in SIGHTED {
        let scratch = Scratch::new();
        let (model, want) = (
            export(&scratch, &fixture(architecture), "F32", &[]),
            sightings(architecture),
        );
        // The file's contract spells a record compactly, so the folder is asked about one that has no JSON.
        let body = about(json!(uri("wide.png")), json!({}));
        let letters = |response: Value| {
            let all = logits(&response);
            let step = all.len() / 5;
            Vec::from_iter(all.into_iter().step_by(step))
        };
        let source = letters(answer(&fixture(architecture), &SMALL, &body));
        assert_close(
            &letters(answer(&model, &SMALL, &body)),
            &source,
            1e-4,
            architecture,
        );

        // Their file has no size limits, and the tiny Qwen's are not the published ones.
        let theirs = fixture(&format!("images/mmproj-{architecture}-llama-cpp.gguf"));
        let flags = [
            "--mmproj",
            &theirs,
            "--image-tokens",
            if architecture == "gemma4" { "70" } else { "8" },
        ];
        let body = with(
            &one(),
            json!({"state": {"photo": uri("tall.png")}, "questions": {"q": {"type": "box", "instructions": "the block in `photo`"}}}),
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
            &mut fulmen(&["inspect", &other, "--mmproj", &theirs]),
            &["is not the mmproj file of"],
        );
        let own = scratch.path(&format!("0/mmproj-{architecture}-F32.gguf"));
        fs::write(&own, &fs::read(&own).unwrap()[..5000]).unwrap();
        assert!(
            result_of(&mut fulmen(&["inspect", &model]), "")
                .1
                .contains("images are refused")
        );
        assert_fails(&mut fulmen(&["verify", &scratch.path("0")]), &[]);
    }
}
