//! The gate of each artifact, refitted temperatures, and `auto`.

use std::fs;
use std::path::Path;

use fulmen_calibrate::{Reading, compare};
use fulmen_data::Reads;
use fulmen_decision::{Calibration, Temperatures};
use fulmen_formats::{Encoding, StoredTensor, sha256};
use serde_json::{Value, json};

use crate::support::*;
use crate::weights::{edit_weights, values_of, wide_model};

#[test]
fn a_comparison_matches_numpy_and_scipy() {
    let before = Reads::open(Path::new(&fixture("reads.jsonl")))
        .unwrap()
        .reads;
    let mut after = before.clone();
    after
        .iter_mut()
        .flat_map(|read| &mut read.logits)
        .for_each(|logit| *logit += (7.0 * *logit).sin());
    let causal = Temperatures {
        choice: 2.0,
        noul: 2.0,
        score: 2.0,
        ..Default::default()
    };
    let got = json!(compare(
        Reading {
            reads: &before,
            calibration: &Calibration::default()
        },
        Reading {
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
            // The draws differ, and the statistic moves in steps of 1/300.
            None => assert_close(&numbers(&got[key]), &numbers(want), 0.007, key),
        }
    }
}

#[test]
fn a_failed_gate_marks_its_file_and_fails_the_export_and_verify() {
    let scratch = Scratch::new();
    let (model, out) = (fixture("llama"), scratch.path("out"));
    let rows = scratch.write("rows.jsonl", learnable_rows(0..24));
    let recipe = "[data]\ntest = 'rows.jsonl'\n[export]\nto = ['IQ3_XXS', 'FP8', 'F32']\nstock = ['IQ3_XXS']\n\
        [export.gates]\ndefault = { max_mean_change = 1e-6 }\nfp8 = { min_same_answers = 0.1 }\n";
    let export = |flags: &[&str]| {
        fulmen(
            &[
                &[
                    "export",
                    "--model",
                    &model,
                    "--recipe",
                    &scratch.path("recipe.toml"),
                    "--out",
                    &out,
                    "--overwrite",
                ],
                flags,
            ]
            .concat(),
        )
    };
    scratch.write("recipe.toml", recipe);
    let causes = [
        "llama-IQ3_XXS.FAILED.gguf",
        "FP8.FAILED",
        "max_mean_change is 0.000001",
    ];
    assert_fails(&mut export(&[]), &causes);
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
    let [lossy, exact] = [0, 3].map(|at| &manifest["artifacts"][at]["gate"]);
    assert_eq!(
        [
            &exact["passed"],
            &exact["same_answers"],
            &exact["within_noise"]
        ],
        [&json!(true), &json!(1.0), &json!(true)]
    );
    for (model, prefix) in [
        (model.clone(), "reference_"),
        (format!("{out}/{}", causes[0]), ""),
    ] {
        let scores = &run(&["eval", "--model", &model, "--data", &rows])["overall"];
        ["accuracy", "ece"]
            .iter()
            .for_each(|key| assert_eq!(lossy[format!("{prefix}{key}")], scores[key]));
    }
    assert_fails(&mut export(&["--to", "FP8"]), &["FP8.FAILED"]);
    assert_fails(
        &mut fulmen(&["inspect", &out]),
        &["every artifact failed its gate"],
    );

    for (change, cause) in [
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
        scratch.write("recipe.toml", recipe.replace(change.0, change.1));
        assert_fails(&mut export(&[]), &[cause]);
    }
}

#[test]
fn a_refit_gives_each_artifact_the_temperatures_that_calibrate_finds_for_it() {
    let scratch = Scratch::new();
    let [train, rows] = [("train.jsonl", 0..96), ("rows.jsonl", 96..144)]
        .map(|(name, ids)| scratch.write(name, learnable_rows(ids)));
    let (adapter, out) = (scratch.path("adapter"), scratch.path("out"));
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
    let temperatures = manifest["artifacts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|artifact| {
            let model = format!("{out}/{}", artifact["path"].as_str().unwrap());
            let fit = &run(&[
                "calibrate",
                "--model",
                &model,
                "--data",
                &rows,
                "--out",
                &scratch.path("c.json"),
            ])["fits"][0];
            let found = [&fit["previous"], &artifact["calibration"]["causal"]["noul"]]
                .map(|value| value.as_f64().unwrap());
            assert_close(
                &found,
                &[fit["temperature"].as_f64().unwrap(); 2],
                1e-5,
                &model,
            );
            found[0]
        });
    let temperatures = Vec::from_iter(temperatures);
    assert!(temperatures[0] != temperatures[1] && !temperatures.contains(&1.0));
    assert_eq!(run(&["verify", &out])["ok"], true);
}

