//! Training runs that are killed or interrupted, and then resumed from a checkpoint.
//!
//! An event is one line of a run's `metrics.jsonl`, which logs each step and each validation.

use std::process::Child;
use std::time::Duration;

use super::*;

/// Waits until the run into `out` has logged this many events, or has ended.
fn wait_for_events(child: &mut Child, out: &str, count: usize) {
    let metrics = format!("{out}.training/metrics.jsonl");
    let logged = || fs::read_to_string(&metrics).map_or(0, |log| log.lines().count());
    while logged() < count && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Starts a run into `out`, and kills it once it has logged this many events.
pub fn kill_after_events(command: &mut Command, out: &str, count: usize) {
    let mut child = command.spawn().unwrap();
    wait_for_events(&mut child, out, count);
    child.kill().unwrap();
    child.wait().unwrap();
}

/// A new folder with the training and validation rows of [`resumable_run`].
fn scratch_with_rows() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..10));
    scratch.write("validation.jsonl", learnable_rows(18..20));
    scratch
}

/// A run of 25 steps, whose random choices and validations a checkpoint must all restore.
fn resumable_run(scratch: &Scratch, out: &str, flags: &[&str]) -> Command {
    let mut command = train_command("qwen3_5", &scratch.path("rows.jsonl"), out);
    command
        .args(["--validation", &scratch.path("validation.jsonl")])
        .args(["--epochs", "5", "--batch", "2", "--validate-every", "3"])
        .args(["--two-way", "0.3", "--shuffle-options", "--seed", "3"])
        .args(flags);
    command
}

/// Kills a run at each of `kill_points`, which count logged events, and lets it finish. Checks that
/// its `weights_file` and its log equal those of an uninterrupted run, and returns its summary.
fn check_killed_run(method: &str, weights_file: &str, kill_points: &[usize]) -> Value {
    let scratch = scratch_with_rows();
    let command_into = |out: &str| resumable_run(&scratch, out, &["--method", method]);
    let uninterrupted = scratch.path("uninterrupted");
    // The result must not depend on the number of threads either.
    result_of(
        command_into(&uninterrupted).env("RAYON_NUM_THREADS", "3"),
        "",
    );

    let resumed = scratch.path("resumed");
    for &event_count in kill_points {
        let mut command = command_into(&resumed);
        // Save a checkpoint after every step.
        command.args(["--checkpoint-seconds", "0"]);
        kill_after_events(&mut command, &resumed, event_count);
    }
    // `--overwrite` discards only a checkpoint of another run, so this run must still resume.
    let (summary, _) = result_of(command_into(&resumed).arg("--overwrite"), "");

    let weights = |out: &str| fs::read(format!("{out}/{weights_file}")).unwrap();
    assert!(weights(&uninterrupted) == weights(&resumed), "{method}");
    let losses = |out: &str| column(&logged_events(out, "step"), "/loss");
    assert_eq!(losses(&uninterrupted), losses(&resumed));
    assert_eq!(
        logged_events(&uninterrupted, "validation"),
        logged_events(&resumed, "validation")
    );
    // The four entries are the two files of rows and the two runs' outputs.
    assert_eq!(scratch.entries().len(), 4, "no checkpoint folder is left");
    summary
}

#[test]
fn a_killed_lora_run_ends_bit_identical_to_an_uninterrupted_one() {
    let summary = check_killed_run("lora", "adapter_model.safetensors", &[3, 8, 14]);
    // The last start must have resumed from a late step, and not begun again.
    assert!(summary["resumed_at"].as_u64() > Some(5), "{summary}");
}

#[test]
fn a_killed_full_fine_tune_ends_bit_identical_to_an_uninterrupted_one() {
    let summary = check_killed_run("full", "model.safetensors", &[3, 8, 14]);
    assert!(summary["resumed_at"].as_u64() > Some(5), "{summary}");
}

/// The method `label-rows` trains only the label tokens' rows of the output head. Its steps are so
/// short that the run may end before it is killed, so `resumed_at` is not checked.
#[test]
fn a_killed_label_rows_run_ends_bit_identical_to_an_uninterrupted_one() {
    check_killed_run("label-rows", "adapter_model.safetensors", &[3]);
}

