//! Ranks that disagree, fail or are lost.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use super::launching::{assert_same_training, on_ranks, on_two_ranks};
use crate::support::*;

#[test]
fn ranks_with_other_inputs_are_refused_before_any_work() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..4));
    let other_rows = scratch.write("other.jsonl", learnable_rows(1..5));
    let llama = fixture("llama");
    let gemma = fixture("gemma4");
    let out = scratch.path("out.jsonl");
    let usual = ["--model", &llama, "--data", &rows];
    let other_data = ["--model", &llama, "--data", &other_rows];
    let other_model = ["--model", &gemma, "--data", &rows];
    let other_seed = ["--model", &llama, "--data", &rows, "--seed", "7"];
    for (name, second, cause) in [
        (
            "train",
            &other_seed[..],
            "their seed: rank 0 has 0, and rank 1 on",
        ),
        ("train", &other_data, "their train_data_sha256"),
        ("train", &other_model, "their base_"),
        ("read", &other_data, "their data_sha256"),
        ("predict", &other_model, "their base_"),
    ] {
        let mut command = on_two_ranks(&[name, "--out", &out], &usual, second);
        assert_fails(&mut command, &["the ranks differ in", cause]);
        assert_eq!(scratch.entries().len(), 2, "{name} wrote something");
    }
}

#[test]
fn a_failure_is_printed_once_whichever_ranks_have_it() {
    let scratch = Scratch::new();
    let rows = scratch.write("rows.jsonl", learnable_rows(0..4));
    let missing = scratch.path("missing.jsonl");
    let llama = fixture("llama");
    let arguments = [
        "train",
        "--model",
        &llama,
        "--out",
        &scratch.path("out"),
        "--data",
    ];

    let mut on_second = on_two_ranks(&arguments, &[&rows], &[&missing]);
    assert_fails(&mut on_second, &["error: rank 1 on ", "missing.jsonl"]);
    for second in [&rows, &missing] {
        let mut on_first = on_two_ranks(&arguments, &[&missing], &[second]);
        assert_fails(&mut on_first, &["missing.jsonl"]);
    }
    assert_eq!(scratch.entries().len(), 1);
}

/// A training that saves a checkpoint after each step.
fn train(count: usize, scratch: &Scratch, out: &str) -> Command {
    let data = scratch.write("train.jsonl", learnable_rows(0..120));
    let mut command = on_ranks(count, &["train", "--model", &fixture("llama")]);
    command.args(["--data", &data, "--out", &scratch.path(out)]);
    command.args(["--batch", "4", "--checkpoint-seconds", "0"]);
    command
}

/// The process id of rank 1 of the job that `launcher` runs.
fn second_rank(launcher: &Child) -> i32 {
    let children = format!("/proc/{0}/task/{0}/children", launcher.id());
    let is_second = |id: &&str| {
        let variables = fs::read(format!("/proc/{id}/environ")).unwrap();
        let mut variables = variables.split(|&byte| byte == 0);
        variables.any(|variable| variable == b"OMPI_COMM_WORLD_RANK=1")
    };
    let ids = fs::read_to_string(children).unwrap();
    ids.split_whitespace()
        .find(is_second)
        .unwrap()
        .parse()
        .unwrap()
}

/// Sends `signal` to the second of two ranks once there is a checkpoint. The job must end with
/// `cause`, and `resuming_count` ranks must then finish it with the result of an unbroken run.
fn check_resumes_after(signal: &str, cause: &str, resuming_count: usize) {
    let scratch = Scratch::new();
    let mut launcher = train(2, &scratch, "out").spawn().unwrap();
    while !Path::new(&scratch.path("out.training/state.json")).exists() {
        assert!(launcher.try_wait().unwrap().is_none(), "the job has ended");
        std::thread::sleep(Duration::from_millis(1));
    }
    let rank = second_rank(&launcher).to_string();
    let kill = Command::new("kill").args(["-s", signal, &rank]).status();
    assert!(kill.unwrap().success());
    let output = launcher.wait_with_output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        !output.status.success() && printed.contains(cause),
        "{printed}"
    );

    let (summary, _) = result_of(&mut train(resuming_count, &scratch, "out"), "");
    assert!(summary["resumed_at"].as_u64().unwrap() > 0);
    result_of(&mut train(1, &scratch, "unbroken"), "");
    assert_same_training(&scratch.path("out"), &scratch.path("unbroken"));
}

#[test]
fn a_killed_rank_ends_the_job_and_three_ranks_resume_it() {
    check_resumes_after("KILL", "exited on signal 9", 3);
}

#[test]
fn a_rank_that_hangs_ends_the_job_and_one_process_resumes_it() {
    check_resumes_after("STOP", "has been silent for 30 s", 1);
}

#[test]
fn a_signal_to_one_rank_stops_all_at_a_checkpoint() {
    check_resumes_after("TERM", "error: stopped after step", 2);
}
