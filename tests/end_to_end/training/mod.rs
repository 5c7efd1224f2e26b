//! The `train` command.

pub mod against_pytorch;
mod resuming;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

/// Trains a fixture into `out`, and returns the summary and the notices.
fn train(model: &str, data: &str, out: &str, flags: &[&str]) -> (Value, String) {
    result_of(
        fulmen(&["train", "--model", model, "--data", data, "--out", out]).args(flags),
        "",
    )
}

fn events(folder: &str, kind: &str) -> Vec<Value> {
    let lines = fs::read_to_string(format!("{folder}/metrics.jsonl")).unwrap();
    lines
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
        .filter(|event| event["event"] == kind)
        .collect()
}

fn column(events: &[Value], key: &str) -> Vec<f64> {
    events
        .iter()
        .map(|event| event.pointer(key).unwrap().as_f64().unwrap())
        .collect()
}

#[test]
fn every_architecture_learns_and_a_seed_fixes_the_adapter() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    for architecture in ARCHITECTURES {
        let model = fixture(architecture);
        let train = |out: &str, flags: &[&str]| {
            let out = scratch.path(&format!("{architecture}-{out}"));
            let mut command = fulmen(&["train", "--model", &model, "--data", &data, "--out", &out]);
            (
                result_of(command.args(flags), "").0,
                fs::read(format!("{out}/adapter_model.safetensors")).unwrap(),
            )
        };
        let nll = |scores: &serde_json::Value| scores["overall"]["nll"].as_f64().unwrap();
        let (summary, _) = train("learnt", &["--epochs", "12", "--validation", &data]);
        assert!(
            nll(&summary["validation"])
                < 0.5 * nll(&run(&["eval", "--model", &model, "--data", &data])),
            "{summary}"
        );
        let seeded = |out, seed| train(out, &["--batch", "4", "--seed", seed]).1;
        let first = seeded("a", "1");
        assert!(first == seeded("b", "1") && first != seeded("c", "2"));
    }
}

#[test]
fn training_starts_from_the_model_that_it_is_given() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    for (model, key) in [("gemma4", "logits"), ("gemma4/adapter", "adapter_logits")] {
        let out = scratch.path(key);
        run(&[
            "train",
            "--model",
            &fixture(model),
            "--data",
            &data,
            "--out",
            &out,
            "--learning-rate",
            "1e-12",
        ]);
        assert_close(
            &logits(&decide(&out, &[])),
            &reference_logits("gemma4", key),
            1e-4,
            model,
        );
    }
}

#[test]
fn the_best_step_is_kept_and_patience_stops_the_run() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let (data, out) = (
        scratch.write("rows.jsonl", learnable_rows(2..10)),
        scratch.path("out"),
    );
    // The more is learnt, the worse these score.
    let opposed = scratch.write("opposed.jsonl", learnable_rows(16..18));
    let (summary, _) = train(
        &model,
        &data,
        &out,
        &[
            "--epochs",
            "40",
            "--validation",
            &opposed,
            "--validate-every",
            "2",
            "--patience",
            "3",
        ],
    );
    let nlls = column(&events(&out, "validation")[1..], "/overall/nll");
    let (best, at) = (
        nlls.iter().copied().fold(f64::MAX, f64::min),
        nlls.len() - 4,
    );
    assert_eq!(
        json!([
            nlls[at],
            summary["best_step"],
            summary["steps"],
            summary["stopped_early"]
        ]),
        json!([best, 2 * at + 2, 2 * at + 8, true])
    );
    assert_close(
        &[summary["validation"]["overall"]["nll"].as_f64().unwrap()],
        &[best],
        1e-4,
        "the folder",
    );
    let page = fs::read_to_string(format!("{out}/training.html")).unwrap();
    assert!(
        page.matches("<svg").count() == 3 && !page.contains("NaN") && scratch.entries().len() == 3
    );
}

