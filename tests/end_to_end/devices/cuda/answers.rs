//! What the CUDA code computes, against the stored results of transformers and PEFT.

use std::thread;

use super::limits::{DEVICES, assert_within_limit, bf16_reference, pytorch_bf16_error};
use super::*;
use crate::images::{SMALL_IMAGES, VISION_ARCHITECTURES, about, image_reference, uri};
use crate::weights::well_conditioned_model;

/// The attention modes, as the fixtures name them.
const MODES: [&str; 2] = ["causal", "bidirectional"];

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

/// The logits of the oracle's `reads`, in the order of [`logits`]. Each read must have as many
/// tokens as the prompt in `response`.
#[track_caller]
fn oracle_logits(reads: &Value, response: &Value) -> Vec<f64> {
    let mut logits = Vec::new();
    for (id, own_reads) in response["debug"].as_object().unwrap() {
        let tokens = own_reads[0]["token_ids"].as_array().unwrap().len();
        assert_eq!(reads[id]["tokens"], tokens, "{id}");
        logits.extend(numbers(&reads[id]["logits"]));
    }
    logits
}

#[test]
fn one_way_logits_match_transformers_and_peft() {
    for device in DEVICES {
        let machine = Machine::checking_bounds();
        for architecture in ARCHITECTURES {
            for (folder, key, case) in [
                ("", "logits", "causal"),
                ("/adapter", "adapter_logits", "adapter"),
            ] {
                let model = fixture(&format!("{architecture}{folder}"));
                let response = machine.decide(&model, &["--device", device], &reference_request());
                let want = reference_logits(architecture, key);
                assert_within_limit(&logits(&response), &want, device, architecture, case);
            }
        }
    }
}

/// The limits of `cuda` are loose enough for any of the kernels to meet, so this test shows which
/// kernels have met them.
#[test]
fn cuda_runs_the_fused_kernels_and_cuda_exact_does_not() {
    let fused_kernels = [
        "add_and_norm",
        "gated_input",
        "prepare_heads",
        "flash_attention",
        "delta_inputs",
        "delta_recurrence",
        "gated_norm",
    ];
    let machine_after_a_request = |device: &str| {
        let machine = Machine::new(Mode::Count);
        machine.decide(
            &fixture("qwen3_5"),
            &["--device", device],
            &reference_request(),
        );
        machine
    };
    let fused = machine_after_a_request("cuda");
    let exact = machine_after_a_request("cuda-exact");
    for kernel in fused_kernels {
        fused.assert_launched(kernel);
        assert!(
            !exact.log().iter().any(|event| event.is_launch_of(kernel)),
            "{kernel}"
        );
    }
    assert!(!fused.events("multiplied").is_empty());
    assert!(exact.events("multiplied").is_empty());
}

