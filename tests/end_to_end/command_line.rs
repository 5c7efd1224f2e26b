//! What every command has in common: suggestions, exit codes, pipes and signals. And `init`.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use crate::support::*;

#[test]
fn a_mistyped_name_gets_a_suggestion() {
    let (scratch, model) = (Scratch::new(), fixture("llama"));
    let recipes = [
        ("key", "[train]\nlearning-rat = 1"),
        ("table", "[exprot]"),
        ("value", "[train]\nmethod = 'lroa'"),
    ];
    let [key, table, value] = recipes.map(|(name, text)| scratch.write(name, text));
    for (arguments, code, meant) in [
        (&["calibarte"][..], 2, "'calibrate'"),
        (&["serve", "--modle", "m"], 2, "'--model'"),
        (
            &["serve", "--model", "m", "--device", "cdua"],
            2,
            "did you mean cuda?",
        ),
        (
            &["export", "--model", "m", "--to", "Q4KM"],
            2,
            "did you mean Q4_K_M?",
        ),
        (
            &["train", "--method", "label_row"],
            2,
            "did you mean label-rows?",
        ),
        (&["calibrate", "--policy", "flor"], 2, "did you mean floor?"),
        (
            &[
                "serve",
                "--port",
                "0",
                "--model",
                &model,
                "--profile",
                "twoway",
            ],
            1,
            "did you mean two-way?",
        ),
        (
            &["inspect", &model, "--contract", "h2o-lighting-4b"],
            1,
            "did you mean h2o-lightning-4b?",
        ),
        (&["run", &key], 1, "did you mean learning_rate?"),
        (&["run", &table], 1, "did you mean export?"),
        (&["run", &value], 1, "did you mean lora?"),
    ] {
        let output = finish(&mut fulmen(arguments), "");
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(code) && message.contains(meant),
            "{arguments:?}: {message}"
        );
    }
    assert!(
        !String::from_utf8(finish(&mut fulmen(&["serve", "--device", "abacus"]), "").stderr)
            .unwrap()
            .contains("mean")
    );
}

#[test]
fn no_color_wins_and_a_closed_pipe_is_no_error() {
    let is_coloured = |no_color| {
        finish(
            fulmen(&["--help"]).envs([("CLICOLOR_FORCE", "1"), ("NO_COLOR", no_color)]),
            "",
        )
        .stdout
        .contains(&0x1b)
    };
    assert_eq!(["", "1"].map(is_coloured), [true, false]);
    for arguments in [
        &["completions", "bash"][..],
        &["inspect", &fixture("llama-llama-cpp-Q8_0.gguf")],
        &["--help"],
    ] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = finish(fulmen(arguments).stdout(writer), "");
        assert!(
            output.status.success() && !String::from_utf8(output.stderr).unwrap().contains("error"),
            "{arguments:?}"
        );
    }
}

#[test]
fn ctrl_c_leaves_nothing_half_written() {
    let (scratch, data) = (Scratch::new(), repository("calibration/sample/train.jsonl"));
    let arguments = [
        "export",
        "--model",
        &fixture("gemma4"),
        "--to",
        "Q8_0,F16,F32",
        "--data",
        &data,
        "--out",
        &scratch.path("out"),
    ];
    let mut child = fulmen(&arguments).spawn().unwrap();
    while !scratch
        .entries()
        .iter()
        .any(|entry| fs::read_dir(entry).is_ok_and(|mut files| files.next().is_some()))
    {
        assert_eq!(child.try_wait().unwrap(), None);
        thread::sleep(Duration::from_millis(2));
    }
    assert!(
        Command::new("kill")
            .args(["-INT", &child.id().to_string()])
            .status()
            .unwrap()
            .success()
    );
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (output.status.signal(), scratch.entries()),
        (Some(2), Vec::new())
    );
    assert!(
        String::from_utf8(output.stderr)
            .unwrap()
            .ends_with("interrupted\n")
    );
}

#[test]
fn init_names_a_local_model_from_anywhere_and_replaces_nothing() {
    let scratch = Scratch::new();
    scratch.copy("llama", "it's \"mine\"");
    let init = || {
        let mut command = fulmen(&["init", "project", "--model", "it's \"mine\""]);
        command.current_dir(scratch.path(""));
        command
    };
    assert_eq!(result_of(&mut init(), "").0, result_of(&mut init(), "").0);
    assert_eq!(
        run(&[
            "train",
            &scratch.path("project/quickstart.toml"),
            "--dry-run"
        ])["questions"],
        720
    );

    let edited = scratch.write("project/quickstart.toml", "mine");
    fs::remove_dir_all(scratch.path("project/data")).unwrap();
    assert_fails(&mut init(), &["quickstart.toml exists and differs"]);
    assert_eq!(
        (
            fs::read_to_string(edited).unwrap().as_str(),
            fs::read_dir(scratch.path("project")).unwrap().count()
        ),
        ("mine", 1)
    );
}