#[test]
fn passes_and_recomputation_change_no_step_and_steps_keep_to_their_tokens() {
    let (scratch, model) = (Scratch::new(), fixture("qwen3_5"));
    let data = scratch.write("rows.jsonl", learnable_rows(0..8));
    let steps = |name: &str, flags: &[&str]| {
        train(
            &model,
            &data,
            &scratch.path(name),
            &[&["--two-way", "0.5"], flags].concat(),
        );
        events(&scratch.path(name), "step")
    };
    let (whole, divided) = (
        steps("a", &["--batch", "4"]),
        steps(
            "b",
            &["--batch", "4", "--pass-tokens", "1", "--recompute", "true"],
        ),
    );
    for key in ["/loss", "/gradient_norm"] {
        assert_close(
            &column(&divided, key),
            &column(&whole, key),
            1e-3 * column(&whole, key)[0],
            key,
        );
    }
    let budget = column(&divided, "/tokens")[0] * 0.8;
    let filled = steps("c", &["--batch-tokens", &format!("{budget:.0}")]);
    assert_eq!(column(&filled, "/questions"), [3.0, 3.0, 2.0]);
    assert!(
        column(&filled, "/tokens")
            .iter()
            .all(|&tokens| tokens <= budget)
    );
    let estimate = run(&[
        "train",
        "--model",
        &model,
        "--data",
        &data,
        "--dry-run",
        "--two-way",
        "0.5",
        "--batch",
        "4",
    ]);
    assert_eq!(
        (estimate["steps"].as_u64(), estimate["tokens"].as_f64()),
        (Some(2), Some(column(&whole, "/tokens").iter().sum()))
    );
}

#[test]
fn shuffled_options_take_their_targets_with_them() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let row = |criteria: Value| {
        format!(
            "{}\n",
            json!({"state": "x", "questions": {"q": {"criteria": criteria}}, "labels": {"q": "yes"}})
        )
    };
    let data = scratch.write("a.jsonl", row(json!({"yes": null, "no": null})));
    let nlls = [
        &data,
        &scratch.write("b.jsonl", row(json!({"no": null, "yes": null}))),
    ]
    .map(|data| {
        run(&["eval", "--model", &model, "--data", data])["overall"]["nll"]
            .as_f64()
            .unwrap()
    });
    train(
        &model,
        &data,
        &scratch.path("out"),
        &[
            "--shuffle-options",
            "--epochs",
            "12",
            "--learning-rate",
            "1e-12",
        ],
    );
    let orders = column(&events(&scratch.path("out"), "step"), "/loss")
        .into_iter()
        .map(|loss| nlls.iter().position(|nll| (nll - loss).abs() < 1e-4));
    assert_eq!(
        std::collections::BTreeSet::from_iter(orders),
        [Some(0), Some(1)].into()
    );
}

#[test]
fn replayed_rows_make_up_their_share_and_count_as_trained_on() {
    let scratch = Scratch::new();
    let (data, earlier, out) = (
        scratch.write("a.jsonl", learnable_rows(0..6)),
        scratch.write("b.jsonl", learnable_rows(6..20)),
        scratch.path("out"),
    );
    let (_, notices) = train(
        &fixture("gemma4/adapter"),
        &data,
        &out,
        &[
            "--replay",
            &earlier,
            "--batch",
            "99",
            "--two-way",
            "1",
            "--validation",
            &scratch.write("c.jsonl", learnable_rows(19..22)),
        ],
    );
    assert_eq!(column(&events(&out, "step"), "/questions"), [8.0]);
    assert!(
        notices.contains("1 of the validation questions are trained on"),
        "{notices}"
    );
    let decision = read_json(&format!("{out}/decision.json"));
    assert!(
        decision["attention_mode"] == "bidirectional"
            && decision["made_from"]["replay_data_sha256"].is_string()
    );
}

