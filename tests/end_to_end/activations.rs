//! `--activations` in each command: what it changes, where it is refused, and what records it.
//!
//! `w8a8.rs` checks the rounding itself, and `calibration/reading.rs` the files of reads.

use std::fs;

use fulmen::{Activations, Model, ModelOptions};
use fulmen_formats::{Encoding, StoredTensor};
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_weights, values_of};

const FP8_ON_THE_CPU: [&str; 4] = ["--device", "cpu", "--activations", "fp8"];

/// The probability of "yes" for the question `late` of the fixture request.
fn probability_of_late(response: &Value) -> f64 {
    response["answers"]["late"]["noul"].as_f64().unwrap()
}

#[test]
fn a_cpu_rounds_stored_and_converted_fp8_weights_alike_and_only_on_request() {
    let scratch = Scratch::new();
    let source = fixture("llama");
    let folder = export(&scratch, &source, "FP8", &[]);
    let logits_with = |activations: &str| {
        let flags = ["--device", "cpu", "--activations", activations];
        logits(&decide(&folder, &flags))
    };
    let unrounded = logits_with("bf16");
    let rounded = logits_with("fp8");
    assert_eq!(logits_with("auto"), unrounded);
    assert!(largest_gap(&rounded, &unrounded) > 0.05);

    let converting = [&["--weights", "fp8"][..], &FP8_ON_THE_CPU].concat();
    let converted = logits(&decide(&source, &converting));
    assert_close(&converted, &rounded, 1e-4, "--weights fp8");
}

#[test]
fn fp8_activations_are_refused_wherever_they_would_round_nothing() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let fp8_folder = export(&scratch, &model, "FP8", &[]);
    export(&scratch, &model, "Q8_0", &[]);
    let gguf_release = scratch.path("1");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    let recipe = scratch.write("recipe.toml", format!("model = '{model}'"));
    let request = fixture("request.json");
    let out = scratch.path("out");

    let pass_weights = "pass --weights fp8, or leave out --activations";
    let cases: [(&[&str], &str); 10] = [
        (&["decide", &request, "--model", &model], pass_weights),
        (
            &[
                "decide",
                &request,
                "--model",
                &fp8_folder,
                "--weights",
                "q8_0",
            ],
            pass_weights,
        ),
        (&["serve", "--model", &model, "--port", "0"], pass_weights),
        (&["bench", "--model", &model], pass_weights),
        (&["eval", "--model", &model, "--data", &rows], pass_weights),
        (
            &[
                "export", "--model", &model, "--to", "Q8_0", "--data", &rows, "--out", &out,
            ],
            "add FP8 to --to",
        ),
        (
            &["export", "--model", &model, "--to", "FP8", "--out", &out],
            "pass --data",
        ),
        (&["verify", &gguf_release], "this release has none"),
        (&["doctor", "--model", &model], "name an FP8 folder"),
        (&["run", &recipe, "--out", &out], "add FP8 to the recipe"),
    ];
    for (arguments, remedy) in cases {
        assert_fails(fulmen(arguments).args(FP8_ON_THE_CPU), &[remedy]);
    }

    // These commands run no inference on this machine, so the flag is a misuse.
    let misuses: [&[&str]; 2] = [
        &[
            "train",
            "--model",
            &fp8_folder,
            "--data",
            &rows,
            "--out",
            &out,
        ],
        &["eval", "--reads", &fixture("reads.jsonl")],
    ];
    for arguments in misuses {
        let output = finish(fulmen(arguments).args(["--activations", "fp8"]), "");
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
    }
}

