//! Training on emulated GPUs, and the whole path from rows to a served release.

use fulmen_decision::AttentionMode;
use fulmen_kernels::DeviceName;

use super::*;
use crate::training::against_pytorch::{architectures_and_modes, check_gradients};

/// Runs `check` in a process that has the emulator's libraries, by starting the current test again
/// under `run.sh`.
pub fn in_the_emulator(check: impl FnOnce()) {
    if std::env::var_os("CUDA_EMULATOR_BUILD").is_some() {
        return check();
    }
    let thread = std::thread::current();
    let mut command = offline(&repository("tests/cuda_emulator/run.sh"));
    command.arg(std::env::current_exe().unwrap()).args([
        "--exact",
        thread.name().unwrap(),
        "--show-output",
    ]);
    let output = finish(&mut command, "");
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(
        printed.contains("test result: ok. 1 passed"),
        "{printed}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    println!("{printed}");
}

#[test]
fn loras_gradients_match_pytorch() {
    in_the_emulator(|| {
        for architecture in ARCHITECTURES {
            check_gradients(
                architecture,
                AttentionMode::Causal,
                "lora",
                DeviceName::CudaExact(0),
                false,
            );
        }
    });
}

#[test]
fn thorough_every_gradient_matches_pytorch() {
    in_the_emulator(|| {
        for (architecture, mode) in architectures_and_modes() {
            for method in ["lora", "full"] {
                check_gradients(architecture, mode, method, DeviceName::CudaExact(0), true);
            }
        }
    });
}

/// Trains an adapter for two steps on a machine with two GPUs, and returns its folder.
fn train_on(machine: &Machine, architecture: &str, flags: &[&str]) -> String {
    let data = machine.scratch.write("rows.jsonl", learnable_rows(0..8));
    let out = machine.scratch.path(&format!("{architecture} {flags:?}"));
    let mut command = machine.fulmen(&[
        "train",
        "--model",
        &fixture(architecture),
        "--data",
        &data,
        "--out",
        &out,
    ]);
    result_of(
        command
            .args(["--batch", "4"])
            .args(flags)
            .env("CUDA_EMULATOR_GPUS", "2"),
        "",
    );
    out
}

fn trained_on(machine: &Machine, architecture: &str, flags: &[&str]) -> Vec<f64> {
    trained_weights(&train_on(machine, architecture, flags))
}

fn check_two_gpus(architecture: &str) {
    let machine = Machine::new(Mode::Execute);
    let one = trained_on(&machine, architecture, &["--device", "cuda-exact"]);
    assert!(machine.events("reduced").is_empty());

    let two = trained_on(
        &machine,
        architecture,
        &["--device", "cuda-exact:0,cuda-exact:1"],
    );
    assert_close(&two, &one, 1e-4, architecture);
    let summed: usize = machine.events("reduced").iter().map(|sum| sum.number).sum();
    assert_eq!(
        summed,
        2 * one.len(),
        "each gradient goes through NCCL once a step"
    );

    let spread = trained_on(
        &machine,
        architecture,
        &["--device", "cuda-exact:0,cuda-exact:1", "--spread"],
    );
    // A spread model always recomputes its layers, so one GPU must do that to give the same bits.
    let recomputed = trained_on(
        &machine,
        architecture,
        &["--device", "cuda-exact", "--recompute", "true"],
    );
    assert_close(&spread, &recomputed, 0.0, architecture);
}

fn check_two_gpus_in_bf16(architecture: &str) {
    /// AdamW takes a full step even for a gradient that is all rounding error, so a few weights may
    /// move the other way. With one GPU's gradients left out, the error would be near 1.
    const LIMIT: f64 = 0.3;
    let machine = Machine::new(Mode::Execute);
    // The B matrices start at zero, so they hold only what was learned.
    let learned_on = |flags: &[&str]| {
        let folder = train_on(&machine, architecture, flags);
        let mut tensors = stored(&format!("{folder}/adapter_model.safetensors"));
        tensors.retain(|name, _| name.contains("lora_B"));
        tensors.into_values().flatten().collect::<Vec<f32>>()
    };
    let one = learned_on(&["--device", "cuda"]);
    machine.assert_launched("flash_attention_backward");
    for flags in [
        &["--device", "cuda:0,cuda:1"][..],
        &["--device", "cuda:0,cuda:1", "--spread"],
    ] {
        let error = limits::relative_error(&learned_on(flags), &one);
        println!("{architecture} {flags:?}: {error:.1e} from one GPU, limit {LIMIT}");
        assert!(error < LIMIT, "{architecture} {flags:?}: {error}");
    }
    assert!(!machine.events("reduced").is_empty());
}

#[test]
fn two_gpus_train_the_adapter_of_one() {
    check_two_gpus("llama");
    check_two_gpus_in_bf16("llama");
}

#[test]
fn thorough_two_gpus_train_the_adapters_of_one_for_qwen_and_gemma() {
    for architecture in ["qwen3_5", "gemma4"] {
        check_two_gpus(architecture);
        check_two_gpus_in_bf16(architecture);
    }
}

/// What differs between the recipes of these tests.
struct Recipe {
    architecture: &'static str,
    training_rows: usize,
    batch: usize,
    epochs: usize,
    format: &'static str,
}

/// Runs a whole recipe on the GPU, compares its server with the CPU, and returns its report.
fn check_run(recipe: Recipe) -> Value {
    let Recipe {
        architecture,
        training_rows,
        batch,
        epochs,
        format,
    } = recipe;
    let machine = Machine::new(Mode::Execute);
    let scratch = &machine.scratch;
    scratch.copy(architecture, "base");
    // The server warms up on prompts up to the model's context.
    scratch.edit("base/config.json", |config| {
        config["text_config"]["max_position_embeddings"] = json!(600)
    });
    for (name, ids) in [
        ("train", 0..training_rows),
        ("calibration", 160..192),
        ("test", 208..224),
    ] {
        scratch.write(&format!("{name}.jsonl"), learnable_rows(ids));
    }
    let recipe = format!(
        "model = 'base'
        data.train = 'train.jsonl'
        data.calibration = 'calibration.jsonl'
        data.test = 'test.jsonl'
        train = {{ learning_rate = 5e-3, batch = {batch}, epochs = {epochs} }}
        calibrate = {{ always_refit = true }}
        export = {{ to = ['{format}'] }}"
    );
    let recipe = scratch.write("recipe.toml", recipe);
    let out = scratch.path("out");
    let arguments = ["run", &recipe, "--out", &out, "--device", "cuda"];
    let server = Server::spawn(machine.fulmen(&arguments).arg("--serve"));
    assert_eq!(server.health()["kernels"], "cubecl-bf16");
    assert!(
        machine
            .events("multiplied")
            .iter()
            // In cuBLAS's column-major terms, the forward pass is "TN", an input's gradient is
            // "NN", and only a weight's gradient is "NT".
            .any(|product| product.subject == "NT"),
        "it trained on the GPU"
    );

    // The CPU answers from the release that the run has written.
    let row: Value = serde_json::from_str(&learnable_rows(300..301)).unwrap();
    let body = json!({"state": row["state"], "questions": row["questions"]});
    let on_the_cpu = [
        "decide",
        "-",
        "--model",
        &scratch.path("out/release"),
        "--device",
        "cpu",
    ];
    let (want, _) = result_of(&mut fulmen(&on_the_cpu), &body.to_string());
    assert_close(
        &shares(&server.ask(&body)["answers"]["q"]),
        &shares(&want["answers"]["q"]),
        0.03,
        architecture,
    );

    // Every stage is up to date, so this second run only prints the report.
    let (report, _) = result_of(&mut machine.fulmen(&arguments), "");
    assert_eq!(
        report["manifest"]["calibration"]["causal"]["noul"],
        report["fits"][0]["temperature"]
    );
    report
}

#[test]
fn a_run_trains_calibrates_exports_and_serves() {
    check_run(Recipe {
        architecture: "qwen3_5",
        training_rows: 32,
        batch: 4,
        epochs: 1,
        format: "Q8_0",
    });
}

fn check_run_improves(architecture: &'static str, format: &'static str) {
    let report = check_run(Recipe {
        architecture,
        training_rows: 160,
        batch: 8,
        epochs: 2,
        format,
    });
    let nll = |when: &str| report[when]["overall"]["nll"].as_f64().unwrap();
    let accuracy = |when: &str| report[when]["overall"]["accuracy"].as_f64().unwrap();
    println!("accuracy {} to {}", accuracy("before"), accuracy("after"));
    assert!(accuracy("after") > 0.8, "{report}");
    assert!(nll("after") < nll("before"), "{report}");
}

#[test]
fn thorough_a_run_improves_qwen() {
    check_run_improves("qwen3_5", "Q8_0");
}

#[test]
fn thorough_a_run_improves_gemma() {
    check_run_improves("gemma4", "Q8_0");
}
