//! Export gates, refitted temperatures, and the `auto` search for a quantization mix.
//!
//! A gate compares an exported artifact's answers with the source model's on labelled rows, and
//! fails the artifact if they differ by more than its limits.
//!
//! `--refit` fits new temperatures for each artifact. The format `auto:SIZE` chooses each matrix's
//! quantization type (together, a mix) by measurement, to fit in SIZE. Both use the labelled rows
//! of `--calibration-data`. A stock copy is a GGUF file without the metadata for `/v1/systemone`.

use std::fs;
use std::path::Path;
use std::process::Command;

use fulmen_calibrate::{CalibratedReads, compare};
use fulmen_data::Reads;
use fulmen_decision::{Calibration, Temperatures};
use fulmen_formats::sha256;
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_tensor, wide_model};

#[test]
fn a_comparison_matches_numpy_and_scipy() {
    let before = Reads::open(Path::new(&fixture("reads.jsonl")))
        .unwrap()
        .reads;
    let mut after = before.clone();
    // A fixed disturbance of the logits, which the NumPy reference also applies.
    for logit in after.iter_mut().flat_map(|read| &mut read.logits) {
        *logit += (7.0 * *logit).sin();
    }
    let causal = Temperatures {
        choice: 2.0,
        noul: 2.0,
        score: 2.0,
        ..Default::default()
    };
    let got = json!(compare(
        CalibratedReads {
            reads: &before,
            calibration: &Calibration::default()
        },
        CalibratedReads {
            reads: &after,
            calibration: &Calibration {
                causal,
                ..Default::default()
            }
        },
    ));
    for (key, want) in read_json(&fixture("comparison-reference.json"))
        .as_object()
        .unwrap()
    {
        match want.as_f64() {
            Some(want) => assert_close(&[got[key].as_f64().unwrap()], &[want], 1e-9, key),
            // A bootstrap interval. Its draws differ from NumPy's, and with 300 questions its ends
            // move in steps of 1/300. The tolerance is two steps.
            None => assert_close(&numbers(&got[key]), &numbers(want), 0.007, key),
        }
    }
}

/// A recipe whose default gate is so strict that only the F32 artifact passes.
const STRICT_RECIPE: &str = "\
[data]
test = 'rows.jsonl'
calibration = 'tuning.jsonl'
[export]
to = ['IQ3_XXS', 'FP8', 'F32']
stock = ['IQ3_XXS']
[export.gates]
default = { max_mean_change = 1e-6 }
fp8 = { min_same_answers = 0.1 }
";

/// A command that exports the Llama fixture by `recipe` to the folder `out`.
fn export_by_recipe(scratch: &Scratch, recipe: &str) -> Command {
    scratch.write("tuning.jsonl", learnable_rows(24..48));
    let recipe = scratch.write("recipe.toml", recipe);
    let mut command = fulmen(&["export", "--model", &fixture("llama"), "--recipe", &recipe]);
    command.args(["--out", &scratch.path("out"), "--overwrite"]);
    command
}

