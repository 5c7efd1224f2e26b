//! What the CUDA code computes, against the stored results of transformers and PEFT.

use super::*;
use crate::images::{
    SMALL_IMAGES, VISION_ARCHITECTURES, about, assert_reads, image_reference, uri,
};

/// The flags for the CUDA kernels that compute in `f32`, without tensor cores.
const EXACT: [&str; 2] = ["--device", "cuda-exact"];
/// The most that a logit may differ from that of transformers, in `f32`.
const LIMIT: f64 = 1e-3;

fn check_doctor(device: &str) -> Machine {
    let machine = Machine::new(Mode::Execute);
    let (report, _) = result_of(&mut machine.fulmen(&["doctor", "--device", device]), "");
    assert_eq!(report["ok"], true, "{report}");
    assert!(report["kernels"].as_array().unwrap().len() > 10, "{report}");
    machine
}

#[test]
fn every_kernel_and_its_gradients_equal_the_reference_implementation() {
    let machine = check_doctor("cuda");
    // The matmuls for the output, the input's gradient and the weight's gradient each transpose
    // their operands differently. In cuBLAS's notation, `T` is a transposed operand and `N` a plain
    // one.
    let products = machine.events("multiplied");
    for operations in ["TN", "NN", "NT"] {
        assert!(
            products.iter().any(|product| product.subject == operations),
            "cuBLASLt got no {operations}"
        );
    }
}

#[test]
fn thorough_every_kernel_equals_the_reference_in_f32_without_cublaslt() {
    assert!(check_doctor("cuda-exact").events("multiplied").is_empty());
}

#[test]
fn one_way_logits_match_transformers_and_peft() {
    let machine = Machine::new(Mode::Execute);
    for architecture in ARCHITECTURES {
        for (folder, key) in [("", "logits"), ("/adapter", "adapter_logits")] {
            let model = fixture(&format!("{architecture}{folder}"));
            let got = logits(&machine.decide(&model, &EXACT, &reference_request()));
            assert_close(&got, &reference_logits(architecture, key), LIMIT, &model);
        }
    }
}

#[test]
fn two_way_logits_match_transformers() {
    let machine = Machine::new(Mode::Execute);
    let body = request_with(r#""debug": true, "attention_mode": "two-way""#);
    for architecture in VISION_ARCHITECTURES {
        let want = &read_json(&fixture(&format!("{architecture}/readings.json")))["two_way"];
        assert_reads(
            &machine.decide(&fixture(architecture), &EXACT, &body),
            0,
            want,
            LIMIT,
            architecture,
        );
    }
}

#[test]
fn an_image_gives_transformers_logits_in_both_modes() {
    let machine = Machine::new(Mode::Execute);
    let body = about(json!({"photo": uri("wide.png")}), json!({}));
    for architecture in VISION_ARCHITECTURES {
        for mode in ["causal", "bidirectional"] {
            let flags = [EXACT, SMALL_IMAGES, ["--attention-mode", mode]].concat();
            let response = machine.decide(&fixture(architecture), &flags, &body);
            assert_reads(
                &response,
                0,
                &image_reference(architecture)[format!("one/{mode}")],
                LIMIT,
                architecture,
            );
        }
    }
}

#[test]
fn a_cached_record_gives_transformers_logits() {
    for architecture in ARCHITECTURES {
        let machine = Machine::new(Mode::Execute);
        let flags = ["--device", "cuda-exact", "--context", "1000", "--text-only"];
        let server = machine.serve(&fixture(architecture), &flags);
        let threads_launched = || {
            machine
                .events("launched")
                .iter()
                .map(|launch| launch.number)
                .sum::<usize>()
        };
        let mut threads_per_request = Vec::new();
        for _ in 0..2 {
            let before = threads_launched();
            let got = logits(&server.ask(&reference_request()));
            assert_close(
                &got,
                &reference_logits(architecture, "logits"),
                LIMIT,
                architecture,
            );
            threads_per_request.push(threads_launched() - before);
        }
        assert_eq!(server.health()["cache"]["records"], 1, "{architecture}");
        assert!(
            threads_per_request[1] < threads_per_request[0],
            "{architecture}: {threads_per_request:?}"
        );
    }
}

/// An analysis is the text that a model generates before it answers. Each token is appended to the
/// KV cache in place, and both questions share the record's prefix.
#[test]
fn an_analysis_has_transformers_tokens() {
    let machine = Machine::new(Mode::Execute);
    let reasoning = json!({"kwargs": {"reasoning": {"max_tokens": 48}}});
    let body = about(json!("The parcel is a green block."), reasoning);
    let want = &image_reference("qwen3_5")["reasoned"];
    let response = machine.decide(&fixture("qwen3_5"), &EXACT, &body);
    for (id, want) in want.as_object().unwrap() {
        assert_eq!(
            response["debug_generations"][id]["generated_ids"],
            want["generated_ids"]
        );
    }
    assert_reads(&response, 0, want, LIMIT, "reasoned");
}

#[track_caller]
fn check_against_the_cpu(machine: &Machine, model: &str, flags: &[&str], body: &Value) {
    let got = logits(&machine.decide(model, &[&EXACT, flags].concat(), body));
    let on_the_cpu = ["decide", "-", "--model", model, "--device", "cpu-exact"];
    let (want, _) = result_of(fulmen(&on_the_cpu).args(flags), &body.to_string());
    assert_close(&got, &logits(&want), LIMIT, &format!("{model} {flags:?}"));
}

#[test]
fn a_prompt_of_several_passes_reads_as_on_the_cpu() {
    let machine = Machine::new(Mode::Execute);
    for architecture in ARCHITECTURES {
        check_against_the_cpu(
            &machine,
            &fixture(architecture),
            &["--context", "3000"],
            &sized_request(0, 2150, 3),
        );
    }
}

/// `tests/oracles/check_formats.py` compares these formats with transformers, whose results are too
/// large to store.
#[test]
fn thorough_every_weight_format_reads_as_on_the_cpu() {
    let machine = Machine::new(Mode::Execute);
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = crate::weights::wide_model(&scratch, architecture, |_| {});
        for format in fulmen_models::Precision::all() {
            check_against_the_cpu(
                &machine,
                &model,
                &["--weights", &format.to_string()],
                &sized_request(0, 0, 1),
            );
        }
    }
}

