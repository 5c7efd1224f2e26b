//! Runs that are killed or interrupted.

use std::process::{Child, Command};
use std::time::Duration;

use super::*;

const FLAGS: &str = "--epochs 5 --batch 2 --two-way 0.3 --shuffle-options --validate-every 3 --seed 3";

/// Waits until the run has logged this many lines, or has ended.
fn wait_for(child: &mut Child, out: &str, lines: usize) {
    let logged =
        || fs::read_to_string(format!("{out}.training/metrics.jsonl")).map_or(0, |log| log.lines().count());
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
    for (method, file) in [("lora", "adapter_model"), ("full", "model"), ("label-rows", "adapter_model")] {
        let scratch = Scratch::new();
        let [whole, broken] = ["whole", "broken"].map(|name| scratch.path(name));
        result_of(command(&scratch, &whole, &["--method", method]).env("RAYON_NUM_THREADS", "3"), "");
        for lines in [3, 8, 14] {
            let mut child = command(&scratch, &broken, &["--method", method, "--checkpoint-seconds", "0"])
                .spawn()
                .unwrap();
            wait_for(&mut child, &broken, lines);
            child.kill().and_then(|()| child.wait()).unwrap();
            // A step of label rows is so short that the run may have ended first.
            if method == "label-rows" {
                break;
            }
        }
        let summary = result_of(&mut command(&scratch, &broken, &["--method", method, "--overwrite"]), "").0;
        assert!(summary["resumed_at"].as_u64() > Some(5) || method == "label-rows", "{summary}");
        assert!(
            [&whole, &broken]
                .map(|out| fs::read(format!("{out}/{file}.safetensors")).unwrap())
                .is_sorted_by(|a, b| a == b),
            "{method}"
        );
        assert_eq!(column(&events(&whole, "step"), "/loss"), column(&events(&broken, "step"), "/loss"));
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
    assert_fails(&mut command(&scratch, &out, &[]), &["another run is training into it"]);
    signal(&child, "INT");
    signal(&child, "CONT");
    let message = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
    assert!(message.contains("the same command goes on from") && !Path::new(&out).exists(), "{message}");

    assert_fails(
        &mut command(&scratch, &out, &["--rank", "4"]),
        &["unfinished run whose train_settings was", "--overwrite"],
    );
    let step = events(&format!("{out}.training"), "step").len();
    let name = format!("out.training/step-{step}.safetensors");
    let tensors = fs::read(scratch.path(&name)).unwrap();
    scratch.write(&name, &tensors[1..]);
    assert_fails(&mut command(&scratch, &out, &[]), &["damaged"]);
    scratch.write(&name, tensors);
    assert_eq!(result_of(&mut command(&scratch, &out, &[]), "").0["resumed_at"], step);
}