#[test]
#[cfg(unix)]
fn a_run_whose_model_is_overwritten_stops_and_resumes_once_the_model_is_restored() {
    let scratch = scratch_with_rows();
    let model = scratch.copy("llama", "model");
    let weights = format!("{model}/model.safetensors");
    let original = fs::read(&weights).unwrap();
    let command_into = |out: &str| {
        let mut command = fulmen(&["train", "--model", &model, "--out", out]);
        command.args(["--data", &scratch.path("rows.jsonl")]);
        command.args(["--epochs", "8", "--batch", "2", "--checkpoint-seconds", "0"]);
        command
    };
    let uninterrupted = scratch.path("uninterrupted");
    result_of(&mut command_into(&uninterrupted), "");

    let resumed = scratch.path("resumed");
    let mut child = command_into(&resumed).spawn().unwrap();
    wait_for_events(&mut child, &resumed, 3);
    send_signal(&child, "STOP");
    crate::changed_files::negate_last_weights(&weights);
    send_signal(&child, "CONT");
    let output = child.wait_with_output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains("changed while it was in use"), "{message}");
    assert!(!Path::new(&resumed).exists());

    fs::write(&weights, original).unwrap();
    let (summary, _) = result_of(&mut command_into(&resumed), "");
    assert!(summary["resumed_at"].as_u64() >= Some(2), "{summary}");
    let adapter = |out: &str| fs::read(format!("{out}/adapter_model.safetensors")).unwrap();
    assert!(adapter(&uninterrupted) == adapter(&resumed));
}

#[cfg(unix)]
fn send_signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    let status = Command::new("sh").args(["-c", &kill]).status().unwrap();
    assert!(status.success(), "{kill}");
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_a_checkpoint_that_only_the_same_run_resumes() {
    let scratch = scratch_with_rows();
    let out = scratch.path("out");
    let command = |flags: &[&str]| resumable_run(&scratch, &out, flags);

    // The first run is paused while it holds the lock on its folder, so a second run is refused.
    let mut child = command(&[]).spawn().unwrap();
    wait_for_events(&mut child, &out, 2);
    send_signal(&child, "STOP");
    assert_fails(&mut command(&[]), &["another command is writing to it"]);

    send_signal(&child, "INT");
    send_signal(&child, "CONT");
    let message = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        message.contains("the same command goes on from"),
        "{message}"
    );
    assert!(!Path::new(&out).exists());

    // A command with other settings must not resume from the checkpoint. The interrupted run had no
    // `--rank`, so the error says that its rank "was not set".
    assert_fails(
        &mut command(&["--rank", "4"]),
        &["unfinished run whose rank was not set", "--overwrite"],
    );

    // Damaged tensors are noticed.
    let step = logged_events(&format!("{out}.training"), "step").len();
    let tensors_file = format!("out.training/step-{step}.safetensors");
    let tensors = fs::read(scratch.path(&tensors_file)).unwrap();
    scratch.write(&tensors_file, &tensors[1..]);
    assert_fails(&mut command(&[]), &["damaged"]);
    scratch.write(&tensors_file, tensors);

    // A history that lacks an event is noticed.
    let state_file = "out.training/state.json";
    let intact_state = fs::read(scratch.path(state_file)).unwrap();
    scratch.edit(state_file, |state| {
        state["history"]["events"].as_array_mut().unwrap().remove(1);
    });
    assert_fails(&mut command(&[]), &["damaged"]);
    scratch.write(state_file, intact_state);

    // Recomputation is one of the settings that may change on resuming.
    let (summary, _) = result_of(&mut command(&["--recompute", "true"]), "");
    assert_eq!(summary["resumed_at"], step);
}

#[test]
fn a_recipe_that_is_killed_in_its_first_stage_resumes() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..40));
    let recipe = format!(
        "model = {:?}\n\
         [data]\n\
         train = \"rows.jsonl\"\n\
         [train]\n\
         batch = 1\n\
         checkpoint_seconds = 0\n",
        fixture("qwen3_5")
    );
    let recipe = scratch.write("recipe.toml", recipe);
    let mut command = fulmen(&["run", &recipe, "--out", &scratch.path("run")]);
    kill_after_events(&mut command, &scratch.path("run/adapter"), 3);

    let (_, notices) = result_of(&mut command, "");
    assert!(notices.contains("going on after step"), "{notices}");
}

#[test]
fn a_run_is_not_resumed_with_rows_that_are_cut_differently() {
    let scratch = Scratch::new();
    let long_rows = learnable_rows(0..40).replace("it's", &"a word ".repeat(99));
    let data = scratch.write("long.jsonl", long_rows);
    let out = scratch.path("out");
    // `headtail` keeps both ends of a long record, so another context gives other prompts.
    let with_context = |context: &str| {
        let mut command = train_command("qwen3_5", &data, &out);
        command.args(["--context", context, "--selector", "headtail"]);
        command.args(["--batch", "1", "--checkpoint-seconds", "0"]);
        command
    };
    kill_after_events(&mut with_context("400"), &out, 3);
    assert_fails(&mut with_context("420"), &["train_prompts_sha256"]);
}
