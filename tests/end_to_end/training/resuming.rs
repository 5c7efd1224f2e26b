//! Runs that are killed or interrupted.

use std::process::{Child, Command};
use std::time::Duration;

use super::*;

const FLAGS: &str =
    "--epochs 5 --batch 2 --two-way 0.3 --shuffle-options --validate-every 3 --seed 3";

/// Waits until the run has logged this many lines, or has ended.
fn wait_for(child: &mut Child, out: &str, lines: usize) {
    let logged = || {
        fs::read_to_string(format!("{out}.training/metrics.jsonl"))
            .map_or(0, |log| log.lines().count())
    };
    while logged() < lines && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn command(scratch: &Scratch, out: &str, flags: &[&str]) -> Command {
    let [data, validation] = [("rows.jsonl", 0..10), ("held.jsonl", 18..20)].map(|(name, ids)| {
        if Path::new(&scratch.path(name)).exists() {
            scratch.path(name)
        } else {
            scratch.write(name, learnable_rows(ids))
        }
    });
    let mut command = fulmen(&[
        "train",
        "--model",
        &fixture("qwen3_5"),
        "--data",
        &data,
        "--validation",
        &validation,
        "--out",
        out,
    ]);
    command.args(FLAGS.split(' ')).args(flags);
    command
}

#[test]
fn a_killed_run_ends_with_the_bits_of_an_unbroken_one() {
    for (method, file) in [
        ("lora", "adapter_model"),
        ("full", "model"),
        ("label-rows", "adapter_model"),
    ] {
        let scratch = Scratch::new();
        let [whole, broken] = ["whole", "broken"].map(|name| scratch.path(name));
        result_of(
            command(&scratch, &whole, &["--method", method]).env("RAYON_NUM_THREADS", "3"),
            "",
        );
        for lines in [3, 8, 14] {
            let mut child = command(
                &scratch,
                &broken,
                &["--method", method, "--checkpoint-seconds", "0"],
            )
            .spawn()
            .unwrap();
            wait_for(&mut child, &broken, lines);
            child.kill().and_then(|()| child.wait()).unwrap();
            // A step of label rows is so short that the run may have ended first.
            if method == "label-rows" {
                break;
            }
        }
        let summary = result_of(
            &mut command(&scratch, &broken, &["--method", method, "--overwrite"]),
            "",
        )
        .0;
        assert!(
            summary["resumed_at"].as_u64() > Some(5) || method == "label-rows",
            "{summary}"
        );
        assert!(
            [&whole, &broken]
                .map(|out| fs::read(format!("{out}/{file}.safetensors")).unwrap())
                .is_sorted_by(|a, b| a == b),
            "{method}"
        );
        assert_eq!(
            column(&events(&whole, "step"), "/loss"),
            column(&events(&broken, "step"), "/loss")
        );
        assert_eq!(
            (events(&whole, "validation"), scratch.entries().len()),
            (events(&broken, "validation"), 4)
        );
    }
}

#[test]
#[cfg(unix)]
fn ctrl_c_saves_a_checkpoint_that_only_the_same_run_takes_up() {
    let scratch = Scratch::new();
    let out = scratch.path("out");
    let signal = |child: &Child, name: &str| {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", child.id())])
                .status()
                .unwrap()
                .success()
        )
    };
    let mut child = command(&scratch, &out, &[]).spawn().unwrap();
    wait_for(&mut child, &out, 2);
    signal(&child, "STOP");
    assert_fails(
        &mut command(&scratch, &out, &[]),
        &["another run is training into it"],
    );
    signal(&child, "INT");
    signal(&child, "CONT");
    let message = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(
        message.contains("the same command goes on from") && !Path::new(&out).exists(),
        "{message}"
    );

    assert_fails(
        &mut command(&scratch, &out, &["--rank", "4"]),
        &["unfinished run whose rank was not set", "--overwrite"],
    );
    let step = events(&format!("{out}.training"), "step").len();
    let name = format!("out.training/step-{step}.safetensors");
    let tensors = fs::read(scratch.path(&name)).unwrap();
    scratch.write(&name, &tensors[1..]);
    assert_fails(&mut command(&scratch, &out, &[]), &["damaged"]);
    scratch.write(&name, tensors);
    let state = fs::read(scratch.path("out.training/state.json")).unwrap();
    scratch.edit("out.training/state.json", |state| {
        drop(state["history"]["events"].as_array_mut().unwrap().remove(1))
    });
    assert_fails(&mut command(&scratch, &out, &[]), &["damaged"]);
    scratch.write("out.training/state.json", state);
    assert_eq!(
        result_of(&mut command(&scratch, &out, &["--recompute", "true"]), "").0["resumed_at"],
        step
    );
}

fn killed(command: &mut Command, out: &str) {
    let mut child = command.spawn().unwrap();
    wait_for(&mut child, out, 3);
    child.kill().and_then(|()| child.wait()).unwrap();
}

#[test]
fn a_recipe_that_is_killed_in_its_first_stage_goes_on() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", learnable_rows(0..40));
    let recipe = format!(
        "model = {:?}\n[data]\ntrain = \"rows.jsonl\"\n[train]\nbatch = 1\ncheckpoint_seconds = 0\n",
        fixture("qwen3_5")
    );
    let arguments = [
        "run",
        &scratch.write("recipe.toml", recipe),
        "--out",
        &scratch.path("run"),
    ];
    killed(&mut fulmen(&arguments), &scratch.path("run/adapter"));
    assert!(
        result_of(&mut fulmen(&arguments), "")
            .1
            .contains("going on after step")
    );
}

#[test]
fn rows_that_are_cut_another_way_are_another_run() {
    let scratch = Scratch::new();
    let (data, out) = (
        scratch.write(
            "long.jsonl",
            learnable_rows(0..40).replace("it's", &"a word ".repeat(99)),
        ),
        scratch.path("out"),
    );
    let with_context = |context: &str| {
        let mut command = fulmen(&[
            "train",
            "--model",
            &fixture("qwen3_5"),
            "--data",
            &data,
            "--out",
            &out,
            "--context",
            context,
        ]);
        command.args("--selector headtail --batch 1 --checkpoint-seconds 0".split(' '));
        command
    };
    killed(&mut with_context("400"), &out);
    assert_fails(&mut with_context("420"), &["train_prompts_sha256"]);
}

#[test]
fn a_last_step_that_diverges_leaves_no_adapter() {
    let scratch = Scratch::new();
    let arguments = [
        "train",
        "--model",
        &fixture("llama"),
        "--data",
        &scratch.write("rows.jsonl", learnable_rows(0..2)),
        "--out",
        &scratch.path("out"),
        "--learning-rate",
        "1e39",
    ];
    assert_fails(&mut fulmen(&arguments), &["diverged"]);
    assert_eq!(scratch.entries().len(), 1);
}