#[test]
fn a_failed_gate_marks_its_file_and_fails_the_export_and_verify() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let out = scratch.path("out");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..24));
    let causes = [
        "llama-IQ3_XXS.FAILED.gguf",
        "FP8.FAILED",
        "max_mean_change is 0.000001",
    ];
    assert_fails(&mut export_by_recipe(&scratch, STRICT_RECIPE), &causes);
    assert_fails(&mut fulmen(&["verify", &out]), &causes);
    assert!(
        Path::new(&out)
            .join("llama-stock-IQ3_XXS.FAILED.gguf")
            .exists()
    );
    assert!(
        fs::read_to_string(format!("{out}/README.md"))
            .unwrap()
            .contains("**FAILED**")
    );
    assert!(
        run(&["inspect", &out])["path"]
            .as_str()
            .unwrap()
            .ends_with("llama-F32.gguf")
    );
    assert!(
        run(&["inspect", &format!("{out}/FP8.FAILED")])["notices"]
            .to_string()
            .contains("failed its gate")
    );

    let manifest = read_json(&format!("{out}/manifest.json"));
    assert_eq!(
        manifest["made_from"]["gate_data_sha256"],
        sha256(fs::read(&rows).unwrap())
    );
    // The artifacts are the IQ3_XXS file, its stock copy, the FP8 folder and the F32 file.
    let lossy = &manifest["artifacts"][0]["gate"];
    let exact = &manifest["artifacts"][3]["gate"];
    assert_eq!(exact["passed"], true);
    assert_eq!(exact["same_answers"], json!(1.0));
    assert_eq!(exact["within_noise"], true);

    // The gate's scores are those that `eval` gives the source model and the artifact.
    for (model, prefix) in [
        (model.clone(), "reference_"),
        (format!("{out}/{}", causes[0]), ""),
    ] {
        let scores = &run(&["eval", "--model", &model, "--data", &rows])["overall"];
        for key in ["accuracy", "ece"] {
            assert_eq!(lossy[format!("{prefix}{key}")], scores[key]);
        }
    }
    assert_fails(
        export_by_recipe(&scratch, STRICT_RECIPE).args(["--to", "FP8"]),
        &["FP8.FAILED"],
    );
    assert_fails(
        &mut fulmen(&["inspect", &out]),
        &["every artifact failed its gate"],
    );
}

#[test]
fn a_mistake_in_a_recipes_gates_is_named() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..24));
    for ((from, to), cause) in [
        (
            ("test = 'rows.jsonl'", ""),
            "export.gates needs labelled rows",
        ),
        (("0.1", "98"), "export.gates.fp8: min_same_answers is 98"),
        (
            ("fp8 =", "fp9 ="),
            "fp9: no such format (did you mean FP8?)",
        ),
        (("min_same_answers", "same"), "unknown field `same`"),
        (
            ("['IQ3_XXS']", "['FP8']"),
            "only GGUF files have stock copies",
        ),
    ] {
        let recipe = STRICT_RECIPE.replace(from, to);
        assert_fails(&mut export_by_recipe(&scratch, &recipe), &[cause]);
    }
}

#[test]
fn a_refit_gives_each_artifact_the_temperatures_that_calibrate_finds_for_it() {
    let scratch = Scratch::new();
    let train = scratch.write("train.jsonl", learnable_rows(0..96));
    let rows = scratch.write("rows.jsonl", learnable_rows(96..144));
    let adapter = scratch.path("adapter");
    let out = scratch.path("out");
    run(&[
        "train",
        "--model",
        &fixture("llama"),
        "--data",
        &train,
        "--out",
        &adapter,
        "--learning-rate",
        "5e-3",
        "--epochs",
        "2",
    ]);
    let manifest = run(&[
        "export",
        "--model",
        &adapter,
        "--to",
        "Q4_K_M,FP8",
        "--calibration-data",
        &rows,
        "--refit",
        "--out",
        &out,
    ]);
    let mut temperatures = Vec::new();
    for artifact in manifest["artifacts"].as_array().unwrap() {
        let model = format!("{out}/{}", artifact["path"].as_str().unwrap());
        // An FP8 folder is refitted with the FP8 activations that it declares.
        let is_fp8 = artifact["target"] == "FP8";
        let fit = &run(&[
            "calibrate",
            "--model",
            &model,
            "--activations",
            if is_fp8 { "fp8" } else { "auto" },
            "--data",
            &rows,
            "--out",
            &scratch.path("c.json"),
        ])["fits"][0];
        let fitted = fit["temperature"].as_f64().unwrap();
        let in_artifact = fit["previous"].as_f64().unwrap();
        let in_manifest = artifact["calibration"]["causal"]["noul"].as_f64().unwrap();
        assert_close(&[in_artifact, in_manifest], &[fitted; 2], 1e-5, &model);
        temperatures.push(in_artifact);
    }
    assert_ne!(temperatures[0], temperatures[1]);
    assert!(!temperatures.contains(&1.0));
    assert_eq!(run(&["verify", &out])["ok"], true);
}