#[test]
fn a_long_row_is_reported_and_cut_as_the_server_cuts_it() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let row = json!({"state": "late and 1234 lost. ".repeat(200), "questions": {"q": {"type": "noul"}}, "labels": {"q": true}});
    let (data, flags) = (
        scratch.write("rows.jsonl", row.to_string()),
        ["--context", "400", "--selector", "headtail"],
    );
    let (summary, notices) = train(&model, &data, &scratch.path("out"), &flags);
    let served = result_of(
        fulmen(&["decide", "-", "--model", &model]).args(flags),
        &row.to_string(),
    )
    .0;
    assert_close(
        &[(-summary["loss"].as_f64().unwrap()).exp()],
        &[served["answers"]["q"]["noul"].as_f64().unwrap()],
        1e-4,
        "cut",
    );
    assert!(notices.contains("1 of the rows are too long"), "{notices}");
}

#[test]
fn what_cannot_be_trained_is_refused_with_its_cause_and_leaves_nothing() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..8));
    for (model, flags, cause) in [
        ("llama", &["--two-way", "0.5"][..], "one-way only"),
        ("llama", &["--two-way", "2"], "from 0 to 1"),
        ("llama", &["--patience", "1"], "pass --validation"),
        ("llama", &["--replay-share", "0.1"], "pass --replay"),
        ("llama", &["--family-weights", "typo=2"], "no row's family"),
        ("llama", &["--type-weights", "noul=0"], "above 0"),
        (
            "llama",
            &["--method", "full", "--rank", "4"],
            "for the method lora",
        ),
        ("llama/adapter", &["--method", "full"], "merge it first"),
        (
            "llama-llama-cpp-Q8_0.gguf",
            &["--method", "full"],
            "needs a checkpoint folder",
        ),
        (
            "gemma4/adapter",
            &["--method", "label-rows"],
            "do not fit an adapter of rank 2",
        ),
        (
            "llama",
            &["--learning-rate", "1e30", "--batch", "1"],
            "it diverged, on the rows at line",
        ),
    ] {
        assert_fails(
            fulmen(&[
                "train",
                "--model",
                &fixture(model),
                "--data",
                &data,
                "--out",
                &scratch.path("out"),
            ])
            .args(flags),
            &[cause],
        );
        assert_eq!(scratch.entries().len(), 1, "{cause}");
    }
}

#[test]
fn label_rows_train_on_a_gguf_file_and_export_with_a_head_of_their_own() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    for (index, (base, target)) in [
        ("qwen3_5-llama-cpp-Q8_0.gguf", "F32"),
        ("qwen3_5", "safetensors"),
    ]
    .into_iter()
    .enumerate()
    {
        let (out, exact) = (
            scratch.path(&format!("out{index}")),
            ["--device", "cpu-exact"],
        );
        train(&fixture(base), &data, &out, &["--method", "label-rows"]);
        let (adapted, merged) = (
            logits(&decide(&out, &exact)),
            export(&scratch, &out, target, &[]),
        );
        assert!(
            adapted
                .iter()
                .zip(logits(&decide(&fixture(base), &exact)))
                .any(|(new, old)| (new - old).abs() > 0.5)
        );
        // The folder is bf16.
        assert_close(
            &logits(&decide(&merged, &[])),
            &adapted,
            [1e-4, 0.05][index],
            target,
        );
        if Path::new(&merged).is_dir() {
            assert_eq!(
                read_json(&format!("{merged}/config.json"))["text_config"]["tie_word_embeddings"],
                false
            );
        }
    }
}

#[test]
fn the_recipes_for_h2os_models_are_valid() {
    let scratch = Scratch::new();
    let (data, model) = (
        scratch.write("rows.jsonl", learnable_rows(0..8)),
        fixture("gemma4"),
    );
    for name in ["4b", "31b"] {
        let recipe = repository(&format!("configs/train-h2o-lightning-{name}.toml"));
        assert!(
            run(&[
                "train",
                &recipe,
                "--model",
                &model,
                "--data",
                &data,
                "--validation",
                &data,
                "--replay",
                &data,
                "--dry-run"
            ])["steps"]
                .as_u64()
                > Some(0)
        );
    }
}
