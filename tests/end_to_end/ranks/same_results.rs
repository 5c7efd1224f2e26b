//! Several ranks give the results of one process, which other tests compare with PyTorch.

use std::fs;

use super::launching::{assert_same_training, on_ranks};
use crate::support::*;

fn check_training(architecture: &str, flags: &[&str]) {
    let scratch = Scratch::new();
    // The last step has two rows, which leaves a third rank without any.
    let data = scratch.write("train.jsonl", learnable_rows(0..18));
    let validation = scratch.write("validation.jsonl", learnable_rows(20..26));
    let train = |count: usize| {
        let out = scratch.path(&count.to_string());
        let mut command = on_ranks(count, &["train", "--model", &fixture(architecture)]);
        command.args(["--data", &data, "--validation", &validation, "--out", &out]);
        command.args(["--pass-tokens", "200"]).args(flags);
        (out, result_of(&mut command, "").0)
    };

    let (expected_folder, expected) = train(1);
    for count in [2, 3] {
        let (folder, summary) = train(count);
        assert_same_training(&folder, &expected_folder);
        assert_eq!(names_in(&folder).len(), names_in(&expected_folder).len());
        assert_eq!(summary["best_step"], expected["best_step"]);
        for pointer in ["/loss", "/validation/overall/nll"] {
            let value =
                |summary: &serde_json::Value| [summary.pointer(pointer).unwrap().as_f64().unwrap()];
            assert_close(&value(&summary), &value(&expected), 1e-4, pointer);
        }
    }
}

#[test]
fn two_and_three_ranks_train_the_adapter_of_one_process() {
    check_training("llama", &[]);
}

#[test]
fn thorough_ranks_train_the_other_architectures_as_one_process_does() {
    for architecture in ["qwen3_5", "gemma4"] {
        check_training(architecture, &[]);
    }
}

#[test]
fn ranks_train_all_weights_as_one_process_does() {
    check_training("llama", &["--method", "full"]);
}

#[test]
fn ranks_train_the_label_rows_as_one_process_does() {
    check_training("llama", &["--method", "label-rows", "--epochs", "3"]);
}

#[test]
fn ranks_read_and_predict_the_bytes_of_one_process() {
    let scratch = Scratch::new();
    // Two ranks need two rounds for these, and the last step is not full.
    let data = scratch.write("rows.jsonl", learnable_rows(0..139));
    let sample = repository("calibration/sample/test.jsonl");
    for (name, data, out) in [
        ("read", &data, "reads.jsonl"),
        ("read", &sample, "all-types.jsonl"),
        ("predict", &data, "answers.csv"),
        ("predict", &sample, "answers.jsonl"),
    ] {
        let written_by = |count: usize| {
            let out = scratch.path(&format!("{count}-{out}"));
            let mut command = on_ranks(count, &[name, "--model", &fixture("llama")]);
            result_of(command.args(["--data", data, "--out", &out]), "");
            fs::read_to_string(out).unwrap()
        };
        let expected = written_by(1);
        assert!(expected.lines().count() >= 60);
        assert_eq!(written_by(2), expected, "{out}");
    }
}