#[test]
fn the_library_rounds_as_the_command_does_and_refuses_other_weights() {
    let scratch = Scratch::new();
    let folder = export(&scratch, &fixture("llama"), "FP8", &[]);
    let request = request_with(r#""debug": false"#);
    let mut answers = Vec::new();
    for (activations, name) in [(Activations::Bf16, "bf16"), (Activations::Fp8, "fp8")] {
        let options = ModelOptions::default().activations(activations);
        let model = Model::open_with(&folder, &options).unwrap();
        let got = probability_of_late(&model.decide(&request).unwrap());
        let want = probability_of_late(&decide(&folder, &["--activations", name]));
        assert_close(&[got], &[want], 1e-6, name);
        answers.push(got);
    }
    assert_ne!(answers[0], answers[1]);

    let options = ModelOptions::default().activations(Activations::Fp8);
    let error = Model::open_with(&fixture("llama"), &options).err().unwrap();
    assert!(error.to_string().contains("only to FP8 weights"), "{error}");
}

#[test]
fn a_server_reports_its_arithmetic_and_never_mixes_it_in_a_log() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let log = scratch.path("log.jsonl");
    let serve = |activations: &str| {
        let mut command = fulmen(&["serve", "--model", &model, "--weights", "fp8"]);
        command.args(["--device", "cpu", "--activations", activations]);
        command
    };
    assert_eq!(
        Server::spawn(&mut serve("auto")).health()["arithmetic"],
        "f32"
    );

    let server = Server::spawn(serve("fp8").args(["--log-reads", &log]));
    assert_eq!(server.health()["arithmetic"], "fp8");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..2));
    let reads = scratch.path("reads.jsonl");
    run(&[
        "read",
        "--endpoint",
        &server.url,
        "--data",
        &rows,
        "--out",
        &reads,
    ]);
    assert_eq!(recorded_arithmetic(&reads), "fp8");
    assert_eq!(recorded_arithmetic(&log), "fp8");
    drop(server);

    assert_fails(
        serve("bf16").args(["--log-reads", &log, "--port", "0"]),
        &["with FP8 activations", "name a new log"],
    );
}

#[test]
fn the_gate_of_an_fp8_folder_rounds_activations_unless_told_not_to() {
    let scratch = Scratch::new();
    let source = fixture("llama");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..16));
    // The probability of "yes" for each row.
    let probabilities = |model: &str, activations: &str| -> Vec<f64> {
        let reads = scratch.path("reads.jsonl");
        let mut command = fulmen(&["read", "--model", model, "--data", &rows, "--out", &reads]);
        result_of(
            command.args(["--device", "cpu", "--activations", activations]),
            "",
        );
        let text = fs::read_to_string(reads).unwrap();
        text.lines()
            .skip(1)
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .map(|read| softmax(&read["logits"], 2, 1.0)[0])
            .collect()
    };
    let source_probabilities = probabilities(&source, "auto");

    for (flag, activations, arithmetic) in [("auto", "fp8", "fp8"), ("bf16", "bf16", "f32")] {
        let out = scratch.path(flag);
        let mut command = fulmen(&["export", "--model", &source, "--to", "FP8,F32"]);
        command.args(["--data", &rows, "--out", &out]);
        let (manifest, _) = result_of(command.args(["--device", "cpu", "--activations", flag]), "");
        let gate = &manifest["artifacts"][0]["gate"];
        assert_eq!(gate["arithmetic"], arithmetic);
        assert_eq!(manifest["artifacts"][1]["gate"]["arithmetic"], "f32");

        let total_change: f64 = probabilities(&format!("{out}/FP8"), activations)
            .iter()
            .zip(&source_probabilities)
            .map(|(after, before)| (after - before).abs())
            .sum();
        let mean_change = gate["mean_change"].as_f64().unwrap();
        assert_close(&[mean_change], &[total_change / 16.0], 1e-5, flag);

        let card = fs::read_to_string(format!("{out}/README.md")).unwrap();
        let sentence = format!("FP8 in {arithmetic}, F32 in f32.\n");
        assert!(card.contains(&sentence), "{card}");
        assert_eq!(card.contains("W8A8"), arithmetic == "fp8", "{card}");
    }
}

/// A gate that rounded its source too would find no change here.
#[test]
fn the_gate_never_rounds_the_activations_of_an_fp8_source() {
    let scratch = Scratch::new();
    let source = export(&scratch, &fixture("llama"), "FP8", &[]);
    let rows = scratch.write("rows.jsonl", learnable_rows(0..16));
    let out = scratch.path("out");
    let mut command = fulmen(&["export", "--model", &source, "--to", "FP8"]);
    command.args(["--data", &rows, "--out", &out]);
    let (manifest, _) = result_of(command.args(FP8_ON_THE_CPU), "");
    let mean_change = &manifest["artifacts"][0]["gate"]["mean_change"];
    assert!(mean_change.as_f64().unwrap() > 1e-3, "{mean_change}");
}