#[test]
fn two_way_logits_match_transformers() {
    let machine = Machine::checking_bounds();
    let body = request_with(r#""debug": true, "attention_mode": "two-way""#);
    for device in DEVICES {
        for architecture in VISION_ARCHITECTURES {
            let readings = read_json(&fixture(&format!("{architecture}/readings.json")));
            let response = machine.decide(&fixture(architecture), &["--device", device], &body);
            let want = oracle_logits(&readings["two_way"], &response);
            assert_within_limit(
                &logits(&response),
                &want,
                device,
                architecture,
                "bidirectional",
            );
        }
    }
}

#[test]
fn an_image_gives_transformers_logits_in_both_modes() {
    let machine = Machine::checking_bounds();
    let body = about(json!({"photo": uri("wide.png")}), json!({}));
    for device in DEVICES {
        for architecture in VISION_ARCHITECTURES {
            for mode in MODES {
                let flags = [
                    ["--device", device],
                    SMALL_IMAGES,
                    ["--attention-mode", mode],
                ]
                .concat();
                let response = machine.decide(&fixture(architecture), &flags, &body);
                let reads = &image_reference(architecture)[format!("one/{mode}")];
                let want = oracle_logits(reads, &response);
                let case = format!("image/{mode}");
                assert_within_limit(&logits(&response), &want, device, architecture, &case);
            }
        }
    }
}

fn check_cached_record(device: &str, architecture: &str) {
    let machine = Machine::new(Mode::Execute);
    let flags = ["--device", device, "--context", "1000", "--text-only"];
    let server = machine.serve(&fixture(architecture), &flags);
    let want = reference_logits(architecture, "logits");
    let threads_for_a_request = || {
        let events = machine.events_during(|| {
            let got = logits(&server.ask(&reference_request()));
            assert_within_limit(&got, &want, device, architecture, "causal");
        });
        let launches = events.iter().filter(|event| event.kind == "launched");
        launches.map(|launch| launch.number).sum::<usize>()
    };
    let cold = threads_for_a_request();
    let cached = threads_for_a_request();
    assert_eq!(server.health()["cache"]["records"], 1, "{architecture}");
    assert!(
        cached < cold,
        "{architecture}: {cached} threads, and {cold} at first"
    );
}

#[test]
fn a_cached_record_gives_transformers_logits() {
    for device in DEVICES {
        for architecture in ARCHITECTURES {
            check_cached_record(device, architecture);
        }
    }
}

/// The response of the tiny Qwen3.5, which first writes an analysis for each question. Each token
/// is appended to the KV cache in place, and both questions share the record's prefix.
fn reasoned_response(device: &str) -> Value {
    let machine = Machine::new(Mode::Execute);
    let reasoning = json!({"kwargs": {"reasoning": {"max_tokens": 48}}});
    let body = about(json!("The parcel is a green block."), reasoning);
    machine.decide(&fixture("qwen3_5"), &["--device", device], &body)
}

#[test]
fn an_analysis_has_transformers_tokens() {
    let response = reasoned_response("cuda-exact");
    let analyses = &image_reference("qwen3_5")["reasoned"];
    for (id, want) in analyses.as_object().unwrap() {
        assert_eq!(
            response["debug_generations"][id]["generated_ids"],
            want["generated_ids"]
        );
    }
    let want = oracle_logits(analyses, &response);
    assert_within_limit(
        &logits(&response),
        &want,
        "cuda-exact",
        "qwen3_5",
        "reasoned",
    );
}

/// Where two tokens' logits are closer than the limit for `bf16`, either token may win. The texts
/// cannot be compared after that.
#[test]
fn an_analysis_in_bf16_has_transformers_tokens_up_to_a_near_tie() {
    let response = reasoned_response("cuda");
    let near_ties = &bf16_reference("qwen3_5")["near_ties"];
    let analyses = &image_reference("qwen3_5")["reasoned"];
    let mut most_equal = 0;
    for (id, analysis) in analyses.as_object().unwrap() {
        let got = numbers(&response["debug_generations"][id]["generated_ids"]);
        let want = numbers(&analysis["generated_ids"]);
        let equal = got
            .iter()
            .zip(&want)
            .take_while(|(got, want)| got == want)
            .count();
        println!("{id}: the first {equal} of {} tokens are equal", want.len());
        if equal < want.len() {
            let allowed = numbers(&near_ties[id][equal]);
            let is_allowed = got.get(equal).is_some_and(|token| allowed.contains(token));
            assert!(
                is_allowed,
                "{id}: token {equal} of {got:?} is not in {allowed:?}"
            );
        }
        most_equal = most_equal.max(equal);
    }
    // The first token comes from the prompt's pass, and says nothing about the passes after it.
    assert!(
        most_equal >= 2,
        "only {most_equal} tokens could be compared"
    );
}

fn check_several_passes(device: &str) {
    let machine = Machine::new(Mode::Execute);
    let body = sized_request(0, 2150, 3);
    for architecture in ARCHITECTURES {
        let model = fixture(architecture);
        let context = ["--context", "3000"];
        let got = logits(&machine.decide(&model, &[["--device", device], context].concat(), &body));
        let want = logits(&decide_on_the_cpu(&model, &context, &body));
        assert_within_limit(&got, &want, device, architecture, "several_passes");
    }
}

#[test]
fn a_prompt_of_several_passes_reads_as_on_the_cpu() {
    check_several_passes("cuda-exact");
}

#[test]
fn a_prompt_of_several_passes_reads_as_on_the_cpu_in_bf16() {
    check_several_passes("cuda");
}

/// A small model with the published head sizes: 256 and 512 for attention, and 128 for Gated
/// DeltaNet. `make_bfloat16.py` has the same sizes.
fn large_heads_model(scratch: &Scratch, architecture: &str) -> String {
    let sizes = if architecture == "qwen3_5" {
        json!({
            "num_hidden_layers": 4,
            "layer_types": (["linear_attention", "full_attention"].repeat(2)),
            "full_attention_interval": 2,
            "num_attention_heads": 4,
            "head_dim": 256,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": true,
                "mrope_section": [11, 11, 10],
            },
        })
    } else {
        json!({
            "num_hidden_layers": 4,
            "layer_types": (["sliding_attention", "full_attention"].repeat(2)),
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_global_key_value_heads": 1,
            "head_dim": 256,
            "global_head_dim": 512,
            // The window spans several tiles of keys, and ends within one.
            "sliding_window": 70,
        })
    };
    well_conditioned_model(scratch, architecture, |config| {
        config["text_config"] = with(&config["text_config"], sizes);
    })
}