/// `auto:Q4_K_M` may use as many bytes as a Q4_K_M file, and must change the answers less.
#[test]
fn auto_spends_its_budget_where_the_answers_depend_on_it() {
    let scratch = Scratch::new();
    let model = wide_model(&scratch, "llama", |_| ());
    let out = scratch.path("out");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..16));
    // The first MLP then adds almost nothing, so its precision cannot matter.
    edit_tensor(&model, "layers.0.mlp.down_proj", |values| {
        for value in values {
            *value /= 256.0;
        }
    });
    let export =
        |targets: &str| fulmen(&["export", "--model", &model, "--to", targets, "--out", &out]);
    assert_fails(&mut export("auto:2MB"), &["auto:2MB needs labelled rows"]);
    assert_fails(
        export("auto:10KB").args(["--data", &rows]),
        &["no file of this model fits", "the smallest is"],
    );

    let (manifest, notices) = result_of(export("auto:Q4_K_M,Q4_K_M").args(["--data", &rows]), "");
    assert!(notices.contains("8 questions are for tuning"), "{notices}");
    let auto = &manifest["artifacts"][0];
    let fixed = &manifest["artifacts"][1];
    let bytes = |artifact: &Value| {
        artifact["files"][artifact["path"].as_str().unwrap()]["bytes"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(auto["search"]["budget_bytes"], bytes(fixed));
    assert_eq!(auto["search"]["candidates"][0]["bytes"], bytes(auto));
    let change = |artifact: &Value| artifact["gate"]["mean_change"].as_f64().unwrap();
    assert!(bytes(auto) <= bytes(fixed), "{manifest:#}");
    assert!(change(auto) < change(fixed), "{manifest:#}");
    // The matrices that cannot matter get the smallest type.
    let idle = auto["search"]["groups"]
        .as_array()
        .unwrap()
        .iter()
        .find(|group| group["tensors"] == "blk.0.ffn_gate+ffn_up");
    assert_eq!(idle.unwrap()["type"], "IQ2_S");
}

/// A command that exports `model` to `out`, with a gate that only an exact copy passes.
fn export_with_exact_gate(scratch: &Scratch, model: &str, out: &str) -> Command {
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    let recipe = scratch.write(
        "recipe.toml",
        "[export]\ngates.default = { max_mean_change = 1e-9 }\n",
    );
    let mut command = fulmen(&[
        "export",
        "--recipe",
        &recipe,
        "--data",
        &rows,
        "--overwrite",
    ]);
    command.args(["--model", model, "--out", out]);
    command
}

#[test]
fn a_failed_gate_replaces_no_release_that_passed() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let file = export(&scratch, &model, "Q8_0", &[]);
    let out = Path::new(&file).parent().unwrap().to_str().unwrap();
    assert_fails(
        &mut export_with_exact_gate(&scratch, &model, out),
        &["the earlier release stays", "FAILED"],
    );
    assert_eq!(run(&["verify", out])["ok"], true);
    assert!(Path::new(out).join("FAILED/manifest.json").exists());
}

#[test]
fn a_quantized_source_is_gated_against_itself_unless_a_reference_is_named() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let file = export(&scratch, &model, "Q8_0", &[]);
    let copy = scratch.path("copy");

    let manifest = result_of(&mut export_with_exact_gate(&scratch, &file, &copy), "").0;
    assert!(
        manifest["notes"][0]
            .as_str()
            .unwrap()
            .contains("itself quantized (Q8_0)")
    );
    assert!(
        fs::read_to_string(format!("{copy}/README.md"))
            .unwrap()
            .contains("itself quantized")
    );
    assert_fails(
        export_with_exact_gate(&scratch, &file, &scratch.path("with-reference"))
            .args(["--reference", &model]),
        &["max_mean_change"],
    );
}
