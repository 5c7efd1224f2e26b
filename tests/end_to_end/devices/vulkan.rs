//! The GPU's kernels in whole models, against the CPU's plain ops. Mesa's software Vulkan will do.

use super::*;

#[track_caller]
fn check(model: &str, flags: &[&str], body: &Value) {
    let [got, want] = ["wgpu", "cpu-plain"].map(|device| {
        logits(
            &result_of(
                fulmen(&["decide", "-", "--model", model, "--device", device]).args(flags),
                &body.to_string(),
            )
            .0,
        )
    });
    assert_close(&got, &want, 1e-3, &format!("{model} {flags:?}"));
}

#[test]
fn every_architecture_reads_as_on_the_cpu_in_each_mode_and_with_an_image() {
    let image = fulmen_image::Image::from_bytes(std::fs::read(fixture("images/wide.png")).unwrap())
        .unwrap();
    let with_image = with(
        &asking(0, 9, 2),
        json!({"images": [image.to_data_uri().unwrap()]}),
    );
    for architecture in ARCHITECTURES {
        check(
            &fixture(&format!("{architecture}/adapter")),
            &[],
            &asking(0, 150, 3),
        );
        if architecture != "llama" {
            check(
                &fixture(architecture),
                &["--attention-mode", "two-way"],
                &asking(0, 150, 2),
            );
            check(
                &fixture(architecture),
                &["--image-tokens", "70"],
                &with_image,
            );
        }
    }
}

#[test]
fn thorough_every_weight_format_reads_as_on_the_cpu() {
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let model = crate::weights::wide_model(&scratch, architecture, |_| {});
        for format in fulmen_models::Precision::all() {
            check(
                &model,
                &["--weights", &format.to_string()],
                &asking(0, 0, 1),
            );
        }
    }
}

#[test]
fn a_server_answers_as_on_the_cpu() {
    let start = |device| {
        Server::start(&[
            "serve",
            "--model",
            &fixture("qwen3_5"),
            "--device",
            device,
            "--context",
            "900",
        ])
    };
    let (gpu, cpu) = (start("wgpu"), start("cpu-plain"));
    assert_eq!(gpu.health()["kernels"], "cubecl");
    // The second finds its record in the cache.
    for body in [
        asking(0, 200, 1),
        asking(0, 200, 3),
        with(
            &asking(1, 5, 1),
            json!({"kwargs": {"reasoning": {"max_tokens": 8}}}),
        ),
    ] {
        assert_close(
            &logits(&gpu.ask(&body)),
            &logits(&cpu.ask(&body)),
            1e-3,
            "served",
        );
    }
    assert!(gpu.health()["cache"]["records"].as_u64() > Some(0));
}

/// A tensor that is left on the wrong one of these two is a panic.
#[test]
fn a_gpu_and_a_cpu_share_a_model_and_its_training() {
    let scratch = Scratch::new();
    for (architecture, devices) in [("qwen3_5", "wgpu,cpu"), ("gemma4", "cpu,wgpu")] {
        assert_gives_pefts_logits(architecture, &["--device", devices, "--spread"], 1e-3);
    }
    let one = trained(&scratch, "llama", "--batch 8 --device cpu");
    for flags in ["--device wgpu,cpu", "--device cpu,wgpu --spread"] {
        assert_close(
            &trained(&scratch, "llama", &format!("--batch 8 {flags}")),
            &one,
            1e-4,
            flags,
        );
    }
}