fn check_large_heads(mode: &str) {
    for architecture in VISION_ARCHITECTURES {
        let machine = Machine::checking_bounds();
        let model = large_heads_model(&machine.scratch, architecture);
        let flags = ["--text-only", "--attention-mode", mode];
        let on_cuda = [&flags[..], &["--device", "cuda"]].concat();
        let got = logits(&machine.decide(&model, &on_cuda, &reference_request()));
        let want = logits(&decide_on_the_cpu(&model, &flags, &reference_request()));
        let case = format!("large_heads/{mode}");
        assert_within_limit(&got, &want, "cuda", architecture, &case);
        machine.assert_launched("flash_attention");
    }
}

/// The request's four questions branch from its record, which follows the system prompt's cached
/// keys. Gemma's window reaches back across both joints.
#[test]
fn the_published_head_sizes_read_a_tree_with_a_window_and_cached_keys_as_the_cpu_does() {
    check_large_heads("causal");
}

#[test]
fn thorough_the_published_head_sizes_read_two_way_as_the_cpu_does() {
    check_large_heads("bidirectional");
}

#[test]
fn a_questions_probabilities_depend_on_its_batch_by_no_more_than_bf16s_rounding() {
    for architecture in ARCHITECTURES {
        let machine = Machine::new(Mode::Execute);
        let flags = [
            "--device",
            "cuda",
            "--context",
            "500",
            "--cache-mib",
            "0",
            "--text-only",
        ];
        let server = machine.serve(&fixture(architecture), &flags);
        let probabilities = |body: &Value| shares(&server.ask(body)["answers"]["q0"]);
        let lone_question = sized_request(0, 37, 1);
        let alone = probabilities(&lone_question);

        // The question is first among others about its record, and then last.
        let mut batched = Vec::new();
        for question_count in [2, 7] {
            let mut body = sized_request(0, 37, question_count);
            batched.push(probabilities(&body));
            let questions = body["questions"].as_object().unwrap().clone();
            body["questions"] = Value::Object(questions.into_iter().rev().collect());
            batched.push(probabilities(&body));
        }
        // Requests that wait while the server is busy share a pass.
        thread::scope(|scope| {
            let mut copies = Vec::new();
            for seed in 1..=3 {
                scope.spawn(move || probabilities(&sized_request(seed, 11 * seed, 1)));
                copies.push(scope.spawn(|| probabilities(&lone_question)));
            }
            batched.extend(copies.into_iter().map(|copy| copy.join().unwrap()));
        });

        // If each of two logits moves by `e`, their probabilities move by at most `e / 2`.
        let limit = pytorch_bf16_error(architecture, "causal") / 2.0;
        let mut largest: f64 = 0.0;
        for probabilities in &batched {
            assert_close(probabilities, &alone, limit, architecture);
            largest = largest.max(largest_gap(probabilities, &alone));
        }
        println!("{architecture}: a batch moves a probability by {largest:.1e}, limit {limit:.1e}");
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
    let machine = Machine::new(Mode::Execute).with_variable("CUDA_EMULATOR_GPUS", "2");
    let model = fixture("qwen3_5/adapter");
    let want = reference_logits("qwen3_5", "adapter_logits");
    for device in DEVICES {
        let both = format!("{device}:0,{device}:1");
        let flags = ["--device", &both, "--spread"];
        let got = logits(&machine.decide(&model, &flags, &reference_request()));
        assert_within_limit(&got, &want, device, "qwen3_5", "adapter");
    }
}

#[test]
fn a_replica_on_each_of_two_gpus_gives_transformers_logits() {
    let machine = Machine::new(Mode::Execute).with_variable("CUDA_EMULATOR_GPUS", "2");
    let flags = ["--device", "cuda:0,cuda:1", "--context", "1000"];
    let server = machine.serve(&fixture("llama"), &flags);
    let want = reference_logits("llama", "logits");
    // Together these requests are too long for one batch, so both replicas take some.
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let got = logits(&server.ask(&reference_request()));
                assert_within_limit(&got, &want, "cuda", "llama", "causal");
            });
        }
    });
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