#[test]
fn auto_spends_its_budget_where_the_answers_depend_on_it() {
    let scratch = Scratch::new();
    let (model, out) = (wide_model(&scratch, "llama", |_| ()), scratch.path("out"));
    let rows = scratch.write("rows.jsonl", learnable_rows(0..8));
    // The first MLP then adds almost nothing, so its precision cannot matter.
    edit_weights(&model, |tensors| {
        let (_, tensor) = tensors
            .iter_mut()
            .find(|(name, _)| name.contains("layers.0.mlp.down_proj"))
            .unwrap();
        let values = Vec::from_iter(values_of(tensor).iter().map(|value| value / 256.0));
        *tensor = StoredTensor::encode(Encoding::BF16, tensor.shape().into(), &values);
    });
    let export =
        |targets: &str| fulmen(&["export", "--model", &model, "--to", targets, "--out", &out]);
    assert_fails(&mut export("auto:2MB"), &["auto:2MB needs labelled rows"]);
    assert_fails(
        export("auto:10KB").args(["--data", &rows]),
        &["no file of this model fits", "the smallest is"],
    );

    let (manifest, notices) = result_of(export("auto:Q4_K_M,Q4_K_M").args(["--data", &rows]), "");
    assert!(notices.contains("--calibration-data"), "{notices}");
    let [auto, fixed] = [0, 1].map(|at| &manifest["artifacts"][at]);
    let bytes = |artifact: &Value| {
        artifact["files"][artifact["path"].as_str().unwrap()]["bytes"]
            .as_u64()
            .unwrap()
    };
    assert_eq!(
        [
            &auto["search"]["budget_bytes"],
            &auto["search"]["candidates"][0]["bytes"]
        ],
        [bytes(fixed), bytes(auto)]
    );
    let change = |artifact: &Value| artifact["gate"]["mean_change"].as_f64().unwrap();
    assert!(
        bytes(auto) <= bytes(fixed) && change(auto) < change(fixed),
        "{manifest:#}"
    );
    let idle = auto["search"]["groups"]
        .as_array()
        .unwrap()
        .iter()
        .find(|group| group["tensors"] == "blk.0.ffn_gate+ffn_up");
    assert_eq!(idle.unwrap()["type"], "IQ2_S");
}

#[test]
fn a_failed_gate_replaces_no_release_that_passed_and_a_quantized_source_can_name_its_reference() {
    let scratch = Scratch::new();
    let (model, rows) = (
        fixture("llama"),
        scratch.write("rows.jsonl", learnable_rows(0..8)),
    );
    let recipe = scratch.write(
        "recipe.toml",
        "[export]\ngates.default = { max_mean_change = 1e-9 }\n",
    );
    let (file, copy) = (export(&scratch, &model, "Q8_0", &[]), scratch.path("copy"));
    let out = Path::new(&file).parent().unwrap().to_str().unwrap();
    let gated = |model: &str, out: &str| {
        fulmen(&[
            "export",
            "--recipe",
            &recipe,
            "--data",
            &rows,
            "--overwrite",
            "--model",
            model,
            "--out",
            out,
        ])
    };
    assert_fails(
        &mut gated(&model, out),
        &["the earlier release stays", "FAILED"],
    );
    assert!(
        run(&["verify", out])["ok"] == true && Path::new(out).join("FAILED/manifest.json").exists()
    );

    let manifest = result_of(&mut gated(&file, &copy), "").0;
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
        gated(&file, &scratch.path("honest")).args(["--reference", &model]),
        &["max_mean_change"],
    );
}