#[test]
fn a_run_repeats_the_stages_that_other_activations_change() {
    let scratch = Scratch::new();
    scratch.write("test.jsonl", learnable_rows(0..8));
    let recipe = format!(
        "model = '{}'
        data.test = 'test.jsonl'
        export = {{ to = ['FP8'], gates.default = {{ max_mean_change = 1.0 }} }}",
        fixture("llama")
    );
    let recipe = scratch.write("recipe.toml", recipe);
    let out = scratch.path("out");
    for (flag, in_gate, in_reads) in [
        ("auto", "fp8", "f32"),
        ("bf16", "f32", "f32"),
        ("fp8", "fp8", "fp8"),
    ] {
        let report = run(&[
            "run",
            &recipe,
            "--out",
            &out,
            "--device",
            "cpu",
            "--activations",
            flag,
        ]);
        let gate = &report["manifest"]["artifacts"][0]["gate"];
        assert_eq!(gate["arithmetic"], in_gate, "{flag}");
        let arithmetic_of = |when| recorded_arithmetic(&format!("{out}/test-reads-{when}.jsonl"));
        assert_eq!(arithmetic_of("before"), "f32", "{flag}");
        assert_eq!(arithmetic_of("after"), in_reads, "{flag}");
    }
}

/// FP8 activations move these models' answers by up to 0.25, and more at these temperatures.
#[test]
fn self_checks_allow_for_fp8_activations_and_still_catch_a_small_change() {
    let calibration = repository("calibration/h2o-lightning-4b.json");
    for architecture in ARCHITECTURES {
        let scratch = Scratch::new();
        let flags = ["--calibration", &calibration];
        export(&scratch, &fixture(architecture), "FP8", &flags);
        let release = scratch.path("0");
        let verify = || {
            let mut command = fulmen(&["verify", &release]);
            command.args(FP8_ON_THE_CPU);
            command
        };
        let (report, _) = result_of(&mut verify(), "");
        assert_eq!(report["artifacts"][0]["self_checks_passed"], 1);

        scratch.edit("0/manifest.json", |manifest| {
            let check = &mut manifest["artifacts"][0]["self_checks"][0];
            let yes = &mut check["probabilities"]["refund"]["true"];
            *yes = json!(yes.as_f64().unwrap() - 0.002);
        });
        assert_fails(&mut verify(), &["fails its self-check", "\"refund\""]);
    }
}

#[test]
fn a_server_with_fp8_activations_refuses_weights_that_changed_after_the_export() {
    let scratch = Scratch::new();
    let folder = export(&scratch, &fixture("llama"), "FP8", &[]);
    let serve = || Server::spawn(fulmen(&["serve", "--model", &folder]).args(FP8_ON_THE_CPU));
    assert_eq!(serve().health()["self_checks_passed"], 1);

    // A tenth more in every logit moves the answers less than FP8 activations do.
    edit_weights(&folder, |tensors| {
        let (_, gain) = tensors
            .iter_mut()
            .find(|(name, _)| name == "model.norm.weight")
            .unwrap();
        let values: Vec<f32> = values_of(gain).iter().map(|value| value * 1.1).collect();
        *gain = StoredTensor::encode(Encoding::BF16, gain.shape().into(), &values);
    });
    let (status, health) = serve().send("/health", None);
    assert_eq!(status, 503);
    let error = health["error"].as_str().unwrap();
    assert!(error.contains("fails its self-check"), "{error}");
}

/// The reference backend sums in another order than the CPU kernels, which flips FP8 codes.
#[test]
fn doctor_compares_a_device_that_rounds_with_a_cpu_that_rounds() {
    let scratch = Scratch::new();
    let folder = export(&scratch, &fixture("llama"), "FP8", &[]);
    let compare = |device: &str, activations: &str| {
        let mut command = fulmen(&["doctor", "--model", &folder, "--device", device]);
        let (report, _) = result_of(command.args(["--activations", activations]), "");
        assert_eq!(report["ok"], true);
        report["comparisons"][0].clone()
    };
    let same_kernels = compare("cpu-exact", "fp8");
    assert_eq!(same_kernels["largest_difference"], 0.0);
    assert!(same_kernels["fp8_effect"].as_f64().unwrap() > 0.01);
    assert!(compare("cpu-plain", "fp8")["fp8_effect"].is_number());
    assert!(compare("cpu-exact", "auto")["fp8_effect"].is_null());
}