#[test]
fn bf16_is_no_further_from_transformers_than_twice_pytorchs_bf16() {
    for architecture in ARCHITECTURES {
        let machine = Machine::new(Mode::Execute);
        let want = reference_logits(architecture, "logits");
        let pytorch = numbers(&read_json(&fixture("bfloat16.json"))[architecture]);
        let got = logits(&machine.decide(
            &fixture(architecture),
            &["--device", "cuda"],
            &reference_request(),
        ));
        assert_close(
            &got,
            &want,
            2.0 * largest_gap(&pytorch, &want),
            architecture,
        );
        assert!(largest_gap(&got, &want) > 1e-4, "it was not in bf16");
        assert!(
            !machine.events("multiplied").is_empty(),
            "cuBLASLt was not used"
        );
    }
}

/// Before CUDA 12.5, a driver cannot record an event on a whole CUDA context, so the host has to
/// order the streams. Driver versions are written as CUDA reports them:
/// 12020 is CUDA 12.2, and 12080 is 12.8.
#[test]
fn a_driver_without_context_events_gives_the_same_logits() {
    let machine = Machine::new(Mode::Execute);
    let logits_with_driver = |version: &str| {
        let mut command = machine.fulmen(&["decide", "-", "--model", &fixture("llama")]);
        command
            .args(["--device", "cuda"])
            .env("CUDA_EMULATOR_DRIVER", version);
        let (response, _) = result_of(&mut command, &reference_request());
        logits(&response)
    };
    assert_eq!(logits_with_driver("12020"), logits_with_driver("12080"));
}

#[test]
fn a_model_across_two_gpus_gives_pefts_logits() {
    let machine = Machine::new(Mode::Execute);
    let model = fixture("qwen3_5/adapter");
    let mut command = machine.fulmen(&["decide", "-", "--model", &model, "--spread"]);
    command
        .args(["--device", "cuda-exact:0,cuda-exact:1"])
        .env("CUDA_EMULATOR_GPUS", "2");
    let got = logits(&result_of(&mut command, &reference_request()).0);
    assert_close(
        &got,
        &reference_logits("qwen3_5", "adapter_logits"),
        LIMIT,
        "spread",
    );
}

/// This test downloads SmolLM2 from the hub.
#[test]
fn thorough_the_real_smollm2_answers_as_on_the_cpu() {
    let machine = Machine::new(Mode::Execute);
    let question = json!({
        "instructions": "Which team?",
        "criteria": {"billing": null, "shipping": null, "other": null},
    });
    let body =
        json!({"state": "My parcel has not come.", "questions": {"team": question}}).to_string();
    let probabilities_on = |device: &str| {
        let mut command = machine.fulmen(&[
            "decide",
            "-",
            "--model",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
        ]);
        let (response, _) = result_of(
            command
                .args(["--device", device])
                .env_remove("HF_HUB_OFFLINE"),
            &body,
        );
        shares(&response["answers"]["team"])
    };
    assert_close(
        &probabilities_on("cuda"),
        &probabilities_on("cpu"),
        0.03,
        "SmolLM2",
    );
}
