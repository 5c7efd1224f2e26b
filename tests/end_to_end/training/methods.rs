//! What a training run starts from, learns and writes, and which settings are refused.
//!
//! The method `label-rows` trains only the label tokens' rows of the output head. Those are rows of
//! a matrix, and not labelled rows of data.

use super::*;

#[test]
fn every_architecture_learns() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    for architecture in ARCHITECTURES {
        let out = scratch.path(architecture);
        let flags = ["--epochs", "12", "--validation", &data];
        let (summary, _) = train(architecture, &data, &out, &flags);
        let trained_nll = overall_nll(&summary["validation"]);
        assert!(
            trained_nll < 0.5 * untrained_nll(architecture, &data),
            "{summary}"
        );
    }
}

#[test]
fn the_seed_determines_the_adapter() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    for architecture in ARCHITECTURES {
        let adapter_bytes = |name: &str, seed: &str| {
            let out = scratch.path(&format!("{architecture}-{name}"));
            train(architecture, &data, &out, &["--batch", "4", "--seed", seed]);
            fs::read(format!("{out}/adapter_model.safetensors")).unwrap()
        };
        let first = adapter_bytes("first", "1");
        assert!(first == adapter_bytes("same-seed", "1"), "{architecture}");
        assert!(first != adapter_bytes("other-seed", "2"), "{architecture}");
    }
}

#[test]
fn training_starts_from_the_model_that_it_is_given() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..2));
    // The learning rate is too small to change anything, so the result is the starting model.
    for (model, key) in [("gemma4", "logits"), ("gemma4/adapter", "adapter_logits")] {
        let out = scratch.path(key);
        train(model, &data, &out, &["--learning-rate", "1e-12"]);
        let got = logits(&decide(&out, &[]));
        assert_close(&got, &reference_logits("gemma4", key), 1e-4, model);
    }
}

#[test]
fn the_best_step_is_kept_and_patience_stops_the_run() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    // These rows are mislabelled, so their score gets worse as the model learns.
    let mislabelled = scratch.write("mislabelled.jsonl", learnable_rows(16..18));
    let out = scratch.path("out");
    let mut command = train_command("llama", &data, &out);
    command.args(["--epochs", "40", "--validation", &mislabelled]);
    command.args(["--validate-every", "2", "--patience", "3"]);
    let (summary, _) = result_of(&mut command, "");

    // The first validation is before any step, so `nlls[i]` is the score after step `2 * i + 2`.
    let nlls = column(&logged_events(&out, "validation")[1..], "/overall/nll");
    let best_nll = nlls.iter().copied().fold(f64::MAX, f64::min);
    // With a patience of 3, three validations follow the best one.
    let best_index = nlls.len() - 4;
    assert_eq!(nlls[best_index], best_nll);
    assert_eq!(summary["best_step"], 2 * best_index + 2);
    assert_eq!(summary["steps"], 2 * best_index + 8);
    assert_eq!(summary["stopped_early"], true);
    assert_close(
        &[overall_nll(&summary["validation"])],
        &[best_nll],
        1e-4,
        "the saved adapter",
    );

    let page = fs::read_to_string(format!("{out}/training.html")).unwrap();
    // The page has three charts.
    assert_eq!(page.matches("<svg").count(), 3);
    assert!(!page.contains("NaN"));
    // The three entries are the two files of rows and the adapter.
    assert_eq!(scratch.entries().len(), 3, "no checkpoint folder is left");
}

#[test]
fn the_label_rows_method_trains_on_a_gguf_file_and_exports_with_an_untied_head() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(2..10));
    let exact = ["--device", "cpu-exact"];
    // The safetensors export is in bf16, so its tolerance is wider.
    for (base, target, tolerance) in [
        ("qwen3_5-llama-cpp-Q8_0.gguf", "F32", 1e-4),
        ("qwen3_5", "safetensors", 0.05),
    ] {
        let out = scratch.path(&format!("adapter-{target}"));
        train(base, &data, &out, &["--method", "label-rows"]);
        let base_logits = logits(&decide(&fixture(base), &exact));
        let adapted_logits = logits(&decide(&out, &exact));
        assert!(largest_gap(&adapted_logits, &base_logits) > 0.5, "{base}");

        let merged = export(&scratch, &out, target, &[]);
        let merged_logits = logits(&decide(&merged, &[]));
        assert_close(&merged_logits, &adapted_logits, tolerance, target);
        if Path::new(&merged).is_dir() {
            let config = read_json(&format!("{merged}/config.json"));
            assert_eq!(config["text_config"]["tie_word_embeddings"], false);
        }
    }
}

#[test]
fn the_recipes_for_h2os_models_are_valid() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..8));
    for size in ["4b", "31b"] {
        let recipe = repository(&format!("configs/train-h2o-lightning-{size}.toml"));
        let mut command = fulmen(&["train", &recipe, "--dry-run"]);
        command.args(["--model", &fixture("gemma4"), "--data", &data]);
        command.args(["--validation", &data, "--replay", &data]);
        let (estimate, _) = result_of(&mut command, "");
        assert!(estimate["steps"].as_u64().unwrap() > 0, "{estimate}");
    }
}

/// Checks that training on `row_count` rows fails with `cause`, and leaves no file behind.
#[track_caller]
fn assert_training_fails(model: &str, row_count: usize, flags: &[&str], cause: &str) {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", learnable_rows(0..row_count));
    let mut command = train_command(model, &data, &scratch.path("out"));
    assert_fails(command.args(flags), &[cause]);
    assert_eq!(scratch.entries().len(), 1, "{cause}");
}

#[test]
fn invalid_settings_are_refused() {
    let cases: [(&[&str], &str); 6] = [
        (&["--two-way", "2"], "from 0 to 1"),
        (&["--patience", "1"], "pass --validation"),
        (&["--replay-share", "0.1"], "pass --replay"),
        (&["--family-weights", "typo=2"], "no row's family"),
        (&["--type-weights", "noul=0"], "above 0"),
        (&["--method", "full", "--rank", "4"], "for the method lora"),
    ];
    for (flags, cause) in cases {
        assert_training_fails("llama", 8, flags, cause);
    }
}

#[test]
fn settings_that_the_model_does_not_support_are_refused() {
    let full = ["--method", "full"];
    let label_rows = ["--method", "label-rows"];
    for (model, flags, cause) in [
        ("llama", ["--two-way", "0.5"], "one-way only"),
        ("llama/adapter", full, "merge it first"),
        (
            "llama-llama-cpp-Q8_0.gguf",
            full,
            "needs a checkpoint folder",
        ),
        (
            "gemma4/adapter",
            label_rows,
            "do not fit an adapter of rank 2",
        ),
    ] {
        assert_training_fails(model, 8, &flags, cause);
    }
}

#[test]
fn a_run_that_diverges_names_the_rows_and_leaves_no_adapter() {
    let flags = ["--learning-rate", "1e30", "--batch", "1"];
    assert_training_fails("llama", 8, &flags, "it diverged, on the rows at line");
}

#[test]
fn a_last_step_that_diverges_leaves_no_adapter() {
    assert_training_fails("llama", 2, &["--learning-rate", "1e39"], "diverged");
}
