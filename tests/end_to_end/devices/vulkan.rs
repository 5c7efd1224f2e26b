//! Whole models on the GPU's kernels, against the reference implementation (`cpu-plain`).
//!
//! Mesa's software Vulkan driver is enough to run these tests.

use super::*;

#[track_caller]
fn assert_gpu_matches_cpu(model: &str, flags: &[&str], request: &Value) {
    let logits_on = |device: &str| {
        let mut command = fulmen(&["decide", "-", "--model", model, "--device", device]);
        let (response, _) = result_of(command.args(flags), &request.to_string());
        logits(&response)
    };
    assert_close(
        &logits_on("wgpu"),
        &logits_on("cpu-plain"),
        1e-3,
        &format!("{model} {flags:?}"),
    );
}

#[test]
fn every_architecture_with_an_adapter_reads_as_on_the_cpu() {
    for architecture in ARCHITECTURES {
        let adapter = fixture(&format!("{architecture}/adapter"));
        assert_gpu_matches_cpu(&adapter, &[], &sized_request(0, 150, 3));
    }
}

#[test]
fn two_way_attention_reads_as_on_the_cpu() {
    let flags = ["--attention-mode", "two-way"];
    for architecture in ["qwen3_5", "gemma4"] {
        assert_gpu_matches_cpu(&fixture(architecture), &flags, &sized_request(0, 150, 2));
    }
}

#[test]
fn an_image_reads_as_on_the_cpu() {
    let png = std::fs::read(fixture("images/wide.png")).unwrap();
    let image = fulmen_image::Image::from_bytes(png).unwrap();
    let images = json!({"images": [image.to_data_uri().unwrap()]});
    let request = with(&sized_request(0, 9, 2), images);
    for architecture in ["qwen3_5", "gemma4"] {
        assert_gpu_matches_cpu(&fixture(architecture), &["--image-tokens", "70"], &request);
    }
}

#[test]
fn thorough_every_weight_format_reads_as_on_the_cpu() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = crate::weights::wide_model(&scratch, architecture, |_| {});
        for format in fulmen_models::Precision::all() {
            let flags = ["--weights", &format.to_string()];
            assert_gpu_matches_cpu(&model, &flags, &sized_request(0, 0, 1));
        }
    }
}

#[test]
fn block_types_that_only_llama_cpp_writes_read_as_on_the_cpu() {
    let model = crate::gguf_files::block_types_file();
    assert_gpu_matches_cpu(&model, &[], &sized_request(0, 0, 1));
}

#[test]
fn a_server_answers_as_on_the_cpu() {
    let serve_on = |device: &str| {
        let mut command = fulmen(&["serve", "--model", &fixture("qwen3_5")]);
        Server::spawn(command.args(["--device", device, "--context", "900"]))
    };
    let gpu = serve_on("wgpu");
    let cpu = serve_on("cpu-plain");
    assert_eq!(gpu.health()["kernels"], "cubecl");

    let new_record = sized_request(0, 200, 1);
    let cached_record = sized_request(0, 200, 3);
    let reasoning = json!({"kwargs": {"reasoning": {"max_tokens": 8}}});
    let with_generation = with(&sized_request(1, 5, 1), reasoning);
    for request in [new_record, cached_record, with_generation] {
        assert_close(
            &logits(&gpu.ask(&request)),
            &logits(&cpu.ask(&request)),
            1e-3,
            "served",
        );
    }
    assert!(gpu.health()["cache"]["records"].as_u64() > Some(0));
}

/// `--spread` divides the layers among the devices. With devices of two kinds, a tensor that is
/// left on the wrong device causes a panic.
#[test]
fn a_model_spread_across_a_gpu_and_a_cpu_gives_pefts_logits() {
    for (architecture, devices) in [("qwen3_5", "wgpu,cpu"), ("gemma4", "cpu,wgpu")] {
        assert_gives_pefts_logits(architecture, &["--device", devices, "--spread"], 1e-3);
    }
}

#[test]
fn a_gpu_and_a_cpu_together_train_the_same_adapter_as_the_cpu_alone() {
    let scratch = Scratch::new();
    let want = train_adapter(&scratch, "llama", "--batch 8 --device cpu");
    for devices in ["--device wgpu,cpu", "--device cpu,wgpu --spread"] {
        let got = train_adapter(&scratch, "llama", &format!("--batch 8 {devices}"));
        assert_close(&got, &want, 1e-4, devices);
    }
}
